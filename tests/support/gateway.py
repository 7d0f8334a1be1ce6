"""A loopback server in front of the simulator, for endpoints that differ from vLLM."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextlib.contextmanager
def gateway(upstream, answer=lambda path, body: None):
    """Yields its URL and the chat bodies it has seen.

    `answer(path, body)` may change the body, or return a status and a JSON value in place of the simulator's answer.
    """
    chats = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = self.rfile.read(int(self.headers.get("content-length", 0)))
            body = json.loads(data) if data else None
            if self.path.endswith("/chat/completions"):
                chats.append(json.loads(data))
            if own := answer(self.path, body):
                status, kind, content = own[0], "application/json", json.dumps(own[1]).encode()
            else:
                got = client.request(self.command, upstream + self.path, json=body)
                status, kind, content = got.status_code, got.headers["content-type"], got.content
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("content-type", kind)
                self.send_header("content-length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with httpx.Client(trust_env=False, timeout=60) as client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", chats
        finally:
            server.shutdown()


def refusal(message, status=400):
    return status, {"error": {"message": message, "code": status}}
