"""Learns what a request without expected calls gets at concurrency 1."""

from typing import Any

from toolsoak_validators import Call, Exchange, ExpectedCall, values
from toolsoak_validators.request import Ask


def learn(exchange: Exchange, samples: list[list[Call]]) -> list[ExpectedCall] | None:
    """The calls that every sample made; None if the samples are too few or have no call in common.

    An argument is pinned if it was the same each time and the prompt holds it.
    """
    if len(samples) < 2:
        return None
    prompt = Ask(Exchange(request={"messages": exchange.request.get("messages")}))
    stable = []
    others = [list(sample) for sample in samples[1:]]
    for call in samples[0]:
        alike = [max(rest, key=lambda other: _likeness(call, other), default=None) for rest in others]
        twins = [twin for twin in alike if twin is not None and twin.name == call.name]
        if len(twins) < len(others):
            continue
        for rest, twin in zip(others, twins, strict=True):
            rest.remove(twin)
        arguments = call.arguments or {}
        pinned = [
            key
            for key, value in arguments.items()
            if all(_agrees(twin, key, value) for twin in twins) and _copied(value, prompt)
        ]
        stable.append(ExpectedCall(call.name, arguments, pinned=pinned))
    return stable if stable or not any(samples) else None


def _agrees(call: Call, key: str, value: Any) -> bool:
    return call.arguments is not None and key in call.arguments and values.same(call.arguments[key], value)


def _likeness(call: Call, other: Call) -> tuple[bool, int]:
    return call.name == other.name, sum(_agrees(other, key, value) for key, value in (call.arguments or {}).items())


def _copied(value: Any, prompt: Ask) -> bool:
    if isinstance(value, dict | list):
        leaves = list(value.values() if isinstance(value, dict) else value)
        return bool(leaves) and all(_copied(leaf, prompt) for leaf in leaves)
    # A very short value is in almost any prompt by chance.
    return type(value) in (str, int, float) and len(str(value)) >= 3 and prompt.holds(str(value))
