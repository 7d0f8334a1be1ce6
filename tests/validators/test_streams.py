"""Framing and delta assembly, in the shapes that servers send."""

import json

import pytest

from support.exchanges import RUN, SAVE, body, chunk, judge, piece, sse, symptoms, verdict

ARGUMENTS = json.dumps(RUN[1])
HEAD, TAIL, END = piece(0, "a", "run", ARGUMENTS[:9]), piece(0, arguments=ARGUMENTS[9:]), chunk(finish="tool_calls")
SOUND = sse(HEAD, TAIL, END, "[DONE]")
WHOLE = body([RUN], step=0)
CALL = {"id": "a", "type": "function", "function": {"name": "run", "arguments": ARGUMENTS}}
USAGE = {"prompt_tokens": 3, "completion_tokens": 9, "prompt_tokens_details": None}

HEALTHY = {
    "cr": SOUND.replace("\n", "\r"),
    "crlf": SOUND.replace("\n", "\r\n"),
    "bom": "\ufeff" + SOUND,
    "no-space": SOUND.replace("data: ", "data:"),
    "two-spaces": SOUND.replace("data: ", "data:  "),
    "comments": ": OPENROUTER PROCESSING\n\n" + SOUND.replace("\n\n", "\n: keep-alive {}\n\n\n"),
    "fields": SOUND.replace("data: ", "id: 1\nevent: message\nretry: 5\nx-trace: 9\ndata: "),
    "pings": 'event: ping\ndata: 2027-01-04\n\nevent: ping\ndata: {"type": "ping"}\n\ndata:\n\n' + SOUND,
    "data-over-lines": SOUND.replace(', "choices"', ',\ndata: "choices"'),
    "no-done": sse(HEAD, TAIL, END),
    "done-unterminated": SOUND.rstrip(),
    "openai": sse({"choices": [], "prompt_filter_results": []}, HEAD | {"usage": None}, TAIL, END, "[DONE]"),
    "sglang": sse(
        chunk({"role": "assistant", "content": "", "reasoning_content": None, "tool_calls": None}),
        HEAD,
        piece(0, None, "", ARGUMENTS[9:]),
        END,
        {"choices": [], "usage": USAGE},
        "[DONE]",
    ),
    "llama.cpp": sse(chunk({"content": None}), HEAD, TAIL, END | {"timings": {"predicted_n": 9}}, "[DONE]"),
    "deepseek": sse(chunk({"reasoning_content": "Hm."}), HEAD, TAIL, chunk({"content": ""}, "tool_calls", usage=USAGE)),
    "no-index": sse(chunk({"tool_calls": [CALL]}, "tool_calls")),
    "id-and-name-repeated": sse(HEAD, piece(0, "a", "run", ARGUMENTS[9:]), END),
    "name-late": sse(piece(0, "a"), piece(0, None, "run", ARGUMENTS), END),
    "both-reasoning-fields": sse(chunk({"reasoning": "a", "reasoning_content": "a"}), HEAD, TAIL, END),
    "finish-twice": sse(HEAD, TAIL, END, chunk({"content": ""}, "tool_calls"), chunk(), "[DONE]"),
    "empty-finish": sse(chunk(finish=""), HEAD, TAIL, END),
    "blank-lines-first": "\n\n \n" + WHOLE,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_shapes(name):
    judgement = judge(HEALTHY[name], due=[RUN])
    assert judgement.findings == []
    assert [(call.name, call.arguments) for call in judgement.message.calls] == [RUN]


@pytest.mark.parametrize("kind", [None, "text/plain", "Text/Event-Stream; charset=utf-8"])
def test_a_stream_is_read_under_a_vague_content_type(kind):
    assert judge(SOUND, due=[RUN], response={"content_type": kind}).findings == []


def test_a_surrogate_pair_may_be_split_between_events():
    text = sse(chunk({"content": "A"}), chunk({"content": "B"}, "stop")).replace("A", r"\ud83d").replace("B", r"\ude80")
    assert (judge(text).message.content, judge(text).findings) == ("🚀", [])
    assert verdict(judge(text.replace(r"\ude80", "x"))) == "corrupt replacement-character unknown"


def test_a_refusal_is_an_answer():
    assert verdict(judge(sse(chunk({"refusal": "I cannot."}, "stop")))) == "clean"


ERROR = '{"error": {"message": "engine died", "code": 503}}'
BROKEN = {
    "corrupt broken-call-delta server-parser": [
        sse(HEAD, piece(1, arguments=ARGUMENTS[9:]), END),
        sse(piece(1, "a", "run", ARGUMENTS), END),
        sse(piece(-1, "a", "run", ARGUMENTS), END),
        sse(HEAD, TAIL, piece(2, "b", "ping", "{}"), END),
        sse(HEAD, TAIL, piece(0, "b", "ping"), END),
        sse(piece(0, "a", None, ARGUMENTS), END),
        sse(HEAD, END, TAIL),
    ],
    "corrupt bad-call-id server-parser": [
        sse(piece(0, None, "run", ARGUMENTS), END),
        sse(piece(0, " ", "run", ARGUMENTS), END),
        sse(HEAD, piece(0, "b", None, ARGUMENTS[9:]), END),
        body([RUN, SAVE], step=0).replace("call-1", "call-0"),
    ],
    "corrupt invalid-arguments-json unknown": [
        sse(HEAD, END),
        sse(HEAD, chunk(finish="stop")),
        sse(HEAD, TAIL, TAIL, END),
        body([("run", "null")]),
        body([("run", json.dumps(ARGUMENTS))]),
        body([("run", '{"command": NaN}')]),
        body([("run", '{"command": "a\nb"}')]),
        body([("run", '{"command": ls | sort, "more": "and mo')], finish="length"),
        body([("run", '{"command": "ls'), SAVE], finish="length"),
    ],
    "corrupt duplicate-parameter unknown": [body([("run", '{"command": "a", "command": "b"}')])],
    "corrupt malformed-event transport": [
        sse(HEAD, json.dumps(TAIL)[:50], TAIL, END),
        sse(HEAD) + json.dumps(chunk({"content": "lost"})) + "\n\n" + sse(TAIL, END),
        sse(chunk({"content": 5}), HEAD, TAIL, END),
        sse(HEAD, TAIL, END).replace("\n\n", "\n", 1),
        SOUND + "<html>",
        WHOLE + WHOLE,
        WHOLE.replace(json.dumps(ARGUMENTS), ARGUMENTS),
    ],
    "corrupt wrong-finish-reason server-parser": [sse(chunk({"content": "Hi."}), END)],
    "corrupt empty-reply unknown": [body(), body(content="\n\n"), body(reasoning="So the", step=0)],
    "corrupt repetition-loop generation": [body(content="Hm", finish="repetition")],
    "error error-event unknown": [
        sse(HEAD, ERROR, "[DONE]"),
        sse(HEAD, TAIL, END, ERROR),
        sse(HEAD, '{"error": "overloaded"}'),
        sse(HEAD, '{"object": "error", "message": "died"}'),
        sse(HEAD, json.dumps(TAIL)[:50], ERROR),
        sse(HEAD) + 'error: {"code": 500, "message": "slot lost"}\n\n' + sse("[DONE]"),
        sse(HEAD) + "event: error\ndata: upstream reset\n\n",
        sse(HEAD) + ERROR,
        sse(HEAD, chunk(finish="abort"), chunk(finish="stop")),
        sse(HEAD, chunk(finish="content_filter")),
        sse(HEAD, chunk(finish="insufficient_system_resource")),
        ERROR,
    ],
    "error cut-stream transport": [
        "",
        ": keep-alive\n\n",
        sse(HEAD, TAIL, "[DONE]"),
        sse(HEAD) + "<html><h1>502 Bad Gateway</h1></html>\n\n",
        sse(HEAD, json.dumps(TAIL)[:50]),
        WHOLE[:-40],
    ],
    "error not-a-completion transport": ["<!doctype html>\n<title>Sign in</title>", "OK", "{}", '{"choices": []}'],
    "truncated length-cutoff unknown": [
        sse(HEAD, chunk(finish="length"), chunk(finish="stop")),
        *(
            body([("save", f'{{"lines": {end}')], finish="length")
            for end in ("-", "1.", "}", "3</｜DSML｜par", '"\\u4')
        ),
        body([("sa", "")], finish="length"),
        body(content="会\ufffd", finish="length"),
        body(content="Now.\n\n<｜DSML｜tool_calls>\n<｜DSML｜inv", finish="length"),
    ],
}


@pytest.mark.parametrize(
    ("expected", "text"),
    [pytest.param(key, text, id=f"{key.split()[1]}-{at}") for key in BROKEN for at, text in enumerate(BROKEN[key])],
)
def test_broken_responses(expected, text):
    assert verdict(judge(text)) == expected


@pytest.mark.parametrize(
    ("tokens", "outcome"), [(63, "mismatch"), (64, "truncated"), (66, "truncated"), (900, "mismatch")]
)
def test_the_token_count_shows_a_cap_that_the_finish_reason_hides(tokens, outcome):
    assert judge(body([("run", {})], tokens=tokens), request={"max_tokens": 64}).outcome == outcome


@pytest.mark.parametrize("ending", ["aborted", "timeout", "cut-stream"])
def test_damage_before_an_early_end_counts(ending):
    assert judge(sse(HEAD), ending=ending).outcome == ("aborted" if ending == "aborted" else "error")
    assert judge(sse(chunk({"content": "a<|im_end|>b"}), HEAD), ending=ending).outcome == "corrupt"
    assert judge(sse(piece(0, "a", "I will now", "{")), ending=ending).outcome == "corrupt"


def test_every_choice_is_judged():
    second = {"choices": [{"index": 1, "delta": {"content": "<｜DSML｜invoke"}, "finish_reason": "stop"}]}
    assert judge(sse(HEAD, second, TAIL, END), request={"n": 2}).outcome == "corrupt"


def test_a_refused_history_is_told_from_other_errors():
    text, refused = '{"error": {"message": "reasoning_content must be passed back"}}', {"status": 400}
    later = {"messages": [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "a"}]}
    assert verdict(judge(text, response=refused, request=later)) == "error history-rejected history"
    assert symptoms(judge(text, response=refused)) == {"http-error"}
