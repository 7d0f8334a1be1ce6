"""Reads the JSON records of a user's file, one at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec

from toolsoak.errors import UsageError

MAX_LINE = 256 << 20


class Record(NamedTuple):
    place: str  # such as "line 3" or "item 3"
    value: Any
    problem: str | None = None


def records(path: Path) -> Iterator[Record]:
    """The records of a JSON Lines file, in flat memory; or of a file that is one JSON array or object."""
    try:
        # Only LF ends a line: U+2028 and the like are legal inside JSON strings.
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="\n") as file:
            yield from _read(file, path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _read(file: TextIO, path: Path) -> Iterator[Record]:
    number, first = 0, True
    while line := file.readline(MAX_LINE):
        number += 1
        if len(line) == MAX_LINE:
            raise UsageError(f"{path}, line {number}: over the limit of {MAX_LINE >> 20} MiB for one line")
        if not (text := line.strip()):
            continue
        if first and "\0" in text[:8]:
            raise UsageError(f"{path} is not UTF-8 (it looks like UTF-16); save it as UTF-8")
        if first and (text in ("{", "[") or text.startswith(("[{", "[ ", "[]"))):
            yield from _document("\n" * (number - 1) + line + file.read())
            return
        first = False
        value, problem = _parse(text)
        yield Record(f"line {number}", value, problem)


def _document(text: str) -> Iterator[Record]:
    value, problem = _parse(text, lines=True)
    if problem:
        yield Record("the file", None, problem)
    else:
        items = value if isinstance(value, list) else [value]
        yield from (Record(f"item {number}", item) for number, item in enumerate(items, 1))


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
