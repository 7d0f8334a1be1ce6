"""`toolsoak diagnose`: a matrix in which each cell changes one thing from an earlier cell."""

from .conduct import Procedure, conduct

# isort: split
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolsoak.engine.session import Session
from toolsoak.errors import UsageError
from toolsoak.plan import Case, Plan, Settings, Stage
from toolsoak.target.access import Access
from toolsoak.verdict.summary import Summary
from toolsoak.workload import files
from toolsoak.workload.presets import ASSUMED_CONTEXT

REPEATS, LOAD, LONG_CONTEXT = 10, 32, 64_000
_MAX_RECORDED = 5


class Cell(NamedTuple):
    name: str
    against: str
    changes: str
    case: dict[str, Any]  # what it changes in that cell's case
    loaded: bool = False
    tags: dict[str, str] = {}  # noqa: RUF012


def _cells(load: int, context: int, candidate: bool) -> list[Cell]:
    loop = {"family": "multi-turn", "turns": 3}
    cells = [
        Cell("plain", "", "the simplest request", {}),
        Cell("streaming", "plain", "streaming", {"stream": True}),
        Cell("auto", "streaming", "tool_choice auto", {"tool_choice": "auto"}),
        Cell("long-context", "auto", f"a context of {context:,} tokens", {"context_tokens": context, "prefix": "cold"}),
        Cell("thinking", "auto", "thinking on", {"thinking": True}),
        Cell("load", "thinking", f"concurrency {load}", {}, loaded=True),
    ]
    for field in ("reasoning", "reasoning_content", ""):
        name, changes = f"turns-{field or 'none'}", f"later turns, reasoning {f'in {field}' if field else 'left out'}"
        cells.append(
            Cell(name, "thinking", changes, loop | {"reasoning_field": field}, tags={"reasoning": field or "none"})
        )
    if candidate:
        cells.append(Cell("candidate", "thinking", "the candidate", {}, tags={"candidate": "yes"}))
        cells.append(
            Cell("candidate-long", "long-context", "the candidate, long context", {}, tags={"candidate": "yes"})
        )
        cells.append(Cell("candidate-load", "load", "the candidate under load", {}, True, {"candidate": "yes"}))
    return cells


class _Matrix:
    def __init__(self, load: int, candidate: bool, recorded: list[Case]) -> None:
        self._load, self._candidate, self._recorded = load, candidate, recorded
        self._cells: list[Cell] = []
        self._intended: dict[str, Case] = {}

    def cases(self, context_length: int | None) -> list[Case]:
        room = context_length or ASSUMED_CONTEXT
        self._cells = _cells(self._load, int(min(LONG_CONTEXT, room * 0.7)), self._candidate)
        cases = {"": Case(id="", family="echo", stream=False, tool_choice="required", output_tokens=60)}
        for cell in self._cells:
            cases[cell.name] = replace(cases[cell.against], id=cell.name, **cell.case)
        self._intended = cases
        return [*list(cases.values())[1:], *self._recorded[:_MAX_RECORDED]]

    def lay_out(self, plan: Plan) -> None:
        plan.kind, repeats = "diagnose", plan.settings.requests or REPEATS
        for number, cell in enumerate(self._cells):
            level = self._load if cell.loaded else 1
            requests = max(repeats, 8 * level) if cell.loaded else repeats * plan.cases[number].turns
            tags = {"against": cell.against, "changes": cell.changes, **cell.tags}
            if any(getattr(plan.cases[number], key) != getattr(self._intended[cell.name], key) for key in cell.case):
                tags["dropped"] = "yes"  # preflight found that the server refuses what this cell changes
            server = int("candidate" in tags)
            plan.stages.append(_stage(cell.name, level, requests, {number: 1}, server, tags))
        if mix := dict.fromkeys(range(len(self._cells), len(plan.cases)), 1):
            tags = {"against": "auto", "changes": "the agent's recorded request"}
            plan.stages.append(_stage("agent", 1, repeats * len(mix), mix, 0, tags))
        if len(self._recorded) > _MAX_RECORDED:
            plan.notes.append(f"Only the first {_MAX_RECORDED} of {len(self._recorded):,} recorded requests are sent.")


def _stage(name: str, level: int, requests: int, mix: dict[int, int], server: int, tags: dict[str, str]) -> Stage:
    return Stage(
        name=name, role="probe", concurrency=level, requests=requests, mix=mix, server=server, keep_all=True, tags=tags
    )


def _drive(session: Session) -> None:
    for stage in session.plan.stages:
        session.run(stage)


def diagnose(settings: Settings, access: Access, out: Path | None, load: int | None, request: str | None) -> Summary:
    if request is not None and not Path(request).is_file():
        raise UsageError(f"--request {request} is not a file; give a proxy's recording.jsonl or a request body")
    recorded = files.load([str(Path(request).absolute())]) if request else []
    matrix = _Matrix(load or LOAD, len(settings.base_urls) > 1, recorded)
    settings.workload = ["diagnose"]
    return conduct(Procedure("diagnose", matrix.cases, matrix.lay_out, _drive, load or LOAD), settings, access, out)
