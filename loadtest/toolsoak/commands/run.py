"""`toolsoak run`: baseline, ramp, soak, confirm and recovery."""

from .conduct import Procedure, conduct

# isort: split
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from toolsoak.engine.session import Session
from toolsoak.plan import Plan, Settings, Stage, schedule
from toolsoak.report.terminal import speed
from toolsoak.store.reader import open_run
from toolsoak.store.records import Evidence
from toolsoak.target.access import Access
from toolsoak.text import count
from toolsoak.verdict.confirmation import confirmation
from toolsoak.verdict.rows import load
from toolsoak.verdict.summary import Summary
from toolsoak.workload import reference
from toolsoak.workload.catalogue import workload
from toolsoak.workload.deck import deck
from toolsoak_validators import Call, Exchange, Outcome, judge_exchange


def run(settings: Settings, access: Access, out: Path | None, kind: str = "run") -> Summary:
    top = max(*settings.concurrency, settings.soak_concurrency or 1)
    return conduct(Procedure(kind, workload(settings.workload), _lay_out, _drive, top), settings, access, out)


def _lay_out(plan: Plan) -> None:
    plan.stages = schedule.stages(plan.settings, plan.cases, speed(plan))
    if thin := [stage.name for stage in schedule.too_short(plan.stages, plan.cases, speed(plan))]:
        plan.notes.append(
            f"At the speed seen in preflight, {', '.join(thin)} would get under the {schedule.MIN_JUDGED} responses "
            "that a pass needs. Allow more time, or use --workload quick."
        )
    if stage := reference_stage(plan, plan.stages):
        plan.stages.insert(0, stage)


def reference_stage(plan: Plan, stages: list[Stage]) -> Stage | None:
    """Samples the cases without expected calls, as far as the stages will draw them."""
    longest = max(stages, key=lambda stage: stage.requests or math.inf)
    drawn = (number for number, _ in deck(plan.cases, longest, plan.settings.seed)[: longest.requests])
    return schedule.reference(plan.settings, plan.cases, drawn, speed(plan))


def _drive(session: Session) -> None:
    for stage in session.plan.stages:
        while stage.role == "recovery" and not session.halted and (extras := session.analyse(_confirmation)):
            for extra in extras:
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


def _confirmation(path: Path) -> list[Stage]:
    so_far = open_run(path)
    return confirmation(so_far, load(so_far))
