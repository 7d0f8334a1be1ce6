"""The results of a run as columns, in the order of their stages and start times."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from toolsoak.plan import VARIABLES, Case
from toolsoak.store.reader import Run
from toolsoak_validators import SYMPTOMS, Boundary, Outcome

from . import stats

Mask = NDArray[np.bool_]
_AFTER_AN_ABORT = 3
_MAX_REPLICAS = 64
_BOUNDARIES = list(Boundary)
_OURS = ("client-error", "validator-crash")


class End(IntEnum):
    """An outcome, with errors split by whose they are."""

    CLEAN = 0
    CORRUPT = 1
    MISMATCH = 2
    TRUNCATED = 3
    ABORTED = 4
    SERVER_ERROR = 5
    OVERLOAD = 6  # 429, 503 or a time-out
    REFUSED = 7  # any other 3xx or 4xx
    OUR_ERROR = 8

    @property
    def outcome(self) -> Outcome:
        return Outcome.ERROR if self >= End.SERVER_ERROR else Outcome[self.name]


class Kind(NamedTuple):
    """A kind of fault whose rate is tested."""

    name: str
    plural: str
    end: End
    among: tuple[End, ...]

    def test(self, low: stats.Sample, high: stats.Sample) -> float:
        return (stats.fisher if self.end is End.CORRUPT else stats.episodic)(low, high)


JUDGED = (End.CLEAN, End.CORRUPT, End.MISMATCH)
CORRUPT = Kind("corrupt", "corrupt responses", End.CORRUPT, JUDGED)
MISMATCH = Kind("mismatch", "mismatches", End.MISMATCH, JUDGED)
TRUNCATED = Kind("truncated", "truncations", End.TRUNCATED, (*JUDGED, End.TRUNCATED))
ERROR = Kind("error", "server errors", End.SERVER_ERROR, tuple(End))
KINDS = (CORRUPT, MISMATCH, TRUNCATED, ERROR)


class Variable(NamedTuple):
    values: list[str]
    codes: NDArray[np.int16]


@dataclass
class Rows:
    cases: list[Case]
    replicas: list[str]
    findings: Counter[tuple[str, str]]  # by symptom and boundary
    stage: NDArray[np.int16]
    start: NDArray[np.float64]  # seconds into the run
    end: NDArray[np.int8]
    case: NDArray[np.int32]
    turn: NDArray[np.int16]
    replica: NDArray[np.int16]
    ttft: NDArray[np.float32]
    duration: NDArray[np.float64]
    prompt_tokens: NDArray[np.float32]
    completion_tokens: NDArray[np.float32]
    raw_checked: Mask
    boundary: NDArray[np.int8]  # of the deciding finding; -1 for none
    symptoms: NDArray[np.uint64]  # a bit for each
    _spans: dict[int, slice] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.stage)

    def span(self, stage: int) -> slice:
        if stage not in self._spans:
            self._spans[stage] = slice(*map(int, np.searchsorted(self.stage, [stage, stage + 1])))
        return self._spans[stage]

    def has(self, symptom: str) -> Mask:
        return np.asarray(self.symptoms & _bits(symptom) != 0)

    def among(self, ends: tuple[End, ...]) -> Mask:
        return np.asarray(np.array([end in ends for end in End])[self.end])

    def boundaries(self, chosen: Mask) -> Counter[Boundary]:
        counts = np.bincount(self.boundary[chosen & (self.boundary >= 0)], minlength=len(_BOUNDARIES))
        return +Counter(dict(zip(_BOUNDARIES, map(int, counts), strict=True)))

    def sample(self, span: slice, events: Mask, trials: Mask) -> stats.Sample:
        """The counts in a span, with its dispersion over ten consecutive blocks."""
        hits = events[span][trials[span]]
        if not hits.any():
            return stats.Sample(0, len(hits))
        edges = np.arange(stats.BLOCKS + 1) * len(hits) // stats.BLOCKS
        return stats.sample(np.diff(np.searchsorted(np.flatnonzero(hits), edges)), np.diff(edges))

    @cached_property
    def heavy(self) -> Mask:
        return np.asarray(np.array([case.heavy for case in self.cases])[self.case])

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """Everything that differs between requests, and so may be where a fault concentrates."""
        described, found = [case.variables() for case in self.cases], {}
        for name in VARIABLES:
            values = list(dict.fromkeys(one[name] for one in described))
            codes = {value: code for code, value in enumerate(values)}
            found[name] = Variable(values, np.array([codes[one[name]] for one in described], np.int16)[self.case])
        reused = np.array([case.prefix in ("shared", "partial") for case in self.cases], np.int16)
        found["cached_prefix"] = Variable(["no", "yes"], reused[self.case])
        found["turn"] = Variable(["first", "later"], (self.turn > 0).astype(np.int16))
        found["after_abort"] = Variable(["no", "yes"], self._after_abort().astype(np.int16))
        found["replica"] = Variable(self.replicas, self.replica)
        return {name: one for name, one in found.items() if len(self) and one.codes.min() != one.codes.max()}

    def _after_abort(self) -> Mask:
        """The few requests that started next after each one that toolsoak hung up on."""
        order, aborted = np.argsort(self.start, kind="stable"), self.end == End.ABORTED
        next_up = np.searchsorted(self.start[order], (self.start + self.duration)[aborted])
        following = (next_up[:, None] + np.arange(_AFTER_AN_ABORT)).ravel()
        marked = np.zeros(len(self), bool)
        marked[order[following[following < len(self)]]] = True
        return marked


_NUMBERS = {
    "stage": ("stage_number", np.int16),
    "case": ("case_number", np.int32),
    "turn": ("turn", np.int16),
    "start": ("start", np.float64),
    "ttft": ("ttft", np.float32),
    "duration": ("duration", np.float64),
    "prompt_tokens": ("prompt_tokens", np.float32),
    "completion_tokens": ("completion_tokens", np.float32),
    "raw_checked": ("raw_checked", np.bool_),
}
_DERIVED = {"end": np.int8, "replica": np.int16, "boundary": np.int8, "symptoms": np.uint64}


def load(run: Run) -> Rows:
    types = {name: kind for name, (_, kind) in _NUMBERS.items()} | _DERIVED
    parts: dict[str, list[NDArray[Any]]] = {name: [np.zeros(0, kind)] for name, kind in types.items()}
    replicas: dict[str, int] = {}
    findings: Counter[tuple[str, str]] = Counter()
    stored = [column for column, _ in _NUMBERS.values()]
    for batch in run.batches([*stored, "status", "outcome", "replica", "symptoms", "boundaries"]):
        columns = {name: batch[column].to_numpy(zero_copy_only=False) for name, (column, _) in _NUMBERS.items()}
        codes = [_replica_code(name, replicas) for name in batch["replica"].dictionary.to_pylist()]
        columns["replica"] = np.array(codes, np.int16)[batch["replica"].indices.to_numpy()]
        columns["symptoms"], columns["boundary"] = _findings(batch, findings)
        columns["end"] = _ends(batch, columns["symptoms"])
        for name, column in columns.items():
            parts[name].append(column.astype(types[name]))
    joined = {name: np.concatenate(parts.pop(name)) for name in types}
    joined["start"] -= run.plan.started_at
    order = np.lexsort((joined["start"], joined["stage"]))
    order = order[joined["stage"][order] <= len(run.stages)]
    return Rows(run.plan.cases, list(replicas), findings, **{name: joined.pop(name)[order] for name in types})


def _replica_code(name: str, known: dict[str, int]) -> int:
    return known.setdefault(name if name in known or len(known) < _MAX_REPLICAS else "other", len(known))


def _bits(*symptoms: str) -> np.uint64:
    return np.uint64(sum(1 << list(SYMPTOMS).index(symptom) for symptom in symptoms))


def _findings(batch: pa.RecordBatch, counts: Counter[tuple[str, str]]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's symptoms as bits and its deciding boundary. Adds every finding to `counts`."""
    names, owners = list(SYMPTOMS), pc.list_parent_indices(batch["symptoms"]).to_numpy()
    symptom = pc.index_in(batch["symptoms"].flatten(), pa.array(names)).to_numpy()
    boundary = pc.index_in(batch["boundaries"].flatten(), pa.array(_BOUNDARIES, pa.string())).to_numpy()
    bits, deciding = np.zeros(len(batch), np.uint64), np.full(len(batch), -1)
    np.bitwise_or.at(bits, owners, np.uint64(1) << symptom.astype(np.uint64))
    rows, firsts = np.unique(owners, return_index=True)
    deciding[rows] = boundary[firsts]
    for pair, count in zip(*np.unique(symptom * len(_BOUNDARIES) + boundary, return_counts=True), strict=True):
        counts[names[pair // len(_BOUNDARIES)], _BOUNDARIES[pair % len(_BOUNDARIES)]] += int(count)
    return bits, deciding


def _ends(batch: pa.RecordBatch, symptoms: NDArray[np.uint64]) -> NDArray[np.int8]:
    outcomes = [
        End.SERVER_ERROR if name == "error" else End[name.upper()] for name in batch["outcome"].dictionary.to_pylist()
    ]
    ends, status = np.array(outcomes, np.int8)[batch["outcome"].indices.to_numpy()], batch["status"].to_numpy()
    failed = ends == End.SERVER_ERROR
    ends[failed & (status >= 300) & (status < 500)] = End.REFUSED
    ends[failed & ((status == 429) | (status == 503) | (symptoms & _bits("timeout") != 0))] = End.OVERLOAD
    ends[failed & (symptoms & _bits(*_OURS) != 0)] = End.OUR_ERROR
    return np.asarray(ends)
