"""loadtest/locustfile.py under the stock `locust` command."""

import signal
import subprocess
import sys

import httpx
import pytest

from support import cli, needs
from support.fleet import Processes, hold_exactly, listening_on
from support.ledger_server import LedgerServer

LOCUST = (sys.executable, "-m", "locust", "-f", needs.ROOT / "loadtest" / "locustfile.py")
OURS = ("--toolsoak-workload", "quick", "--toolsoak-baseline", 30, "--toolsoak-metrics-port", 0)
HEADLESS = ("--headless", "--only-summary", "--users", 4, "--spawn-rate", 100)


def locust(processes, *args, **options):
    return processes.start(*LOCUST, *args, stdin=subprocess.DEVNULL, **options)


def conducting(processes, server, out, *args, **options):
    return locust(processes, "--host", server.url, "--toolsoak-out", out, *OURS, *args, **options)


def levels(out):
    return [(stage["name"], stage["peak_concurrency"]) for stage in cli.summary(out)["stages"]]


def test_a_headless_run_gives_the_verdict_as_its_exit_code(tmp_path):
    env = {"KEY": "sk-Zebra-4711", "TOOLSOAK_HEADERS": "x-tenant=Walrus-0815", "TOOLSOAK_QUERY": "sig=Quokka-42"}
    with (
        LedgerServer(lambda e: e.index == 35 and "parser-breaks-json", key=env["KEY"]) as server,
        Processes() as processes,
    ):
        options = ("--toolsoak-api-key-env", "KEY", "--exit-code-on-error", 9)
        run = conducting(processes, server, tmp_path / "run", *HEADLESS, *options, env=env)
        run.until(lambda: len(server.stage(2)) > 60)
        run.process.send_signal(signal.SIGINT)
        assert run.wait() == 1
    rows = hold_exactly(tmp_path / "run", server)
    assert cli.summary(tmp_path / "run")["outcomes"] == {"clean": len(rows) - 1, "corrupt": 1}
    assert levels(tmp_path / "run") == [("baseline", 1), ("users-4", 4)]
    assert {(entry.headers["x-tenant"], entry.query) for entry in server.entries} == {("Walrus-0815", "sig=Quokka-42")}
    assert not any(word in run.text for word in ("Zebra", "Walrus", "Quokka"))
    assert f"Aggregated {len(rows)} 1(" in run.text


@pytest.mark.slow
def test_a_run_time_that_ends_in_the_baseline_is_no_pass(tmp_path):
    with LedgerServer() as server, Processes() as processes:
        run = conducting(processes, server, tmp_path, *HEADLESS, "--toolsoak-baseline", 100_000, "--run-time", "3s")
        assert run.wait() == 3
    assert "Raise --run-time" in run.text
    assert cli.summary(tmp_path)["requests"] == len(server.load)


@pytest.mark.slow
def test_a_run_that_is_stopped_before_its_time_is_no_pass(tmp_path):
    with LedgerServer() as server, Processes() as processes:
        run = conducting(processes, server, tmp_path, *HEADLESS, "--run-time", "10m")
        run.until(lambda: len(server.stage(2)) > 60)
        run.process.terminate()
        assert run.wait() == 3
    hold_exactly(tmp_path, server)
    assert cli.summary(tmp_path)["reasons"] == ["The run was interrupted."]


@pytest.mark.slow
@pytest.mark.parametrize(("host", "message"), [("http://{}", "cannot reach"), ("http://me:Zebra@{}", "no credentials")])
def test_a_bad_host_exits_with_2(tmp_path, host, message):
    with Processes() as processes:
        run = locust(processes, "--host", host.format(f"127.0.0.1:{cli.free_port()}"), *OURS, *HEADLESS, cwd=tmp_path)
        assert run.wait() == 2
    assert message in run.text
    assert "Zebra" not in run.text
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_stock_master_and_workers_hold_the_level(tmp_path):
    port = cli.free_port()
    with LedgerServer(seconds=0.05) as server, Processes() as processes:
        fleet = ("--master", "--master-bind-port", port, "--expect-workers", 2)
        master = conducting(processes, server, tmp_path, *HEADLESS, *fleet)
        workers = [locust(processes, "--worker", "--master-port", port) for _ in range(2)]
        master.until(lambda: len(server.stage(2)) > 100)
        assert listening_on(master) == {("127.0.0.1", port)}
        master.process.send_signal(signal.SIGINT)
        assert [one.wait() for one in (master, *workers)] == [0, 0, 0], master.text
    assert len({row["worker"] for row in hold_exactly(tmp_path, server)}) == 2
    assert (server.peak(1), server.peak(2)) == (1, 4)


@pytest.mark.slow
def test_the_web_page_changes_the_level_and_runs_one_test_after_another(tmp_path):
    port, out = cli.free_port(), tmp_path / "run"
    with LedgerServer() as server, LedgerServer() as other, Processes() as processes:
        run = conducting(processes, server, out, "--web-port", port, env={"TOOLSOAK_HEADERS": "x-key=Zebra-4711"})
        page = processes.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120))

        def swarm(users, host=server.url):
            assert page.post("/swarm", data={"user_count": users, "spawn_rate": 100, "host": host}).json()["success"]

        run.until(lambda: listening_on(run) == {("127.0.0.1", port)})
        assert "toolsoak_model" in page.get("/").text
        swarm(2)
        run.until(lambda: len(server.stage(2)) > 40)
        swarm(5)
        run.until(lambda: len(server.stage(3)) > 40)
        page.post("/stop")
        hold_exactly(out, server)
        assert levels(out) == [("baseline", 1), ("users-2", 2), ("users-5", 5)]
        assert page.get("/stats/requests").json()["stats"][-1]["num_requests"] == len(server.load)

        server.entries.clear()
        swarm(3)
        run.until(lambda: len(server.stage(2)) > 40)
        page.post("/stop")
        hold_exactly(tmp_path / "run-2", server)

        swarm(1, other.url)
        run.until(lambda: "go only to the --host of the command line" in run.text)
        assert other.seen == []
