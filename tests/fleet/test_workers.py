"""Remote workers, and what happens when a worker or the master is lost."""

import signal
import time

import pytest

from support import cli
from support.fleet import Processes, hold_against, hold_exactly, is_gone, listening_on, patched
from support.ledger_server import LedgerServer

LOADED = 2  # the number of the stage after the baseline
#: A run whose loaded stage lasts until it is interrupted.
OPEN_ENDED = ("--concurrency", 1, "--requests", 30, "--soak", "10m", "--soak-concurrency", 6)
SHORT = ("--concurrency", 4, "--requests", 40)
SKEW = """import time
wall, steady = time.time, time.monotonic
time.time, time.monotonic = lambda: wall() + {}, lambda: steady() + {}"""
IMPATIENT = patched("import toolsoak.engine.protocol as p; p.GIVE_UP_AFTER = 10")


def remote(processes, server, out, count, *args, **options):
    port = cli.free_port()
    return processes.master(server.url, out, "--expect-workers", count, "--master-port", port, *args, **options), port


def sent_by(server, name):
    return [entry for entry in server.stage(LOADED) if entry.headers.get("x-worker") == name]


def named(processes, port, name, **options):
    return processes.worker(port, "--header", f"x-worker={name}", **options)


def level_is_held(server):
    """Holds new requests until six of them are in flight at once."""
    server.released.clear()
    server.behave = lambda _: "hold"
    held = [entry for entry in server.stage(LOADED) if entry.end is None]
    return len(held) == 6 and all(entry.behaviour == "hold" for entry in held)


def interrupt(master, server):
    server.released.set()
    master.process.send_signal(signal.SIGINT)
    return master.wait()


@pytest.fixture(scope="module")
def mixed_fleet(tmp_path_factory):
    """Two good workers, one a day ahead and one a day behind, and four that cannot take part."""
    out, empty = tmp_path_factory.mktemp("fleet") / "run", tmp_path_factory.mktemp("empty")
    workload = tmp_path_factory.mktemp("master-only") / "cases.jsonl"
    tool = {"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}
    cli.write_lines(workload, [{"messages": [{"role": "user", "content": 'ls {"path": "a"}'}], "tools": [tool]}])
    key = {"THE_KEY": "sk-of-this-fleet"}
    with LedgerServer(key=key["THE_KEY"]) as server, Processes() as processes:
        options = (*SHORT, "--api-key-env", "THE_KEY", "--workload", workload)
        master, port = remote(processes, server, out, 2, *options, env=key)
        master.until(lambda: "Waiting for 2 workers" in master.text)
        listening = listening_on(master)
        refused = {
            "version": processes.worker(port, command=patched("import toolsoak; toolsoak.__version__ = '0.0.0'")),
            "no key": processes.worker(port),
            "wrong key": processes.worker(port, env={"THE_KEY": "sk-of-another-fleet"}),
            "no route": processes.worker(port, env=key | {"HTTP_PROXY": f"127.0.0.1:{cli.free_port()}"}),
        }
        codes = {worker.wait() for worker in refused.values()}
        good = [
            processes.worker(port, command=patched(SKEW.format(s, 2 * abs(s) + s)), env=key, cwd=empty)
            for s in (-86400, 86400)
        ]
        assert [one.wait() for one in (master, *good)] == [0, 0, 0], master.text
        assert (codes, listening) == ({2}, {("127.0.0.1", port)})
        yield server, out, master.text, {name: worker.text for name, worker in refused.items()}


@pytest.mark.slow
def test_workers_need_no_files_and_read_their_own_key(mixed_fleet):
    server, out, _, _ = mixed_fleet
    rows = hold_exactly(out, server)
    assert len({row["worker"] for row in rows}) == 2
    assert "Learnt a stable reference for 1 of 1 case." in cli.summary(out)["notes"]
    assert {row["outcome"] for row in rows} == {"clean"}


@pytest.mark.slow
def test_the_timeline_holds_when_clocks_differ(mixed_fleet):
    server, out, _, _ = mixed_fleet
    arrived = {entry.id: entry.start for entry in server.load}
    assert (
        max(abs(row["start"] - arrived[row["request_id"]]) for row in cli.rows(out)) < 60
    )  # the clocks are days apart


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "to_the_worker", "to_the_master"),
    [
        ("version", "and this worker 0.0.0", "A worker of toolsoak 0.0.0 was refused"),
        ("no key", "THE_KEY is not set", "cannot take part: the environment variable THE_KEY is not set"),
        ("wrong key", "refused the credentials", "refused the credentials"),
        ("no route", "cannot reach", "cannot take part: cannot reach"),
    ],
)
def test_an_unfit_worker_is_refused_before_it_sends_load(mixed_fleet, worker, to_the_worker, to_the_master):
    _, out, master, refused = mixed_fleet
    assert to_the_worker in refused[worker]
    assert to_the_master in master
    assert "sk-of-" not in master + refused[worker] + (out / "journal.jsonl").read_text()


@pytest.mark.parametrize("host", ["127.0.0.1:5557", "http://127.0.0.1", ""])
def test_a_malformed_master_host_is_named(host):
    done = cli.toolsoak("worker", "--master-host", host)
    assert done.code == 2
    assert "--master-port" in done.text


@pytest.mark.slow
def test_workers_outlast_a_long_preflight(tmp_path):
    with LedgerServer(lambda _: "hold") as server, Processes() as processes:
        server.in_preflight = True
        master, port = remote(processes, server, tmp_path, 1, *SHORT, "--master-bind-host", "localhost")
        worker = processes.worker(port, command=patched("import toolsoak.engine.protocol as p; p.GIVE_UP_AFTER = 4"))
        master.until(lambda: server.entries and "Waiting for the master" in worker.text)
        time.sleep(8)
        server.released.set()
        assert (worker.wait(), master.wait()) == (0, 0)
    hold_exactly(tmp_path, server)


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_a_late_one_joins(tmp_path):
    with LedgerServer(seconds=0.1) as server, Processes() as processes:
        master, port = remote(processes, server, tmp_path, 2, *OPEN_ENDED)
        doomed, stopped = named(processes, port, "doomed"), named(processes, port, "stopped")
        master.until(lambda: sent_by(server, "doomed") and sent_by(server, "stopped"))
        late = named(processes, port, "late")
        master.until(lambda: len(sent_by(server, "late")) > 10)
        assert server.peak(LOADED) <= 6
        stopped.process.terminate()
        doomed.process.kill()
        assert stopped.wait() == 0
        master.until(lambda: "lost its share" in master.text)
        master.until(lambda: level_is_held(server))
        assert (interrupt(master, server), late.wait()) == (3, 0)
    rows, summary = hold_against(tmp_path, server), cli.summary(tmp_path)
    uncounted = {entry.id for entry in server.load} - {row["request_id"] for row in rows}
    assert uncounted and uncounted <= {entry.id for entry in sent_by(server, "doomed")}
    assert summary["lost"] < 100
    assert any(f"-{doomed.process.pid} was silent" in reason for reason in summary["reasons"])
    assert any(f"-{stopped.process.pid} was stopped" in reason for reason in summary["reasons"])
    assert any(f"-{late.process.pid} joined during soak" in note for note in summary["notes"])


@pytest.mark.slow
def test_a_frozen_worker_loses_its_share_but_no_result(tmp_path):
    """It is frozen for longer than --timeout, which must not count against a server that answered."""
    with LedgerServer(seconds=0.1) as server, Processes() as processes:
        master, port = remote(processes, server, tmp_path, 2, *OPEN_ENDED, "--timeout", "6s")
        frozen, _ = named(processes, port, "frozen"), named(processes, port, "steady")
        master.until(lambda: sent_by(server, "frozen"))
        frozen.process.send_signal(signal.SIGSTOP)
        master.until(lambda: "lost its share" in master.text)
        master.until(lambda: level_is_held(server))
        before = len(sent_by(server, "frozen"))
        server.released.set()
        frozen.process.send_signal(signal.SIGCONT)
        master.until(lambda: len(sent_by(server, "frozen")) > before + 10)
        assert interrupt(master, server) == 3
    assert {row["outcome"] for row in hold_exactly(tmp_path, server)} <= {"clean", "aborted"}
    assert server.peak(LOADED) == 6
    assert any("was silent" in reason for reason in cli.summary(tmp_path)["reasons"])


@pytest.mark.slow
def test_a_worker_that_returns_in_a_later_stage_settles_and_works_again(tmp_path):
    def hold_the_next_stage(entry):
        if entry.stage == 3:
            server.released.clear()
            return "hold"
        return None

    with LedgerServer(lambda entry: entry.stage > 1 and "hold") as server, Processes() as processes:
        master, port = remote(processes, server, tmp_path, 2, "--concurrency", "4,6", "--requests", 200)
        frozen, _ = named(processes, port, "frozen"), named(processes, port, "steady")
        master.until(lambda: sent_by(server, "frozen"))
        frozen.process.send_signal(signal.SIGSTOP)
        server.behave = hold_the_next_stage
        server.released.set()
        master.until(lambda: server.stage(3))
        frozen.process.send_signal(signal.SIGCONT)
        master.until(lambda: "joined during ramp-6" in master.text)
        server.seconds, server.behave = 0.1, lambda _: None
        server.released.set()
        master.until(lambda: any(entry.headers["x-worker"] == "frozen" for entry in server.stage(3)))
        server.seconds = 0.01
        assert master.wait() == 3
    hold_exactly(tmp_path, server)
    assert server.peak(3) <= 6


@pytest.mark.slow
def test_the_run_ends_when_its_only_worker_dies(tmp_path):
    with LedgerServer() as server, Processes() as processes:
        master = processes.master(server.url, tmp_path, *OPEN_ENDED)
        master.until(lambda: server.stage(LOADED))
        master.children()[0].kill()
        assert master.wait() == 3
    hold_against(tmp_path, server)
    assert "Stopped because no worker was left." in cli.summary(tmp_path)["reasons"]


@pytest.mark.slow
def test_a_worker_that_crashes_holds_no_stage_open(tmp_path):
    broken = patched("import toolsoak.engine.player as p; p.Player._judge = None")
    with LedgerServer() as server, Processes() as processes:
        master, port = remote(processes, server, tmp_path, 2, *SHORT)
        crashing, _ = processes.worker(port, command=broken), processes.worker(port)
        assert (crashing.process.wait(240), master.wait()) == (2, 3)
    hold_against(tmp_path, server)
    assert "toolsoak itself failed with TypeError" in master.text


@pytest.mark.slow
def test_a_killed_master_leaves_no_load_no_process_and_a_readable_folder(tmp_path):
    with LedgerServer() as server, Processes() as processes:
        master, port = remote(processes, server, tmp_path, 1, *OPEN_ENDED, "--workers", 1)
        worker = named(processes, port, "remote", command=IMPATIENT)
        master.until(lambda: len(sent_by(server, "remote")) > 20)
        ended = {entry.id for entry in server.load if entry.end}
        master.until(lambda: ended <= {row["request_id"] for row in cli.rows(tmp_path)})
        local = master.children()
        master.process.kill()
        assert worker.wait() == 2
        assert "the master has been silent" in worker.text
        cli.wait_for(lambda: all(map(is_gone, local)) and not server.in_flight)
    assert cli.toolsoak("report", tmp_path).code == 3
    assert ended <= {row["request_id"] for row in cli.rows(tmp_path)} <= {entry.id for entry in server.load}
    assert cli.summary(tmp_path)["requests"] == len(cli.rows(tmp_path))
    assert "did not finish" in cli.summary(tmp_path)["reasons"][0]


@pytest.mark.slow
def test_a_worker_brings_nothing_of_a_dead_master_to_the_next(tmp_path):
    with LedgerServer(lambda e: e.stage == LOADED and "stall") as server, Processes() as processes:
        first, port = remote(processes, server, tmp_path / "first", 1, *OPEN_ENDED)
        worker = processes.worker(port)
        first.until(lambda: server.in_flight == 6)
        first.process.kill()
        first.process.wait()
        with LedgerServer() as other:
            second = processes.master(
                other.url, tmp_path / "second", "--expect-workers", 1, "--master-port", port, *SHORT
            )
            assert (second.wait(), worker.wait()) == (0, 0)
        assert server.in_flight == 0
    hold_exactly(tmp_path / "second", other)


@pytest.mark.slow
def test_lost_and_repeated_messages_change_no_count(tmp_path):
    unreliable = """import random, toolsoak.engine.protocol as p, locust.runners as r
p.RESEND_SECONDS, p.GIVE_UP_AFTER, chance = 0.03, 1000, random.Random({})
def faulty(call):
    return lambda *args: [call(*args) for _ in range(chance.choice((0, 1, 1, 2)))]
r.WorkerRunner.send_message = faulty(r.WorkerRunner.send_message)
r.WorkerRunner.handle_message = faulty(r.WorkerRunner.handle_message)
r.CONNECT_TIMEOUT = 0.5"""
    with LedgerServer() as server, Processes() as processes:
        options = ("--workload", "agent", "--concurrency", "2,9,3", "--requests", 60)
        master, port = remote(processes, server, tmp_path, 3, *options)
        for seed in range(3):
            processes.worker(port, command=patched(unreliable.format(seed)))
        master.wait()
    assert len(hold_exactly(tmp_path, server)) == 300
    assert all(server.peak(number) <= level for number, level in enumerate((1, 2, 9, 3, 1), 1))


@pytest.mark.slow
def test_a_frozen_master_blames_no_worker(tmp_path):
    with LedgerServer() as server, Processes() as processes:
        master = processes.master(server.url, tmp_path, *OPEN_ENDED)
        master.until(lambda: server.stage(LOADED))
        master.process.send_signal(signal.SIGSTOP)
        time.sleep(8)
        cli.wait_for(lambda: not server.in_flight)
        before = len(server.load)
        master.process.send_signal(signal.SIGCONT)
        master.until(lambda: len(server.load) > before + 20)
        assert interrupt(master, server) == 3
    hold_exactly(tmp_path, server)
    assert "The master, not the server, stalled" in master.text
    assert "was silent" not in master.text
