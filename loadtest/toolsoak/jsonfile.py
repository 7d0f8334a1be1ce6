"""Reads the JSON records of a user's file, one at a time."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec

from toolsoak.errors import UsageError

MAX_LINE = 256 << 20
_WHOLE_LINE = re.compile(r"^\{.*\}$", re.MULTILINE)


class Record(NamedTuple):
    place: str  # such as "line 3" or "item 3"
    value: Any
    problem: str | None = None


def records(path: Path) -> Iterator[Record]:
    """The records of a JSON Lines file, in flat memory; or of a file that is one JSON array or object."""
    try:
        # U+2028 and the like are legal inside JSON strings, and end no line here.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from _read(file, path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _read(file: TextIO, path: Path) -> Iterator[Record]:
    lines = _lines(file, path)
    if (first := next(lines, None)) is None:
        return
    number, text = first
    if "\0" in text[:8]:
        raise UsageError(f"{path} is not UTF-8 (it looks like UTF-16); save it as UTF-8")
    if text == "{" or text.startswith("["):
        document = "\n" * (number - 1) + f"{text}\n{file.read(MAX_LINE)}"
        if len(document) > MAX_LINE:
            raise UsageError(f"{path}: over the limit of {MAX_LINE >> 20} MiB for one JSON document; use JSON Lines")
        value, problem = _parse(document, lines=True)
        if not problem:
            items = value if isinstance(value, list) else [value]
            yield from (Record(f"item {number}", item) for number, item in enumerate(items, 1))
            return
        if len(_WHOLE_LINE.findall(document)) <= (text == "["):
            yield Record("the file", None, problem)
            return
        lines = _lines(io.StringIO(document), path)  # JSON Lines after all, and the first one is bad
    else:
        lines = itertools.chain([first], lines)
    for number, text in lines:
        yield Record(f"line {number}", *_parse(text))


def _lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    number = 0
    while line := file.readline(MAX_LINE):
        number += 1
        if len(line) == MAX_LINE:
            raise UsageError(f"{path}, line {number}: over the limit of {MAX_LINE >> 20} MiB for one line")
        if text := line.removeprefix("\ufeff").strip():  # files that were joined keep their byte order marks
            yield number, text


def _parse(text: str, lines: bool = False) -> tuple[Any, str | None]:
    try:
        return msgspec.json.decode(text), None
    except UnicodeError:
        return None, "not UTF-8; save the file as UTF-8"
    except RecursionError:
        return None, "nested too deeply"
    except ValueError:
        pass
    try:  # the standard parser says where the fault is, and takes the half characters that a recording may hold
        return json.loads(text), None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if lines else ""
        return None, f"not JSON ({error.msg.removesuffix(' at')} at {line}column {error.colno})"
    except (ValueError, RecursionError) as error:
        return None, f"not JSON ({error})"
