"""Whatever a server sends ends as an outcome: never a crash, never clean, and at a cost that its size bounds."""

import copy
import gc
import json
import sys
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.exchanges import RUN, SAVE, body, chunk, dsml, judge, judged, piece, record, sse, symptoms, verdict
from toolsoak_validators import Exchange, Judge, limits, markers

KINDS = st.sampled_from(["text/event-stream", "application/json", "text/html", None])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "role", "a"]), inner),
    max_leaves=4,
)


def judge_bytes(data, kind="text/event-stream", raw=None):
    live = Judge(msgspec.convert(record("", due=[RUN]), Exchange), 200, kind)
    live.feed(data)
    return live.finish(raw)


def assert_no_crash(judgement):
    assert "validator-crash" not in symptoms(judgement), judgement.findings
    assert msgspec.json.encode(judgement.findings)


@settings(max_examples=300)
@given(st.lists(st.binary() | st.sampled_from([b"data: ", b"\n\n", b"\r", b"{", b"}", b"[DONE]"])), KINDS)
def test_arbitrary_bytes(parts, kind):
    judgement = judge_bytes(b"".join(parts), kind)
    assert_no_crash(judgement)
    assert judgement.outcome in ("error", "corrupt")


@settings(max_examples=300)
@given(st.sampled_from([0, 6]), st.integers(0, 10**6), st.integers(0, 9), st.binary(max_size=4), st.none() | st.text())
def test_a_spliced_response_is_clean_only_if_the_call_survived(step, at, length, junk, raw):
    data = body([RUN], step=step).encode()
    at %= len(data)
    judgement = judge_bytes(data[:at] + junk + data[at + length :], None if step else "application/json", raw)
    assert_no_crash(judgement)
    if judgement.outcome == "clean":
        assert [(call.name, call.arguments) for call in judgement.message.calls] == [RUN]


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key), value[key]
        yield from places(value[key], (*path, key))


def replaced(value, path, new):
    value = inner = copy.deepcopy(value)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = new
    return value


@pytest.mark.parametrize("wrong", [7, 1.5, True, "text", [[1]], {"a": 1}])
def test_a_wrong_type_in_any_field_that_is_read_is_corrupt(wrong):
    event = piece(0, "a", "run", json.dumps(RUN[1]))
    choice = event["choices"][0]
    choice.update(finish_reason="tool_calls", token_ids=[5])
    choice["delta"].update(content="a", reasoning="b")
    event = {"choices": [choice], "usage": {"completion_tokens": 1}}
    assert judge(sse(event)).outcome == "clean"
    for path, right in places(event):
        if type(right) is not type(wrong):
            assert verdict(judge(sse(replaced(event, path, wrong)))) == "corrupt malformed-event transport", path


@settings(max_examples=300)
@given(st.data(), JSON)
def test_a_malformed_request_never_crashes_the_judge(data, junk):
    turn = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "run", "arguments": "{}"}}]}
    request = {
        "messages": [{"role": "user", "content": [{"text": "Go."}]}, turn, {"role": "tool", "tool_call_id": "c"}],
        "tool_choice": {"function": {"name": "save"}},
        "chat_template_kwargs": {"thinking": False},
        "max_tokens": 99,
    }
    line = record(body([SAVE], "é <|a_b|> " + "on and " * 40), raw=dsml([RUN]), request=request, returned=turn)
    path = data.draw(st.sampled_from([path for path, _ in places(line["request"])]))
    assert_no_crash(judged(line | {"request": replaced(line["request"], path, junk)}))


@pytest.mark.parametrize("where", ["make", "chatcmpl"])
def test_invalid_utf8_is_corrupt_even_in_a_field_that_is_not_read(where):
    data = body([RUN], step=99).encode().replace(where.encode(), b"\xff\xfe", 1)
    assert verdict(judge_bytes(data)) == "corrupt malformed-event transport"


@pytest.mark.parametrize(
    ("kind", "start", "block", "limit"),
    [
        ("text/event-stream", b"data: ", b"x" * 2**20, limits.MAX_EVENT_BYTES),
        ("text/event-stream", b"", b"data: " + b"x" * 2**20 + b"\n", limits.MAX_EVENT_BYTES),
        ("text/event-stream", b"", b":" + b"x" * 2**20 + b"\n\n", limits.MAX_RESPONSE_BYTES),
        ("application/json", b"{", b" " * 2**20, limits.MAX_EVENT_BYTES),
    ],
    ids=["line", "event", "stream", "body"],
)
def test_an_endless_response_stops_at_its_limit(kind, start, block, limit):
    live = Judge(Exchange(request={}), 200, kind)
    live.feed(start)
    blocks = next(count for count in range(1, 200) if live.feed(block) or live.stopped)
    assert abs(blocks - (limit >> 20)) <= 1
    assert verdict(live.finish()) == "error limit-exceeded unknown"


@pytest.mark.parametrize("depth", [limits.MAX_DEPTH + 1, 100_000])
def test_deep_nesting(depth):
    nested = "[" * depth + "]" * depth
    assert "limit-exceeded" in symptoms(judge(body([("save", f'{{"text": "", "tags": {nested}}}')], step=0)))
    assert "limit-exceeded" in symptoms(judge(body([SAVE]), raw=dsml([SAVE]).replace(">3<", f">{nested}<")))
    assert judge(sse(f'{{"choices": {nested}}}')).outcome == "corrupt" or depth > 1000
    assert judge(sse(f'{{"extra": {nested}}}')).outcome == "error"


def test_too_many_calls_or_choices():
    assert "limit-exceeded" in symptoms(judge(body([RUN] * (limits.MAX_CALLS + 1), step=0)))
    choices = [{"index": index, "delta": {"content": "a"}} for index in range(limits.MAX_CHOICES + 1)]
    assert "limit-exceeded" in symptoms(judge(sse({"choices": choices})))


def counted(n):
    return [("run", {"command": f"step {at}"}) for at in range(n)]


def echoed(text):
    call = ("save", {"text": text})
    return record(body([call], step=0), prompt=text, raw=dsml([call]))


GROWING = {
    "deltas": lambda n: record(body(content=" ".join(map(str, range(n))))),
    "calls-reversed": lambda n: record(body(counted(n)[::-1], step=0), due=counted(n), raw=dsml(counted(n))),
    "calls-all-wrong": lambda n: record(body([(f"f{at}", {}) for at in range(n)], step=0), due=counted(n)),
    "parameters": lambda n: record(body([RUN]), raw=dsml([("run", {f"k{at}": at for at in range(n)})])),
    "asked-marks": lambda n: echoed(" ".join(f"<|t{at}|>" for at in range(n))),
    "asked-markers": lambda n: echoed(" ".join(markers.make(markers.Origin(1, 1, at)) for at in range(n))),
    "asked-loops": lambda n: echoed("".join(f"word{at} " * 30 for at in range(n))),
    "scripts": lambda n: record(body(content=" ".join(f"Выход {at} 出口" for at in range(n)), step=0)),
    "open-tags": lambda n: record(body(content="< " * n, step=0), raw="< " * n),
    "broken-events": lambda n: record(sse(chunk({"content": "a"}), *["{x"] * n)),
}


@pytest.mark.parametrize("shape", GROWING)
def test_work_grows_no_faster_than_the_input(shape):
    """Counts function calls, which a busy machine does not change."""

    def steps(size):
        line, count = GROWING[shape](size), 0

        def step(*_):
            nonlocal count
            count += 1

        sys.setprofile(step)
        try:
            judgement = judged(line)
        finally:
            sys.setprofile(None)
        assert_no_crash(judgement)
        return count

    assert steps(1000) < 5 * steps(250)


def test_a_long_stream_takes_little_more_memory_than_its_text():
    live, events = Judge(Exchange(request={}), 200, "text/event-stream"), sse(*[chunk({"content": "word "})] * 10)
    gc.collect()
    tracemalloc.start()
    try:
        for _ in range(3000):
            live.feed(events.encode())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert live.events == 30_000
    assert peak < 2 * len("word ") * live.events
