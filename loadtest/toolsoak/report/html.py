"""report.html: one file that needs no network and runs no script."""

import shlex
from typing import NamedTuple

from toolsoak.text import percent
from toolsoak.verdict.assess import Assessment
from toolsoak.verdict.figures import rate
from toolsoak.verdict.summary import Summary
from toolsoak_validators import BOUNDARIES, Boundary

from . import plots, tables
from .examples import Example
from .pages import render


class Tile(NamedTuple):
    label: str
    value: str
    note: str
    alarm: bool = False


def _tiles(summary: Summary) -> list[Tile]:
    """The figures that someone who decides on a rollout asks for first."""
    stages = summary.stages
    total = rate(sum(stage.corruption.events for stage in stages), sum(stage.judged for stage in stages))
    clean, top = summary.highest_clean_concurrency, max(stage.concurrency for stage in stages)
    tiles = [
        Tile("Corrupt", percent(total.rate), f"{total.events:,} of {total.trials:,} judged", total.events > 0),
        Tile("No corruption up to", f"concurrency {clean}" if clean else "no level", f"tried up to {top}"),
    ]
    if summary.verdict == "fail":
        onset = f", from {summary.onset_concurrency}" if summary.onset_concurrency else ""
        answer = {True: f"yes{onset}", False: "no", None: "not settled"}[summary.load_dependent]
        tiles.append(Tile("Caused by load", answer, _baseline(summary), bool(summary.load_dependent)))
        tiles.append(Tile("First broken layer", summary.boundary or "unknown", _symptom(summary), True))
    else:
        mismatches, errors = (summary.outcomes.get(name, 0) for name in ("mismatch", "error"))
        tiles.append(Tile("Mismatches", f"{mismatches:,}", "not the expected call"))
        tiles.append(Tile("Errors", f"{errors:,}", f"of {summary.requests:,} requests"))
    return tiles


def _baseline(summary: Summary) -> str:
    stage = next((stage for stage in summary.stages if stage.role == "baseline"), None)
    return f"baseline: {stage.outcomes.get('clean', 0):,} of {stage.requests:,} clean" if stage else "no baseline"


def _symptom(summary: Summary) -> str:
    return next((one.symptom for one in summary.symptoms if one.boundary == summary.boundary), "")


def replay_command(assessment: Assessment, example: Example) -> str:
    """The folder holds no secret, so the command names what must be given again."""
    settings, path = assessment.run.plan.settings, str(assessment.run.path)
    key = ["--api-key-env", settings.api_key_env] if settings.api_key_env else []
    headers = [word for name in settings.header_names for word in ("--header", f"{name}=VALUE")]
    folder = f"./{path}" if path.startswith("-") else path
    return shlex.join(["toolsoak", "reproduce", folder, "--id", str(example.exchange.id), *key, *headers])


def page(assessment: Assessment, examples: list[Example]) -> str:
    summary, plan = assessment.summary, assessment.run.plan
    ramp = summary.kind == "run" and summary.requests > 0
    return render(
        "report.html",
        summary=summary,
        plan=plan,
        tables=tables,
        tiles=_tiles(summary) if ramp else [],
        sign=BOUNDARIES[Boundary(summary.boundary)].sign if summary.boundary else None,
        rate_chart=plots.rate_by_level(summary, plan.settings.max_corruption_rate) if ramp else None,
        timeline=list(plots.timeline(assessment)) if summary.requests else [],
        sampled={key for sample in assessment.run.samples for key in sample.values},
        capacity=list(plots.capacity(summary)),
        variables=list(dict.fromkeys(one.variable for one in summary.slices)),
        examples=[(example, replay_command(assessment, example)) for example in examples],
    )
