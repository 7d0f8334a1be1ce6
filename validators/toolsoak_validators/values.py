"""JSON values as a tool receives them: strict parsing and exact comparison."""

import json
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import msgspec

from .limits import MAX_DEPTH, LimitError


class DuplicateKeyError(ValueError):
    """An object gives one key twice, so parsers would disagree on its value."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) != len(pairs):
        raise DuplicateKeyError("an object has the same key twice")
    return value


def _constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant).decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode


def parse(text: str) -> Any:
    """Raises ValueError for anything but one JSON value, and LimitError for one nested too deeply."""
    try:
        value = _decode(text)
    except RecursionError:
        raise LimitError(f"JSON nested over {MAX_DEPTH} deep") from None
    if len(text) > MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def is_unfinished(text: str) -> bool:
    """Whether the text is sound JSON as far as it goes, but stops early."""
    try:
        _skip(text.rstrip("+-.eE").encode(errors="replace"))
    except msgspec.DecodeError as error:
        return "truncated" in str(error)
    except RecursionError:
        raise LimitError(f"JSON nested over {MAX_DEPTH} deep") from None
    return False


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)]
        if not nested:
            return
        level = [child for children in nested for child in children]
    raise LimitError(f"JSON nested over {MAX_DEPTH} deep")


def same(a: Any, b: Any) -> bool:
    """Equal as JSON: 1 is 1.0, but true is not 1."""
    return bool(a == b) and _same_booleans(a, b)


def _same_booleans(a: Any, b: Any) -> bool:
    """For values that Python calls equal."""
    if type(a) is dict:
        for key, value in a.items():  # noqa: SIM110 (a loop takes a third of the time)
            if type(value) is not str and not _same_booleans(value, b[key]):
                return False
        return True
    if type(a) is list:
        return all(map(_same_booleans, a, b))
    return (type(a) is bool) == (type(b) is bool)


def identity(value: Any) -> Hashable:
    """A key that is equal for values that are the `same`."""
    if type(value) is dict:
        return frozenset((key, identity(item)) for key, item in value.items())
    if type(value) is list:
        return tuple(map(identity, value))
    return (bool, value) if type(value) is bool else value


def kind(value: Any) -> str:
    """The JSON type's name."""
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
    return names.get(type(value), "null")


def strings(value: Any) -> Iterator[str]:
    """Every key and string in a value."""
    pending = [value]
    while pending:
        one = pending.pop()
        if type(one) is str:
            yield one
        elif type(one) is dict:
            yield from one
            pending += reversed(one.values())
        elif type(one) is list:
            pending += reversed(one)


def first_difference(a: str, b: str) -> int:
    """The length of the common prefix."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
