import json

import pytest

from support import agent, cli, exchanges
from support.gateway import gateway, refusal

slow = pytest.mark.slow


def diagnose(url, folder, *args):
    options = ("--out", folder, "--metrics-port", 0, "--concurrency", 8, *args)
    done = cli.toolsoak("diagnose", "--base-url", url, *options)
    assert done.code != 2, done.text
    summary = cli.summary(folder)
    return done, summary, {row[0]: row[-1] for row in summary["table"][1:]}


def test_a_healthy_server_names_no_boundary_and_every_cell_keeps_its_responses(healthy, tmp_path):
    recorded = cli.write_lines(tmp_path / "agent.jsonl", [agent.first_turn()])
    done, summary, results = diagnose(healthy, tmp_path / "out", "--candidate-url", healthy, "--request", recorded)
    assert (done.code, summary["boundary"], set(results.values())) == (0, None, {"ok"})
    assert {"streaming", "auto", "long-context", "thinking", "load", "candidate", "agent"} < set(results)
    saved = cli.evidence(tmp_path / "out")
    assert len(saved) == summary["requests"]
    assert all(line["raw"] and line["response"]["body"] for line in saved)
    assert "got a tool call in 10 of 10" in done.text
    assert "Not decided: the agent's own handling" in done.text


@pytest.mark.parametrize(
    ("fault", "boundary", "cell"),
    [
        ("misspelt-markup,only=long-context", "generation", "long-context"),
        ("parser-alters-value,only=streamed", "server-parser", "streaming"),
        ("cut-stream,only=long-context", "transport", "long-context"),
        pytest.param("cut-stream,only=streamed", "transport", "streaming", marks=slow),
        pytest.param("cut-stream,rate=0.4,from=4", "transport", "load", marks=slow),
        pytest.param("no-call,only=later-turn", "history", "turns-reasoning", marks=slow),
        pytest.param("missing-open-wrapper,from=4,rate=0.5", "generation", "load", marks=slow),
    ],
)
def test_the_first_broken_boundary_and_its_cell_are_named(tmp_path, fault, boundary, cell):
    with cli.simulate("--fault", fault, "--token-interval", "0.2ms" if cell == "load" else "0ms") as url:
        done, summary, results = diagnose(url, tmp_path / "out", "--requests", 10 if cell == "load" else 5)
    assert (done.code, summary["boundary"]) == (1, boundary), done.text
    assert next(name for name, result in results.items() if result != "ok") == cell
    assert summary["load_dependent"] is (cell == "load")
    assert "it breaks with" in summary["headline"]
    assert "Next test:" in done.text


def test_a_fault_of_the_candidate_alone_is_runtime_and_reproduce_loads_only_that_server(healthy, tmp_path):
    with cli.simulate("--fault", "missing-open-wrapper,only=long-context") as url:
        done, summary, _ = diagnose(healthy, tmp_path / "out", "--candidate-url", url)
        assert (done.code, summary["boundary"]) == (1, "runtime"), done.text
        cli.toolsoak("reproduce", tmp_path / "out", "--budget", "2s", "--metrics-port", 0, "--out", tmp_path / "again")
    again = cli.summary(tmp_path / "again")
    assert (again["verdict"], again["server"]["urls"]) == ("fail", [f"{url}/v1"])


def turns_of(body):
    return [message for message in (body or {}).get("messages", ()) if message["role"] == "assistant"]


def test_it_finds_the_field_in_which_the_reasoning_is_needed(healthy, tmp_path):
    def hosted(_, body):
        if any("reasoning_content" not in turn for turn in turns_of(body)):
            return refusal("Missing `reasoning_content` field in the assistant message")
        return None

    with gateway(healthy, hosted) as (url, _):
        done, _, results = diagnose(url, tmp_path / "out", "--requests", 4, "--concurrency", 2)
    assert done.code == 0, done.text
    assert "needs the reasoning sent back, in reasoning_content." in done.text
    assert [results[f"turns-{field}"] for field in ("reasoning", "none")] == ["not accepted"] * 2


@slow
def test_a_server_that_takes_no_second_turn_is_history(healthy, tmp_path):
    with gateway(healthy, lambda _, body: turns_of(body) and refusal("template error")) as (url, _):
        done, summary, _ = diagnose(url, tmp_path / "out", "--concurrency", 2)
    assert (done.code, summary["boundary"]) == (1, "history"), done.text


@slow
def test_a_cell_that_the_server_refuses_is_not_called_ok(healthy, tmp_path):
    def no_thinking(_, body):
        return (body or {}).get("chat_template_kwargs", {}).get("thinking") and refusal("not offered")

    with gateway(healthy, no_thinking) as (url, _):
        done, _, results = diagnose(url, tmp_path / "out", "--requests", 3, "--concurrency", 2)
    assert results["thinking"] == "not tried"
    assert "Not decided: thinking on, which the server does not take" in done.text


@slow
def test_one_damaged_turn_does_not_show_that_the_reasoning_is_needed(healthy, tmp_path):
    answers = [(200, json.loads(exchanges.body([("record_receipt", "{")], step=0)))]

    def once(_, body):
        bare = [turn for turn in turns_of(body) if not turn.keys() & {"reasoning", "reasoning_content"}]
        return bare and answers and answers.pop()

    with gateway(healthy, once) as (url, _):
        done, _, results = diagnose(url, tmp_path / "out", "--concurrency", 2)
    assert results["turns-none"].startswith("FAIL")
    assert "needs the reasoning sent back is undecided" in done.text


@slow
def test_a_rare_fault_is_not_put_down_to_the_cell_that_met_it_first(tmp_path):
    with cli.simulate("--fault", "missing-open-wrapper,rate=0.1,only=streamed") as url:
        _, summary, _ = diagnose(url, tmp_path / "out")
    assert "too seldom to call that the cause" in summary["headline"]
