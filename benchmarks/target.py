"""A streaming server that costs little itself and keeps its own figures, for measuring a client.

It gives the same answer to every request, one HTTP chunk for each event. One clock sends every open stream its
next event, as a batching engine does. While few connections are open it answers at once, to get a baseline over
with. GET /stats gives its running totals, and GET /timings the times of the requests that had an X-Request-Id.
"""

import argparse
import asyncio
import json
import random
import re
import ssl
import time
from functools import lru_cache

import httptools

from toolsoak.simulator import tokens
from toolsoak.simulator.model import Reply, ToolCall, render
from toolsoak.simulator.parser import Answer, parse
from toolsoak.system import raise_file_limit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the other tools load its tokenizer
WORDS = "the queue holds each job until a worker is free to take it and log what it did".split()  # noqa: SIM905
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
PACED_FROM = 8


@lru_cache
def answer(events, kind):
    """The text that makes a response of this many events, and the response's writes."""
    overhead = len(_response(1, kind)[1]) - 1
    return _response(max(1, events - overhead), kind)


def _response(words, kind):
    rng = random.Random(0)
    text = " ".join(rng.choice(WORDS) for _ in range(words))
    raw = render(Reply(text, []) if kind == "content" else Reply("", [ToolCall("write_note", {"text": text})]), False)
    ids, finish = tokens.encode(raw + tokens.EOS), "stop" if kind == "content" else "tool_calls"
    made = Answer(
        "chatcmpl-8f3a1c0b7d2e4f56", MODEL, parse(raw, False, None), finish, ids, ids[:1] * 300, kind == "ids", True
    )
    events = [event + b"\n\n" for event in b"".join(made.frames()).split(b"\n\n")[:-1]]
    # Without token ids, vLLM sends no event for a token that brings no text.
    silent = re.compile(rb'"delta":\{\},"logprobs":null,"finish_reason":null,"token_ids":null')
    chunks = [b"%x\r\n%s\r\n" % (len(event), event) for event in events if not silent.search(event)]
    return text, [*chunks[:-3], b"".join(chunks[-3:]) + b"0\r\n\r\n"]


class Target:
    def __init__(self, events, kind, interval):
        self.kind, self.interval, self.writes = kind, interval, answer(events, kind)[1]
        self.first_token = next(at for at, write in enumerate(self.writes) if at and b'"delta":{}' not in write)
        self.open, self.active, self.timings = set(), {}, {}
        self.responses = self.events = self.in_flight = 0
        self.busy = 0.0  # the seconds that requests have spent in flight, less the start times of those that still are

    def begin(self, connection):
        if not self.interval or len(self.open) < PACED_FROM:
            connection.transport.write(HEAD + b"".join(self.writes))
            self.responses, self.events = self.responses + 1, self.events + len(self.writes) + 1
            return
        connection.transport.write(HEAD)
        connection.times = [time.monotonic()]
        self.in_flight, self.busy = self.in_flight + 1, self.busy - connection.times[0]
        # A connection's first answer waits, so that streams do not all end in the same step.
        self.active[connection] = 0 if connection.used else -random.randrange(min(len(self.writes), 300))
        connection.used = True

    def end(self, connection):
        if self.active.pop(connection, None) is not None:
            connection.times.append(time.monotonic())
            self.in_flight, self.busy = self.in_flight - 1, self.busy + connection.times[-1]

    async def step(self):
        writes, last = self.writes, len(self.writes) - 1
        for number, connection in enumerate(list(self.active)):
            if number % 64 == 63:
                await asyncio.sleep(0)  # a request that waits unread would count against the client
            if (index := self.active.get(connection)) is None:
                continue
            self.active[connection] = index + 1
            if index < 0:
                continue
            connection.transport.write(writes[index])
            self.events += 1
            if index == self.first_token:
                connection.times.append(time.monotonic())
            elif index == last:
                self.end(connection)
                self.responses, self.events = self.responses + 1, self.events + 1
                if connection.request_id:
                    self.timings[connection.request_id] = connection.times

    def stats(self):
        now = time.monotonic()
        totals = {"responses": self.responses, "events": self.events, "in_flight": self.in_flight}
        return totals | {"clock": now, "busy": self.busy + self.in_flight * now}


@lru_cache(maxsize=8)
def detokenize(body):
    return {"prompt": tokens.decode(json.loads(body)["tokens"])}


class Connection(asyncio.Protocol):
    def __init__(self, target):
        self.target, self.body, self.used, self.request_id = target, [], False, None
        self.on_body = self.body.append
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport):
        self.transport = transport
        self.target.open.add(self)

    def connection_lost(self, _):
        self.target.end(self)
        self.target.open.discard(self)

    def on_url(self, url):
        self.path = url

    def on_header(self, name, value):
        if name.lower() == b"x-request-id":
            self.request_id = value.decode()

    def on_message_complete(self):
        target = self.target
        match self.path:
            case b"/v1/chat/completions":
                target.begin(self)
            case b"/detokenize" if target.kind == "ids":
                self.reply(detokenize(b"".join(self.body)))
            case b"/v1/models":
                self.reply({"object": "list", "data": [{"id": MODEL, "object": "model"}]})
            case b"/stats" | b"/health":
                self.reply(target.stats())
            case b"/timings":
                self.reply(target.timings)
            case _:
                self.reply({"error": {"message": "not found"}}, b"404 Not Found")
        self.body.clear()

    def reply(self, value, status=b"200 OK"):
        body = json.dumps(value).encode()
        head = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (status, len(body))
        self.transport.write(head + body)


async def serve(args):
    target, loop, tls = Target(args.events, args.kind, args.interval), asyncio.get_running_loop(), None
    if args.pem:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(args.pem)
    server = await loop.create_server(lambda: Connection(target), "127.0.0.1", 0, backlog=4096, ssl=tls)
    print(f"http{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    due = loop.time()
    while True:
        due = max(due + (args.interval or 3600), loop.time())
        await asyncio.sleep(due - loop.time())
        await target.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=300)
    parser.add_argument("--interval", type=float, default=0.02, help="seconds between events; 0 for one write")
    parser.add_argument("--kind", choices=["content", "call", "ids"], default="call")
    parser.add_argument("--pem", help="serve TLS with this certificate and key")
    raise_file_limit()
    asyncio.run(serve(parser.parse_args()))
