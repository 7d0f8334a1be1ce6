"""The generator's own limits: disk, open files, CPU and the size of the evidence."""

import contextlib
import os
import resource
import signal
import subprocess
from collections import Counter

import pytest

from support import cli, needs
from support.fleet import Processes, hold_exactly, patched
from support.ledger_server import LedgerServer

pytestmark = pytest.mark.slow

ENDLESS = ("--workload", "quick", "--concurrency", 1, "--requests", 30, "--soak", "10m", "--soak-concurrency", 4)


def limited(which, soft, hard):
    return patched(f"import resource; resource.setrlimit({which}, ({soft}, {hard}))")


@contextlib.contextmanager
def small_disk(path):
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", path]).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def assert_stopped_with_readable_results(out, server, master, reason):
    assert f"cannot be written: {reason}." in master.text
    hold_exactly(out, server)
    assert (out / "report.html").stat().st_size > 0


def test_a_full_disk_stops_the_run(tmp_path):
    needs.program("mount")
    with small_disk(tmp_path), LedgerServer() as server, Processes() as processes:
        master = processes.master(server.url, tmp_path / "run", *ENDLESS[2:])
        master.until(lambda: server.stage(2))
        with contextlib.suppress(OSError):
            (tmp_path / "someone-else's").write_bytes(bytes(8 << 20))
        assert master.wait() == 3
        assert_stopped_with_readable_results(tmp_path / "run", server, master, "No space left on device")


def test_a_limit_on_file_size_stops_the_run(tmp_path):
    with LedgerServer(lambda e: e.stage == 2 and "parser-breaks-json") as server, Processes() as processes:
        command = limited(resource.RLIMIT_FSIZE, 300_000, 300_000)
        master = processes.master(server.url, tmp_path, *ENDLESS[2:], command=command)
        assert master.wait() == 1
    assert_stopped_with_readable_results(tmp_path, server, master, "File too large")
    assert cli.toolsoak("report", tmp_path).code == 1


def test_the_open_file_limit_is_raised(tmp_path):
    with LedgerServer(lambda e: e.stage == 2 and "hold") as server, Processes() as processes:
        command = limited(resource.RLIMIT_NOFILE, 64, 1000)
        master = processes.master(
            server.url,
            tmp_path,
            "--concurrency",
            1,
            "--requests",
            30,
            "--soak",
            "10m",
            "--soak-concurrency",
            150,
            command=command,
        )
        master.until(lambda: server.in_flight == 150)
        master.process.send_signal(signal.SIGINT)
        master.wait()
    assert Counter(row["outcome"] for row in hold_exactly(tmp_path, server)) == {"clean": 30, "aborted": 150}


def test_a_file_limit_that_cannot_be_raised_is_named_before_any_load(tmp_path):
    command, port = limited(resource.RLIMIT_NOFILE, 128, 128), cli.free_port()
    with LedgerServer() as server, Processes() as processes:
        local = processes.master(server.url, tmp_path / "local", command=command)
        processes.master(server.url, tmp_path / "remote", "--expect-workers", 1, "--master-port", port)
        for refused in (local, processes.worker(port, command=command)):
            assert refused.wait() == 2
            assert "256 streams in one worker need 612 open files, and the limit is 128" in refused.text
    assert server.load == []


def test_a_saturated_worker_is_not_the_servers_fault(tmp_path):
    slow = """import time, toolsoak.engine.player as p
judge = p.Player._judge
def slowly(self, attempt, result, raw):
    until = time.monotonic() + (0.2 if result.stage == 2 else 0)
    while time.monotonic() < until:
        pass
    return judge(self, attempt, result, raw)
p.Player._judge = slowly"""
    port = cli.free_port()
    with LedgerServer() as server, Processes() as processes:
        options = (
            "--concurrency",
            8,
            "--requests",
            40,
            "--timeout",
            "1s",
            "--expect-workers",
            1,
            "--master-port",
            port,
        )
        master = processes.master(server.url, tmp_path, *options)
        processes.worker(port, command=patched(slow))
        assert master.wait() == 3
    assert {row["outcome"] for row in hold_exactly(tmp_path, server)} == {"clean"}
    (reason,) = cli.summary(tmp_path)["reasons"]
    assert reason.startswith("The load generator, not the server, was saturated in ramp-8")


def test_evidence_is_capped_while_counts_stay_exact(tmp_path):
    def behave(entry):
        return "unavailable" if entry.index == 70 else "parser-breaks-json"

    command = patched("import toolsoak.store.writer as w; w.MAX_EVIDENCE = 5")
    with LedgerServer(behave, seconds=0) as server, Processes() as processes:
        assert processes.master(server.url, tmp_path, "--concurrency", 4, "--requests", 80, command=command).wait() == 1
    rows, saved = hold_exactly(tmp_path, server), [line["context"] for line in cli.evidence(tmp_path)]
    assert cli.summary(tmp_path)["outcomes"] == {"corrupt": 237, "error": 3}
    counted = {(row["stage"], symptom) for row in rows for symptom in row["symptoms"]}
    assert {(one["stage"], finding["symptom"]) for one in saved for finding in one["findings"]} == counted
    assert len(saved) <= 5 + len(counted)
