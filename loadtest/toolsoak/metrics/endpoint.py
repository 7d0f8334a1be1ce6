"""Serves metrics over HTTP, and knows who is likely to come for them again."""

import errno
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from toolsoak.errors import UsageError

DEFAULT_PORT = 9464
MAIN_PATH = "/metrics"
#: Prometheus scrapes once a minute unless it is told otherwise.
MAX_LINGER_SECONDS = 65
_MAX_SCRAPERS = 32


@dataclass
class _Scraper:
    last: float
    interval: float | None

    @property
    def due_by(self) -> float:
        """When it is too late to expect its next scrape."""
        return self.last + (MAX_LINGER_SECONDS if self.interval is None else 1.5 * self.interval + 1)


class Scrapers:
    """Each client has its own rhythm, so that one look with curl does not shorten the wait for Prometheus."""

    def __init__(self) -> None:
        self._seen: dict[object, float] = {}
        self._regular: dict[object, _Scraper] = {}

    def note(self, client: object, prometheus: bool, at: float) -> None:
        """Prometheus is known to come back. Anyone else is expected only after a second visit within a minute."""
        before = self._seen.pop(client, None)
        self._seen[client] = at
        interval = None if before is None or at - before > MAX_LINGER_SECONDS else at - before
        self._regular.pop(client, None)
        if prometheus or interval is not None:
            self._regular[client] = _Scraper(at, interval)
        if len(self._seen) > _MAX_SCRAPERS:
            oldest = next(iter(self._seen))
            del self._seen[oldest]
            self._regular.pop(oldest, None)

    def awaited(self, since: float, now: float) -> bool:
        """Whether someone who is still expected has not scraped since that time."""
        expected = (one.last < since and now < one.due_by for one in list(self._regular.values()))
        return now < since + MAX_LINGER_SECONDS and any(expected)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def handle_error(self, *_: object) -> None:
        """A scraper that hangs up is no news for the run's terminal."""


def serve(host: str, port: int | None, pages: dict[str, Callable[[], bytes]], scrapers: Scrapers) -> str | None:
    """The URL of the metrics, or None if no port was asked for and the default one is taken."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            path, began = self.path.partition("?")[0], time.monotonic()
            if path not in pages:
                self.send_error(HTTPStatus.NOT_FOUND, explain=f"Try {' or '.join(pages)}")
                return
            body = pages[path]()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            if path == MAIN_PATH:  # only now, because the process may end as soon as this is noted
                client = (self.client_address[0], self.headers.get("User-Agent"))
                scrapers.note(client, "X-Prometheus-Scrape-Timeout-Seconds" in self.headers, began)

        def log_message(self, *_: object) -> None:
            pass

    class Server(_Server):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    address = f"{f'[{host}]' if ':' in host else host}:{port or DEFAULT_PORT}"
    try:
        server = Server((host, port or DEFAULT_PORT), Handler)
    except (OSError, TypeError) as error:  # a TypeError is a name that cannot be encoded
        code = getattr(error, "errno", None)
        if port is None and code == errno.EADDRINUSE:
            return None
        option = "--metrics-port" if code in (errno.EADDRINUSE, errno.EACCES) else "--metrics-host"
        cause = getattr(error, "strerror", error)
        raise UsageError(f"cannot serve metrics on {address}: {cause}. Try another {option}.") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{address}{MAIN_PATH}"
