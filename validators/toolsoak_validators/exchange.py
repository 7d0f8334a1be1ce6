"""The one record: a request, what was expected of it and what came back."""

from typing import Any, Literal

import msgspec


class ExpectedCall(msgspec.Struct, omit_defaults=True):
    name: str
    arguments: dict[str, Any] = {}
    #: BFCL's form, which replaces `arguments` in comparisons: the allowed values of each parameter.
    allowed: dict[str, list[Any]] | None = None
    #: Set for a learnt reference: only these arguments must match, and other differences are drift.
    pinned: list[str] | None = None


class Response(msgspec.Struct, omit_defaults=True):
    status: int
    content_type: str | None = None
    body: str = ""
    #: The exact bytes, where they are not UTF-8. JSON holds them as base64.
    body_bytes: bytes | None = None


#: Why a response ended, where its bytes cannot show it.
Ending = Literal["aborted", "timeout", "cut-stream", "connection-failed", "client-error"]


class Exchange(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str | int | None = None
    request: dict[str, Any]
    expected_calls: list[ExpectedCall] | None = None
    #: The request's own marker. A reply with no expected call must hold it in its content.
    marker: str | None = None
    #: The expected calls were learnt, not stated.
    learnt: bool = False
    dialect: Literal["v4", "v4.1", "v3.2"] | None = None
    #: Turns the history checks on: the last assistant turn as the server returned it, or {} if that is unknown.
    returned: dict[str, Any] | None = None
    raw: str | None = None
    response: Response | None = None
    ending: Ending | None = None
    ending_detail: str = ""
    #: Whatever the recorder knew beside the exchange. The judge does not read it.
    context: dict[str, Any] = {}
