"""Turns a case into a request: a function of the seed, the run's nonce, the stage and the index."""

import json
import random
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from toolsoak.plan import Case, Plan, Server
from toolsoak_validators import Exchange, ExpectedCall, Judgement, Outcome, markers

from . import filler
from .families import FAMILIES, SYSTEM, Draw

_SAMPLING: dict[str, dict[str, float]] = {"greedy": {"temperature": 0}, "sampled": {"temperature": 1.0, "top_p": 0.95}}
_THINKING_TOKENS = 4096


class Earlier(NamedTuple):
    """The turn before this one."""

    exchange: Exchange
    judgement: Judgement


class RequestBuilder:
    def __init__(self, plan: Plan, server: Server) -> None:
        self._plan, self._server = plan, server
        self._rng = random.Random()
        self._shared = lru_cache(maxsize=16)(lambda size: filler.notes(random.Random(plan.settings.seed), size))
        # A list of tools is the same object in every request, and often most of its bytes.
        self._encoded_tools: dict[int, tuple[object, msgspec.Raw]] = {}

    def build(self, case: Case, stage: int, index: int, earlier: Earlier | None = None) -> Exchange:
        origin = markers.Origin(self._plan.run_tag, stage, index)
        if case.recorded is not None:
            exchange = self._recorded(case, case.recorded, origin)
        elif earlier is None:
            exchange = self._first_turn(case, origin)
        else:
            exchange = self._next_turn(case, origin, earlier)
        exchange.id, exchange.dialect = origin.request_id, self._server.dialect
        body, server = exchange.request, self._server
        body["model"], body["stream"] = server.model, case.stream
        body.pop("stream_options", None)
        if case.stream and "stream_options" not in server.refused_fields:
            body["stream_options"] = {"include_usage": True}
        body.pop("return_token_ids", None)
        if server.raw != "off":
            body["return_token_ids"] = True
        for key, value in self._plan.settings.extra_body.items():
            nested = isinstance(value, dict) and isinstance(body.get(key), dict)
            body[key] = body[key] | value if nested else value
        return exchange

    def encode(self, exchange: Exchange) -> bytes:
        body = exchange.request
        if tools := body.get("tools"):
            if (known := self._encoded_tools.get(id(tools))) is None:
                if len(self._encoded_tools) >= 256:
                    self._encoded_tools.clear()
                # Holding the list keeps its id from being reused.
                known = self._encoded_tools[id(tools)] = (tools, msgspec.Raw(msgspec.json.encode(tools)))
            body = {**body, "tools": known[1]}
        return msgspec.json.encode(body)

    def _recorded(self, case: Case, recorded: Exchange, origin: markers.Origin) -> Exchange:
        exchange = msgspec.structs.replace(recorded, request=dict(recorded.request))
        if case.prefix == "cold" and (self._server.version or "").startswith("vLLM"):
            exchange.request["cache_salt"] = f"{self._plan.run_id}-{origin.request_id}"  # a replay stays cold
        return exchange

    def _first_turn(self, case: Case, origin: markers.Origin) -> Exchange:
        marker, server = markers.make(origin), self._server
        self._rng.seed(self._plan.settings.seed << 40 | origin.stage << 30 | origin.number)
        task = FAMILIES[case.family](Draw(case, self._rng, self._shared, marker, server.characters_per_token))
        system = SYSTEM
        if case.prefix == "cold":
            system = f"Session {origin.number}-{origin.stage}-{self._plan.run_id}. {SYSTEM}"
        cap = 2 * case.output_tokens + (512 if case.thinking is False else _THINKING_TOKENS)
        if server.context_length:
            prompt_tokens = case.context_tokens * 1.03 + case.output_tokens * 1.5 + 1000
            cap = max(64, min(cap, int(server.context_length - prompt_tokens) // case.turns))
        named = {"type": "function", "function": {"name": task.calls[0].name}}
        body: dict[str, Any] = {
            "messages": [{"role": "system", "content": system}, {"role": "user", "content": task.prompt}],
            "tools": task.tools,
            "tool_choice": named if case.tool_choice == "named" else case.tool_choice,
            "max_tokens": cap,
            **_SAMPLING.get(case.sampling, {}),
        }
        if case.thinking is not None:
            body["chat_template_kwargs"] = {"thinking": case.thinking}
        return Exchange(request=body, expected_calls=task.calls, marker=marker)

    def _next_turn(self, case: Case, origin: markers.Origin, earlier: Earlier) -> Exchange:
        """Sends the call, its result and the reasoning back. Only the result holds the new marker."""
        marker, body = markers.make(origin), earlier.exchange.request
        reply = self._reply(case, earlier)
        final = len(body["messages"]) > 2
        result = {"status": "recorded", "confirmation": marker} if final else {"exit_code": 0, "receipt": marker}
        answer = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": json.dumps(result)}
        request = {**body, "messages": [*body["messages"], reply, answer]}
        if final:
            request["tool_choice"] = "auto"
        due = [] if final else [ExpectedCall("record_receipt", {"trace_id": marker})]
        return Exchange(request=request, expected_calls=due, marker=marker)

    def _reply(self, case: Case, earlier: Earlier) -> dict[str, Any]:
        """The assistant's turn as it was returned. A wrong one is replaced, so that one fault counts once."""
        message, (due,) = earlier.judgement.message, earlier.exchange.expected_calls or []
        if earlier.judgement.outcome is Outcome.CLEAN:
            call_id, arguments = message.calls[0].id, message.calls[0].text
            content, reasoning = message.content, message.reasoning
        else:
            call_id, arguments = f"call-{earlier.exchange.id}", json.dumps(due.arguments)
            content, reasoning = "", "I will make the call." if case.thinking else ""
        call = {"id": call_id, "type": "function", "function": {"name": due.name, "arguments": arguments}}
        reply: dict[str, Any] = {"role": "assistant", "content": content, "tool_calls": [call]}
        field = self._server.reasoning_field if case.reasoning_field is None else case.reasoning_field
        if field and (reasoning or case.thinking):
            reply[field] = reasoning
        return reply
