"""A run folder in, its summary out."""

from pathlib import Path
from typing import NamedTuple

from toolsoak.store.reader import Run, open_run
from toolsoak_validators import BOUNDARIES, Boundary

from . import gate, probes
from .figures import figures
from .rows import Rows, load
from .summary import Summary

_DECIDE = {
    "run": gate.decide,
    "diagnose": probes.decide_diagnosis,
    "reproduce": probes.decide_reproduction,
    "proxy": probes.decide_proxy,
}


class Assessment(NamedTuple):
    run: Run
    rows: Rows
    summary: Summary


def summarise(run: Run, rows: Rows) -> Summary:
    summary = figures(run, rows)
    _DECIDE[run.plan.kind](run, rows, summary)
    if summary.boundary:
        summary.next_test = BOUNDARIES[Boundary(summary.boundary)].next_test
    return summary


def assess(path: Path) -> Assessment:
    run = open_run(path)
    rows = load(run)
    return Assessment(run, rows, summarise(run, rows))
