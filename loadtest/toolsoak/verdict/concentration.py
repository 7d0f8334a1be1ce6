"""Where a fault concentrates, and at which boundary it starts."""

import numpy as np

from toolsoak_validators import Boundary

from . import stats
from .figures import rate_of
from .rows import Kind, Mask, Rows
from .stats import Sample
from .summary import Concentration

_ALPHA, _MAX_FOUND, _MIN_RATIO = 0.001, 3, 2
_MIN_SHARE = 0.05


def concentration(rows: Rows, kind: Kind) -> list[Concentration]:
    """The slice that explains the faults best, then the best among the rows outside it, and so on.

    Only stages with a fault count, or a slice would stand out just for running at the loaded levels.
    """
    events = rows.end == kind.end
    trials = rows.among(kind.among) & np.isin(rows.stage, np.unique(rows.stage[events]))
    alpha = _ALPHA / max(1, sum(len(variable.values) for variable in rows.variables.values()))
    found: list[Concentration] = []
    while len(found) < _MAX_FOUND and (hits := events & trials).any():
        total, size, candidates = int(hits.sum()), int(trials.sum()), []
        for name, variable in rows.variables.items():
            counts = (np.bincount(variable.codes[chosen], minlength=len(variable.values)) for chosen in (hits, trials))
            for code, (k, n) in enumerate(zip(*counts, strict=True)):
                inside, outside = Sample(int(k), int(n)), Sample(total - int(k), size - int(n))
                if inside.rate >= _MIN_RATIO * outside.rate and stats.fisher(outside, inside) < alpha:
                    candidates.append((_fit(inside) + _fit(outside), name, code, inside, outside))
        if not candidates:
            break
        _, name, code, inside, outside = max(candidates, key=lambda one: one[0])
        variable = rows.variables[name]
        found.append(Concentration(kind.name, name, variable.values[code], rate_of(inside), rate_of(outside)))
        trials = trials & (variable.codes != code)
    return found


def _fit(sample: Sample) -> float:
    """The log-likelihood at the sample's own rate. Unlike a p-value it does not underflow."""
    counts = (sample.events, sample.trials - sample.events)
    return sum(count * float(np.log(count / sample.trials)) for count in counts if count)


def first_boundary(rows: Rows, faulty: Mask) -> Boundary | None:
    """The earliest layer that accounts for a real share of these rows' faults."""
    counts = rows.boundaries(faulty)
    known = counts.total() - counts[Boundary.UNKNOWN]
    return next((one for one in Boundary if counts[one] and counts[one] >= _MIN_SHARE * known), None)
