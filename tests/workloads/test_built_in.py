"""The presets, without a server."""

import json
from collections import Counter

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.cli import toolsoak
from toolsoak.plan import Plan, Server, Settings, Stage
from toolsoak.simulator import tokens
from toolsoak.workload.deck import deck
from toolsoak.workload.presets import PRESETS, preset_cases
from toolsoak.workload.requests import RequestBuilder

LOADED = Stage(name="ramp", role="ramp", concurrency=8, heavy=True)


def builder(cases, length=131_072, seed=0, nonce=1):
    server = Server(api="", model="m", context_length=length, characters_per_token=3.5)
    return RequestBuilder(
        Plan(nonce=nonce, started_at=0, settings=Settings(seed=seed), servers=[server], cases=cases), server
    )


@settings(max_examples=15)
@given(st.sampled_from(list(PRESETS)), st.integers(0, 2**63 - 1), st.integers(0, 10**6))
def test_every_expected_call_fits_its_tool_and_carries_the_marker(preset, seed, index):
    cases = list(preset_cases(preset, 16_384))
    build = builder(cases, 16_384, seed).build
    for case in cases:
        exchange = build(case, 3, index)
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in exchange.request["tools"]}
        for call in exchange.expected_calls:
            assert jsonschema_rs.is_valid(schemas[call.name], call.arguments)
            assert exchange.marker in call.arguments.values()


@pytest.mark.parametrize("length", [2048, 4096, 8192, 32_768, 1_000_000])
@pytest.mark.parametrize("preset", ["default", "long-context", "agent"])
def test_cases_fit_the_context(preset, length):
    cases = list(preset_cases(preset, length))
    build = builder(cases, length).build
    for case in cases:
        body = build(case, 1, 0).request
        prompt = len(json.dumps(body["tools"]) + "".join(one["content"] for one in body["messages"])) / 3.5
        assert prompt + body["max_tokens"] <= length, case
        assert body["max_tokens"] >= case.output_tokens, case


@pytest.mark.parametrize("preset", PRESETS)
def test_most_requests_use_auto_and_few_are_hung_up(preset):
    cases = list(preset_cases(preset, 131_072))
    drawn = [cases[number] for number, _ in deck(cases, LOADED, 0)]
    assert sum(case.tool_choice == "auto" for case in drawn) > 0.6 * len(drawn)
    assert sum(case.hang_up for case in drawn) <= 0.02 * len(drawn)


def test_prefixes_are_shared_partly_shared_or_cold():
    cases = {case.prefix: case for case in preset_cases("default", 131_072) if case.family == "context"}

    def common(case, other_run=False):
        builders = builder([case]), builder([case], nonce=2 if other_run else 1)
        a, b = (
            json.dumps(one.build(case, 1, 0 if other_run else n).request["messages"]) for n, one in enumerate(builders)
        )
        return next(at for at, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]) / len(a)

    assert common(cases["shared"]) > 0.99
    assert 0.6 < common(cases["partial"]) < 0.7
    assert common(cases["cold"]) < 0.001
    assert common(cases["cold"], other_run=True) < 0.001


def test_long_prompts_are_varied_text():
    case = max(preset_cases("default", 131_072), key=lambda case: case.context_tokens)
    pieces = Counter(tokens.pieces(builder([case]).build(case, 1, 0).request["messages"][-1]["content"]))
    assert len(pieces) > 500
    assert pieces.most_common(1)[0][1] < 0.15 * pieces.total()


def test_workloads_lists_and_previews():
    listed = toolsoak("workloads").out
    assert all(name in listed for name in PRESETS)
    shown = [json.loads(line) for line in toolsoak("workloads", "parser", "--json", "--samples", 2).out.splitlines()]
    assert ["</think>" in line["expected_calls"][0]["arguments"]["text"] for line in shown] == [True, True]
