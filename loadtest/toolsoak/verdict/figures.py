"""Counts, rates, latencies and the concurrency that was really held. Nothing here decides anything."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolsoak.store.reader import Run, StageLog
from toolsoak_validators import SYMPTOMS, Outcome

from . import stats
from .rows import JUDGED, End, Rows
from .summary import Rate, Slice, Spread, StageSummary, Summary, SymptomCount, Window

SATURATED_CPU, SATURATED_LAG, SATURATED_SECONDS = 0.9, 0.1, 5.0


def rate(events: int, trials: int) -> Rate:
    share = events / trials if trials else None
    return Rate(events, trials, share, stats.lower(events, trials, 0.05), stats.upper(events, trials, 0.05))


def rate_of(sample: stats.Sample) -> Rate:
    return rate(sample.events, sample.trials)


def tally(ends: NDArray[np.int8]) -> list[int]:
    return [int(count) for count in np.bincount(ends, minlength=len(End))]


def _outcomes(counts: list[int]) -> dict[str, int]:
    named: Counter[str] = Counter()
    for end in End:
        named[end.outcome.value] += counts[end]
    return dict(+named)


def _faults(counts: list[int]) -> tuple[int, Rate, Rate, int]:
    """Requests, corruption, mismatches and errors."""
    judged = sum(counts[end] for end in JUDGED)
    errors = sum(counts[End.SERVER_ERROR :])
    return sum(counts), rate(counts[End.CORRUPT], judged), rate(counts[End.MISMATCH], judged), errors


def window(rows: Rows, span: slice, start: float, seconds: float) -> Window:
    return Window(start, seconds, *_faults(tally(rows.end[span])))


def _spread(seconds: NDArray[Any]) -> Spread | None:
    seconds = seconds[np.isfinite(seconds)]
    if not len(seconds):
        return None
    return Spread(*(round(float(one), 6) for one in (seconds.mean(), *np.percentile(seconds, [50, 95, 99]))))


def _concurrency(rows: Rows, span: slice, level: int) -> tuple[float, int]:
    """The mean in flight from when the level could be reached until the last case began, and the peak."""
    starts, ends = rows.start[span], rows.start[span] + rows.duration[span]
    if not len(starts):
        return 0.0, 0
    peak = int((np.arange(1, len(starts) + 1) - np.searchsorted(np.sort(ends), starts + 1e-6)).max())
    first, last = starts[min(level, len(starts)) - 1], starts[rows.turn[span] == 0].max(initial=starts[0])
    if last <= first:
        return float(peak), peak
    return round(float((np.clip(ends, first, last) - np.clip(starts, first, last)).sum() / (last - first)), 2), peak


def stage_summary(run: Run, rows: Rows, log: StageLog) -> StageSummary:
    stage, span = log.stage, rows.span(log.stage.number)
    counts = tally(rows.end[span])
    requests, corruption, mismatch, _ = _faults(counts)
    start = log.started - run.plan.started_at
    last = float((rows.start[span] + rows.duration[span]).max(initial=start))
    seconds = max(last - float(rows.start[span].min(initial=last)), 1e-6)
    whole = rows.end[span] <= End.TRUNCATED
    ttft, duration, tokens = rows.ttft[span][whole], rows.duration[span][whole], rows.completion_tokens[span][whole]
    achieved, peak = _concurrency(rows, span, stage.concurrency)
    ended = log.ended
    busy = ended is not None and (ended.cpu > SATURATED_CPU or ended.lag > SATURATED_LAG)
    return StageSummary(
        name=stage.name,
        role=stage.role,
        concurrency=stage.concurrency,
        requests=requests,
        outcomes=_outcomes(counts),
        lost=max(0, log.issued - requests),
        judged=corruption.trials,
        corruption=corruption,
        mismatch=mismatch,
        raw_checked=int(rows.raw_checked[span].sum()),
        achieved_concurrency=achieved,
        peak_concurrency=peak,
        start=round(start, 3),
        seconds=round(last - start, 3),
        requests_per_second=round(requests / seconds, 3),
        goodput=round(counts[End.CLEAN] / seconds, 3),
        output_tokens_per_second=round(float(np.nansum(rows.completion_tokens[span], dtype=np.float64)) / seconds, 1),
        ttft=_spread(ttft),
        time_per_output_token=_spread(((duration - ttft) / np.maximum(tokens - 1, 1))[tokens > 1]),
        duration=_spread(duration),
        generator_cpu=ended.cpu if ended else None,
        generator_saturated=busy and stage.concurrency > 1 and seconds >= SATURATED_SECONDS,
        tags=stage.tags,
    )


def _slices(rows: Rows) -> list[Slice]:
    found = []
    for name, variable in rows.variables.items():
        cells = np.bincount(
            variable.codes.astype(np.int32) * len(End) + rows.end, minlength=len(variable.values) * len(End)
        )
        for value, counts in zip(variable.values, cells.reshape(-1, len(End)).tolist(), strict=True):
            if sum(counts):
                found.append(Slice(name, value, *_faults(counts)))
    return found


def figures(run: Run, rows: Rows) -> Summary:
    """A summary with everything but the verdict."""
    plan, server = run.plan, run.plan.servers[0]
    stages = [stage_summary(run, rows, log) for log in run.stages]
    rank = list(Outcome).index
    symptoms = [SymptomCount(symptom, boundary, count) for (symptom, boundary), count in rows.findings.items()]
    return Summary(
        kind=plan.kind,
        run_id=plan.run_id,
        requests=len(rows),
        lost=sum(stage.lost for stage in stages),
        raw_checked=int(rows.raw_checked.sum()),
        outcomes=_outcomes(tally(rows.end)),
        started_at=datetime.fromtimestamp(plan.started_at, UTC).isoformat(timespec="seconds"),
        seconds=max((stage.start + stage.seconds for stage in stages), default=0.0),
        server={
            "urls": [one.api for one in plan.servers],
            "model": server.model,
            "version": server.version,
            "context_length": server.context_length,
            "raw_capture": server.raw,
        },
        stages=stages,
        symptoms=sorted(symptoms, key=lambda one: (rank(SYMPTOMS[one.symptom].outcome), -one.count, one.symptom)),
        slices=_slices(rows),
        notes=[*plan.notes, *(incident.text for incident in run.incidents if incident.kind == "note")],
    )
