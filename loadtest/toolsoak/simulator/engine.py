"""Decides each simulated response: the model's answer, the fault that strikes it and its token count."""

import random
import time
from collections import OrderedDict
from functools import lru_cache
from typing import Any

import msgspec

from . import faults, tokens
from .model import render, reply_to
from .parser import Answer, parse

_LONG_OUTPUT, _LONG_CONTEXT = 1000, 16_000
_CACHE_BLOCK, _CACHE_ENTRIES = 6000, 4096  # characters of a prefix that can be cached, and how many are kept


class RequestError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        parts = self.content or ""
        return parts if isinstance(parts, str) else "".join(str(part.get("text", "")) for part in parts)


class ChatRequest(msgspec.Struct):
    messages: list[ChatMessage]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_ids: bool | None = False
    cache_salt: str | None = None

    def parts(self) -> list[str]:
        """The prompt in the order that DeepSeek's template has it: system text, tools, the other messages."""
        texts = [(message.reasoning or "") + message.text for message in self.messages]
        lead = 1 if self.messages and self.messages[0].role == "system" else 0
        return [*texts[:lead], msgspec.json.encode(self.tools or []).decode(), *texts[lead:]]


@lru_cache(maxsize=1 << 14)
def _paragraph_ids(text: str) -> list[int]:
    return tokens.encode(text)


def prompt_ids(parts: list[str]) -> list[int]:
    ids: list[int] = []
    for part in parts:
        for paragraph in part.split("\n\n"):
            ids += _paragraph_ids(paragraph) if len(paragraph) < 1 << 15 else tokens.encode(paragraph)
    return ids


class Engine:
    def __init__(self, model: str, context_length: int, injected: list[faults.Fault], seed: int) -> None:
        self.model, self.context_length, self._faults = model, context_length, injected
        self._rng = random.Random(seed)
        self._prefixes: OrderedDict[int, None] = OrderedDict()
        self._first_request: float | None = None
        self._previous: tuple[str, bool] | None = None
        self.in_flight = self.unanswered_aborts = 0

    def answer(self, request: ChatRequest, request_id: str) -> tuple[Answer, str | None]:
        """The response, and the kind of fault that struck it."""
        parts = request.parts()
        prompt, cap = prompt_ids(parts), request.max_completion_tokens or request.max_tokens
        self._check(request, len(prompt) + (cap or 1))
        thinking = bool((request.chat_template_kwargs or {}).get("thinking"))
        choice, last = request.tool_choice, request.messages[-1]
        named = choice["function"]["name"] if isinstance(choice, dict) else None
        offered = [tool["function"] for tool in request.tools or () if choice != "none"]
        raw = render(
            reply_to(last.text, last.role == "tool", offered, named or ("*" if choice == "required" else None)),
            thinking,
        )
        written = tokens.pieces(raw)
        fault = self._strike(request, parts, len(prompt), len(written), thinking)
        previous, self._previous = self._previous, (raw, thinking)
        if fault == "crossed-answers" and previous:
            raw, thinking = previous
        elif fault in faults.GENERATION:
            raw = faults.GENERATION[fault](raw)
        written = [*(tokens.pieces(raw) if fault else written), tokens.EOS]
        capped = len(written) > (cap or self.context_length - len(prompt))
        if capped:
            written = written[: cap or self.context_length - len(prompt)]
            raw = "".join(written)
        parsed = parse(raw, thinking, fault)
        finish = "length" if capped else "tool_calls" if parsed.calls and not named else "stop"
        ids, usage = list(map(tokens.identify, written)), bool((request.stream_options or {}).get("include_usage"))
        with_ids = bool(request.return_token_ids)
        return Answer(f"chatcmpl-{request_id}", self.model, parsed, finish, ids, prompt, with_ids, usage), fault

    def _check(self, request: ChatRequest, needed: int) -> None:
        if request.model not in (None, self.model):
            raise RequestError(404, f"The model `{request.model}` does not exist.")
        if not request.messages:
            raise RequestError(400, "messages must not be empty.")
        if request.stream_options and not request.stream:
            raise RequestError(400, "stream_options needs stream to be true.")
        if needed > self.context_length:
            raise RequestError(400, f"The request needs {needed} tokens; the context length is {self.context_length}.")

    def _strike(self, request: ChatRequest, parts: list[str], prompt: int, output: int, thinking: bool) -> str | None:
        if not self._faults:
            return None
        now = time.monotonic()
        self._first_request = self._first_request or now
        holds = {
            "long-output": output >= _LONG_OUTPUT,
            "long-context": prompt >= _LONG_CONTEXT,
            "after-abort": self.unanswered_aborts > 0,
            "cache-hit": self._cached("".join(part[:_CACHE_BLOCK] for part in parts), request.cache_salt),
            "streamed": request.stream,
            "thinking": thinking,
            "later-turn": request.messages[-1].role == "tool",
        }
        self.unanswered_aborts = max(0, self.unanswered_aborts - 1)
        situation = faults.Situation(self.in_flight, now - self._first_request, {key for key in holds if holds[key]})
        struck = [fault.kind for fault in self._faults if fault.strikes(situation, self._rng)]
        return struck[0] if struck else None

    def _cached(self, prompt: str, salt: str | None) -> bool:
        if len(prompt) < _CACHE_BLOCK:
            return False
        key = hash((prompt[:_CACHE_BLOCK], salt))
        hit = key in self._prefixes
        self._prefixes[key] = None
        self._prefixes.move_to_end(key)
        if len(self._prefixes) > _CACHE_ENTRIES:
            self._prefixes.popitem(last=False)
        return hit
