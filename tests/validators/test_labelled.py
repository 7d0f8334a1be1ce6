"""The judge against labelled exchanges and outside data sets."""

import json

import msgspec
import pytest

from support.cli import lines
from support.exchanges import body, judge, judged, symptoms, verdict
from support.needs import ROOT, outside_data
from toolsoak_validators import Exchange, Judge, scan, values
from toolsoak_validators.schema import schema_problem

FIXTURES = ROOT / "tests/fixtures/exchanges"
FIELD = lines(FIXTURES / "field-cases.jsonl")
CAPTURES = lines(FIXTURES / "vllm-captures.jsonl")
#: These come from another request, but with no marker in them one exchange cannot show that.
UNMARKED = {"value-from-another-request": "altered-value", "answers-a-different-prompt": "missing-call"}


def label(judgement):
    return "corrupt" if judgement.outcome == "mismatch" else judgement.outcome


@pytest.mark.parametrize("case", FIELD, ids=lambda case: case["id"])
def test_field_case(case):
    judgement = judged(case)
    assert label(judgement) == case["expect"]
    if case["symptom"]:
        assert UNMARKED.get(case["id"], case["symptom"]) in symptoms(judgement)
    else:
        assert not judgement.findings


def check_captures(cases):
    assert cases
    for case in cases:
        judgement = judged(case)
        assert label(judgement) == case["expect"], case["id"]
        if case["expect"] == "corrupt":
            layer = "server-parser" if case["id"].startswith("trap/") else "generation"
            assert judgement.findings[0].boundary == layer, case["id"]
        assert (label(judged(case | {"raw": None})) == case["expect"]) == case["visible_without_raw"], case["id"]


def test_captures():
    check_captures(CAPTURES)


def test_all_captures():
    check_captures([case for path in outside_data("vllm-captures").glob("*.jsonl") for case in lines(path)])


@pytest.mark.parametrize("size", [1, 7, 200])
def test_how_the_bytes_arrive_changes_nothing(size):
    for case in FIELD + CAPTURES:
        exchange = msgspec.convert(case, Exchange)
        data = exchange.response.body.encode()
        live = Judge(exchange, exchange.response.status, exchange.response.content_type)
        for at in range(0, len(data), size):
            live.feed(data[at : at + size])
        assert live.finish(exchange.raw) == judged(case), case["id"]


def test_a_healthy_stream_cut_anywhere_is_an_error_and_never_damage():
    healthy = [case for case in FIELD + CAPTURES if case["expect"] == "clean" and case["request"].get("stream")]
    for case in healthy:
        exchange = msgspec.convert(case, Exchange)
        data = exchange.response.body.encode()
        for end in range(0, len(data), 37):
            live = Judge(exchange, 200, "text/event-stream")
            live.feed(data[:end])
            if not live.finished:
                assert verdict(live.finish()) == "error cut-stream transport", (case["id"], end)
                assert verdict(live.finish(ending="aborted")) == "aborted", (case["id"], end)


def test_canitoolcall_gives_the_expected_calls_or_a_finding():
    cases = [case for path in outside_data("data/canitoolcall").glob("*.jsonl") for case in lines(path)]
    dialects = {"x-deepseek-v4": "v4", "x-deepseek-v41": "v4.1", "x-deepseek-v32": "v3.2"}
    read = 0
    for case in cases:
        dialect = next((dialects[tag] for tag in case["tags"] if tag in dialects), None)
        cut = "truncated" in case["id"] and "expected" in case
        asked = "marker-in-arguments" in case["id"]
        completion = scan(case["raw_output"], dialect, thinking=case["thinking"], cut=cut, asked=lambda _, a=asked: a)
        if "expected_error" in case or (dialect is None and "｜tool▁" in case["raw_output"]):
            assert completion.findings, case["id"]
            continue
        calls = [
            {"name": c.name, "arguments": c.arguments} for c in completion.message.calls if c.arguments is not None
        ]
        assert not completion.findings, case["id"]
        assert values.same(calls, case["expected"]["tool_calls"]), case["id"]
        read += 1
    assert read >= 50


def test_every_walle_schema_is_usable():
    schemas = [schema for path in outside_data("data/walle").glob("*/valid.jsonl") for schema in lines(path)]
    assert len(schemas) > 200
    assert [(json.dumps(schema), problem) for schema in schemas if (problem := schema_problem(schema))] == []
    for schema in schemas:
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        outcome = judge(body([("f", {})]), request={"tools": tools}).outcome
        assert outcome in (("mismatch",) if schema.get("required") else ("clean", "mismatch")), schema
