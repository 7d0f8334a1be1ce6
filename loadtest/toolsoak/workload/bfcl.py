"""Questions and answers of the Berkeley Function Calling Leaderboard, as published."""

import re
from typing import Any

from toolsoak_validators import Exchange, ExpectedCall

_TYPES = {"dict": "object", "hashmap": "object", "float": "number", "double": "number", "long": "integer"}
_TYPES |= {"tuple": "array", "arraylist": "array", "list": "array", "char": "string", "bool": "boolean"}


def is_question(value: dict[str, Any]) -> bool:
    return "question" in value and "messages" not in value


def is_answer(value: dict[str, Any]) -> bool:
    return "ground_truth" in value and "question" not in value


def category(identifier: str) -> str:
    return re.sub(r"_[\d-]+$", "", identifier)


def _name(name: str) -> str:
    return name.replace(".", "_")


def _schema(spec: dict[str, Any]) -> dict[str, Any]:
    spec = dict(spec)
    if (kind := str(spec.pop("type", "any")).lower()) != "any":
        spec["type"] = _TYPES.get(kind, kind)
    if isinstance(spec.get("properties"), dict):
        spec["properties"] = {key: _schema(inner) for key, inner in spec["properties"].items()}
    if isinstance(spec.get("items"), dict):
        spec["items"] = _schema(spec["items"])
    return spec


def _example(allowed: dict[str, Any]) -> dict[str, Any]:
    """One right set of arguments: the first allowed value of each parameter."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return _example(value)
        return [plain(item) for item in value] if isinstance(value, list) else value

    lists = {key: choices if isinstance(choices, list) else [choices] for key, choices in allowed.items()}
    return {key: plain(choices[0]) for key, choices in lists.items() if choices and (choices[0] != "")}


def exchange(question: dict[str, Any], answer: dict[str, Any] | None) -> Exchange:
    """Raises ValueError, KeyError, TypeError or AttributeError for a record of another shape."""
    if len(question["question"]) != 1 or "function" not in question:
        raise ValueError("only BFCL's single-turn categories can be run")
    functions = [{**f, "name": _name(f["name"]), "parameters": _schema(f["parameters"])} for f in question["function"]]
    request = {"messages": question["question"][0], "tools": [{"type": "function", "function": f} for f in functions]}
    due: list[ExpectedCall] | None = [] if "irrelevance" in str(question.get("id")) else None
    if answer is not None:
        truths = [item for call in answer["ground_truth"] for item in call.items()]
        due = [ExpectedCall(_name(name), _example(allowed), allowed=allowed) for name, allowed in truths]
    return Exchange(id=question.get("id"), request=request, expected_calls=due)
