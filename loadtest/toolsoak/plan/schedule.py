"""Lays out the stages of a run and estimates how long they take."""

import math
from collections import Counter
from collections.abc import Iterable

from toolsoak.errors import UsageError
from toolsoak.text import duration

from .model import Case, Role, Settings, Stage

NOMINAL_TOKENS_PER_SECOND = 50
HEAVY_FROM = 8
MIN_JUDGED = 30  # in each stage of a pass
REFERENCE_SAMPLES = 3
_PREFILL_TOKENS_PER_SECOND = 10_000
_CONFIRM_SHARE, _REFERENCE_SHARE = 0.1, 0.2
_MAX_CASES_PER_STAGE = 1000


def request_seconds(case: Case, speed: float) -> float:
    tokens = (case.output_tokens or 90) + (60 if case.thinking else 0)
    return tokens / speed + case.context_tokens / _PREFILL_TOKENS_PER_SECOND + 0.005


def _pace(stage: Stage, cases: list[Case], speed: float) -> tuple[float, float]:
    """The mean seconds of a request in this stage, and the seconds that the stage takes to drain."""
    drawn = [case for case in cases if stage.heavy or not case.heavy] or cases
    weights = [case.weight * case.turns for case in drawn]
    times = [request_seconds(case, speed) for case in drawn]
    mean = sum(weight * time for weight, time in zip(weights, times, strict=True)) / sum(weights)
    return mean, 0 if stage.concurrency == 1 else max(times) * 0.8


def estimate(stage: Stage, cases: list[Case], speed: float) -> float:
    """Seconds, if every stream keeps this many tokens a second."""
    mean, drain = _pace(stage, cases, speed)
    return (stage.duration or (stage.requests or 0) * mean / stage.concurrency) + drain


def sized(name: str, role: Role, level: int, settings: Settings, cases: list[Case]) -> Stage:
    """A stage of the size that the settings give this level."""
    heavy = (level >= HEAVY_FROM or 1 < level == max(settings.concurrency)) and any(case.heavy for case in cases)
    stage = Stage(name=name, role=role, concurrency=level, heavy=heavy, duration=settings.duration)
    if not settings.duration:
        one_round = sum(case.weight * case.turns for case in cases) if any(case.recorded for case in cases) else 0
        stage.requests = settings.requests or max(100, 4 * level, min(one_round, _MAX_CASES_PER_STAGE))
    return stage


def stages(settings: Settings, cases: list[Case], speed: float) -> list[Stage]:
    """Baseline, ramp, soak and recovery. Confirm stages are added when a run finds an onset."""
    levels = settings.concurrency[settings.concurrency[0] == 1 :]
    planned = [sized("baseline", "baseline", 1, settings, cases)]
    seen: Counter[int] = Counter()
    for level in levels:
        seen[level] += 1
        again = f"-again{seen[level] - 1 if seen[level] > 2 else ''}" if seen[level] > 1 else ""
        planned.append(sized(f"ramp-{level}{again}", "ramp", level, settings, cases))
    if settings.soak:
        soak = sized("soak", "soak", settings.soak_concurrency or max(settings.concurrency), settings, cases)
        soak.requests, soak.duration = None, settings.soak
        planned.append(soak)
    if len(planned) > 1:
        planned.append(sized("recovery", "recovery", 1, settings, cases))
    if settings.budget:
        learns = any(case.needs_reference for case in cases)
        taken = (settings.soak or 0) + learns * _reference_seconds(settings)
        _fit([stage for stage in planned if stage.role != "soak"], cases, speed, settings.budget, taken)
    return planned


def _reference_seconds(settings: Settings) -> float:
    if settings.budget:
        return (settings.budget - (settings.soak or 0)) * _REFERENCE_SHARE
    return REFERENCE_SAMPLES * (settings.duration or math.inf)


def reference(settings: Settings, cases: list[Case], drawn: Iterable[int], speed: float) -> Stage | None:
    """Samples the first of the drawn cases that need a reference, as many as the run has time for."""
    mix: dict[int, int] = {}
    left = _reference_seconds(settings)
    for number in drawn:
        if cases[number].needs_reference and number not in mix:
            left -= REFERENCE_SAMPLES * request_seconds(cases[number], speed)
            if mix and (left < 0 or len(mix) == _MAX_CASES_PER_STAGE):
                break
            mix[number] = 1
    size = REFERENCE_SAMPLES * len(mix)
    return (
        Stage(name="reference", role="reference", concurrency=1, requests=size, mix=mix, keep_all=True) if mix else None
    )


def too_short(planned: list[Stage], cases: list[Case], speed: float) -> list[Stage]:
    """The timed stages that will hardly gather the responses that a pass needs."""
    return [s for s in planned if s.duration and s.duration * s.concurrency < MIN_JUDGED * _pace(s, cases, speed)[0]]


def _fit(planned: list[Stage], cases: list[Case], speed: float, budget: float, taken: float) -> None:
    """Turns counts into durations, which hold to the budget however much the server slows under load."""
    paces = [_pace(stage, cases, speed) for stage in planned]
    # A stage needs time for a few rounds of requests, however fast the server is.
    shares = [max((s.requests or 0) * mean / s.concurrency, 1.0) for s, (mean, _) in zip(planned, paces, strict=True)]
    drains = sum(drain for _, drain in paces)
    spare = (budget - taken) * (1 - _CONFIRM_SHARE) - drains
    if spare < len(planned) * 0.2:
        needed = taken + (drains + len(planned)) / (1 - _CONFIRM_SHARE)
        raise UsageError(
            f"--budget {duration(budget)} is too short: this plan needs over {duration(needed)}. "
            "Raise it, give fewer levels, or use --workload quick."
        )
    # Each stage first gets the time for enough responses to count, as far as that goes.
    floors = [max(1.2 * MIN_JUDGED * mean / s.concurrency, 0.2) for s, (mean, _) in zip(planned, paces, strict=True)]
    covered, rest = min(1, spare / sum(floors)), max(0, spare - sum(floors))
    for stage, floor, share in zip(planned, floors, shares, strict=True):
        stage.requests, stage.duration = None, floor * covered + rest * share / sum(shares)
