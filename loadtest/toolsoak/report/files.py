"""Writes every report of a run folder from what the folder holds."""

from pathlib import Path

import msgspec

from toolsoak.errors import UsageError
from toolsoak.store.parts import replacing
from toolsoak.verdict.assess import Assessment

from . import html, tables
from .examples import Example, choose, example
from .pages import render


def examples_of(assessment: Assessment) -> list[Example]:
    return [example(exchange) for exchange in choose(assessment.run.evidence(), assessment.summary)]


def write(path: Path, data: str | bytes) -> None:
    try:
        with replacing(path) as temporary:
            temporary.write_bytes(data.encode() if isinstance(data, str) else data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_reports(assessment: Assessment, examples: list[Example]) -> None:
    """Raises UsageError at the first file that cannot be written."""
    folder, summary = assessment.run.path, assessment.summary
    write(folder / "summary.json", msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    write(folder / "junit.xml", render("junit.xml", summary=summary))
    write(folder / "summary.md", render("summary.md", summary=summary, tables=tables))
    write(folder / "report.html", html.page(assessment, examples))
