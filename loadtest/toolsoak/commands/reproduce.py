"""`toolsoak reproduce`: sends a run's failing requests again, alone and under its load, and narrows the level."""

from .conduct import Procedure, conduct

# isort: split
import math
import time
from collections import Counter
from pathlib import Path

import msgspec

from toolsoak.bundle.origin import BUILT_IN, is_built_in
from toolsoak.bundle.script import script
from toolsoak.engine.session import Session
from toolsoak.errors import UsageError
from toolsoak.plan import Case, Plan, Settings, Stage
from toolsoak.report.console import open_console, say
from toolsoak.report.examples import in_slice
from toolsoak.report.files import write
from toolsoak.store.reader import open_run
from toolsoak.store.writer import choose_folder
from toolsoak.target.access import Access
from toolsoak.verdict import stats
from toolsoak.verdict.assess import Assessment
from toolsoak.verdict.probes import REPLAY, replay_samples, shows_fault
from toolsoak.verdict.rows import load
from toolsoak.verdict.stats import Sample
from toolsoak.verdict.summary import Summary
from toolsoak.workload.files import recorded_case
from toolsoak_validators import Boundary, Exchange, Outcome

BUDGET_SECONDS = 600
_MAX_REPLAYS = 20
_FIRST_ROUND, _MAX_ROUNDS = 50, 6
_EVENTS_TO_SEE = 6  # so a level with the fault shows none less than 1 time in 400
_CERTAIN = 0.001  # stricter than the verdict's test, because it is applied after every round


def failing(source: Assessment, ids: list[str]) -> list[Exchange]:
    """The saved exchanges with the worst outcome; among them, those of the slice where the rate rose."""
    by_outcome: dict[str, list[Exchange]] = {}
    rise, missing, agents = source.summary.rise, set(ids), False
    for exchange in source.run.evidence():
        outcome, context = exchange.context.get("outcome"), exchange.context
        wanted = str(exchange.id) in ids if ids else not rise or in_slice(context, rise.variable, rise.value)
        if wanted and outcome not in (None, Outcome.CLEAN, Outcome.ABORTED):
            missing.discard(str(exchange.id))
            if context["findings"] and all(map(_is_the_agents, context["findings"])):
                agents = True
                continue
            kept = by_outcome.setdefault(str(outcome), [])
            kept.append(msgspec.structs.replace(exchange, response=None, raw=None, ending=None, ending_detail=""))
            if len(kept) > _MAX_REPLAYS:  # those from the highest levels are likeliest to fail again
                kept.remove(min(kept, key=lambda one: one.context.get("concurrency", 0)))
    if missing:
        raise UsageError(f"{source.run.path / 'evidence'} has no failing exchange with the id {min(missing)}")
    order = [rise.kind] if rise else []
    for outcome in (*order, Outcome.CORRUPT, Outcome.MISMATCH, Outcome.TRUNCATED, Outcome.ERROR):
        if outcome in by_outcome:
            return by_outcome[outcome]
    if agents:
        raise UsageError("the fault is in what the agent sent, so no replay can show it; use toolsoak proxy again")
    raise UsageError(f"{source.run.path / 'evidence'} has no failing exchange to send again")


def _is_the_agents(finding: dict[str, str]) -> bool:
    return finding["boundary"] in (Boundary.HARNESS, Boundary.HISTORY) and finding["symptom"] != "history-rejected"


class _Search:
    def __init__(self, source: Assessment, exchanges: list[Exchange], level: int, budget: float) -> None:
        self._level, self._budget, self._deadline = level, budget, 0.0
        self._tags = {"outcome": exchanges[0].context["outcome"]}
        plan = source.run.plan
        self.background = [case for case in plan.cases if case.family != REPLAY and plan.kind in ("run", "reproduce")]
        self.replays = [self._case(exchange, is_built_in(plan, exchange)) for exchange in exchanges]
        self._visits: Counter[int] = Counter()
        self.plan: Plan | None = None

    @staticmethod
    def _case(exchange: Exchange, built_in: bool) -> Case:
        bare = msgspec.structs.replace(exchange, context={BUILT_IN: built_in}, returned=None)
        case = recorded_case(bare, str(exchange.id), REPLAY)
        case.prefix = exchange.context.get("variables", {}).get("prefix", case.prefix)
        return case

    def lay_out(self, plan: Plan) -> None:
        plan.kind, self.plan = "reproduce", plan

    def _run(self, session: Session, level: int, replays: int) -> dict[int, Sample]:
        """Half of the requests under load are replays, and the other half the original mix."""
        cases = session.plan.cases
        mix = {at: case.weight for at, case in enumerate(cases) if case.family != REPLAY and level > 1}
        others = sum(weight * cases[at].turns for at, weight in mix.items())
        focus = [at for at, case in enumerate(cases) if case.family == REPLAY]
        mix |= dict.fromkeys(focus, max(1, round(others / len(focus))))
        requests = max(replays * (2 if others else 1), 4 * level)
        self._visits[level] += 1
        name = f"{'alone' if level == 1 else f'load-{level}'}.{self._visits[level]}"
        seconds = max(0.2, min(self._budget / 8, self._deadline - time.monotonic()))
        session.run(
            Stage(
                name=name,
                role="probe",
                concurrency=level,
                requests=requests,
                duration=seconds,
                mix=mix,
                tags=self._tags,
            )
        )
        return session.analyse(_samples)

    def drive(self, session: Session) -> None:
        self._deadline, samples = time.monotonic() + self._budget, {}

        def time_left(share: float) -> bool:
            return not session.halted and self._deadline - time.monotonic() > self._budget * share

        for round_ in range(_MAX_ROUNDS):
            if not time_left(0.35):
                break
            for level in dict.fromkeys((1, self._level)):
                samples = self._run(session, level, _FIRST_ROUND << round_)
            alone, loaded = samples.get(1, Sample()), samples.get(self._level, Sample())
            if stats.fisher(alone, loaded) < _CERTAIN or (alone.events >= 2 * _EVENTS_TO_SEE and round_ > 0):
                break
        alone, loaded = samples.get(1, Sample()), samples.get(self._level, Sample())
        if stats.fisher(alone, loaded) >= 0.01:
            return
        low, high = 1, self._level
        replays = math.ceil(_EVENTS_TO_SEE * (1 + 4 * bool(alone.events)) / (loaded.rate - alone.rate))
        while high - low > 1 and time_left(0.02):
            middle = min(max(round(math.sqrt(low * high)), low + 1), high - 1)
            samples = self._run(session, middle, max(replays, _FIRST_ROUND))
            low, high = (low, middle) if shows_fault(alone, samples.get(middle, Sample())) else (middle, high)


def _samples(path: Path) -> dict[int, Sample]:
    run = open_run(path)
    return replay_samples(run, load(run))[0]


def reproduce(
    source: Assessment, settings: Settings, access: Access, out: Path | None, ids: list[str], level: int | None
) -> Summary:
    exchanges, plan = failing(source, ids), source.run.plan
    if plan.kind == "diagnose" and len(settings.base_urls) > 1 and settings.base_urls == plan.settings.base_urls:
        # The candidate is no replica of the other server, so only the one that failed first is loaded.
        servers = {log.stage.name: log.stage.server or 0 for log in source.run.stages}
        server = min(servers[one.context["stage"]] for one in exchanges)
        exchanges = [one for one in exchanges if servers[one.context["stage"]] == server]
        settings.base_urls = [settings.base_urls[server]]
    if plan.kind == "proxy" and isinstance(model := exchanges[0].request.get("model"), str):
        settings.model = settings.model or model
    seen = (exchange.context.get("concurrency") or 1 for exchange in exchanges)
    level = level or max(seen)
    if level == 1:  # it failed alone, and the run's top level shows whether load makes it worse
        level = max((stage.concurrency for stage in source.summary.stages), default=1) or 1
    search = _Search(source, exchanges, level, settings.budget or BUDGET_SECONDS)
    out = choose_folder(out, "reproduce", source.run.path)
    procedure = Procedure(
        "reproduce", lambda _: [*search.replays, *search.background], search.lay_out, search.drive, level
    )
    summary = conduct(procedure, settings, access, out)
    assert search.plan is not None
    write(out / "reproduce.py", script(search.plan, search.plan.servers[0].api, level))
    say(open_console(), f"Script: {out / 'reproduce.py'} (needs only httpx)")
    return summary
