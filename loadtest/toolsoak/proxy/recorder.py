"""Judges the proxy's chat completions and keeps them in a run folder."""

import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from toolsoak.plan import Case, Plan, Server, Settings, Stage
from toolsoak.store import evidence, records
from toolsoak.store.writer import RunWriter
from toolsoak.target.access import Access
from toolsoak_validators import Ending, Exchange, Judge, Judgement, Outcome, Response
from toolsoak_validators.limits import MAX_EVENT_BYTES
from toolsoak_validators.markers import Origin

from .turns import Turn, Turns

RECORDING = "recording.jsonl"
_STAGE = Stage(name="proxy", role="probe", concurrency=0, number=1)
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
        self.not_judged = 0
        self.on_judged: Callable[[Exchange, Judgement], None] = lambda *_: None

    def watch(self, body: bytes, headers: Mapping[str, str], query: str) -> Watch | None:
        """None for a body that is no chat request."""
        try:
            request: dict[str, Any] = msgspec.json.decode(body, type=dict)
        except (ValueError, RecursionError):
            return None
        if not isinstance(request.get("messages"), list):
            return None
        turn, index = self._turns.find(request), self._count
        self._count += 1
        exchange = Exchange(id=Origin(self.plan.run_tag, 1, index).request_id, request=request)
        exchange.returned = turn.message if turn else {}
        exchange.context = {"stage": _STAGE.name, "previous": turn.exchange_id if turn else None}
        theirs = {
            name: value for name, value in headers.items() if any(word in name.lower() for word in _SECRET_HEADERS)
        }
        return Watch(index, exchange, Access(theirs | self._access.headers, f"{query}&{self._access.query}"))

    def finish(self, watch: Watch, ending: Ending | None, detail: str = "") -> None:
        exchange = watch.exchange
        if watch.judge.finished and ending == "aborted":  # a client may hang up once it has the finish reason
            ending = None
        exchange.ending, exchange.ending_detail = ending, detail
        judgement = watch.judge.finish(None, ending, detail)
        result = records.Result(1, watch.index, int(exchange.request.get("stream") is True), 0, "", watch.started_at)
        result.duration, result.ttft = time.monotonic() - watch.start, watch.first and watch.first - watch.start
        result.take(judgement)
        if judgement.message.finish_reason and not any(
            one.where for one in judgement.findings if one.outcome is Outcome.CORRUPT
        ):
            self._turns.remember(exchange.request, Turn(str(exchange.id), judgement.message.as_returned()))
        line = evidence.line(exchange, bytes(watch.body), judgement, watch.access, exchange.context)
        self.writer.add_results("proxy", [result])
        self.writer.add_line(RECORDING, line)
        if result.symptoms:
            self.writer.add_evidence(records.Evidence(1, result.symptoms, line))
        if isinstance(model := exchange.request.get("model"), str) and judgement.status == 200:
            self.plan.servers[0].model = watch.access.scrub(model, error=False)[:200]
        self.on_judged(exchange, judgement)

    def close(self) -> None:
        now = time.time()
        self.writer.add_event(records.StageEnded(now, 1))
        self.writer.add_event(records.Finished(now, {"not_judged": self.not_judged}))
        self.writer.close()
        self.writer.write_plan()
