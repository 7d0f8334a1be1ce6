"""Raw text against the parsed message, which tells the model's faults from the server's."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from . import schema, values
from .differences import between
from .dsml import Completion, dialect_of_model, scan
from .inspection import inspect
from .marks import DSML, EOS, THINK_END, THINK_START, marks
from .message import Call, Message
from .request import Ask
from .symptoms import Boundary, Finding, Outcome, finding, quote
from .text_checks import foreign_text

_MAX_TWINS = 16
_IN_ANY_TEXT = ("repetition-loop", "garbage-tokens", "replacement-character")


def read(raw: str, message: Message, ask: Ask, cut: bool) -> Completion | None:
    """The completion that the raw text holds; None if the model does not write DSML."""
    named = dialect_of_model(str(ask.body.get("model")))
    if DSML not in raw and not _should_be_dsml(raw, message, ask, named):
        return None
    thinking = _starts_in_reasoning(raw, message, ask, cut)
    completion = scan(raw, ask.exchange.dialect, thinking=thinking, cut=cut, asked=ask.holds)
    # A name may be an alias, so it counts only where the server, too, did not take the block.
    refused = DSML in message.content or (not message.calls and not cut)
    if not ask.exchange.dialect and named and completion.dialect not in (None, named) and refused:
        return scan(raw, named, thinking=thinking, cut=cut, asked=ask.holds)
    return completion


def _should_be_dsml(raw: str, message: Message, ask: Ask, named: str | None) -> bool:
    """For a raw text without the DSML token."""
    if message.calls:
        if ask.forced and raw.rpartition(THINK_END)[2].lstrip().startswith(("[", "{")):
            return False  # some servers force a call with a grammar of plain JSON
        if not ask.exchange.dialect and any(mark.lastgroup == "foreign" for mark in marks(raw)):
            return False  # another model's markup, and the server read it: the name is an alias
    return bool(ask.exchange.dialect or named or (raw.endswith(EOS) and not message.calls))


def _starts_in_reasoning(raw: str, message: Message, ask: Ask, cut: bool) -> bool | None:
    """None leaves it to the raw text. A server may ignore the request's switch, and its parser may be set wrong."""
    asked = ask.thinking
    if message.reasoning:
        return None if asked is False and (THINK_END in raw or not cut) else True
    if asked and message.content.strip() and THINK_END not in raw:
        return False
    if asked is None and THINK_END in message.content and ask.holds(THINK_END):
        return False
    return asked


def attribute(
    raw: str, completion: Completion, message: Message, seen: list[Finding], ask: Ask, cut: bool
) -> list[Finding]:
    """Gives each finding `seen` in the message its boundary, and adds what only the raw text shows."""
    if completion.findings:
        # What the server made of damaged text follows from that damage.
        return [*completion.findings, *map(generated, [*foreign_text(raw, "raw", ask), *seen])]
    written = completion.message
    if not seen and not cut and _delivered_as_written(written, message):
        return []
    changes = list(_changes(completion, message, ask, cut))
    own = [_in_raw(generated(one), raw, completion, seen) for one in inspect(written, ask, cut=cut, leaks=False)]
    in_raw = {one.symptom for one in own}
    added = [one for one in seen if one.symptom not in in_raw]
    if cut:  # the unfinished value is in no field of the raw message
        own += map(generated, foreign_text(raw, "raw", ask))
        own += [generated(one) for one in added if one.symptom in _IN_ANY_TEXT and _shows(raw, one)]
        added = [one for one in added if all(one.symptom != other.symptom for other in own)]
    if not changes and not (cut or ask.forbidden):
        # The server delivered what the model wrote, so even a finding of the message alone starts there.
        return [*own, *map(generated, added)]
    outcome = Outcome.CORRUPT if changes else None
    blamed = [replace(one, boundary=Boundary.SERVER_PARSER, outcome=_worse(one, outcome)) for one in added]
    return [*own, *changes, *blamed]


def _delivered_as_written(written: Message, message: Message) -> bool:
    return (
        len(written.calls) == len(message.calls)
        and written.reasoning.strip() == message.reasoning.strip()
        and written.content.strip() == message.content.strip()
        and all(map(_identical, written.calls, message.calls))
    )


def _shows(raw: str, one: Finding) -> bool:
    """Whether the raw text, too, has what was found in an unfinished call."""
    return one.symptom != "replacement-character" or "\ufffd" in raw.rstrip("\ufffd")


def _identical(a: Call, b: Call) -> bool:
    return a.name == b.name and values.same(a.arguments, b.arguments)


def _worse(one: Finding, outcome: Outcome | None) -> Outcome:
    return outcome if outcome and one.outcome is Outcome.MISMATCH else one.outcome


def generated(one: Finding) -> Finding:
    if one.boundary is not Boundary.UNKNOWN:
        return one
    # No model can make up a valid marker: the engine handed it another request's state.
    return replace(one, boundary=Boundary.RUNTIME if one.symptom == "foreign-text" else Boundary.GENERATION)


def _in_raw(one: Finding, raw: str, completion: Completion, seen: list[Finding]) -> Finding:
    """Moves a finding's spot from the field that it was found in to the raw text."""
    written = completion.message
    if one.where in ("content", "reasoning"):
        start = len(THINK_START) if raw.startswith(THINK_START) else 0
        if one.where == "content" and raw.startswith(THINK_END, start + len(written.reasoning)):
            start += len(written.reasoning) + len(THINK_END)
        return replace(one, where="raw", offset=one.offset + start)
    if one.where.startswith("arguments:"):
        for key, (offset, length) in completion.spans[int(one.where.partition(":")[2])].items():
            if f".{key}" in one.detail or f"/{key}" in one.detail:
                return replace(one, where="raw", offset=offset, length=length)
        # A call read from raw text has no JSON to point into, but the delivered one has.
        twin = next((other for other in seen[:_MAX_TWINS] if other.detail == one.detail), None)
        return (
            replace(one, where=twin.where, offset=twin.offset, length=twin.length) if twin else replace(one, where="")
        )
    return one


def _parser(symptom: str, detail: str, span: tuple[int, int] | None = None) -> Finding:
    where, (offset, length) = ("raw", span) if span else ("", (0, 0))
    return finding(
        symptom, detail, Boundary.SERVER_PARSER, outcome=Outcome.CORRUPT, where=where, offset=offset, length=length
    )


def _changes(completion: Completion, message: Message, ask: Ask, cut: bool) -> Iterator[Finding]:
    if not ask.forbidden:
        yield from _changed_calls(completion, message, ask, cut)
    if not cut:
        yield from _changed_text(completion.message, message, ask)


def _changed_calls(completion: Completion, message: Message, ask: Ask, cut: bool) -> Iterator[Finding]:
    written, sent = completion.message.calls, message.calls
    if ask.body.get("parallel_tool_calls") is False and len(sent) == 1:
        written = written[:1]
    if cut:  # a parser may still have been holding back the last call of either
        held = bool(sent) and not sent[-1].arguments
        count = max(0, min(len(written) - 1, len(sent) - held))
        written, sent = written[:count], sent[:count]
    if len(written) != len(sent):
        symptom = "missing-call" if len(written) > len(sent) else "extra-call"
        yield _parser(symptom, f"the raw text has {len(written)} calls and the message {len(sent)}")
        return
    if all(map(_identical, written, sent)):
        return
    if Counter(call.identity() for call in written) == Counter(call.identity() for call in sent):
        yield _parser("reordered-calls", f"the calls arrive as {quote([call.name for call in sent])}")
        return
    for a, b, spans in zip(written, sent, completion.spans, strict=False):
        if _identical(a, b):
            continue
        if not b.name:
            yield _parser("broken-call-delta", f"the raw text calls {quote(a.name)}, but no name was sent")
        elif a.name != b.name:
            yield _parser("wrong-tool-name", f"the raw text calls {quote(a.name)} and the message {quote(b.name)}")
        elif b.arguments is None:
            yield _parser(
                "invalid-arguments-json", f"{a.name} is sound in the raw text, but arrives as {quote(b.text)}"
            )
        elif difference := between(a.name, _as_declared(a, b, ask), b.arguments, "the raw text"):
            yield _parser(difference.symptom, difference.detail, spans.get(difference.key))


def _as_declared(written: Call, sent: Call, ask: Ask) -> dict[str, Any]:
    """The raw arguments; or the delivered ones, where a parser only gave a mistyped call its declared types.

    That call is still a mismatch of the model's, but the server did not damage it.
    """
    raw, got, declared = written.arguments or {}, sent.arguments or {}, ask.schemas.get(written.name)
    if not schema.violation("", raw, declared, "") or schema.violation("", got, declared, ""):
        return raw
    if key := schema.wrapper_key(raw, declared):
        return got if _respelt(raw[key], got) else raw
    return got if raw.keys() == got.keys() and all(_respelt(raw[key], got[key]) for key in raw) else raw


def _respelt(a: Any, b: Any) -> bool:
    """Whether two values are the same, or one is the other's JSON text."""
    if isinstance(a, str) == isinstance(b, str):
        return values.same(a, b)
    text, value = (a, b) if isinstance(a, str) else (b, a)
    try:
        return values.same(values.parse(text), value)
    except ValueError:
        return False


def _changed_text(written: Message, message: Message, ask: Ask) -> Iterator[Finding]:
    thought, content = written.reasoning.strip(), written.content.strip()
    got_thought, got_content = message.reasoning.strip(), message.content.strip()
    got_thought = got_thought.removeprefix(THINK_START).lstrip()
    if ask.body.get("include_reasoning") is False:
        got_thought = thought
    if ask.body.get("stop") and content.startswith(got_content):
        content = got_content
    if ask.forced and not got_content:
        content = ""  # a forced call is delivered without content
    if thought != got_thought and thought and thought[-40:] in got_content:
        yield _parser("reasoning-in-content", f"the reasoning {quote(thought)} was delivered as content")
    elif content != got_content and content and content[:40] in got_thought[len(thought) :]:
        yield _parser("content-in-reasoning", f"the content {quote(content)} was delivered as reasoning")
    else:
        for field, wanted, got in (("reasoning", thought, got_thought), ("content", content, got_content)):
            if wanted != got and not got.startswith(wanted + ("\n\n<" if wanted else "<")):
                at = max(0, values.first_difference(wanted, got) - 20)
                yield _parser("lost-text", f"{field} has {quote(got[at:])} where the raw text has {quote(wanted[at:])}")
            elif wanted != got:
                symptom = "markup-in-content" if field == "content" else "call-in-reasoning"
                yield _parser(symptom, f"{field} goes on into the markup: {quote(got[len(wanted) :].lstrip())}")
