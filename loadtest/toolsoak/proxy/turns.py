"""Links a request to the response that it goes on from."""

from collections import OrderedDict
from hashlib import blake2b
from typing import Any, NamedTuple

from toolsoak_validators.history import calls_of, last_turn, text_of

_KEPT, _KEPT_FOR_ONE_PROMPT = 4096, 64
_UNIQUE_ID = 12  # shorter ids, such as call_0, recur between conversations


class Turn(NamedTuple):
    exchange_id: str
    number: int  # in the order of the requests' arrival
    message: dict[str, Any]
    sound: bool  # an agent cannot be held to a damaged message, or to one choice among several


def _digest(messages: list[dict[str, Any]]) -> bytes:
    """Of what the model was told, in a form that re-serialising does not change."""
    digest = blake2b(digest_size=16)
    for message in messages:
        digest.update(f"{message.get('role')}\0{text_of(message).strip()}\0".encode(errors="replace"))
    return digest.digest()


class Turns:
    """Remembers the most recent turns, by the conversation before them and by their call ids."""

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes | str, list[Turn]] = OrderedDict()

    def remember(self, request: dict[str, Any], turn: Turn) -> None:
        ids = [call_id for call_id, _, _ in calls_of(turn.message) if len(call_id) >= _UNIQUE_ID]
        keys: list[bytes | str] = [_digest(last_turn(request)[0]), *ids]
        for key in keys:
            self._turns[key] = [*self._turns.pop(key, [])[-_KEPT_FOR_ONE_PROMPT:], turn]
        while len(self._turns) > _KEPT:
            self._turns.popitem(last=False)

    def find(self, request: dict[str, Any], number: int) -> Turn | None:
        """The likeliest turn among those asked for before this request."""
        messages, at = last_turn(request)
        if at < 0:
            return None
        calls = calls_of(messages[at])
        ids = {call_id for call_id, _, _ in calls}
        candidates = self._turns.get(_digest(messages[:at]), [])
        # An id counts only if it was given once: some servers number the calls of every response alike.
        candidates = candidates + [turns[0] for key in ids if len(turns := self._turns.get(key, [])) == 1]

        def likeness(turn: Turn) -> tuple[int, int, bool, bool]:
            given = calls_of(turn.message)
            same_text = text_of(turn.message).strip() == text_of(messages[at]).strip()
            same_thought = turn.message["reasoning"] in (
                messages[at].get("reasoning"),
                messages[at].get("reasoning_content"),
            )
            return sum(call[0] in ids for call in given), sum(call in calls for call in given), same_thought, same_text

        return max((turn for turn in reversed(candidates) if turn.number < number), key=likeness, default=None)
