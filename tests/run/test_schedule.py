import pytest

from toolsoak.plan import Settings, schedule
from toolsoak.workload.presets import preset_cases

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
