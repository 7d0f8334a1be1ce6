"""Finds text that repeats far more often than any answer needs to. What the request asked for is never a loop."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from . import values
from .request import Ask


class Need(NamedTuple):
    repeats: int
    size: int  # in UTF-8 bytes, so that Chinese needs about as many tokens as English


#: For each kind of unit, what makes a loop: one that the model came out of, and one that only a cut ended.
NEEDS = {
    "words": ((Need(16, 120), Need(8, 240), Need(5, 1000)), (Need(8, 100), Need(4, 400))),
    "code": ((Need(24, 400), Need(8, 4000)), (Need(8, 200), Need(4, 2000))),
    "filler in prose": ((Need(128, 2000),), (Need(32, 400),)),
    "filler": ((Need(128, 16_000),), (Need(64, 1000),)),
}
SHORTEST = 48
#: Each pass: the length of a probe, the distance between probes, and the longest period that it finds.
_PASSES = ((12, 32, 32), (32, 160, 4000))
#: What tables, padding, ruled lines, empty cells and arrays of zeros are made of.
_FILLER = re.compile(
    r"</?[a-z][^<>]{0,80}>|&nbsp;|\\[nrt]|\\[xu][0-9a-f]{2,4}|\b(?:0x[0-9a-f]+|null|none|nil|nan|n/a|true|false|nop)\b"
    r"""|[\s\d,.:;'"()\[\]{}|=*#~^+_/\\·•─-◿-]""",
    re.IGNORECASE,
)
_CODE = re.compile(r'[<>{}\[\]|=;_\\/\t"]|\d,\d')
_NUMBER = re.compile(r"(\d{1,7})(\s?(?:times|copies|zeros|遍|次))?")
_REPEAT = re.compile(r"\b(?:repeat\w*|times)\b|重复|遍", re.IGNORECASE)


def find_loop(text: str, ask: Ask, *, cut: bool, prose: bool, kind: str | None = None) -> tuple[int, int] | None:
    """The start and period of a loop. `prose` is for content and reasoning, as against a value."""
    fence = text.find("```") if prose else 0
    for start, end, period in _stretches(text):
        unit, repeats = text[start : start + period], (end - start) // period
        size, at_cut = len(unit.encode(errors="replace")) * repeats, cut and end >= len(text) - period
        if repeats >= 4 and size >= 100:
            needs = NEEDS[kind or _kind(unit, prose=not 0 <= fence <= start)][at_cut]
            if any(repeats >= need.repeats and size >= need.size for need in needs) and not _asked(
                unit, repeats, ask, at_cut
            ):
                return start, period
    return None


def _stretches(text: str) -> Iterator[tuple[int, int, int]]:
    """The start, end and period of periodic stretches. Probing, and skipping each one found, keeps it linear."""
    for probe, stride, longest in _PASSES:
        at, last = 0, len(text) - 2 * probe
        while at <= last:
            period = text.find(text[at : at + probe], at + 1, at + longest + probe) - at
            if period > 0 and text.startswith(text[at : at + period], at + period):
                start, end = _extent(text, at, period, stride)
                yield start, end, period
                at = max(at, end - stride - probe)
            at += stride


def _extent(text: str, at: int, period: int, stride: int) -> tuple[int, int]:
    low = max(0, at - stride - 2 * period)
    start = at - values.first_difference(text[low:at][::-1], text[low + period : at + period][::-1])
    end, step = at + period, 64
    while text[end : end + step] == text[end - period : end - period + step]:
        end, step = end + step, step * 2
    return start, end + values.first_difference(text[end : end + step], text[end - period : end - period + step])


def _kind(unit: str, prose: bool) -> str:
    # A stretch may start in the middle of a tag or a word, which is then whole only across two units.
    rest = len(_FILLER.sub("", unit * 3)) - len(_FILLER.sub("", unit * 2))
    if rest <= 0 or _is_table(unit) or (len(unit) == 1 and unit.isascii() and unit.isalpha()):
        return "filler in prose" if prose else "filler"
    return "words" if prose or (not _CODE.search(unit) and any(map(str.isalpha, unit))) else "code"


def _is_table(unit: str) -> bool:
    """Whether a unit is one short cell, or a row of them."""
    return unit.count("|") >= (1 if len(unit) <= 16 else 2) and "<|" not in unit * 2


def _asked(unit: str, repeats: int, ask: Ask, at_cut: bool) -> bool:
    """Whether the request holds a good part of the stretch, or its last words give the count."""
    if ask.holds_loosely(unit * max(3, repeats // 4)):
        return True
    for digits, times in _NUMBER.findall(ask.instruction):
        count = int(digits)
        if count >= 4 and (min(abs(count - repeats), abs(count - repeats * len(unit))) <= 1):
            return True
        if times and at_cut and count >= repeats:
            return True
    core = unit.strip(" \n.,!。，")
    return not at_cut and bool(core) and core in ask.instruction and _REPEAT.search(ask.instruction) is not None
