"""Runs toolsoak as users do. Locust patches the interpreter, so load is only ever sent from a subprocess."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow.parquet

COMMAND = [sys.executable, "-m", "toolsoak"]


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def text(self):
        """Both streams, with line wrapping undone."""
        return " ".join((self.out + self.err).split())


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return inherited | {"COLUMNS": "160"} | (extra or {})


def toolsoak(*args, env=None, timeout=300, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, args)], capture_output=True, text=True, env=environment(env), timeout=timeout, **options
    )
    assert "Traceback (most recent" not in done.stderr, done.stderr
    return Done(done.returncode, done.stdout, done.stderr)


def run(url, out, *args, **options):
    """`toolsoak run` without a metrics port, so that tests can run side by side."""
    return toolsoak("run", "--base-url", url, "--out", out, "--metrics-port", 0, *args, **options)


@contextlib.contextmanager
def started(command, env=None, **options):
    """A process that is killed, with its children, when the block ends."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), env=environment(env), **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    child.kill()
            process.kill()


@contextlib.contextmanager
def simulate(*args, port=0, env=None):
    """The URL of a running `toolsoak simulate`."""
    with started([*COMMAND, "simulate", "--port", port, *args], env, stderr=None) as process:
        yield process.stdout.readline().split()[-1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    """The first true value of `condition`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_bytes())


def rows(folder):
    parts = sorted(Path(folder).glob("results/*.parquet"))
    return [row for part in parts for row in pyarrow.parquet.read_table(part).to_pylist()]


def evidence(folder):
    return [line for path in sorted(Path(folder).glob("evidence/*.jsonl")) for line in lines(path)]
