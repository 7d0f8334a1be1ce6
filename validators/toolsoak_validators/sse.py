"""Server-sent events: bytes in, the data of each event out."""

from .limits import MAX_EVENT_BYTES, LimitError

_BOM = b"\xef\xbb\xbf"
_OTHER_FIELDS = (b":", b"event", b"id", b"retry")


class SseDecoder:
    """Lines end in CR, LF or CRLF and nothing else. How the bytes are split never changes the events."""

    __slots__ = ("_after_cr", "_held", "_size", "_started", "stray")

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._size = 0
        self._after_cr = False
        self._started = False
        #: The first line that is no SSE field. A client drops such a line, and with it whatever it held.
        self.stray: bytes | None = None

    def feed(self, data: bytes) -> list[bytes]:
        """The data of the events that these bytes complete."""
        if self._after_cr and data:
            self._after_cr = False
            data = data.removeprefix(b"\n")
        if b"\r" in data:
            self._after_cr = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not data:
            return []
        if held := self._held:
            if b"\n\n" not in data and not (data[0] == 10 and held[-1][-1] == 10):
                held.append(data)
                self._size += len(data)
                self._check(self._size)
                return []
            data = b"".join([*held, data])
        blocks = data.split(b"\n\n")
        if len(data) > MAX_EVENT_BYTES:
            self._check(max(map(len, blocks)))
        rest = blocks.pop()
        self._held, self._size = ([rest] if rest else []), len(rest)
        if blocks and not self._started:
            self._started = True
            blocks[0] = blocks[0].removeprefix(_BOM)
        events = []
        for block in blocks:
            if block[:6] == b"data: " and 10 not in block:
                events.append(block[6:])
            elif payload := self._fields(block):
                events.append(payload)
        return events

    def finish(self) -> bytes:
        """Whatever came after the last blank line. SSE does not deliver it."""
        return b"".join(self._held).strip()

    def _fields(self, block: bytes) -> bytes:
        data = []
        for line in block.split(b"\n"):
            name, _, value = line.partition(b":")
            if name == b"data":
                data.append(value.removeprefix(b" "))
            elif name and name not in _OTHER_FIELDS and line.strip() and self.stray is None:
                self.stray = line[:200]
        return b"\n".join(data)

    @staticmethod
    def _check(size: int) -> None:
        if size > MAX_EVENT_BYTES:
            raise LimitError(f"one event is over {MAX_EVENT_BYTES >> 20} MiB")
