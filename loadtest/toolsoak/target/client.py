"""Every call to the server but the load itself."""

import logging
import re
import ssl
import time
from typing import Any, NamedTuple

import httpx
import msgspec

from toolsoak.errors import UsageError
from toolsoak.plan import Server
from toolsoak_validators import Ending, Judge
from toolsoak_validators.exchange import Exchange
from toolsoak_validators.limits import MAX_EVENT_BYTES

from .access import Access, proxy_for

_PROBE_SECONDS = 15
_MODEL_NAME = re.compile(r'("id"\s*:\s*"[^"\\\s]*")')

logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs each URL with its query, and stock Locust prints that


class Answer(NamedTuple):
    status: int
    text: str  # with secrets removed

    def json(self) -> dict[str, Any]:
        """The body of a successful answer; empty if it is anything but a JSON object."""
        try:
            value = msgspec.json.decode(self.text) if self.status == 200 else None
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}


class Chat(NamedTuple):
    judge: Judge
    ending: Ending | None
    decoding_seconds: float
    error_text: str  # the body of a refusal, with secrets removed


class Client:
    """Follows no redirect, so a key goes to no other host."""

    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url, access
        self._query = f"?{access.query}" if access.query else ""
        verify = access.tls if url.startswith("https") else False  # loading certificates is slow, so only for TLS
        self._http = httpx.Client(headers=access.headers, verify=verify, proxy=proxy_for(url), trust_env=False)

    def close(self) -> None:
        self._http.close()

    def call(self, url: str, body: object = None) -> Answer:
        """GET, or POST with a body. Raises UsageError if the server cannot be reached."""
        method, deadline = "GET" if body is None else "POST", time.monotonic() + _PROBE_SECONDS
        try:
            with self._http.stream(method, url + self._query, json=body, timeout=_PROBE_SECONDS) as response:
                data = bytearray()
                for part in response.iter_bytes():
                    data += part
                    if len(data) > MAX_EVENT_BYTES or time.monotonic() > deadline:
                        break
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._unreachable(error) from None
        text = response.headers.get("location", "") if response.is_redirect else data.decode(errors="replace")
        if response.status_code != 200 or not text.lstrip().startswith(("{", "#")):  # neither JSON nor metrics
            return Answer(response.status_code, self._access.scrub(text))
        # A gateway may route by a header that holds the model's name, which requests must still be able to give.
        pieces = _MODEL_NAME.split(text) if url.endswith("/models") else [text]
        pieces[::2] = [self._access.scrub(piece, error='"error"' in text) for piece in pieces[::2]]
        return Answer(200, "".join(pieces))

    def try_call(self, url: str, body: object = None) -> Answer:
        """For what a server need not offer."""
        try:
            return self.call(url, body)
        except UsageError:
            return Answer(0, "")

    def detokenize(self, server: Server, ids: list[int]) -> str | None:
        text = self.try_call(f"{server.root}/detokenize", {"model": server.model, "tokens": ids}).json().get("prompt")
        return text if isinstance(text, str) else None

    def chat(self, api: str, exchange: Exchange, body: bytes, timeout: float) -> Chat:
        headers = {"content-type": "application/json", "x-request-id": str(exchange.id)}
        url, judge = f"{api}/chat/completions{self._query}", Judge(exchange, 0)
        first = progress = time.monotonic()
        deadline = progress + 2 * timeout
        refusal = b""
        ending: Ending | None = None
        try:
            with self._http.stream("POST", url, content=body, headers=headers, timeout=timeout) as response:
                judge = Judge(exchange, response.status_code, response.headers.get("content-type"))
                for part in response.iter_bytes():
                    now, events = time.monotonic(), judge.events
                    first = first if judge.started else now
                    judge.feed(part)
                    refusal = (refusal + part)[:65536] if judge.events == 0 or b'"error"' in part else refusal
                    progress = now if judge.events > events else progress
                    if judge.stopped or judge.done:
                        break
                    if now > min(progress + timeout, deadline):
                        ending = "timeout"
                        break
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise self._unreachable(error) from None
        except httpx.HTTPError as error:
            ending = "timeout" if isinstance(error, httpx.TimeoutException) else "cut-stream"
        judge.close()
        return Chat(judge, ending, time.monotonic() - first, self._access.scrub(refusal.decode(errors="replace")))

    def _unreachable(self, error: Exception) -> UsageError:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            fix = "If a private CA signed it, give that CA with --ca-file."
        elif cause is not None:
            fix = "If the server does not use TLS, write http:// in --base-url."
        elif proxy_for(self._url):
            fix = "The request went through the proxy that the environment names; NO_PROXY avoids it."
        else:
            fix = "Check that the server is running and that --base-url has its host and port."
        return UsageError(f"cannot reach {self._url}: {self._access.scrub(str(error)) or type(error).__name__}. {fix}")
