"""A test server that keeps its own account of every request, and misbehaves when told to.

It runs in a thread of the test's process, so a test reads `server.load` and sets `server.behave` directly.
"""

import asyncio
import contextlib
import itertools
import json
import socket
import struct
import threading
import time
from dataclasses import dataclass

import msgspec
from aiohttp import web

from toolsoak.simulator.engine import ChatRequest, Engine
from toolsoak.simulator.faults import parse
from toolsoak.simulator.tokens import decode
from toolsoak_validators import markers

MODEL = "deepseek-v4"
_PIECES = 4  # in which a stream is written


@dataclass
class Entry:
    """One chat request."""

    id: str
    stage: int  # 0 in preflight
    index: int
    marker: str | None
    stream: bool
    headers: dict
    query: str
    connection: int
    start: float
    in_flight: int  # when it arrived, itself included
    behaviour: str = "answer"
    end: float | None = None


class LedgerServer:
    """`behave(entry)` names one of the `_do_` methods or a fault of the simulator, or is None for a sound answer.

    It is asked for load only, unless `in_preflight` is set.
    """

    def __init__(self, behave=None, *, seconds=0.02, listener=None, tls=None, key=None, keep_alive=75.0):
        self.behave, self.in_preflight = behave or (lambda entry: None), False
        self.seconds, self.key, self.keep_alive = seconds, key, keep_alive
        self.response_headers = lambda entry: {}
        self.redirect_to, self.detokenize_stalls = None, False
        self.entries, self.seen = [], []  # `seen` has the path and headers of every request
        self.in_flight = 0
        self.released = threading.Event()  # ends every "hold"
        self._listener, self._tls = listener or socket.create_server(("127.0.0.1", 0), backlog=4096), tls
        self.address = self._listener.getsockname()
        self.url = f"{'https' if tls else 'http'}://{self.address[0]}:{self.address[1]}"
        self._engines = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._runner = None

    def __enter__(self):
        self._thread.start()
        self._call(self._start())
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def stop(self):
        """As a crash does: every connection is cut, and the port is closed."""
        self._call(self._stop())

    def start(self):
        self._listener = socket.create_server(self.address, backlog=4096)
        self._call(self._start())

    @property
    def load(self):
        return [entry for entry in self.entries if entry.stage]

    def stage(self, number):
        return [entry for entry in self.entries if entry.stage == number]

    def peak(self, number):
        return max(entry.in_flight for entry in self.stage(number))

    def _call(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._route)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1, keepalive_timeout=self.keep_alive
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, ssl_context=self._tls, backlog=4096).start()

    async def _stop(self):
        if runner := self._runner:
            self._runner = None
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _route(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.seen.append((request.path, headers))
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": f"Wrong key: {_echo(request)}"}}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": MODEL, "max_model_len": 32768}]})
        if request.path == "/detokenize":
            if self.detokenize_stalls:
                await asyncio.Future()
            return web.json_response({"prompt": decode((await request.json())["tokens"])})
        if request.path != "/v1/chat/completions":
            return web.Response(status=404, text=_echo(request))
        data = await request.read()
        body = msgspec.json.decode(data, type=ChatRequest)
        _, stage, index = headers["x-request-id"].split("-")
        found = markers.PATTERN.findall(body.messages[-1].text)
        self.in_flight += 1
        entry = Entry(
            headers["x-request-id"], int(stage), int(index), found[-1] if found else None, bool(body.stream), headers,
            request.rel_url.raw_query_string, request.transport.get_extra_info("peername")[1], time.time(),
            self.in_flight,
        )  # fmt: skip
        self.entries.append(entry)
        try:
            entry.behaviour = (self.behave(entry) if entry.stage or self.in_preflight else None) or "answer"
            act = getattr(self, f"_do_{entry.behaviour.replace('-', '_')}", None)
            answer = self._answer(body, entry, None if act else entry.behaviour)
            return await (act or self._do_answer)(request, entry, answer)
        except ConnectionError:
            return web.Response()
        finally:
            self.in_flight -= 1
            entry.end = time.time()

    def _answer(self, body, entry, fault):
        if fault not in self._engines:
            self._engines[fault] = Engine(MODEL, 32768, [parse(fault)] if fault else [], 0)
        self._engines[fault].in_flight = self.in_flight
        return self._engines[fault].answer(body, entry.id)[0]

    async def _open(self, request, entry):
        kind = "text/event-stream" if entry.stream else "application/json"
        response = web.StreamResponse(headers={"content-type": kind} | self.response_headers(entry))
        await response.prepare(request)
        return response

    async def _half(self, request, entry, answer):
        response, whole = await self._open(request, entry), _frames(entry, answer)
        await response.write(b"".join(whole[: len(whole) // 2]))
        return response

    async def _do_answer(self, request, entry, answer):
        response, frames = await self._open(request, entry), _frames(entry, answer)
        size = -(-len(frames) // _PIECES)
        pieces = [b"".join(frames[at : at + size]) for at in range(0, len(frames), size)]
        for piece in pieces:
            await asyncio.sleep(self.seconds / len(pieces))
            await (response.write_eof if piece is pieces[-1] else response.write)(piece)
        return response

    async def _do_whole(self, request, entry, answer):
        """With a Content-Length, not in chunks."""
        return web.Response(body=answer.whole(), content_type="application/json")

    async def _do_hold(self, request, entry, answer):
        while not self.released.is_set():
            await asyncio.sleep(0.01)
        return await self._do_answer(request, entry, answer)

    async def _do_close_after(self, request, entry, answer):
        """With no `Connection: close` to warn of it."""
        response = await self._do_answer(request, entry, answer)
        self._loop.call_later(0.002, request.transport.close)
        return response

    async def _do_stall(self, request, entry, answer):
        await self._half(request, entry, answer)
        await asyncio.Future()

    async def _do_silence(self, request, entry, answer):
        await asyncio.Future()

    async def _do_reset(self, request, entry, answer):
        response = await self._half(request, entry, answer)
        await asyncio.sleep(self.seconds)
        await self._do_drop(request, entry, answer)
        return response

    async def _do_drop(self, request, entry, answer):
        linger = struct.pack("ii", 1, 0)
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        request.transport.abort()
        return web.Response()

    async def _do_not_http(self, request, entry, answer):
        request.transport.write(b"SSH-2.0-server\r\n")
        await asyncio.Future()

    async def _repeat(self, request, entry, pieces, pause):
        response = await self._open(request, entry)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(pause)

    async def _do_comments(self, request, entry, answer):
        await self._repeat(request, entry, itertools.repeat(b": ping\n\n"), 0.05)

    async def _do_trickle(self, request, entry, answer):
        await self._repeat(request, entry, _endless_events(), 0.5)

    async def _do_ramble(self, request, entry, answer):
        await self._repeat(request, entry, _endless_events(), 0.0005)

    async def _do_dawdle(self, request, entry, answer):
        """A sound answer that takes 8 s."""
        response, frames = await self._open(request, entry), _frames(entry, answer)
        for frame in frames:
            await response.write(frame)
            await asyncio.sleep(8 / len(frames))
        return response

    async def _do_flood(self, request, entry, answer):
        await self._repeat(request, entry, itertools.repeat(b": %s\n\n" % (b"x" * 65536)), 0)

    async def _do_throttle(self, request, entry, answer):
        return web.json_response({"error": {"message": "Slow down."}}, status=429, headers={"retry-after": "1"})

    async def _do_unavailable(self, request, entry, answer):
        return web.Response(status=503, text="No healthy upstream.")

    async def _do_redirect(self, request, entry, answer):
        return web.Response(status=307, headers={"location": f"{self.redirect_to}{request.raw_path}"})

    async def _do_echo(self, request, entry, answer):
        headers = self.response_headers(entry)
        return web.json_response({"error": {"message": _echo(request)}}, status=500, headers=headers)

    async def _do_echo_event(self, request, entry, answer):
        response = await self._open(request, entry)
        error = json.dumps({"error": {"message": _echo(request)}}).encode()
        await response.write_eof(b"data: %s\n\n" % error if entry.stream else error)
        return response

    async def _do_echo_tokens(self, request, entry, answer):
        answer.parsed.content, answer.parsed.calls = _echo(request), []
        return await self._do_answer(request, entry, answer)

    async def _do_leak(self, request, entry, answer):
        """Adds the marker of the request that arrived before this one."""
        earlier = self.entries[self.entries.index(entry) - 1]
        answer.parsed.content += f"Noted {earlier.marker}."
        return await self._do_answer(request, entry, answer)


def _frames(entry, answer):
    if entry.stream:
        return answer.frames()
    whole = answer.whole()
    return [whole[:20], whole[20:]]


def _endless_events():
    for number in itertools.count():
        yield b'data: {"choices": [{"index": 0, "delta": {"content": "%d "}}]}\n\n' % (number * 7919)


def _echo(request):
    return f"{request.raw_path} {dict(request.query)} {dict(request.headers)}"


@contextlib.contextmanager
def http_proxy(*servers):
    """A forward proxy to these servers and no other. Gives its address and the head of each connection's request."""
    heads, allowed = [], {f"{host}:{port}": (host, port) for host, port in (server.address for server in servers)}

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def relay(client):
        with client, contextlib.suppress(OSError):
            data = b""
            while b"\r\n\r\n" not in data and (more := client.recv(65536)):
                data += more
            if not data:
                return
            heads.append(data.partition(b"\r\n\r\n")[0].decode())
            method, target, _ = heads[-1].split(" ", 2)
            with socket.create_connection(allowed[target.removeprefix("http://").partition("/")[0]]) as upstream:
                if method == "CONNECT":
                    client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                else:
                    upstream.sendall(data)  # an origin server must accept an absolute URL too
                threading.Thread(target=pump, args=(client, upstream), daemon=True).start()
                pump(upstream, client)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", heads
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
