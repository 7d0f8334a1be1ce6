"""Markers: identifiers that name one request and verify themselves.

Any process can tell another request's marker from a damaged one with no registry. A marker holds 55 bits of
run, stage and index and a 25-bit checksum. The checksum also scrambles the rest, so neighbours look unrelated.
"""

import re
from hashlib import blake2b
from typing import NamedTuple

PREFIX = "TK-"
_DIGITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = [a + b for a in _DIGITS for b in _DIGITS]
_TO_BASE32 = str.maketrans(_DIGITS, "0123456789abcdefghijklmnopqrstuv")
PATTERN = re.compile(f"{PREFIX}[{_DIGITS}]{{16}}")
LENGTH = len(PREFIX) + 16
MAX_STAGES = 1 << 10


class Origin(NamedTuple):
    run: int  # 15 bits of the run's nonce
    stage: int
    number: int

    @property
    def request_id(self) -> str:
        return f"ts{self.run:04x}-{self.stage}-{self.number}"


def _hash(value: int, bits: int) -> int:
    return int.from_bytes(blake2b(value.to_bytes(8), digest_size=8).digest()) >> (64 - bits)


def make(origin: Origin) -> str:
    payload = origin.run << 40 | origin.stage << 30 | origin.number
    check = _hash(payload, 25)
    code = check << 55 | (payload ^ _hash(check, 55))
    return PREFIX + "".join([_PAIRS[code >> shift & 1023] for shift in range(70, -1, -10)])


def verify(marker: str) -> Origin | None:
    """The request that a marker names; None if it is damaged."""
    if not PATTERN.fullmatch(marker):
        return None
    code = int(marker[len(PREFIX) :].translate(_TO_BASE32), 32)
    check = code >> 55
    payload = (code & (1 << 55) - 1) ^ _hash(check, 55)
    if _hash(payload, 25) != check:
        return None
    return Origin(payload >> 40, payload >> 30 & 1023, payload & (1 << 30) - 1)


def resembles(marker: str, text: str) -> bool:
    """Whether the text holds an attempt at this marker: any six of its digits in a row."""
    return any(marker[at : at + 6] in text for at in range(len(PREFIX), LENGTH - 5))
