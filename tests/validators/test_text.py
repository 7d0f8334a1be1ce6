"""Loops, noise and leaked markup, and the healthy text that looks like them."""

import base64
import random

import pytest

from support.exchanges import EOS, RUN, SAVE, body, dsml, judge, symptoms, verdict
from toolsoak_validators import markers

FIELDS = ["reasoning", "content", "value"]


def holding(text, field, step=7, with_raw=False, **options):
    """Judges a response that has the text in one field."""
    call = ("save", {"text": text}) if field == "value" else SAVE
    reasoning, content = (text if field == name else "" for name in ("reasoning", "content"))
    raw = f"{reasoning and reasoning + '</think>'}{content}{dsml([call])}{EOS}" if with_raw else None
    return judge(body([call], content, reasoning, step=step), raw=raw, **options)


HEALTHY = {
    "table": "| Format | Used by |\n|---|---|\n| DSML | DeepSeek |\n|DSML|V4|\n",
    "wide-table": "| a " * 40 + "|\n" + "|:---" * 40 + "|\n" + ("| N/A " * 40 + "|\n") * 3,
    "rows": "".join(f"| item {n} | yes | no | yes |\n" for n in range(200)),
    "zero-bytes": "static char buffer[] = {" + "0x00, " * 256 + "};",
    "escapes": "table = (\n" + "    '\\ufffe'\n" * 40 + ")",
    "nulls": "[" + "null, " * 100 + "null]",
    "booleans": "[" + "False, " * 81 + "]",
    "grid": "<main>\n" + '  <div class="cell"></div>\n' * 100 + "</main>",
    "cells": "<tr>" + "<td></td>" * 60 + "</tr>",
    "base64": base64.b64encode(random.Random(1).randbytes(3000) + bytes(900) + b"\xff" * 600).decode(),
    "ruled": "=" * 300 + "\n" + "─" * 300 + "\n" + " " * 400 + "end",
    "unrolled": "```c\n" + "    acc = step(acc);\n" * 16 + "```",
    "tests": "".join(f"def test_{n}():\n    assert double({n}) == {2 * n}\n\n" for n in range(80)),
    "chorus": "".join(f"Verse {n} tells of the sea.\nRow, row, row away.\nRow, row, row away.\n" for n in range(6)),
    "laughter": "哈" * 12 + "，太好了。",
    "chinese": "我先用git和npm或yarn安装依赖，然后运行pytest，最后检查config文件里的retry_budget是否正确。",
    "chinese-comments": "import os\n" + "value = compute(first, second)\n" * 3 + "# 使用git和npm或yarn\n# 读取配置\n",
    "japanese": "設定ファイルをreadして、resultをcheckします。",
    "korean": "Python으로 config를 읽고 결과를 저장합니다.",
    "russian": "Сначала запустим pytest, затем проверим config.yaml и API-ключ.",
    "translations": "en: Exit\nru: Выход\nzh: 出口\nel: έξοδος\nar: مخرج\nko: 출구\nth: ทางออก\nhe: יציאה",
    "escaped-translations": r'print("Exit\nВыход\n出口\nέξοδος\nمخرج\n출구")',
    "physics": "The delay is 5μs, so deltaθ = ωt and the sumΣ of all the termsα stays under 10kΩ.",
    "formula-in-chinese": "当α趋近于β时，角度θ和Ω的比值不变。",
    "accents": "Le café « déjà vu\xa0» à São Paulo, NÃO é Ġgantija; âme, Ça va.",
    "emoji": "Done 🚀 👩‍👩‍👧 (╯°□°)╯ ▁▂▃▅▇",
    "xml": '<parameter name="x">1</parameter> <thinking>a</thinking> <tool>b</tool> a <| b |> c',
    "named-markup": "Qwen wraps a call in `<tool_call>` tags, opens with `<think>` and ends with `<|im_end|>`.",
    "terminal": "\x1b[31merror\x1b[0m: see [DONE] and data: {}",
    "separators": "top\u2028middle\u2029bottom\x85end\r\n",
}


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_text_is_clean(name, field):
    assert holding(HEALTHY[name], field).findings == []
    assert holding(HEALTHY[name], field, step=0, with_raw=True).findings == []


WORDS = "we must check the file before any call is made now"
PARAGRAPH = " ".join(random.Random(2).choices(WORDS.split(), k=400))
DAMAGED = {
    "repetition-loop": [
        "Cover the " + "plants " * 20 + "tonight.",
        "Wait, let me check line 42 again. " * 9,
        "好的，" + "我需要调用工具。" * 12,
        "这是" + "的" * 60,
        "Итак, " + "нужно проверить " * 12,
        "Start. " + "!" * 2100,
        'console.log("retry");\n' * 40,
        f"{PARAGRAPH}\n\n" * 6,
    ],
    "garbage-tokens": [
        "Then we ope開n the fi的le and rea了d all of its lines.",
        "Check the confiгурation and the depenденcies of this service.",
        "res结 тель))) 습니ing γιαthe ]] الم",
        "}}$ 的的 ратур ]]_ 값을 ώστε ((( تحت",
        "TheĠfileĠisĠreadyĊnow",
        "cafÃ© and crÃ¨me",
        "明天".encode().decode("latin-1") * 2,
    ],
    "replacement-character": ["Gr\ufffd\ufffde aus Köln", "会\ufffd"],
    "special-token-leak": [
        f"ready{token}next"
        for token in (
            "<｜begin▁of▁sentence｜>",
            "<｜User｜>",
            "<|endoftext|>",
            "<|eot_id|>",
            "<end_of_turn>",
            "[/INST]",
        )
    ],
}
EACH = [pytest.param(name, text, id=f"{name}-{at}") for name in DAMAGED for at, text in enumerate(DAMAGED[name])]


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize(("symptom", "text"), EACH)
def test_damaged_text_is_corrupt_unless_asked_for(symptom, text, field):
    assert verdict(holding(text, field, step=3)) == f"corrupt {symptom} unknown"
    assert verdict(holding(text, field, step=0, with_raw=True)) == f"corrupt {symptom} generation"
    assert holding(text, field, with_raw=True, prompt=f"Use this text: {text}").findings == []


@pytest.mark.parametrize("prompt", ["Write hello 50 times.", "把hello写50遍", "Repeat hello fifty times."])
def test_a_repetition_may_be_asked_for_in_words(prompt):
    assert holding("hello " * 50, "value", prompt=prompt).findings == []
    assert "repetition-loop" in symptoms(judge(body(content="hello " * 900, finish="length"), prompt=prompt))


@pytest.mark.parametrize("unit", ["the ", "!", "\n", "0", "嗯", "</div>", "Let me think. "])
def test_a_loop_that_runs_into_the_cap_is_not_a_mere_truncation(unit):
    assert verdict(judge(body(reasoning="So " + unit * 500, finish="length"))) == "corrupt repetition-loop unknown"
    unfinished = ("save", '{"text": "' + unit.replace("\n", "\\n") * 1200)
    assert verdict(judge(body([unfinished], finish="length", step=0))) == "corrupt repetition-loop unknown"


def test_an_expected_series_cut_by_the_cap_is_only_truncated():
    due = [("save", {"text": "", "tags": [0] * 2000})]
    cut = ("save", '{"text":"","tags":[' + "0," * 1500)
    assert judge(body([cut], finish="length"), due=due).outcome == "truncated"


def test_loops_of_items_and_of_calls():
    assert "repetition-loop" in symptoms(judge(body([("save", {"text": "x", "tags": ["pump-2"] * 300})], step=0)))
    assert "repetition-loop" in symptoms(judge(body([RUN] * 10, finish="length")))
    assert verdict(judge(body([RUN, SAVE, RUN, SAVE]))) == "mismatch extra-call unknown"
    assert verdict(judge(body([RUN, SAVE, RUN]))) == "clean"


def test_control_characters_in_prose_are_noise():
    assert verdict(holding("ready\x00\x00now", "content")) == "corrupt garbage-tokens unknown"


def test_a_request_for_many_scripts_excuses_them():
    text = "abcАБВαβγ中文한글"
    assert holding(text, "value").outcome == "corrupt"
    assert holding(text, "value", prompt="Save a Unicode test string.").outcome == "clean"


LEAKS = [
    "<｜DSML｜tool_c",
    "<｜DSML",
    "<｜",
    "</｜DSML｜invoke>",
    "</｜DSML｜ calls>",
    "｜DSML｜parameter",
    "DSML｜tool_calls>",
    "<|DSML|tool_calls>",
    "< | DSML | invoke",
    "<｜｜DSML｜｜tool_calls>",
    "tool_calls>",
    "</invoke>",
    "<function_calls>",
    '<tool_call>{"name": "run"}</tool_call>',
    "<function=run><parameter=command>ls",
    "[TOOL_CALLS]run[ARGS]{}",
    "<|tool_calls_section_begin|>",
    "<|python_tag|>",
    "<｜tool▁calls▁begin｜>",
    "<minimax:tool_call>",
    "so much for that</think>",
]


@pytest.mark.parametrize("model", ["deepseek-v4", "Qwen/Qwen3-8B"])
@pytest.mark.parametrize("leak", LEAKS)
def test_leaked_markup_is_corrupt_even_beside_the_right_call(leak, model):
    for step in (0, 1, 4):
        assert holding(leak, "content", step, due=[SAVE], request={"model": model}).outcome == "corrupt"
        assert judge(body(content=leak, step=step), request={"model": model}).outcome == "corrupt"


def test_a_mark_that_was_asked_for_does_not_excuse_a_leaked_block():
    judgement = judge(body(content=dsml([RUN])), prompt="Search for <｜DSML｜tool_calls> and </｜DSML｜invoke>.")
    assert judgement.outcome == "corrupt"


def test_reasoning_may_name_a_format_but_not_hold_the_call():
    assert judge(body(content="No.", reasoning="No <tool_call> is needed here.")).findings == []
    for call in ('<tool_call>{"name": "run", "arguments": {}}', dsml([RUN], "v4.1")):
        assert verdict(judge(body(content="Done.", reasoning=call))) == "corrupt call-in-reasoning unknown"


@pytest.mark.parametrize(
    "content",
    [
        'On it. run{"command": "ls"}',
        'run\n```json\n{"command": "ls"}\n```',
        '```json\n{"name": "run", "arguments": {"command": "ls"}}\n```',
        'functions.run({"command": "ls"})',
        'run(command="ls")',
        "<run>\n<command>ls</command>\n</run>",
        'Action: run\nAction Input: {"command": "ls"}',
    ],
)
def test_a_call_written_as_prose(content):
    assert verdict(judge(body(content=content))) == "mismatch call-as-text unknown"


def test_prose_is_an_answer_unless_it_only_announces_one():
    assert verdict(judge(body(content='You can run it; the config is {"a": 1}.'))) == "clean"
    assert verdict(judge(body(content="接下来我会运行测试："))) == "mismatch missing-call unknown"


OWN, OTHER = (markers.make(markers.Origin(5, 2, number)) for number in (7, 8))
DUE = [("save", {"text": OWN})]


@pytest.mark.parametrize(
    "response",
    [
        body(DUE, reasoning=f"The id is {OTHER}.", step=2),
        body(DUE, content=OTHER),
        body([("save", {"text": OTHER})]),
        body([("save", {"text": "a\ufffd", "tags": [{OTHER: 1}]})]),
        body([("save", f'{{"text": "{OTHER}')], finish="length"),
        body([(OTHER, {})]),
        f'data: {{"error": {{"message": "bad value {OTHER}"}}}}\n\n',
    ],
    ids=["reasoning", "content", "value", "key", "cut", "name", "error"],
)
def test_another_requests_marker_is_corrupt_anywhere_and_names_both(response):
    judgement = judge(response, prompt=OWN, due=DUE, marker=OWN)
    (detail,) = [one.detail for one in judgement.findings if one.symptom == "foreign-text"]
    assert judgement.outcome == "corrupt"
    assert "ts0005-2-7" in detail and "ts0005-2-8" in detail


@pytest.mark.parametrize("model", ["deepseek-v4", "other"])
def test_a_marker_in_raw_text_that_was_not_delivered(model):
    raw = f"{OTHER}</think>" + (dsml(DUE) if model != "other" else "")
    request = {"model": model, "include_reasoning": False}
    assert verdict(judge(body(DUE), due=DUE, marker=OWN, raw=raw, request=request)) == "corrupt foreign-text runtime"


def test_a_damaged_or_earlier_marker_is_not_anothers():
    for at in range(len(markers.PREFIX), markers.LENGTH):
        altered = OWN[:at] + ("0" if OWN[at] != "0" else "1") + OWN[at + 1 :]
        judgement = judge(body([("save", {"text": altered})]), prompt=OWN, due=DUE, marker=OWN)
        assert verdict(judgement) == "mismatch altered-marker unknown"
    assert judge(body(DUE, content=OTHER), prompt=f"{OTHER} {OWN}", due=DUE, marker=OWN).findings == []
