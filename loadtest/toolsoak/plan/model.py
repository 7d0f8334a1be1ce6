"""The plan's types. They are stored in run folders, so fields may be added but never changed or removed."""

from typing import Any, Literal

from msgspec import Struct, field

from toolsoak import __version__
from toolsoak_validators import Exchange

FORMAT_VERSION = 1

Role = Literal["reference", "baseline", "ramp", "soak", "confirm", "alone", "recovery", "probe"]

#: What a case varies. Each is a column of the results and a breakdown of the summary.
VARIABLES = ("family", "stream", "tool_choice", "thinking", "sampling", "prefix", "context", "output")


class Settings(Struct, kw_only=True):
    """The user's choices. No secret is ever held here."""

    base_urls: list[str] = []
    model: str | None = None
    concurrency: list[int] = field(default_factory=lambda: [1, 3, 8, 16, 33, 64, 128, 256])
    requests: int | None = None
    duration: float | None = None
    budget: float | None = None
    soak: float | None = None
    soak_concurrency: int | None = None
    workload: list[str] = field(default_factory=lambda: ["default"])
    skip_long: bool = False
    seed: int = 0
    timeout: float = 300
    max_corruption_rate: float | None = None
    max_mismatch_rate: float | None = None
    fail_fast: bool = False
    raw: bool = True
    tokenizer: str | None = None
    extra_body: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    api_key_env: str | None = None
    header_names: list[str] = []
    has_query: bool = False
    ca_pem: str | None = None
    replica_header: str | None = None
    workers: int | None = None
    expect_workers: int | None = None
    master_bind_host: str = "127.0.0.1"
    master_port: int | None = None
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None


class Server(Struct, kw_only=True):
    """What preflight found out about one endpoint."""

    api: str  # such as http://localhost:8000/v1
    model: str
    context_length: int | None = None
    version: str | None = None
    details: dict[str, str] = {}  # whatever else the server tells of itself
    raw: Literal["off", "tokenizer", "detokenize"] = "off"
    raw_note: str = ""  # why it is off
    dialect: Literal["v4", "v4.1", "v3.2"] | None = None
    refused_fields: list[str] = []
    reasoning_field: str | None = "reasoning"  # in which reasoning is sent back
    characters_per_token: float = 2.5
    tokens_per_second: float | None = None

    @property
    def root(self) -> str:
        return self.api.removesuffix("/v1")


class Case(Struct, kw_only=True, omit_defaults=True):
    """A kind of request. A built-in case gets fresh values each time; a recorded one is sent as written."""

    id: str
    family: str
    weight: int = 1
    heavy: bool = False
    turns: int = 1
    hang_up: bool = False
    stream: bool = True
    tool_choice: str = "auto"
    thinking: bool | None = False
    sampling: str = "greedy"
    prefix: str = "none"
    context_tokens: int = 0
    output_tokens: int = 0
    reasoning_field: str | None = None  # overrides the server's; "" sends no reasoning back
    recorded: Exchange | None = None

    @property
    def needs_reference(self) -> bool:
        return self.recorded is not None and self.recorded.expected_calls is None

    def variables(self) -> dict[str, str]:
        switch = {True: "on", False: "off", None: "default"}
        context = "short" if self.context_tokens < 2000 else "medium" if self.context_tokens < 16000 else "long"
        output = "long" if self.output_tokens >= 1000 else "short"
        chosen = (self.tool_choice, switch[self.thinking], self.sampling, self.prefix, context, output)
        return dict(zip(VARIABLES, (self.family, switch[self.stream], *chosen), strict=True))


class Stage(Struct, kw_only=True, omit_defaults=True):
    name: str
    role: Role
    concurrency: int
    requests: int | None = None
    duration: float | None = None  # with `requests` too, whichever ends first
    heavy: bool = False  # the heavy cases run too
    mix: dict[int, int] | None = None  # weights by case number, in place of the cases' own
    server: int | None = None  # the one endpoint to use, in place of all
    keep_all: bool = False  # clean exchanges are saved too
    tags: dict[str, str] = {}
    number: int = 0  # from 1, in the order of running


class Plan(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    toolsoak_version: str = __version__
    kind: Literal["run", "diagnose", "reproduce", "proxy"] = "run"
    nonce: int
    started_at: float
    settings: Settings
    servers: list[Server]
    cases: list[Case]
    stages: list[Stage] = []  # as planned; the journal has those that ran
    notes: list[str] = []  # what preflight dropped or changed

    @property
    def run_id(self) -> str:
        return f"{self.nonce:08x}"

    @property
    def run_tag(self) -> int:
        """The part of the nonce that markers and request ids carry."""
        return self.nonce & 0x7FFF

    @property
    def built_in(self) -> bool:
        return all(case.recorded is None for case in self.cases)
