"""Masters and workers as real processes, and their counts held against a server's ledger."""

import contextlib
import os
import tempfile
from collections import Counter

import psutil

from . import cli


class Running:
    """A process whose output can be read at any time."""

    def __init__(self, process, log):
        self.process, self._log, self._text = process, log, ""

    @property
    def text(self):
        if not self._log.closed:
            self._text = " ".join(os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace").split())
        return self._text

    def wait(self):
        code = self.process.wait(240)
        assert "Traceback (most recent" not in self.text, self.text
        return code

    def until(self, condition):
        """Waits for a condition that needs this process alive."""
        cli.wait_for(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None or condition(), self.text

    def children(self):
        return psutil.Process(self.process.pid).children()


class Processes(contextlib.ExitStack):
    """Whatever is started through it ends with it."""

    def start(self, *command, env=None, **options):
        log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return Running(self.enter_context(cli.started(command, env, stdout=log, **options)), log)

    def master(self, url, out, *args, command=cli.COMMAND, **options):
        fixed = ("--base-url", url, "--out", out, "--metrics-port", 0, "--workload", "quick")
        return self.start(*command, "run", *fixed, *args, **options)

    def worker(self, port, *args, host="127.0.0.1", command=cli.COMMAND, **options):
        return self.start(*command, "worker", "--master-host", host, "--master-port", port, *args, **options)


def patched(code):
    """The toolsoak command after these statements, which shorten a wait or stand in for another machine."""
    return [cli.COMMAND[0], "-c", f"{code}\nfrom toolsoak.cli import main\nmain()"]


def hold_against(out, *servers):
    """Every request that a server saw has one row or is within `lost`, and none was sent twice. Gives the rows."""
    rows, summary = cli.rows(out), cli.summary(out)
    seen = Counter(entry.id for server in servers for entry in server.load)
    counted = Counter(row["request_id"] for row in rows)
    assert set(seen.values()) == {1}, "a request was sent twice"
    assert set(counted.values()) == {1}, "a request was counted twice"
    assert summary["requests"] == len(rows) == sum(stage["requests"] for stage in summary["stages"])
    assert len(seen - counted) <= summary["lost"]
    unseen = [row for row in rows if row["request_id"] not in seen]
    assert all(row["outcome"] in ("error", "aborted") and not row["events"] for row in unseen), unseen[:3]
    return rows


def hold_exactly(out, *servers):
    rows = hold_against(out, *servers)
    assert len(rows) == sum(len(server.load) for server in servers)
    assert cli.summary(out)["lost"] == 0
    return rows


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_on(running):
    connections = psutil.Process(running.process.pid).net_connections()
    return {(one.laddr.ip, one.laddr.port) for one in connections if one.status == psutil.CONN_LISTEN}
