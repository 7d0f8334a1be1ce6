import pytest

from toolsoak.plan import Case, Settings, schedule
from toolsoak.workload.deck import deck
from toolsoak.workload.presets import preset_cases
from toolsoak_validators import Exchange

CASES = list(preset_cases("default", 131_072))


def seconds(settings):
    return sum(schedule.estimate(stage, CASES, 50) for stage in schedule.stages(settings, CASES, 50))


def test_the_default_stages():
    planned = [(stage.concurrency, stage.requests) for stage in schedule.stages(Settings(), CASES, 50)]
    assert planned == [(n, max(100, 4 * n)) for n in (1, 3, 8, 16, 33, 64, 128, 256, 1)]


def test_a_default_run_takes_about_twenty_minutes():
    assert 16 * 60 < seconds(Settings()) < 24 * 60


@pytest.mark.parametrize("minutes", [15, 45, 600])
def test_a_budget_sizes_the_stages_and_leaves_room_to_confirm(minutes):
    assert 0.85 < seconds(Settings(budget=minutes * 60)) / (minutes * 60) < 0.95


def test_a_baseline_comes_first_whatever_the_levels():
    planned = schedule.stages(Settings(concurrency=[8, 2], soak=60), CASES, 50)
    assert [(stage.role, stage.concurrency) for stage in planned] == [
        ("baseline", 1), ("ramp", 8), ("ramp", 2), ("soak", 8), ("recovery", 1),
    ]  # fmt: skip


def test_a_tight_budget_goes_to_the_stages_that_would_be_too_thin():
    assert not schedule.too_short(schedule.stages(Settings(budget=15 * 60), CASES, 50), CASES, 50)
    thin = schedule.too_short(schedule.stages(Settings(duration=60), CASES, 50), CASES, 50)
    assert [stage.name for stage in thin] == ["baseline", "recovery"]


OWN = [Case(id=str(n), family="user", recorded=Exchange(request={})) for n in range(5000)]


def test_the_reference_keeps_to_the_budget():
    settings = Settings(budget=600)
    planned = [schedule.reference(settings, OWN, range(5000), 50), *schedule.stages(settings, OWN, 50)]
    assert 500 < sum(schedule.estimate(stage, OWN, 50) for stage in planned) < 600


def test_a_stage_sends_each_of_the_users_cases_beside_a_preset():
    cases = CASES + OWN[:400]
    stage = schedule.sized("ramp", "ramp", 8, Settings(), cases)
    assert {number for number, _ in deck(cases, stage, 0)[: stage.requests]} >= set(range(len(CASES), len(cases)))
