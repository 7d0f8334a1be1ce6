"""Signs that a model has stopped making sense: loops and noise. What the request asked for is never one."""

import re
from collections import deque

from .request import Ask

_PROBE, _MAX_PERIOD, _STRIDE = 24, 1000, 96
_MIN_LOOP = 240

_SCRIPTS = {
    "greek": "\u0370-\u03ff",
    "cyrillic": "\u0400-\u052f",
    "armenian": "\u0530-\u058f",
    "hebrew": "\u0590-\u05ff",
    "arabic": "\u0600-\u06ff",
    "indic": "\u0900-\u0dff",
    "thai": "\u0e00-\u0eff",
    "georgian": "\u10a0-\u10ff",
    "cjk": "\u3040-\u30ff\u3400-\u9fff",
    "hangul": "\uac00-\ud7af",
}
_ANY_SCRIPT = "".join(_SCRIPTS.values())
_RUN = re.compile("|".join(f"(?P<{name}>[{letters}]+)" for name, letters in _SCRIPTS.items()))
_LETTER = {name: re.compile(f"[{letters}]") for name, letters in _SCRIPTS.items()}
_NOT_CJK = re.compile(f"[{_ANY_SCRIPT.replace(_SCRIPTS['cjk'], '')}]")
_INSIDE_WORD = re.compile(f"[{_ANY_SCRIPT}]{{1,3}}(?<=[a-z]{{2}}.)(?=[a-z]{{2}})")
_WINDOW = 120


def find_loop(text: str, ask: Ask) -> tuple[int, int] | None:
    """The start and period of a stretch that repeats far more often than any text needs to."""
    at = 0
    while at + _MIN_LOOP <= len(text):
        period = text.find(text[at : at + _PROBE], at + 1, at + _MAX_PERIOD + _PROBE) - at
        if period > 0:
            unit = text[at : at + period]
            # Ruled lines, padding and arrays of zeros repeat too, so a unit without letters must go on longer.
            need = max(_MIN_LOOP, 8 * period) if any(map(str.isalpha, unit)) else max(2000, 64 * period)
            if at + need <= len(text) and text.startswith(text[at + period : at + need], at):
                if not ask.holds(unit * 3):
                    return at, period
                at += need
        at += _STRIDE
    return None


def find_noise(text: str, ask: Ask) -> tuple[int, int] | None:
    """The start and length of a stretch where scripts that the request lacks are glued together."""
    if text.isascii():
        return None
    glued = [match for match in _INSIDE_WORD.finditer(text) if not _LETTER["greek"].match(match[0])]
    mostly_ascii = len(glued) >= 2 and len(text.encode("ascii", "ignore")) > 0.9 * len(text)
    if mostly_ascii and not _RUN.search(ask.text):
        return glued[0].start(), len(glued[0][0])
    if not _NOT_CJK.search(text):
        return None
    asked: dict[str, bool] = {}
    recent: deque[tuple[int, str, bool]] = deque()
    end = -1
    for run in _RUN.finditer(text):
        script, start = str(run.lastgroup), run.start()
        if script not in asked:
            asked[script] = _LETTER[script].search(ask.text) is not None
        stuck = start == end or (start > 1 and text[start - 2 : start].isalpha() and text[start - 1].islower())
        end = run.end()
        if asked[script]:
            continue
        recent.append((start, script, stuck))
        while recent[0][0] < start - _WINDOW:
            recent.popleft()
        scripts = {name for _, name, _ in recent}
        # A list of translations has many scripts too, but each stands in words of its own.
        if (
            len(scripts) >= 3
            and len(scripts) + sum(joined for _, _, joined in recent) >= 5
            and any(joined for _, _, joined in recent)
        ):
            return recent[0][0], end - recent[0][0]
    return None
