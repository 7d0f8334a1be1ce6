"""What the report's charts show."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolsoak.target.server_metrics import SERIES
from toolsoak.text import percent
from toolsoak.verdict.assess import Assessment
from toolsoak.verdict.figures import rate
from toolsoak.verdict.rows import KINDS
from toolsoak.verdict.summary import Rate, StageSummary, Summary

from . import charts
from .charts import Band, Chart, Point, Series

_BINS, _RESPONSES_PER_BIN, _MAX_SAMPLES, _MAX_LABELS = 160, 25, 300, 12
Column = NDArray[Any]

#: Each kind of fault in a stage, over the same responses as in the verdict.
_RATES: dict[str, Callable[[StageSummary], Rate]] = {
    "corrupt": lambda stage: stage.corruption,
    "mismatch": lambda stage: stage.mismatch,
    "truncated": lambda stage: rate(cut := stage.outcomes.get("truncated", 0), stage.judged + cut),
    "error": lambda stage: rate(stage.outcomes.get("error", 0), stage.requests),
}


def first_visits(summary: Summary) -> list[StageSummary]:
    """The stages that make the curve: later visits would mix uptime into it."""
    first: dict[int, StageSummary] = {}
    for stage in summary.stages:
        if stage.role in ("baseline", "ramp"):
            first.setdefault(stage.concurrency, stage)
    return sorted(first.values(), key=lambda stage: stage.concurrency)


def _legend(summary: Summary, kind: str) -> tuple[str, str]:
    """A series' name and colour. Red is kept for corruption that happened."""
    return (kind, kind) if summary.outcomes.get(kind) else (f"{kind}: none seen", "series0")


def rate_by_level(summary: Summary, limit: float | None) -> Chart:
    curve = first_visits(summary)
    later = [stage for stage in summary.stages if stage not in curve and stage.role not in ("reference", "alone")]
    levels = sorted({stage.concurrency for stage in (*curve, *later)})
    kinds = [
        name for name, pick in _RATES.items() if name == "corrupt" or any(pick(s).events for s in (*curve, *later))
    ]
    leading = summary.rise.kind if summary.rise else "corrupt"

    def points(name: str, stages: list[StageSummary], shift: float) -> list[Point]:
        rates = ((levels.index(s.concurrency) + shift, _RATES[name](s), f"{name} in {s.name}") for s in stages)
        found = [charts.rate_point(*one) for one in rates]
        # Bars on every series would bury the one that decides. The others have their bounds in their tips.
        return found if name in ("corrupt", leading) else [point._replace(low=None, high=None) for point in found]

    series = [Series(*_legend(summary, name), points(name, curve, -0.05 * at)) for at, name in enumerate(kinds)]
    if len(levels) <= _MAX_LABELS and leading in kinds:
        shown = series[kinds.index(leading)].points
        shown[:] = [p._replace(label=percent(p.y) if p.y else f"<{percent(p.high)}") for p in shown]
    colour = _legend(summary, leading)[1]
    series.append(Series("level run again", colour, points(leading, later, 0.18), line=False))
    baseline = next((stage.corruption.rate for stage in curve if stage.role == "baseline"), None)
    marks = (("baseline", baseline), ("limit", limit))
    rules = [(value, f"{name} {percent(value)} corrupt") for name, value in marks if value is not None]
    title = "Fault rate by concurrency, with 95% bounds"
    return charts.by_level(title, levels, series, percent, (980, 250), rules, summary.onset_concurrency)


def timeline(assessment: Assessment) -> Iterator[Chart]:
    summary = assessment.summary
    bands = [Band(s.start, s.start + s.seconds, s.name, bool(s.corruption.events)) for s in summary.stages]
    steps = [Point(at, s.concurrency) for s in summary.stages for at in (s.start, s.start + s.seconds) if s.concurrency]
    held = [Series("the stage's level", "target", steps, dots=False)]
    plots: list[tuple[str, list[Series], Callable[[float], str]]] = [
        ("Fault rate", list(_faults(assessment)), percent),
        ("Concurrency", held + _server(assessment, _running, _waiting), charts.number),
        ("vLLM's KV cache", _server(assessment, _kv_cache), percent),
        ("vLLM's preemptions since the run began", _server(assessment, _preemptions), charts.number),
        ("vLLM's speculative tokens", _server(assessment, _acceptance), percent),
    ]
    for at, (title, series, label) in enumerate(plots):
        if at == 0 or any(point.y for one in series for point in one.points):
            yield charts.over_time(title, summary.seconds, series, bands, label)


def _faults(assessment: Assessment) -> Iterator[Series]:
    """Steps that never span two stages, so that a fault is not drawn into a stage that had none."""
    _, rows, summary = assessment
    for kind in KINDS:
        events = rows.end >= kind.end if kind.name == "error" else rows.end == kind.end
        if kind.name != "corrupt" and not events.any():
            continue
        trials, points = rows.among(kind.among), []
        for number, stage in enumerate(summary.stages, 1):
            span = rows.span(number)
            starts, hits = rows.start[span][trials[span]], events[span][trials[span]]
            room = int(_BINS * stage.seconds / max(summary.seconds, 1e-3))
            edges = np.linspace(0, len(hits), max(1, min(room, len(hits) // _RESPONSES_PER_BIN)) + 1).astype(int)
            for first, last in pairwise(edges) if len(hits) else ():
                begin = starts[first] if first else stage.start
                end = starts[last] if last < len(hits) else stage.start + stage.seconds
                points += [Point(float(at), float(hits[first:last].mean())) for at in (begin, end)]
        yield Series(*_legend(summary, kind.name), points, dots=False)


# Each of these takes a server's samples in groups, one for each point, and gives a name and the points' values.
Samples = dict[str, Column]
Reading = Callable[[Samples, Column], tuple[str, Column]]


def _running(samples: Samples, groups: Column) -> tuple[str, Column]:
    return "running in vLLM", np.fmax.reduceat(samples["running"], groups)


def _waiting(samples: Samples, groups: Column) -> tuple[str, Column]:
    return "waiting in vLLM", np.fmax.reduceat(samples["waiting"], groups)


def _kv_cache(samples: Samples, groups: Column) -> tuple[str, Column]:
    return "in use", np.fmax.reduceat(samples["kv_cache"], groups)


def _growth(counter: Column, groups: Column) -> Column:
    """How much a counter grew in each group. One that falls has been reset by a restart."""
    change = np.diff(counter, prepend=counter[:1])
    return np.add.reduceat(np.nan_to_num(np.where(change < 0, counter, change)), groups)


def _preemptions(samples: Samples, groups: Column) -> tuple[str, Column]:
    return "preemptions", _growth(samples["preemptions"], groups).cumsum()


def _acceptance(samples: Samples, groups: Column) -> tuple[str, Column]:
    drafted = _growth(samples["draft_tokens"], groups)
    return "accepted", _growth(samples["accepted_tokens"], groups) / np.where(drafted > 0, drafted, np.nan)


def _server(assessment: Assessment, *readings: Reading) -> list[Series]:
    run, series = assessment.run, list[Series]()
    for server in range(len(run.plan.servers)):
        if not (taken := [one for one in run.samples if one.server == server]):
            continue
        samples = {key: np.array([one.values.get(key, np.nan) for one in taken]) for key in SERIES.values()}
        groups = np.arange(0, len(taken), -(-len(taken) // _MAX_SAMPLES))
        for reading in readings:
            name, values = reading(samples, groups)
            times = (taken[at].at - run.plan.started_at for at in groups)
            points = [Point(at, float(value)) for at, value in zip(times, values, strict=True) if np.isfinite(value)]
            name += f", server {server + 1}" if len(run.plan.servers) > 1 else ""
            series.append(Series(name, f"series{len(series) % 4}", points, dots=False))
    return series


def capacity(summary: Summary) -> Iterator[Chart]:
    if len(stages := first_visits(summary)) < 2:
        return
    levels = [stage.concurrency for stage in stages]

    def line(name: str, colour: int, values: list[float | None]) -> Series:
        points = [Point(at, v, tip=f"{name}: {charts.number(v)}") for at, v in enumerate(values) if v is not None]
        return Series(name, f"series{colour}", points)

    rates = [line("all", 0, [s.requests_per_second for s in stages]), line("clean", 2, [s.goodput for s in stages])]
    yield charts.by_level("Responses a second", levels, rates)
    spreads = {
        "Time to first token, ms": [stage.ttft for stage in stages],
        "Time per output token, ms": [stage.time_per_output_token for stage in stages],
        "Duration, ms": [stage.duration for stage in stages],
    }
    for title, values in spreads.items():
        if any(values):
            median = line("median", 0, [one.p50 * 1000 if one else None for one in values])
            tail = line("99th percentile", 1, [one.p99 * 1000 if one else None for one in values])
            yield charts.by_level(title, levels, [median, tail])
