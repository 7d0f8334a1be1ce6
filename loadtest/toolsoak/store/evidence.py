"""Turns a judged response into evidence, and picks which responses become evidence."""

from collections import Counter
from typing import Any

import msgspec

from toolsoak.target.access import Access
from toolsoak_validators import Exchange, Judgement, Outcome, Response, judge_exchange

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
    scrubbed = access.scrub_bytes(body, error=judgement.outcome is Outcome.ERROR)
    exchange = msgspec.structs.replace(
        exchange, response=response(exchange.response.status, exchange.response.content_type, scrubbed)
    )
    findings = judgement.findings
    if scrubbed != body:  # a detail may quote a part of a secret
        findings = judge_exchange(exchange).findings
    exchange.context = context | {"outcome": judgement.outcome, "findings": findings}
    return access.scrub_bytes(msgspec.json.encode(exchange), error=False)
