"""Arguments against a tool's JSON Schema. Nothing is ever fetched."""

from functools import lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from .symptoms import Finding, finding, quote

_WRAPPERS = ("arguments", "input", "parameters", "args")
_SYMPTOM = {"required": "missing-argument", "type": "wrong-argument-type"}


@lru_cache(maxsize=1024)
def _compiled(text: bytes) -> jsonschema_rs.Validator | str:
    schema = msgspec.json.decode(text)
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        if isinstance(schema, dict) and schema.pop("$id", None):  # tools often carry one that is no URI
            return _compiled(msgspec.json.encode(schema))
        return str(error).partition("\n")[0]


def _compile(schema: Any) -> jsonschema_rs.Validator | str:
    try:
        return _compiled(msgspec.json.encode(schema))
    except (ValueError, RecursionError) as error:
        return str(error)


def schema_problem(schema: Any) -> str | None:
    """Why arguments cannot be checked against this schema, if they cannot."""
    compiled = _compile(schema)
    return compiled if isinstance(compiled, str) else None


def wrapper_key(arguments: dict[str, Any], schema: Any) -> str | None:
    """The key that the real arguments were put under, unless the tool has such a parameter."""
    declared = schema.get("properties") if isinstance(schema, dict) else None
    if len(arguments) == 1 and isinstance(declared, dict) and declared:
        (key,) = arguments
        if key in _WRAPPERS and key not in declared:
            return key
    return None


def violation(name: str, arguments: dict[str, Any], schema: Any, where: str) -> Finding | None:
    if key := wrapper_key(arguments, schema):
        return finding("wrapped-arguments", f"{name} got its arguments under {key!r}", where=where)
    if not isinstance(schema, dict) or isinstance(validator := _compile(schema), str):
        return None
    try:
        validator.validate(arguments)
    except jsonschema_rs.ValidationError as error:
        path = "".join(f"/{step}" for step in error.instance_path)
        symptom = _SYMPTOM.get(error.kind.name, "schema-violation")
        return finding(symptom, f"{name}{path[:80]}: {quote(error.message, 160)}", where=where)
    except ValueError:
        return None  # half a surrogate pair, which the text checks report
    return None
