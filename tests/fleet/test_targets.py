"""A target that misbehaves, and the ways to reach one."""

import base64
import signal
import ssl
from collections import Counter

import pytest
import trustme

from support import cli
from support.fleet import Processes, hold_against, hold_exactly, patched
from support.ledger_server import LedgerServer, http_proxy

SHORT = ("--workload", "quick", "--concurrency", 4, "--requests", 40)
#: Each behaviour's symptom and status.
EXPECTED = {
    "stall": ("timeout", 200),
    "silence": ("timeout", 0),
    "comments": ("timeout", 200),
    "reset": ("cut-stream", 200),
    "drop": ("connection-failed", 0),
    "not-http": ("connection-failed", 0),
    "throttle": ("http-error", 429),
    "unavailable": ("http-error", 503),
    "redirect": ("http-error", 307),
}


@pytest.fixture(scope="module")
def unruly(tmp_path_factory):
    out, names = tmp_path_factory.mktemp("unruly") / "run", list(EXPECTED)

    def behave(entry):
        return entry.stage == 2 and entry.index < 3 * len(names) and names[entry.index % len(names)]

    with LedgerServer(behave) as server, LedgerServer() as elsewhere:
        server.redirect_to = elsewhere.url
        options = ("--concurrency", 16, "--requests", 64, "--timeout", "3s", "--api-key-env", "KEY")
        done = cli.run(server.url, out, "--workload", "quick", *options, env={"KEY": "sk-for-one-host"})
    return server, elsewhere, out, done


@pytest.mark.parametrize("behaviour", EXPECTED)
def test_each_misbehaviour_has_its_outcome(unruly, behaviour):
    server, _, out, _ = unruly
    rows = {row["request_id"]: row for row in cli.rows(out)}
    struck = [rows[entry.id] for entry in server.load if entry.behaviour == behaviour]
    assert [(row["outcome"], *row["symptoms"], row["status"]) for row in struck] == [
        ("error", *EXPECTED[behaviour])
    ] * 3


def test_nothing_is_retried_and_the_run_goes_on(unruly):
    server, _, out, done = unruly
    assert Counter(row["outcome"] for row in hold_exactly(out, server)) == {"error": 27, "clean": 3 * 64 - 27}
    assert done.code == 1


def test_a_redirect_is_not_followed(unruly):
    assert unruly[1].seen == []


def test_saved_errors_are_judged_alike_offline(unruly):
    _, _, out, _ = unruly
    checked = cli.toolsoak("check", out / "evidence" / "ramp-16.jsonl", "--json").out.splitlines()
    assert len(checked) >= len(EXPECTED)
    assert all('"outcome":"error"' in line.replace(" ", "") for line in checked)


@pytest.mark.slow
def test_an_endless_stream_ends_and_a_long_one_does_not(tmp_path):
    expected = {"trickle": ["timeout"], "ramble": ["timeout"], "dawdle": [], "answer": []}
    due, port = ["trickle", "ramble", "dawdle"], cli.free_port()
    with LedgerServer(lambda e: e.stage == 2 and e.stream and due and due.pop()) as server, Processes() as processes:
        options = ("--expect-workers", 1, "--master-port", port, "--timeout", "3s")
        master = processes.master(server.url, tmp_path, *SHORT[2:], *options)
        processes.worker(port, command=patched("import toolsoak.engine.sender as s; s.TOTAL_TIMEOUTS = 2"))
        master.wait()
    symptoms = {row["request_id"]: row["symptoms"] for row in hold_exactly(tmp_path, server)}
    assert symptoms == {entry.id: expected[entry.behaviour] for entry in server.load}
    assert due == []


@pytest.mark.slow
def test_a_flood_ends_and_is_not_saved_whole(tmp_path):
    with LedgerServer(lambda entry: entry.stage == 2 and entry.index < 3 and "flood") as server:
        cli.run(server.url, tmp_path, *SHORT)
    assert [row["symptoms"] for row in hold_exactly(tmp_path, server) if row["symptoms"]] == [["limit-exceeded"]] * 3
    assert (tmp_path / "evidence" / "ramp-4.jsonl").stat().st_size < 4 << 20


@pytest.mark.slow
@pytest.mark.parametrize(("behaviour", "most"), [("unavailable", 8), ("reset", 8), ("throttle", 4)])
def test_a_failing_server_meets_no_hot_loop_and_the_run_ends(tmp_path, behaviour, most):
    """Waits of 0.05, 0.1 … 2 s allow 7 requests in 3.2 s, and Retry-After allows 4."""
    command = patched("import toolsoak.engine.session as s; s.DOWN_SECONDS = 3")
    with LedgerServer(lambda _: behaviour, seconds=0) as server, Processes() as processes:
        master = processes.master(server.url, tmp_path, "--duration", "10m", command=command)
        assert master.wait() in (1, 3)
    hold_exactly(tmp_path, server)
    assert 3 <= sum(entry.start < server.load[0].start + 3.2 for entry in server.load) <= most
    assert "every request had failed" in master.text


@pytest.mark.slow
def test_requests_that_hang_beside_good_ones_are_no_outage(tmp_path):
    command = patched("import toolsoak.engine.session as s; s.DOWN_SECONDS = 1")
    with LedgerServer(lambda e: e.stage == 2 and e.index < 3 and "stall") as server, Processes() as processes:
        master = processes.master(server.url, tmp_path, *SHORT[2:], "--timeout", "3s", command=command)
        assert master.wait() == 3
    assert len(hold_exactly(tmp_path, server)) == 120
    assert "did not sustain concurrency 4" in master.text


@pytest.mark.slow
def test_the_run_goes_on_after_a_restart(tmp_path):
    with LedgerServer(lambda e: e.stage == 2 and 8 <= e.index < 12 and "stall") as server, Processes() as processes:
        master = processes.master(server.url, tmp_path, "--concurrency", 4, "--requests", 100)
        master.until(lambda: sum(entry.behaviour == "stall" for entry in server.load) == 4)
        server.stop()
        master.until(lambda: any("connection-failed" in row["symptoms"] for row in cli.rows(tmp_path)))
        server.start()
        assert master.wait() == 1
    rows = hold_against(tmp_path, server)
    answered = {entry.id for entry in server.load if entry.behaviour == "answer"}
    assert {row["request_id"] for row in rows if row["outcome"] == "clean"} == answered
    assert {symptom for row in rows for symptom in row["symptoms"]} == {"cut-stream", "connection-failed"}
    assert len(rows) == 300
    assert cli.summary(tmp_path)["stages"][-1]["outcomes"] == {"clean": 100}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"keep_alive": 0.01},
        {"behave": lambda _: "close-after"},
        {"behave": lambda entry: "close-after" if entry.stream else "whole"},
    ],
    ids=["idle", "always", "streams"],
)
def test_closed_connections_are_no_errors(tmp_path, options):
    with LedgerServer(**options) as server:
        done = cli.run(server.url, tmp_path, *SHORT)
    assert {(row["outcome"], row["raw_checked"]) for row in hold_exactly(tmp_path, server)} == {("clean", True)}
    assert done.code == 0


@pytest.fixture(scope="module")
def private_ca(tmp_path_factory):
    """The CA's file, and a function from a name to a server's TLS context."""
    authority, path = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    authority.cert_pem.write_to_path(path)

    def context(name):
        authority.issue_cert(name).configure_cert(made := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        return made

    return path, context


@pytest.mark.parametrize("wrong", ["signer", pytest.param("name", marks=pytest.mark.slow)])
def test_tls_is_verified(tmp_path, private_ca, wrong):
    path, context = private_ca
    with LedgerServer(tls=context("127.0.0.1" if wrong == "signer" else "other.test")) as server:
        done = cli.run(server.url, tmp_path, *(() if wrong == "signer" else ("--ca-file", path)))
    assert (done.code, server.seen) == (2, [])
    assert "certificate verify failed" in done.text


@pytest.mark.parametrize("tls", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_load_goes_through_a_proxy(tmp_path, private_ca, tls):
    path, context = private_ca
    with LedgerServer(tls=context("127.0.0.1") if tls else None) as server, http_proxy(server) as (proxy, heads):
        env = {"HTTPS_PROXY" if tls else "HTTP_PROXY": f"http://me:p%40ss@{proxy}", "KEY": "sk-not-for-the-proxy"}
        done = cli.run(server.url, tmp_path, *SHORT, "--ca-file", path, "--api-key-env", "KEY", env=env)
    assert done.code == 0, done.text
    assert all(row["raw_checked"] for row in hold_exactly(tmp_path, server))
    assert len(heads) >= len({entry.connection for entry in server.entries})
    assert all(base64.b64encode(b"me:p@ss").decode() in head for head in heads)
    if tls:
        assert not any("sk-not" in head for head in heads)
        assert not any("proxy-authorization" in headers for _, headers in server.seen)


@pytest.mark.slow
def test_no_proxy_is_obeyed(tmp_path):
    with LedgerServer() as server, http_proxy(server) as (proxy, heads):
        done = cli.run(server.url, tmp_path, *SHORT, env={"HTTP_PROXY": proxy, "NO_PROXY": "127.0.0.1"})
    assert (done.code, heads) == (0, [])


@pytest.mark.slow
def test_a_stalled_detokenizer_holds_up_neither_the_load_nor_ctrl_c(tmp_path):
    port, patient = cli.free_port(), patched("import toolsoak.engine.rawtext as r; r._SECONDS = 3600")
    with LedgerServer() as server, Processes() as processes:
        master = processes.master(
            server.url, tmp_path, "--duration", "10m", "--expect-workers", 1, "--master-port", port
        )
        master.until(lambda: "Waiting for" in master.text)
        server.detokenize_stalls = True
        processes.worker(port, command=patient)
        master.until(lambda: len(server.load) > 20)
        master.process.send_signal(signal.SIGINT)
        assert master.wait() == 3
    assert {(row["outcome"], row["raw_checked"]) for row in hold_exactly(tmp_path, server)} == {("clean", False)}
