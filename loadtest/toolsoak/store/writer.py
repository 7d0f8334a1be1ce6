"""Writes a run folder as the run goes."""

import contextlib
import os
import shutil
import time
from collections import Counter
from pathlib import Path

import msgspec
import pyarrow as pa

from toolsoak.errors import UsageError
from toolsoak.plan import Plan, Stage
from toolsoak_validators.markers import Origin

from . import parts
from .records import JOURNAL, AnyEvent, Evidence, Result

FLUSH_SECONDS = 2.0
MAX_EVIDENCE_BYTES = 256 << 20
MAX_EVIDENCE = 2000
MAX_EVIDENCE_OF_A_KIND = 50  # for each stage and symptom
_MERGE_EVERY = 30
_RESERVE_BYTES = 2 << 20


def choose_folder(out: Path | None, kind: str, parent: Path = Path("runs")) -> Path:
    """Where a new run may be written. Nothing is created yet."""
    if out is None:
        stem = f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (stem if attempt == 1 else f"{stem}-{attempt}" for attempt in range(1, 1000))
        return next(parent / name for name in names if not (parent / name).exists())
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UsageError(f"{out} already exists and is never overwritten; give another --out")
    except OSError as error:
        raise UsageError(f"cannot write the run folder {out}: {error.strerror}; give another --out") from None
    return out


class RunWriter:
    """Takes records at any time without touching the disk; `flush` writes them and may raise OSError."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self._plan = path, plan
        try:
            (path / "results").mkdir(parents=True)  # fails if another run took the folder meanwhile
            (path / "evidence").mkdir()
            self.write_plan()
        except OSError as error:
            raise UsageError(f"cannot write the run folder {path}: {error.strerror}; give another --out") from None
        # Given back when the disk fills up, so that the summary can still be written. Zeros might take no room.
        self._reserve, self._full = path / ".reserve", False
        with contextlib.suppress(OSError):
            self._reserve.write_bytes(os.urandom(min(_RESERVE_BYTES, shutil.disk_usage(path).free // 2)))
        self._stages: dict[int, Stage] = {}
        self._rows: list[tuple[str, list[Result]]] = []
        self._lines: dict[str, list[bytes]] = {}
        self._part = 0
        self._kinds: Counter[tuple[int, str]] = Counter()
        self._evidence_count = self._evidence_bytes = 0
        described = [{"case": case.id, "heavy": case.heavy, **case.variables()} for case in plan.cases]
        self._cases = pa.Table.from_pylist(described)

    def write_plan(self) -> None:
        with parts.replacing(self.path / "plan.json") as path:
            path.write_bytes(msgspec.json.encode(self._plan))

    def add_stage(self, stage: Stage) -> None:
        self._stages[stage.number] = stage

    def add_event(self, event: AnyEvent) -> None:
        self.add_line(JOURNAL, msgspec.json.encode(event))

    def add_line(self, name: str, line: bytes) -> None:
        if name == JOURNAL or not self._full:
            self._lines.setdefault(name, []).append(line)

    def add_results(self, worker: str, results: list[Result]) -> None:
        self._rows.append((worker, results))

    def add_evidence(self, evidence: Evidence) -> None:
        """Past the caps, only the first exchange of each symptom in each stage is kept."""
        stage = self._stages[evidence.stage]
        rarest = min((self._kinds[stage.number, symptom] for symptom in evidence.symptoms), default=1)
        fits = self._evidence_bytes + len(evidence.line) <= MAX_EVIDENCE_BYTES
        wanted = stage.keep_all or (rarest < MAX_EVIDENCE_OF_A_KIND and self._evidence_count < MAX_EVIDENCE)
        if rarest == 0 or (fits and wanted):
            self._kinds.update((stage.number, symptom) for symptom in evidence.symptoms)
            self._evidence_count += 1
            self._evidence_bytes += len(evidence.line)
            self.add_line(f"evidence/{stage.name}.jsonl", evidence.line)

    def flush(self) -> None:
        """Safe to run in a thread beside the `add` methods. What could not be written is kept for the next call."""
        batches = self._rows[:]
        self._write_lines(JOURNAL)  # first, because rows refer to its stages
        if batches:
            parts.write(self.path / "results", self._part, self._table(batches))
            del self._rows[: len(batches)]
            self._part += 1
        for name in list(self._lines):
            self._write_lines(name)
        if batches and self._part % _MERGE_EVERY == 0:
            with contextlib.suppress(OSError):  # unmerged parts read just as well
                parts.merge(self.path / "results", self._part - _MERGE_EVERY)

    def make_room(self) -> None:
        """The disk is full: gives back the reserve and saves no more exchanges."""
        self._full = True
        self._reserve.unlink(missing_ok=True)
        self._lines = {name: lines for name, lines in self._lines.items() if name == JOURNAL}

    def close(self) -> None:
        self._reserve.unlink(missing_ok=True)
        self.flush()
        with contextlib.suppress(OSError):
            if not self._part:
                parts.write(self.path / "results", 0, parts.SCHEMA.empty_table())
            parts.merge(self.path / "results")

    def _write_lines(self, name: str) -> None:
        if not (lines := self._lines.get(name, [])[:]):
            return
        with (self.path / name).open("ab", buffering=0) as file:
            size, data = file.tell(), memoryview(b"\n".join(lines) + b"\n")
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)
                raise
        del self._lines[name][: len(lines)]

    def _table(self, batches: list[tuple[str, list[Result]]]) -> pa.Table:
        results = [result for _, batch in batches for result in batch]
        fields = dict(
            zip(Result.__struct_fields__, zip(*map(msgspec.structs.astuple, results), strict=True), strict=True)
        )
        stages, tag = [self._stages[number] for number in fields["stage"]], self._plan.run_tag
        cases = self._cases.take(pa.array(fields["case"]))
        columns = {
            **fields,
            "stage": [stage.name for stage in stages],
            "stage_number": fields["stage"],
            "concurrency": [stage.concurrency for stage in stages],
            "request_id": [Origin(tag, result.stage, result.index).request_id for result in results],
            "case_number": fields["case"],
            "worker": [worker for worker, batch in batches for _ in batch],
            **{name: cases[name] for name in cases.column_names},
        }
        return pa.table(columns, schema=parts.SCHEMA)
