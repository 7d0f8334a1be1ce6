"""Joins the deltas of a response into messages, and notes where their sequence is broken."""

from array import array

from . import values, wire
from .limits import MAX_CALLS, MAX_CHOICES, LimitError
from .message import Call, Message
from .symptoms import Boundary, Finding, finding, quote

_LOOSE_PARTS = 128
_DONE_LINE = b"[DONE]\n"
#: Finish reasons of a response that the server gave up on.
FAILED_FINISH = ("abort", "error", "insufficient_system_resource", "content_filter")
_KEPT_FINISH = ("length", *FAILED_FINISH)  # a gateway may add a `stop` of its own after these


def _whole_characters(parts: list[str]) -> str:
    return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _CallDraft:
    __slots__ = ("arguments", "id", "name")

    def __init__(self) -> None:
        self.id = self.name = ""
        self.arguments: list[str] = []


class _Draft:
    __slots__ = ("calls", "content", "finish_reason", "reasoning", "token_ids")

    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.calls: dict[int | None, _CallDraft] = {}
        self.token_ids = array("q")
        self.finish_reason: str | None = None


class Assembler:
    """Takes the JSON payloads of one response: each event of a stream, or the one whole body."""

    def __init__(self) -> None:
        self.first = _Draft()
        self.usage: wire.Usage | None = None
        self.error: object = None
        self.events = 0
        self.choices_seen = False
        self.done = False
        self.findings: dict[str, Finding] = {}
        self._drafts = {0: self.first}
        self._halves = False
        self._pack_at = _LOOSE_PARTS
        self._packed: dict[int, int] = {}
        #: An event that stops in the middle. It is damage if the stream goes on, and else only where it was cut.
        self.torn: str | None = None

    @property
    def started(self) -> bool:
        """Whether any output token has arrived."""
        first = self.first
        return bool(first.token_ids or first.content or first.reasoning or first.calls)

    def add(self, payloads: list[bytes]) -> None:
        """Each payload is decoded on its own, so that damage cannot hide across two."""
        first = self.first
        for payload in payloads:
            if payload == _DONE_LINE:
                self._end()
                continue
            try:
                if not payload.isascii():
                    payload.decode()  # msgspec checks only the fields that it is asked for
                chunk = wire.decode(payload)
            except (ValueError, RecursionError) as error:
                if (rescued := self._undecoded(payload, error)) is None:
                    continue
                chunk = rescued
            if chunk.usage is not None:
                self.usage = chunk.usage
            if not chunk.choices:
                self.error = self.error or chunk.error or self._bare_error(chunk, payload)
                continue
            self.choices_seen = True
            if self.torn:
                self.note("malformed-event", self.torn, Boundary.TRANSPORT)
            if chunk.error:
                self.error = chunk.error
            for choice in chunk.choices:
                draft = self._draft(choice.index) if choice.index else first
                if (delta := choice.delta or choice.message) is not None:
                    if draft.finish_reason:
                        self._after_finish(delta)
                    if text := delta.content or delta.refusal:
                        draft.content.append(text)
                    if text := delta.reasoning or delta.reasoning_content:
                        draft.reasoning.append(text)
                    if delta.tool_calls:
                        for piece in delta.tool_calls:
                            call, function = draft.calls.get(piece.index), piece.function
                            if call is None or piece.id or (function is not None and function.name):
                                call = self._head(draft, piece, whole=choice.delta is None)
                            if function is not None and function.arguments:
                                call.arguments.append(function.arguments)
                if choice.token_ids:
                    try:
                        draft.token_ids.fromlist(choice.token_ids)
                    except OverflowError:
                        self.note("malformed-event", "a token id does not fit 64 bits", Boundary.TRANSPORT)
                if choice.finish_reason and draft.finish_reason not in _KEPT_FINISH:
                    draft.finish_reason = choice.finish_reason
        self.events += len(payloads)
        if self.events > self._pack_at:
            self._pack()

    def messages(self) -> list[Message]:
        """One message for each choice, with the arguments not yet parsed."""
        join, messages = _whole_characters if self._halves else "".join, []
        for draft in self._drafts.values():
            calls: list[Call] = []
            for index in sorted(index or 0 for index in draft.calls) if len(draft.calls) > 1 else draft.calls:
                if index != len(calls):
                    self.note("broken-call-delta", f"call {len(calls)} has the index {index}")
                call = draft.calls[index]
                calls.append(Call(call.name, None, call.id, join(call.arguments)))
            messages.append(Message(join(draft.reasoning), join(draft.content), calls, draft.finish_reason))
        return messages

    def note(self, symptom: str, detail: str, boundary: Boundary = Boundary.SERVER_PARSER) -> None:
        if symptom not in self.findings:
            self.findings[symptom] = finding(symptom, detail, boundary)

    def _pack(self) -> None:
        """Joining the fragments now and then keeps a long stream near the size of its text."""
        self._pack_at, first = self.events + _LOOSE_PARTS, self.first
        for parts in (first.content, first.reasoning, *(call.arguments for call in first.calls.values())):
            if len(parts) - (packed := self._packed.get(id(parts), 0)) > _LOOSE_PARTS // 2:
                parts[packed:] = ["".join(parts[packed:])]
                self._packed[id(parts)] = packed + 1

    def _draft(self, index: int) -> _Draft:
        if index not in self._drafts:
            if len(self._drafts) >= MAX_CHOICES:
                raise LimitError(f"over {MAX_CHOICES} choices")
            self._drafts[index] = _Draft()
        return self._drafts[index]

    def _head(self, draft: _Draft, piece: wire.CallDelta, whole: bool) -> _CallDraft:
        """The call that a delta with an id, a name or a new index belongs to."""
        calls, index = draft.calls, piece.index
        name = (piece.function.name if piece.function else None) or ""
        if whole:
            index = len(calls)
        elif index is None:  # some hosts send no index: a new id starts the next call
            last = calls.get(len(calls) - 1)
            index = len(calls) if last is None or (piece.id and piece.id != last.id) else len(calls) - 1
        if (call := calls.get(index)) is None:
            if len(calls) >= MAX_CALLS:
                raise LimitError(f"over {MAX_CALLS} calls")
            call = calls[index] = _CallDraft()
        if name and call.name and (name != call.name or (piece.id and call.id and piece.id != call.id)):
            self.note("broken-call-delta", f"index {index} holds {quote(call.name)} and then {quote(name)}")
        elif piece.id and call.id and piece.id != call.id:
            self.note("bad-call-id", f"the id of call {index} changes from {quote(call.id)} to {quote(piece.id)}")
        call.id, call.name = call.id or piece.id or "", call.name or name
        return call

    def _after_finish(self, delta: wire.Delta) -> None:
        if delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls:
            self.note("broken-call-delta", "output goes on after the finish reason")

    def _end(self) -> None:
        self.events -= 1
        self.done = True
        if not self.first.finish_reason and not self.error:
            self.note("cut-stream", "[DONE] came before any finish reason", Boundary.TRANSPORT)

    def _undecoded(self, payload: bytes, error: Exception) -> wire.Chunk | None:
        if payload.strip() == _DONE_LINE.strip():
            self._end()
            return None
        if "malformed-event" in self.findings:
            return None
        try:
            chunk = wire.decode_half_characters(payload)
        except RecursionError:
            raise LimitError("an event is nested too deeply") from None
        except ValueError:
            detail = f"{error}: {quote(payload[:400].decode(errors='replace').strip(), 200)}"
            if not self.torn and values.is_unfinished(payload.decode(errors="replace").rstrip("\n")):
                self.torn = detail
            else:
                self.note("malformed-event", detail, Boundary.TRANSPORT)
            return None
        self._halves = True
        return chunk

    @staticmethod
    def _bare_error(chunk: wire.Chunk, payload: bytes) -> str | None:
        """Older servers send the error object itself, with no `error` key around it."""
        bare = chunk.choices is None and b'"error"' in payload and b'"message"' in payload
        return payload.decode() if bare else None
