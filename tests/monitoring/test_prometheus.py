"""A real Prometheus scrapes a faulty run, and every query of the dashboard is put to it."""

import math
import re
import statistics
import threading
import time
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import cli
from support.prometheus import Prometheus, dashboard, panels, scraping

pytestmark = pytest.mark.slow
FAULT = "missing-open-wrapper,rate=0.7,from=6"
PLAN = ("--workload", "quick", "--concurrency", "1,4,12", "--duration", "5s", "--workers", 2)


@dataclass
class Watched:
    prometheus: Prometheus
    folder: Path
    began: float

    def __post_init__(self):
        self.summary, self.rows = cli.summary(self.folder), cli.rows(self.folder)
        self.outcomes = Counter(self.summary["outcomes"])

    def fill(self, expr, interval="8s", job="vllm"):
        """As Grafana fills its variables in. 8 s is the rate interval that the provisioned data source gives."""
        values = {"$run": self.summary["run_id"], "$__range": "30m", "$__rate_interval": interval, "$server_job": job}
        return re.sub(r"\$\w+", lambda match: values[match[0]], expr)

    def panel(self, title, interval=None, job="vllm"):
        """What a panel shows, by legend: a number, or a list for a graph unless one long `interval` is asked for."""
        shown = {}
        for target in panels()[title]["targets"]:
            expr = self.fill(target["expr"], interval or "8s", job)
            instant = target.get("instant") or interval
            for labels, value in self.prometheus.now(expr) if instant else self.prometheus.since(self.began, expr):
                legend = re.sub(r"{{(\w+)}}", lambda match, labels=labels: labels[match[1]], target["legendFormat"])
                shown[labels["concurrency"] if target.get("format") == "table" else legend] = value
        return shown


class Speculating(BaseHTTPRequestHandler):
    """The counters of a vLLM that accepts 3 of 4 drafted tokens, which neither target does."""

    def do_GET(self):
        ticks = int(time.monotonic() * 10)
        series = {"spec_decode_num_draft_tokens_total": 4 * ticks, "spec_decode_num_accepted_tokens_total": 3 * ticks}
        series |= {"num_preemptions_total": ticks, "num_requests_running": 1000}
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write("".join(f"vllm:{name} {value}\n" for name, value in series.items()).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", params=["simulator", pytest.param("vllm", marks=pytest.mark.vllm)])
def url(request):
    if request.param == "vllm":
        yield request.getfixturevalue("vllm")("0.36.0", FAULT).url
    else:
        with cli.simulate("--token-interval", "1ms", "--fault", FAULT) as url:
            yield url


@pytest.fixture(scope="module")
def watched(url, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), cli.free_port()
    with ThreadingHTTPServer(("127.0.0.1", 0), Speculating) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        jobs = {"direct": url.removeprefix("http://"), "speculating": f"127.0.0.1:{other.server_port}"}
        with scraping(folder, port, **jobs) as prometheus:
            began = time.time()
            done = cli.toolsoak("run", "--base-url", url, "--out", folder / "run", "--metrics-port", port, *PLAN)
            assert done.code == 1, done.text
            # The dashboard has to work when the process is gone and its series are stale.
            cli.wait_for(lambda: not prometheus.now("toolsoak_workers"))
            yield Watched(prometheus, folder / "run", began)
        other.shutdown()


def corrupt_share(rows):
    outcomes = Counter(row["outcome"] for row in rows)
    return outcomes["corrupt"] / (outcomes["clean"] + outcomes["corrupt"] + outcomes["mismatch"])


def test_totals_equal_the_summary(watched):
    def totals(name, *labels):
        found = watched.prometheus.now(f"sum by ({','.join(labels)}) (last_over_time(toolsoak_{name}[30m])) > 0")
        return {tuple(one[label] for label in labels): value for one, value in found}

    summary = watched.summary
    assert watched.outcomes["corrupt"] > 0
    assert totals("responses_total", "stage", "concurrency", "outcome") == {
        (stage["name"], str(stage["concurrency"]), outcome): count
        for stage in summary["stages"]
        for outcome, count in stage["outcomes"].items()
    }
    findings = {(one["symptom"], one["boundary"]): one["count"] for one in summary["symptoms"]}
    assert totals("findings_total", "symptom", "boundary") == findings
    tokens = {(kind,): sum(row[f"{kind}_tokens"] or 0 for row in watched.rows) for kind in ("prompt", "completion")}
    assert totals("tokens_total", "kind") == tokens
    assert totals("raw_checked_total") == {(): summary["raw_checked"]}
    whole = [row["duration"] for row in watched.rows if row["outcome"] not in ("error", "aborted")]
    assert totals("response_duration_seconds_count") == {(): len(whole)}
    assert totals("response_duration_seconds_sum") == {(): pytest.approx(sum(whole))}


def test_corruption_rose_from_a_scraped_zero(watched):
    [(_, counts)] = watched.prometheus.since(watched.began, 'sum(toolsoak_responses_total{outcome="corrupt"})')
    assert (counts[0], counts[-1]) == (0, watched.outcomes["corrupt"])


def expected_figures(watched):
    summary, rows = watched.summary, watched.rows
    findings = {label: Counter() for label in ("symptom", "boundary")}
    for one in summary["symptoms"]:
        for label, counts in findings.items():
            counts[one[label]] += one["count"]
    ramp = [stage for stage in summary["stages"] if stage["role"] in ("baseline", "ramp")]
    return {
        "Verdict": {"verdict": 2},
        "Corruption rate": {"rate": corrupt_share(rows)},
        "Baseline": {"rate": 0},
        "Onset": {"onset": summary["onset_concurrency"] or 0},
        "Concurrency": {"target": 0, "actual": 0},
        "Corruption by concurrency": {str(stage["concurrency"]): stage["corruption"]["rate"] for stage in ramp},
        "Symptoms": dict(findings["symptom"]),
        "Boundaries": dict(findings["boundary"]),
        "Corruption by family": {
            one["value"]: one["corruption"]["rate"] for one in summary["slices"] if one["variable"] == "family"
        },
    }


def test_each_figure_equals_the_summary(watched):
    expected = expected_figures(watched)
    assert expected.keys() == {title for title, panel in panels().items() if panel["type"] != "timeseries"}
    for title, figures in expected.items():
        assert watched.panel(title) == pytest.approx(figures), title
    assert panels()["Verdict"]["fieldConfig"]["defaults"]["mappings"][0]["options"]["2"]["text"] == "FAIL"
    assert watched.summary["onset_concurrency"] == 12


GRAPHS = {}


def graph(*titles):
    return lambda check: GRAPHS.update(dict.fromkeys(titles, check))


@graph("Faults over time")
def _(watched, title):
    shown = watched.panel(title)
    assert shown["corrupt"][0] == 0 and 0.1 < max(shown["corrupt"]) <= 1
    assert set(shown["error"]) == {0} and (max(shown["mismatch"]) > 0) == (watched.outcomes["mismatch"] > 0)


@graph("Running and waiting")
def _(watched, title):
    for job in ("vllm", "direct"):
        shown = watched.panel(title, job=job)
        assert 1 <= max(shown["running"]) <= 12 and 0 <= max(shown["waiting"]) <= 12


@graph("KV cache in use")
def _(watched, title):
    for job in ("vllm", "direct"):
        assert 0 < max(watched.panel(title, job=job)["in use"]) < 1


@graph("Preemptions")
def _(watched, title):
    assert set(watched.panel(title)["preemptions"]) == {0}
    assert statistics.median(watched.panel(title, job="speculating")["preemptions"]) == pytest.approx(10, rel=0.5)


@graph("Speculative acceptance")
def _(watched, title):
    assert watched.panel(title) == {}
    assert statistics.median(watched.panel(title, job="speculating")["accepted"]) == pytest.approx(0.75)


@graph("Time to first token", "Time per output token", "Duration")
def _(watched, title):
    streamed = [row for row in watched.rows if row["ttft"] is not None]
    seconds = {
        "Time to first token": [row["ttft"] for row in streamed],
        "Time per output token": [(row["duration"] - row["ttft"]) / (row["completion_tokens"] - 1) for row in streamed],
        "Duration": [row["duration"] for row in watched.rows],
    }[title]
    shown, median = watched.panel(title, "10m"), statistics.median(seconds)
    assert median / 3 < shown["median"] < max(median * 3, 0.001)  # as near as the buckets allow
    assert shown["median"] <= shown["99th percentile"] < max(seconds) * 3
    assert any(map(math.isfinite, watched.panel(title)["median"]))


@graph("Responses a second", "Tokens a second")
def _(watched, title):
    tokens = {kind: sum(row[f"{kind}_tokens"] for row in watched.rows) for kind in ("prompt", "completion")}
    totals = tokens if "Tokens" in title else {name: watched.outcomes[name] for name in ("clean", "corrupt", "error")}
    shown = watched.panel(title, "10m")
    assert {name: shown[name] * 600 for name in totals} == pytest.approx(totals, rel=0.25)  # rate() extrapolates
    assert max(max(values) for values in watched.panel(title).values()) > 0


@graph("Concurrency held")
def _(watched, title):
    shown = watched.panel(title)
    assert set(shown["target"]) == {0, 1, 4, 12} and 4 < max(shown["actual"]) <= 12


@graph("Worker CPU")
def _(watched, title):
    shown = watched.panel(title)
    assert shown.keys() == {"worker 1", "worker 2"} and all(0 < max(values) < 1.5 for values in shown.values())


@graph("Workers")
def _(watched, title):
    assert max(watched.panel(title)["workers"]) == 2


@pytest.mark.parametrize("title", [title for title, panel in panels().items() if panel["type"] == "timeseries"])
def test_each_graph_shows_the_run(watched, title):
    GRAPHS[title](watched, title)


def test_variables_and_stage_marks_find_the_run(watched):
    variables = {one["name"]: one for one in dashboard()["templating"]["list"]}
    [(labels, _)] = watched.prometheus.now(watched.fill(variables["run"]["query"].removeprefix("query_result")))
    assert labels == {"run": watched.summary["run_id"]}
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variables["server_job"]["query"]).groups()
    assert watched.prometheus.get(f"label/{label}/values", **{"match[]": series}) == ["direct", "speculating", "vllm"]
    [marks] = dashboard()["annotations"]["list"]
    marked = {labels["stage"] for labels, _ in watched.prometheus.since(watched.began, watched.fill(marks["expr"]))}
    assert {"baseline", "ramp-4", "ramp-12"} <= marked <= {stage["name"] for stage in watched.summary["stages"]}


def test_the_corruption_alert_outlives_the_run_and_no_false_one_fires(watched):
    alerts = cli.wait_for(lambda: watched.prometheus.get("alerts")["alerts"])
    firing = {(one["labels"]["alertname"], one["labels"]["run"]) for one in alerts if one["state"] == "firing"}
    assert firing == {("ToolsoakCorruptionSeen", watched.summary["run_id"])}


def test_the_report_has_the_servers_series_without_prometheus(watched):
    page = (watched.folder / "report.html").read_text()
    assert "running in vLLM" in page and "KV cache" in page
