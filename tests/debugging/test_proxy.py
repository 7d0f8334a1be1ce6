import contextlib
import gzip
import json
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from support import agent, cli, exchanges
from support.agent import result_of

KEY = "sk-the-agents-own-key-31415"


def function_of(message):
    return message["tool_calls"][0]["function"]


def edited(change):
    def resend(message):
        change(message)
        return [message, result_of(message)]

    return resend


def reserialised(message):
    arguments = json.loads(function_of(message)["arguments"])
    function_of(message)["arguments"] = json.dumps(dict(reversed(arguments.items())), indent=2)
    message |= {"reasoning_content": message.pop("reasoning"), "content": [{"type": "text", "text": ""}], "x": 1}


def wrapped(message):
    function_of(message)["arguments"] = json.dumps(function_of(message)["arguments"])


AGENTS = {
    "faithful": (edited(lambda _: None), None),
    "reserialises": (edited(reserialised), None),
    "drops reasoning": (edited(lambda m: m.pop("reasoning")), "history-altered history reasoning"),
    "changes the id": (edited(lambda m: m["tool_calls"][0].update(id="call_0")), "history-altered history id"),
    "changes the name": (edited(lambda m: function_of(m).update(name="Read")), "history-altered history name"),
    "wraps the arguments": (edited(wrapped), "history-altered history arguments"),
    "does not answer": (lambda m: [m, {"role": "user", "content": "Well?"}], "unanswered-call harness call"),
    "answers twice": (lambda m: [m, result_of(m), result_of(m)], "stray-result harness call"),
}


@pytest.fixture(scope="module")
def watched(healthy, tmp_path_factory):
    """Every agent through one proxy. They share a prompt, so turns must be linked by more than that."""
    with agent.proxy(healthy, tmp_path_factory.mktemp("proxy") / "out") as proxy:
        for resend, _ in AGENTS.values():
            assert proxy.two_turns(resend).status_code == 200
        proxy.stop()
    return proxy


@pytest.mark.parametrize("name", AGENTS)
def test_each_agent_is_named_by_its_own_fault(watched, name):
    at = 2 * list(AGENTS).index(name)
    first, second = watched.findings()[at : at + 2]
    found = [f"{one['symptom']} {one['boundary']} {one['detail'].split()[0].rstrip(':')}" for one in second]
    assert (first, found) == ([], list(filter(None, [AGENTS[name][1]])))


@pytest.mark.parametrize(
    ("name", "boundary", "number"),
    [("drops reasoning", "history", signal.SIGINT), ("does not answer", "harness", signal.SIGTERM)],
)
def test_a_signal_writes_the_summary_with_the_boundary(healthy, tmp_path, name, boundary, number):
    with agent.proxy(healthy, tmp_path / "out") as proxy:
        proxy.two_turns(AGENTS[name][0])
        done = proxy.stop(number)
    summary = cli.summary(proxy.folder)
    assert (done.code, summary["verdict"], summary["boundary"]) == (1, "fail", boundary)
    assert (proxy.folder / "report.html").is_file()
    again = cli.toolsoak("reproduce", proxy.folder)
    assert (again.code, "the fault is in what the agent sent" in again.text) == (2, True)


@pytest.fixture(scope="module")
def sound(healthy, tmp_path_factory):
    with agent.proxy(healthy, tmp_path_factory.mktemp("proxy") / "out") as proxy:
        for stream in (False, True):
            assert agent.sdk_loop(proxy.url, stream)[0] == {"path": "src/重要.py", "lines": 3}
        assert proxy.client.get("/v1/models").json()["data"][0]["id"] == "deepseek-v4"
        proxy.chat(agent.first_turn("never-resumed.py"), headers={"authorization": f"Bearer {KEY}"})
        proxy.chat({"model": "deepseek-v4", "messages": [{"role": "user", "content": "Hello"}]})
        return proxy, proxy.stop()


def test_a_healthy_set_up_names_no_boundary_and_counts_the_rest(sound):
    proxy, done = sound
    summary = cli.summary(proxy.folder)
    assert (done.code, summary["boundary"], summary["outcomes"]) == (0, None, {"clean": 6})
    assert [note.rpartition(": ")[2] for note in summary["notes"]] == ["1.", "1.", "1."]
    assert all(words in done.text for words in ("not judged", "no tool", "never sent back"))


def test_compare_refuses_a_folder_without_levels(sound):
    done = cli.toolsoak("compare", sound[0].folder, sound[0].folder)
    assert (done.code, "has no levels" in done.text) == (2, True)


def test_the_recording_is_a_workload(sound, healthy, tmp_path):
    options = ("--workload", sound[0].folder / "recording.jsonl", "--concurrency", "1,4", "--requests", 36)
    done = cli.run(healthy, tmp_path / "run", *options)
    assert done.code == 0, done.text
    assert len({row["case"] for row in cli.rows(tmp_path / "run")}) == 6


@contextlib.contextmanager
def upstream(respond):
    """A server that hands each request's handler to `respond`, with the request's bytes in `.data`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.data = self.rfile.read(int(self.headers["content-length"]))
            self.close_connection = True
            respond(self)

        def begin(self, status, size, **headers):
            self.send_response(status)
            for name, value in (headers | {"content_length": size, "connection": "close"}).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_bytes_pass_unchanged_and_before_the_rest_has_come(tmp_path):
    sent = b'{ "messages" :[{"role":"user","content":"\\u4e2d"}],\n"stream":true, "x": 1.50}'
    answer = b": ping\r\n\r\n" + exchanges.body(content="中文").encode() + b": \xff\n\n"
    seen, arrived = [], threading.Event()

    def respond(handler):
        seen.append((handler.path, handler.headers["authorization"], handler.data))
        handler.begin(200, len(answer), content_type="text/event-stream", x_replica="b")
        handler.wfile.write(answer[:15])
        if arrived.wait(60):
            handler.wfile.write(answer[15:])

    with upstream(respond) as url, agent.proxy(f"{url}/api/v3", tmp_path / "out") as proxy:
        headers, got = {"authorization": f"Bearer {KEY}"}, b""
        with proxy.client.stream("POST", "/v1/chat/completions?a=%2F", content=sent, headers=headers) as response:
            for data in response.iter_raw():
                got += data
                arrived.set()
    assert seen == [("/api/v3/chat/completions?a=%2F", f"Bearer {KEY}", sent)]
    assert (got, response.headers["x-replica"]) == (answer, "b")


def test_odd_traffic_passes_without_a_false_alarm_or_a_saved_key(tmp_path):
    zipped = gzip.compress(exchanges.body(content="Hello", step=0).encode())

    def respond(handler):
        refusal = json.dumps({"error": f"bad key {handler.headers['authorization']}"}).encode()
        if b"zip" in handler.data:
            handler.begin(200, len(zipped), content_type="application/json", content_encoding="gzip")
            handler.wfile.write(zipped)
        else:
            handler.begin(401, len(refusal), content_type="application/json")
            handler.wfile.write(refusal)

    with upstream(respond) as url, agent.proxy(url, tmp_path / "out") as proxy:
        assert proxy.chat(agent.first_turn("zip")).json()["choices"][0]["message"]["content"] == "Hello"
        assert KEY in proxy.chat(agent.first_turn(), headers={"authorization": f"Bearer {KEY}"}).text
        for body in (b"not json", b"[]", b'{"messages": 3}', b'{"messages": [3, {"tool_calls": 4}], "tools": 5}'):
            assert proxy.client.post("/v1/chat/completions", content=body).status_code == 401
        done = proxy.stop()
    assert (done.code, "refused 2 requests" in done.text) == (3, True), done.text
    assert not [path for path in proxy.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_cut_stream_reaches_the_agent_cut_and_is_named_transport(tmp_path):
    with cli.simulate("--fault", "cut-stream,only=streamed") as url, agent.proxy(url, tmp_path / "out") as proxy:
        proxy.two_turns()
        with pytest.raises(httpx.RemoteProtocolError):
            proxy.chat(agent.first_turn(stream=True))
        assert proxy.stop().code == 1
    assert cli.summary(proxy.folder)["boundary"] == "transport"


def test_an_agent_is_not_blamed_for_resending_a_damaged_turn(tmp_path):
    answers = iter(
        [
            exchanges.body([exchanges.SAVE], step=0),
            exchanges.body([("run", '{"command": "ma')], step=0),
            exchanges.body(content="Done.", step=0),
        ]
    )

    def respond(handler):
        handler.begin(200, len(data := next(answers).encode()), content_type="application/json")
        handler.wfile.write(data)

    with upstream(respond) as url, agent.proxy(url, tmp_path / "out") as proxy:
        proxy.chat(agent.first_turn())
        proxy.two_turns(edited(lambda message: function_of(message).update(arguments="{}")))
        proxy.stop()
    assert proxy.findings()[2] == []


def test_an_absent_server_is_a_502_and_web_pages_do_not_get_the_key(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with agent.proxy(url, tmp_path / "out", "--api-key-env", "KEY", env={"KEY": KEY}) as proxy:
            assert proxy.chat(agent.first_turn(), headers={"origin": "https://site.example"}).status_code == 403
            assert proxy.chat(agent.first_turn(), headers={"origin": "http://localhost:3000"}).status_code == 502
            assert proxy.stop().code == 1


def test_no_traffic_is_inconclusive(healthy, tmp_path):
    with agent.proxy(healthy, tmp_path / "out") as proxy:
        done = proxy.stop()
    assert (done.code, "No chat completion came through" in done.text) == (3, True)
