"""`toolsoak run` and `toolsoak demo` against the simulator."""

import json
from collections import Counter

import pytest

from support.cli import evidence, rows, run, simulate, summary, toolsoak
from support.gateway import gateway


@pytest.fixture(scope="module")
def paced():
    with simulate("--token-interval", "0.1ms") as url:
        yield url


@pytest.fixture(scope="module")
def passed(paced, tmp_path_factory):
    out = tmp_path_factory.mktemp("passed")
    return run(f"{paced}/v1/", out, "--concurrency", "1,8,16"), out


def test_the_default_mix_passes_on_a_healthy_server(passed):
    done, out = passed
    found = summary(out)
    assert done.code == 0, done.text
    contract = {
        key: found[key] for key in ("format_version", "verdict", "load_dependent", "onset_concurrency", "boundary")
    }
    assert list(contract.values()) == [1, "pass", False, None, None]
    assert [(stage["name"], stage["concurrency"], stage["requests"]) for stage in found["stages"]] == [
        ("baseline", 1, 100), ("ramp-8", 8, 100), ("ramp-16", 16, 100), ("recovery", 1, 100),
    ]  # fmt: skip
    assert found["outcomes"].keys() <= {"clean", "aborted"}
    assert found["outcomes"]["clean"] >= 392
    assert found["raw_checked"] >= found["outcomes"]["clean"]


def test_a_pass_says_what_it_earned(passed):
    done, out = passed
    assert "corrupt: under 3% at 95% confidence" in done.text
    assert "a soak (--soak)" in summary(out)["not_tried"]
    assert summary(out)["highest_clean_concurrency"] == 16
    assert all(stage["goodput"] > 0 and stage["ttft"]["p99"] > 0 for stage in summary(out)["stages"])


def test_rows_describe_each_request(passed):
    results = rows(passed[1])
    assert len({row["request_id"] for row in results}) == len(results) == 400
    for row in (row for row in results if row["outcome"] == "clean"):
        assert 0 < row["ttft"] <= row["duration"] if row["stream"] == "on" else row["ttft"] is None
        assert row["prompt_tokens"] and row["completion_tokens"] and row["worker"]


def test_stages_draw_the_same_mix_and_heavy_cases_run_under_load(passed):
    results = rows(passed[1])
    mix = {
        name: Counter(row["case"] for row in results if row["stage"] == name) for name in {r["stage"] for r in results}
    }
    assert mix["baseline"] == mix["recovery"]
    assert mix["ramp-8"] == mix["ramp-16"]
    assert {row["stage"] for row in results if row["heavy"]} == {"ramp-8", "ramp-16"}
    assert max(row["prompt_tokens"] or 0 for row in results) > 100_000


def test_the_demo_finds_its_fault(tmp_path):
    done = toolsoak("demo", "--out", tmp_path)
    found = summary(tmp_path)
    assert (done.code, found["onset_concurrency"], found["boundary"]) == (0, 16, "generation")
    assert [stage["name"] for stage in found["stages"]][-3:] == ["confirm-8", "confirm-16", "recovery"]
    assert "｜DSML｜invoke" in done.out
    rejudged = toolsoak("check", tmp_path / "evidence/ramp-16.jsonl", "--json")
    assert {json.loads(line)["outcome"] for line in rejudged.out.splitlines()} == {"corrupt"}


def test_a_seed_gives_the_same_requests_with_fresh_markers(healthy, tmp_path):
    def prompts(name, seed):
        with gateway(healthy) as (url, chats):
            run(url, tmp_path / name, "--workload", "quick", "--concurrency", 1, "--requests", 6, "--seed", seed)
        return [chat["messages"][-1]["content"] for chat in chats[-6:]]

    first, again, other = prompts("a", 5), prompts("b", 5), prompts("c", 6)
    unmarked = [[text.split("TK-")[0] for text in texts] for texts in (first, again, other)]
    assert unmarked[0] == unmarked[1] != unmarked[2]
    assert not set(first) & set(again)


def test_a_config_file_with_flags_that_win(paced, tmp_path):
    text = f'base-url = "{paced}"\nconcurrency = [1, 4, 2, 4]\nduration = "1h"\nworkload = "quick"\nout = "here"\n'
    (tmp_path / "quick").mkdir()  # a preset's name is never a path
    (tmp_path / "run.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    done = toolsoak("run", "--config", tmp_path / "run.toml", "--requests", 32, "--metrics-port", 0)
    stages = [(stage["name"], stage["requests"]) for stage in summary(tmp_path / "here")["stages"]]
    assert stages == [(name, 32) for name in ("baseline", "ramp-4", "ramp-2", "ramp-4-again", "recovery")], done.text


def test_fail_fast_stops_at_the_first_corrupt_response(tmp_path):
    with simulate("--fault", "unclosed-markup", "--token-interval", "0.1ms") as url:
        done = run(url, tmp_path, "--fail-fast", "--workload", "quick", "--requests", 100_000)
    assert done.code == 1
    assert [stage["name"] for stage in summary(tmp_path)["stages"]] == ["baseline"]
    assert evidence(tmp_path)[0]["raw"]


def test_damage_that_the_parser_hides_needs_the_raw_text(tmp_path):
    options = ("--workload", "quick", "--concurrency", 1, "--requests", 30)
    with simulate("--fault", "unclosed-markup") as url:
        seen, blind = run(url, tmp_path / "raw", *options), run(url, tmp_path / "blind", *options, "--no-raw")
    assert (seen.code, summary(tmp_path / "raw")["boundary"]) == (1, "generation")
    assert (blind.code, summary(tmp_path / "blind")["raw_checked"]) == (0, 0)
    assert "damage that the parser hides" in blind.text
