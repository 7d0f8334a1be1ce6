"""What the simulated server makes of a completion: the message, and the frames that carry it."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from toolsoak_validators import scan
from toolsoak_validators.marks import THINK_END

from . import tokens
from .model import CLOSE, DSML, OPEN

FINGERPRINT = "toolsoak-simulator"
_encode = msgspec.json.encode
_BOS = "<｜begin▁of▁sentence｜>"


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # name and argument text


def parse(raw: str, thinking: bool, fault: str | None) -> Parsed:
    """Like newer vLLM parsers, it hides a missing closer and a stray BOS, and leaks a block with no opener."""
    reasoning, rest = "", raw
    if thinking:
        reasoning, _, rest = raw.partition(THINK_END)
    content, opened, _ = rest.partition(OPEN)
    if not opened:
        return Parsed(reasoning, content)
    written = scan(rest[len(content) :].replace(_BOS, ""), "v4", cut=True, asked=lambda _: True).message.calls
    arguments = [call.arguments or {} for call in written]
    if fault == "parser-alters-value" and arguments:
        key = next((key for key, value in arguments[0].items() if isinstance(value, str) and value), None)
        arguments[0] = arguments[0] | ({key: arguments[0][key][1:]} if key else {})
    texts = [json.dumps(one, ensure_ascii=False) for one in arguments]
    parsed = Parsed(reasoning, content.rstrip("\n"), [(c.name, text) for c, text in zip(written, texts, strict=True)])
    if fault == "parser-drops-call":
        del parsed.calls[-1:]
    elif fault == "parser-leaks-markup":
        parsed.content += CLOSE if DSML in raw else ""
    elif fault == "parser-breaks-json" and parsed.calls:
        parsed.calls[0] = (parsed.calls[0][0], parsed.calls[0][1][:-2])
    return parsed


@dataclass
class Answer:
    """One response, in the shape that vLLM gives it."""

    id: str
    model: str
    parsed: Parsed
    finish_reason: str
    ids: list[int]
    prompt_ids: list[int]
    with_ids: bool
    with_usage: bool

    def _usage(self) -> dict[str, int]:
        prompt, completion = len(self.prompt_ids), len(self.ids)
        return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}

    def _head(self, kind: str) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": int(time.time()), "model": self.model}

    def _call(self, number: int, **function: str) -> dict[str, Any]:
        return {"id": f"chatcmpl-tool-{self.id[9:]}-{number}", "type": "function", "function": function}

    def whole(self) -> bytes:
        parsed = self.parsed
        calls = [self._call(at, name=name, arguments=text) for at, (name, text) in enumerate(parsed.calls)]
        message = {"role": "assistant", "content": parsed.content or None, "tool_calls": calls}
        choice = {
            "index": 0,
            "message": message | {"reasoning": parsed.reasoning or None},
            "logprobs": None,
            "finish_reason": self.finish_reason,
            "token_ids": self.ids if self.with_ids else None,
        }
        rest = {"usage": self._usage(), "prompt_token_ids": self.prompt_ids if self.with_ids else None}
        return _encode(self._head("chat.completion") | {"choices": [choice], "system_fingerprint": FINGERPRINT} | rest)

    def _deltas(self) -> list[bytes]:
        parsed = self.parsed
        deltas = [b'{"reasoning":%s}' % _encode(piece) for piece in tokens.pieces(parsed.reasoning)]
        deltas += [b'{"content":%s}' % _encode(piece) for piece in tokens.pieces(parsed.content)]
        for at, (name, text) in enumerate(parsed.calls):
            deltas.append(_encode({"tool_calls": [self._call(at, name=name) | {"index": at}]}))
            template = b'{"tool_calls":[{"index":%d,"function":{"arguments":%%s}}]}' % at
            deltas += [template % _encode(piece) for piece in tokens.pieces(text)]
        return deltas

    def frames(self) -> list[bytes]:
        """The opening event, then one frame for each token. The last also has the usage and [DONE]."""
        head = b"data: " + _encode(self._head("chat.completion.chunk"))[:-1].replace(b"%", b"%%")
        event = head + b',"choices":[{"index":0,"delta":%s,"logprobs":null,"finish_reason":%s,"token_ids":%s}]%s}\n\n'
        prompt = b',"prompt_token_ids":' + _encode(self.prompt_ids if self.with_ids else None)
        frames = [event % (b'{"role":"assistant","content":""}', b"null", b"null", prompt)]
        deltas, steps = self._deltas(), max(1, len(self.ids) - 1)
        sent = 0
        for step in range(steps):
            # Markup tokens bring no text, so the deltas are spread over all the tokens.
            upto = -(-len(deltas) * (step + 1) // steps)
            ids = b"[%d]" % self.ids[step] if self.with_ids and step < len(self.ids) - 1 else b"null"
            frame = event % (deltas[sent] if upto > sent else b"{}", b"null", ids, b"")
            for delta in deltas[sent + 1 : upto]:
                frame += event % (delta, b"null", b"null", b"")
            frames.append(frame)
            sent = upto
        last = event % (b"{}", _encode(self.finish_reason), _encode(self.ids[-1:] if self.with_ids else None), b"")
        if self.with_usage:
            rest = {"choices": [], "usage": self._usage(), "system_fingerprint": FINGERPRINT}
            last += b"data: %s\n\n" % _encode(self._head("chat.completion.chunk") | rest)
        return [*frames, last + b"data: [DONE]\n\n"]
