"""The one Prometheus endpoint of a run. Label sets are closed, and every counter starts at zero."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, product

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from toolsoak import __version__
from toolsoak.plan import Stage
from toolsoak.store.records import Result
from toolsoak.target.server_metrics import SERIES
from toolsoak.text import visible
from toolsoak_validators import SYMPTOMS, Boundary, Outcome

from .endpoint import MAIN_PATH, Scrapers, serve
from .progress import Progress

VERDICTS = ("running", "pass", "fail", "inconclusive")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From sending a streamed request to its first token.",
    "time_per_output_token_seconds": "(Duration - time to first token) / (output tokens - 1) of a streamed response.",
    "response_duration_seconds": "From sending a request to the end of its response.",
}


class _Timings:
    """Bucket counts and sums of the three histograms, for one level."""

    def __init__(self) -> None:
        self.counts = [[0] * (len(_BUCKETS) + 1) for _ in _HISTOGRAMS]
        self.sums = [0.0] * len(_HISTOGRAMS)

    def observe(self, which: int, seconds: float) -> None:
        self.counts[which][bisect_left(_BUCKETS, seconds)] += 1
        self.sums[which] += seconds


class Exporter(Collector):
    """Listens from the start, so that a busy port is found before any load is sent. Port 0 switches it off."""

    def __init__(self, host: str, port: int | None) -> None:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        self._progress: Progress | None = None
        self._relayed: dict[int, dict[str, float]] = {}
        self._scrapers = Scrapers()
        pages = {MAIN_PATH: lambda: generate_latest(registry), "/server-metrics": self._server_text}
        self.url = None if port == 0 else serve(host, port, pages, self._scrapers)

    def attach(self, progress: Progress) -> None:
        """Starts a run's series, with all that its plan can foresee at zero."""
        plan = progress.plan
        self._families = [case.family for case in plan.cases]
        self._responses: dict[tuple[str, int, str, str], int] = {}
        self._findings: Counter[tuple[str, str]] = Counter(dict.fromkeys(product(SYMPTOMS, Boundary), 0))
        self._timings: dict[int, _Timings] = {}
        self._tokens = Counter(prompt=0, completion=0)
        self._raw_checked = 0
        self._relayed = {}
        for stage in plan.stages:
            self.begin(stage)
            if stage.heavy:
                self.begin(Stage(name="heavy-alone", role="alone", concurrency=1))
            if stage.role in ("baseline", "ramp"):
                self.begin(Stage(name=f"confirm-{stage.concurrency}", role="confirm", concurrency=stage.concurrency))
        self._progress = progress

    def begin(self, stage: Stage) -> None:
        self._timings.setdefault(stage.concurrency, _Timings())
        for family, outcome in product(dict.fromkeys(self._families), Outcome):
            self._responses.setdefault((stage.name, stage.concurrency, family, outcome), 0)

    def add(self, results: list[Result]) -> None:
        assert self._progress is not None
        for result in results:
            stage = self._progress.stages[result.stage - 1].stage
            self._responses[stage.name, stage.concurrency, self._families[result.case], result.outcome] += 1
            if result.symptoms:
                self._findings.update(zip(result.symptoms, result.boundaries, strict=True))
            tokens = result.completion_tokens or 0
            self._tokens["prompt"] += result.prompt_tokens or 0
            self._tokens["completion"] += tokens
            self._raw_checked += result.raw_checked
            if result.outcome is not Outcome.ERROR and result.outcome is not Outcome.ABORTED:
                timings = self._timings[stage.concurrency]
                timings.observe(2, result.duration)
                if result.ttft is not None:
                    timings.observe(0, result.ttft)
                    if tokens > 1:
                        timings.observe(1, (result.duration - result.ttft) / (tokens - 1))

    def relay(self, server: int, values: dict[str, float]) -> None:
        self._relayed[server] = values

    def linger(self, announce: Callable[[str], None], until: Callable[[], bool]) -> None:
        """Stays up until everyone who has been scraping has the final counts, or is overdue, or `until` holds."""
        since = time.monotonic()
        if self._scrapers.awaited(since, since):
            announce("Waiting for the last scrape of the metrics. Ctrl-C skips it.")
        while self._scrapers.awaited(since, time.monotonic()) and not until():
            time.sleep(0.05)

    def collect(self) -> Iterator[Metric]:
        if self._progress is None:
            return
        run = self._progress.plan.run_id
        yield from self._counters(run)
        yield from self._histograms(run)
        yield from self._gauges(run, self._progress)

    def _counters(self, run: str) -> Iterator[Metric]:
        def counter(name: str, text: str, labels: list[str], rows: Iterable[tuple[Iterable[object], int]]) -> Metric:
            family = CounterMetricFamily(f"toolsoak_{name}", text, labels=["run", *labels])
            for values, count in rows:
                family.add_metric([run, *map(str, values)], count)
            return family

        labels = ["stage", "concurrency", "family", "outcome"]
        yield counter("responses", "Requests by how they ended.", labels, self._responses.items())
        yield counter("findings", "Findings in responses.", ["symptom", "boundary"], self._findings.items())
        yield counter("tokens", "Tokens by the server's count.", ["kind"], (([k], n) for k, n in self._tokens.items()))
        yield counter("raw_checked", "Responses whose raw text was checked.", [], [((), self._raw_checked)])

    def _histograms(self, run: str) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in _BUCKETS), "+Inf"]
        for which, (name, text) in enumerate(_HISTOGRAMS.items()):
            family = HistogramMetricFamily(f"toolsoak_{name}", text, labels=["run", "concurrency"])
            for level, timings in self._timings.items():
                buckets = list(zip(bounds, accumulate(timings.counts[which]), strict=True))
                family.add_metric([run, str(level)], buckets, timings.sums[which])
            yield family

    def _gauges(self, run: str, progress: Progress) -> Iterator[Metric]:
        def gauge(name: str, text: str, *rows: tuple[dict[str, str], float | None]) -> Metric:
            family = GaugeMetricFamily(f"toolsoak_{name}", text)
            for labels, value in rows:
                if value is not None:
                    family.add_sample(family.name, {"run": run, **labels}, value)
            return family

        plan, current = progress.plan, progress.current
        server = plan.servers[0]
        info = {"model": server.model, "server_version": server.version or "unknown", "toolsoak_version": __version__}
        baseline = next((tally for tally in progress.stages if tally.stage.role == "baseline"), None)
        yield gauge("run_info", "What is being tested.", ({k: visible(v)[:200] for k, v in info.items()}, 1))
        yield gauge("start_timestamp_seconds", "When the run began.", ({}, plan.started_at))
        verdicts = (({"verdict": verdict}, verdict == progress.verdict) for verdict in VERDICTS)
        yield gauge("verdict", "1 for the verdict so far, which is provisional until the run ends.", *verdicts)
        yield gauge("onset_concurrency", "The level from which faults rise; 0 for none.", ({}, progress.onset or 0))
        yield gauge(
            "baseline_corruption_ratio", "At concurrency 1.", ({}, baseline.corruption_rate if baseline else None)
        )
        yield gauge("target_concurrency", "The stage's level.", ({}, current.stage.concurrency if current else 0))
        yield gauge("actual_concurrency", "Users with a request in flight.", ({}, progress.in_flight))
        stages = (({"stage": tally.stage.name}, tally is current) for tally in progress.stages)
        yield gauge("stage_active", "1 while a stage runs.", *stages)
        yield gauge("workers", "Workers that take part.", ({}, len(progress.workers)))
        cpus = (({"worker": str(number)}, cpu) for number, cpu in enumerate(progress.workers.values(), 1))
        yield gauge("worker_cpu_ratio", "The share of a core that a worker uses.", *cpus)
        yield gauge("last_progress_timestamp_seconds", "When a result came in or a stage began.", ({}, progress.moved))

    def _server_text(self) -> bytes:
        """The target's own series under their own names, for a Prometheus that cannot reach it."""
        lines = []
        for name, key in SERIES.items():
            samples = [f'{name}{{server="{at + 1}"}} {got[key]}\n' for at, got in self._relayed.items() if key in got]
            if samples:
                lines += [f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n", *samples]
        return "".join(lines).encode()
