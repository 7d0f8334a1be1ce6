"""How to reach the server. Secrets live here and nowhere else, and this is the one place that redacts them."""

import base64
import os
import re
import ssl
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit, urlunsplit
from urllib.request import getproxies, proxy_bypass

from toolsoak.errors import UsageError
from toolsoak.plan import Settings

REDACTED = "[redacted]"
#: Where a worker, or the stock locustfile, finds what Locust's port must not carry.
HEADERS_VARIABLE, QUERY_VARIABLE = "TOOLSOAK_HEADERS", "TOOLSOAK_QUERY"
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
        plain = {*self.headers.values(), *(unquote_plus(pair.split("=", 1)[-1]) for pair in self.query.split("&"))}
        proxies = (_parsed(proxy) for scheme, proxy in getproxies().items() if scheme in ("http", "https"))
        plain |= {credentials for proxy in proxies if proxy and (credentials := basic_credentials(proxy))}
        for value in list(plain):
            scheme, _, token = value.partition(" ")
            if scheme.lower() in ("bearer", "basic", "token") and token:
                plain.add(token)
            if scheme.lower() == "basic" and re.fullmatch(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/=]{4})", token):
                pair = base64.b64decode(token).decode(errors="replace")
                plain |= {pair, *pair.split(":", 1)}
            plain |= {part.partition("=")[2] for part in value.split(";") if "=" in part.rstrip("=")}
        return sorted(plain, key=len, reverse=True)

    @cached_property
    def _patterns(self) -> dict[bool, re.Pattern[str]]:
        """For the text of an error, and for any other."""
        spelt = [(len(secret), "".join(map(_spellings, secret))) for secret in self._secrets]
        return {
            error: re.compile("|".join(pattern for size, pattern in spelt if size >= shortest) or r"\A(?!)")
            for error, shortest in ((True, _SHORTEST_IN_ERRORS), (False, _SHORTEST_ANYWHERE))
        }

    def scrub(self, text: str, *, error: bool = True) -> str:
        """Removes secrets. A short header value such as `true` is removed only from the text of an error."""
        return self._patterns[error].sub(REDACTED, text) if any(self._secrets) else text

    def scrub_bytes(self, data: bytes, *, error: bool) -> bytes:
        return self.scrub(data.decode(errors="surrogateescape"), error=error).encode(errors="surrogateescape")


def _spellings(character: str) -> str:
    """A pattern for the character as it is, or as JSON, a URL or HTML escapes it, even twice."""
    if character.isascii() and character.isalnum():
        return character
    code, percent = ord(character), "".join(f"%(?:25)?{byte:02x}" for byte in character.encode())
    plain = "[ +]|%2b" if character in " +" else re.escape(character)
    named = "|&(?:amp|lt|gt|quot|apos);" if character in "&<>\"'" else ""
    return rf"(?i:{percent}|&#0*{code};|&#x0*{code:x};{named}|\\{{1,4}}u{code:04x}|\\{{0,7}}(?:{plain}))"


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
    if not proxy.startswith("http://") or not _parsed(proxy):
        raise UsageError(f"{parts.scheme.upper()}_PROXY must be an http:// proxy, like http://proxy:3128")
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


def secrets_of_environment() -> Access:
    """One NAME=VALUE header a line, and the query of the server's URL."""
    lines = [line for line in os.environ.get(HEADERS_VARIABLE, "").splitlines() if line.strip()]
    try:
        headers = parse_headers(lines)
    except UsageError as error:
        raise UsageError(str(error).replace("--header", f"{HEADERS_VARIABLE}: header")) from None
    return Access(headers, parse_query(os.environ.get(QUERY_VARIABLE, "")))


def parse_query(given: str) -> str:
    if not _sendable(query := given.strip().removeprefix("?")) or " " in query or "#" in query:
        raise UsageError("the query must be percent-encoded, as in a URL")
    return query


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


def _parsed(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        return None
    return parts if valid and _sendable(url) and " " not in url and "@" not in parts.path + parts.fragment else None


def _split(url: str) -> SplitResult:
    if not (parts := _parsed(url.strip())):
        raise UsageError(
            "--base-url must look like http://localhost:8000, with special characters of a password percent-encoded"
        )
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions"))
