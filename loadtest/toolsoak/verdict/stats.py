"""Exact bounds on a rate, and the two tests for a rise."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, betaincinv, gammaln

BLOCKS = 10
RISE = 1.25
_CLEARLY_CLUSTERED = 2.0  # chance gives one stage a larger dispersion 4% of the time


class Sample(NamedTuple):
    """`events` among `trials`. `spread` is the event-weighted sum of its stages' chi-square over its degrees."""

    events: int = 0
    trials: int = 0
    spread: float = 0.0

    @property
    def rate(self) -> float:
        return self.events / self.trials if self.trials else 0.0


def sample(events: NDArray[np.int64], trials: NDArray[np.int64]) -> Sample:
    """From the counts in the consecutive blocks of one stage."""
    total, size = int(events.sum()), int(trials.sum())
    if not 0 < total < size:
        return Sample(total, size)
    used, rate = trials > 0, total / size
    expected = trials[used] * rate
    chi_square = float(((events[used] - expected) ** 2 / (expected * (1 - rate))).sum())
    return Sample(total, size, total * chi_square / (BLOCKS - 1))


def pooled(samples: Iterable[Sample]) -> Sample:
    events = trials = 0
    spread = 0.0
    for one in samples:
        events, trials, spread = events + one.events, trials + one.trials, spread + one.spread
    return Sample(events, trials, spread)


def dispersion(*samples: Sample) -> float:
    """How much more the events cluster than chance would have them."""
    both = pooled(samples)
    return max(1.0, both.spread / both.events) if both.events else 1.0


def lower(events: float, trials: float, alpha: float) -> float:
    """The one-sided Clopper-Pearson bound."""
    return float(betaincinv(events, trials - events + 1, alpha)) if events else 0.0


def upper(events: float, trials: float, alpha: float) -> float:
    return float(betaincinv(events + 1, trials - events, 1 - alpha)) if events < trials else 1.0


def fisher(low: Sample, high: Sample) -> float:
    """The one-sided p-value of Fisher's exact test for a higher rate in `high`."""
    if not low.trials or high.rate <= low.rate:
        return 1.0
    events, trials = low.events + high.events, low.trials + high.trials
    # scipy.stats has this tail too, but importing it takes longer than a whole report.
    counts = np.arange(high.events, min(events, high.trials) + 1)
    ways = _log_choose(high.trials, counts) + _log_choose(low.trials, events - counts) - _log_choose(trials, events)
    return min(1.0, float(np.exp(ways).sum()))


def _log_choose(n: int, k: NDArray[np.int64] | int) -> NDArray[np.float64]:
    return np.asarray(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))


def clustered(low: Sample, high: Sample) -> float:
    """Fisher's test, on as many independent samples as these are worth if their events clearly come in episodes."""
    scale = dispersion(low, high)
    if scale > _CLEARLY_CLUSTERED:
        low, high = (Sample(round(one.events / scale), round(one.trials / scale)) for one in (low, high))
    return fisher(low, high)


def episodic(low: Sample, high: Sample) -> float:
    """The p-value for a rise of over 25% in events that come in episodes on a healthy server too."""
    if not low.trials or high.rate <= low.rate:
        return 1.0
    scale, weight = dispersion(low, high), RISE * high.trials
    return float(betainc(high.events / scale, low.events / scale + 1, weight / (weight + low.trials)))


def change_point(events: NDArray[np.bool_]) -> int:
    """The position of the event from which the rate is most likely higher. There must be one."""
    at = np.flatnonzero(events)
    before, after = np.arange(len(at)), len(at) - np.arange(len(at))

    def likelihood(count: NDArray[np.int64], trials: NDArray[np.int64]) -> NDArray[np.float64]:
        rate = np.clip(count / np.maximum(trials, 1), 1e-12, 1 - 1e-12)
        return np.asarray(count * np.log(rate) + (trials - count) * np.log1p(-rate))

    rising = after / (len(events) - at) >= before / np.maximum(at, 1)
    return int(at[np.argmax(np.where(rising, likelihood(before, at) + likelihood(after, len(events) - at), -np.inf))])
