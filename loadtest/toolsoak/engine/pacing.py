"""When to read a stream next.

Waking for each event costs more than validating it, so a user sleeps between reads. A sleep that outlasts the
response would lower the load and stretch the measured duration, so it covers at most half of the time that
the shortest recent response of the same case still had to go, or else a small share of the time so far.
"""

from collections import deque

MAX_PAUSE = 1.0
_MIN_PAUSE = 0.004
_SHARE_OF_ELAPSED = 0.015
_HISTORY = 8
_BUFFER_BYTES = 32 << 10  # left unread at most, so that the server is not slowed by a full socket


class Pacer:
    """For one case in one stage."""

    __slots__ = ("_events", "_recent", "_seconds")

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=_HISTORY)
        self._events, self._seconds = 0, 0.0

    def record(self, events: int, seconds: float) -> None:
        """A whole response, from its first token on."""
        self._recent.append((events, seconds))
        self._events = min(events for events, _ in self._recent)
        self._seconds = min(seconds for _, seconds in self._recent)

    def pause(self, events: int, size: int, elapsed: float) -> float:
        """Seconds to sleep, after this many events, and bytes since the first token, in this time since then."""
        if not size:
            return 0.0
        left = min(self._seconds - elapsed, (self._events - events) * elapsed / events)
        pause = min(max(left / 2, elapsed * _SHARE_OF_ELAPSED), MAX_PAUSE, _BUFFER_BYTES * elapsed / size)
        return pause if pause >= _MIN_PAUSE else 0.0
