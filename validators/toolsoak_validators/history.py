"""What an agent did with the last assistant turn: how it resent it, and how it answered its calls."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from . import values
from .differences import between
from .limits import LimitError
from .symptoms import Boundary, Finding, finding, quote

_SOURCE = "the returned call"


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def calls_of(message: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """The id, name and arguments of each call."""
    listed = message.get("tool_calls")
    calls = [call for call in listed if isinstance(call, dict)] if isinstance(listed, list) else []
    functions: list[Any] = [call["function"] if isinstance(call.get("function"), dict) else {} for call in calls]
    return [(str(c.get("id")), str(f.get("name")), f.get("arguments")) for c, f in zip(calls, functions, strict=True)]


def last_turn(request: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
    """The messages of a request, and the position of the assistant's last one; -1 if there is none."""
    listed = request.get("messages")
    messages = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    return messages, max((at for at, one in enumerate(messages) if one.get("role") == "assistant"), default=-1)


def check(request: dict[str, Any], returned: dict[str, Any]) -> Iterator[Finding]:
    """`returned` is that turn as the server gave it; empty if it is not known."""
    messages, at = last_turn(request)
    resent, rest = (messages[at] if at >= 0 else {}), messages[at + 1 :]
    if calls_of(returned):
        # Once the user has spoken again, servers drop the earlier reasoning themselves.
        in_loop = all(one.get("role") == "tool" for one in rest)
        for detail in _changes(returned, resent, in_loop):
            yield finding("history-altered", detail, Boundary.HISTORY)
            return
    due = [call_id for call_id, _, _ in calls_of(resent)]
    answers = Counter(str(one.get("tool_call_id")) for one in rest if one.get("role") == "tool")
    for call_id in due:
        if not answers[call_id] and rest:
            yield finding("unanswered-call", f"call {quote(call_id)} got no result", Boundary.HARNESS)
    for call_id, count in answers.items():
        if call_id not in due or count > due.count(call_id):
            problem = f"was answered {count} times" if call_id in due else "has a result but was never made"
            yield finding("stray-result", f"call {quote(call_id)} {problem}", Boundary.HARNESS)


def _parsed(arguments: Any) -> Any:
    try:
        return values.parse(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except (ValueError, LimitError):
        return arguments


def _reasoning(message: dict[str, Any]) -> str:
    return str(message.get("reasoning") or message.get("reasoning_content") or "").strip()


def _changes(returned: dict[str, Any], resent: dict[str, Any], in_loop: bool) -> Iterator[str]:
    given, sent = calls_of(returned), calls_of(resent)
    if len(given) != len(sent):
        yield f"tool_calls: {len(given)} were returned and {len(sent)} resent"
    by_id = {call[0]: call for call in sent}
    for at, (call_id, name, arguments) in enumerate(given):
        sent_id, sent_name, sent_arguments = by_id.get(call_id, sent[at])
        before, after = _parsed(arguments), _parsed(sent_arguments)
        if sent_id != call_id:
            yield f"id: {quote(call_id)} was resent as {quote(sent_id)}"
        if sent_name != name:
            yield f"name: {quote(name)} was resent as {quote(sent_name)}"
        if isinstance(before, dict) and not isinstance(after, dict):
            how = "wrapped twice, as a JSON string" if values.same(_parsed(after), before) else f"as {quote(after)}"
            yield f"arguments: those of {name} were resent {how}"
        if isinstance(before, dict) and isinstance(after, dict) and (changed := between(name, before, after, _SOURCE)):
            yield f"arguments: {changed.detail}"
    thought, content = _reasoning(returned), text_of(resent)
    if in_loop and thought and thought != _reasoning(resent) and thought not in content:
        yield f"reasoning: it was {'changed' if _reasoning(resent) else 'dropped'} before the calls were answered"
    if text_of(returned).strip() not in content:
        yield f"content: {quote(text_of(returned))} was resent as {quote(content)}"
