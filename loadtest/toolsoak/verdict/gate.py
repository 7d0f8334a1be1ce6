"""The verdict of `toolsoak run`, and its reasons in words."""

from collections.abc import Iterator

import numpy as np

from toolsoak.plan import Stage
from toolsoak.plan.schedule import MIN_JUDGED
from toolsoak.store.reader import Run
from toolsoak.text import count, percent

from . import onset, stats, time_course, wording
from .concentration import concentration, first_boundary
from .limits import CONFIDENCE, MAX_ERROR_RATE, Failure, Limits
from .rows import CORRUPT, ERROR, KINDS, MISMATCH, TRUNCATED, End, Kind, Rows
from .spike import spike
from .summary import Rise, Summary


def decide(run: Run, rows: Rows, summary: Summary) -> None:
    stages = [log.stage for log in run.stages]
    limits = Limits(run, rows, summary)
    failures = list(limits.failures())
    rises = {kind: found for kind in KINDS if (found := onset.rise(rows, stages, kind))}
    for kind in KINDS:
        shifts = time_course.shifts(rows, stages, kind)
        summary.shifts += shifts
        # Corruption and errors have limits of their own. Their course only explains a failure.
        fails = kind not in (CORRUPT, ERROR) or any(failure.kind is kind for failure in failures)
        said = [(wording.shift(kind, one), one.decisive) for one in shifts]
        if kind in rises:
            said.insert(0, (wording.rise(kind, rises[kind]), kind is CORRUPT or rises[kind].cause != "episode"))
        elif kind in (MISMATCH, TRUNCATED) and (odd := spike(rows, stages, kind)) and odd.confirmed:
            said.append((wording.spike(kind, odd), True))
        failures += [Failure(kind, text) for text, decisive in said if fails and decisive]
        summary.notes += [text for text, decisive in said if not (fails and decisive)]
    summary.windows = time_course.windows(rows, stages)
    summary.highest_clean_concurrency = _highest_clean(summary)
    summary.not_tried = wording.not_tried(run, rows)
    doubts = [*run_doubts(run, rows, summary), *_stage_doubts(run, rows, summary), *limits.untested()]
    if all(failure.kind is not MISMATCH for failure in failures):
        summary.notes += [wording.concentration(MISMATCH, one) for one in concentration(rows, MISMATCH)]
    if failures:
        failures.sort(key=lambda failure: KINDS.index(failure.kind))
        # The gravest kind explains the run, unless only another one has a course to tell.
        with_load = (one.kind for one in failures if one.kind in rises and rises[one.kind].cause == "load")
        kind = failures[0].kind if failures[0].kind in rises else next(with_load, failures[0].kind)
        summary.verdict, summary.reasons = "fail", [failure.reason for failure in failures]
        summary.notes += doubts
        _explain(rows, summary, kind, rises.get(kind), _baseline(stages))
    elif doubts:
        summary.verdict, summary.reasons = "inconclusive", doubts
        summary.headline = "Nothing failed, but the run does not support a pass."
        summary.notes += wording.what_passed(summary, MIN_JUDGED)
    else:
        summary.verdict, summary.load_dependent = "pass", False if len(onset.first_visits(stages)) > 1 else None
        summary.headline = wording.pass_headline(summary)
        summary.reasons = wording.earned(rows, summary, onset.smallest_rise(rows, stages, MISMATCH))
    if not failures and (tolerated := rises.get(CORRUPT)):
        summary.rise, summary.load_dependent = tolerated, tolerated.cause == "load" or None
        summary.onset_concurrency = tolerated.level if summary.load_dependent else None


def _baseline(stages: list[Stage]) -> int:
    return next((stage.number for stage in stages if stage.role == "baseline"), 0)


def _explain(rows: Rows, summary: Summary, kind: Kind, rise: Rise | None, first_stage: int) -> None:
    faulty = rows.end == kind.end
    summary.rise, summary.concentration = rise, concentration(rows, kind)
    summary.boundary = first_boundary(rows, faulty)
    lasting = [one.start for one in summary.shifts if one.kind == kind.name and one.shape != "episode"]
    if rise and rise.cause == "load":
        summary.load_dependent, summary.onset_concurrency = True, rise.level
    elif rise and rise.cause == "persistent":
        summary.persistent_since = rise.since
    elif lasting:
        summary.persistent_since = min(lasting)
    elif not rise and not any(one.kind == kind.name for one in summary.shifts):
        loaded = any(stage.concurrency > 1 and stage.judged for stage in summary.stages)
        alone = np.isin(rows.stage, [at for at, stage in enumerate(summary.stages, 1) if stage.role == "alone"])
        # Heavy cases run alone only after the load, so they speak only for a fault that is theirs alone.
        at_one = (faulty & (rows.stage == first_stage if (faulty & ~rows.heavy).any() else alone)).any()
        summary.load_dependent = False if loaded and at_one else None
    summary.reasons += [wording.concentration(kind, one) for one in summary.concentration]
    summary.headline = wording.fail_headline(kind, summary)


def run_doubts(run: Run, rows: Rows, summary: Summary) -> Iterator[str]:
    """What keeps any kind of run from passing."""
    if run.finished is None:
        yield "The run did not finish, so its last seconds are missing. Run it again."
    for incident in run.incidents:
        if incident.kind != "note":
            yield incident.text
    if summary.lost:
        yield f"Up to {count(summary.lost, 'request')} went out without a result. Run again with a steady fleet."
    if crashes := int(rows.has("validator-crash").sum()):
        yield f"toolsoak's own check failed on {count(crashes, 'response')}. Please report it with the evidence."
    if ours := int(rows.has("client-error").sum()):
        yield f"{count(ours, 'request')} failed in the load generator, not the server. Check its files, ports and DNS."


def _stage_doubts(run: Run, rows: Rows, summary: Summary) -> Iterator[str]:
    measured = [(n, s) for n, s in enumerate(summary.stages, 1) if s.role not in ("reference", "confirm", "alone")]
    if not measured:
        yield "No stage ran."
    if thin := [f"{stage.name} ({stage.judged})" for _, stage in measured if stage.judged < MIN_JUDGED]:
        yield f"Under {MIN_JUDGED} judged responses in {', '.join(thin)}. Send more with --requests or --duration."
    for number, stage in measured:
        ends, level = np.bincount(rows.end[rows.span(number)], minlength=len(End)), stage.concurrency
        of = f"of {stage.requests:,} requests"
        if stage.generator_saturated:
            yield (
                f"The load generator, not the server, was saturated in {stage.name} "
                f"({percent(stage.generator_cpu)} of a core), so the level was not held. Use more --workers."
            )
        elif ends[End.OVERLOAD] > MAX_ERROR_RATE * stage.requests:
            yield (
                f"The server did not sustain concurrency {level}: {ends[End.OVERLOAD]} {of} in {stage.name} met 429, "
                "503 or a time-out. Lower the level, or raise the server's limits or --timeout."
            )
        elif (
            stage.requests
            and level > 1
            and (stage.peak_concurrency < 0.9 * level or stage.achieved_concurrency < level / 2)
        ):
            yield (
                f"{stage.name} did not reach concurrency {level}: {stage.achieved_concurrency:.0f} were in flight on "
                f"average and {stage.peak_concurrency} at most. Send at least {4 * level} requests."
            )
        if ends[End.REFUSED] > MAX_ERROR_RATE * stage.requests:
            yield f"The server refused {ends[End.REFUSED]} {of} in {stage.name}. The evidence has its answers."
    if (limit := run.plan.settings.max_corruption_rate) is not None and measured:
        loaded = [stage.corruption for _, stage in measured if stage.concurrency > 1] or [measured[0][1].corruption]
        sample = stats.Sample(sum(one.events for one in loaded), sum(one.trials for one in loaded))
        if stats.upper(sample.events, sample.trials, CONFIDENCE / len(measured)) >= limit:
            yield f"Corruption under load, {wording.share(sample)}, is not shown under {percent(limit)}. Send more."


def _highest_clean(summary: Summary) -> int | None:
    """The highest level up to which every level was held and none had a corrupt response."""
    best = None
    for level in sorted({stage.concurrency for stage in summary.stages}):
        stages = [stage for stage in summary.stages if stage.concurrency == level]
        if any(stage.corruption.events for stage in stages):
            break
        held = (
            s.judged >= MIN_JUDGED and s.peak_concurrency >= 0.9 * level and s.judged >= 0.9 * s.requests
            for s in stages
        )
        best = level if any(held) else best
    return best
