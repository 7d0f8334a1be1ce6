"""What a request asked for, read leniently: a recorded request may be as malformed as its answer."""

import json
import re
from functools import cached_property
from typing import Any

from . import markers, values
from .exchange import Exchange
from .history import text_of
from .marks import MARK

_LOOSE = re.compile(r"""\\+[nrt"]|[\s"']""")
_INSTRUCTION = 2000
_MAX_SEARCHES = 256  # of the whole request for one response, which keeps the work linear


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class Ask:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.body = body = exchange.request
        choice = body.get("tool_choice")
        name = _get(choice.get("function"), "name") if isinstance(choice, dict) else None
        self.named: str | None = name if isinstance(name, str) else None
        self.forced = choice == "required" or self.named is not None
        self.forbidden = choice == "none"
        cap = body.get("max_completion_tokens") or body.get("max_tokens")
        self.max_tokens: int | None = cap if type(cap) is int else None
        self._held: dict[str | re.Pattern[str], bool] = {}
        self._loose_searches = 0

    @property
    def thinking(self) -> bool | None:
        switches = self.body.get("chat_template_kwargs")
        flag = switches.get("thinking", switches.get("enable_thinking")) if isinstance(switches, dict) else None
        return flag if isinstance(flag, bool) else None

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
        functions = [tool.get("function") for tool in _items(self.body.get("tools")) if type(tool) is dict]
        return {f["name"]: f.get("parameters") for f in functions if type(f) is dict and type(f.get("name")) is str}

    @cached_property
    def text(self) -> str:
        """All that the model was given or is expected to say. Its own earlier prose excuses nothing."""
        messages = _items(self.body.get("messages"))
        given = [_get(one, "tool_calls") if _get(one, "role") == "assistant" else one for one in messages]
        expected = [call.allowed or call.arguments for call in self.exchange.expected_calls or ()]
        return "\n".join([*values.strings([given, expected]), json.dumps(self.body.get("tools"), ensure_ascii=False)])

    @cached_property
    def instruction(self) -> str:
        """The end of what the user said last."""
        said = (one for one in reversed(_items(self.body.get("messages"))) if _get(one, "role") == "user")
        return text_of(next(said, {}))[-_INSTRUCTION:]

    @cached_property
    def _marks(self) -> set[str]:
        return {match[0] for match in MARK.finditer(self.text.replace('\\"', '"'))}

    @cached_property
    def _loose_text(self) -> str:
        expected = [call.arguments for call in self.exchange.expected_calls or ()]
        return _LOOSE.sub("", self.text + json.dumps(expected, ensure_ascii=False))

    @cached_property
    def markers(self) -> set[str]:
        """The markers anywhere in the conversation, the model's own turns included."""
        return {marker for text in values.strings(self.body) for marker in markers.PATTERN.findall(text)}

    def holds(self, snippet: str) -> bool:
        """Whether the request holds a text, as it is or escaped as JSON."""
        if (held := self._held.get(snippet)) is None:
            if len(self._held) >= _MAX_SEARCHES and snippet in self._marks:
                return True
            held = self._held[snippet] = snippet in self.text or any(
                json.dumps(snippet, ensure_ascii=escaped)[1:-1] in self.text for escaped in (False, True)
            )
        return held

    def holds_loosely(self, snippet: str) -> bool:
        """The same, apart from white space and quotes. A request that held very many is taken to hold the rest."""
        self._loose_searches += 1
        if self._loose_searches > _MAX_SEARCHES:
            return True
        loose = _LOOSE.sub("", snippet)
        return self.holds(snippet) or (bool(loose) and loose in self._loose_text)

    def matches(self, pattern: re.Pattern[str]) -> bool:
        if (found := self._held.get(pattern)) is None:
            found = self._held[pattern] = pattern.search(self.text) is not None
        return found
