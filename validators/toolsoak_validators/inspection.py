"""Everything that one message shows on its own, be it the server's or the one in the raw text."""

import re
from collections.abc import Iterator

from . import expected, schema, text_checks, values
from .message import Message
from .request import Ask
from .symptoms import Finding, Outcome, finding, quote

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


def inspect(message: Message, ask: Ask, *, cut: bool, leaks: bool, dialect: str | None = None) -> list[Finding]:
    """`cut` excuses whatever is only unfinished. `leaks` is off for raw text, whose markup the scanner reads."""
    found: list[Finding] = []
    if message.reasoning:
        found += text_checks.sense(message.reasoning, "reasoning", ask, cut)
        if leaks:
            found += text_checks.leaks_in_reasoning(message, ask, cut)
    if message.content:
        found += text_checks.sense(message.content, "content", ask, cut)
        if leaks:
            found += text_checks.leaks_in_content(message, ask, cut, dialect)
    due = ask.exchange.expected_calls
    pairs = expected.pair(message.calls, due) if due else {}
    for number, call in enumerate(message.calls):
        # A call that equals the expected one holds nothing but what was asked for.
        if due and number in pairs and due[pairs[number]].allowed is None and due[pairs[number]].pinned is None:
            continue
        found += text_checks.in_arguments(call, number, ask, cut, leaks)
        if not cut:
            found += _against_tools(message, number, ask)
    if cut:
        return found
    if not message.calls:
        found += _without_calls(message, ask)
    if due is None:
        found += _repeats(message)
    elif len(pairs) != len(due) or len(pairs) != len(message.calls) or not due or ask.exchange.learnt:
        found += expected.marker_findings(message, ask)
        found += expected.compare(message, pairs, ask)
    return found


def _against_tools(message: Message, number: int, ask: Ask) -> Iterator[Finding]:
    call = message.calls[number]
    if not call.name:
        return
    if ask.forbidden:
        yield finding("extra-call", f"{quote(call.name)} was called under tool_choice none", outcome=Outcome.CORRUPT)
    elif ask.named and call.name != ask.named:
        detail = f"{quote(call.name)} was called although {ask.named} was forced"
        yield finding("wrong-tool-name", detail, outcome=Outcome.CORRUPT)
    elif call.name not in ask.schemas:
        outcome = None if _NAME.fullmatch(call.name) else Outcome.CORRUPT
        yield finding("wrong-tool-name", f"{quote(call.name)} is not a declared tool", outcome=outcome)
    elif call.arguments is not None and (
        broken := schema.violation(call.name, call.arguments, ask.schemas[call.name], f"arguments:{number}")
    ):
        yield broken


def _without_calls(message: Message, ask: Ask) -> Iterator[Finding]:
    content = message.content
    if not content.strip():
        detail = f"only reasoning, ending in {quote(message.reasoning[-60:])}" if message.reasoning else "nothing came"
        # A model may have nothing to add to a tool result.
        excusable = ask.follows_result and not ask.exchange.expected_calls
        yield finding("empty-reply", detail, outcome=Outcome.MISMATCH if excusable else None)
    elif "{" in content and ask.schemas and not ask.forbidden and ask.exchange.expected_calls != []:
        names = "|".join(map(re.escape, ask.schemas))
        written = re.search(
            rf'(?:^|\n)(?:{names})[ :(\n]{{0,3}}\{{\s*"|"name":\s*"(?:{names})",\s*"(?:arg|par)', content
        )
        if written:
            detail = f"the call is written as prose: {quote(content[written.start() :].lstrip())}"
            yield finding("call-as-text", detail, where="content", offset=written.start(), length=len(written[0]))
    if ask.forced:
        yield finding("missing-call", "a call was forced and none came", outcome=Outcome.CORRUPT)


def _repeats(message: Message) -> Iterator[Finding]:
    for earlier, call in zip(message.calls, message.calls[1:], strict=False):
        if call.name == earlier.name and call.arguments is not None and values.same(call.arguments, earlier.arguments):
            yield finding("extra-call", f"{quote(call.name)} is called twice with the same arguments")
            return
