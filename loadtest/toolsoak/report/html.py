"""report.html: one file that needs no network and runs no script."""

import shlex
from collections.abc import Callable, Iterator

import numpy as np

from toolsoak.text import percent
from toolsoak.verdict.assess import Assessment
from toolsoak.verdict.figures import rate
from toolsoak.verdict.rows import JUDGED, End
from toolsoak.verdict.summary import Rate, StageSummary, Summary

from . import charts, tables
from .charts import Chart, Point, Series
from .examples import Example
from .pages import render

_BINS, _MAX_SAMPLES = 120, 400


def level_rates(stages: list[StageSummary], pick: Callable[[StageSummary], Rate]) -> dict[int, Rate]:
    """The rate at each level, over the stages that ran there."""
    found = {}
    for level in sorted({stage.concurrency for stage in stages}):
        rates = [pick(stage) for stage in stages if stage.concurrency == level]
        found[level] = rate(sum(one.events for one in rates), sum(one.trials for one in rates))
    return found


def first_stages(summary: Summary) -> list[StageSummary]:
    """The stages that make the curve: later visits would mix uptime into it."""
    first: dict[int, StageSummary] = {}
    for stage in summary.stages:
        if stage.role in ("baseline", "ramp"):
            first.setdefault(stage.concurrency, stage)
    return sorted(first.values(), key=lambda stage: stage.concurrency) or summary.stages


def _rate_chart(summary: Summary) -> Chart:
    stages = first_stages(summary)
    corrupt, mismatch = level_rates(stages, lambda s: s.corruption), level_rates(stages, lambda s: s.mismatch)
    levels = list(corrupt)

    def series(name: str, rates: dict[int, Rate], shift: float) -> Series:
        points = [charts.rate_point(at + shift, one, f"{name} at {n}") for at, (n, one) in enumerate(rates.items())]
        return Series(name, name, points)

    shown = [series("corrupt", corrupt, 0)]
    if any(one.events for one in mismatch.values()):
        shown.append(series("mismatch", mismatch, 0.06))
    baseline = corrupt[1].rate if 1 in corrupt else None
    rules = [] if baseline is None else [(baseline, f"baseline {percent(baseline)}")]
    title = "Share of judged responses, with 95% bounds"
    return charts.by_level(title, levels, shown, percent, (980, 300), rules, summary.onset_concurrency)


def _timeline(assessment: Assessment) -> Iterator[Chart]:
    run, rows, summary = assessment
    bands = [(stage.start, stage.start + stage.seconds, stage.name) for stage in summary.stages]
    edges = np.linspace(0, max(summary.seconds, 1e-3), max(2, min(_BINS, len(rows) // 20)) + 1)
    middles, judged = (edges[:-1] + edges[1:]) / 2, np.histogram(rows.start[rows.among(JUDGED)], edges)[0]
    everything = np.histogram(rows.start, edges)[0]
    kinds = (("corrupt", rows.end == End.CORRUPT, judged), ("mismatch", rows.end == End.MISMATCH, judged))
    lines = []
    for name, chosen, trials in (*kinds, ("error", rows.end >= End.SERVER_ERROR, everything)):
        if name == "corrupt" or chosen.any():
            counts = np.histogram(rows.start[chosen], edges)[0]
            points = [Point(x, k / n) for x, k, n in zip(middles, counts, trials, strict=True) if n]
            lines.append(Series(name, name, points, dots=False))
    yield charts.over_time("Faults over time", summary.seconds, lines, bands, percent)
    groups = {
        "The server's requests": {"running": "running", "waiting": "waiting"},
        "The server's KV cache in use": {"kv_cache": "in use"},
        "The server's preemptions since the run began": {"preemptions": "preemptions"},
        "Speculative tokens since the run began": {"draft_tokens": "drafted", "accepted_tokens": "accepted"},
    }
    for title, names in groups.items():
        lines = []
        for server in range(len(run.plan.servers)):
            samples = [one for one in run.samples if one.server == server]
            samples = samples[:: max(1, len(samples) // _MAX_SAMPLES)]
            for key, name in names.items():
                pairs = [(one.at - run.plan.started_at, one.values[key]) for one in samples if key in one.values]
                base = pairs[0][1] if pairs and "since" in title else 0
                points = [Point(min(max(at, 0), summary.seconds), max(0, value - base)) for at, value in pairs]
                label = name if len(run.plan.servers) == 1 else f"{name}, server {server + 1}"
                lines.append(Series(label, f"series{len(lines) % 4}", points, dots=False))
        if any(point.y for line in lines for point in line.points):
            label_of = percent if "kv_cache" in names else charts.number
            yield charts.over_time(title, summary.seconds, lines, bands, label_of, (980, 160))


def _capacity(summary: Summary) -> Iterator[Chart]:
    stages = list({stage.concurrency: stage for stage in first_stages(summary)}.values())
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
        median = line("median", 0, [one.p50 * 1000 if one else None for one in values])
        tail = line("99th percentile", 1, [one.p99 * 1000 if one else None for one in values])
        yield charts.by_level(title, levels, [median, tail])


def replay_command(assessment: Assessment, example: Example) -> str:
    plan = assessment.run.plan
    key = ["--api-key-env", plan.settings.api_key_env] if plan.settings.api_key_env else []
    return shlex.join(["toolsoak", "reproduce", str(assessment.run.path), "--id", str(example.exchange.id), *key])


def page(assessment: Assessment, examples: list[Example]) -> str:
    summary = assessment.summary
    several = len({stage.concurrency for stage in summary.stages}) > 1 and summary.kind == "run"
    return render(
        "report.html",
        summary=summary,
        plan=assessment.run.plan,
        tables=tables,
        rate_chart=_rate_chart(summary) if summary.stages and summary.kind == "run" else None,
        timeline=list(_timeline(assessment)) if summary.requests else [],
        capacity=list(_capacity(summary)) if several else [],
        variables=list(dict.fromkeys(one.variable for one in summary.slices)),
        examples=[(example, replay_command(assessment, example)) for example in examples],
    )
