"""JSON values as a tool receives them: strict parsing and exact comparison."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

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


def parse(text: str) -> Any:
    """Raises ValueError for anything but one JSON value, and LimitError for one nested too deeply."""
    try:
        value = _decode(text)
    except RecursionError:
        raise LimitError(f"JSON nested over {MAX_DEPTH} deep") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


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
    if type(a) is dict:
        return type(b) is dict and a.keys() == b.keys() and all(same(value, b[key]) for key, value in a.items())
    if type(a) is list:
        return type(b) is list and len(a) == len(b) and all(map(same, a, b))
    return bool(a == b) and (type(a) is bool) == (type(b) is bool)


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
