"""The judge: one request and the bytes of its response in, one outcome out."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from . import history, values
from . import raw as raw_text
from .assembly import Assembler
from .dsml import dialect_of_model
from .exchange import Ending, Exchange
from .inspection import inspect
from .limits import MAX_EVENT_BYTES, MAX_RESPONSE_BYTES, LimitError
from .message import Message
from .request import Ask
from .sse import SseDecoder
from .symptoms import Boundary, Finding, Outcome, finding, quote, ranked
from .text_checks import sense

_ABOUT_HISTORY = re.compile(r"reasoning|tool_call|tool.{0,3}message|role.{0,3}tool|arguments|assistant", re.IGNORECASE)
_FAILED_FINISH = ("abort", "error", "insufficient_system_resource")
_ENDING_BOUNDARY = {"cut-stream": Boundary.TRANSPORT, "connection-failed": Boundary.TRANSPORT}
_CHARACTERS_PER_TOKEN = 3


class Judgement(msgspec.Struct):
    outcome: Outcome
    findings: list[Finding]  # the deciding one first
    message: Message
    status: int  # of the response, or of the error event inside it
    events: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    raw_checked: bool = False
    dialect: str | None = None  # that the raw text was written in


class Judge:
    """Give it a response's bytes as they arrive, then call `finish`. It does no I/O and never raises."""

    def __init__(self, exchange: Exchange, status: int = 200, content_type: str | None = None) -> None:
        self._exchange, self._status = exchange, status
        streamed = "text/event-stream" in content_type.lower() if content_type else exchange.request.get("stream")
        self._sse = SseDecoder() if streamed and status == 200 else None
        self._assembler = Assembler()
        self._body: list[bytes] = []
        self._size = 0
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
        self._size += len(data)
        limit = MAX_RESPONSE_BYTES if self._sse else MAX_EVENT_BYTES
        try:
            if self._size > limit:
                raise LimitError(f"the response is over {limit >> 20} MiB")
            if self._sse:
                self._assembler.add(self._sse.feed(data))
            else:
                self._body.append(data)
        except Exception as error:
            self.stopped = _failure(error)

    def close(self) -> None:
        """Says that no more bytes will come. Needed only to read `token_ids` before `finish`."""
        if self._sse or self._status != 200 or self.stopped or self._assembler.events:
            return
        body = b"".join(self._body).removeprefix(b"\xef\xbb\xbf").strip()
        try:
            if body.startswith(b"{"):
                self._assembler.add([body])
        except Exception as error:
            self.stopped = _failure(error)

    def finish(self, raw: str | None = None, ending: Ending | None = None, detail: str = "") -> Judgement:
        """`raw` is the completion before the server's parser. `ending` is why the response stopped early."""
        self.close()
        assembler = self._assembler
        usage = assembler.usage
        result = Judgement(Outcome.CLEAN, [], Message(), self._status, assembler.events)
        result.prompt_tokens = usage.prompt_tokens
        result.completion_tokens = usage.completion_tokens or len(self.token_ids) or None
        found: list[Finding] = []
        try:
            found += self._judge(result, raw, ending, detail)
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

    def _judge(self, result: Judgement, raw: str | None, ending: Ending | None, detail: str) -> Iterator[Finding]:
        ask, assembler = Ask(self._exchange), self._assembler
        failure = self.stopped or self._failure(result, ask, ending, detail)
        if failure:
            yield failure
        if self._exchange.returned is not None:
            yield from history.check(ask.body, self._exchange.returned)
        if self._status != 200:
            return
        messages = assembler.messages()
        result.message = messages[0]
        early = failure is not None or ending == "aborted"
        if self._sse and assembler.choices_seen and self._sse.stray:
            assembler.note("malformed-event", f"a line is no SSE field: {quote(self._sse.stray)}", Boundary.TRANSPORT)
        if assembler.choices_seen or self._sse or not ending:
            yield from assembler.findings.values()
        for message in messages if assembler.choices_seen else ():
            yield from self._one(message, result, ask, raw if message is result.message else None, early)

    def _one(self, message: Message, result: Judgement, ask: Ask, raw: str | None, early: bool) -> Iterator[Finding]:
        unparsed = list(_parse_arguments(message))
        capped = not early and _capped(message, result, ask, raw, bool(unparsed))
        cut = early or capped
        if capped:
            yield finding("length-cutoff", f"stopped at the cap of {ask.max_tokens or 'the context'} tokens")
        yield from _envelope(message, capped, cut)
        last = f"arguments:{len(message.calls) - 1}"
        seen = [one for one in unparsed if not (cut and one.where == last)]
        dialect = ask.exchange.dialect or dialect_of_model(str(ask.body.get("model"))) if message.content else None
        seen += inspect(message, ask, cut=cut, leaks=True, dialect=dialect)
        completion = None if raw is None else raw_text.read(raw, message, ask, cut)
        if raw is None or completion is None:
            yield from seen
            return
        result.raw_checked, result.dialect = True, completion.dialect
        yield from raw_text.attribute(raw, completion, message, seen, ask, cut)
        if cut:  # the unfinished value is in no field of the raw message
            shown = {"foreign-text", *(one.symptom for one in seen)}
            yield from (raw_text.generated(one) for one in sense(raw, "raw", ask, cut) if one.symptom in shown)

    def _failure(self, result: Judgement, ask: Ask, ending: Ending | None, detail: str) -> Finding | None:
        """Why the response is no whole completion, if it is not."""
        assembler, status = self._assembler, self._status
        if status not in (0, 200):
            body = self._excerpt()
            if status in (400, 422) and ask.has_calls_in_history and _ABOUT_HISTORY.search(body):
                return finding("history-rejected", f"HTTP {status}: {quote(body, 300)}", Boundary.HISTORY)
            return finding("http-error", f"HTTP {status}: {quote(body, 300)}")
        if error := assembler.error:
            code = error.get("code") if isinstance(error, dict) else None
            result.status = code if type(code) is int and 400 <= code < 600 else 500
            return finding("error-event", quote(error.get("message", error) if isinstance(error, dict) else error, 300))
        if (reason := assembler.first.finish_reason) in _FAILED_FINISH:
            return finding("error-event", f"the finish reason is {reason!r}")
        if ending == "aborted":
            return None
        if ending and not (ending == "cut-stream" and assembler.done):
            return finding(
                ending, detail or "the response stopped early", _ENDING_BOUNDARY.get(ending, Boundary.UNKNOWN)
            )
        if not assembler.choices_seen and not (self._sse and not self._sse.stray and not self._sse.finish()):
            text = self._sse.stray or self._sse.finish() if self._sse else None
            came = self._excerpt() if text is None else text[:300].decode(errors="replace")
            if not came.startswith("data"):
                return finding("not-a-completion", f"HTTP 200 with {quote(came, 200)}", Boundary.TRANSPORT)
        if not self.finished and (self._sse or not assembler.started):
            return finding("cut-stream", f"no finish reason after {assembler.events} events", Boundary.TRANSPORT)
        return None

    def _excerpt(self) -> str:
        return b"".join(self._body)[:2000].decode(errors="replace").strip()


def _failure(error: Exception) -> Finding:
    if isinstance(error, LimitError):
        return finding("limit-exceeded", str(error))
    return finding("validator-crash", f"{type(error).__name__}: {quote(str(error), 200)}")


def _parse_arguments(message: Message) -> Iterator[Finding]:
    for number, call in enumerate(message.calls):
        where = f"arguments:{number}"
        try:
            parsed = values.parse(call.text) if call.text.strip() else {}
        except values.DuplicateKeyError:
            yield finding("duplicate-parameter", f"{call.name} has a key twice: {quote(call.text)}", where=where)
        except ValueError as error:
            at = getattr(error, "pos", 0)
            detail = f"{call.name}: {error}: {quote(call.text[max(0, at - 40) :])}"
            yield finding("invalid-arguments-json", detail, where=where, offset=at, length=20)
        else:
            if isinstance(parsed, dict):
                call.arguments = parsed
            else:
                detail = f"{call.name} got a {values.kind(parsed)}, not an object: {quote(call.text)}"
                yield finding("invalid-arguments-json", detail, where=where, length=len(call.text))


def _capped(message: Message, result: Judgement, ask: Ask, raw: str | None, unfinished: bool) -> bool:
    """Whether the token cap ended the message. Some servers say `tool_calls` then, so the count decides too."""
    if message.finish_reason == "length":
        return True
    if ask.max_tokens is None or ask.body.get("n") not in (None, 1):
        return False
    if result.completion_tokens is not None:
        return result.completion_tokens >= ask.max_tokens
    # With no count at all, an unfinished call is put down to the cap if its text is long enough to have met it.
    size = len(raw) if raw is not None else sum(len(call.text) for call in message.calls) + len(message.reasoning)
    return unfinished and size >= _CHARACTERS_PER_TOKEN * ask.max_tokens


def _envelope(message: Message, capped: bool, cut: bool) -> Iterator[Finding]:
    """What only the server's side of a message can get wrong."""
    parser = Boundary.SERVER_PARSER
    if message.finish_reason == "tool_calls" and capped:
        yield finding("wrong-finish-reason", "finish is tool_calls at the token cap", parser, outcome=Outcome.TRUNCATED)
    elif message.finish_reason == "tool_calls" and not message.calls:
        yield finding("wrong-finish-reason", "finish is tool_calls, but there is no call", parser)
    ids: set[str] = set()
    for number, call in enumerate(message.calls):
        if cut and call is message.calls[-1] and not call.text:
            break
        if not call.name:
            yield finding("broken-call-delta", f"call {number} never got a name", parser)
        elif not call.id or call.id in ids:
            problem = f"shares the id {quote(call.id)}" if call.id else "has no id"
            yield finding("bad-call-id", f"call {number} ({quote(call.name)}) {problem}", parser)
        ids.add(call.id)


def judge_exchange(exchange: Exchange) -> Judgement:
    """Judges a recorded exchange."""
    response = exchange.response
    if response is None:
        raise ValueError("the exchange has no response")
    judge = Judge(exchange, response.status, response.content_type)
    judge.feed(response.body_bytes or response.body.encode(errors="surrogatepass"))
    return judge.finish(exchange.raw, exchange.ending, exchange.ending_detail)
