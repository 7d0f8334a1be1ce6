"""The tables of a summary, as text cells. Every format shows the same ones."""

from toolsoak.text import percent
from toolsoak.verdict.summary import Rate, Slice, Spread, StageSummary, Summary
from toolsoak_validators import SYMPTOMS

Rows = list[list[str]]


def bounds(rate: Rate) -> str:
    return f"{percent(rate.low).removesuffix('%')}–{percent(rate.high)}" if rate.trials else "–"


def level(stage: StageSummary) -> str:
    return str(stage.concurrency or "any")


def outcomes(summary: Summary) -> Rows:
    rows = [["stage", "level", "held", "sent", "corrupt", "rate", "95% bounds", "mismatch", "error", "other"]]
    for stage in summary.stages:
        got = stage.outcomes.get
        other = got("truncated", 0) + got("aborted", 0)
        rows.append([
            stage.name, level(stage), f"{stage.achieved_concurrency:.1f}", f"{stage.requests:,}",
            f"{got('corrupt', 0):,}", percent(stage.corruption.rate), bounds(stage.corruption),
            f"{got('mismatch', 0):,}", f"{got('error', 0):,}", f"{other:,}",
        ])  # fmt: skip
    return rows


def _milliseconds(spread: Spread | None) -> str:
    if spread is None:
        return "–"
    return " / ".join(f"{value * 1000:,.{1 if value < 0.1 else 0}f}" for value in (spread.p50, spread.p99))


def capacity(summary: Summary) -> Rows:
    rows = [["stage", "req/s", "goodput/s", "tokens/s", "first token ms", "per token ms", "duration ms"]]
    for stage in summary.stages:
        rates = [f"{stage.requests_per_second:,.1f}", f"{stage.goodput:,.1f}", f"{stage.output_tokens_per_second:,.0f}"]
        rows.append(
            [stage.name, *rates, *map(_milliseconds, (stage.ttft, stage.time_per_output_token, stage.duration))]
        )
    return rows


def symptoms(summary: Summary, meanings: bool = False) -> Rows:
    rows = [["symptom", "boundary", *["meaning"] * meanings, "responses"]]
    for one in summary.symptoms:
        rows.append([one.symptom, one.boundary, *[SYMPTOMS[one.symptom].meaning] * meanings, f"{one.count:,}"])
    return rows


def _slices(summary: Summary, variable: str) -> list[Slice]:
    return [one for one in summary.slices if one.variable == variable]


def slices(summary: Summary, variable: str) -> Rows:
    rows = [[variable, "sent", "corrupt", "rate", "mismatch", "error"]]
    for one in _slices(summary, variable):
        faults = [f"{one.corruption.events:,}", percent(one.corruption.rate), f"{one.mismatch.events:,}"]
        rows.append([one.value, f"{one.requests:,}", *faults, f"{one.errors:,}"])
    return rows


def marked_slices(summary: Summary, variable: str) -> list[int]:
    """The rows in which the verdict found the faults to concentrate."""
    marked = {one.value for one in summary.concentration if one.variable == variable}
    return [at for at, one in enumerate(_slices(summary, variable)) if one.value in marked]


def faulty_stages(summary: Summary) -> list[int]:
    return [at for at, stage in enumerate(summary.stages) if stage.corruption.events]


def raw_checked(summary: Summary) -> str:
    return f"Raw text checked in {summary.raw_checked:,} of {summary.requests:,} responses."


def gaps_label(summary: Summary) -> str:
    return "Not decided" if summary.kind == "diagnose" else "Not tried"


def facts(summary: Summary) -> list[str]:
    """What goes with any verdict."""
    clean = summary.highest_clean_concurrency
    highest = f"Highest level with no corruption: {clean}." if clean else "No level was shown free of corruption."
    return [highest, raw_checked(summary)] if summary.kind == "run" else [raw_checked(summary)]
