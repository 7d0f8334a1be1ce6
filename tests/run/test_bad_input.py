"""Each mistake gets one clear message and exit 2, and nothing is written."""

import pytest

from support.cli import free_port, run, simulate, toolsoak
from support.gateway import gateway, refusal


def refused(done, out, *words):
    assert done.code == 2, done.text
    assert all(word in done.text for word in words), done.text
    assert not out.exists()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def test_a_closed_port(out):
    refused(run(f"http://127.0.0.1:{free_port()}", out), out, "cannot reach", "server is running")


def test_an_unknown_model(healthy, out):
    refused(run(healthy, out, "--model", "nope"), out, "no model 'nope'", "deepseek-v4")


def test_a_key_is_sent_only_when_named(out):
    with simulate("--api-key-env", "KEY", env={"KEY": "right-key-123"}) as url:
        refused(run(url, out, env={"OPENAI_API_KEY": "right-key-123"}), out, "401", "--api-key-env")
        refused(run(url, out, "--api-key-env", "KEY", env={"KEY": "wrong-key-123"}), out, "401", "Check the key in KEY")
        refused(run(url, out, "--api-key-env", "TOOLSOAK_UNSET"), out, "TOOLSOAK_UNSET")


def test_tool_calling_switched_off(healthy, out):
    off = refusal('"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
    with gateway(healthy, lambda path, _: off if "chat" in path else None) as (url, _):
        refused(run(url, out), out, "tool calling is off", "--tool-call-parser deepseek_v4")


def test_a_server_that_is_no_openai_endpoint(healthy, out):
    with gateway(healthy, lambda *_: (200, "hello")) as (url, _):
        refused(run(url, out), out, "lists no model")


def test_a_run_folder_is_never_overwritten(healthy, out):
    out.mkdir()
    (out / "summary.json").write_text("mine")
    done = run(healthy, out)
    assert (done.code, (out / "summary.json").read_text()) == (2, "mine")
    assert "never overwritten" in done.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--concurrency 1,eight", "whole numbers"),
        ("--concurrency 0", "whole numbers"),
        ("--duration soon", "not a duration"),
        ("--timeout 0s", "longer than zero"),
        ("--requests 5 --duration 5s", "only one of"),
        ("--max-corruption-rate 5", "not a rate"),
        ("--max-corruption-rate nan", "not a rate"),
        ("--extra-body [1]", "JSON object"),
        ("--soak-concurrency 4", "needs --soak"),
        ("--workload quik", "did you mean quick"),
        ("--budget 0.5s", "too short"),
    ],
)
def test_a_malformed_option(healthy, out, options, message):
    refused(run(healthy, out, *options.split()), out, message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concurency = [1]", "did you mean concurrency?"),
        ("[run]\nseed = 1", "outside any [table]"),
        ("seed = ", "not TOML"),
        ("seed = [1, 2]", "single value"),
        ("seed = 1.5", "--seed"),
        ('duration = "soon"', "not a duration"),
    ],
)
def test_a_malformed_config(healthy, out, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    refused(run(healthy, out, "--config", tmp_path / "run.toml"), out, message)


@pytest.mark.parametrize("command", ["--help", "check --help", "workloads"])
def test_offline_commands_do_not_load_locust(command):
    done = toolsoak(*command.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.code == 0
    assert "click" in done.err
    assert "locust" not in done.err
