"""The metrics endpoint, fed directly and in a run."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from support import cli
from support.needs import ROOT, program
from support.prometheus import GRAFANA
from toolsoak.errors import UsageError
from toolsoak.metrics import endpoint
from toolsoak.metrics.endpoint import MAX_LINGER_SECONDS, Scrapers
from toolsoak.metrics.exporter import Exporter
from toolsoak.metrics.progress import Progress
from toolsoak.plan import Case, Plan, Server, Settings, Stage
from toolsoak.store.records import Result
from toolsoak.target import server_metrics
from toolsoak_validators import Boundary, Outcome

HOSTILE = 'm"} 1\ntoolsoak_verdict{verdict="pass"} 1\n\\ \x1b[2J\ud800'
PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}
BASELINE = Stage(name="baseline", role="baseline", concurrency=1)
RAMP = Stage(name="ramp-8", role="ramp", concurrency=8, heavy=True)


class Run:
    """An exporter, driven as a session drives it."""

    def __init__(self, model="m", **settings):
        server, cases = Server(api="", model=model, version=model), [Case(id="a", family="simple")]
        plan = Plan(
            nonce=1, started_at=0, settings=Settings(**settings), servers=[server], cases=cases, stages=[BASELINE, RAMP]
        )
        self.exporter, self.progress = Exporter("127.0.0.1", cli.free_port()), Progress(plan)
        self.exporter.attach(self.progress)

    def play(self, stage, *results):
        self.progress.begin(stage)
        self.exporter.begin(stage)
        self.progress.add(list(results))
        self.exporter.add(list(results))

    def get(self, path="/metrics", **headers):
        return httpx.get(self.exporter.url.replace("/metrics", path), headers=headers, trust_env=False)

    def samples(self):
        families = text_string_to_metric_families(self.get().text)
        return {(one.name, frozenset(one.labels.items())): one.value for f in families for one in f.samples}

    def values(self, name, **labels):
        wanted = set(labels.items())
        return [value for (key, has), value in self.samples().items() if key == f"toolsoak_{name}" and wanted <= has]


def result(stage=1, outcome=Outcome.CLEAN, symptom=None, **fields):
    findings = {"symptoms": [symptom], "boundaries": [Boundary.GENERATION]} if symptom else {}
    return Result(stage, 0, 0, 0, "", 0.0, outcome=outcome, **findings, **fields)


def test_every_counter_exists_at_zero_before_its_first_event():
    run = Run()
    before = {key: value for key, value in run.samples().items() if key[0].endswith(("_total", "_bucket"))}
    later = [("confirm-8", "confirm", 8), ("confirm-1", "confirm", 1), ("heavy-alone", "alone", 1)]
    for number, stage in enumerate([BASELINE, RAMP, *(Stage(name=n, role=r, concurrency=c) for n, r, c in later)], 1):
        run.play(stage, *(result(number, outcome, "foreign-text") for outcome in Outcome))
    after = {key for key in run.samples() if key[0].endswith(("_total", "_bucket"))}
    assert set(before.values()) == {0} and after == before.keys()
    assert run.values("responses_total", outcome="corrupt") == [1] * 5


def test_histograms_leave_out_errors_and_hang_ups():
    run = Run()
    whole = result(ttft=0.1, duration=1.1, completion_tokens=51)
    run.play(BASELINE, whole, result(duration=2), result(outcome=Outcome.ERROR, duration=300, ttft=1))
    for name, total in (("time_to_first_token", 0.1), ("time_per_output_token", 0.02), ("response_duration", 3.1)):
        assert run.values(f"{name}_seconds_sum", concurrency="1") == [pytest.approx(total)]
    assert run.values("time_to_first_token_seconds_bucket", concurrency="1", le="0.1") == [1]
    assert run.values("time_to_first_token_seconds_bucket", concurrency="1", le="0.05") == [0]


@pytest.mark.parametrize(
    ("limit", "symptom", "verdict"),
    [(None, "garbage-tokens", "fail"), (0.1, "garbage-tokens", "running"), (0.1, "foreign-text", "fail")],
)
def test_the_live_verdict_fails_only_on_what_needs_no_statistics(limit, symptom, verdict):
    run = Run(max_corruption_rate=limit)
    run.play(BASELINE, result(), result(outcome=Outcome.CORRUPT, symptom=symptom), result(outcome=Outcome.ERROR))
    assert run.values("verdict", verdict=verdict) == [1] and sum(run.values("verdict")) == 1
    assert run.values("baseline_corruption_ratio") == [0.5]


def test_server_text_stays_inside_its_label():
    run = Run(HOSTILE + "x" * 10_000)
    [labels] = [dict(labels) for name, labels in run.samples() if name == "toolsoak_run_info"]
    assert labels["model"].startswith('m"} 1\ntoolsoak_verdict{verdict="pass"} 1\n\\ \\x1b[2J\\ud800')
    assert len(labels["model"]) == 200 and run.values("verdict", verdict="pass") == [0]


def test_promtool_accepts_the_metrics():
    run = Run(HOSTILE)
    run.play(BASELINE, result(ttft=0.1, duration=1, completion_tokens=9))
    run.progress.workers = {"a": 0.5}
    done = subprocess.run([program("promtool"), "check", "metrics"], input=run.get().content, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")


def test_the_docs_list_every_metric_and_the_rules_use_no_other():
    exported = set(re.findall(r"^# TYPE (\S+)", Run().get().text, re.MULTILINE))
    assert set(re.findall(r"^\| `(toolsoak_\w+)", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)) == exported
    assert set(re.findall(r"(?<!:)toolsoak_\w+", (GRAFANA / "prometheus/rules.yml").read_text())) <= exported


def test_the_servers_series_are_relayed_for_each_replica():
    run = Run()
    run.exporter.relay(0, {"running": 3.0, "preemptions": 2.0})
    run.exporter.relay(1, {"running": 4.0})
    assert run.get("/server-metrics").text.splitlines() == [
        "# TYPE vllm:num_requests_running gauge",
        'vllm:num_requests_running{server="1"} 3.0',
        'vllm:num_requests_running{server="2"} 4.0',
        "# TYPE vllm:num_preemptions_total counter",
        'vllm:num_preemptions_total{server="1"} 2.0',
    ]


def test_engines_are_summed_and_nonsense_is_dropped():
    lines = [
        'num_requests_running{engine="0"} 3', 'num_requests_running{engine="1"} 4', "num_requests_running_max 99",
        'kv_cache_usage_perc{engine="0"} 0.7', 'kv_cache_usage_perc{engine="1"} 0.2', "num_requests_waiting NaN",
        "num_requests_waiting -1", "num_preemptions_total 1e308", f"num_preemptions_total {'9' * 400}",
        'num_requests_running{engine="',
    ]  # fmt: skip
    assert server_metrics.read("".join(f"vllm:{line}\r\n" for line in lines)) == {"running": 7, "kv_cache": 0.7}


@given(
    st.sampled_from(["vllm:num_requests_running", "vllm:cache_config_info"]),
    st.text('{}"=,\\# \t1e-a\x00', max_size=20),
)
def test_no_line_of_a_servers_metrics_stops_a_run(name, rest):
    assert all(value >= 0 for value in server_metrics.read(name + rest).values())
    assert server_metrics.configuration(name + rest).keys() <= {"speculative_decoding"}


# The last scrape


def visited(*visits):
    scrapers = Scrapers()
    for client, at in visits:
        scrapers.note(client, client.startswith("prometheus"), at)
    return scrapers


@pytest.mark.parametrize(
    ("visits", "now", "waits"),
    [
        ([], 100, False),
        ([("curl", 99)], 100, False),
        ([("curl", 10), ("curl", 99)], 100, False),
        ([("agent", 89), ("agent", 99)], 108, True),
        ([("prometheus", 99)], 158, True),
        ([("prometheus", 84), ("prometheus", 99), ("curl", 99.5), ("curl", 99.6)], 113, True),
        ([("prometheus", 84), ("prometheus", 99)], 125, False),
        ([("prometheus", 5), ("prometheus", 7)], 100, False),
        ([("prometheus", 84), ("prometheus", 99), ("prometheus", 114)], 114, False),
        ([("prometheus", 98), ("prometheus-2", 99), ("prometheus", 101)], 102, True),
        ([("prometheus", 39), ("prometheus", 99)], 100 + MAX_LINGER_SECONDS, False),
    ],
)
def test_a_run_that_ends_at_100_waits_only_for_those_who_will_come(visits, now, waits):
    assert visited(*visits).awaited(100, now) is waits


def test_only_a_scrape_ends_the_wait():
    run, said = Run(), []
    run.exporter.linger(said.append, lambda: False)
    assert not said
    run.get(**PROMETHEUS)
    waiting = threading.Thread(
        target=lambda: cli.wait_for(lambda: run.exporter.linger(said.append, lambda: False) or said), daemon=True
    )
    waiting.start()
    cli.wait_for(lambda: said)
    assert run.get("/favicon.ico", **PROMETHEUS).status_code == 404
    assert run.get("/server-metrics", **PROMETHEUS).is_success and waiting.is_alive()
    run.get(**PROMETHEUS)
    waiting.join(MAX_LINGER_SECONDS / 2)
    assert not waiting.is_alive()


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_and_keeps_the_verdict(tmp_path):
    port = cli.free_port()
    options = ["--workload", "quick", "--concurrency", 1, "--duration", "3s", "--metrics-port", port]
    with (
        cli.simulate("--token-interval", "0.1ms", "--fault", "empty-reply,after=1s") as url,
        cli.started([*cli.COMMAND, "run", "--base-url", url, "--out", tmp_path / "run", *options]) as run,
    ):
        assert any(line.startswith("Results:") for line in run.stdout)
        httpx.get(f"http://127.0.0.1:{port}/metrics", headers=PROMETHEUS, trust_env=False, timeout=60)
        assert any(line.startswith("Waiting for the last scrape") for line in run.stdout)
        run.send_signal(signal.SIGINT)
        assert run.wait(MAX_LINGER_SECONDS / 2) == 1


@pytest.mark.slow
def test_locusts_own_statistics_count_corrupt_responses_as_failures(tmp_path):
    options = ["--headless", "--users", 4, "--spawn-rate", 4, "--run-time", "8s", "--json-file", tmp_path / "stats"]
    options += ["--toolsoak-workload", "quick", "--toolsoak-baseline", 5, "--toolsoak-metrics-port", 0]
    command = [sys.executable, "-m", "locust", "-f", ROOT / "loadtest/locustfile.py", *options]
    with (
        cli.simulate("--token-interval", "0.2ms", "--fault", "missing-open-wrapper,rate=0.3,from=2") as url,
        cli.started([*command, "--host", url, "--toolsoak-out", tmp_path / "run"], cwd=tmp_path) as locust,
    ):
        output = locust.communicate(timeout=300)[0]
    entries, summary = json.loads((tmp_path / "stats.json").read_text()), cli.summary(tmp_path / "run")
    assert sum(entry["num_failures"] for entry in entries) == summary["outcomes"]["corrupt"] > 0, output
    assert sum(entry["num_requests"] for entry in entries) == summary["requests"]


# Ports


@pytest.fixture
def busy():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_a_busy_port_is_an_error_before_any_request(busy, tmp_path):
    with cli.simulate() as url:
        done = cli.toolsoak("run", "--base-url", url, "--out", tmp_path / "run", "--metrics-port", busy)
        assert 'simulator_requests_total{engine="0"} 0' in httpx.get(f"{url}/metrics", trust_env=False).text
    assert done.code == 2 and f"127.0.0.1:{busy}" in done.err and "--metrics-port" in done.err
    assert not (tmp_path / "run").exists()


def test_a_busy_default_port_only_switches_the_metrics_off(busy, monkeypatch):
    monkeypatch.setattr(endpoint, "DEFAULT_PORT", busy)
    assert Exporter("127.0.0.1", None).url is None


def test_a_bad_host_is_not_taken_for_a_busy_default_port():
    with pytest.raises(UsageError, match="--metrics-host"):
        Exporter("é" * 300, None)
