"""Everything that one message shows on its own, be it the server's or the one in the raw text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from . import expected, schema, text_checks
from .marks import marks
from .message import Message
from .request import Ask
from .symptoms import Finding, Outcome, finding, quote

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
#: A name where a call written as prose would have it: before JSON, as a function call, in JSON, or as a tag.
_WRITTEN = re.compile(
    r"""^[^\w\n]{0,4}(?:(?:Action|Tool|Call\w{0,3}):[ ])?(?:functions\.)?([\w.-]{1,128})
        (?=[^\w{]{0,8}(?:json\s|Action[ ]Input:[ ])?\{\s{0,40}"|\(\w{1,64}=)
    | "(?:name|tool)":[ ]?"([\w.-]{1,128})",\s{0,40}"(?:arg|par|input)
    | <([\w.-]{1,128})>\s{0,40}[<{]
    | \b([\w.-]{1,128})\{"
    """,
    re.VERBOSE | re.MULTILINE,
)
#: How often one call makes a loop: in a whole message, and in one that only a cut ended.
_LOOPING_CALLS = (32, 8)


def inspect(message: Message, ask: Ask, *, cut: bool, leaks: bool, dialect: str | None = None) -> list[Finding]:
    """`cut` excuses whatever is only unfinished. `leaks` is off for raw text, whose markup the scanner reads."""
    found: list[Finding] = []
    if message.reasoning:
        found += text_checks.sense(message.reasoning, "reasoning", ask, cut)
        if leaks and marks(message.reasoning):
            found += text_checks.leaks_in_reasoning(message, ask, cut)
    if message.content:
        found += text_checks.sense(message.content, "content", ask, cut)
        if leaks:
            found += text_checks.leaks_in_content(message, ask, cut, dialect)
    due = ask.exchange.expected_calls
    pairs = expected.pair(message.calls, due) if due else {}
    for number, call in enumerate(message.calls):
        # A call that equals the expected one holds nothing but what was asked for.
        if due and number in pairs and expected.is_exact(due[pairs[number]]):
            continue
        found += text_checks.in_arguments(call, number, ask, cut, leaks)
        found += text_checks.foreign_text(f"{call.name} {call.id}", "", ask)
        # A cut may fall inside the last call's name, but not once its arguments have begun.
        if not cut or call.text or call is not message.calls[-1]:
            found += _against_tools(message, number, ask, cut)
    if len(message.calls) - len(pairs) > 1:
        found += _repeats(message, pairs, ask, cut)
    if cut:
        return [one for one in found if one.outcome is not Outcome.MISMATCH]
    if not message.calls:
        found += _without_calls(message, ask)
    if due is not None and (not len(pairs) == len(due) == len(message.calls) or not due or ask.exchange.learnt):
        found += expected.marker_findings(message, ask)
        found += expected.compare(message, pairs, ask)
    return found


def _against_tools(message: Message, number: int, ask: Ask, cut: bool) -> Iterator[Finding]:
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
    elif call.arguments is not None and not cut:
        broken = schema.violation(call.name, call.arguments, ask.schemas[call.name], f"arguments:{number}")
        yield from [broken] if broken else ()


def _without_calls(message: Message, ask: Ask) -> Iterator[Finding]:
    content = message.content
    if not content.strip():
        detail = f"only reasoning, ending in {quote(message.reasoning[-60:])}" if message.reasoning else "nothing came"
        # A model may have nothing to add to a tool result.
        excusable = ask.follows_result and not ask.exchange.expected_calls
        yield finding("empty-reply", detail, outcome=Outcome.MISMATCH if excusable else None)
    elif ask.schemas and not ask.forbidden and ask.exchange.expected_calls != []:
        candidates = _WRITTEN.finditer(content) if any(sign in content for sign in "{=<") else ()
        if written := next((match for match in candidates if match[match.lastindex or 0] in ask.schemas), None):
            detail = f"the call is written as prose: {quote(content[written.start() :].lstrip())}"
            yield finding("call-as-text", detail, where="content", offset=written.start(), length=len(written[0]))
        elif ask.exchange.expected_calls is None and not ask.forced and content.rstrip().endswith((":", "：")):
            yield finding("missing-call", f"the reply announces a step and stops: {quote(content.rstrip()[-60:])}")
    if ask.forced:
        yield finding("missing-call", "a call was forced and none came", outcome=Outcome.CORRUPT)


def _repeats(message: Message, pairs: dict[int, int], ask: Ask, cut: bool) -> Iterator[Finding]:
    calls = [call for at, call in enumerate(message.calls) if at not in pairs and call.arguments is not None]
    keys = [call.identity() for call in calls]
    for key, count in Counter(keys).most_common(1):
        name = quote(calls[keys.index(key)].name)
        if count >= _LOOPING_CALLS[cut] and not cut and str(count) in ask.instruction:
            return
        if count >= _LOOPING_CALLS[cut]:
            yield finding("repetition-loop", f"{name} is called {count} times with the same arguments")
        elif ask.exchange.expected_calls is None and count > 1:
            # Test, edit, test again is a plan. The same call twice running, or every call twice, is not.
            half = len(keys) // 2
            if keys[:half] == keys[half:] or any(a == b for a, b in pairwise(keys)):
                yield finding("extra-call", f"{name} is called {count} times with the same arguments")
