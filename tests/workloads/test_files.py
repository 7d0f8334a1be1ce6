"""The user's own traffic."""

import itertools
import json

import pytest

from support.cli import rows, run, summary, write_lines
from support.gateway import gateway
from support.needs import outside_data
from toolsoak.errors import UsageError
from toolsoak.workload import files

PATH = {"type": "object", "properties": {"path": {"type": "string"}, "note": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PATH}} for name in ("read_file", "stat_file")]
CALL = {"name": "read_file", "arguments": {"path": "src/中文.py"}}
BODY = {
    "messages": [{"role": "user", "content": 'Call read_file with {"path": "src/中文.py"}'}],
    "tools": TOOLS,
    "top_k": 5,
}
LINE = json.dumps({"id": "a", "request": BODY, "expected_calls": [CALL]}, ensure_ascii=False)


def load(tmp_path, text, name="cases.jsonl"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return files.load([str(tmp_path / name)])


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{LINE}\r\n\r\n{LINE}\r\n",
        f"\n  {LINE}\n \n{LINE}",
        f"[{LINE},{LINE}]",
        json.dumps([json.loads(LINE)] * 2, indent=2),
        (json.dumps({"id": "a", **BODY, "expected_calls": [CALL]}) + "\n") * 2,
        (json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": BODY, "expected_calls": [CALL]}) + "\n")
        * 2,
    ],
    ids=["windows", "blanks", "array", "indented", "bare", "batch"],
)
def test_every_form_gives_the_same_cases(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, f"{LINE}\n{LINE}\n")
    assert [case.recorded.request for case in load(tmp_path, text)] == [BODY, BODY]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (LINE[:-5], "not JSON"),
        ("7", "not a JSON object"),
        (LINE.replace('"string"', "[" * 200 + "]" * 200), "128"),
        (LINE.replace("stat_file", "\\ud800"), "half a surrogate pair"),
        ('{"prompt": "hi"}', '"messages"'),
        (LINE.replace("expected_calls", "expected_call"), "did you mean expected_calls"),
        (json.dumps({"request": BODY, "expected_calls": [{"name": "rm", "arguments": {}}]}), "'rm'"),
        (json.dumps({"url": "/v1/embeddings", "body": {}}), "not for chat completions"),
    ],
)
def test_a_broken_line_is_refused_with_its_number(tmp_path, second, message):
    with pytest.raises(UsageError, match=f"line 3: .*{message}"):
        load(tmp_path, f"{LINE}\n\n{second}\n")


def test_a_broken_file_sends_nothing(healthy, tmp_path):
    (tmp_path / "cases.jsonl").write_text(f"{LINE}\n{{\n")
    with gateway(healthy) as (url, chats):
        done = run(url, tmp_path / "run", "--workload", tmp_path / "cases.jsonl")
    assert (done.code, chats) == (2, [])
    assert "line 2" in done.text


def test_requests_are_sent_as_written(healthy, tmp_path):
    (tmp_path / "cases.jsonl").write_text(LINE)
    with gateway(healthy) as (url, chats):
        done = run(url, tmp_path / "run", "--workload", tmp_path / "cases.jsonl", "--concurrency", 1, "--requests", 30)
    ours = {"model": "deepseek-v4", "stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    assert done.code == 0
    assert all(chat == BODY | ours for chat in chats)


@pytest.mark.parametrize(
    ("later", "outcome"),
    [
        ('read_file {"path": "src/中文.py", "note": "other words"}', "clean"),
        ('read_file {"path": "src/中又.py", "note": "first words"}', "mismatch"),
        ('stat_file {"path": "src/中文.py", "note": "first words"}', "mismatch"),
    ],
    ids=["drift", "copied-value", "other-tool"],
)
def test_a_learnt_reference(healthy, tmp_path, later, outcome):
    sent = itertools.count()

    def model(path, body):
        if "chat" in path:  # preflight and the reference get the first answer
            first = 'read_file {"path": "src/中文.py", "note": "first words"}'
            body["messages"] = [{"role": "user", "content": first if next(sent) < 10 else later}]

    workload = write_lines(tmp_path / "cases.jsonl", [BODY])
    with gateway(healthy, model) as (url, _):
        done = run(url, tmp_path / "run", "--workload", workload, "--concurrency", 1, "--requests", 80)
    last = max(rows(tmp_path / "run"), key=lambda row: row["start"])
    assert (last["outcome"], done.code) == (outcome, int(outcome != "clean")), done.text
    assert last["symptoms"]
    assert [stage["name"] for stage in summary(tmp_path / "run")["stages"]] == ["reference", "baseline"]


def test_bfcl_as_published(tmp_path):
    spec = {"type": "dict", "properties": {"n": {"type": "integer"}, "base": {"type": "float"}}, "required": ["n"]}
    function = {"name": "math.log", "description": "A logarithm.", "parameters": spec}
    question = {"id": "simple_0", "question": [[{"role": "user", "content": "log of 8"}]], "function": [function]}
    (tmp_path / "possible_answer").mkdir()
    write_lines(
        tmp_path / "possible_answer/q.json",
        [{"id": "simple_0", "ground_truth": [{"math.log": {"n": [8], "base": ["", 2]}}]}],
    )
    (case,) = load(tmp_path, json.dumps(question), "q.json")
    tool, (call,) = case.recorded.request["tools"][0]["function"], case.recorded.expected_calls
    assert (tool["name"], tool["parameters"]["type"], tool["parameters"]["properties"]["base"]) == (
        "math_log",
        "object",
        {"type": "number"},
    )
    assert (case.family, call.name, call.arguments) == ("simple", "math_log", {"n": 8})


def test_400_bfcl_cases_run_and_their_right_answers_are_clean(healthy, tmp_path):
    folder = outside_data("data/bfcl")
    answers = {
        json.dumps([case.recorded.request["messages"], case.recorded.request["tools"]]): case.recorded.expected_calls
        for case in files.load([str(folder)])
    }

    def model(path, body):
        if "chat" in path:
            calls = [
                {"name": one.name, "arguments": one.arguments}
                for one in answers[json.dumps([body["messages"], body["tools"]])]
            ]
            body["messages"] = [{"role": "user", "content": f"Make exactly these tool calls: {json.dumps(calls)}"}]
            body["tool_choice"] = "auto" if calls else "none"

    with gateway(healthy, model) as (url, _):
        done = run(url, tmp_path, "--workload", folder, "--concurrency", 1)
    assert len({row["case"] for row in rows(tmp_path)}) == 400
    # The published answers of these break their own tools' schemas.
    assert {row["case"] for row in rows(tmp_path) if row["outcome"] != "clean"} <= {
        "live_multiple_596-158-2", "live_simple_71-35-0", "live_simple_106-63-0", "live_simple_112-68-0",
        "simple_python_200",
    }  # fmt: skip
    assert done.code == 0
