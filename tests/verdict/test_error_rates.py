"""How often the verdict is wrong, over seeded imagined runs of the default plan."""

from collections import Counter

import numpy as np
import pytest

from support.imagined import CASES, episodes, from_level, imagine, steady
from toolsoak.plan import Case
from toolsoak.verdict.rows import End
from toolsoak_validators import Exchange

RUNS = [pytest.param(40, id="few"), pytest.param(500, id="many", marks=pytest.mark.slow)]
FAMILY = np.array([case.family for case in CASES])
HEAVY = np.array([case.heavy for case in CASES])


def count(runs, read, chance, end=End.MISMATCH, **settings):
    return Counter(read(imagine(chance, end, seed, **settings)) for seed in range(runs))


def at_most(share, runs):
    """A few runs cannot resolve 1%, so they may have one miss."""
    return max(1, share * runs)


@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("rate", [0.002, 0.02, 0.1])
@pytest.mark.parametrize("noise", [steady, lambda rate: episodes(rate, 10)], ids=["steady", "episodes"])
def test_a_healthy_model_that_is_sometimes_wrong_passes(runs, rate, noise):
    limit = 0.5 if rate > 0.05 else None  # 10% is over the limit for built-in cases, but not for a user's
    verdicts = count(runs, lambda run: run.verdict, noise(rate), max_mismatch_rate=limit)
    assert runs - verdicts["pass"] <= at_most(0.01, runs)


@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("level", [8, 33, 256])
def test_a_rise_from_none_to_five_percent_is_found_at_its_level(runs, level):
    found = count(runs, lambda run: (run.verdict, run.onset_concurrency), from_level(level, 0.05))
    assert sum(n for (verdict, _), n in found.items() if verdict != "fail") <= at_most(0.05, runs)
    assert found["fail", level] >= 0.85 * runs


@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("end", [End.CORRUPT, End.MISMATCH], ids=["corrupt", "mismatch"])
def test_a_fault_that_starts_at_a_fixed_time_is_not_called_load_dependent(runs, end):
    def chance(rng, stage, start, case):
        return (start > 152) * 0.1  # in the stage at 16

    found = count(runs, lambda run: (run.load_dependent, run.persistent_since is not None), chance, end)
    assert runs - found[None, True] <= at_most(0.01, runs)


def test_the_start_of_a_persistent_fault_is_given():
    run = imagine(lambda rng, stage, start, case: (start > 152) * 0.5, End.CORRUPT)
    assert run.persistent_since == pytest.approx(152, abs=1)
    assert run.onset_concurrency is None
    assert "from load or uptime" in run.headline


def test_steady_corruption_fails_without_an_onset():
    found = count(40, lambda run: (run.verdict, run.load_dependent), steady(0.1), End.CORRUPT)
    assert found["fail", False] >= 38
    assert not found["fail", True]


def test_a_rise_on_a_noisy_baseline_is_found():
    assert count(40, lambda run: run.onset_concurrency, from_level(33, 0.25, 0.08), max_mismatch_rate=0.5)[33] >= 38


def test_truncations_that_rise_with_load_fail():
    run = imagine(from_level(64, 0.1), End.TRUNCATED)
    assert (run.verdict, run.onset_concurrency) == ("fail", 64)


def test_a_rare_family_does_not_drown_in_the_noise():
    def chance(rng, stage, start, case):
        return np.where((FAMILY[case] == "identifiers") & (stage.concurrency >= 33), 0.4, 0.02)

    found = count(20, lambda run: (run.verdict, *(one.value for one in run.concentration[:1])), chance)
    assert found["fail", "identifiers"] >= 19


def test_heavy_cases_that_fail_alone_too_are_not_load_dependent():
    run = imagine(lambda rng, stage, start, case: HEAVY[case] * 0.5, End.CORRUPT)
    assert (run.verdict, run.load_dependent) == ("fail", False)
    assert "heavy-alone" in [stage.name for stage in run.stages]


def test_heavy_cases_that_fail_only_under_load_are_load_dependent():
    run = imagine(lambda rng, stage, start, case: HEAVY[case] * 0.5 * (stage.concurrency >= 64), End.CORRUPT)
    assert (run.load_dependent, run.onset_concurrency) == (True, 64)


@pytest.mark.parametrize(
    ("rate", "verdict"), [(0.0005, "pass"), (0.0095, "inconclusive"), (0.05, "fail")], ids=["under", "near", "above"]
)
def test_a_tolerated_rate_must_be_shown(rate, verdict):
    assert imagine(steady(rate), End.CORRUPT, max_corruption_rate=0.01).verdict == verdict


@pytest.mark.parametrize(
    ("end", "rate", "verdict"),
    [
        (End.SERVER_ERROR, 0.1, "fail"),
        (End.SERVER_ERROR, 0.001, "pass"),
        (End.OVERLOAD, 0.1, "inconclusive"),
        (End.REFUSED, 0.1, "inconclusive"),
    ],
)
def test_errors(end, rate, verdict):
    assert imagine(from_level(128, rate), end).verdict == verdict


def test_too_few_responses_do_not_pass():
    run = imagine(steady(0), requests=20, concurrency=[1, 4])
    assert run.verdict == "inconclusive"
    assert "Under 30 judged" in run.reasons[0]


def test_a_soak_shows_decay_with_its_start():
    run = imagine(lambda rng, stage, start, case: (start > 2000) * 0.04, soak=3600, concurrency=[1, 8])
    assert run.verdict == "fail"
    assert (run.shifts[0].shape, run.shifts[0].start) == ("decay", pytest.approx(2000, abs=30))


def test_a_soak_shows_an_episode_with_its_start_and_end():
    run = imagine(
        lambda rng, _, start, case: (abs(start - 2030) < 30) * 0.2, End.CORRUPT, soak=3600, concurrency=[1, 8]
    )
    (shift,) = run.shifts
    assert (shift.shape, shift.start, shift.end) == ("episode", pytest.approx(2000, abs=5), pytest.approx(2060, abs=5))
    assert run.load_dependent is not True


@pytest.mark.parametrize("noise", [steady(0.02), episodes(0.02, 10)], ids=["steady", "episodes"])
def test_a_long_noisy_soak_passes(noise):
    assert count(20, lambda run: run.verdict, noise, soak=3600, concurrency=[1, 8]) == {"pass": 20}


def only(chosen, rate=1.0):
    return lambda rng, stage, start, case: np.where(chosen(stage, case), rate, 0.0)


def test_a_case_of_the_users_does_not_raise_the_limit_of_the_built_in_ones():
    cases = [*CASES, Case(id="own", family="user", recorded=Exchange(request={}, expected_calls=[]))]
    assert imagine(steady(0.35), cases=cases).verdict == "fail"
    assert imagine(only(lambda _, case: case == len(CASES), 0.35), cases=cases).verdict == "pass"


@pytest.mark.parametrize(
    ("end", "verdict"),
    [(End.SERVER_ERROR, "fail"), *((end, "inconclusive") for end in (End.OVERLOAD, End.REFUSED, End.TRUNCATED))],
)
def test_one_case_that_never_gets_an_answer_is_no_pass(end, verdict):
    run = imagine(only(lambda _, case: case == len(CASES) - 1), end)
    assert run.verdict == verdict
    assert " with " in run.reasons[0]


def test_the_soak_is_compared_with_the_ramp():
    run = imagine(only(lambda stage, _: stage.role == "soak", 0.3), End.TRUNCATED, concurrency=[1, 8], soak=500)
    assert (run.verdict, run.shifts[0].shape) == ("fail", "decay")


def test_a_soak_above_the_ramp_can_be_the_onset():
    run = imagine(from_level(64, 0.04), concurrency=[1, 8], soak=200, soak_concurrency=64)
    assert (run.verdict, run.onset_concurrency) == ("fail", 64)
    assert all(stage.requests < 1000 for stage in run.stages if stage.role == "confirm")


def test_a_fault_in_heavy_cases_that_starts_at_a_fixed_time_is_persistent():
    run = imagine(only(lambda stage, case: HEAVY[case] & (stage.number >= 7), 0.9), End.CORRUPT)
    assert (run.load_dependent, run.persistent_since is not None) == (None, True)


def test_a_stray_corrupt_response_does_not_hide_an_onset():
    def chance(rng, stage, start, case):
        return (start == 5) * 1.0 if stage.number == 1 else from_level(16, 0.3)(rng, stage, start, case)

    run = imagine(chance, lambda stage: End.CORRUPT if stage.number == 1 else End.MISMATCH)
    assert (run.outcomes["corrupt"], run.onset_concurrency) == (1, 16)


def test_a_tolerated_rise_passes_with_its_onset():
    run = imagine(from_level(64, 0.02), End.CORRUPT, max_corruption_rate=0.05)
    assert (run.verdict, run.load_dependent, run.onset_concurrency) == ("pass", True, 64)


@pytest.mark.parametrize(("level", "rate", "end"), [(3, 0.4, End.TRUNCATED), (33, 0.12, End.MISMATCH)])
def test_a_fault_at_one_level_is_not_diluted_by_those_above(level, rate, end):
    assert count(20, lambda run: run.verdict, only(lambda stage, _: stage.concurrency == level, rate), end) == {
        "fail": 20
    }
