"""`toolsoak run` against the real `vllm serve`."""

import pytest

from support.cli import rows, run, summary

pytestmark = pytest.mark.vllm
VERSIONS = ["0.27.1", "0.36.0"]
ALONE = ("--workload", "quick", "--concurrency", 1, "--requests", 40)


def test_a_healthy_model_passes_with_no_other_option(vllm, tmp_path):
    done = run(vllm("0.36.0").url, tmp_path, timeout=900)
    found = summary(tmp_path)
    assert (done.code, found["highest_clean_concurrency"]) == (0, 256), done.text
    assert found["outcomes"].keys() == {"clean", "aborted"}
    assert found["raw_checked"] >= found["outcomes"]["clean"]
    assert found["server"]["version"] == "vLLM 0.36.0"


@pytest.mark.parametrize("version", ["0.24.0", "0.27.1"])
def test_a_healthy_model_passes_on_older_versions(vllm, tmp_path, version):
    rig = vllm(version)
    done = run(rig.url, tmp_path, "--concurrency", "1,8", "--tokenizer", rig.tokenizer)
    assert done.code == 0, done.text
    assert summary(tmp_path)["outcomes"].keys() == {"clean", "aborted"}
    assert summary(tmp_path)["server"]["raw_capture"] == "tokenizer"
    assert all(row["raw_checked"] for row in rows(tmp_path) if row["outcome"] == "clean")


def test_damage_above_ten_in_flight_has_onset_16(vllm, tmp_path):
    done = run(
        vllm("0.36.0", "missing-open-wrapper,from=11").url, tmp_path, "--concurrency", "1,3,8,16,33", timeout=900
    )
    found = summary(tmp_path)
    assert (done.code, found["load_dependent"], found["onset_concurrency"]) == (1, True, 16), done.text
    assert (found["boundary"], found["highest_clean_concurrency"]) == ("generation", 8)


@pytest.mark.parametrize("fault", ["missing-open-wrapper", "misspelt-markup"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_damaged_wrapper_is_generation(vllm, tmp_path, version, fault):
    done = run(vllm(version, fault).url, tmp_path, *ALONE)
    assert (done.code, summary(tmp_path)["boundary"]) == (1, "generation"), done.text
    # A grammar keeps forced calls sound.
    assert all((row["outcome"] == "corrupt") == (row["tool_choice"] == "auto") for row in rows(tmp_path))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_parser_preset_finds_vllms_own_fault(vllm, tmp_path, version):
    done = run(vllm(version).url, tmp_path, "--workload", "parser", "--concurrency", "1,64", "--requests", 260)
    found, results = summary(tmp_path), rows(tmp_path)
    assert (done.code, found["onset_concurrency"], found["boundary"]) == (1, 64, "server-parser"), done.text

    def corrupt(stream, level):
        chosen = [row for row in results if (row["stream"], row["concurrency"]) == (stream, level)]
        return sum(row["outcome"] == "corrupt" for row in chosen) / len(chosen)

    # On a machine that is busy with other work, vLLM now and then merges the deltas of a lone request too.
    assert corrupt("on", 1) < 0.02 < corrupt("on", 64)
    assert corrupt("off", 1) == corrupt("off", 64) == 1
