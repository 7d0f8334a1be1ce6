"""`toolsoak compare`."""

from pathlib import Path

from toolsoak.errors import UsageError
from toolsoak.report import charts
from toolsoak.report.console import STYLES, open_console, say, table
from toolsoak.report.files import write
from toolsoak.report.pages import render
from toolsoak.text import percent
from toolsoak.verdict.assess import assess
from toolsoak.verdict.comparison import Comparison, compare
from toolsoak.verdict.summary import Verdict


def _chart(result: Comparison) -> charts.Chart:
    series = []
    for side, name in enumerate("AB"):
        rates = enumerate(result.corruption.items())
        points = [charts.rate_point(at + side / 12 - 1 / 24, pair[side], f"{name} at {n}") for at, (n, pair) in rates]
        series.append(charts.Series(name, f"series{3 * side}", points))
    return charts.by_level("Corrupt responses, with 95% bounds", list(result.corruption), series, percent, (980, 300))


def compare_runs(a: Path, b: Path, out: Path | None, max_slowdown: float | None) -> Verdict:
    if out and out.suffix != ".html":
        raise UsageError(f"--out must end in .html, and {out} does not")
    runs = assess(a), assess(b)
    for path in (one.run.path for one in runs if one.run.plan.kind == "proxy"):
        raise UsageError(f"{path} is a proxy's folder and has no levels; give its recording to run --workload first")
    console, result = open_console(), compare(*runs, max_slowdown)
    say(console, f"A: {a}\nB: {b}\n")
    console.print(table(result.rates), "")
    if result.differences[1:]:
        console.print(table(result.differences, 3), "")
    say(console, f"{result.word.upper()}: {result.headline}", STYLES[result.verdict])
    for line in result.changes:
        say(console, f"  - {line}")
    for line in result.warnings:
        say(console, f"  Warning: {line}", "yellow")
    if result.next_test:
        say(console, f"  Next test: {result.next_test}")
    out = out or b / "compare.html"
    write(out, render("compare.html", result=result, chart=_chart(result), names=[str(a), str(b)]))
    say(console, f"\nReport: {out}")
    return result.verdict
