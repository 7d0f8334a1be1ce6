"""Counts and levels, held against the server's own ledger."""

import re
import signal
from collections import Counter

import pytest

from support import cli
from support.fleet import Processes, hold_exactly, is_gone, listening_on
from support.ledger_server import LedgerServer


def until_full(server, levels):
    """Holds the first requests of each stage until its level is in flight, so that a busy machine reaches it too."""
    full = set()

    def behave(entry):
        if entry.in_flight >= levels[entry.stage - 1]:
            full.add(entry.stage)
        (server.released.set if entry.stage in full else server.released.clear)()
        return "hold"

    return behave


@pytest.fixture(scope="module")
def three_workers(tmp_path_factory):
    out = tmp_path_factory.mktemp("three") / "run"
    with LedgerServer() as server:
        server.behave = until_full(server, [1, 2, 7, 16, 1])
        done = cli.run(server.url, out, "--workers", 3, "--concurrency", "1,2,7,16", "--requests", 100)
    return server, out, done


def test_every_request_is_counted_once(three_workers):
    server, out, done = three_workers
    assert done.code == 0, done.text
    rows = hold_exactly(out, server)
    assert Counter(row["stage_number"] for row in rows) == dict.fromkeys(range(1, 6), 100)
    assert {row["outcome"] for row in rows} == {"clean", "aborted"}
    assert len(server.stage(0)) <= 20


def test_levels_are_exact_across_workers(three_workers):
    server, out, _ = three_workers
    assert [server.peak(number) for number in range(1, 6)] == [1, 2, 7, 16, 1]
    assert [stage["peak_concurrency"] for stage in cli.summary(out)["stages"]] == [1, 2, 7, 16, 1]
    assert len({row["worker"] for row in cli.rows(out) if row["concurrency"] == 16}) == 3


def test_a_stage_drains_before_the_next(three_workers):
    server, _, _ = three_workers
    for number in range(1, 5):
        assert max(entry.end for entry in server.stage(number)) <= server.stage(number + 1)[0].start


def test_markers_are_unique_across_workers(three_workers):
    server, _, _ = three_workers
    assert len({entry.marker for entry in server.entries} - {None}) == len(server.entries)


def test_connections_are_reused(three_workers):
    server, _, _ = three_workers
    assert len({entry.connection for entry in server.stage(5)}) < 20


@pytest.mark.slow
def test_a_marker_from_another_worker_is_a_leak(tmp_path):
    with LedgerServer(lambda entry: entry.stage == 2 and entry.index % 3 == 0 and "leak") as server:
        options = ("--workers", 2, "--concurrency", 2, "--requests", 60, "--max-corruption-rate", 0.9)
        done = cli.run(server.url, tmp_path, "--workload", "quick", *options)
    rows = {row["request_id"]: row for row in hold_exactly(tmp_path, server)}
    leaks = [
        (one.id, two.id) for one, two in zip(server.load, server.load[1:], strict=False) if two.behaviour == "leak"
    ]
    assert {id for id, row in rows.items() if "foreign-text" in row["symptoms"]} == {to for _, to in leaks}
    assert any(rows[source]["worker"] != rows[to]["worker"] for source, to in leaks)
    assert done.code == 1
    assert "another request's marker" in done.text


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_an_interrupted_run_keeps_its_results(tmp_path, number):
    with LedgerServer(lambda e: e.stage == 2 and e.index >= 40 and "stall") as server, Processes() as processes:
        master = processes.master(server.url, tmp_path, "--concurrency", 8, "--requests", 60)
        master.until(lambda: sum(entry.behaviour == "stall" for entry in server.load) == 8)
        workers = master.children()
        assert {host for host, _ in listening_on(master)} == {"127.0.0.1"}
        master.process.send_signal(number)
        assert master.wait() == 3
    assert Counter(row["outcome"] for row in hold_exactly(tmp_path, server)) == {"clean": 100, "aborted": 8}
    assert cli.summary(tmp_path)["reasons"][0] == "The run was interrupted."
    assert (tmp_path / "report.html").exists()
    assert workers and all(map(is_gone, workers))


@pytest.mark.slow
def test_an_interruption_in_preflight_leaves_nothing(tmp_path):
    with LedgerServer(lambda _: "silence") as server, Processes() as processes:
        server.in_preflight = True
        master = processes.master(server.url, tmp_path / "run")
        master.until(lambda: server.entries)
        workers = master.children()
        master.process.send_signal(signal.SIGINT)
        assert master.wait() == 3
    assert master.text == "Preflight: trying a few requests, one at a time. Interrupted."
    assert workers and all(map(is_gone, workers))
    assert not (tmp_path / "run").exists()


def corruption_by_replica(out):
    slices = cli.summary(out)["slices"]
    return {
        one["value"]: (one["requests"], one["corruption"]["events"]) for one in slices if one["variable"] == "replica"
    }


@pytest.mark.slow
def test_one_bad_url_stands_out(tmp_path):
    with LedgerServer() as good, LedgerServer(lambda _: "parser-breaks-json") as bad:
        options = ("--workload", "quick", "--concurrency", 4, "--requests", 40)
        done = cli.run(good.url, tmp_path, "--base-url", bad.url, *options)
    hold_exactly(tmp_path, good, bad)
    good_name, bad_name = (server.url.removeprefix("http://") for server in (good, bad))
    assert corruption_by_replica(tmp_path) == {good_name: (60, 0), bad_name: (60, 60)}
    assert done.code == 1
    assert any(re.search(f"replica.*{bad_name}", reason) for reason in cli.summary(tmp_path)["reasons"])


@pytest.mark.slow
def test_one_bad_replica_behind_a_gateway_stands_out(tmp_path):
    with LedgerServer(lambda entry: entry.index % 3 == 2 and "parser-breaks-json") as server:
        server.response_headers = lambda entry: {"X-Pod": f"pod-{entry.index % 3}"}
        options = ("--workload", "quick", "--concurrency", 4, "--requests", 60)
        cli.run(server.url, tmp_path, "--replica-header", "x-POD", *options)
    hold_exactly(tmp_path, server)
    assert corruption_by_replica(tmp_path) == {"pod-0": (60, 0), "pod-1": (60, 0), "pod-2": (60, 60)}
    assert cli.summary(tmp_path)["concentration"][0]["value"] == "pod-2"
