"""Judges one assembled message: its arguments, its envelope, its text, and the raw text behind it."""

import re
from collections.abc import Iterator

import msgspec

from . import raw as raw_text
from . import values
from .dsml import dialect_of_model
from .inspection import inspect
from .marks import EOS
from .message import Call, Message
from .request import Ask
from .symptoms import Boundary, Finding, Outcome, finding, quote
from .text_checks import foreign_text

_CHARACTERS_PER_TOKEN = 3
_OVERSHOOT = 16  # tokens that one step of speculative decoding may add past the cap
#: Half a tag, which a parser may leave at the end of a call that it could not finish.
_HALF_TAG = re.compile(r"</?(?:｜[^<>]{0,40})?$")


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


def judge_message(
    found: list[Finding], message: Message, result: Judgement, ask: Ask, raw: str | None, early: bool
) -> None:
    """Adds to `found`. `early` says that an error or an abort ended the response."""
    seen = []
    for number, call in enumerate(message.calls):
        if problem := _parse_arguments(call, number):
            seen.append(problem)
    capped = not early and _capped(message, result, ask, raw, bool(seen))
    cut = early or capped
    if capped:
        cap = f"the cap of {ask.max_tokens} tokens" if ask.max_tokens else "the server's cap on tokens"
        found.append(finding("length-cutoff", f"stopped at {cap}"))
    if cut and seen:
        # A cap ends only the last call. A stream that breaks off may have been sending several in turns.
        first = 0 if early else len(message.calls) - 1
        broken = [(at, call) for at, call in enumerate(message.calls) if call.arguments is None]
        seen = [one for one, (at, call) in zip(seen, broken, strict=True) if at < first or not _unfinished(call.text)]
    found += _envelope(message, capped, cut)
    dialect = ask.exchange.dialect or dialect_of_model(str(ask.body.get("model"))) if message.content else None
    seen += inspect(message, ask, cut=cut, leaks=True, dialect=dialect)
    if raw is None:
        found += seen
    elif completion := raw_text.read(raw, message, ask, cut):
        result.raw_checked, result.dialect = True, completion.dialect
        found += raw_text.attribute(raw, completion, message, seen, ask, cut)
    else:
        found += [*seen, *map(raw_text.generated, foreign_text(raw, "raw", ask))]


def _parse_arguments(call: Call, number: int) -> Finding | None:
    try:
        parsed = values.parse(call.text) if call.text.strip() else {}
    except values.DuplicateKeyError:
        detail = f"{call.name} has a key twice: {quote(call.text)}"
        return finding("duplicate-parameter", detail, where=f"arguments:{number}")
    except ValueError as error:
        at = getattr(error, "pos", 0)
        detail = f"{call.name}: {error}: {quote(call.text[max(0, at - 40) :])}"
        return finding("invalid-arguments-json", detail, where=f"arguments:{number}", offset=at, length=20)
    if isinstance(parsed, dict):
        call.arguments = parsed
        return None
    detail = f"{call.name} got a {values.kind(parsed)}, not an object: {quote(call.text)}"
    return finding("invalid-arguments-json", detail, where=f"arguments:{number}", length=len(call.text))


def _unfinished(text: str) -> bool:
    """Whether a cut explains arguments that do not parse. A parser may have added closers of its own after it."""
    return values.is_unfinished(text) or values.is_unfinished(_HALF_TAG.sub("", text.rstrip(' \n"]}')))


def _capped(message: Message, result: Judgement, ask: Ask, raw: str | None, unfinished: bool) -> bool:
    """Whether the token cap ended the message. Some servers say `tool_calls` then, so the count decides too."""
    if message.finish_reason == "length":
        return True
    if ask.max_tokens is None or ask.body.get("n") not in (None, 1) or (raw and raw.endswith(EOS)):
        return False
    if result.completion_tokens is not None:
        return 0 <= result.completion_tokens - ask.max_tokens <= _OVERSHOOT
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
    elif message.finish_reason == "repetition":
        yield finding("repetition-loop", "the server stopped the model for repeating itself", Boundary.GENERATION)
    ids: set[str] = set()
    for number, call in enumerate(message.calls):
        if cut and call is message.calls[-1] and not call.text:
            break
        if not call.name:
            yield finding("broken-call-delta", f"call {number} never got a name", parser)
        elif not call.id.strip() or call.id in ids:
            problem = f"shares the id {quote(call.id)}" if call.id.strip() else "has no id"
            yield finding("bad-call-id", f"call {number} ({quote(call.name)}) {problem}", parser)
        ids.add(call.id)
