"""An assistant message, whether it was assembled from deltas or read from raw DSML."""

from collections.abc import Hashable
from typing import Any

import msgspec

from . import values


class Call(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | None  # None: unfinished, or not a JSON object
    id: str = ""
    text: str = ""  # the arguments as they were sent

    def identity(self) -> Hashable:
        """Equal for calls that a tool cannot tell apart."""
        return self.name, values.identity(self.arguments)


class Message(msgspec.Struct):
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = []
    finish_reason: str | None = None

    def as_returned(self) -> dict[str, Any]:
        """In the API's shape."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.text}}
            for call in self.calls
        ]
        return {"role": "assistant", "content": self.content, "reasoning": self.reasoning, "tool_calls": calls}
