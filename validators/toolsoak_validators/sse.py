"""Server-sent events: bytes in, the data of each event out."""

import re
from io import BytesIO

from .limits import MAX_EVENT_BYTES, LimitError

BOM = b"\xef\xbb\xbf"
_CR, _LF = 13, 10
#: SSE ignores a field that it does not know. One that holds JSON, though, is a chunk that was lost.
_HARMLESS = re.compile(rb"(?:event|id|retry)?:|[\w-]+:[^{]*$|(?:event|id|retry)?\s*$")


class SseDecoder:
    """Lines end in CR, LF or CRLF and nothing else. How the bytes are split never changes the events."""

    __slots__ = ("_after_cr", "_data", "_held", "_more", "_name", "error", "stray")

    def __init__(self) -> None:
        self._held = bytearray()  # an unfinished line
        self._data = b""  # the open event's first data line
        self._more = bytearray()  # and its others
        self._name = b""
        self._after_cr = False
        #: What the server said in an event or a field named `error`.
        self.error: bytes | None = None
        #: The first line that is no SSE field. A client drops such a line, and with it whatever it held.
        self.stray: bytes | None = None

    def feed(self, data: bytes) -> list[bytes]:
        """The data of the events that these bytes complete. Each of its lines keeps its LF."""
        if self._after_cr or _CR in data:
            data = self._with_lf(data)
        if not data:
            return []
        lines = BytesIO(data).readlines()
        if self._held or data[-1] != _LF:
            self._join_held(lines)
        events, first = [], self._data
        for line in lines:
            if line == b"\n":
                if self._more or self._name:
                    first = self._unusual(first)
                if first:
                    if len(first) > MAX_EVENT_BYTES:
                        raise _too_large()
                    events.append(first)
                    first = b""
            elif not first and line[:7] == b"data: {":
                first = line[6:]
            else:
                first = self._field(line, first)
        self._data = first
        return events

    def finish(self) -> bytes:
        """The data that no blank line followed. SSE does not deliver it."""
        line = bytes(self._held)
        self._held.clear()
        if line and not b"data".startswith(line):
            self._data = self._field(line, self._data)
        return self._data

    def _with_lf(self, data: bytes) -> bytes:
        if not data:
            return data
        after_cr, self._after_cr = self._after_cr, data[-1] == _CR
        return (data.removeprefix(b"\n") if after_cr else data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _join_held(self, lines: list[bytes]) -> None:
        rest = b"" if lines[-1][-1] == _LF else lines.pop()
        if lines and self._held:
            lines[0] = b"".join((self._held, lines[0]))
            self._held.clear()
        self._held += rest
        if len(self._held) > MAX_EVENT_BYTES + len(b"data: "):
            raise _too_large()

    def _field(self, line: bytes, first: bytes) -> bytes:
        """Reads any line, and returns the event's first data line."""
        line = line.removeprefix(BOM)
        name, _, value = line.partition(b":")
        if name.rstrip(b"\n") == b"data":
            if not first:
                return value.removeprefix(b" ") if value.strip() else b""
            self._more += value.removeprefix(b" ")
            if len(self._more) > MAX_EVENT_BYTES:
                raise _too_large()
        elif name == b"event":
            self._name = value.strip()
        elif name == b"error" or line.startswith(b'{"error"'):
            self.error = self.error or line[:2000].strip()
        elif self.stray is None and not _HARMLESS.match(line):
            self.stray = line[:200].strip()
        return first

    def _unusual(self, first: bytes) -> bytes:
        """The data to deliver for an event with a name, or with several data lines."""
        data, name = first + self._more, self._name
        self._more, self._name = bytearray(), b""
        if name == b"error":
            self.error = self.error or data[:2000].strip() or name
            return b""
        # A ping may hold anything.
        return data if name in (b"", b"message") or data.startswith((b"{", b"[DONE]")) else b""


def _too_large() -> LimitError:
    return LimitError(f"one event is over {MAX_EVENT_BYTES >> 20} MiB")
