"""The simulator's HTTP side: vLLM's endpoints, and one clock that paces every stream."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web

from toolsoak import __version__
from toolsoak.serving import listening, stop_signal

from . import tokens
from .engine import ChatRequest, Engine, RequestError, prompt_ids
from .parser import Answer

_BACKLOG_BYTES = 32 << 10
_SHORTEST_STEP = 0.002
_STALL_SECONDS = 3600
_ERROR_EVENT = b'data: {"error":{"message":"Internal server error","type":"InternalServerError","code":500}}\n\n'
_FOLLOWERS_OF_AN_ABORT = 2


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


@dataclass(eq=False)
class _Stream:
    transport: asyncio.Transport
    response: web.StreamResponse
    frames: Iterator[bytes]
    sent: asyncio.Future[None]


class Simulator:
    def __init__(self, engine: Engine, token_interval: float, authorization: str | None = None) -> None:
        self._engine, self._interval, self._key = engine, token_interval, authorization
        self._batch = math.ceil(_SHORTEST_STEP / token_interval) if token_interval else 1  # tokens in a step
        self._streams: dict[_Stream, None] = {}
        self._clock: asyncio.Task[None] | None = None
        self._serial = itertools.count(1)
        self._answered = self._peak = 0

    def application(self) -> web.Application:
        app = web.Application(client_max_size=256 << 20, middlewares=[self._guard])
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        for path in ("/v1/models", "/version", "/health"):
            app.router.add_get(path, self._describe)
        app.router.add_get("/metrics", self._metrics)
        return app

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if self._key and request.path.startswith("/v1") and request.headers.get("authorization") != self._key:
            return _json({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except (RequestError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            status = error.status if isinstance(error, RequestError) else 400
            kind = {400: "BadRequestError", 404: "NotFoundError", 429: "RateLimitError"}.get(
                status, "InternalServerError"
            )
            return _json({"error": {"message": str(error), "type": kind, "param": None, "code": status}}, status)

    async def _describe(self, request: web.Request) -> web.Response:
        name, length = self._engine.model, self._engine.context_length
        card = {"id": name, "object": "model", "owned_by": "toolsoak", "root": name, "max_model_len": length}
        answers = {
            "/v1/models": {"object": "list", "data": [card]},
            "/version": {"version": f"simulator {__version__}"},
        }
        return _json(answers.get(request.path, {}))

    async def _metrics(self, _: web.Request) -> web.Response:
        running = self._engine.in_flight
        series = {
            "vllm:num_requests_running": running,
            "vllm:num_requests_waiting": 0,
            "vllm:kv_cache_usage_perc": min(1.0, running / 1024),
            "vllm:num_preemptions_total": 0,
            "simulator_requests_total": self._answered,
            "simulator_peak_in_flight": self._peak,
        }
        return web.Response(text="".join(f'{name}{{engine="0"}} {value}\n' for name, value in series.items()))

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read())
        ids = (
            tokens.encode(body["prompt"])
            if "prompt" in body
            else prompt_ids(msgspec.convert(body, ChatRequest).parts())
        )
        return _json({"count": len(ids), "max_model_len": self._engine.context_length, "tokens": ids})

    async def _detokenize(self, request: web.Request) -> web.Response:
        return _json({"prompt": tokens.decode(msgspec.json.decode(await request.read())["tokens"])})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body, engine = msgspec.json.decode(await request.read(), type=ChatRequest), self._engine
        engine.in_flight += 1
        self._answered, self._peak = self._answered + 1, max(self._peak, engine.in_flight)
        try:
            await asyncio.sleep(0)  # requests that arrived together are in flight together
            answer, fault = engine.answer(body, request.headers.get("x-request-id") or f"{next(self._serial):016x}")
            if fault in ("http-500", "http-429") or (fault == "error-event" and not body.stream):
                raise RequestError(429 if fault == "http-429" else 500, "Injected fault.")
            if body.stream:
                return await self._stream(request, answer, fault)
            await asyncio.sleep(_STALL_SECONDS if fault == "stall" else self._interval * len(answer.ids))
            if fault == "cut-stream" and request.transport:
                request.transport.abort()
            return web.Response(body=answer.whole(), content_type="application/json")
        except asyncio.CancelledError:
            engine.unanswered_aborts = _FOLLOWERS_OF_AN_ABORT
            raise
        finally:
            engine.in_flight -= 1

    async def _stream(self, request: web.Request, answer: Answer, fault: str | None) -> web.StreamResponse:
        frames = answer.frames()
        if fault in ("cut-stream", "error-event", "stall"):
            frames = [
                *frames[: len(frames) // 2],
                _ERROR_EVENT + b"data: [DONE]\n\n" if fault == "error-event" else b"",
            ]
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        try:
            await response.prepare(request)
            if self._interval and request.transport:
                await response.write(frames[0])
                steps = (
                    b"".join(frames[at : min(at + self._batch, len(frames) - 1)])
                    for at in range(1, len(frames) - 1, self._batch)
                )
                await self._pace(_Stream(request.transport, response, steps, asyncio.Future()))
                frames = frames[-1:]
            if fault not in ("cut-stream", "stall"):
                await response.write_eof(b"".join(frames))
                return response
            await response.write(b"".join(frames))
            await asyncio.sleep(_STALL_SECONDS if fault == "stall" else 0)
            if request.transport:
                request.transport.close()
        except ConnectionError:
            self._engine.unanswered_aborts = _FOLLOWERS_OF_AN_ABORT
        return response

    async def _pace(self, stream: _Stream) -> None:
        self._streams[stream] = None
        if self._clock is None or self._clock.done():
            self._clock = asyncio.create_task(self._tick())
        try:
            await stream.sent
        finally:
            self._streams.pop(stream, None)

    async def _tick(self) -> None:
        """Gives every open stream its next token, as a batching engine does."""
        loop = asyncio.get_running_loop()
        due = loop.time()
        while self._streams:
            due = max(due + self._interval * self._batch, loop.time())
            await asyncio.sleep(due - loop.time())
            for stream in list(self._streams):
                if stream.sent.done() or stream.transport.get_write_buffer_size() > _BACKLOG_BYTES:
                    continue
                if stream.transport.is_closing():
                    stream.sent.set_exception(ConnectionResetError())
                elif (frame := next(stream.frames, None)) is None:
                    stream.sent.set_result(None)
                else:
                    await stream.response.write(frame)


def serve(simulator: Simulator, host: str, port: int, ready: Callable[[str], None]) -> None:
    """Runs until SIGINT or SIGTERM."""

    async def main() -> None:
        async with listening(simulator.application(), host, port) as url:
            ready(url)
            await stop_signal()

    asyncio.run(main())
