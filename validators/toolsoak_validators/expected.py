"""The calls of a message against the expected ones. Their order is free."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from . import markers, values
from .differences import between
from .exchange import ExpectedCall
from .message import Call, Message
from .request import Ask
from .symptoms import Finding, finding, quote

_UNSIGNIFICANT = re.compile(r"[ ,./\-_*^]")
_SOURCE = "the expected call"


def _allowed(choices: Any, value: Any) -> bool:
    """BFCL's rule: any listed value, with strings compared apart from case, spaces and punctuation."""
    return any(_fits(choice, value) for choice in (choices if isinstance(choices, list) else [choices]))


def _fits(choice: Any, value: Any) -> bool:
    if isinstance(choice, str) and isinstance(value, str):
        choice, value = (_UNSIGNIFICANT.sub("", text).lower().replace("'", '"') for text in (choice, value))
    elif isinstance(choice, dict) and isinstance(value, dict):
        optional = (key for key, choices in choice.items() if isinstance(choices, list) and "" in choices)
        present = choice.keys() - optional <= value.keys() <= choice.keys()
        return present and all(_allowed(choice[key], item) for key, item in value.items())
    elif isinstance(choice, list) and isinstance(value, list):
        return len(choice) == len(value) and all(map(_fits, choice, value))
    return values.same(choice, value)


def satisfies(call: Call, expected: ExpectedCall) -> bool:
    got = call.arguments
    if call.name != expected.name or got is None:
        return False
    if expected.allowed is not None:
        return _fits(expected.allowed, got)
    if expected.pinned is not None:
        return all(key in got and values.same(expected.arguments.get(key), got[key]) for key in expected.pinned)
    return values.same(expected.arguments, got)


def pair(calls: list[Call], expected: list[ExpectedCall]) -> dict[int, int]:
    """The largest pairing of calls with expected calls that they satisfy, by position."""
    pairs = {}
    for at in range(min(len(calls), len(expected))):
        if satisfies(calls[at], expected[at]):
            pairs[at] = at
    if len(pairs) == len(expected):
        return pairs
    lacking = [wanted for wanted in range(len(expected)) if wanted not in pairs]
    if all(is_exact(one) for one in expected):  # then equal calls are interchangeable, and no search is needed
        spare: defaultdict[Hashable, list[int]] = defaultdict(list)
        for at in reversed(range(len(calls))):
            if at not in pairs:
                spare[calls[at].identity()].append(at)
        for wanted in lacking:
            if equal := spare.get(Call(expected[wanted].name, expected[wanted].arguments).identity()):
                pairs[equal.pop()] = wanted
        return pairs

    def place(wanted: int, tried: set[int]) -> bool:
        for at in sorted(range(len(calls)), key=pairs.__contains__):
            if at not in tried and satisfies(calls[at], expected[wanted]):
                tried.add(at)
                if at not in pairs or place(pairs[at], tried):
                    pairs[at] = wanted
                    return True
        return False

    for wanted in lacking:
        place(wanted, set())
    return pairs


def is_exact(expected: ExpectedCall) -> bool:
    return expected.allowed is None and expected.pinned is None


def _echoes_default(call: Call, wanted: dict[str, Any], ask: Ask) -> dict[str, Any]:
    """The arguments without those that only spell out a default of the schema."""
    schema = ask.schemas.get(call.name)
    declared = schema.get("properties") if isinstance(schema, dict) else None
    specs = declared if isinstance(declared, dict) else {}
    defaults = {key: spec["default"] for key, spec in specs.items() if isinstance(spec, dict) and "default" in spec}
    return {
        key: value
        for key, value in (call.arguments or {}).items()
        if key in wanted or key not in defaults or not values.same(defaults[key], value)
    }


def _unlike(call: Call, number: int, expected: ExpectedCall, ask: Ask) -> Iterator[Finding]:
    wanted, got = expected.arguments, _echoes_default(call, expected.arguments, ask)
    if expected.pinned is not None:
        wanted = {key: wanted.get(key) for key in expected.pinned}
        got = {key: value for key, value in got.items() if key in wanted}
    elif expected.allowed is not None:
        fitting = {key: value for key, value in got.items() if _allowed(expected.allowed.get(key, []), value)}
        wanted = wanted | fitting
    if difference := between(call.name, wanted, got, _SOURCE):
        value = got.get(difference.key)
        at = call.text.find(f'"{difference.key}"')
        length = len(difference.key) + 2 + min(len(str(value)) + 4, 80) if at >= 0 else 0
        yield finding(
            difference.symptom, difference.detail, where=f"arguments:{number}", offset=max(at, 0), length=length
        )


def compare(message: Message, pairs: dict[int, int], ask: Ask) -> Iterator[Finding]:
    """Findings for what `pairs` leaves over on either side."""
    exchange, calls = ask.exchange, message.calls
    expected = exchange.expected_calls or []
    taken = set(pairs.values())
    lacking = [call for at, call in enumerate(expected) if at not in taken]
    spare = {at: call for at, call in enumerate(calls) if at not in pairs}
    names = {call.name for call in lacking}
    by_name: defaultdict[str | None, list[int]] = defaultdict(list)  # None: the calls of a tool that is not lacking
    for at in reversed(spare):
        by_name[calls[at].name if calls[at].name in names else None].append(at)
    for wanted in lacking:
        if alike := by_name[wanted.name]:
            if (call := spare.pop(at := alike.pop())).arguments is not None:
                yield from _unlike(call, at, wanted, ask)
        elif others := by_name[None]:
            other = spare.pop(others.pop())
            yield finding("wrong-tool-name", f"{quote(other.name)} was called instead of {wanted.name}")
        else:
            yield finding("missing-call", f"no call of {wanted.name}: {len(calls)} made, {len(expected)} due")
    for call in spare.values():
        detail = f"{quote(call.name)} was not due: {len(calls)} made, {len(expected)} due"
        yield finding("drift" if exchange.learnt else "extra-call", detail)
    if exchange.learnt:
        for at, wanted_at in pairs.items():
            call = calls[at]
            if difference := between(call.name, expected[wanted_at].arguments, call.arguments or {}, "the reference"):
                yield finding("drift", difference.detail)


def marker_findings(message: Message, ask: Ask) -> Iterator[Finding]:
    """The request's own marker came back changed, or a final reply does not use the tool result."""
    marker, final = ask.exchange.marker, ask.exchange.expected_calls == []
    if marker is None:
        return
    texts = [message.content] if final else [t for call in message.calls for t in values.strings(call.arguments)]
    if any(marker in text for text in texts):
        return
    if attempt := next((text for text in texts if markers.resembles(marker, text)), None):
        at = max(0, attempt.find(markers.PREFIX))
        yield finding("altered-marker", f"{marker} came back as {quote(attempt[at : at + markers.LENGTH + 2])}")
    elif final and not message.calls:
        detail = f"the reply lacks {marker} from the tool result: {quote(message.content)}"
        yield finding("ignored-result", detail, where="content")
