"""Says how two calls differ, for the expected against the delivered and the raw against the parsed."""

from typing import Any, NamedTuple

from . import values
from .symptoms import quote


class Difference(NamedTuple):
    symptom: str
    detail: str
    key: str = ""  # the argument that differs
    offset: int = 0  # within its value, if that is a string


def between(name: str, wanted: dict[str, Any], got: dict[str, Any], source: str) -> Difference | None:
    """The first difference. `source` names where `wanted` comes from."""
    if len(got) == 1 and not got.keys() <= wanted.keys() and wanted:
        ((key, inner),) = got.items()
        if values.same(inner, wanted):
            return Difference("wrapped-arguments", f"{name} got its arguments under {quote(key)}", key)
    for key, value in wanted.items():
        if key not in got:
            return Difference("missing-argument", f"{name} lacks {quote(key)}, which {source} has", key)
        if not values.same(value, got[key]):
            return _changed(f"{name}.{key}", value, got[key], source)._replace(key=key)
    for key in got:
        if key not in wanted:
            return Difference("extra-argument", f"{name} has {quote(key)}, which {source} lacks", key)
    return None


def _changed(path: str, wanted: Any, got: Any, source: str) -> Difference:
    if values.kind(wanted) != values.kind(got):
        detail = (
            f"{path} is the {values.kind(got)} {quote(got)}; {source} has the {values.kind(wanted)} {quote(wanted)}"
        )
        return Difference("wrong-argument-type", detail)
    if isinstance(wanted, dict) and (inner := between(path, wanted, got, source)):
        return inner._replace(offset=0)
    if isinstance(wanted, list) and len(wanted) == len(got):
        at = next(at for at, item in enumerate(wanted) if not values.same(item, got[at]))
        return _changed(f"{path}[{at}]", wanted[at], got[at], source)._replace(offset=0)
    at = 0
    if isinstance(wanted, str):
        at = values.first_difference(wanted, got)
        if at > 40:
            wanted, got, path = wanted[at - 20 :], got[at - 20 :], f"{path} from character {at - 20}"
    return Difference("altered-value", f"{path} is {quote(got)}; {source} has {quote(wanted)}", offset=at)
