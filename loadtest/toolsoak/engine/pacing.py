"""When to read a stream next.

Waking for each event costs more than validating it, so a user sleeps between reads. A sleep that outlasts the
response would lower the load and stretch the measured duration. So it covers only part of the time that the
shortest recent response of the same case still had to go, or else a small share of the time so far.
"""

import math
from collections import deque

MAX_PAUSE = 1.0
_MIN_PAUSE = 0.004
_SHARE_OF_ELAPSED = 0.015
_SHARE_OF_REST, _SHARE_OF_REST_IF_ALIKE = 0.5, 0.85
_HISTORY, _ENOUGH_HISTORY, _ALIKE = 8, 4, 1.25
_BUFFER_BYTES = 32 << 10  # left unread at most, so that the server is not slowed by a full socket
_GRID = 0.01  # users that wake together share the cost of waking the process


class Pacer:
    """For one case on one server. It counts a response's tokens if the server sends their ids, else its events."""

    __slots__ = ("_count", "_recent", "_seconds", "_share")

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=_HISTORY)
        self._count, self._seconds, self._share = 0, 0.0, _SHARE_OF_REST

    def change_load(self, counts_tokens: bool) -> None:
        """Times hold for one level only. So do counts of events, which a loaded server merges."""
        self._recent.clear()
        self._count, self._seconds, self._share = self._count if counts_tokens else 0, math.inf, _SHARE_OF_REST

    def record(self, count: int, seconds: float) -> None:
        """A whole response, from its first token on."""
        self._recent.append((count, seconds))
        counts, times = zip(*self._recent, strict=True)
        self._count, self._seconds = min(counts), min(times)
        alike = len(counts) >= _ENOUGH_HISTORY and max(counts) <= _ALIKE * self._count
        self._share = _SHARE_OF_REST_IF_ALIKE if alike else _SHARE_OF_REST

    def pause(self, count: int, size: int, first: float, now: float) -> float:
        """Seconds to sleep, after this count, and this many bytes since the first token came at `first`."""
        if not size:
            return 0.0
        elapsed = now - first
        gap, anyway = elapsed / count, elapsed * _SHARE_OF_ELAPSED
        rest = min(self._seconds - elapsed, (self._count - count) * gap)
        if rest > -anyway and self._share == _SHARE_OF_REST_IF_ALIKE:  # the end is due
            anyway = 0.0
        pause = min(max(rest * self._share, anyway), MAX_PAUSE, _BUFFER_BYTES * elapsed / size)
        if pause < max(gap, _MIN_PAUSE):  # it would gather no more than waiting for the next event does
            return 0.0
        return pause - (now + pause) % _GRID if pause > 3 * _GRID else pause
