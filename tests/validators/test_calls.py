"""Calls against the expected ones, the schema and the raw text."""

import json
import select
import socket

import pytest

from support.exchanges import EOS, MODELS, RUN, SAVE, SPELLING, body, dsml, judge, judged, record, symptoms, verdict

THINKING, PLAIN = ({"chat_template_kwargs": {"thinking": flag}} for flag in (True, False))


def save(**changes):
    return ("save", SAVE[1] | changes)


#: Each way to get SAVE and RUN wrong.
WRONG = [
    ("altered-value", [save(text="Oil the chain"), RUN]),
    ("altered-value", [save(text=" Oil the chain."), RUN]),
    ("altered-value", [save(lines=4), RUN]),
    ("missing-argument", [("save", {"text": "Oil the chain."}), RUN]),
    ("extra-argument", [save(force=True), RUN]),
    ("wrong-tool-name", [SAVE, ("ping", RUN[1])]),
    ("wrong-argument-type", [save(lines="3"), RUN]),
    ("wrapped-arguments", [SAVE, ("run", {"input": RUN[1]})]),
    ("missing-call", [SAVE]),
    ("extra-call", [SAVE, RUN, RUN]),
]


@pytest.mark.parametrize("dialect", SPELLING)
@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize(("symptom", "calls"), WRONG)
def test_a_wrong_call_is_put_down_to_the_layer_that_made_it(symptom, calls, step, dialect):
    text, due, request = body(calls, step=step), [SAVE, RUN], {"model": MODELS[dialect]}
    assert verdict(judge(text, due=due, request=request)) == f"mismatch {symptom} unknown"
    assert verdict(judge(text, due=due, raw=dsml(calls, dialect), request=request)) == f"mismatch {symptom} generation"
    for known in (due, None):
        judgement = judge(text, due=known, raw=dsml(due, dialect) + EOS, request=request)
        assert verdict(judgement) == f"corrupt {symptom} server-parser"


def test_the_order_is_the_models_to_choose_but_not_the_servers():
    assert judge(body([RUN, SAVE]), due=[SAVE, RUN], raw=dsml([RUN, SAVE])).findings == []
    assert verdict(judge(body([RUN, SAVE]), raw=dsml([SAVE, RUN]))) == "corrupt reordered-calls server-parser"
    assert symptoms(judge(body([RUN, SAVE, SAVE]), raw=dsml([RUN, RUN, SAVE]))) >= {"wrong-tool-name"}


@pytest.mark.parametrize(
    ("wanted", "got", "outcome"),
    [
        (1, 1.0, "clean"),
        ({"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, "clean"),
        (1, True, "mismatch"),
        ({"a": [0]}, {"a": [False]}, "mismatch"),
        (9007199254740993, 9007199254740992.0, "mismatch"),
        ("é", "e\u0301", "mismatch"),
        ([1, 2], [2, 1], "mismatch"),
    ],
)
def test_values_are_compared_as_json(wanted, got, outcome):
    assert judge(body([RUN, save(tags=[got])]), due=[save(tags=[wanted]), RUN]).outcome == outcome


DAMAGE = {
    "missing-open-wrapper": lambda text: text.lstrip().partition("\n")[2],
    "misspelt-markup": lambda text: text.replace('"save"', "“save”"),
    "unclosed-markup": lambda text: text.rpartition("\n")[0],
    "text-in-markup": lambda text: text + "\nDone.",
    "duplicate-parameter": lambda text: text.replace('"lines"', '"text"'),
    "invalid-arguments-json": lambda text: text.replace(">3<", ">three<"),
    "special-token-leak": lambda text: "<｜begin▁of▁sentence｜>" + text,
}


@pytest.mark.parametrize("dialect", SPELLING)
@pytest.mark.parametrize("symptom", DAMAGE)
def test_damaged_markup_is_found_whether_the_parser_hides_or_leaks_it(symptom, dialect):
    raw, request = DAMAGE[symptom](dsml([SAVE], dialect)), {"model": MODELS[dialect]}
    for text in (body([SAVE]), body(content=raw)):
        assert verdict(judge(text, raw=raw, request=request)) == f"corrupt {symptom} generation"
    assert verdict(judge(body(content=raw), request=request)).startswith(f"corrupt {symptom}")


BLOCK = dsml([RUN])
THINK_IN_VALUE = ("run", {"command": "echo </think>"})


@pytest.mark.parametrize(
    ("expected", "text", "raw", "request_"),
    [
        ("clean", body([RUN], "Now.", "Hm."), f"Hm.</think>Now.{BLOCK}{EOS}", THINKING),
        ("clean", body([RUN], "", "Hm."), f"<think>Hm.</think>{BLOCK}", THINKING),
        ("clean", body([RUN], "", "Hm."), f"Hm.</think>{BLOCK}", PLAIN),
        ("clean", body([RUN]), f"</think>{BLOCK}", THINKING),
        ("clean", body([RUN]), f"Hm.</think>{BLOCK}", THINKING | {"include_reasoning": False}),
        ("clean", body([RUN]), dsml([RUN, SAVE]), {"parallel_tool_calls": False}),
        ("clean", body(content="One"), "One\nTwo", {"stop": ["\nTwo"]}),
        ("clean", body([RUN]), dsml([RUN], "v4.1"), {}),
        ("corrupt reasoning-in-content server-parser", body([RUN], "Hm."), f"Hm.</think>{BLOCK}", THINKING),
        ("corrupt content-in-reasoning server-parser", body([RUN], "", "Hm.Now."), f"Hm.</think>Now.{BLOCK}", {}),
        ("corrupt content-in-reasoning server-parser", body(reasoning="Hello."), "Hello.", PLAIN),
        ("corrupt missing-call server-parser", body(reasoning=BLOCK), BLOCK, PLAIN),
        ("corrupt call-in-reasoning generation", body(reasoning=f"Hm.{BLOCK}"), f"Hm.{BLOCK}", THINKING),
        ("corrupt missing-call server-parser", body(content=BLOCK), BLOCK, {}),
        ("corrupt lost-text server-parser", body([RUN], "If a"), f"If a < b.{BLOCK}", {}),
        ("corrupt lost-text server-parser", body(content="a "), f"a <{EOS}", {"model": "alias"}),
        ("corrupt lost-text server-parser", body(content=f"Hi.{EOS}"), f"Hi.{EOS}", {}),
        ("corrupt invalid-arguments-json server-parser", body([("run", '{"command": "make')]), BLOCK, {}),
        ("corrupt misspelt-markup generation", body(content=dsml([RUN], "v3.2")), dsml([RUN], "v3.2"), {}),
        ("mismatch wrong-argument-type generation", body([SAVE]), dsml([save(lines="3")]) + EOS, {}),
    ],
)
def test_raw_against_parsed(expected, text, raw, request_):
    judgement = judge(text, raw=raw, request=request_)
    assert verdict(judgement) == expected
    assert judgement.raw_checked


def test_a_control_token_that_was_asked_for_is_only_a_value():
    raw, prompt = dsml([THINK_IN_VALUE]), "Run: echo </think>"
    assert judge(body([THINK_IN_VALUE]), raw=raw, prompt=prompt).findings == []
    assert judge(body(content="It is </think>."), raw="It is </think>.", prompt=prompt).findings == []
    eaten = body([("run", {"command": "echo "})])
    assert verdict(judge(eaten, raw=raw, prompt=prompt)) == "corrupt altered-value server-parser"


@pytest.mark.parametrize(
    ("raw", "request_"),
    [
        ('<tool_call>{"name": "run"}</tool_call><|im_end|>', {"model": "Qwen/Qwen3-8B"}),
        ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>run", {"model": "DeepSeek-V3.2-Exp"}),
        ('<tool_call>{"name": "run"}</tool_call>', {"model": "deepseek-v4-distill"}),
        (json.dumps([{"name": "run", "parameters": RUN[1]}]), {"tool_choice": "required"}),
    ],
)
def test_raw_text_in_another_format_is_left_unchecked(raw, request_):
    judgement = judge(body([RUN]), raw=raw, request=request_, due=[RUN])
    assert (judgement.findings, judgement.raw_checked) == ([], False)


def test_a_healthy_answer_cut_anywhere_by_the_cap_is_only_truncated():
    raw = "Hm.</think>" + dsml([SAVE])
    for end in range(len("Hm.</think>"), len(raw)):
        leaked = body(content=raw[11:end], reasoning="Hm.", finish="length", step=0)
        assert verdict(judge(leaked, raw=raw[:end], due=[SAVE])) == "truncated length-cutoff unknown", end


def test_a_call_that_the_parser_changed_before_the_cap_is_corrupt():
    raw = dsml([SAVE, RUN]).partition("make")[0]
    assert verdict(judge(body([SAVE], finish="length"), raw=raw)) == "truncated length-cutoff unknown"
    assert verdict(judge(body([save(lines=4)], finish="length"), raw=raw)) == "corrupt altered-value server-parser"


def test_a_loop_in_an_unfinished_value_starts_in_generation():
    raw = dsml([save(text="again " * 99)]).partition("</")[0]
    text = body([("save", '{"text": "' + "again " * 99)], finish="length")
    assert verdict(judge(text, raw=raw)) == "corrupt repetition-loop generation"


@pytest.mark.parametrize(
    ("choice", "text", "expected"),
    [
        ("required", body(content="No."), "corrupt missing-call unknown"),
        ("none", body([RUN]), "corrupt extra-call unknown"),
        ({"type": "function", "function": {"name": "save"}}, body([RUN]), "corrupt wrong-tool-name unknown"),
        ({"type": "function", "function": {"name": "run"}}, body([RUN], finish="stop"), "clean"),
    ],
)
def test_tool_choice(choice, text, expected):
    assert verdict(judge(text, request={"tool_choice": choice})) == expected


def against(schema, arguments):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    return symptoms(judge(body([("f", arguments)]), request={"tools": tools}))


def test_schemas():
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "$defs": {"a": {"enum": [1, 2]}}}
    assert against(schema, {"a": 1}) == set()
    assert against(schema, {"a": 3}) == {"schema-violation"}
    assert against(schema, "") == {"missing-argument"}
    assert against({"properties": {"arguments": {}}}, {"arguments": {"a": 1}}) == set()
    for unusable in (None, 7, {"type": "dict"}, {"$ref": "#"}, {"$ref": "#/nowhere"}, {"pattern": "("}):
        assert against(unusable, {"a": 1}) == set()


@pytest.mark.parametrize("keyword", ["$ref", "$schema", "$dynamicRef"])
def test_a_remote_schema_is_never_fetched(keyword):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert against({keyword: url, "properties": {"a": {keyword: url}}}, {"a": 1}) == set()
        assert select.select([listener], [], [], 0)[0] == []
        socket.create_connection(listener.getsockname()).close()
        assert select.select([listener], [], [], 60)[0] == [listener]


def test_a_schema_file_is_never_read(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"required": ["b"]}')
    assert against({"$ref": path.as_uri()}, {"a": 1}) == set()


def test_loose_expectations_find_the_best_pairing():
    allowed = [{"name": "run", "allowed": {"command": choices}} for choices in (["a", "b"], ["a"])]
    line = record(body([("run", {"command": "a"}), ("run", {"command": "B"})])) | {"expected_calls": allowed}
    assert judged(line).findings == []


def test_a_learnt_reference_pins_only_what_it_names():
    learnt = {"learnt": True, "expected_calls": [{"name": "save", "arguments": SAVE[1], "pinned": ["text"]}]}
    assert verdict(judged(record(body([save(lines=9)])) | learnt)) == "clean drift unknown"
    assert verdict(judged(record(body([save(text="x")])) | learnt)) == "mismatch altered-value unknown"


def turn(arguments='{"a": 1}', reasoning="Hm."):
    call = {"id": "c", "function": {"name": "run", "arguments": arguments}}
    return {"role": "assistant", "reasoning": reasoning, "tool_calls": [call]}


RESULT = {"role": "tool", "tool_call_id": "c", "content": "ok"}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([turn('{"a":1}'), RESULT], "clean"),
        ([turn(reasoning=""), RESULT], "corrupt history-altered history"),
        ([turn(json.dumps('{"a": 1}')), RESULT], "corrupt history-altered history"),
        ([turn(), {"role": "user", "content": "Well?"}], "corrupt unanswered-call harness"),
        ([turn(), RESULT, RESULT], "corrupt stray-result harness"),
    ],
)
def test_history(messages, expected):
    assert verdict(judge(body(content="Done."), request={"messages": messages}, returned=turn())) == expected
