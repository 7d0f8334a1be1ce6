"""Rebuilds an exchange from the fields that the judge reads, with every private word replaced."""

import json
import re
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from toolsoak_validators import Exchange, ExpectedCall, Outcome, Response, judge_exchange
from toolsoak_validators.history import last_turn
from toolsoak_validators.limits import LimitError

from .places import Places, model_name
from .pseudonyms import Pseudonyms

_ATTEMPTS = 20
_NUMBERS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "n", "stream_interval")
_SWITCHES = ("stream", "parallel_tool_calls", "include_reasoning", "return_token_ids")
_API_WORDS = {"system", "developer", "user", "assistant", "tool", "function", "auto", "required", "none", "stop"}
_API_WORDS |= {
    "length",
    "tool_calls",
    "abort",
    "error",
    "object",
    "array",
    "string",
    "integer",
    "number",
    "boolean",
    "null",
}
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "uniqueItems")
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_ENVELOPE = re.compile(r'"(?:model|system_fingerprint|remote_\w+|host\w*|url|message)":\s*"(?:[^"\\]|\\.)*"')
_PROMPT_MARKUP = re.compile(r"(</?(?:｜[^<>\n]{1,200}|think)>)")


def _gap(text: str) -> str:
    return f"[{len(text):,} characters removed]" if text.strip() else text


def symptoms(exchange: Exchange) -> tuple[Outcome, set[tuple[str, str]]]:
    judgement = judge_exchange(exchange)
    return judgement.outcome, {(one.symptom, one.boundary) for one in judgement.findings}


def public_request(body: dict[str, Any]) -> dict[str, Any]:
    """A built-in request, without what --extra-body added but for its numbers and switches."""
    ours = {key: body[key] for key in ("messages", "tools", "tool_choice", "stream_options") if key in body}
    return _settings(body) | ours


def _settings(body: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {"model": model_name(str(body.get("model", "")))}
    kept |= {key: body[key] for key in (*_NUMBERS, *_SWITCHES) if type(body.get(key)) in (int, float, bool)}
    if body.get("reasoning_effort") in ("none", "minimal", "low", "medium", "high", "max"):
        kept["reasoning_effort"] = body["reasoning_effort"]
    if isinstance(given := body.get("chat_template_kwargs"), dict):
        names = ("thinking", "enable_thinking")
        kept["chat_template_kwargs"] = {name: given[name] for name in names if type(given.get(name)) is bool}
    return kept


def keep_whole(exchange: Exchange, places: Places) -> Exchange:
    """A built-in case loses only the keys, hosts and paths that the user's set-up put around it."""
    assert exchange.response is not None
    model = str(exchange.request.get("model", ""))

    def cleaned(text: str) -> str:
        text = text.replace(json.dumps(model)[1:-1], model_name(model))
        if judge_exchange(exchange).events and not text.lstrip().startswith(("data:", ":", "event:", "id:", "retry:")):
            return _ENVELOPE.sub(lambda match: places.remove(match[0]), text)  # one JSON document
        return "\n".join(
            _ENVELOPE.sub(lambda match: places.remove(match[0]), line) if '"choices"' in line else places.remove(line)
            for line in text.split("\n")
        )

    broken = exchange.response.body_bytes
    response = replace(
        exchange.response,
        body=cleaned(exchange.response.body),
        body_bytes=broken and cleaned(broken.decode(errors="surrogateescape")).encode(errors="surrogateescape"),
    )
    return replace(exchange, context={}, ending_detail="", request=public_request(exchange.request), response=response)


def redact(exchange: Exchange) -> tuple[Exchange, "Redactor"] | None:
    """The redaction that tells least and still has the symptoms; None if none has them."""
    bare, wanted = replace(exchange, context={}, ending_detail=""), symptoms(exchange)
    for attempt in range(_ATTEMPTS):
        # New numbers may cross a schema's limits, and new words break its patterns.
        redactor = Redactor(constraints=attempt % 2 == 1, prose=attempt % 4 >= 2)
        try:
            redacted = redactor.exchange(bare)
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError, LimitError):
            continue
        if symptoms(redacted) == wanted:
            return redacted, redactor
    return None


class Redactor(Pseudonyms):
    """Prose keeps its shape only if `prose` is set: the lengths of many words in a row can give a known text away."""

    def __init__(self, constraints: bool = False, prose: bool = False) -> None:
        super().__init__()
        self._constraints, self._prose = constraints, prose

    def prompt(self, text: str) -> str:
        """A rendered prompt: its markup, and how much text stood between."""
        parts = _PROMPT_MARKUP.split(text)
        return "".join(self.text(part) if at % 2 else _gap(part) for at, part in enumerate(parts))

    def exchange(self, exchange: Exchange) -> Exchange:
        assert exchange.response is not None
        response, calls = exchange.response, exchange.expected_calls
        kind = "text/event-stream" if "event-stream" in (response.content_type or "") else "application/json"
        body = self._body(response.body, kind) if response.status == 200 else self.json_text(response.body)
        broken = None if response.body_bytes is None else body.encode().replace("\ufffd".encode(), b"\xff")
        return replace(
            exchange,
            request=self.request(exchange.request),
            expected_calls=None if calls is None else [self._expected(call) for call in calls],
            marker=exchange.marker and self.text(exchange.marker),
            returned=exchange.returned and self._message(exchange.returned),
            raw=exchange.raw and self.raw(exchange.raw),
            response=Response(response.status, response.content_type and kind, body, broken),
        )

    def _expected(self, call: ExpectedCall) -> ExpectedCall:
        return ExpectedCall(*map(self.value, (call.name, call.arguments, call.allowed, call.pinned)))

    def _api_word(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._api_word(item) for item in value]
        return value if isinstance(value, str) and value in _API_WORDS else self.value(value)

    def request(self, body: dict[str, Any]) -> dict[str, Any]:
        """Fields that the judge does not read are dropped, whatever they hold."""
        kept = _settings(body) | {key: self._api_word(body[key]) for key in ("tool_choice", "stop") if key in body}
        last = last_turn(body)[1]
        kept["messages"] = [self._message(one, self._prose or at == last) for at, one in enumerate(body["messages"])]
        if functions := [tool.get("function") or {} for tool in body.get("tools") or ()]:
            described = [
                {"name": self.value(f.get("name")), "parameters": self._schema(f.get("parameters") or {})}
                for f in functions
            ]
            kept["tools"] = [{"type": "function", "function": function} for function in described]
        return kept

    def _message(self, message: dict[str, Any], prose: bool = True) -> dict[str, Any]:
        kept = {"role": self._api_word(message.get("role"))}
        for key in (*_TEXT_FIELDS, "tool_call_id"):
            if isinstance(value := message.get(key), list):
                value = "".join(str(part.get("text", "")) for part in value)
            if key in message:
                removed = isinstance(value, str) and not prose and key != "tool_call_id"
                kept[key] = _gap(str(value)) if removed else self.value(value)
        if message.get("tool_calls"):
            kept["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return kept

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function") or {}
        arguments = function.get("arguments")
        arguments = self.json_text(arguments) if isinstance(arguments, str) else self.value(arguments)
        named = {"name": self.value(function.get("name")), "arguments": arguments}
        return {"id": self.value(call.get("id")), "type": "function", "function": named}

    def _schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self._schema(item) for item in schema]
        if not isinstance(schema, dict):
            return self.value(schema)
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions"):
                kept[key] = {self.text(name): self._schema(inner) for name, inner in value.items()}
            elif key in _SUBSCHEMAS:
                kept[key] = self._schema(value)
            elif key == "type":
                kept[key] = self._api_word(value)
            elif key == "$ref":
                steps = (
                    s if s in ("#", "$defs", "definitions", "properties", "items") else self.text(s)
                    for s in value.split("/")
                )
                kept[key] = "/".join(steps)
            elif key in ("required", "enum", "const", "default") or (key in _LIMITS and self._constraints):
                kept[key] = self.value(value)
            elif key in _SIZES and type(value) in (int, bool):
                kept[key] = value
            elif key == "pattern" and self._constraints:
                kept[key] = "^$"
        return kept

    def _body(self, body: str, kind: str) -> str:
        """Text is joined across events before it is replaced, so that no word hides in two pieces."""
        streamed = kind == "text/event-stream"
        blocks = re.split(r"\n\n", body.replace("\r\n", "\n").replace("\r", "\n")) if streamed else [body]
        channels: defaultdict[tuple[Any, ...], list[tuple[dict[str, Any], str]]] = defaultdict(list)
        rebuilt: list[Any] = []
        for block in blocks:
            lines = [line for line in block.split("\n") if not line.startswith((":", "id:", "event:", "retry:"))]
            text = "\n".join(line[5:] for line in lines if line.startswith("data:")) if streamed else block
            try:
                rebuilt.append(self._chunk(json.loads(text), channels))
            except (ValueError, TypeError, AttributeError):
                rebuilt.append(self.json_text("\n".join(lines)))
        for (*_, field), pieces in channels.items():
            joined = (
                "".join(holder[key] for holder, key in pieces)
                .encode("utf-16", "surrogatepass")
                .decode("utf-16", "replace")
            )
            whole, at = (self.json_text if field == "arguments" else self.text)(joined), 0
            for holder, key in pieces:
                size = len(whole) if holder is pieces[-1][0] else len(holder[key])
                holder[key], at = whole[at : at + size], at + size
        prefix = "data: " * streamed
        return "\n\n".join(
            one if isinstance(one, str) else prefix + json.dumps(one, ensure_ascii=False) for one in rebuilt
        )

    def _chunk(
        self, chunk: dict[str, Any], channels: defaultdict[tuple[Any, ...], list[tuple[dict[str, Any], str]]]
    ) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        if error := chunk.get("error"):
            code: object = error.get("code") if isinstance(error, dict) else None
            kept["error"] = {
                "message": self.text(str(error)),
                "code": code if type(code) is int and code < 600 else None,
            }
        if usage := chunk.get("usage"):
            kept["usage"] = {key: int(usage[key]) for key in ("prompt_tokens", "completion_tokens") if usage.get(key)}
        for choice in chunk.get("choices") or ():
            number, form = int(choice.get("index") or 0), "message" if choice.get("message") else "delta"
            part = choice.get(form) or {}
            delta: dict[str, Any] = {}
            for field in _TEXT_FIELDS:
                delta[field] = part.get(field) if isinstance(part.get(field), str) else self.value(part.get(field))
                if isinstance(delta[field], str):
                    channels[number, field].append((delta, field))
            for position, piece in enumerate(part.get("tool_calls") or ()):
                index, function = piece.get("index"), piece.get("function") or {}
                call: dict[str, Any] = self._call(piece) | ({} if index is None else {"index": int(index)})
                if isinstance(function.get("arguments"), str):
                    call["function"]["arguments"] = function["arguments"]
                    channels[number, position if form == "message" else index, "arguments"].append(
                        (call["function"], "arguments")
                    )
                delta.setdefault("tool_calls", []).append(call)
            reason = self._api_word(choice.get("finish_reason"))
            kept.setdefault("choices", []).append({"index": number, form: delta, "finish_reason": reason})
        return kept
