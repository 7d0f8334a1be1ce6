"""A running tally of results, for the terminal and the gauges. Final figures come from the run folder."""

import time
from collections import Counter
from dataclasses import dataclass, field

from toolsoak.plan import Plan, Stage
from toolsoak.store.records import Result
from toolsoak_validators import Outcome


@dataclass
class StageTally:
    stage: Stage
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    outcomes: Counter[Outcome] = field(default_factory=Counter)

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.started

    @property
    def corruption_rate(self) -> float | None:
        judged = sum(self.outcomes[outcome] for outcome in (Outcome.CLEAN, Outcome.CORRUPT, Outcome.MISMATCH))
        return self.outcomes[Outcome.CORRUPT] / judged if judged else None


class Progress:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.stages: list[StageTally] = []
        self.verdict = "running"  # it turns to "fail" early only on what needs no statistical test
        self.onset: int | None = None
        self.in_flight = 0
        self.workers: dict[str, float] = {}  # the share of a core that each uses
        self.moved = time.time()  # when a result last came in, or a stage began
        self.messages: list[str] = []

    @property
    def current(self) -> StageTally | None:
        return self.stages[-1] if self.stages and not self.stages[-1].ended else None

    def begin(self, stage: Stage) -> None:
        self.stages.append(StageTally(stage))
        self.moved = time.time()

    def end(self) -> None:
        self.stages[-1].ended, self.in_flight = time.monotonic(), 0

    def add(self, results: list[Result]) -> None:
        self.moved = time.time()
        tolerant = self.plan.settings.max_corruption_rate is not None
        for result in results:
            self.stages[result.stage - 1].outcomes[result.outcome] += 1
            if result.outcome is Outcome.CORRUPT and (not tolerant or "foreign-text" in result.symptoms):
                self.verdict = "fail"
