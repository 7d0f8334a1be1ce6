"""Starts a target and a client, and measures the client's whole process tree over a stretch of steady load."""

import contextlib
import os
import platform
import re
import signal
import ssl
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import trustme

from support.cli import COMMAND, started, wait_for, write_lines
from toolsoak.system import raise_file_limit

from .target import answer

CLIENTS = Path(__file__).parent / "clients"
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def describe_machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, Python {platform.python_version()}\n")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@dataclass
class Bench:
    url: str
    folder: Path
    http: httpx.Client
    workload: Path
    trust: list

    def get(self, path):
        return self.http.get(self.url + path).json()

    def toolsoak(self, level, *options, workload=None):
        """`toolsoak run` with its defaults, but for a short ramp and a workload that this target answers rightly."""
        sizes = ["--concurrency", level, "--requests", 30, "--soak", "10m"]
        files = ["--workload", workload or self.workload, "--out", self.folder / "run", *self.trust]
        return [*COMMAND, "run", "--base-url", self.url, *sizes, *files, *options]


@contextlib.contextmanager
def target(events=300, kind="call", interval=0.02, tls=False):
    raise_file_limit()
    with scratch() as folder:
        options, context = ["--events", events, "--kind", kind, "--interval", interval], ssl.create_default_context()
        if tls:
            authority = trustme.CA()
            authority.configure_trust(context)
            authority.cert_pem.write_to_path(folder / "ca.pem")
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
            options += ["--pem", folder / "server.pem"]
        text = answer(events, kind)[0]
        case = {
            "messages": [{"role": "user", "content": f"Save this note: {text}"}],
            "tools": [{"type": "function", "function": {"name": "write_note", "parameters": NOTE}}],
            "expected_calls": [{"name": "write_note", "arguments": {"text": text}}],
        }
        workload, trust = write_lines(folder / "cases.jsonl", [case]), ["--ca-file", folder / "ca.pem"] * tls
        command = [sys.executable, "-m", "benchmarks.target", *options]
        with started(command, stderr=None) as server, httpx.Client(verify=context, trust_env=False, timeout=60) as http:
            yield Bench(server.stdout.readline().strip(), folder, http, workload, trust)


def tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


@dataclass
class Window:
    start: float  # on the target's clock
    seconds: float
    cpu: float
    events: int
    responses: int
    in_flight: float
    largest_memory: int  # of one process

    @property
    def per_event(self):
        return self.cpu / self.events * 1e6


def measure(bench, command, ready, warm_up, seconds, env=None):
    """`ready(stats)` tells when the load has come. The client is interrupted afterwards, as a user would."""
    log = bench.folder / "client.log"
    with log.open("w") as out, started(command, env, stdout=out) as client:

        def loaded():
            assert client.poll() is None, log.read_text()[-3000:]
            return ready(bench.get("/stats"))

        wait_for(loaded, 600)
        time.sleep(warm_up)
        processes = tree(client)
        before, cpu = bench.get("/stats"), cpu_seconds(processes)
        time.sleep(seconds)
        after, cpu = bench.get("/stats"), cpu_seconds(processes) - cpu
        memory = max(process.memory_info().rss for process in processes)
        if command[: len(COMMAND)] == COMMAND:
            client.send_signal(signal.SIGINT)
            client.wait(120)
    seconds, events, responses, busy = (after[key] - before[key] for key in ("clock", "events", "responses", "busy"))
    return Window(before["clock"], seconds, cpu, events, responses, busy / seconds, memory)


def holds(level):
    return lambda stats: stats["in_flight"] >= 0.9 * level
