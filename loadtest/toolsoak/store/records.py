"""What a run records: a result for each request, and journal events for all else."""

from typing import Any, Literal

from msgspec import Struct

from toolsoak.plan import Stage
from toolsoak_validators import Boundary, Judgement, Outcome

JOURNAL = "journal.jsonl"


class Result(Struct, array_like=True, gc=False):
    stage: int
    index: int
    case: int
    turn: int
    replica: str
    start: float  # Unix time, on the master's clock
    ttft: float | None = None
    duration: float = 0.0
    outcome: Outcome = Outcome.CLEAN
    symptoms: list[str] = []  # the deciding one first
    boundaries: list[Boundary] = []
    status: int = 0
    events: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    raw_checked: bool = False

    def take(self, judgement: Judgement) -> None:
        self.outcome, self.status, self.events = judgement.outcome, judgement.status, judgement.events
        self.prompt_tokens = _count(judgement.prompt_tokens)
        self.completion_tokens = _count(judgement.completion_tokens)
        self.raw_checked = judgement.raw_checked
        if judgement.findings:
            self.symptoms = [one.symptom for one in judgement.findings]
            self.boundaries = [one.boundary for one in judgement.findings]


def _count(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens < 1 << 31 else None


class Evidence(Struct, array_like=True):
    stage: int
    symptoms: list[str]
    line: bytes  # an exchange as JSON


class Event(Struct, tag=True, tag_field="event"):
    at: float


class StageStarted(Event):
    stage: Stage


class StageEnded(Event):
    number: int
    cpu: float = 0.0  # the busiest worker's share of a core
    lag: float = 0.0  # the mean delay of the most delayed worker's event loop, in seconds


class Issued(Event):
    """How many of a stage's requests the workers hold or have sent. Those without a row are lost."""

    number: int
    requests: int


IncidentKind = Literal[
    "interrupted", "disk-full", "target-down", "fail-fast", "worker-lost", "no-workers", "master-saturated", "note"
]


class Incident(Event):
    kind: IncidentKind
    text: str


class ServerSample(Event):
    server: int
    values: dict[str, float]


class Finished(Event):
    extra: dict[str, Any] = {}


AnyEvent = StageStarted | StageEnded | Issued | Incident | ServerSample | Finished
