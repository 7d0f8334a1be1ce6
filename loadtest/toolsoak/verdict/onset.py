"""Does a rate rise with load, from which level, and did the rerun bear that out?"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from toolsoak.plan import VARIABLES, Stage

from . import stats
from .concentration import concentration
from .figures import rate_of
from .rows import CORRUPT, Kind, Mask, Rows
from .stats import Sample, pooled
from .summary import Rise

#: The 1% budget for false alarms about one kind of fault, and how it is split. Bonferroni splits each part further.
BUDGET = 0.01
POOLED, SLICES, TIME = 0.7 * BUDGET, 0.2 * BUDGET, 0.1 * BUDGET
#: A p-value under these proves nothing, but is worth fresh samples.
_HINT, _HINT_IN_A_SLICE = 0.1, 0.25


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
    """The baseline, the ramp and the soak, without the levels that they come back to."""
    visits: dict[int, Stage] = {}
    for stage in stages:
        if stage.role in ("baseline", "ramp", "soak"):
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


def _cuts(rows: Rows, stages: list[Stage], kind: Kind, scope: Scope) -> list[Cut]:
    events, trials = rows.end == kind.end, rows.among(kind.among) & scope.chosen
    if not (events & trials).any():
        return []
    by_level = defaultdict(list)
    for stage in (*first_visits(stages), *(stage for stage in stages if stage.role == "alone")):
        if (sample := rows.sample(rows.span(stage.number), events, trials)).trials:
            by_level[stage.concurrency].append(sample)
    levels = sorted(by_level)
    samples, cuts = [pooled(by_level[level]) for level in levels], []
    for at in range(1, len(levels)):
        # Heavy cases ran alone after the ramp, so for the cuts within the ramp that stage is a rerun.
        first = int(scope.variable == "heavy" and at > 1)
        low, high, alpha = pooled(samples[first:at]), pooled(samples[at:]), scope.alpha / (len(levels) - 1)
        cuts.append(Cut(kind, scope, levels[at - 1], levels[at], low, high, kind.test(low, high), alpha))
    return cuts


def suspects(rows: Rows, stages: list[Stage], kind: Kind) -> list[Cut]:
    """The cut furthest inside its share of the budget; or else the best hints, overall and in the worst slice."""
    if not (rows.end == kind.end).any():
        return []
    cuts = [cut for scope in _scopes(rows, stages) for cut in _cuts(rows, stages, kind, scope)]
    cuts.sort(key=lambda cut: (cut.p / cut.alpha, cut.low.rate - cut.high.rate))  # p-values may underflow
    if cuts and cuts[0].significant:
        return cuts[:1]
    overall = [cut for cut in cuts if cut.scope.variable is None and cut.p < _HINT]
    worst = [(one.variable, one.value) for one in concentration(rows, kind) if one.variable in VARIABLES][:1]
    sliced = [cut for cut in cuts if cut.scope[:2] in worst and cut.p < _HINT_IN_A_SLICE]
    return overall[:1] + sliced[:1]


class Review(NamedTuple):
    """A cut in the light of the stages after the ramp."""

    rise: Rise
    shown: bool
    evidence: float  # the p-value on all the samples, as a multiple of what it must stay under


def one_level_down(rows: Rows, stages: list[Stage], cut: Cut) -> Cut | None:
    """Chance can put a cut one level too high, and its rerun then looks like a persistent fault."""
    if _review(rows, stages, cut).rise.cause != "persistent":
        return None
    cuts = _cuts(rows, stages, cut.kind, cut.scope)
    return next((one for one in cuts if one.level == cut.below and one.high.events > cut.high.events), None)


def rise(rows: Rows, stages: list[Stage], kind: Kind) -> Rise | None:
    """The rise that the ramp and the stages after it show best, if any."""
    rerun, shown = {stage.concurrency for stage in stages if stage.role == "confirm"}, []
    for suspect in suspects(rows, stages, kind):
        first = _review(rows, stages, suspect)
        cuts = _cuts(rows, stages, kind, suspect.scope)
        if first.rise.cause == "persistent" and first.shown:  # only a rerun of its own can overturn that
            cuts = [cut for cut in cuts if cut.below in rerun]
        others = (_review(rows, stages, cut) for cut in cuts if cut.level != suspect.level)
        shown += [one for one in (first, *others) if one.shown and (one is first or one.rise.cause == "load")]
    best = min(shown, key=lambda one: (one.rise.cause != "load", one.evidence), default=None)
    return best.rise if best else None


def _review(rows: Rows, stages: list[Stage], cut: Cut) -> Review:
    scope, ramp = cut.scope, first_visits(stages)
    events, trials = rows.end == cut.kind.end, rows.among(cut.kind.among) & scope.chosen
    first_faulty = min((stage.number for stage in ramp if stage.concurrency >= cut.level), default=0)
    later = [
        stage
        for stage in stages[first_faulty:]
        if stage not in ramp and stage.role != "soak" and stage.tags in ({}, {scope.variable: scope.value})
    ]

    def sample(chosen: list[Stage]) -> Sample:
        return pooled(rows.sample(rows.span(stage.number), events, trials) for stage in chosen)

    low_again = sample([stage for stage in later if stage.concurrency < cut.level])
    high_again = sample([stage for stage in later if stage.concurrency >= cut.level])
    at_onset = sample([stage for stage in ramp if stage.concurrency == cut.level])
    low, high = pooled([cut.low, low_again]), pooled([cut.high, high_again])
    gone_again = stats.clustered(low_again, high) < (0.001 if low_again.events else 0.02)
    not_back = stats.fisher(high_again, at_onset) < (0.005 if high_again.events else 0.05)
    test, alpha = cut.kind.test, cut.alpha
    if scope.variable == "heavy" and cut.below == 1:  # its low side was run after the load
        cause, low = "load", cut.low
    elif not low_again.trials:
        cause = "unconfirmed"
    elif stats.clustered(cut.low, low_again) < (0.001 if gone_again else 0.05):
        cause, low, high = "persistent", cut.low, pooled([high, low_again])
        if cut.kind is CORRUPT and not (scope.variable or low.events):  # the run has failed, whatever this says
            test, alpha = stats.clustered, BUDGET
    elif not_back and stats.fisher(low_again, high_again) > 0.05:
        cause = "episode"
    else:
        cause = "load" if gone_again else "unconfirmed"
    p, order = test(low, high), np.flatnonzero(trials)
    found = Rise(
        kind=cut.kind.name,
        level=cut.level,
        below=cut.below,
        variable=scope.variable,
        value=scope.value,
        low=rate_of(cut.low if cut.significant else low),
        high=rate_of(cut.high if cut.significant else high),
        p=cut.p if cut.significant else p,
        cause=cause,  # type: ignore[arg-type]
        since=round(float(rows.start[order[stats.change_point(events[order])]]), 3),
    )
    return Review(found, found.p < alpha, p / alpha)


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
