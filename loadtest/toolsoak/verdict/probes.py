"""The verdicts of `diagnose`, `reproduce` and `proxy`."""

from collections import defaultdict

import numpy as np

from toolsoak.store.reader import Run
from toolsoak.text import count, percent
from toolsoak_validators import Boundary

from . import stats
from .concentration import first_boundary
from .figures import rate_of
from .gate import MIN_JUDGED, run_doubts
from .rows import JUDGED, End, Mask, Rows
from .stats import Sample, pooled
from .summary import Summary
from .wording import share

REPLAY = "replay"
SIGNIFICANT = 0.01
_MAX_WRONG_IN_A_CELL = 0.1


def _close(run: Run, rows: Rows, summary: Summary, doubts: list[str], passed: str) -> None:
    """Ends a verdict that has found no failure."""
    if doubts := [*run_doubts(run, rows, summary), *doubts]:
        summary.reasons, summary.headline = doubts, "Nothing failed, but too little was seen to say more."
    else:
        summary.verdict, summary.headline = "pass", passed


def decide_proxy(run: Run, rows: Rows, summary: Summary) -> None:
    judged = int(rows.among(JUDGED).sum())
    faulty = (rows.end == End.CORRUPT) | rows.has("history-rejected")
    if passed_through := (run.finished.extra.get("not_judged", 0) if run.finished else 0):
        summary.notes.append(f"{count(passed_through, 'request')} to other paths passed through and were not judged.")
    if faulty.any():
        summary.verdict, summary.boundary = "fail", first_boundary(rows, faulty)
        summary.headline = (
            f"{faulty.sum():,} of {count(len(rows), 'chat completion')} went wrong, first at {summary.boundary}."
        )
        summary.reasons = [f"{one.symptom} at {one.boundary}: {one.count:,}." for one in summary.symptoms]
    else:
        doubts = [] if judged else ["No chat completion was judged. Point the agent's base URL at the proxy."]
        _close(run, rows, summary, doubts, f"No fault in {count(judged, 'judged chat completion')}.")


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
    everything = rate_of(pooled(samples.values()))
    if not events.any():
        doubts = [] if everything.trials >= MIN_JUDGED else [f"Only {everything.trials} replays. Raise --budget."]
        passed = (
            f"The fault did not come back: 0 of {everything.trials:,} replays, so under {percent(everything.high)}."
        )
        _close(run, rows, summary, doubts, passed)
        return
    summary.verdict, summary.boundary = "fail", first_boundary(rows, events)
    summary.reasons = [f"Alone: {share(alone)}.", *(f"At concurrency {n}: {share(one)}." for n, one in loaded.items())]
    # The original level was chosen before these samples were taken, so it alone is tested.
    if loaded and stats.fisher(alone, loaded[max(loaded)]) < SIGNIFICANT:
        lowest = min(level for level, sample in loaded.items() if shows_fault(alone, sample))
        summary.load_dependent, summary.onset_concurrency = True, lowest
        below = max(level for level in samples if level < lowest)
        when = f"under load: from concurrency {lowest}, and not at {below}"
    elif alone.events:
        summary.load_dependent, when = False if loaded else None, "at concurrency 1, so it needs no load"
    else:
        when = "under load, but too seldom to rule it out at concurrency 1; raise --budget"
    summary.headline = f"The fault came back {when}. Its boundary is {summary.boundary}."


# diagnose


def decide_diagnosis(run: Run, rows: Rows, summary: Summary) -> None:
    cells = {stage.name: rows.stage == number for number, stage in enumerate(summary.stages, 1)}
    wrong = ~rows.among((End.CLEAN, End.ABORTED, End.OVERLOAD, End.OUR_ERROR))

    def broken(chosen: Mask) -> bool:
        """One corrupt response is a fault. Other misses must be more than a healthy model's."""
        often = stats.lower(int((chosen & wrong).sum()), int(chosen.sum()), 0.01) > _MAX_WRONG_IN_A_CELL
        return bool((chosen & (rows.end == End.CORRUPT)).any()) or often

    loops = {s.tags["reasoning"]: cells[s.name] & (rows.turn > 0) for s in summary.stages if "reasoning" in s.tags}
    working = [field for field, later in loops.items() if later.any() and not broken(later)]
    summary.table = [["cell", "against", "changes", "clean", "corrupt", "mismatch", "other", "raw", "result"]]
    failed: dict[str, Boundary | None] = {}
    for stage in summary.stages:
        chosen, against = cells[stage.name], stage.tags.get("against", "")
        result = "ok" if stage.judged else "undecided"
        if (
            "reasoning" in stage.tags
            and broken(loops[stage.tags["reasoning"]])
            and not broken(chosen & (rows.turn == 0))
        ):
            if working and not (chosen & (rows.end == End.CORRUPT)).any():
                result = "not accepted"
            else:
                layer = first_boundary(rows, chosen & wrong)
                failed[stage.name] = (
                    layer if layer in (Boundary.SERVER_PARSER, Boundary.TRANSPORT) else Boundary.HISTORY
                )
        elif broken(chosen):
            corrupt = chosen & (rows.end == End.CORRUPT)
            layer = first_boundary(rows, corrupt if corrupt.any() else chosen & wrong)
            only_here = "candidate" in stage.tags and against not in failed and layer is Boundary.GENERATION
            failed[stage.name] = Boundary.RUNTIME if only_here else layer
        if stage.name in failed:
            result = f"FAIL: {failed[stage.name]}"
        counts = [stage.outcomes.get(name, 0) for name in ("clean", "corrupt", "mismatch")]
        numbers = [*counts, stage.requests - sum(counts), stage.raw_checked]
        summary.table.append([stage.name, against, stage.tags["changes"], *map(str, numbers), result])
    summary.notes += _reasoning_note(rows, loops, working)
    summary.not_tried = _undecided(run, rows, summary)
    if not failed:
        doubts = [f"Nothing was judged in {s.name}." for s in summary.stages if not s.judged]
        _close(run, rows, summary, doubts, f"No cell failed in {count(len(rows), 'request')}.")
        return
    first = next(stage for stage in summary.stages if stage.name in failed)
    summary.verdict, summary.boundary = "fail", failed[first.name]
    summary.headline = f"The first broken boundary is {summary.boundary}: it breaks with {first.tags['changes']}."
    for stage in summary.stages:
        if stage.name in failed and stage.tags.get("against") not in failed:
            sample = Sample(int((cells[stage.name] & wrong).sum()), stage.requests)
            summary.reasons.append(
                f"{stage.name} ({stage.tags['changes']}): {share(sample)} wrong, at {failed[stage.name]}."
            )
    if first.concurrency == 1:
        summary.load_dependent = False
    else:
        single = [
            cells[s.name] for s in summary.stages if s.concurrency == 1 and s.judged and "reasoning" not in s.tags
        ]
        alone = Sample(sum(int((one & wrong).sum()) for one in single), sum(int(one.sum()) for one in single))
        loaded = Sample(int((cells[first.name] & wrong).sum()), first.requests)
        summary.load_dependent = True if stats.fisher(alone, loaded) < SIGNIFICANT else None


def _reasoning_note(rows: Rows, loops: dict[str, Mask], working: list[str]) -> list[str]:
    if not working:
        return []
    turns = "A second turn works: the call is made once, its result keeps the id, and the model goes on."
    if "none" not in working:
        return [turns, f"This endpoint needs the reasoning sent back, in {' or '.join(working)}."]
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
        f"model against parser, without the raw text ({run.plan.servers[0].raw_note})": not rows.raw_checked.any(),
        "one quant or build against another (--candidate-url)": "candidate" not in names,
        "a real agent's request (--request FILE)": "agent" not in names,
        "the agent's own handling of calls and history (toolsoak proxy)": True,
        "faults rarer than a cell's few requests can show (toolsoak run)": True,
    }
    return [text for text, missing in gaps.items() if missing]
