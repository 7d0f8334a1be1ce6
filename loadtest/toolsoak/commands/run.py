"""`toolsoak run`: baseline, ramp, soak, confirm and recovery."""

from .conduct import Procedure, conduct

# isort: split
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from toolsoak.engine.session import Session
from toolsoak.plan import Plan, Settings, Stage, schedule
from toolsoak.report.terminal import speed
from toolsoak.store.reader import open_run
from toolsoak.store.records import Evidence
from toolsoak.target.access import Access
from toolsoak.text import count
from toolsoak.verdict import onset
from toolsoak.verdict.rows import CORRUPT, KINDS, MISMATCH, Rows, load
from toolsoak.verdict.summary import Summary
from toolsoak.workload import reference
from toolsoak.workload.catalogue import workload
from toolsoak.workload.deck import deck
from toolsoak_validators import Call, Exchange, Outcome, judge_exchange

_EVENTS_TO_CONFIRM = 8
_MAX_GROWTH = 5  # of a confirm stage over a ramp stage
_ALONE_SECONDS = 600


def run(settings: Settings, access: Access, out: Path | None, kind: str = "run") -> Summary:
    top = max(*settings.concurrency, settings.soak_concurrency or 1)
    return conduct(Procedure(kind, workload(settings.workload), _lay_out, _drive, top), settings, access, out)


def _lay_out(plan: Plan) -> None:
    plan.stages = schedule.stages(plan.settings, plan.cases, speed(plan))
    if stage := reference_stage(plan, plan.stages):
        plan.stages.insert(0, stage)


def reference_stage(plan: Plan, stages: list[Stage]) -> Stage | None:
    """Samples the cases without expected calls, as far as the stages will draw them."""
    longest = max(stages, key=lambda stage: stage.requests or math.inf)
    drawn = {number for number, _ in deck(plan.cases, longest, plan.settings.seed)[: longest.requests]}
    recorded = {number: plan.cases[number].recorded for number in sorted(drawn)}
    mix = {number: 1 for number, exchange in recorded.items() if exchange and exchange.expected_calls is None}
    size = reference.SAMPLES * len(mix)
    return (
        Stage(name="reference", role="reference", concurrency=1, requests=size, mix=mix, keep_all=True) if mix else None
    )


def _drive(session: Session) -> None:
    for stage in session.plan.stages:
        if stage.role == "recovery" and not session.halted:
            for extra in session.analyse(lambda path: list(_confirmation(path))):
                session.run(extra)
        if stage.role == "reference":
            learn(session, stage)
        else:
            session.run(stage)


def learn(session: Session, stage: Stage, until: Callable[[], bool] = lambda: False) -> None:
    samples: defaultdict[int, list[list[Call]]] = defaultdict(list)

    def collect(evidence: Evidence) -> bool:
        exchange = msgspec.json.decode(evidence.line, type=Exchange)
        if (judgement := judge_exchange(exchange)).outcome in (Outcome.CLEAN, Outcome.MISMATCH):
            samples[exchange.context["case_number"]].append(judgement.message.calls)
        return bool(evidence.symptoms)

    session.keep_evidence = collect
    session.run(stage, until)
    session.keep_evidence = lambda _: True
    learnt = 0
    for number in stage.mix or ():
        if (exchange := session.plan.cases[number].recorded) is not None:
            exchange.expected_calls = reference.learn(exchange, samples[number])
            exchange.learnt = exchange.expected_calls is not None
            learnt += exchange.learnt
    session.plan.notes.append(f"Learnt a stable reference for {learnt:,} of {count(len(stage.mix or ()), 'case')}.")
    session.replan()


def _confirmation(path: Path) -> Iterator[Stage]:
    """A ramp confounds load with uptime, so the level below an onset is run again, and then the onset."""
    recorded = open_run(path)
    plan, rows, stages = recorded.plan, load(recorded), [log.stage for log in recorded.stages]
    cuts = (onset.best_cut(rows, stages, kind) for kind in KINDS)
    cut = next((cut for cut in cuts if cut and onset.worth_confirming(cut)), None)
    if cut is None:
        yield from _heavy_alone(plan, rows)
        return
    # Enough requests that a fault at the loaded rate could hardly be missed.
    needed = _EVENTS_TO_CONFIRM / (cut.high.rate * float(np.mean(cut.scope.chosen)))
    for level in (cut.below, cut.level):
        model = next(stage for stage in plan.stages if stage.concurrency == level and stage.role != "reference")
        stage = msgspec.structs.replace(model, name=f"confirm-{level}", role="confirm", heavy=False)
        if stage.requests and not plan.settings.requests:
            stage.requests = min(max(stage.requests, math.ceil(needed)), _MAX_GROWTH * stage.requests)
        elif stage.duration and plan.settings.budget:
            stage.duration = min(stage.duration, (plan.settings.budget - (plan.settings.soak or 0)) * 0.05)
        yield stage


def _heavy_alone(plan: Plan, rows: Rows) -> Iterator[Stage]:
    """Heavy cases have no baseline, so those that failed are now run alone."""
    for kind, enough in ((CORRUPT, 1), (MISMATCH, 3)):
        failed = rows.heavy & (rows.end == kind.end)
        if failed.sum() >= enough:
            cases = Counter(rows.case[failed].tolist())
            sent = np.isin(rows.case, list(cases))
            seconds = min(_ALONE_SECONDS, (plan.settings.budget or math.inf) * 0.1)
            size = min(math.ceil(3 * _EVENTS_TO_CONFIRM * sent.sum() / failed.sum()), plan.settings.requests or 100)
            mix = dict.fromkeys(cases, 1)
            yield Stage(name="heavy-alone", role="alone", concurrency=1, requests=size, duration=seconds, mix=mix)
            return
