"""Opens a run folder, finished or not."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from toolsoak.errors import UsageError
from toolsoak.jsonfile import records
from toolsoak.plan import FORMAT_VERSION, Plan, Stage
from toolsoak_validators import Exchange

from . import parts
from .records import JOURNAL, AnyEvent, Finished, Incident, Issued, ServerSample, StageEnded, StageStarted


class _Versioned(msgspec.Struct):
    format_version: int


@dataclass
class StageLog:
    stage: Stage
    started: float
    ended: StageEnded | None = None
    issued: int = 0


@dataclass
class Run:
    path: Path
    plan: Plan
    stages: list[StageLog] = field(default_factory=list)  # stage number n is at n - 1
    incidents: list[Incident] = field(default_factory=list)
    samples: list[ServerSample] = field(default_factory=list)
    finished: Finished | None = None

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """The results, a part at a time, with text columns as dictionaries."""
        texts = [name for name in columns if parts.SCHEMA.field(name).type == pa.string()]
        for _, _, path in parts.listed(self.path / "results"):
            try:
                with pq.ParquetFile(path, read_dictionary=texts) as file:
                    yield from file.iter_batches(columns=columns)
            except (pa.ArrowException, OSError) as error:
                raise UsageError(f"{path} is damaged ({error}); move it away to read the rest") from None

    def evidence(self) -> Iterator[Exchange]:
        """The saved exchanges, in the order of their stages. A line that a crash cut short is passed over."""
        for log in self.stages:
            if (path := self.path / "evidence" / f"{log.stage.name}.jsonl").is_file():
                for record in records(path):
                    with contextlib.suppress(msgspec.ValidationError):
                        yield msgspec.convert(record.value, Exchange)


def open_run(path: Path) -> Run:
    try:
        data = (path / "plan.json").read_bytes()
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has format {version}, from a newer toolsoak; upgrade to open it")
        run = Run(path, msgspec.json.decode(data, type=Plan))
    except OSError as error:
        raise UsageError(f"{path} is not a run folder: cannot read its plan.json ({error.strerror})") from None
    except ValueError as error:
        raise UsageError(f"{path / 'plan.json'} is damaged: {error}") from None
    for event in _events(path / JOURNAL):
        match event:
            case StageStarted():
                run.stages.append(StageLog(event.stage, event.at))
            case StageEnded() | Issued() if not 0 < event.number <= len(run.stages):
                raise UsageError(f"{path / JOURNAL} is damaged: stage {event.number} never starts")
            case StageEnded():
                run.stages[event.number - 1].ended = event
            case Issued():
                run.stages[event.number - 1].issued = event.requests
            case Incident():
                run.incidents.append(event)
            case ServerSample():
                run.samples.append(event)
            case Finished():
                run.finished = event
    return run


def _events(path: Path) -> Iterator[AnyEvent]:
    decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(AnyEvent)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield decoder.decode(line)
            except ValueError as error:
                if line.endswith(b"\n") and line.strip():  # an unfinished last line is what a crash leaves
                    raise UsageError(f"{path}, line {number} is damaged: {error}") from None
