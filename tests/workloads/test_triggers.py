"""For each trigger of the simulator, a built-in workload finds the fault and says where it concentrates."""

import re

import pytest

from support.cli import evidence, rows, run, simulate, summary

pytestmark = pytest.mark.slow


def failed(out, fault, *options, interval="0.1ms"):
    with simulate("--token-interval", interval, "--fault", fault) as url:
        done = run(url, out, *options)
    assert done.code == 1, done.text
    return summary(out)


@pytest.mark.parametrize(
    ("fault", "workload", "where"),
    [
        ("garbage-tokens,only=long-output", "default", ("output", "long")),
        ("repetition-loop,only=long-context", "default", ("context", "long")),
        ("special-token-leak,only=after-abort", "default", ("after_abort", "yes")),
        ("garbage-tokens,only=cache-hit,rate=0.5", "default", ("cached_prefix", "yes")),
        ("empty-reply,only=later-turn,rate=0.5", "agent", ("turn", "later")),
        ("parser-drops-call,only=thinking,rate=0.5", "quick", ("thinking", "on")),
    ],
)
def test_a_fault_is_traced_to_its_trigger(tmp_path, fault, workload, where):
    first = failed(tmp_path, fault, "--workload", workload, "--concurrency", "1,8", "--requests", 100)["concentration"][
        0
    ]
    assert (first["variable"], first["value"]) == where


def test_a_fault_that_outlasts_the_load_has_no_onset(tmp_path):
    options = ("--workload", "quick", "--concurrency", "1,4,32", "--requests", 128)
    found = failed(tmp_path, "misspelt-markup,from=12,lasting,rate=0.3", *options)
    assert (found["load_dependent"], found["onset_concurrency"]) == (None, None)
    loaded = next(stage for stage in found["stages"] if stage["name"] == "ramp-32")
    assert loaded["start"] <= found["persistent_since"] <= loaded["start"] + loaded["seconds"]


def test_a_soak_finds_a_fault_that_needs_uptime(tmp_path):
    options = ("--workload", "quick", "--concurrency", "1,4", "--requests", 32, "--soak", "25s")
    found = failed(tmp_path, "missing-open-wrapper,after=15s,rate=0.3", *options)
    first = min(row["start"] for row in rows(tmp_path) if row["outcome"] == "corrupt")
    began = min(row["start"] for row in rows(tmp_path)) - found["stages"][0]["start"]
    assert found["load_dependent"] is None
    assert (found["shifts"][0]["shape"], found["shifts"][0]["start"]) == ("decay", pytest.approx(first - began, abs=1))
    assert len(found["windows"]) == 20


def test_crossed_answers_always_fail_and_name_both_requests(tmp_path):
    options = ("--workload", "quick", "--concurrency", "1,8", "--workers", 2, "--max-corruption-rate", "50%")
    found = failed(tmp_path, "crossed-answers,from=2,rate=0.2", *options)
    assert "another request's marker" in found["reasons"][0]
    sent = {row["request_id"] for row in rows(tmp_path)}
    pairs = [
        (one["id"], re.search(r"marker of request (\S+)", finding["detail"])[1])
        for one in evidence(tmp_path)
        for finding in one["context"]["findings"]
        if finding["symptom"] == "foreign-text"
    ]
    assert pairs
    assert all(victim != source and {victim, source} <= sent for victim, source in pairs)


@pytest.mark.parametrize("workload", ["long-context", "agent", "parser"])
def test_every_preset_passes_on_a_healthy_server(tmp_path, workload):
    with simulate("--context-length", 40_000) as url:
        done = run(url, tmp_path, "--workload", workload, "--concurrency", 1, "--requests", 110)
    assert done.code == 0, done.text
