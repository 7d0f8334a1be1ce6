"""The one table of symptoms, and the outcomes and boundaries that findings carry."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

import msgspec


class Outcome(StrEnum):
    """How a request ended. Where findings differ, the earliest member wins."""

    CORRUPT = "corrupt"
    ABORTED = "aborted"
    ERROR = "error"
    TRUNCATED = "truncated"
    MISMATCH = "mismatch"
    CLEAN = "clean"


class Boundary(StrEnum):
    """The layer where a response first went wrong, in the order that a response passes them."""

    RUNTIME = "runtime"
    GENERATION = "generation"
    SERVER_PARSER = "server-parser"
    TRANSPORT = "transport"
    HARNESS = "harness"
    HISTORY = "history"
    UNKNOWN = "unknown"


class Symptom(NamedTuple):
    outcome: Outcome
    meaning: str
    next_test: str


class Layer(NamedTuple):
    sign: str
    next_test: str


BOUNDARIES = {
    Boundary.RUNTIME: Layer(
        "Only one quant, build or flag set fails, or the engine hands one request another's text.",
        "Keep the requests and the parser, change one piece (speculation, prefix cache, quant) and compare.",
    ),
    Boundary.GENERATION: Layer(
        "The raw text has no invoke, broken DSML or the wrong content.",
        "Try a short context, a required tool, speculation off and the official weights.",
    ),
    Boundary.SERVER_PARSER: Layer(
        "The raw text is sound, but tool_calls is missing or different.",
        "Try without streaming, and check the server's real version and parser flags.",
    ),
    Boundary.TRANSPORT: Layer(
        "The stream is cut or its framing is broken.", "Go past the gateway, straight to the server."
    ),
    Boundary.HARNESS: Layer(
        "tool_calls arrive, but the agent does not send one result for each.",
        "Check the agent's adapter, permissions, schema and call ids.",
    ),
    Boundary.HISTORY: Layer(
        "The first call works and the next turn fails.",
        "Compare the returned message with the resent one, field by field (toolsoak proxy).",
    ),
    Boundary.UNKNOWN: Layer(
        "The evidence does not settle it.",
        "Get the raw completion (vLLM's return_token_ids, past any gateway), or read the server's log.",
    ),
}

_RAW = "Read the raw text: if it is damaged too, retry with speculation off and the official weights."
_WHOLE = "Send the same request without streaming."
_DIRECT = "Send the same request straight to the server, past any gateway."
_ALONE = "Send the same request alone several times, to see how often a healthy server does this."
_LOG = "Read the server's log at that time."
_RESENT = "Make the agent send the assistant message back as it was returned."
_RESULTS = "Check how the agent runs calls and pairs results with call ids."
_ANSWERED = {Boundary.GENERATION: (_RAW, _WHOLE), Boundary.SERVER_PARSER: (_RAW,)}
_CORRUPT, _MISMATCH, _ERROR = Outcome.CORRUPT, Outcome.MISMATCH, Outcome.ERROR

#: A mismatch becomes corrupt when the server changed what the model wrote, or when the call was forced.
SYMPTOMS = {
    "missing-open-wrapper": Symptom(_CORRUPT, "Invoke or parameter tags with no opening wrapper.", _RAW),
    "misspelt-markup": Symptom(_CORRUPT, "A tag that is not spelt as the dialect spells it.", _RAW),
    "unclosed-markup": Symptom(_CORRUPT, "A block, invoke or parameter left open before the token cap.", _RAW),
    "text-in-markup": Symptom(_CORRUPT, "Text between the tags of a block, or anything after the block.", _RAW),
    "duplicate-parameter": Symptom(_CORRUPT, "One call gives the same parameter twice.", _RAW),
    "markup-in-content": Symptom(_CORRUPT, "DSML, or another model's tool markup, in the content.", _WHOLE),
    "markup-in-arguments": Symptom(_CORRUPT, "A tag inside an argument value that nobody asked for.", _WHOLE),
    "call-in-reasoning": Symptom(_CORRUPT, "Tool markup before the reasoning has ended.", "Retry with thinking off."),
    "reasoning-in-content": Symptom(
        _CORRUPT, "Thoughts or a think tag in the content.", "Check the server's --reasoning-parser."
    ),
    "content-in-reasoning": Symptom(
        _CORRUPT, "Text from after the reasoning was delivered as reasoning.", "Check the server's --reasoning-parser."
    ),
    "lost-text": Symptom(_CORRUPT, "Content or reasoning differs from the raw text.", _WHOLE),
    "reordered-calls": Symptom(_CORRUPT, "The calls arrive in another order than the raw text has them.", _WHOLE),
    "empty-reply": Symptom(
        _CORRUPT, "A normal finish with no content and no call.", "Retry with the prefix cache off."
    ),
    "invalid-arguments-json": Symptom(_CORRUPT, "Arguments, or a typed value, that are not JSON.", _WHOLE),
    "foreign-text": Symptom(
        _CORRUPT, "The response holds another request's marker.", "Retry with the prefix cache and KV offload off."
    ),
    "repetition-loop": Symptom(_CORRUPT, "One token or phrase over and over.", _RAW),
    "garbage-tokens": Symptom(_CORRUPT, "Stray scripts glued into words, undecoded tokens or plain noise.", _RAW),
    "replacement-character": Symptom(_CORRUPT, "U+FFFD or half a character that the prompt lacks.", _WHOLE),
    "special-token-leak": Symptom(_CORRUPT, "BOS, EOS or another template's token inside the text.", _RAW),
    "broken-call-delta": Symptom(
        _CORRUPT, "Two calls on one index, a skipped index, a name never sent, or output after the finish.", _WHOLE
    ),
    "bad-call-id": Symptom(_CORRUPT, "A call id that is missing, empty or shared by two calls.", _DIRECT),
    "wrong-finish-reason": Symptom(
        _CORRUPT, "Finish tool_calls with no call. At the token cap it is only truncated.", _WHOLE
    ),
    "malformed-event": Symptom(_CORRUPT, "An event or body that is not UTF-8, JSON or of the API's shape.", _DIRECT),
    "history-altered": Symptom(_CORRUPT, "The agent resent a message with a field dropped or changed.", _RESENT),
    "unanswered-call": Symptom(_CORRUPT, "The conversation went on without a result for a call.", _RESULTS),
    "stray-result": Symptom(_CORRUPT, "A call was answered twice, or a result answers no call.", _RESULTS),
    "http-error": Symptom(_ERROR, "A status other than 200.", _LOG),
    "history-rejected": Symptom(
        _ERROR, "A later turn was refused for its history.", "Run toolsoak diagnose to see what must be sent back."
    ),
    "error-event": Symptom(_ERROR, "An error, or finish abort or content_filter, under HTTP 200.", _LOG),
    "cut-stream": Symptom(_ERROR, "The response ends with no finish reason.", _DIRECT),
    "not-a-completion": Symptom(_ERROR, "HTTP 200 with a body that is no chat completion.", _DIRECT),
    "limit-exceeded": Symptom(_ERROR, "A response past toolsoak's limits on size or depth.", _DIRECT),
    "timeout": Symptom(_ERROR, "No event within the idle time-out.", "Check the server's queue, or raise --timeout."),
    "connection-failed": Symptom(_ERROR, "The connection was refused, or closed before any answer.", _LOG),
    "client-error": Symptom(
        _ERROR, "The load generator failed, not the server.", "Check the worker's open files, ports and CPU."
    ),
    "validator-crash": Symptom(_ERROR, "toolsoak's own check failed.", "Report it to toolsoak with the evidence."),
    "length-cutoff": Symptom(Outcome.TRUNCATED, "Stopped at max_tokens.", "Raise max_tokens."),
    "missing-call": Symptom(_MISMATCH, "Fewer calls than were due.", "Retry with tool_choice required."),
    "extra-call": Symptom(_MISMATCH, "A call repeated, or one that was not due.", _ALONE),
    "call-as-text": Symptom(_MISMATCH, "A tool's name and JSON written as prose.", "Retry with tool_choice required."),
    "wrong-tool-name": Symptom(_MISMATCH, "An undeclared tool, or not the expected one.", _ALONE),
    "wrapped-arguments": Symptom(
        _MISMATCH, "The real arguments sit under a key such as arguments or input.", "Retry without earlier turns."
    ),
    "wrong-argument-type": Symptom(_MISMATCH, 'A value of the wrong type, such as "3" for 3.', _WHOLE),
    "missing-argument": Symptom(_MISMATCH, "A required or expected argument is absent.", _WHOLE),
    "extra-argument": Symptom(_MISMATCH, "An argument that was not asked for.", _ALONE),
    "schema-violation": Symptom(_MISMATCH, "Arguments that break the tool's JSON Schema.", _ALONE),
    "altered-value": Symptom(_MISMATCH, "Everything is valid, but a value differs.", _RAW),
    "altered-marker": Symptom(
        _MISMATCH, "The request's own marker came back changed.", "Retry with speculative decoding off."
    ),
    "ignored-result": Symptom(_MISMATCH, "The reply does not go on from the tool result.", _ALONE),
    "drift": Symptom(Outcome.CLEAN, "A harmless difference from a learnt reference. It decides nothing.", _ALONE),
}


class Finding(msgspec.Struct, frozen=True):
    """One thing that is wrong. `offset` and `length` count characters in the text that `where` names."""

    symptom: str
    boundary: Boundary
    detail: str
    outcome: Outcome
    where: str = ""  # "raw", "content", "reasoning", "arguments:<call number>" or "" for none
    offset: int = 0
    length: int = 0

    @property
    def next_test(self) -> str:
        """The symptom's, unless the boundary has already answered what that would ask."""
        symptom = SYMPTOMS[self.symptom]
        settled = symptom.next_test in _ANSWERED.get(self.boundary, ()) or (
            self.boundary is Boundary.SERVER_PARSER and symptom.outcome is Outcome.MISMATCH
        )
        return BOUNDARIES[self.boundary].next_test if settled else symptom.next_test


def finding(
    symptom: str,
    detail: str,
    boundary: Boundary = Boundary.UNKNOWN,
    *,
    outcome: Outcome | None = None,
    where: str = "",
    offset: int = 0,
    length: int = 0,
) -> Finding:
    """A finding whose outcome is the table's unless one is given. Its detail is always valid Unicode."""
    detail = detail.encode(errors="backslashreplace").decode()
    return Finding(symptom, boundary, detail, outcome or SYMPTOMS[symptom].outcome, where, offset, length)


_RANK = {outcome: rank for rank, outcome in enumerate(Outcome)}
_LAYER = {boundary: rank for rank, boundary in enumerate(Boundary)}


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """The findings with the one that decides the outcome and the boundary first."""
    return sorted(findings, key=lambda one: (_RANK[one.outcome], _LAYER[one.boundary]))


def quote(value: object, limit: int = 80) -> str:
    """A short quotation for a detail."""
    if isinstance(value, str):
        return repr(value[:limit]) + ("…" if len(value) > limit else "")
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "…"
