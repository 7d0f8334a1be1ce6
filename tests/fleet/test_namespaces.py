"""A master and its workers on separate networks, with a link that fails for a while."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import cli, needs
from support.fleet import Processes, hold_exactly
from support.ledger_server import LedgerServer

pytestmark = pytest.mark.slow

SERVER, MASTER, LEVEL = "192.0.2.1", "198.51.100.1", 6


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@pytest.fixture
def machines():
    """Four namespaces. The server's has two bridges: one for the load, and one between master and workers."""
    needs.program("ip")
    names = {role: f"toolsoak-{os.getpid()}-{role}" for role in ("server", "master", "steady", "cut")}
    with contextlib.ExitStack() as stack:
        for name in names.values():
            if os.geteuid() or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("creating network namespaces needs root")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        hub = names["server"]
        for bridge, network, first in (("load", "192.0.2", 2), ("control", "198.51.100", 1)):
            ip(f"-n {hub} link add {bridge} up type bridge")
            for host, role in enumerate(("master", "steady", "cut"), first):
                ip(f"-n {hub} link add {bridge}-{role} type veth peer name {bridge} netns {names[role]}")
                ip(f"-n {hub} link set {bridge}-{role} master {bridge} up")
                ip(f"-n {names[role]} address add {network}.{host}/24 dev {bridge}")
                ip(f"-n {names[role]} link set {bridge} up")
        ip(f"-n {hub} address add {SERVER}/24 dev load")
        yield names


def listener_in(namespace):
    """A socket stays in the namespace of the thread that made it."""

    def make():
        with open(f"/run/netns/{namespace}") as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
        return socket.create_server((SERVER, 0))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


def test_a_cut_link_loses_no_result_and_never_exceeds_the_level(tmp_path, machines):
    def on(role):
        return ["ip", "netns", "exec", machines[role], *cli.COMMAND]

    def sent_by(role):
        return sum(entry.headers["x-worker"] == role for entry in server.stage(2))

    with LedgerServer(listener=listener_in(machines["server"]), seconds=0.1) as server, Processes() as processes:
        plan = ("--concurrency", 1, "--requests", 30, "--soak", "10m", "--soak-concurrency", LEVEL)
        fleet = ("--expect-workers", 2, "--master-bind-host", MASTER)
        master = processes.master(server.url, tmp_path, *plan, *fleet, command=on("master"))
        workers = [
            processes.worker(5557, "--header", f"x-worker={role}", host=MASTER, command=on(role))
            for role in ("steady", "cut")
        ]
        master.until(lambda: sent_by("cut") > 20)
        ip(f"-n {machines['server']} link set control-cut down")
        master.until(lambda: "lost its share" in master.text)
        before = sent_by("cut")
        server.behave = lambda _: "hold"
        master.until(lambda: sum(entry.behaviour == "hold" for entry in server.load) == LEVEL)
        assert sent_by("cut") == before
        server.released.set()
        ip(f"-n {machines['server']} link set control-cut up")
        master.until(lambda: sent_by("cut") > before + 20)
        master.process.send_signal(signal.SIGINT)
        assert [one.wait() for one in (master, *workers)] == [3, 0, 0]
    assert {row["outcome"] for row in hold_exactly(tmp_path, server)} <= {"clean", "aborted"}
    assert server.peak(2) == LEVEL
    assert any("was silent" in reason for reason in cli.summary(tmp_path)["reasons"])
