"""A tokenizer with no vocabulary file: an id spells its own text, so any id decodes without state."""

import re
from collections.abc import Iterable
from functools import lru_cache

EOS = "<｜end▁of▁sentence｜>"
_SPECIAL = {"<｜begin▁of▁sentence｜>": 0, EOS: 1, "<think>": 128821, "</think>": 128822, "｜DSML｜": 128825}
_SPECIAL_TEXT = {number: text for text, number in _SPECIAL.items()}
_FIRST = 1 << 17
_PIECE = re.compile("|".join([*_SPECIAL, r" ?[A-Za-z]{1,6}", r"[0-9]{1,3}", r'[\n ="/>]{1,3}', "."]), re.DOTALL)


def pieces(text: str) -> list[str]:
    return _PIECE.findall(text)


@lru_cache(maxsize=1 << 16)
def identify(piece: str) -> int:
    if piece in _SPECIAL:
        return _SPECIAL[piece]
    return _FIRST + int.from_bytes(b"\1" + piece.encode(errors="surrogatepass"))


@lru_cache(maxsize=1 << 16)
def _spell(number: int) -> str:
    if number in _SPECIAL_TEXT:
        return _SPECIAL_TEXT[number]
    return (number - _FIRST).to_bytes(8).lstrip(b"\0")[1:].decode(errors="replace")


def encode(text: str) -> list[int]:
    return list(map(identify, pieces(text)))


def decode(ids: Iterable[int]) -> str:
    """Raises OverflowError for an id that is none of ours."""
    return "".join(map(_spell, ids))
