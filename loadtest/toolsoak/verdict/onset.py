"""Does a rate rise with load, from which level, and did the rerun bear that out?"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from toolsoak.plan import Stage

from . import stats
from .figures import rate_of
from .rows import CORRUPT, Kind, Mask, Rows
from .stats import Sample, pooled
from .summary import Rise

#: The 1% budget for false alarms about one kind of fault, and how it is split. Bonferroni splits each part further.
BUDGET = 0.01
POOLED, SLICES, TIME = 0.7 * BUDGET, 0.2 * BUDGET, 0.1 * BUDGET
_SUSPICIOUS = 0.05


class Scope(NamedTuple):
    """The rows that one series of cuts looks at."""

    variable: str | None
    value: str | None
    chosen: Mask
    alpha: float


class Cut(NamedTuple):
    kind: Kind
    scope: Scope
    below: int
    level: int
    low: Sample
    high: Sample
    p: float
    alpha: float

    @property
    def significant(self) -> bool:
        return self.p < self.alpha


def first_visits(stages: list[Stage]) -> list[Stage]:
    """The baseline and the ramp, without the levels that it comes back to."""
    visits: dict[int, Stage] = {}
    for stage in stages:
        if stage.role in ("baseline", "ramp"):
            visits.setdefault(stage.concurrency, stage)
    return list(visits.values())


def _scopes(rows: Rows, stages: list[Stage]) -> Iterator[Scope]:
    light = ~rows.heavy
    yield Scope(None, None, light, POOLED)
    share = SLICES / (sum(len(variable.values) for variable in rows.variables.values()) + 1)
    for name, variable in rows.variables.items():
        for code, value in enumerate(variable.values):
            yield Scope(name, value, light & (variable.codes == code), share / 2)
    # Heavy cases can be compared between levels once they have also run alone.
    if alone := next((stage for stage in stages if stage.role == "alone"), None):
        yield Scope("heavy", "yes", np.isin(rows.case, list(alone.mix or ())), SLICES / 2)


def best_cut(rows: Rows, stages: list[Stage], kind: Kind) -> Cut | None:
    """The cut that is furthest inside its share of the budget."""
    events, counted = rows.end == kind.end, rows.among(kind.among)
    if not events.any():
        return None
    compared = [*first_visits(stages), *(stage for stage in stages if stage.role == "alone")]
    cuts = []
    for scope in _scopes(rows, stages):
        trials = counted & scope.chosen
        if not (events & trials).any():
            continue
        by_level = defaultdict(list)
        for stage in compared:
            if (sample := rows.sample(rows.span(stage.number), events, trials)).trials:
                by_level[stage.concurrency].append(sample)
        levels = sorted(by_level)
        samples = [pooled(by_level[level]) for level in levels]
        for at in range(1, len(levels)):
            low, high, alpha = pooled(samples[:at]), pooled(samples[at:]), scope.alpha / (len(levels) - 1)
            cuts.append(Cut(kind, scope, levels[at - 1], levels[at], low, high, kind.test(low, high), alpha))
    # Where p-values underflow, the larger difference wins.
    return min(cuts, key=lambda cut: (cut.p / cut.alpha, cut.low.rate - cut.high.rate), default=None)


def worth_confirming(cut: Cut) -> bool:
    """Corruption fails the run anyway, so a mere hint of a rise is worth fresh samples."""
    return cut.significant or (cut.kind is CORRUPT and cut.p < _SUSPICIOUS and cut.scope.variable != "heavy")


def rise(rows: Rows, stages: list[Stage], cut: Cut) -> Rise | None:
    """What the stages after the ramp say about a cut; None if there is no rise to speak of."""
    if not worth_confirming(cut):
        return None
    events, trials = rows.end == cut.kind.end, rows.among(cut.kind.among) & cut.scope.chosen
    ramp = first_visits(stages)
    first_faulty = min((stage.number for stage in ramp if stage.concurrency >= cut.level), default=0)
    later = [stage for stage in stages if stage.number > first_faulty and stage not in ramp and stage.role != "soak"]

    def sample(chosen: list[Stage]) -> Sample:
        return pooled(rows.sample(rows.span(stage.number), events, trials) for stage in chosen)

    low_again = sample([stage for stage in later if stage.concurrency < cut.level])
    high_again = sample([stage for stage in later if stage.concurrency >= cut.level])
    at_onset = sample([stage for stage in ramp if stage.concurrency == cut.level])
    high = pooled([cut.high, high_again])
    gone_again = stats.fisher(low_again, high) < 0.01
    got_worse = stats.fisher(cut.low, low_again)
    p = cut.p if cut.significant else cut.kind.test(pooled([cut.low, low_again]), high)
    if cut.scope.variable == "heavy":  # its low side was run after the load
        cause = "load"
    elif not low_again.trials:
        cause = "unconfirmed"
    elif got_worse < (0.001 if gone_again else 0.05):
        cause = "persistent"
    elif stats.fisher(high_again, at_onset) < 0.005 and stats.fisher(low_again, high_again) > 0.05:
        cause = "episode"
    else:
        cause = "load" if gone_again or not low_again.events else "unconfirmed"
    if p >= cut.alpha and cause != "persistent":
        return None
    order = np.flatnonzero(trials)
    return Rise(
        kind=cut.kind.name,
        level=cut.level,
        below=cut.below,
        variable=cut.scope.variable,
        value=cut.scope.value,
        low=rate_of(cut.low),
        high=rate_of(cut.high),
        p=p,
        cause=cause,  # type: ignore[arg-type]
        since=round(float(rows.start[order[stats.change_point(events[order])]]), 3),
    )


def smallest_rise(rows: Rows, stages: list[Stage], kind: Kind) -> float | None:
    """The rate at the top level that would have shown as a rise half of the time."""
    ramp = sorted(first_visits(stages), key=lambda stage: stage.concurrency)
    events, trials = rows.end == kind.end, rows.among(kind.among) & ~rows.heavy
    samples = [rows.sample(rows.span(stage.number), events, trials) for stage in ramp]
    if len(samples) < 2:
        return None
    low, size = pooled(samples[:-1]), samples[-1].trials
    counts = np.unique(np.geomspace(1, max(size, 1), 200).astype(int)).tolist()
    seen = (n for n in counts if kind.test(low, Sample(n, size, n)) < POOLED / (len(samples) - 1))
    return next((count / size for count in seen), None)
