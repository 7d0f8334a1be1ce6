"""The judge: one request and the bytes of its response in, one outcome out."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from . import history
from .assembly import FAILED_FINISH, Assembler
from .exchange import Ending, Exchange
from .judgement import Judgement, judge_message
from .limits import MAX_EVENT_BYTES, MAX_RESPONSE_BYTES, LimitError
from .message import Message
from .request import Ask
from .sse import BOM, SseDecoder
from .symptoms import Boundary, Finding, Outcome, finding, quote, ranked
from .text_checks import foreign_text

_ABOUT_HISTORY = re.compile(r"reasoning|tool_call|tool.{0,3}message|role.{0,3}tool|arguments|assistant", re.IGNORECASE)
_ENDING_BOUNDARY = {"cut-stream": Boundary.TRANSPORT, "connection-failed": Boundary.TRANSPORT}
_ITS_OWN = (Boundary.TRANSPORT, Boundary.RUNTIME, Boundary.HARNESS, Boundary.HISTORY)
_PIECE = 64 << 10


class Judge:
    """Give it a response's bytes as they arrive, then call `finish`. It does no I/O and never raises."""

    def __init__(self, exchange: Exchange, status: int = 200, content_type: str | None = None) -> None:
        self._exchange, self._status = exchange, status
        kind = content_type.lower() if content_type else ""
        streamed = status == 200 and ("event-stream" in kind or ("json" not in kind and exchange.request.get("stream")))
        self._sse = SseDecoder() if streamed else None
        self._room = MAX_RESPONSE_BYTES if streamed else MAX_EVENT_BYTES
        self._assembler = Assembler()
        self._body: list[bytes] = []
        self._closed = False
        #: Set once the judge reads no further, so that the caller can hang up.
        self.stopped: Finding | None = None

    @property
    def started(self) -> bool:
        """Whether the first output token has arrived."""
        return self._assembler.started

    @property
    def finished(self) -> bool:
        """Whether a finish reason has arrived."""
        return self._assembler.first.finish_reason is not None

    @property
    def done(self) -> bool:
        """Whether `[DONE]` has arrived."""
        return self._assembler.done

    @property
    def events(self) -> int:
        return self._assembler.events

    @property
    def token_ids(self) -> Sequence[int]:
        """The completion's tokens, if the server sends them. Complete after `close`."""
        return self._assembler.first.token_ids

    def feed(self, data: bytes) -> None:
        if self.stopped:
            return
        self._room -= len(data)
        try:
            if self._room < 0:
                limit = MAX_RESPONSE_BYTES if self._sse else MAX_EVENT_BYTES
                raise LimitError(f"the response is over {limit >> 20} MiB")
            if self._sse is None:
                self._body.append(data)
            else:
                self._assembler.add(self._sse.feed(data))
        except Exception as error:
            self.stopped = _failure(error)

    def close(self) -> None:
        """Says that no more bytes will come. Needed only to read `token_ids` before `finish`."""
        if self._closed or self._status != 200 or self.stopped:
            return
        self._closed = True
        try:
            if self._sse:
                self._sse.finish()
            elif (body := b"".join(self._body).removeprefix(BOM).strip()).startswith(b"{"):
                self._assembler.add([body])
        except Exception as error:
            self.stopped = _failure(error)

    def finish(self, raw: str | None = None, ending: Ending | None = None, detail: str = "") -> Judgement:
        """`raw` is the completion before the server's parser. `ending` is why the response stopped early."""
        self.close()
        assembler = self._assembler
        result = Judgement(Outcome.CLEAN, [], Message(), self._status, assembler.events)
        if usage := assembler.usage:
            result.prompt_tokens, result.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        result.completion_tokens = result.completion_tokens or len(assembler.first.token_ids) or None
        found: list[Finding] = []
        try:
            self._judge(found, result, raw, ending, detail)
        except Exception as error:
            found.append(_failure(error))
        if found:
            firsts: dict[str, Finding] = {}
            for one in ranked(found):
                firsts.setdefault(one.symptom, one)
            result.findings = list(firsts.values())
            result.outcome = result.findings[0].outcome
        if ending == "aborted" and result.outcome is not Outcome.CORRUPT:
            result.outcome = Outcome.ABORTED
        return result

    def _judge(
        self, found: list[Finding], result: Judgement, raw: str | None, ending: Ending | None, detail: str
    ) -> None:
        ask, assembler, sse = Ask(self._exchange), self._assembler, self._sse
        if failure := self.stopped or self._failure(result, ask, ending, detail):
            found += [failure, *foreign_text(f"{assembler.error} {self._excerpt()}", "", ask)]
        if self._exchange.returned is not None:
            found += history.check(ask.body, self._exchange.returned)
        if self._status != 200:
            return
        messages = assembler.messages()
        result.message = messages[0]
        early = failure is not None or ending == "aborted"
        # In a response that broke off, half an event or a gateway's error page is only where it did so.
        if assembler.torn and not early:
            assembler.note("malformed-event", assembler.torn, Boundary.TRANSPORT)
        if sse and sse.stray and assembler.choices_seen and (not early or b'"choices"' in sse.stray):
            assembler.note("malformed-event", f"a line is no SSE field: {_text(sse.stray)}", Boundary.TRANSPORT)
        if assembler.findings and (assembler.choices_seen or sse or not ending):
            found += [one for one in assembler.findings.values() if not (failure and one.symptom == "cut-stream")]
        if assembler.choices_seen:
            for message in messages:
                judge_message(found, message, result, ask, raw if message is result.message else None, early)
        if "malformed-event" in assembler.findings:  # what an event took with it is no other layer's fault
            found[:] = [one if one.boundary in _ITS_OWN else replace(one, boundary=Boundary.UNKNOWN) for one in found]

    def _failure(self, result: Judgement, ask: Ask, ending: Ending | None, detail: str) -> Finding | None:
        """Why the response is no whole completion, if it is not."""
        assembler, status, sse = self._assembler, self._status, self._sse
        if status not in (0, 200):
            body = self._excerpt()
            if status in (400, 422) and ask.has_calls_in_history and _ABOUT_HISTORY.search(body):
                return finding("history-rejected", f"HTTP {status}: {quote(body, 300)}", Boundary.HISTORY)
            return finding("http-error", f"HTTP {status}: {quote(body, 300)}")
        if error := assembler.error:
            code = error.get("code") if isinstance(error, dict) else None
            result.status = code if type(code) is int and 400 <= code < 600 else 500
            return finding("error-event", quote(error.get("message", error) if isinstance(error, dict) else error, 300))
        if sse and sse.error:
            result.status = 500
            return finding("error-event", _text(sse.error))
        if (reason := assembler.first.finish_reason) in FAILED_FINISH:
            return finding("error-event", f"the finish reason is {reason!r}")
        if ending == "aborted":
            return None
        if ending and not (ending == "cut-stream" and assembler.done):
            return finding(
                ending, detail or "the response stopped early", _ENDING_BOUNDARY.get(ending, Boundary.UNKNOWN)
            )
        if not assembler.choices_seen and (sse.stray if sse else not assembler.torn):
            came = _text(sse.stray) if sse and sse.stray else quote(self._excerpt(), 200)
            return finding("not-a-completion", f"HTTP {status} with {came}", Boundary.TRANSPORT)
        if reason is None and (sse or not assembler.started):
            last = sse and (sse.stray or sse.finish())
            detail = f"no finish reason after {assembler.events} events" if sse else "the body stops early"
            return finding("cut-stream", f"{detail}, then {_text(last)}" if last else detail, Boundary.TRANSPORT)
        return None

    def _excerpt(self) -> str:
        return b"".join(self._body)[:2000].decode(errors="replace").strip()


def _text(data: bytes) -> str:
    return quote(data[:1200].decode(errors="replace").strip(), 300)


def _failure(error: Exception) -> Finding:
    if isinstance(error, LimitError):
        return finding("limit-exceeded", str(error))
    return finding("validator-crash", f"{type(error).__name__}: {quote(str(error), 200)}")


def judge_exchange(exchange: Exchange) -> Judgement:
    """Judges a recorded exchange."""
    response = exchange.response
    if response is None:
        raise ValueError("the exchange has no response")
    judge = Judge(exchange, response.status, response.content_type)
    body = response.body_bytes or response.body.encode(errors="surrogatepass")
    for at in range(0, len(body), _PIECE):
        judge.feed(body[at : at + _PIECE])
    return judge.finish(exchange.raw, exchange.ending, exchange.ending_detail)
