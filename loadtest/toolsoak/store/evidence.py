"""Turns a judged response into evidence, and picks which responses become evidence."""

from collections import Counter
from typing import Any

import msgspec

from toolsoak.target.access import REDACTED, Access
from toolsoak_validators import Exchange, Judgement, Response, judge_exchange

_ALWAYS = 3


class Sampler:
    """Picks the first few responses of each kind and then ever fewer, so that a long fault stays cheap."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[object, str]] = Counter()

    def wants(self, kind: object, symptoms: list[str]) -> bool:
        wanted = False
        for symptom in symptoms:
            self._seen[kind, symptom] += 1
            seen = self._seen[kind, symptom]
            wanted |= seen <= _ALWAYS or seen.bit_count() == 1
        return wanted


def response(status: int, content_type: str | None, body: bytes) -> Response:
    try:
        return Response(status, content_type, body.decode())
    except UnicodeDecodeError:
        return Response(status, content_type, body.decode(errors="replace"), body)


def line(exchange: Exchange, body: bytes, judgement: Judgement, access: Access, context: dict[str, Any]) -> bytes:
    """The exchange as one line of JSON without secrets. Its `response` has the status and content type."""
    assert exchange.response is not None
    status, content_type = exchange.response.status, exchange.response.content_type
    scrubbed = _scrub_body(body, status, access)
    exchange = msgspec.structs.replace(exchange, response=response(status, content_type, scrubbed))
    # A detail may quote a part of a secret.
    saved = judgement if scrubbed == body else judge_exchange(exchange)
    findings, message = saved.findings, saved.message
    said = "\n".join([message.reasoning, message.content, *(call.text for call in message.calls)])
    # A secret that came a token at a time is whole in no event. A word that the prompt has too is no secret.
    if _holds_secret(said, access) and not _holds_secret(msgspec.json.encode(exchange.request).decode(), access):
        exchange.response, exchange.raw = Response(status, content_type, REDACTED), None
        findings = [msgspec.structs.replace(one, detail="the response held a secret") for one in findings]
    exchange.context = context | {"outcome": judgement.outcome, "findings": findings}
    return access.scrub_bytes(msgspec.json.encode(exchange), error=False)


def _holds_secret(text: str, access: Access) -> bool:
    return access.scrub(text, error=False) != text


def _scrub_body(body: bytes, status: int, access: Access) -> bytes:
    """A short secret is left in the events of a completion, where it is a coincidence and its removal is damage."""
    if access.scrub_bytes(body, error=True) == body:
        return body
    return b"".join(
        access.scrub_bytes(one, error=status != 200 or b'"choices"' not in one or b'"error"' in one)
        for one in body.splitlines(keepends=True)
    )
