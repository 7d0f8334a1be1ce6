"""The parts of the verdict that compare a rate with a fixed limit."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from toolsoak.store.reader import Run
from toolsoak.text import count, percent

from . import stats, wording
from .rows import CORRUPT, ERROR, JUDGED, MISMATCH, End, Kind, Mask, Rows, Variable
from .summary import Summary

CONFIDENCE = 0.05
MAX_ERROR_RATE = 0.01
MAX_ALTERED_MARKERS = 0.001
MISMATCH_LIMIT = {True: 0.05, False: 0.5}  # for built-in cases, and for a user's
_SLICE_FACTOR = 5
_MAX_ERRORS_IN_A_SLICE, _MAX_TRUNCATED_IN_A_SLICE = 0.25, 0.5


class Failure(NamedTuple):
    kind: Kind
    reason: str


class Limits:
    def __init__(self, run: Run, rows: Rows, summary: Summary) -> None:
        self._plan, self._rows, self._summary = run.plan, rows, summary
        self._alpha = CONFIDENCE / (len(summary.stages) + 1)
        self._judged, self._every = rows.among(JUDGED), np.ones(len(rows), bool)
        self._built_in = np.array([case.recorded is None for case in rows.cases], bool)[rows.case]
        self._mixed = np.isin(rows.stage, [log.stage.number for log in run.stages if not log.stage.mix])

    def failures(self) -> Iterator[Failure]:
        rows, settings = self._rows, self._plan.settings
        corrupt = rows.end == End.CORRUPT
        if leaks := int(rows.has("foreign-text").sum()):
            yield Failure(CORRUPT, f"{count(leaks, 'response')} held another request's marker.")
        if settings.max_corruption_rate is None:
            if corrupt.any():
                yield Failure(CORRUPT, wording.corruption(rows, self._summary))
        elif where := self._in_a_stage(corrupt, self._judged, settings.max_corruption_rate):
            yield Failure(CORRUPT, f"Corruption: {where}.")
        if where := self._in_a_stage(rows.has("altered-marker"), self._judged & self._built_in, MAX_ALTERED_MARKERS):
            yield Failure(MISMATCH, f"Altered markers: {where}.")
        for built_in, default in MISMATCH_LIMIT.items():
            limit = default if settings.max_mismatch_rate is None else settings.max_mismatch_rate
            wrong, judged = rows.end == End.MISMATCH, self._judged & (self._built_in == built_in)
            where = self._in_a_stage(wrong, judged & self._mixed, limit, episodic=True)
            if where := where or self._in_a_slice(wrong, judged, min(limit * _SLICE_FACTOR, (1 + limit) / 2)):
                yield Failure(MISMATCH, f"Mismatches{'' if built_in else ' in your own cases'}: {where}.")
        errors = rows.end == End.SERVER_ERROR
        where = self._in_a_stage(errors, self._every, MAX_ERROR_RATE)
        if where := where or self._in_a_slice(errors, self._every, _MAX_ERRORS_IN_A_SLICE):
            yield Failure(ERROR, f"Server errors: {where}.")

    def untested(self) -> Iterator[str]:
        """A rare kind of request that mostly got no verdict is no part of a pass."""
        rows = self._rows
        if where := self._in_a_slice(rows.among((End.OVERLOAD, End.REFUSED)), self._every, _MAX_ERRORS_IN_A_SLICE):
            yield f"Refusals and time-outs: {where}. Raise the server's limits or --timeout, or use --workload quick."
        if where := self._in_a_slice(rows.end == End.TRUNCATED, self._built_in, _MAX_TRUNCATED_IN_A_SLICE):
            yield f"Truncations: {where}. Read the evidence, and raise max_tokens with --extra-body if it is sound."

    def _samples(self, events: Mask, trials: Mask) -> list[stats.Sample]:
        return [self._rows.sample(self._rows.span(n + 1), events, trials) for n in range(len(self._summary.stages))]

    def _in_a_stage(self, events: Mask, trials: Mask, limit: float, episodic: bool = False) -> str | None:
        """Where the rate is most clearly shown above the limit, in words."""
        if not (events & trials).any():
            return None
        samples = self._samples(events, trials)
        places = defaultdict(list, {"in the whole run": samples})
        for stage, sample in zip(self._summary.stages, samples, strict=True):
            # An episode is no property of its level, so there the level's other stages have their say.
            places[f"at concurrency {stage.concurrency}" if episodic else f"in {stage.name}"].append(sample)
        bounds = []
        for name, sample in ((name, stats.pooled(parts)) for name, parts in places.items()):
            # One episode can fill a short stage, so the limit on mismatches allows for the run's clustering.
            scale = max(stats.dispersion(sample), stats.dispersion(*samples)) if episodic else 1
            alpha = self._alpha / 10 if episodic else self._alpha
            bounds.append((stats.lower(sample.events / scale, sample.trials / scale, alpha), name, sample))
        bound, name, sample = max(bounds)
        return f"{wording.share(sample)} {name}, shown above the limit of {percent(limit)}" if bound > limit else None

    def _in_a_slice(self, events: Mask, trials: Mask, limit: float) -> str | None:
        """One family, replica, built-in case or other slice that is mostly bad must not drown in the pooled rate."""
        rows, hits = self._rows, events & trials
        if not hits.any():
            return None
        names = [case.id for case in rows.cases if case.recorded is None]  # these come first in a plan
        cases = Variable(names, np.minimum(rows.case, len(names)).astype(np.int16))
        variables = rows.variables | {"case": cases}
        alpha = self._alpha / 10 / max(1, sum(len(one.values) for one in variables.values()))
        for name, variable in variables.items():
            bad, sent = (
                np.bincount(variable.codes[chosen], minlength=len(variable.values)) for chosen in (hits, trials)
            )
            for code, value in enumerate(variable.values):
                if bad[code] > limit * sent[code]:
                    sample = stats.pooled(self._samples(events, trials & (variable.codes == code)))
                    scale = stats.dispersion(sample)
                    if stats.lower(sample.events / scale, sample.trials / scale, alpha) > limit:
                        return f"{wording.share(sample)} with {name} {value}, shown above {percent(limit)}"
        return None
