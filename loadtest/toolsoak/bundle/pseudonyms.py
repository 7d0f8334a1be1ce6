"""Replaces every word by a random one of the same shape, and leaves the markup alone.

The same word always gets the same pseudonym and different words different ones, so values that were equal stay
equal and a loop stays a loop. The pseudonyms are drawn at random and then forgotten: there is no key.
"""

import json
import random
import re
import string
import unicodedata
from functools import cache
from typing import Any

from toolsoak_validators import markers

_KEPT_WORDS = """0 true false null NaN Infinity DSML think invoke parameter name string tool call calls function
arguments input parameters args reasoning data DONE id index type delta choices content error message"""
_KEPT = frozenset(_KEPT_WORDS.split())
_SPECIAL = (
    "begin▁of▁sentence|end▁of▁sentence|User|Assistant|System|tool[▁_](?:calls?|outputs?|sep)(?:[▁_](?:begin|end))?"
    "|im_start|im_end|endoftext|eot_id|python_tag|end|start|channel|pad"
)
_MARKUP = (
    rf"<[｜|](?:{_SPECIAL})[｜|]>|\[TOOL_CALLS\]|(?P<marker>{markers.PATTERN.pattern})"
    r"|DSML[｜|]{1,3} ?(?:tool|func|inv|par|call)[a-z_]{0,11}(?=[> ]|$)"
)
_WORD = (
    r"(?P<exponent>(?<=[\d.])[eE][+-]?\d{1,3}\b)"
    r"|(?P<word>\d+(?=[eE][+-]?\d{1,3}\b)|[^\W_]+|[^\x00-\x7f\s\ufffd｜▁“”‘’])"
)
_TEXT = re.compile(f"{_MARKUP}|{_WORD}")
_JSON_TEXT = re.compile(rf"\\[\\\"/bfnrt]|\\u00[01][0-9a-fA-F]|{_MARKUP}|{_WORD}")
_ESCAPED = re.compile(r"\\\\|(?:\\u(?!00[01]|0022|005[cC])[0-9a-fA-F]{4})+")
_TYPED_VALUE = re.compile(r'(?<=string="false">)(.*?)(?=</｜DSML｜|\Z)', re.DOTALL)
_STUCK = re.compile(r"(.{1,16}?)\1{7,}", re.DOTALL)


@cache
def _neighbours(block: int, category: str) -> str:
    characters = (chr(code) for code in range(max(block << 7, 128), block + 1 << 7))
    return "".join(one for one in characters if unicodedata.category(one) == category and one not in "\ufffd｜▁")


class Pseudonyms:
    def __init__(self) -> None:
        self._rng = random.Random()
        self._given: dict[str, str] = {}
        self._taken = set(_KEPT)

    def text(self, text: str) -> str:
        return _TEXT.sub(self._replace, text)

    def json_text(self, text: str) -> str:
        """JSON that may be broken. Its escapes stay, and its words change as they do in the parsed value."""
        plain = _ESCAPED.sub(lambda m: m[0] if m[0] == "\\\\" else json.loads(f'"{m[0]}"'), text)
        return _JSON_TEXT.sub(self._replace, plain.encode(errors="replace").decode())

    def raw(self, text: str) -> str:
        return "".join(
            (self.json_text if at % 2 else self.text)(part) for at, part in enumerate(_TYPED_VALUE.split(text))
        )

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(str(key)): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, str):
            return self.text(value)
        return json.loads(self.text(json.dumps(value))) if type(value) in (int, float) else value

    def _replace(self, match: re.Match[str]) -> str:
        if match["marker"] and not markers.verify(match[0]):
            return markers.PREFIX + self._word(match[0][len(markers.PREFIX) :])
        return self._word(match["word"]) if match["word"] else match[0]

    def _word(self, word: str) -> str:
        if word in _KEPT:
            return word
        if word not in self._given:
            if len(word) > 64 and (stuck := _STUCK.search(word[:2000])):
                return self._word(stuck[1]) * (len(word) // len(stuck[1]))
            for _ in range(100):
                drawn = "".join(self._character(one, first=at == 0) for at, one in enumerate(word))
                if drawn not in self._taken and drawn != word:
                    break
            self._given[word] = drawn
            self._taken.add(drawn)
        return self._given[word]

    def _character(self, one: str, first: bool) -> str:
        if one.isascii():
            if one.isdigit():  # a number stays a number, and a leading zero stays one
                return one if first and one == "0" else self._rng.choice(string.digits[first:])
            return self._rng.choice(string.ascii_uppercase if one.isupper() else string.ascii_lowercase)
        if "\u4e00" <= one <= "\u9fff":
            return chr(self._rng.randrange(0x4E00, 0x9FA0))
        category = unicodedata.category(one)
        return "\ufffd" if category == "Cs" else self._rng.choice(_neighbours(ord(one) >> 7, category))
