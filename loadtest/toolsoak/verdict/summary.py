"""The types of summary.json."""

from typing import Any, Literal

from msgspec import Struct

from toolsoak.plan import FORMAT_VERSION

Verdict = Literal["pass", "fail", "inconclusive"]
EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


class Spread(Struct):
    """Seconds."""

    mean: float
    p50: float
    p95: float
    p99: float


class Rate(Struct):
    """Events among trials, with exact bounds that each hold at 95% confidence."""

    events: int
    trials: int
    rate: float | None
    low: float
    high: float


class StageSummary(Struct, kw_only=True):
    name: str
    role: str
    concurrency: int
    requests: int
    outcomes: dict[str, int]
    lost: int
    judged: int
    corruption: Rate
    mismatch: Rate
    raw_checked: int
    achieved_concurrency: float  # the mean in flight while the level was held
    peak_concurrency: int
    start: float  # seconds into the run
    seconds: float
    requests_per_second: float
    goodput: float  # clean responses a second
    output_tokens_per_second: float
    ttft: Spread | None
    time_per_output_token: Spread | None
    duration: Spread | None
    generator_cpu: float | None
    generator_saturated: bool
    tags: dict[str, str]


class SymptomCount(Struct):
    symptom: str
    boundary: str
    count: int


class Slice(Struct):
    variable: str
    value: str
    requests: int
    corruption: Rate
    mismatch: Rate
    errors: int


class Concentration(Struct):
    kind: str
    variable: str
    value: str
    inside: Rate
    outside: Rate


class Rise(Struct, kw_only=True):
    """A rate that is higher from some level on."""

    kind: str
    level: int
    below: int
    variable: str | None  # the slice in which it shows best; None for all requests
    value: str | None
    low: Rate
    high: Rate
    p: float
    #: `load`; `persistent` if the lower level was faulty afterwards too; `episode` if it did not come back;
    #: `unconfirmed` if it was not rerun or the rerun settled nothing.
    cause: Literal["load", "persistent", "episode", "unconfirmed"]
    since: float  # seconds into the run


class Shift(Struct, kw_only=True):
    """A rate that is higher at some time, at one level."""

    kind: str
    shape: Literal["decay", "episode", "after-load"]
    start: float
    end: float | None
    during: Rate
    otherwise: Rate
    decisive: bool  # beyond what the episodes of a healthy server explain


class Window(Struct):
    start: float
    seconds: float
    requests: int
    corruption: Rate
    mismatch: Rate
    errors: int


class Summary(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    kind: str
    run_id: str
    verdict: Verdict = "inconclusive"
    headline: str = ""
    reasons: list[str] = []
    load_dependent: bool | None = None
    onset_concurrency: int | None = None
    persistent_since: float | None = None
    boundary: str | None = None
    next_test: str | None = None
    highest_clean_concurrency: int | None = None
    notes: list[str] = []
    not_tried: list[str] = []
    requests: int
    lost: int
    raw_checked: int
    outcomes: dict[str, int]
    started_at: str
    seconds: float
    server: dict[str, Any]
    stages: list[StageSummary]
    symptoms: list[SymptomCount]
    rise: Rise | None = None
    shifts: list[Shift] = []
    concentration: list[Concentration] = []
    slices: list[Slice]
    windows: list[Window] = []  # of the soak
    table: list[list[str]] = []  # the matrix of `diagnose` or the rates of `reproduce`, with a header row
