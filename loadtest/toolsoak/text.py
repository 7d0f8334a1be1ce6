"""Numbers and durations as people write and read them, and text made safe to show."""

import re

_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|s|m|h|d|$)\s*")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400}
# Control characters, bidirectional overrides and half characters: all that could steer a terminal or break XML.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def parse_duration(text: str) -> float:
    """Seconds from "90", "20ms", "45m" or "1h30m"."""
    text = text.strip().lower()
    if not text or len(text) > 40 or _DURATION.sub("", text):
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 90s, 45m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 3600:
        return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
    return f"{seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min"


def percent(rate: float | None) -> str:
    if rate is None:
        return "–"
    return f"{rate:.0%}" if rate == 0 or 0.1 <= rate < 0.995 or rate == 1 else f"{float(f'{rate * 100:.2g}'):g}%"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def visible(text: str) -> str:
    """The text with every character that is not plainly printable spelt out, but for newlines and tabs."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
