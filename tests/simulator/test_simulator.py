"""The simulator, seen by the official SDK and by the judge."""

import json

import httpx
import msgspec
import openai
import pytest

from support.cli import toolsoak
from toolsoak.plan import Case, Plan, Server, Settings
from toolsoak.simulator import faults, tokens
from toolsoak.simulator.engine import ChatRequest, Engine
from toolsoak.workload.requests import RequestBuilder
from toolsoak_validators import Response, judge_exchange

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ASK = {
    "model": "deepseek-v4",
    "messages": [{"role": "user", "content": 'Call weather with {"city": "北京"}'}],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
}
OUTCOMES = dict.fromkeys([*faults.GENERATION, *faults.PARSER], "corrupt")
OUTCOMES |= dict.fromkeys(["altered-value", "altered-marker", "no-call"], "mismatch")


def test_the_sdk_reads_the_same_call_streamed_and_not(healthy):
    with openai.OpenAI(
        base_url=f"{healthy}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
    ) as client:
        whole = client.chat.completions.create(**ASK).choices[0].message.tool_calls[0].function
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ASK, stream=True)]
    streamed = "".join(call.function.arguments or "" for delta in deltas for call in delta.tool_calls or ())
    assert (whole.name, json.loads(whole.arguments), streamed) == ("weather", {"city": "北京"}, whole.arguments)


def test_token_ids_detokenize_to_the_raw_text(healthy):
    with httpx.Client(base_url=healthy, trust_env=False) as client:
        ids = client.post("/v1/chat/completions", json=ASK | {"return_token_ids": True}).json()["choices"][0][
            "token_ids"
        ]
        raw = client.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert raw.startswith('\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">')
    assert raw.endswith("</｜DSML｜tool_calls><｜end▁of▁sentence｜>")


@pytest.mark.parametrize(
    ("body", "status"), [("{", 400), ("[]", 400), ('{"messages": []}', 400), (json.dumps(ASK | {"model": "x"}), 404)]
)
def test_bad_requests_get_an_error_in_vllms_shape(healthy, body, status):
    answer = httpx.post(f"{healthy}/v1/chat/completions", content=body, trust_env=False)
    assert (answer.status_code, answer.json()["error"]["code"]) == (status, status)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("fault", OUTCOMES)
def test_each_fault_is_judged_at_its_boundary(fault, stream):
    server, case = Server(api="", model="m", raw="detokenize"), Case(id="a", family="simple", stream=stream)
    plan = Plan(nonce=1, started_at=0, settings=Settings(), servers=[server], cases=[case])
    exchange, engine = RequestBuilder(plan, server).build(case, 1, 0), Engine("m", 9999, [faults.parse(fault)], 0)
    engine.in_flight = 1
    answer, _ = engine.answer(msgspec.convert(exchange.request, ChatRequest), "id")
    body = b"".join(answer.frames()) if stream else answer.whole()
    exchange.response = Response(200, "text/event-stream" if stream else "application/json", body.decode())
    exchange.raw = tokens.decode(answer.ids)
    judgement = judge_exchange(exchange)
    boundary = "server-parser" if fault in faults.PARSER else "generation"
    assert (judgement.outcome, judgement.findings[0].boundary) == (OUTCOMES[fault], boundary)


def test_a_misspelt_fault_is_named():
    done = toolsoak("simulate", "--port", 0, "--fault", "garbage-token")
    assert done.code == 2
    assert "did you mean garbage-tokens?" in done.text
