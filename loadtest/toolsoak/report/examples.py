"""Damaged exchanges, made ready to show."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from toolsoak_validators import SYMPTOMS, Exchange, Finding, Judgement, Outcome, judge_exchange

MAX_EXAMPLES = 12
_AROUND, _LONGEST_SPOT, _LONGEST_CALL, _MAX_CALLS = 260, 300, 1200, 8


class Spot(NamedTuple):
    label: str
    before: str
    text: str
    after: str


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
    def next_test(self) -> str:
        return SYMPTOMS[self.findings[0].symptom].next_test if self.findings else ""


def _text_at(where: str, exchange: Exchange, judgement: Judgement) -> tuple[str, str]:
    message, (field, _, number) = judgement.message, where.partition(":")
    if field == "arguments":
        return f"arguments of call {int(number) + 1}", "".join(call.text for call in message.calls[int(number) :][:1])
    texts = {"raw": exchange.raw or "", "content": message.content, "reasoning": message.reasoning}
    return "raw text" if field == "raw" else field, texts.get(field, "")


def _spot(exchange: Exchange, judgement: Judgement) -> Spot | None:
    located = ((one, *_text_at(one.where, exchange, judgement)) for one in judgement.findings if one.where)
    for one, label, text in located:
        if text:
            start, end = one.offset, one.offset + min(one.length, _LONGEST_SPOT)
            before = ("…" if start > _AROUND else "") + text[max(0, start - _AROUND) : start]
            after = text[end : end + _AROUND] + ("…" if len(text) > end + _AROUND else "")
            return Spot(label, before.lstrip("\n"), text[start:end], after)
    if exchange.raw is not None and judgement.findings:
        return Spot("raw text", _clipped(exchange.raw.lstrip("\n")), "", "")
    return None


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_CALL else f"{text[:_LONGEST_CALL]}… ({len(text):,} characters)"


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


def choose(evidence: Iterable[Exchange], variable: str | None = None, value: str | None = None) -> list[Exchange]:
    """One exchange for each kind of fault, worst first. Those of the given slice are preferred."""
    best: dict[tuple[str, ...], tuple[tuple[int, bool, int], Exchange]] = {}
    order = list(Outcome)
    for position, exchange in enumerate(evidence):
        context = exchange.context
        if context.get("findings") and context["outcome"] not in (Outcome.CLEAN, Outcome.ABORTED):
            kind = (context["outcome"], context["findings"][0]["symptom"], context["findings"][0]["boundary"])
            rank = (order.index(context["outcome"]), not in_slice(context, variable, value), position)
            if kind not in best or rank < best[kind][0]:
                best[kind] = (rank, exchange)
    return [exchange for _, exchange in sorted(best.values(), key=lambda pair: pair[0])[:MAX_EXAMPLES]]
