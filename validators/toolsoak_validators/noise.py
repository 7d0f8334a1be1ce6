"""Finds noise: stray scripts glued into words. A script that the request uses is never stray."""

import re
from collections import Counter, deque

from .request import Ask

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
_ANY = "".join(_SCRIPTS.values())
_LETTER = {name: re.compile(f"[{letters}]") for name, letters in _SCRIPTS.items()}
_RUN = re.compile(f"(?=[{_ANY}])(?:{'|'.join(f'(?P<{name}>[{letters}]+)' for name, letters in _SCRIPTS.items())})")
_NOT_CJK = re.compile(f"[{_ANY.replace(_SCRIPTS['cjk'], '')}]")
_LATIN = re.compile("[a-z]{2}")
_ONE_LATIN = re.compile(r"(?<![\\%])[a-z]")  # not that of an escape or a format
_WORD = re.compile("[A-Za-z]{2,}")
_WANTS_SCRIPTS = re.compile(r"unicode|multilingual|i18n|alphabets|(?:mixed|many|several|different)\W(?:scripts?|lang)")
#: A tokenizer's own spelling of spaces, and UTF-8 that was read as Latin-1.
_UNDECODED = re.compile("[ĠĊ▁](?<=[a-z].)(?=[A-Za-z]{2})|Ã[\xa1-\xbf]|â€|[\xe2-\xef][\xa0-\xbf]?[\x80-\x9f]")
_SALAD, _WINDOW = 3, 120  # so many scripts within so many characters


def find_noise(text: str, ask: Ask, thought: bool) -> tuple[int, int] | None:
    """The start and length of the noise. A model may change language as it thinks, so a `thought` needs more."""
    if (undecoded := _undecoded(text, ask)) is not None:
        return undecoded
    mostly_ascii = len(text.encode("ascii", "ignore")) > 0.7 * len(text)
    if not (_RUN if mostly_ascii else _NOT_CJK).search(text):
        return None
    stray = {name for name, letter in _LETTER.items() if letter.search(text) and not ask.matches(letter)}
    if len(stray) < _SALAD and not (stray and mostly_ascii):
        return None
    runs = [run for run in _RUN.finditer(text) if run.lastgroup in stray]
    found = _salad(text, runs) if len(stray) >= _SALAD else None
    if not found and mostly_ascii:
        found = _glued(text, runs, 4 if thought else 2)
    return None if found and _WANTS_SCRIPTS.search(ask.instruction.lower()) else found


def _undecoded(text: str, ask: Ask) -> tuple[int, int] | None:
    signs = _UNDECODED.finditer(text)
    first, second = next(signs, None), next(signs, None)
    if first and second and not ask.matches(_UNDECODED) and not ask.holds(first[0]) and not _in_token(text, first):
        return first.start(), len(first[0])
    return None


def _in_token(text: str, sign: re.Match[str]) -> bool:
    return "｜" in text[max(0, sign.start() - 40) : sign.start()]


def _latin_sides(text: str, run: re.Match[str]) -> int:
    """How many sides of a run are stuck to a lower-case word: 2 if it is inside one."""
    start, end = run.span()
    before, after = start >= 2 and _LATIN.match(text, start - 2) is not None, _LATIN.match(text, end) is not None
    if (before and _ONE_LATIN.match(text, end)) or (after and start and _ONE_LATIN.match(text, start - 1)):
        return 2
    return int(before or after)


def _salad(text: str, runs: list[re.Match[str]]) -> tuple[int, int] | None:
    """Three scripts close together. A list of translations has them too, but each in words of its own."""
    recent: deque[tuple[int, str, bool]] = deque()
    scripts: Counter[str] = Counter()
    unbalanced = sum(abs(text.count(a) - text.count(b)) for a, b in ("()", "[]", "{}")) >= 5
    joined, end = 0, -1
    for run in runs:
        start, script = run.start(), str(run.lastgroup)
        symbol = script == "greek" and len(run[0]) == 1  # as in a formula
        stuck = not symbol and (start == end or _latin_sides(text, run) > 0)
        end = run.end()
        recent.append((start, script, stuck))
        scripts[script] += 1
        joined += stuck
        while recent[0][0] < start - _WINDOW:
            _, old, was_stuck = recent.popleft()
            joined -= was_stuck
            scripts[old] -= 1
            if not scripts[old]:
                del scripts[old]
        if len(scripts) >= _SALAD and (unbalanced or (joined >= 2 and len(scripts) + joined >= 5)):
            return recent[0][0], end - recent[0][0]
    return None


def _glued(text: str, runs: list[re.Match[str]], need: int) -> tuple[int, int] | None:
    """A few letters stuck into words of a Latin sentence, of a script that hardly stands on its own in the text."""
    sides = [_latin_sides(text, run) if len(run[0]) <= 6 else 0 for run in runs]
    lead: Counter[str | None] = Counter()
    for run, count in zip(runs, sides, strict=True):
        lead[run.lastgroup] += 1 if count else -1
    score, first = 0.0, None
    for run, count in zip(runs, sides, strict=True):
        if count and lead[run.lastgroup] > 0 and (run.lastgroup != "greek" or len(run[0]) > 1):
            before = text[max(0, run.start() - 40) : run.start()].rpartition("\n")[2]
            line = f"{before}{text[run.end() : run.end() + 40]}".partition("\n")[0]
            if len(_WORD.findall(line)) >= 3 and line.count(" ") >= 2:
                score, first = score + (2 if count == 2 else 0.7), first or run
                if score >= need:
                    return first.start(), len(first[0])
    return None
