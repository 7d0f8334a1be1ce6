"""A fault at one level alone, such as an odd batch size, which the larger stages above it would dilute."""

from typing import NamedTuple

from toolsoak.plan import Stage

from .onset import first_visits
from .rows import Kind, Rows
from .stats import Sample, pooled

_WORTH_A_RERUN, _BORNE_OUT = 0.01, 0.002


class Spike(NamedTuple):
    level: int
    first: Sample
    again: Sample
    others: Sample
    confirmed: bool  # by the rerun alone, since an episode on a healthy server looks just like the first visit


def spike(rows: Rows, stages: list[Stage], kind: Kind) -> Spike | None:
    """The loaded level that stands out most from all the others."""
    events, trials = rows.end == kind.end, rows.among(kind.among) & ~rows.heavy
    if not events.any():
        return None
    visits = {stage.concurrency: rows.sample(rows.span(stage.number), events, trials) for stage in first_visits(stages)}
    others = {level: pooled(one for other, one in visits.items() if other != level) for level in visits if level > 1}
    p, level = min(((kind.test(rest, visits[level]), level) for level, rest in others.items()), default=(1.0, 1))
    if p >= _WORTH_A_RERUN:
        return None
    reruns = (stage for stage in stages if stage.role == "confirm" and stage.concurrency == level and not stage.mix)
    again = pooled(rows.sample(rows.span(stage.number), events, trials) for stage in reruns)
    return Spike(level, visits[level], again, others[level], kind.test(others[level], again) < _BORNE_OUT)
