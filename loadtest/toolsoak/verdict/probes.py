"""The verdicts of `diagnose`, `reproduce` and `proxy`."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from toolsoak.plan.schedule import MIN_JUDGED
from toolsoak.store.reader import Run
from toolsoak.text import count, percent
from toolsoak_validators import SYMPTOMS, Boundary, judge_exchange

from . import stats
from .concentration import first_boundary
from .figures import rate_of
from .gate import run_doubts
from .rows import JUDGED, End, Mask, Rows
from .stats import Sample, pooled
from .summary import StageSummary, Summary
from .wording import share

REPLAY = "replay"
SIGNIFICANT = 0.01
_MAX_MISSES, _MAX_ERRORS = 0.1, 0.01  # in a cell of the matrix
_MISSES, _ERRORS = (End.MISMATCH, End.TRUNCATED), (End.SERVER_ERROR, End.REFUSED)
#: What the proxy counts beside its rows.
_PROXY_NOTES = {
    "not_judged": "Passed through and not judged (other paths, or no readable chat completion)",
    "without_tools": "Requests that offered the model no tool",
    "not_resumed": "Responses with tool calls that the agent never sent back (it stopped, or did not see them)",
}


def _close(run: Run, rows: Rows, summary: Summary, doubts: list[str], passed: str) -> None:
    """Ends a verdict that has found no failure."""
    if doubts := [*run_doubts(run, rows, summary), *doubts]:
        summary.reasons, summary.headline = doubts, "Nothing failed, but too little was seen to say more."
    else:
        summary.verdict, summary.headline = "pass", passed


def decide_proxy(run: Run, rows: Rows, summary: Summary) -> None:
    judged = int(rows.among(JUDGED).sum())
    faulty = rows.among((End.CORRUPT, End.SERVER_ERROR)) | rows.has("history-rejected")
    counts = run.finished.extra if run.finished else {}
    summary.notes += [f"{text}: {counts[key]:,}." for key, text in _PROXY_NOTES.items() if counts.get(key)]
    if faulty.any():
        summary.verdict, summary.boundary = "fail", first_boundary(rows, faulty)
        total = count(len(rows), "chat completion")
        summary.headline = f"{faulty.sum():,} of {total} went wrong. The first broken boundary is {summary.boundary}."
        summary.reasons = [
            f"{one.symptom} at {one.boundary}: {one.count:,}. {SYMPTOMS[one.symptom].next_test}"
            for one in summary.symptoms
        ]
        return
    doubts = [] if len(rows) else ["No chat completion came through. Point the agent's base URL at the proxy."]
    if refused := int(rows.among((End.REFUSED, End.OVERLOAD)).sum()):
        doubts.append(f"The server refused {count(refused, 'request')}. Its answers are in evidence/proxy.jsonl.")
    if len(rows) and not judged:
        doubts.append("No chat completion ran to its end.")
    if misses := int(rows.among(_MISSES).sum()):
        summary.notes.append(f"Mismatches or truncations, which a healthy model has now and then: {misses:,}.")
    _close(run, rows, summary, doubts, f"No broken boundary in {count(judged, 'judged chat completion')}.")


# reproduce


def replay_samples(run: Run, rows: Rows) -> tuple[dict[int, Sample], Mask]:
    """How often the replayed requests failed again at each level, and which rows did."""
    replayed = np.array([case.family == REPLAY for case in run.plan.cases])[rows.case]
    sought = run.stages[0].stage.tags.get("outcome") if run.stages else None
    ends = {"mismatch": (End.CORRUPT, End.MISMATCH), "truncated": (End.CORRUPT, End.TRUNCATED)}
    wrong = (End.SERVER_ERROR,) if sought == "error" else ends.get(str(sought), (End.CORRUPT,))
    events, trials = replayed & rows.among(wrong), replayed & rows.among((*JUDGED, *wrong))
    by_level = defaultdict(list)
    for log in run.stages:
        by_level[log.stage.concurrency].append(rows.sample(rows.span(log.stage.number), events, trials))
    return {level: pooled(by_level[level]) for level in sorted(by_level)}, events


def shows_fault(alone: Sample, loaded: Sample) -> bool:
    """Whether one level has the fault, given that some level is known to have it and concurrency 1 not."""
    return loaded.events > 0 if not alone.events else stats.fisher(alone, loaded) < SIGNIFICANT


def decide_reproduction(run: Run, rows: Rows, summary: Summary) -> None:
    samples, events = replay_samples(run, rows)
    summary.table = [["concurrency", "replays", "failed", "rate", "95% bounds"]]
    for level, sample in samples.items():
        rate = rate_of(sample)
        bounds = f"{percent(rate.low)} to {percent(rate.high)}"
        summary.table.append([str(level), f"{rate.trials:,}", f"{rate.events:,}", percent(rate.rate), bounds])
    alone, loaded = samples.get(1, Sample()), {level: sample for level, sample in samples.items() if level > 1}
    if not events.any():
        _decide_without_events(run, rows, summary, samples)
        return
    summary.verdict, summary.boundary = "fail", first_boundary(rows, events)
    summary.reasons = [f"Alone: {share(alone)}."]
    if loaded:
        summary.reasons.append(f"At concurrency {max(loaded)}: {share(loaded[max(loaded)])}.")
    # The original level was chosen before these samples were taken, so it alone is tested.
    if loaded and stats.fisher(alone, loaded[max(loaded)]) < SIGNIFICANT:
        lowest = min(level for level, sample in loaded.items() if shows_fault(alone, sample))
        summary.load_dependent, summary.onset_concurrency = True, lowest
        when = f"{'alone, and more often' if alone.events else 'under load,'} from concurrency {lowest}"
        if (below := max(level for level in samples if level < lowest)) > 1:
            bound = percent(rate_of(samples[below]).high)
            summary.reasons.append(
                f"At {below}, the highest level tried below: {share(samples[below])}, under {bound}."
            )
    elif alone.events:
        summary.load_dependent, when = False if loaded else None, "at concurrency 1, so it needs no load"
    else:
        when = "under load, but too seldom to rule it out at concurrency 1; raise --budget"
    summary.headline = f"The fault came back {when}. Its boundary is {summary.boundary}."


def _decide_without_events(run: Run, rows: Rows, summary: Summary, samples: dict[int, Sample]) -> None:
    replays = pooled(samples.values()).trials
    if (corrupt := rows.end == End.CORRUPT).any():
        summary.verdict, summary.boundary = "fail", first_boundary(rows, corrupt)
        summary.headline = f"The replays did not fail again, but other requests did, at {summary.boundary}."
        summary.reasons = [f"0 of {replays:,} replays failed. Corrupt in the background load: {corrupt.sum():,}."]
        return
    level = max(samples, default=1)
    top = rate_of(samples.get(level, Sample()))
    few = f"Only {count(top.trials, 'replay')} could be judged at concurrency {level}. Raise --budget."
    bound = f"0 of {top.trials:,} replays at concurrency {level}, so under {percent(top.high)}"
    _close(run, rows, summary, [few] if top.trials < MIN_JUDGED else [], f"The fault did not come back: {bound}.")


# diagnose


class _Matrix:
    """The cells of a diagnosis, each with its rows and its result."""

    def __init__(self, rows: Rows, stages: list[StageSummary]) -> None:
        self.rows, self.stages = rows, {stage.name: stage for stage in stages}
        self.cells = {stage.name: rows.stage == number for number, stage in enumerate(stages, 1)}
        self.corrupt, self.wrong = rows.end == End.CORRUPT, rows.among((End.CORRUPT, *_MISSES, *_ERRORS))
        #: The later turns, by the field in which they sent the reasoning back.
        self.loops = {
            s.tags["reasoning"]: self.cells[s.name] & (rows.turn > 0) for s in stages if "reasoning" in s.tags
        }
        self.working = [field for field, later in self.loops.items() if self._sound(later)]
        self.failed: dict[str, Boundary | None] = {}
        self.results = {stage.name: self._result(stage) for stage in stages}

    def sample(self, *names: str) -> Sample:
        return pooled(self._sample(self.cells[name]) for name in names if name in self.cells)

    def _sample(self, chosen: Mask) -> Sample:
        return Sample(int((chosen & self.wrong).sum()), int(chosen.sum()))

    def stands_out(self, stage: StageSummary) -> bool:
        """Whether a cell is wrong more often than chance allows, beside all the cells that it builds on."""
        before, name = [], stage.name
        while name := self.stages[name].tags.get("against", "") if name in self.stages else "":
            before.append(name)
        own = self.loops.get(stage.tags.get("reasoning", ""), self.cells[stage.name])
        return not before or stats.fisher(self.sample(*before), self._sample(own)) < SIGNIFICANT

    def _count(self, chosen: Mask, ends: tuple[End, ...]) -> int:
        return int((chosen & self.rows.among(ends)).sum())

    def _broken(self, chosen: Mask) -> bool:
        """One corrupt response is a fault. Misses and errors must be more than a healthy server's."""
        limits, size = ((_MISSES, _MAX_MISSES), (_ERRORS, _MAX_ERRORS)), int(chosen.sum())
        often = any(stats.lower(self._count(chosen, ends), size, SIGNIFICANT) > limit for ends, limit in limits)
        return often or bool((chosen & self.corrupt).any())

    def _sound(self, chosen: Mask) -> bool:
        size = int(chosen.sum())
        flaws = self._count(chosen, (End.CORRUPT, *_ERRORS)) or self._count(chosen, _MISSES) > _MAX_MISSES * size
        return not flaws and 2 * self._count(chosen, (End.CLEAN,)) > size

    def _result(self, stage: StageSummary) -> str:
        chosen, later = self.cells[stage.name], self.loops.get(stage.tags.get("reasoning", ""))
        corrupt = chosen & self.corrupt
        layer = first_boundary(self.rows, corrupt if corrupt.any() else chosen & self.wrong)
        if later is not None and self._broken(later) and not (chosen & ~later & self.wrong).any():
            if self.working and not self._count(later, (End.CORRUPT, End.SERVER_ERROR)):
                return "not accepted"
            if layer not in (Boundary.SERVER_PARSER, Boundary.TRANSPORT) and self.stands_out(stage):
                layer = Boundary.HISTORY
        elif not self._broken(chosen):
            return "not tried" if "dropped" in stage.tags else "ok" if self._sound(chosen) else "undecided"
        elif "candidate" in stage.tags and layer in (Boundary.GENERATION, Boundary.UNKNOWN) and self._only_candidate():
            layer = Boundary.RUNTIME
        self.failed[stage.name] = layer
        return f"FAIL: {layer}"

    def _only_candidate(self) -> bool:
        theirs = [stage for stage in self.stages.values() if "candidate" in stage.tags]
        official = [name for name, stage in self.stages.items() if not stage.tags.keys() & {"candidate", "reasoning"}]
        worse = stats.fisher(self.sample(*official), self.sample(*(stage.name for stage in theirs))) < SIGNIFICANT
        return worse and not any(stage.tags["against"] in self.failed for stage in theirs)


def decide_diagnosis(run: Run, rows: Rows, summary: Summary) -> None:
    matrix = _Matrix(rows, summary.stages)
    summary.table = [["cell", "against", "changes", "clean", "corrupt", "mismatch", "other", "raw", "result"]]
    for stage in summary.stages:
        counts = [stage.outcomes.get(name, 0) for name in ("clean", "corrupt", "mismatch")]
        numbers = map(str, [*counts, stage.requests - sum(counts), stage.raw_checked])
        labels = [stage.name, stage.tags["against"], stage.tags["changes"]]
        summary.table.append([*labels, *numbers, matrix.results[stage.name]])
    summary.notes += [*_reasoning_note(matrix), *_agent_note(run, matrix)]
    summary.not_tried = _undecided(run, rows, summary)
    failed = [stage for stage in summary.stages if stage.name in matrix.failed]
    if not failed:
        doubts = [
            f"{s.name} is undecided: {s.outcomes.get('clean', 0):,} of {s.requests:,} clean. Raise --requests."
            for s in summary.stages
            if matrix.results[s.name] == "undecided"
        ]
        _close(run, rows, summary, doubts, f"No cell failed in {count(len(rows), 'request')}.")
        return
    first = failed[0]
    summary.load_dependent = _load_dependence(matrix, first)
    clear = summary.load_dependent or matrix.stands_out(first)
    summary.verdict, summary.boundary = "fail", matrix.failed[first.name]
    how = "it breaks with {}" if clear else "first seen with {}, but too seldom to call that the cause"
    summary.headline = f"The first broken boundary is {summary.boundary}: {how.format(first.tags['changes'])}."
    summary.reasons = [
        f"{s.name} ({s.tags['changes']}): {share(matrix.sample(s.name))} wrong, at {matrix.failed[s.name]}."
        for s in failed
        if s.tags["against"] not in matrix.failed
    ]


def _load_dependence(matrix: _Matrix, first: StageSummary) -> bool | None:
    alone = [stage for stage in matrix.stages.values() if stage.concurrency == 1]
    if any(stage.name in matrix.failed for stage in alone):
        return False if first.concurrency == 1 else None
    same_server = (stage for stage in alone if ("candidate" in stage.tags) == ("candidate" in first.tags))
    names = [stage.name for stage in same_server if matrix.results[stage.name] != "not accepted"]
    return stats.fisher(matrix.sample(*names), matrix.sample(first.name)) < SIGNIFICANT or None


def _agent_note(run: Run, matrix: _Matrix) -> Iterator[str]:
    """A recorded request seldom says which call is due, so a reply without one is clean. It is still worth knowing."""
    saved = (one for one in run.evidence() if one.context.get("stage") == "agent") if "agent" in matrix.cells else ()
    if called := [bool(judge_exchange(exchange).message.calls) for exchange in saved]:
        yield f"The agent's requests got a tool call in {sum(called):,} of {count(len(called), 'response')}."


def _reasoning_note(matrix: _Matrix) -> list[str]:
    rows, loops, working = matrix.rows, matrix.loops, matrix.working
    if not working:
        return []
    turns = "A second turn works: the call is made once, its result keeps the id, and the model goes on."
    if matrix.results.get("turns-none") == "not accepted" or matrix.failed.get("turns-none") is Boundary.HISTORY:
        return [turns, f"This endpoint needs the reasoning sent back, in {' or '.join(working)}."]
    if "none" not in working or any(
        "dropped" in stage.tags for stage in matrix.stages.values() if stage.name == "thinking"
    ):
        return [turns, "Whether this endpoint needs the reasoning sent back is undecided."]
    sizes = {
        field: float(np.nanmean(rows.prompt_tokens[later]))
        for field, later in loops.items()
        if np.isfinite(rows.prompt_tokens[later]).any()
    }
    read = [field for field in working if sizes.get(field, 0) > sizes.get("none", np.inf) + 8]
    seen = f" It puts {' and '.join(read)} into the prompt." if read else ""
    return [turns, f"This endpoint does not need the reasoning sent back.{seen}"]


def _undecided(run: Run, rows: Rows, summary: Summary) -> list[str]:
    names = {stage.name for stage in summary.stages}
    gaps = {
        **{f"{s.tags['changes']}, because the run stopped before it": s.name not in names for s in run.plan.stages},
        **{f"{s.tags['changes']}, which the server does not take": "dropped" in s.tags for s in summary.stages},
        f"model against parser, without the raw text ({run.plan.servers[0].raw_note})": not rows.raw_checked.any(),
        "one quant or build against another (--candidate-url)": len(run.plan.servers) == 1,
        "a real agent's request (--request FILE)": run.plan.built_in,
        "the agent's own handling of calls and history (toolsoak proxy)": True,
        "faults rarer than a cell's few requests can show (toolsoak run)": True,
    }
    return [text for text, missing in gaps.items() if missing]
