"""The user's own traffic: request bodies, exchanges, OpenAI batch lines and BFCL files."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from toolsoak.errors import UsageError
from toolsoak.jsonfile import Record, records
from toolsoak.plan import Case
from toolsoak_validators import Exchange, values
from toolsoak_validators.limits import LimitError
from toolsoak_validators.request import Ask

from . import bfcl
from .presets import PRESETS

MAX_BYTES = 512 << 20
_CHARACTERS_PER_TOKEN = 4
_HALF_CHARACTER = "the text has half a surrogate pair, which cannot be sent as UTF-8"
_OUR_KEYS = ("id", "expected_calls")


def load(names: list[str]) -> list[Case]:
    """The cases of every file or folder named. Presets are passed over."""
    paths = [path for name in names if name not in PRESETS for path in _paths(name)]
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise UsageError(f"the workload is over {MAX_BYTES >> 20} MiB; use a sample of it")
    lines = [(path, record) for path in paths for record in _objects(path)]
    answers = {record.value.get("id"): record.value for _, record in lines if bfcl.is_answer(record.value)}
    for path in {path for path, record in lines if bfcl.is_question(record.value)}:
        if (beside := path.parent / "possible_answer" / path.name).is_file():
            answers = {record.value.get("id"): record.value for record in _objects(beside)} | answers
    cases = []
    for path, record in lines:
        try:
            if not bfcl.is_answer(record.value):
                cases.append(_case(record.value, f"{path.name}, {record.place}", answers))
        except (ValueError, LimitError) as error:
            raise UsageError(f"{path}, {record.place}: {error}") from None
    if paths and not cases:
        hint = "; these are BFCL answers, so name the question file" if answers else ""
        raise UsageError(f"{', '.join(map(str, paths))} holds no request{hint}")
    return cases


def _paths(name: str) -> list[Path]:
    path = Path(name)
    if path.is_dir():
        if found := sorted(inner for inner in path.iterdir() if inner.suffix in (".json", ".jsonl")):
            return found
        raise UsageError(f"the workload folder {name} has no .json or .jsonl file")
    if not path.exists():
        close = difflib.get_close_matches(name, PRESETS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the presets are {', '.join(PRESETS)}"
        raise UsageError(f"the workload {name} is neither a file nor a preset; {hint}")
    return [path]


def _objects(path: Path) -> Iterator[Record]:
    tool_lists: dict[bytes, Any] = {}
    for record in records(path):
        if record.problem or not isinstance(record.value, dict):
            raise UsageError(f"{path}, {record.place}: {record.problem or 'not a JSON object'}")
        try:
            _check_and_share(record.value, tool_lists)
        except UnicodeEncodeError:
            raise UsageError(f"{path}, {record.place}: {_HALF_CHARACTER}") from None
        except (LimitError, RecursionError) as error:
            raise UsageError(f"{path}, {record.place}: {error}") from None
        yield record


def _check_and_share(line: dict[str, Any], tool_lists: dict[bytes, Any]) -> None:
    """An agent sends the same long list of tools in every request, so each list is checked and held once."""
    body = next((line[key] for key in ("request", "body") if isinstance(line.get(key), dict)), line)
    if tools := body.get("tools"):
        body["tools"] = None
    values.check_depth(line)
    if tools:
        if (key := msgspec.json.encode(tools)) not in tool_lists:
            values.check_depth(tools)
        body["tools"] = tool_lists.setdefault(key, tools)


def _case(line: dict[str, Any], place: str, answers: dict[Any, dict[str, Any]]) -> Case:
    family = "user"
    if bfcl.is_question(line):
        try:
            exchange = bfcl.exchange(line, answers.get(line.get("id")))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"not a BFCL question with its answer ({error!r})") from None
        family = bfcl.category(str(exchange.id)) if exchange.id else family
    else:
        exchange = _exchange(line)
    messages = exchange.request.get("messages")
    if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
        raise ValueError('a request needs "messages", a list of objects')
    declared = Ask(exchange).schemas
    for call in exchange.expected_calls or ():
        if call.name not in declared:
            raise ValueError(f'expected_calls names {call.name!r}, which is not among the request\'s "tools"')
    return recorded_case(exchange, place if exchange.id is None else str(exchange.id), family)


def _exchange(line: dict[str, Any]) -> Exchange:
    for key in line.keys() - {"expected_calls"}:
        if key.lower().startswith("expect") and difflib.get_close_matches(key.lower(), ["expected_calls"], cutoff=0.75):
            raise ValueError(f"unknown key {key!r}; did you mean expected_calls?")
    if "body" in line and "messages" not in line:
        if not str(line.get("url", "/chat/completions")).endswith("/chat/completions"):
            raise ValueError(f"this batch line is for {line['url']}, not for chat completions")
        request = line["body"]
    elif "request" in line:
        request = line["request"]
    else:
        request = {key: value for key, value in line.items() if key not in _OUR_KEYS}
    calls = line.get("expected_calls")
    if isinstance(calls, list):
        calls = [_plain_call(call) for call in calls]
    kept = {"id": line.get("id", line.get("custom_id")), "marker": line.get("marker"), "learnt": line.get("learnt")}
    fields = {key: value for key, value in kept.items() if value is not None}
    return msgspec.convert({**fields, "request": request, "expected_calls": calls}, Exchange)


def _plain_call(call: Any) -> Any:
    """Accepts a call as the API returns it, too: under `function`, with its arguments as JSON text."""
    if isinstance(call, dict):
        call = call.get("function", call)
    if isinstance(call, dict) and isinstance(call.get("arguments"), str):
        return {**call, "arguments": values.parse(call["arguments"])}
    return call


def recorded_case(exchange: Exchange, name: str, family: str) -> Case:
    """A case that sends this exchange's request as written."""
    ask, body = Ask(exchange), exchange.request
    temperature = body.get("temperature")
    try:
        size, answer_size = (len(msgspec.json.encode(part)) for part in (body, exchange.expected_calls))
    except UnicodeEncodeError:
        raise ValueError(_HALF_CHARACTER) from None
    return Case(
        id=name,
        family=family,
        stream=body.get("stream") is not False,
        tool_choice="named" if ask.named else "required" if ask.forced else "none" if ask.forbidden else "auto",
        thinking=ask.thinking,
        sampling="default" if temperature is None else "sampled" if temperature else "greedy",
        context_tokens=size // _CHARACTERS_PER_TOKEN,
        output_tokens=60 + answer_size // _CHARACTERS_PER_TOKEN,
        recorded=exchange,
    )
