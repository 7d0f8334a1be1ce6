"""Damaged exchanges, made ready to show."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from toolsoak.verdict.summary import Summary
from toolsoak_validators import Call, Exchange, ExpectedCall, Finding, Judgement, Outcome, judge_exchange

MAX_EXAMPLES = 12
_AROUND, _LONGEST_SPOT, _LONGEST_CALL, _MAX_CALLS = 260, 300, 1200, 8
_RAW = "raw text"


class Spot(NamedTuple):
    label: str
    before: str
    text: str
    after: str
    marked: bool = True  # an empty mark is where something is missing


class Example(NamedTuple):
    exchange: Exchange
    judgement: Judgement
    spot: Spot | None
    parsed: list[str] | None
    expected: list[str] | None

    @property
    def findings(self) -> list[Finding]:
        return self.judgement.findings

    @property
    def spots(self) -> list[Spot]:
        """The damaged spot, and the raw text as well if the spot is in what the parser made of it."""
        raw = _ending((self.exchange.raw or "").lstrip("\n"))
        beside = raw and self.spot and self.spot.label != _RAW
        return [*([self.spot] if self.spot else []), *([Spot(_RAW, raw, "", "", marked=False)] if beside else [])]

    @property
    def prompt(self) -> str:
        """The end of the request's last message, which is where the task is."""
        messages = self.exchange.request.get("messages")
        last = messages[-1] if isinstance(messages, list) and messages else None
        content = last.get("content") if isinstance(last, dict) else None
        return _ending(
            content if isinstance(content, str) else json.dumps(content, ensure_ascii=False) if content else ""
        )

    @property
    def next_test(self) -> str:
        return self.findings[0].next_test if self.findings else ""


def _text_at(where: str, exchange: Exchange, judgement: Judgement) -> tuple[str, str]:
    message, (field, _, number) = judgement.message, where.partition(":")
    if field == "arguments":
        return f"arguments of call {int(number) + 1}", "".join(call.text for call in message.calls[int(number) :][:1])
    texts = {"raw": exchange.raw or "", "content": message.content, "reasoning": message.reasoning}
    return _RAW if field == "raw" else field, texts.get(field, "")


def _departure(call: Call, expected: list[ExpectedCall]) -> tuple[int, int] | None:
    """The offset and length at which a call's arguments stop being JSON, or first hold a value that was not due."""
    try:
        arguments = json.loads(call.text)
    except json.JSONDecodeError as error:
        return error.pos, len(call.text) - error.pos
    except (ValueError, RecursionError):
        return None
    due = [one for one in expected if one.name == call.name and one.pinned is None and one.allowed is None]
    for key, value in arguments.items() if due and isinstance(arguments, dict) else ():
        if all(key not in one.arguments or one.arguments[key] != value for one in due):
            name, written = (re.escape(json.dumps(part, ensure_ascii=False)) for part in (key, value))
            if len(written) < _LONGEST_CALL and (found := re.search(rf"{name}\s*:\s*({written})", call.text)):
                return found.start(1), len(found[1])
    return None


def _places(exchange: Exchange, judgement: Judgement) -> Iterator[tuple[str, int, int]]:
    """Where the findings point. Failing that, where the parsed calls go wrong."""
    yield from ((one.where, one.offset, one.length) for one in judgement.findings if one.where)
    if judgement.outcome in (Outcome.CORRUPT, Outcome.MISMATCH):
        for number, call in enumerate(judgement.message.calls[:_MAX_CALLS]):
            if place := _departure(call, exchange.expected_calls or []):
                yield f"arguments:{number}", *place


def _spot(exchange: Exchange, judgement: Judgement) -> Spot | None:
    for where, start, length in _places(exchange, judgement):
        label, text = _text_at(where, exchange, judgement)
        if text:
            end = start + min(length, _LONGEST_SPOT)
            before = ("…" if start > _AROUND else "") + text[max(0, start - _AROUND) : start]
            after = text[end : end + _AROUND] + ("…" if len(text) > end + _AROUND else "")
            return Spot(label, before.lstrip("\n"), text[start:end], after)
    if not judgement.findings:
        return None
    body = exchange.response.body if exchange.response else ""
    # Errors and calls both come last, so a long text is shown by its end.
    choices = [
        (_RAW, _ending((exchange.raw or "").lstrip("\n"))),
        ("content", _ending(judgement.message.content)),
    ]
    if judgement.outcome is Outcome.ERROR:
        choices = [("response body", _ending(body.strip()))]
    return next((Spot(label, text, "", "", marked=False) for label, text in choices if text), None)


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_CALL else f"{text[:_LONGEST_CALL]}… ({len(text):,} characters)"


def _ending(text: str) -> str:
    return text if len(text) <= _LONGEST_CALL else f"…{text[-_LONGEST_CALL:]}"


def example(exchange: Exchange, judgement: Judgement | None = None) -> Example:
    judgement = judgement or judge_exchange(exchange)
    parsed = [_clipped(f"{call.name} {call.text}") for call in judgement.message.calls[:_MAX_CALLS]]
    expected = None
    if exchange.expected_calls is not None:
        due = exchange.expected_calls[:_MAX_CALLS]
        expected = [_clipped(f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}") for call in due]
    return Example(exchange, judgement, _spot(exchange, judgement), parsed if judgement.events else None, expected)


def in_slice(context: dict[str, Any], variable: str | None, value: str | None) -> bool:
    """Whether saved evidence belongs to a slice, as far as it tells."""
    known = {**context.get("variables", {}), "replica": context.get("replica")}
    return variable not in known or known[variable] == value


def choose(evidence: Iterable[Exchange], summary: Summary) -> list[Exchange]:
    """One exchange for each kind of fault. The first bears the verdict out; the rest follow, worst first."""
    best: dict[tuple[str, ...], tuple[tuple[int, ...], Exchange]] = {}
    order, rise = list(Outcome), summary.rise
    for position, exchange in enumerate(evidence):
        outcome, findings = exchange.context.get("outcome"), exchange.context.get("findings")
        if findings and exchange.response and outcome not in (Outcome.CLEAN, Outcome.ABORTED):
            kind = (str(outcome), findings[0]["symptom"], findings[0]["boundary"])
            severity = -1 if rise and outcome == rise.kind else order.index(Outcome(kind[0]))
            elsewhere = rise is not None and not in_slice(exchange.context, rise.variable, rise.value)
            rank = (severity, kind[2] != summary.boundary, elsewhere, position)
            if kind not in best or rank < best[kind][0]:
                best[kind] = (rank, exchange)
    return [exchange for _, exchange in sorted(best.values(), key=lambda pair: pair[0])[:MAX_EXAMPLES]]
