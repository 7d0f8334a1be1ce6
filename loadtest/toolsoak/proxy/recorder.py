"""Judges the proxy's chat completions and keeps them in a run folder."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from toolsoak.plan import Case, Plan, Server, Settings, Stage
from toolsoak.store import evidence, records
from toolsoak.store.writer import RunWriter
from toolsoak.target.access import Access
from toolsoak_validators import Boundary, Ending, Exchange, Judge, Judgement, Outcome, Response
from toolsoak_validators.limits import MAX_EVENT_BYTES
from toolsoak_validators.markers import Origin

from .turns import Turn, Turns

RECORDING = "recording.jsonl"
_STAGE = Stage(name="proxy", role="probe", concurrency=0, number=1)
_AGENTS = (Boundary.HARNESS, Boundary.HISTORY)
_SECRET_HEADERS = ("auth", "key", "token", "cookie", "secret")


class Watch:
    """One chat completion on its way through."""

    def __init__(self, index: int, exchange: Exchange, access: Access) -> None:
        self.index, self.exchange, self.access = index, exchange, access
        self.judge = Judge(exchange, 0)
        self.started_at, self.start = time.time(), time.monotonic()
        self.first: float | None = None
        self.body = bytearray()
        exchange.response = Response(0)

    def respond(self, status: int, content_type: str | None) -> None:
        self.exchange.response = Response(status, content_type)
        self.judge = Judge(self.exchange, status, content_type)

    def feed(self, data: bytes) -> None:
        self.judge.feed(data)
        if len(self.body) < MAX_EVENT_BYTES:
            self.body += data
        if self.first is None and self.judge.started:
            self.first = time.monotonic()


class Recorder:
    def __init__(self, path: Path, api: str, settings: Settings, access: Access) -> None:
        cases = [
            Case(id="proxied", family="proxy", stream=stream, thinking=None, sampling="default")
            for stream in (False, True)
        ]
        server = Server(api=api, model="the agent's model", raw_note="the proxy does not change requests")
        self.plan = Plan(
            kind="proxy",
            nonce=secrets.randbits(32),
            started_at=time.time(),
            settings=settings,
            servers=[server],
            cases=cases,
        )
        self.writer, self._access = RunWriter(path, self.plan), access
        self.writer.add_stage(_STAGE)
        self.writer.add_event(records.StageStarted(time.time(), _STAGE))
        self._turns, self._count = Turns(), 0
        self.counts: Counter[str] = Counter()
        self._open_calls: set[str] = set()  # the exchanges with calls that no request has gone on from
        self._secrets = lru_cache(maxsize=64)(self._with_secrets)
        self.on_judged: Callable[[Exchange, Judgement], None] = lambda *_: None

    def watch(self, body: bytes, headers: Mapping[str, str], query: str) -> Watch | None:
        """None for a body that is no chat request."""
        try:
            request: dict[str, Any] = msgspec.json.decode(body, type=dict)
        except (ValueError, RecursionError):
            return None
        if not isinstance(request.get("messages"), list):
            return None
        index, self._count = self._count, self._count + 1
        exchange = Exchange(id=Origin(self.plan.run_tag, 1, index).request_id, request=request)
        theirs = tuple(pair for pair in headers.items() if any(word in pair[0].lower() for word in _SECRET_HEADERS))
        return Watch(index, exchange, self._secrets(theirs, query))

    def _with_secrets(self, theirs: tuple[tuple[str, str], ...], query: str) -> Access:
        """For scrubbing only, so the headers' names do not matter and none hides another."""
        values = [*(value for _, value in theirs), *self._access.headers.values()]
        return Access({str(at): value for at, value in enumerate(values)}, f"{query}&{self._access.query}")

    def finish(self, watch: Watch, ending: Ending | None, detail: str = "") -> None:
        try:
            self._finish(watch, ending, detail)
        except (UnicodeError, RecursionError):  # text that no file can hold must not stop the agent
            self.counts["not_judged"] += 1

    def _finish(self, watch: Watch, ending: Ending | None, detail: str) -> None:
        # Turns are linked only now: that keeps it off the way to the first token, and an agent may send
        # its next request before the last response has closed.
        exchange, turn = watch.exchange, self._turns.find(watch.exchange.request, watch.index)
        exchange.returned = turn.message if turn and turn.sound else {}
        exchange.context = {"stage": _STAGE.name, "previous": turn.exchange_id if turn else None}
        if watch.judge.finished and ending == "aborted":  # a client may hang up once it has the finish reason
            ending = None
        exchange.ending, exchange.ending_detail = ending, detail
        judgement = watch.judge.finish(None, ending, detail)
        result = records.Result(1, watch.index, int(exchange.request.get("stream") is True), 0, "", watch.started_at)
        result.duration, result.ttft = time.monotonic() - watch.start, watch.first and watch.first - watch.start
        result.take(judgement)
        self._link(watch, turn, judgement)
        self.counts["without_tools"] += not exchange.request.get("tools")
        line = evidence.line(exchange, bytes(watch.body), judgement, watch.access, exchange.context)
        self.writer.add_results("proxy", [result])
        self.writer.add_line(RECORDING, line)
        if result.symptoms:
            self.writer.add_evidence(records.Evidence(1, result.symptoms, line))
        if isinstance(model := exchange.request.get("model"), str) and judgement.status == 200:
            self.plan.servers[0].model = watch.access.scrub(model, error=False)[:200]
        self.on_judged(exchange, judgement)

    def _link(self, watch: Watch, before: Turn | None, judgement: Judgement) -> None:
        request, message, name = watch.exchange.request, judgement.message, str(watch.exchange.id)
        if before:
            self._open_calls.discard(before.exchange_id)
        if not watch.judge.started and not message.finish_reason:
            return
        damaged = any(one.outcome is Outcome.CORRUPT and one.boundary not in _AGENTS for one in judgement.findings)
        sound = bool(message.finish_reason) and not damaged and request.get("n") in (None, 1)
        self._turns.remember(request, Turn(name, watch.index, message.as_returned(), sound))
        if message.calls and sound:
            self._open_calls.add(name)

    def close(self) -> None:
        now = time.time()
        self.writer.add_event(records.StageEnded(now, 1))
        self.writer.add_event(records.Finished(now, {**self.counts, "not_resumed": len(self._open_calls)}))
        self.writer.close()
        self.writer.write_plan()
