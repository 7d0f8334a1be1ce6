import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from toolsoak.verdict import stats
from toolsoak.verdict.stats import Sample

samples = st.integers(1, 3000).flatmap(
    lambda trials: st.builds(Sample, st.integers(0, trials), st.just(trials), st.just(0))
)


@given(samples, samples)
def test_fisher_agrees_with_scipy(low, high):
    table = [[one.events, one.trials - one.events] for one in (high, low)]
    expected = scipy.stats.fisher_exact(table, alternative="greater").pvalue if high.rate > low.rate else 1
    assert stats.fisher(low, high) == pytest.approx(expected, rel=1e-6, abs=1e-200)


@given(samples)
def test_bounds_agree_with_scipy(sample):
    interval = scipy.stats.binomtest(sample.events, sample.trials).proportion_ci(0.9, method="exact")
    bounds = stats.lower(sample.events, sample.trials, 0.05), stats.upper(sample.events, sample.trials, 0.05)
    assert bounds == pytest.approx(tuple(interval), abs=1e-8)


def test_none_of_600_is_under_half_a_percent():
    assert stats.upper(0, 600, 0.05) == pytest.approx(0.00498, abs=1e-5)
