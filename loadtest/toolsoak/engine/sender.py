"""Sends one request and judges its response while the bytes arrive."""

import errno
import socket
from time import monotonic

import gevent
import lz4.block

from toolsoak.plan import Plan, Server
from toolsoak.target.access import Access
from toolsoak.workload.requests import RequestBuilder
from toolsoak_validators import Ending, Exchange, Judge
from toolsoak_validators.limits import MAX_EVENT_BYTES
from toolsoak_validators.request import Ask

from .pacing import Pacer
from .transport import BLOCK, Connection, Route

#: A response may take this many times the idle time-out in all, so that a trickle ends too. Each event that the
#: request's token cap explains adds to that, so that a long answer at a model's pace is never cut.
TOTAL_TIMEOUTS, _SECONDS_PER_EVENT, _ASSUMED_CAP = 12, 0.2, 32_768
_EVENTS_BEFORE_HANG_UP = 4  # few, because a loaded server merges its events
_AFTER_DONE_SECONDS = 1.0
_PLAIN_BYTES = 16 << 10
_OURS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Attempt:
    """One request on its way. Times are monotonic."""

    __slots__ = (
        "_parts",
        "_size",
        "detail",
        "end",
        "ending",
        "exchange",
        "first",
        "headers",
        "judge",
        "start",
        "status",
    )

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.judge = Judge(exchange, 0)
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.start = self.end = monotonic()
        self.first = 0.0
        self.ending: Ending | None = None
        self.detail = ""
        self._parts: list[tuple[bool, bytes]] = []
        self._size = 0

    def keep(self, data: bytes) -> None:
        """Any response may turn out to be evidence. Packing keeps thousands of long streams small."""
        self._size += len(data)
        if self._size <= MAX_EVENT_BYTES:
            packed = self._size > _PLAIN_BYTES and len(data) > 1000
            self._parts.append((packed, lz4.block.compress(data) if packed else data))

    def body(self) -> bytes:
        return b"".join(lz4.block.decompress(data) if packed else data for packed, data in self._parts)


class Sender:
    """For one server."""

    def __init__(self, plan: Plan, server: Server, access: Access) -> None:
        self.server, self.builder = server, RequestBuilder(plan, server)
        self.route = Route(server.api, access)
        self._head = self.route.head(f"{server.api}/chat/completions")
        self._timeout = plan.settings.timeout

    def send(self, attempt: Attempt, pacer: Pacer, hang_up: bool) -> None:
        """Whatever the server does ends up in the attempt. Only a kill of the greenlet raises."""
        exchange, connection = attempt.exchange, None
        body = self.builder.encode(exchange)
        request = b"%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s" % (
            self._head, str(exchange.id).encode(), len(body), body,
        )  # fmt: skip
        try:
            connection = self.route.take(self._timeout)
            attempt.start = monotonic()
            connection.send(request, self._timeout)
            del request, body
            self._receive(attempt, connection, pacer, hang_up)
        except OSError as error:
            if not attempt.judge.done:
                attempt.end = monotonic()
                attempt.ending, attempt.detail = _ending(error, attempt.status), str(error) or type(error).__name__
        except BaseException:
            attempt.end, attempt.ending = monotonic(), "aborted"
            raise
        finally:
            if connection:
                self.route.release(connection, failed=attempt.ending == "connection-failed")

    def _receive(self, attempt: Attempt, connection: Connection, pacer: Pacer, hang_up: bool) -> None:
        response, judge, timeout = connection.response, attempt.judge, self._timeout
        now = attempt.start
        deadline, last = now + timeout, now + timeout * TOTAL_TIMEOUTS
        events, size, turn_ends = 0, 0, BLOCK
        while not response.complete:
            data = connection.read(max(deadline - now, 0.001))
            now = monotonic()
            if not attempt.status and response.status:
                attempt.status, attempt.headers = response.status, response.headers
                judge = attempt.judge = Judge(attempt.exchange, response.status, response.header(b"content-type"))
            if data:
                attempt.end = now
                attempt.keep(data)
                judge.feed(data)
            if attempt.first:
                size += len(data)
            elif judge.started:
                attempt.first = now
            if response.complete or judge.stopped:
                break
            if response.received > turn_ends:  # a read that finds bytes waiting lets no other greenlet run
                turn_ends = response.received + BLOCK
                gevent.sleep(0.001)
            if judge.events > events:  # comments and blank lines are no progress
                events, deadline = judge.events, now + timeout
                if deadline > last:
                    deadline = min(deadline, last + _time_earned(attempt.exchange, events))
            if judge.finished:
                deadline = min(deadline, now + _AFTER_DONE_SECONDS) if judge.done else deadline
            elif hang_up:
                if attempt.first and events >= _EVENTS_BEFORE_HANG_UP:
                    attempt.ending = "aborted"
                    return
            elif events and len(data) < BLOCK // 2:
                pause = pacer.pause(len(judge.token_ids) or events, size, attempt.first, now)
                if pause:
                    gevent.sleep(pause)
            if now >= deadline:
                raise TimeoutError("no event in time" if deadline < last else "the response never ends")
        if not attempt.first:
            attempt.end = now
        elif judge.finished:
            pacer.record(len(judge.token_ids) or judge.events, attempt.end - attempt.first)


def _time_earned(exchange: Exchange, events: int) -> float:
    cap = Ask(exchange).max_tokens or _ASSUMED_CAP
    return events * _SECONDS_PER_EVENT if events <= 1.25 * cap + 16 else 0.0  # a token may bring two events


def _ending(error: OSError, status: int) -> Ending:
    if isinstance(error, TimeoutError):
        return "timeout"
    if error.errno in _OURS or isinstance(error, socket.gaierror):
        return "client-error"
    return "cut-stream" if status else "connection-failed"
