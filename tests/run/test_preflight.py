"""Endpoints that are not quite vLLM."""

import itertools

import pytest

from support.cli import rows, run, simulate, summary, write_lines
from support.gateway import gateway, refusal

SMALL = ("--concurrency", 1, "--requests", 50)


def test_it_says_what_it_found_in_few_requests(healthy, tmp_path):
    with gateway(healthy) as (url, chats):
        done = run(url, tmp_path, *SMALL)
    assert "deepseek-v4 on simulator" in done.text
    assert "context 131,072 tokens" in done.text
    assert 50 < len(chats) <= 70


def test_refused_fields_and_variants_are_dropped_and_named(healthy, tmp_path):
    def strict(path, body):
        if not path.startswith("/v1"):
            return refusal("Not found", 404)
        if body and (unknown := body.keys() & {"return_token_ids", "chat_template_kwargs"}):
            return refusal(f"Unknown parameter: {min(unknown)}")
        return refusal("Only auto is supported") if body and body["tool_choice"] != "auto" else None

    with gateway(healthy, strict) as (url, _):
        done = run(url, tmp_path, *SMALL)
    assert (done.code, summary(tmp_path)["raw_checked"]) == (0, 0), done.text
    assert all(
        f"Dropped {name}" in done.text for name in ("the thinking switch", "tool_choice required", "tool_choice named")
    )
    assert {row["tool_choice"] for row in rows(tmp_path)} == {"auto"}


def test_it_finds_the_field_that_takes_the_reasoning_back(healthy, tmp_path):
    def hosted(path, body):
        replies = [one for one in (body or {}).get("messages", ()) if one["role"] == "assistant"]
        if replies and body["chat_template_kwargs"]["thinking"] and "reasoning_content" not in replies[-1]:
            return refusal("Missing reasoning_content in the assistant message")
        return None

    with gateway(healthy, hosted) as (url, _):
        done = run(url, tmp_path, *SMALL, "--workload", "agent")
    assert done.code == 0, done.text
    assert {row["outcome"] for row in rows(tmp_path) if row["turn"] and row["thinking"] == "on"} == {"clean"}


@pytest.mark.parametrize("skip", [False, True])
def test_a_case_that_is_too_long_is_named(healthy, tmp_path, skip):
    def line(name, words):
        return {"id": name, "messages": [{"role": "user", "content": "word " * words}], "expected_calls": []}

    workload = write_lines(tmp_path / "cases.jsonl", [line("fits", 10), line("huge", 140_000)])
    done = run(healthy, tmp_path / "run", *SMALL, "--workload", workload, *["--skip-long"] * skip)
    assert done.code == (0 if skip else 2)
    assert "too long for the model's 131,072 tokens" in done.text
    assert "huge (140," in done.text


def test_a_server_whose_streams_alone_break_fails_at_transport(tmp_path):
    with simulate("--fault", "cut-stream,only=streamed") as url:
        done = run(url, tmp_path, *SMALL, "--workload", "quick")
    assert (done.code, summary(tmp_path)["boundary"]) == (1, "transport"), done.text


def test_raw_text_that_could_not_be_had_is_named(healthy, tmp_path):
    asked = itertools.count()

    def flaky(path, _):
        return refusal("Busy", 503) if path == "/detokenize" and next(asked) in (20, 21, 22) else None

    with gateway(healthy, flaky) as (url, _):
        run(url, tmp_path, *SMALL, "--workload", "quick")
    assert summary(tmp_path)["raw_checked"] == 47
    assert (
        "the raw text of 3 responses in baseline (--tokenizer needs no /detokenize)" in summary(tmp_path)["not_tried"]
    )
