"""The live view and the summary, on a terminal and without one."""

import contextlib
import io
import os
import pty
import re
import subprocess
import time

import pytest
from rich.console import Console

from support import cli, hostile
from support.synthetic import write_run
from toolsoak.metrics.progress import Progress
from toolsoak.plan import Case, Plan, Server, Settings, Stage
from toolsoak.report.live import LiveView
from toolsoak.store.records import Result
from toolsoak_validators import Outcome

SMALL = ("--workload", "quick", "--concurrency", "1,4", "--requests", 40, "--metrics-port", 0)
#: Colours, and what a table needs to redraw itself.
OURS = re.compile(r"\x1b\[(?:[\d;]*m|\?25[lh]|2K|1A)|\r")


def assert_inert(text):
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text)
    assert not re.search(r"^\s*(PASS: forged|::error)", text, re.MULTILINE)
    assert "[bold red]x[/] \\x1b]0;title\\x07" in " ".join(text.split())


class Screen:
    """A live view of stages at these levels, with a clock that the test moves."""

    def __init__(self, monkeypatch, levels, terminal=True):
        self.now = 1000.0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        stages = [Stage(name=f"ramp-{level}", role="ramp", concurrency=level, requests=100) for level in levels]
        servers, cases = [Server(api="", model="m")], [Case(id="a", family="simple")]
        self.progress = Progress(
            Plan(nonce=1, started_at=0, settings=Settings(), servers=servers, cases=cases, stages=stages)
        )
        self._out = io.StringIO()
        console = Console(file=self._out, force_terminal=terminal, width=80, height=24, _environ={"TERM": "xterm"})
        self._view = LiveView(console, self.progress)

    def play(self, seconds, clean, corrupt=0, end=True):
        number = len(self.progress.stages) + 1
        self.progress.begin(self.progress.plan.stages[number - 1])
        self.progress.stages[-1].started, self.now = self.now, self.now + seconds
        outcomes = [Outcome.CLEAN] * clean + [Outcome.CORRUPT] * corrupt
        self.progress.add([Result(number, 0, 0, 0, "", 0, outcome=outcome) for outcome in outcomes])
        if end:
            self.progress.end()

    def lines(self):
        start = self._out.tell()
        self._view.refresh()
        text = OURS.sub("", self._out.getvalue()[start:])
        self._view.close()
        return [" ".join(line.split()) for line in text.splitlines()]


def test_a_terminal_gets_a_row_for_each_stage_and_a_time_left_that_follows_the_server(monkeypatch):
    screen = Screen(monkeypatch, [1, 2, 4])
    screen.play(20, 100)
    screen.play(5, 40, 10, end=False)
    lines = screen.lines()
    assert lines[1] == "stage level done clean corrupt mismatch error rate time"
    assert lines[3:6] == ["ramp-1 1 100% 100 0 0 0 0% 20 s", "ramp-2 2 50% 40 10 0 0 20% 5.0 s", "ramp-4 4 ~5.1 s"]
    assert lines[-1] == "Failing. 0 in flight, about 10 s left in all. Ctrl-C keeps the results."


@pytest.mark.parametrize("done", [0, 50, 99])
def test_a_long_plan_fits_the_screen_and_shows_the_running_stage(monkeypatch, done):
    screen = Screen(monkeypatch, range(1, 101))
    for _ in range(done):
        screen.play(1, 100)
    screen.play(1, 50, end=False)
    lines = screen.lines()
    assert len(lines) <= 24 and "left in all" in lines[-1]
    assert any(line.startswith(f"ramp-{done + 1} {done + 1} 50%") for line in lines)


def test_a_log_gets_a_line_for_each_stage_and_a_sign_of_life_in_a_long_one(monkeypatch):
    screen = Screen(monkeypatch, [1, 2], terminal=False)
    screen.play(20, 100)
    assert screen.lines() == ["ramp-1 (concurrency 1): 100 clean in 20 s"]
    screen.play(10, 20, 5, end=False)
    assert screen.lines() == []
    screen.now += 30
    assert screen.lines() == ["ramp-2 (concurrency 2): 20 clean, 5 corrupt; 25% done, about 2 min 0 s left in all"]


def test_a_stage_with_no_set_end_claims_no_time_left(monkeypatch):
    screen = Screen(monkeypatch, [8], terminal=False)
    screen.progress.plan.stages[0].requests = None
    screen.play(31, 20, end=False)
    assert screen.lines() == ["ramp-8 (concurrency 8): 20 clean so far"]


@pytest.fixture(scope="module")
def hostile_server():
    model = hostile.TEXT.replace("\x00", "")
    with cli.started([*cli.COMMAND, "simulate", "--port", (port := cli.free_port()), "--model", model]) as server:
        server.stdout.readline()
        yield f"http://127.0.0.1:{port}"


def test_a_run_without_a_terminal_prints_plain_lines(hostile_server, tmp_path):
    done = cli.toolsoak("run", "--base-url", hostile_server, "--out", tmp_path / "run", *SMALL)
    assert re.search(r"^ramp-4 \(concurrency 4\): 40 clean in ", done.out, re.MULTILINE), done.text
    assert_inert(done.out)


def test_a_run_on_a_terminal_redraws_and_gives_the_cursor_back(hostile_server, tmp_path):
    ours, theirs = pty.openpty()
    command = [*cli.COMMAND, "run", "--base-url", hostile_server, "--out", tmp_path / "run", *SMALL]
    output = b""
    with cli.started(command, {"TERM": "xterm"}, stdout=theirs), open(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := terminal.read(4096):
                output += chunk
    text = output.decode()
    assert "left in all" in text and text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l") and "Report:" in text
    assert_inert(OURS.sub("", text))


@pytest.mark.slow
def test_a_run_whose_reader_has_gone_still_writes_its_reports(healthy, tmp_path):
    command = [*cli.COMMAND, "run", "--base-url", healthy, "--out", tmp_path / "run", *SMALL]
    with cli.started(command, stderr=subprocess.PIPE) as run:
        run.stdout.close()
        assert run.stderr.read() == ""
        assert run.wait() == {"pass": 0, "inconclusive": 3}[cli.summary(tmp_path / "run")["verdict"]]
    assert cli.summary(tmp_path / "run")["requests"] == 120 and (tmp_path / "run/report.html").is_file()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_log_on_a_full_disk_is_reported_once_and_keeps_the_exit_code(tmp_path):
    command = [*cli.COMMAND, "report", write_run(tmp_path / "run", 900, 0.5)]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "Cannot write to standard output: No space left on device.\n")


def test_server_text_stays_text_in_the_summary(tmp_path):
    assert_inert(cli.toolsoak("report", hostile.write_hostile_run(tmp_path / "run")).out)


def test_a_terminal_without_unicode_still_gets_the_verdict(tmp_path):
    done = cli.toolsoak("report", write_run(tmp_path / "run", 900, 0.5), env={"PYTHONIOENCODING": "ascii"})
    assert done.code == 1 and "FAIL: Tool calls corrupt" in done.out and "\\u2500" not in done.out
