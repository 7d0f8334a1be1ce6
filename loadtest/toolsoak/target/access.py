"""How to reach the server. Secrets live here and nowhere else, and this is the one place that redacts them."""

import base64
import json
import os
import re
import ssl
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit, urlunsplit
from urllib.request import getproxies, proxy_bypass

from toolsoak.errors import UsageError
from toolsoak.plan import Settings

REDACTED = "[redacted]"
_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*[:=](.*)", re.ASCII | re.DOTALL)
_OWN_HEADERS = ("content-length", "transfer-encoding", "connection", "accept-encoding")
_SHORTEST_ANYWHERE, _SHORTEST_IN_ERRORS = 8, 3


class Access:
    def __init__(self, headers: dict[str, str], query: str = "", ca_pem: str | None = None) -> None:
        self.headers, self.query, self.ca_pem = headers, query, ca_pem

    @cached_property
    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.ca_pem:
            try:
                context.load_verify_locations(cadata=self.ca_pem)
            except (ssl.SSLError, TypeError):
                raise UsageError("--ca-file holds no PEM certificate") from None
        return context

    @cached_property
    def _secrets(self) -> list[str]:
        plain = {*self.headers.values(), *(value for _, value in parse_qsl(self.query))}
        for value in list(plain):
            scheme, _, token = value.partition(" ")
            if scheme.lower() in ("bearer", "basic", "token") and token:
                plain.add(token)
            if scheme.lower() == "basic" and re.fullmatch(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/=]{4})", token):
                pair = base64.b64decode(token).decode(errors="replace")
                plain |= {pair, *pair.split(":", 1)}
            plain |= {part.partition("=")[2] for part in value.split(";") if "=" in part.rstrip("=")}
        plain |= {unquote(urlsplit(proxy).password or "") for proxy in getproxies().values() if "://" in proxy}
        escaped = {json.dumps(text)[1:-1] for text in plain}
        forms = plain | escaped | {text.replace("/", "\\/") for text in escaped} | {quote(t, safe="") for t in plain}
        return sorted(forms, key=len, reverse=True)

    def scrub(self, text: str, *, error: bool = True) -> str:
        """Removes secrets. A short header value such as `true` is removed only from the text of an error."""
        for secret in self._secrets:
            if len(secret) >= (_SHORTEST_IN_ERRORS if error else _SHORTEST_ANYWHERE):
                text = text.replace(secret, REDACTED)
        return text

    def scrub_bytes(self, data: bytes, *, error: bool) -> bytes:
        return self.scrub(data.decode(errors="surrogateescape"), error=error).encode(errors="surrogateescape")


def basic_credentials(url: SplitResult) -> str | None:
    if url.username is None:
        return None
    return "Basic " + base64.b64encode(f"{unquote(url.username)}:{unquote(url.password or '')}".encode()).decode()


def proxy_for(url: str) -> str | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY and NO_PROXY give for a URL."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith("http://"):
        raise UsageError(f"{parts.scheme.upper()}_PROXY must be an http:// proxy")
    return proxy


def parse_headers(given: Iterable[str]) -> dict[str, str]:
    headers = {}
    for number, text in enumerate(given, 1):
        match = _HEADER.fullmatch(text)
        if not match or not _sendable(match[2].strip()):
            raise UsageError(f"--header number {number} must be NAME=VALUE or NAME:VALUE, in printable ASCII")
        if match[1].lower() in _OWN_HEADERS:
            raise UsageError(f"--header cannot set {match[1]}, which belongs to the connection")
        headers[match[1].lower()] = match[2].strip()
    return headers


def _sendable(value: str) -> bool:
    return value.isascii() and value.isprintable()


def key_header(variable: str | None) -> dict[str, str]:
    if variable is None:
        return {}
    if not (key := os.environ.get(variable, "").strip()):
        # A key given in place of the variable's name must not be echoed.
        name = variable if re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", variable) else "that --api-key-env names"
        raise UsageError(f"the environment variable {name} is not set; export the key in it and give only its name")
    if not _sendable(key):
        raise UsageError(f"the key in {variable} has characters that no header can hold")
    return {"authorization": f"Bearer {key}"}


def resolve(settings: Settings, headers: Iterable[str]) -> Access:
    """Moves the secrets of the command line out of `settings.base_urls` into an Access."""
    urls = [_split(url) for url in settings.base_urls]
    if len({(basic_credentials(url), url.query) for url in urls}) > 1:
        raise UsageError("every --base-url must have the same credentials and query")
    given = parse_headers(headers)
    if credentials := basic_credentials(urls[0]):
        given["authorization"] = credentials
    if settings.api_key_env and "authorization" in given:
        raise UsageError("--api-key-env and the URL or a --header both give credentials; keep one")
    settings.base_urls = [urlunsplit((url.scheme, url.netloc.rpartition("@")[2], url.path, "", "")) for url in urls]
    settings.header_names, settings.has_query = sorted(given), bool(urls[0].query)
    return Access(given | key_header(settings.api_key_env), urls[0].query, settings.ca_pem)


def _split(url: str) -> SplitResult:
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not _sendable(url) or " " in url or "@" in parts.path + parts.fragment:
        raise UsageError(
            "--base-url must look like http://localhost:8000, with special characters of a password percent-encoded"
        )
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions"))
