"""`toolsoak report`, which is also how every run ends."""

from pathlib import Path

from toolsoak.errors import UsageError
from toolsoak.report.console import open_console, say
from toolsoak.report.examples import Example
from toolsoak.report.files import examples_of, write_reports
from toolsoak.report.terminal import show_summary
from toolsoak.verdict.assess import assess
from toolsoak.verdict.summary import Summary


def conclude(path: Path, *, strict: bool = True) -> tuple[Summary, list[Example]]:
    """Unless `strict`, a report that cannot be written does not hide the verdict."""
    console, assessment = open_console(), assess(path)
    examples = examples_of(assessment)
    try:
        write_reports(assessment, examples)
        where = f"Report: {path / 'report.html'}"
    except UsageError as error:
        if strict:
            raise
        where = f"No report: {error}. Make room, then run: toolsoak report {path}"
    show_summary(console, assessment.summary, examples)
    say(console, f"\n{where}")
    return assessment.summary, examples
