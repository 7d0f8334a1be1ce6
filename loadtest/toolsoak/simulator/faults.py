"""The faults that the simulator can inject, and what triggers them."""

import difflib
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from toolsoak.errors import UsageError
from toolsoak.text import parse_duration

from .model import CLOSE, DSML, OPEN


def _alter(raw: str) -> str:
    """Changes the last character of the first value, or of the text."""
    match = re.search(rf'string="true">[^<]*?(\w)\W*?</{DSML}parameter>', raw) or re.search(r"(\w)\W*$", raw[-200:])
    if not match:
        return raw
    at = match.start(1) + (len(raw) - len(match.string))
    return raw[:at] + ("7" if raw[at] != "7" else "8") + raw[at + 1 :]


def _in_value(text: str) -> Callable[[str], str]:
    return lambda raw: raw.replace('string="true">', f'string="true">{text}', 1) if DSML in raw else raw + text


#: Faults of the model, which change the raw text.
GENERATION: dict[str, Callable[[str], str]] = {
    "missing-open-wrapper": lambda raw: raw.replace(f"{OPEN}\n", "", 1),
    "misspelt-markup": lambda raw: raw.replace(OPEN, f"<{DSML}toolcalls>", 1),
    "unclosed-markup": lambda raw: raw.removesuffix(f"\n{CLOSE}"),
    "special-token-leak": _in_value("<｜begin▁of▁sentence｜>"),
    "garbage-tokens": _in_value("sea搜 ратур ]]_ 값을ifold ώστε}}$ 곧ม "),
    "repetition-loop": _in_value("and again " * 60),
    "altered-value": _alter,
    "altered-marker": lambda raw: re.sub(r"(TK-\w{9})\w", r"\1", raw, count=1),
    "no-call": lambda raw: raw.partition(f"\n\n{OPEN}")[0] + "I will do that next." if OPEN in raw else raw,
    "empty-reply": lambda _: "",
}
PARSER = ("parser-alters-value", "parser-drops-call", "parser-leaks-markup", "parser-breaks-json")
SERVER = ("crossed-answers", "cut-stream", "error-event", "http-500", "http-429", "stall")
KINDS = (*GENERATION, *PARSER, *SERVER)
TRIGGERS = ("long-output", "long-context", "after-abort", "cache-hit", "streamed", "thinking", "later-turn")


class Situation(NamedTuple):
    in_flight: int
    uptime: float  # since the first chat request
    triggers: set[str]


@dataclass
class Fault:
    kind: str
    rate: float = 1.0
    from_concurrency: int = 1
    after: float = 0.0
    until: float = float("inf")
    only: str | None = None
    lasting: bool = False  # once the concurrency has been reached, the fault stays at any load
    reached: bool = False

    def strikes(self, now: Situation, rng: random.Random) -> bool:
        self.reached = now.in_flight >= self.from_concurrency or (self.lasting and self.reached)
        due = self.reached and self.after <= now.uptime < self.until
        return due and (self.only is None or self.only in now.triggers) and rng.random() < self.rate


def parse(text: str) -> Fault:
    """From KIND[,rate=R][,from=N][,after=T][,until=T][,only=TRIGGER][,lasting]."""
    kind, *options = (part.strip() for part in text.split(","))
    fault = Fault(_choose(kind, KINDS, "fault"))
    for option in options:
        key, _, value = option.partition("=")
        try:
            match _choose(key, ("rate", "from", "after", "until", "only", "lasting"), "fault option"):
                case "rate":
                    fault.rate = float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
                    if not 0 <= fault.rate <= 1:
                        raise ValueError("a rate is between 0 and 1")
                case "from":
                    fault.from_concurrency = int(value)
                case "after" | "until":
                    setattr(fault, key, parse_duration(value))
                case "only":
                    fault.only = _choose(value, TRIGGERS, "trigger")
                case _:
                    fault.lasting = True
        except ValueError as error:
            raise UsageError(f"--fault {text}: bad {key}: {error}") from None
    return fault


def _choose(name: str, known: tuple[str, ...], what: str) -> str:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        raise UsageError(
            f"unknown {what} {name!r}; " + (f"did you mean {close[0]}?" if close else f"use {', '.join(known)}")
        )
    return name
