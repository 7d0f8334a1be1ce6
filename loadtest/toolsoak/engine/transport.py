"""HTTP/1.1 on a gevent socket with httptools: read whatever has arrived, at no cost for each chunk.

It never retries, follows no redirect and asks for no compression. Without retries, a request sent on a connection
that the server is just closing would count as the server's error. So connections are reused only once one has been
seen to outlast a wait, and only for half of that wait.
"""

import socket
import ssl
import time
from urllib.parse import urlsplit

import gevent
import httptools

from toolsoak import __version__
from toolsoak.target.access import Access, basic_credentials, proxy_for

BLOCK = 1 << 18
_BUFFER = memoryview(bytearray(BLOCK))  # shared: no other greenlet runs between a read and its parsing
_MAX_HEAD_BYTES = 1 << 20
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 0.25
_LAST_LOOK_SECONDS = 0.001
_NO_REUSE_SECONDS = 600
_RESOLVE_SECONDS = 30


class Response:
    """httptools calls the `on_` methods. `on_body` is a C method, so an HTTP chunk costs no Python frame."""

    __slots__ = ("complete", "headers", "keep_alive", "on_body", "parser", "parts", "received", "status")

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.on_body = self.parts.append
        self.headers: dict[bytes, bytes] = {}
        self.status = self.received = 0
        self.complete = self.keep_alive = False
        self.parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self.parser and (status := self.parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self.parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = self.status != 0

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")


class Connection:
    __slots__ = ("idle_since", "response", "socket", "tls")

    def __init__(self, sock: socket.socket) -> None:
        self.socket, self.tls = sock, isinstance(sock, ssl.SSLSocket)
        self.idle_since = 0.0  # 0 until it has carried a request
        self.response = Response()

    def send(self, request: bytes, timeout: float | None) -> Response:
        self.response.parser = None  # the parser and its response refer to each other
        self.response = Response()
        self.socket.settimeout(timeout)
        self.socket.sendall(request)
        return self.response

    def read(self, timeout: float | None) -> bytes:
        """Waits for bytes and returns the body among all that have arrived. Raises OSError if the response is cut."""
        sock, response = self.socket, self.response
        sock.settimeout(timeout)
        try:
            size = sock.recv_into(_BUFFER)
        except TimeoutError:
            # In a process that was frozen the timer fires first, though the server answered in time.
            sock.settimeout(_LAST_LOOK_SECONDS)
            size = sock.recv_into(_BUFFER)
        if not size:
            if not response.status or b"content-length" in response.headers or b"transfer-encoding" in response.headers:
                raise ConnectionError("the server closed the connection")
            response.complete, response.keep_alive = True, False
            return b""
        if self.tls:
            size = self._drain(size)
        response.received += size
        try:
            response.parser.feed_data(_BUFFER[:size])  # type: ignore[union-attr]
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not response.complete:
                raise ConnectionError(f"the answer is not HTTP: {error}") from None
            response.keep_alive = False
        if not response.status and response.received > _MAX_HEAD_BYTES:
            raise ConnectionError("the response's headers never end")
        body = b"".join(response.parts)
        response.parts.clear()
        return body

    def _drain(self, size: int) -> int:
        """One TLS read gives one record, which may be a single event."""
        self.socket.settimeout(0)
        try:
            while size < BLOCK and (more := self.socket.recv_into(_BUFFER[size:])):
                size += more
        except OSError:  # nothing more has arrived, or the next read meets the same failure
            pass
        return size

    def is_open(self) -> bool:
        """Whether the server has neither closed this idle connection nor written to it."""
        self.socket.settimeout(0)
        try:
            self.socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    def close(self) -> None:
        self.response.parser = None
        self.socket.close()


class Route:
    """One server's address, the way there, and its idle connections."""

    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = urlsplit(url), access
        self._tls = self._url.scheme == "https"
        self._port = self._url.port or (443 if self._tls else 80)
        self._proxy = urlsplit(proxy) if (proxy := proxy_for(url)) else None
        credentials = self._proxy and basic_credentials(self._proxy)
        self._proxy_header = f"proxy-authorization: {credentials}\r\n" if credentials else ""
        self._idle: list[Connection] = []
        self._reuse_from = 0.0
        # By whether the response was chunked, as llama.cpp keeps a connection open only after one that was not.
        self._keeps_alive, self._on_trial = {True: False, False: False}, set[bool]()
        self._address: tuple[float, str] | None = None

    def head(self, url: str) -> bytes:
        """The start of a POST to this URL, up to the headers that differ for each request."""
        plain_proxy = self._proxy and not self._tls
        target = (url if plain_proxy else urlsplit(url).path) + (f"?{self._access.query}" if self._access.query else "")
        ours = {"host": self._url.netloc, "user-agent": f"toolsoak/{__version__}", "accept": "*/*"}
        headers = ours | {"accept-encoding": "identity", "content-type": "application/json"} | self._access.headers
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {target} HTTP/1.1\r\n{lines}{self._proxy_header if plain_proxy else ''}".encode()

    def take(self, timeout: float) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            if time.monotonic() - connection.idle_since < _IDLE_SECONDS and connection.is_open():
                return connection
            connection.close()
        return Connection(self._connect(min(timeout, _CONNECT_SECONDS)))

    def release(self, connection: Connection, failed: bool = False) -> None:
        response, now = connection.response, time.monotonic()
        if failed and connection.idle_since:
            # The server may close some connections without saying so.
            self._reuse_from = now + _NO_REUSE_SECONDS
            self.close_idle()
        chunked = b"transfer-encoding" in response.headers
        if not (response.complete and response.keep_alive) or now < self._reuse_from or chunked in self._on_trial:
            connection.close()
        elif self._keeps_alive[chunked]:
            connection.idle_since = now
            self._idle.append(connection)
        else:
            self._on_trial.add(chunked)
            gevent.spawn_later(2 * _IDLE_SECONDS, self._end_trial, connection, chunked)

    def _end_trial(self, connection: Connection, chunked: bool) -> None:
        self._keeps_alive[chunked] = connection.is_open()
        self._on_trial.remove(chunked)
        connection.close()

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connect(self, timeout: float) -> socket.socket:
        host, port = str(self._url.hostname), self._port
        hop, hop_port = (str(self._proxy.hostname), self._proxy.port or 80) if self._proxy else (host, port)
        known = self._address
        if known and time.monotonic() < known[0]:
            sock = socket.socket(socket.AF_INET6 if ":" in known[1] else socket.AF_INET)
        else:
            sock, known = socket.create_connection((hop, hop_port), timeout), None
        try:
            if known:
                sock.settimeout(timeout)
                sock.connect((known[1], hop_port))
            else:
                self._address = (time.monotonic() + _RESOLVE_SECONDS, sock.getpeername()[0])
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._proxy and self._tls:
                self._tunnel(sock, f"[{host}]:{port}" if ":" in host else f"{host}:{port}", timeout)
            return self._access.tls.wrap_socket(sock, server_hostname=host) if self._tls else sock
        except BaseException:
            self._address = None
            sock.close()
            raise

    def _tunnel(self, sock: socket.socket, authority: str, timeout: float) -> None:
        tunnel = Connection(sock)
        request = f"CONNECT {authority} HTTP/1.1\r\nhost: {authority}\r\n{self._proxy_header}\r\n"
        response = tunnel.send(request.encode(), timeout)
        while not response.status:
            tunnel.read(timeout)
        if response.status != 200:
            raise ConnectionError(f"the proxy answered HTTP {response.status}")
