"""The stages that a run needs, after its ramp, to settle what the ramp suggests."""

import math
from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np

from toolsoak.plan import VARIABLES, Plan, Stage, schedule
from toolsoak.store.reader import Run

from . import onset, stats
from .rows import CORRUPT, KINDS, MISMATCH, TRUNCATED, Rows
from .spike import spike

_EVENTS_TO_CONFIRM = 8
_MAX_GROWTH = {True: 5, False: 2}  # of a confirm stage over a ramp stage, for a significant cut and for a hint
_ALONE_SECONDS = 600
_STANDS_OUT = 0.01


def confirmation(run: Run, rows: Rows) -> list[Stage]:
    """The stages to run next; none once all is settled.

    A ramp confounds load with uptime, so the level below an onset is run again, and then the onset.
    """
    plan, stages = run.plan, [log.stage for log in run.stages]
    if any(stage.role == "alone" for stage in stages):
        return []
    by_kind = [cuts for kind in KINDS if (cuts := onset.suspects(rows, stages, kind))]
    cuts = max(by_kind, key=lambda cuts: cuts[0].significant, default=[])
    if pending := [stage for cut in cuts for stage in _reruns(plan, stages, cut)]:
        return pending
    lower = filter(None, (onset.one_level_down(rows, stages, cut) for cut in cuts))
    if pending := [stage for cut in lower for stage in _reruns(plan, stages, cut)]:
        return pending
    if cuts and cuts[0].significant:
        return []
    odd = filter(None, (spike(rows, stages, kind) for kind in (MISMATCH, TRUNCATED)))
    return _not_run([_again(plan, one.level, 0) for one in odd][:1], stages) or list(_heavy_alone(plan, rows))


def _not_run(wanted: list[Stage], stages: list[Stage]) -> list[Stage]:
    return [stage for stage in wanted if all(stage.name != ran.name for ran in stages)]


def _reruns(plan: Plan, stages: list[Stage], cut: onset.Cut) -> list[Stage]:
    """The confirm stages for a cut that have not run yet."""
    variable, value = cut.scope.variable or "", cut.scope.value or ""
    if variable in VARIABLES and not cut.significant:
        # A rare slice has too few samples at low load to prove a rise, so this stage draws nothing else.
        stage = _again(plan, cut.below, 0)
        inside = (at for at, case in enumerate(plan.cases) if not case.heavy and case.variables()[variable] == value)
        stage.name, stage.tags = f"{stage.name}-{variable}", {variable: value}
        stage.mix = {at: plan.cases[at].weight for at in inside}
        reruns = [stage]
    else:  # with enough requests that a fault at the loaded rate could hardly be missed
        needed = _EVENTS_TO_CONFIRM / (cut.high.rate * float(np.mean(cut.scope.chosen)))
        reruns = [_again(plan, level, needed, _MAX_GROWTH[cut.significant]) for level in (cut.below, cut.level)]
    return _not_run(reruns, stages)


def _again(plan: Plan, level: int, needed: float, growth: int = 1) -> Stage:
    model = next(stage for stage in plan.stages if stage.concurrency == level and stage.role != "reference")
    if model.role == "soak":
        model = schedule.sized(model.name, model.role, level, plan.settings, plan.cases)
    stage = msgspec.structs.replace(model, name=f"confirm-{level}", role="confirm", heavy=False)
    if stage.requests and not plan.settings.requests:
        stage.requests = min(max(stage.requests, math.ceil(needed)), growth * stage.requests)
    elif stage.duration and plan.settings.budget:
        stage.duration = min(stage.duration, (plan.settings.budget - (plan.settings.soak or 0)) * 0.04)
    return stage


def _heavy_alone(plan: Plan, rows: Rows) -> Iterator[Stage]:
    """Heavy cases have no baseline, so those that failed are now run alone."""
    for kind in (CORRUPT, MISMATCH, TRUNCATED):
        events, counted = rows.end == kind.end, rows.among(kind.among)
        light, heavy = (rows.sample(slice(None), events, counted & side) for side in (~rows.heavy, rows.heavy))
        if heavy.events and (kind is CORRUPT or stats.fisher(light, heavy) < _STANDS_OUT):
            failed = rows.heavy & events
            cases = Counter(rows.case[failed].tolist())
            sent = np.isin(rows.case, list(cases))
            seconds = min(_ALONE_SECONDS, (plan.settings.budget or math.inf) * 0.1)
            size = min(math.ceil(3 * _EVENTS_TO_CONFIRM * sent.sum() / failed.sum()), plan.settings.requests or 100)
            mix = dict.fromkeys(cases, 1)
            yield Stage(name="heavy-alone", role="alone", concurrency=1, requests=size, duration=seconds, mix=mix)
            return
