"""Does a rate change with time at one level: in the soak, or after the load?"""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from typing import Literal

import numpy as np

from toolsoak.plan import Stage

from . import stats
from .figures import rate_of, window
from .onset import TIME, first_visits
from .rows import Kind, Rows
from .stats import Sample, pooled
from .summary import Shift, Window

_MIN_WINDOWS, _MAX_WINDOW_SECONDS = 20, 300


def _spans(rows: Rows, soak: Stage) -> list[tuple[slice, float, float]]:
    span = rows.span(soak.number)
    starts = rows.start[span]
    if len(starts) < 2:
        return []
    count = max(_MIN_WINDOWS, round((starts[-1] - starts[0]) / _MAX_WINDOW_SECONDS))
    edges = np.linspace(starts[0], starts[-1], count + 1)
    at = [*(span.start + np.searchsorted(starts, edges[:-1])).tolist(), span.stop]
    return [
        (slice(*pair), float(edge), float(edges[1] - edges[0])) for pair, edge in zip(pairwise(at), edges, strict=False)
    ]


def windows(rows: Rows, stages: list[Stage]) -> list[Window]:
    soaks = (stage for stage in stages if stage.role == "soak")
    return [window(rows, span, round(at, 3), round(size, 3)) for soak in soaks for span, at, size in _spans(rows, soak)]


def shifts(rows: Rows, stages: list[Stage], kind: Kind) -> list[Shift]:
    if not (rows.end == kind.end).any():
        return []
    soaks = (stage for stage in stages if stage.role == "soak")
    in_soak = [shift for soak in soaks for shift in _in_soak(rows, soak, kind)]
    return [*in_soak, *(one for one in _returns(rows, stages, kind) if one.shape != "decay" or not in_soak)]


def _without(whole: Sample, part: Sample) -> Sample:
    return Sample(whole.events - part.events, whole.trials - part.trials, whole.spread - part.spread)


def _in_soak(rows: Rows, soak: Stage, kind: Kind) -> Iterator[Shift]:
    events, trials = rows.end == kind.end, rows.among(kind.among)
    spans = [span for span, _, _ in _spans(rows, soak)]
    samples = [rows.sample(span, events, trials) for span in spans]
    whole, alpha = pooled(samples), TIME / 2 / max(1, 2 * len(spans) - 1)
    if not whole.events:
        return

    def shift(first: int, last: int, lasting: bool) -> Shift:
        during = pooled(samples[first : last + 1])
        rest = _without(whole, during)
        # A window is coarse, so the start is the most likely one among the rows up to the end of the stretch.
        upto = slice(spans[0].start if lasting else spans[max(0, first - 1)].start, spans[last].stop)
        start = rows.start[upto][trials[upto]][stats.change_point(events[upto][trials[upto]])]
        return Shift(
            kind=kind.name,
            shape="decay" if lasting else "episode",
            start=round(float(start), 3),
            end=None if lasting else round(float(rows.start[upto][events[upto]][-1]), 3),
            during=rate_of(during),
            otherwise=rate_of(rest),
            decisive=kind.test(rest, during) < alpha,
        )

    befores = list(accumulate(samples[:-1], lambda a, b: pooled([a, b])))
    p, _, cut = min(
        (kind.test(one, _without(whole, one)), one.rate - _without(whole, one).rate, at)
        for at, one in enumerate(befores, 1)
    )
    tail = pooled(samples[(cut + len(samples)) // 2 :])
    if p < alpha and stats.fisher(befores[cut - 1], tail) < 0.01 and stats.fisher(samples[-1], tail) > 0.001:
        yield shift(cut, len(spans) - 1, lasting=True)
        return
    high = [stats.fisher(_without(whole, one), one) < alpha for one in samples]
    for is_high, group in groupby(range(len(spans)), key=high.__getitem__):
        if is_high:
            members = list(group)
            yield shift(members[0], members[-1], lasting=False)


def _returns(rows: Rows, stages: list[Stage], kind: Kind) -> Iterator[Shift]:
    """Each level that the run came back to, against its first visit."""
    events, trials = rows.end == kind.end, rows.among(kind.among) & ~rows.heavy
    first = {stage.concurrency: stage for stage in first_visits(stages)}
    returns = [s for s in stages if s.role in ("ramp", "soak", "recovery") and first.get(s.concurrency, s) is not s]
    for stage in returns:
        span = rows.span(stage.number)
        before = rows.sample(rows.span(first[stage.concurrency].number), events, trials)
        after = rows.sample(span, events, trials)
        if kind.test(before, after) < TIME / 2 / len(returns):
            start = round(float(rows.start[span][0]), 3)
            rates = {"during": rate_of(after), "otherwise": rate_of(before)}
            shape: Literal["decay", "after-load"] = "decay" if stage.role == "soak" else "after-load"
            yield Shift(kind=kind.name, shape=shape, start=start, end=None, decisive=True, **rates)
