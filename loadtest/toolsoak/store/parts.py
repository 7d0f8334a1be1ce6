"""Parquet parts of the results.

A file `000003-000007.parquet` holds parts 3 to 7. Merging writes the wider file before it removes the narrow
ones, and readers pass over a file that another covers, so a crash at any point neither loses nor repeats a row.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from toolsoak.plan import VARIABLES

SCHEMA = pa.schema(
    [
        ("stage", pa.string()),
        ("stage_number", pa.int16()),
        ("concurrency", pa.int32()),
        ("index", pa.int32()),
        ("request_id", pa.string()),
        ("case", pa.string()),
        ("case_number", pa.int32()),
        ("turn", pa.int16()),
        *((name, pa.string()) for name in VARIABLES),
        ("heavy", pa.bool_()),
        ("worker", pa.string()),
        ("replica", pa.string()),
        ("start", pa.float64()),
        ("ttft", pa.float64()),
        ("duration", pa.float64()),
        ("prompt_tokens", pa.int32()),
        ("completion_tokens", pa.int32()),
        ("events", pa.int32()),
        ("status", pa.int16()),
        ("outcome", pa.string()),
        ("symptoms", pa.list_(pa.string())),
        ("boundaries", pa.list_(pa.string())),
        ("raw_checked", pa.bool_()),
    ]
)
_NAME = re.compile(r"(\d+)-(\d+)\.parquet")
_GROUP_ROWS = 50_000


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write that takes the file's name only once it is whole."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def listed(folder: Path) -> list[tuple[int, int, Path]]:
    """The files that together hold each row once, in order."""
    spans = [(int(m[1]), int(m[2]), path) for path in folder.glob("*.parquet") if (m := _NAME.fullmatch(path.name))]
    kept: list[tuple[int, int, Path]] = []
    for first, last, path in sorted(spans, key=lambda span: (span[0], -span[1])):
        if not kept or last > kept[-1][1]:
            kept.append((first, last, path))
    return kept


def write(folder: Path, number: int, table: pa.Table) -> None:
    with replacing(folder / f"{number:06d}-{number:06d}.parquet") as path:
        pq.write_table(table, path, compression="zstd", write_statistics=False)


def merge(folder: Path, since: int = 0) -> None:
    """Joins the files from this part on, a row group at a time."""
    files = [file for file in listed(folder) if file[0] >= since]
    if len(files) < 2:
        return
    target = folder / f"{files[0][0]:06d}-{files[-1][1]:06d}.parquet"
    with replacing(target) as path:
        _join([source for _, _, source in files], path)
        with path.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could take both copies
    for _, _, source in files:
        source.unlink()


def _join(sources: list[Path], target: Path) -> None:
    with pq.ParquetWriter(target, SCHEMA, compression="zstd") as writer:
        held: list[pa.RecordBatch] = []
        for source in sources:
            with pq.ParquetFile(source) as file:
                for batch in file.iter_batches(_GROUP_ROWS, use_threads=False):
                    held.append(batch)
                    if sum(map(len, held)) >= _GROUP_ROWS:
                        writer.write_table(pa.Table.from_batches(held))
                        held = []
        if held:
            writer.write_table(pa.Table.from_batches(held))
