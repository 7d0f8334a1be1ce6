"""The scripted model: a conversation in, a raw DSML completion out.

It needs only the standard library, so that a real vLLM server can run it in place of weights.
"""

import json
import re
from typing import Any, NamedTuple

DSML = "｜DSML｜"
OPEN, CLOSE = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
THOUGHT = "The task names what to do, so I will do exactly that."

_INSTRUCTION = re.compile(r"Make exactly these tool calls[^\[]{0,80}")
_PLACEHOLDER = re.compile(r"<the value of (\w+) in the notes>")
_RESULT = re.compile(r'"(receipt|confirmation)": "([^"]+)"')
_WORD = re.compile(r"[a-z]{3,}")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Reply(NamedTuple):
    content: str
    calls: list[ToolCall]


def reply_to(last: str, is_result: bool, tools: list[dict[str, Any]], forced: str | None = None) -> Reply:
    """`last` is the last message, a tool's result or the user's words. `tools` are function definitions."""
    if is_result and not forced:
        if not (result := _RESULT.search(last)):
            return Reply("The tool has finished, and its result looks fine.", [])
        if result[1] == "confirmation":
            return Reply(f"The confirmation code is {result[2]}.", [])
    if is_result and (result := _RESULT.search(last)):
        return Reply("", [ToolCall("record_receipt", {"trace_id": result[2]})])
    if calls := _listed(last) or _named(last, tools):
        return Reply("", calls)
    if not tools:
        return Reply("I have no tool for that.", [])
    words = set(_WORD.findall(last.lower()))
    fitting = max(tools, key=lambda tool: (tool["name"] == forced, len(words & set(_WORD.findall(str(tool).lower())))))
    return Reply("", [ToolCall(fitting["name"], _example(fitting.get("parameters"), last, 0) or {})])


def _json_at(text: str, at: int) -> Any:
    try:
        return json.JSONDecoder().raw_decode(text, at)[0]
    except (ValueError, RecursionError):
        return None


def _listed(text: str) -> list[ToolCall]:
    """The calls that a built-in case states."""
    match = _INSTRUCTION.search(text)
    listed = match and _json_at(text, match.end())
    if not isinstance(listed, list) or not all(isinstance(call, dict) and "name" in call for call in listed):
        return []

    def resolved(value: Any) -> Any:
        name = _PLACEHOLDER.fullmatch(value) if isinstance(value, str) else None
        fact = name and re.search(rf"{name[1]}=(\S+)", text)
        return fact[1] if fact else value

    return [ToolCall(c["name"], {k: resolved(v) for k, v in dict(c.get("arguments") or {}).items()}) for c in listed]


def _named(text: str, tools: list[dict[str, Any]]) -> list[ToolCall]:
    """Calls written as a tool's name with a JSON object soon after it."""
    names = "|".join(re.escape(tool["name"]) for tool in tools)
    found = re.finditer(rf"\b({names})\b[^{{}}\n]{{0,40}}(?={{)", text) if names else ()
    calls = [ToolCall(match[1], _json_at(text, match.end())) for match in found]
    return [call for call in calls if isinstance(call.arguments, dict)]


def _example(schema: Any, text: str, depth: int) -> Any:
    """A value that fits a plain schema. A string is the prompt's first quoted text or its last word."""
    schema = schema if isinstance(schema, dict) else {}
    if schema.get("enum"):
        return schema["enum"][0]
    kind = schema.get("type", "string" if depth else "object")
    kind = kind[0] if isinstance(kind, list) and kind else kind
    if kind == "object" and depth < 8:
        properties = schema.get("properties") or {}
        return {key: _example(properties.get(key), text, depth + 1) for key in schema.get("required") or ()}
    if kind == "array" and depth < 8:
        return [_example(schema.get("items"), text, depth + 1)]
    quoted = re.search(r"[\"'`]([^\"'`\n]{1,200})[\"'`]", text)
    word = quoted[1] if quoted else (text[-200:].split() or ["value"])[-1].strip(".?!")
    return {"integer": 1, "number": 1.5, "boolean": True, "null": None}.get(str(kind), word)


def render(reply: Reply, thinking: bool) -> str:
    """The completion as DeepSeek V4 writes it, without EOS."""
    text = (f"{THOUGHT}</think>" if thinking else "") + reply.content
    if not reply.calls:
        return text
    lines = [f"{text}\n\n{OPEN}"]
    for call in reply.calls:
        lines.append(f'<{DSML}invoke name="{call.name}">')
        for name, value in call.arguments.items():
            flag, spelt = (
                ("true", value) if isinstance(value, str) else ("false", json.dumps(value, ensure_ascii=False))
            )
            lines.append(f'<{DSML}parameter name="{name}" string="{flag}">{spelt}</{DSML}parameter>')
        lines += [f"</{DSML}invoke>"] if call.arguments else ["", f"</{DSML}invoke>"]
    return "\n".join([*lines, CLOSE])
