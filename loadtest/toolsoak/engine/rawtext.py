"""Gets the raw text of finished responses, outside the timed span and without holding a user's slot."""

from collections import deque
from collections.abc import Callable, Sequence

import gevent
import msgspec

from toolsoak.plan import Server
from toolsoak.target.access import Access
from toolsoak_validators.limits import MAX_EVENT_BYTES

from .transport import Route

MAX_WAITING = 2048
_MAX_WAITING_TOKENS = 2_000_000
# An overloaded server is slow to take a new connection, and it is then that the raw text matters most.
_SECONDS, _SECONDS_WHILE_FAILING = 120, 20
_MAX_FAILURES_IN_A_ROW = 8

Done = Callable[[str | None], None]


class _Text(msgspec.Struct):
    prompt: str


_read = msgspec.json.Decoder(_Text).decode


class Detokenizer:
    """Asks the server's /detokenize. When it cannot keep up, a response goes on with its raw text unchecked."""

    def __init__(self, server: Server, access: Access) -> None:
        self._model, self.route = server.model, Route(server.root, access)
        self._head = self.route.head(f"{server.root}/detokenize")
        self._waiting: deque[tuple[Sequence[int], Done]] = deque()
        self._running: set[gevent.Greenlet] = set()
        self._tokens = self._failures = 0
        self.width = 4  # calls at a time

    def decode(self, ids: Sequence[int], done: Done) -> None:
        if len(self._waiting) >= MAX_WAITING or self._tokens > _MAX_WAITING_TOKENS:
            done(None)
            return
        self._waiting.append((ids, done))
        self._tokens += len(ids)
        if len(self._running) < self.width:
            self._running.add(gevent.spawn_raw(self._work))

    def hang_up(self) -> None:
        self._give_up()
        for caller in self._running:
            gevent.kill(caller, TimeoutError)

    def _give_up(self) -> None:
        while self._waiting:
            ids, done = self._waiting.popleft()
            self._tokens -= len(ids)
            done(None)

    def _work(self) -> None:
        try:
            while self._waiting:
                ids, done = self._waiting.popleft()
                self._tokens -= len(ids)
                text = self._ask(ids)
                done(text)
                self._failures = self._failures + 1 if text is None else 0
                if self._failures >= _MAX_FAILURES_IN_A_ROW:
                    self._give_up()
        finally:
            self._running.discard(gevent.getcurrent())

    def _ask(self, ids: Sequence[int]) -> str | None:
        body, connection = msgspec.json.encode({"model": self._model, "tokens": list(ids)}), None
        seconds = _SECONDS if self._failures < _MAX_FAILURES_IN_A_ROW else _SECONDS_WHILE_FAILING
        try:
            with gevent.Timeout(seconds, TimeoutError):
                connection = self.route.take(seconds)
                response = connection.send(b"%scontent-length: %d\r\n\r\n%s" % (self._head, len(body), body), None)
                parts = []
                while not response.complete and response.received < MAX_EVENT_BYTES:
                    parts.append(connection.read(None))
            return _read(b"".join(parts)).prompt if response.status == 200 else None
        except (OSError, ValueError, RecursionError):
            return None
        finally:
            if connection:
                self.route.release(connection, failed=not connection.response.received)
