"""The debugging commands against real vLLM. 0.36.0 loses a `</think>` inside a value under load; 0.24.0 does not."""

import subprocess
import sys
import zipfile

import pytest

from support import agent, cli

pytestmark = pytest.mark.vllm
PARSER_RUN = ("--workload", "parser", "--concurrency", "1,64", "--requests", 120)


@pytest.fixture(scope="module")
def faulty_run(vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "run"
    done = cli.run(vllm("0.36.0").url, folder, *PARSER_RUN, timeout=900)
    assert done.code == 1, done.text
    return folder


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_sdk_runs_two_turns_through_the_proxy(vllm, tmp_path, stream):
    with agent.proxy(vllm("0.36.0").url, tmp_path / "out") as proxy:
        arguments, words = agent.sdk_loop(proxy.url, stream)
        done = proxy.stop()
    assert arguments == {"path": "src/重要.py", "lines": 3}
    assert words == "The tool has finished, and its result looks fine."
    first, second = cli.lines(proxy.folder / "recording.jsonl")
    assert second["context"]["previous"] == first["id"]
    assert (done.code, proxy.findings()) == (0, [[], []]), done.text


def test_diagnose_passes_a_healthy_model_and_finds_the_reasoning_field(vllm, tmp_path):
    options = ("--requests", 3, "--concurrency", 4, "--metrics-port", 0, "--out", tmp_path / "out")
    done = cli.toolsoak("diagnose", "--base-url", vllm("0.36.0").url, *options, timeout=900)
    assert done.code == 0, done.text
    assert "does not need the reasoning sent back. It puts reasoning" in done.text


def test_reproduce_and_its_script_show_the_parser_fault_again(vllm, faulty_run, tmp_path):
    vllm("0.36.0")
    out = tmp_path / "again"
    done = cli.toolsoak("reproduce", faulty_run, "--budget", "80s", "--metrics-port", 0, "--out", out, timeout=900)
    summary = cli.summary(out)
    assert (done.code, summary["boundary"], summary["load_dependent"]) == (1, "server-parser", True), done.text
    script = subprocess.run(
        [sys.executable, out / "reproduce.py"], capture_output=True, text=True, env=cli.environment(), timeout=900
    )
    assert script.returncode == 1, script.stdout + script.stderr
    assert "concurrency 1: 0 of 20 wrong" in script.stdout
    assert "the model wrote" in script.stdout


def test_the_bundle_has_the_real_prompt_and_version(faulty_run):
    assert cli.toolsoak("bundle", faulty_run).code == 0
    with zipfile.ZipFile(faulty_run / "bundle.zip") as bundle:
        trace, issue = bundle.read("traces/01.txt").decode(), bundle.read("issue.md").decode()
    assert "== Rendered prompt ==\n<｜begin▁of▁sentence｜>" in trace
    assert "vLLM 0.36.0" in issue
    assert "toolsoak-rig" not in issue + trace  # the model's path


def test_compare_tells_the_version_with_the_fault_from_the_one_without(vllm, faulty_run, tmp_path):
    cli.run(vllm("0.24.0").url, tmp_path / "old", *PARSER_RUN, timeout=900)
    worse = cli.toolsoak("compare", tmp_path / "old", faulty_run)
    assert worse.code == 1, worse.text
    assert "The change is at server-parser." in worse.text
    assert "the parser, not the weights" in worse.text
    assert "server version vLLM 0.24.0 vLLM 0.36.0" in worse.text
    assert cli.toolsoak("compare", faulty_run, tmp_path / "old").code == 0
