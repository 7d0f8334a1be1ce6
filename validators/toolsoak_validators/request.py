"""What a request asked for, read leniently: a recorded request may be as malformed as its answer."""

from functools import cached_property
from typing import Any

from . import values
from .exchange import Exchange


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class Ask:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.body = body = exchange.request
        choice = body.get("tool_choice")
        name = _get(_get(choice, "function"), "name")
        self.named: str | None = name if isinstance(name, str) else None
        self.forced = choice == "required" or self.named is not None
        self.forbidden = choice == "none"
        cap = body.get("max_completion_tokens") or body.get("max_tokens")
        self.max_tokens: int | None = cap if type(cap) is int else None
        self._held: dict[str, bool] = {}

    @property
    def thinking(self) -> bool | None:
        for key in ("thinking", "enable_thinking"):
            if isinstance(flag := _get(self.body.get("chat_template_kwargs"), key), bool):
                return flag
        return None

    @property
    def follows_result(self) -> bool:
        messages = _items(self.body.get("messages"))
        return bool(messages) and _get(messages[-1], "role") == "tool"

    @property
    def has_calls_in_history(self) -> bool:
        return any(_get(message, "tool_calls") for message in _items(self.body.get("messages")))

    @cached_property
    def schemas(self) -> dict[str, Any]:
        """The parameters of each declared tool."""
        functions = [_get(tool, "function") for tool in _items(self.body.get("tools"))]
        return {f["name"]: f.get("parameters") for f in functions if isinstance(_get(f, "name"), str)}

    @cached_property
    def text(self) -> str:
        """All that the model was given or is expected to say. Its own earlier prose excuses nothing."""
        messages = _items(self.body.get("messages"))
        given = [_get(one, "tool_calls") if _get(one, "role") == "assistant" else one for one in messages]
        expected = [call.allowed or call.arguments for call in self.exchange.expected_calls or ()]
        return "\n".join(values.strings([given, self.body.get("tools"), expected]))

    def holds(self, snippet: str) -> bool:
        """Whether the request holds a text, as it is or escaped as JSON."""
        if (held := self._held.get(snippet)) is None:
            escaped = snippet.replace('"', '\\"').replace("\n", "\\n")
            forms = {snippet, escaped, escaped.encode("ascii", "backslashreplace").decode()}
            held = self._held[snippet] = any(form in self.text for form in forms)
        return held

    def mentions(self, marker: str) -> bool:
        """Whether a marker is anywhere in the conversation, the model's own turns included."""
        return marker == self.exchange.marker or any(marker in text for text in values.strings(self.body))
