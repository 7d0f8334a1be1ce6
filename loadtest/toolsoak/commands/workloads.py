"""`toolsoak workloads`: lists the presets, or previews the requests of one workload."""

import json
from collections import Counter

from toolsoak.plan import Plan, Server, Settings, Stage
from toolsoak.report.console import open_console, say, table
from toolsoak.text import count
from toolsoak.workload.catalogue import workload
from toolsoak.workload.deck import deck
from toolsoak.workload.families import FAMILIES
from toolsoak.workload.presets import PRESETS
from toolsoak.workload.requests import RequestBuilder
from toolsoak_validators.history import text_of

_SHOWN = 500


def list_presets() -> None:
    console = open_console()
    for title, described in (("preset", PRESETS), ("family", FAMILIES)):
        console.print(table([[title, "what it sends"], *([k, str(v.__doc__)] for k, v in described.items())], 2), "")
    say(console, "Preview one with: toolsoak workloads NAME|FILE")


def preview(names: list[str], samples: int, seed: int, context_length: int, as_json: bool) -> None:
    server = Server(api="", model="MODEL", context_length=context_length, characters_per_token=4)
    plan = Plan(
        nonce=0, started_at=0, settings=Settings(seed=seed), servers=[server], cases=workload(names)(context_length)
    )
    order = deck(plan.cases, Stage(name="preview", role="ramp", concurrency=1, heavy=True), seed)
    builder, console = RequestBuilder(plan, server), open_console()
    firsts = [(index, plan.cases[number]) for index, (number, turn) in enumerate(order) if turn == 0][:samples]
    if not as_json:
        shares = Counter((plan.cases[number].family, plan.cases[number].heavy) for number, _ in order)
        rows = [[family + " (heavy)" * heavy, f"{n:,}"] for (family, heavy), n in shares.most_common()]
        console.print(table([["family", "requests in a round"], *rows]))
        unknown = sum(case.needs_reference for case in plan.cases)
        say(
            console,
            f"{count(len(plan.cases), 'case')}" + (f"; {unknown:,} will learn a reference." if unknown else "."),
        )
    for index, case in firsts:
        exchange = builder.build(case, 1, index)
        calls = exchange.expected_calls
        due = None if calls is None else [{"name": call.name, "arguments": call.arguments} for call in calls]
        if as_json:
            print(json.dumps({"request": exchange.request, "expected_calls": due}))
            continue
        say(console, f"\n{case.id}: " + ", ".join(f"{key} {value}" for key, value in case.variables().items()), "bold")
        prompt = text_of(exchange.request["messages"][-1])
        say(console, prompt if len(prompt) <= 2 * _SHOWN else f"{prompt[:_SHOWN]} […] {prompt[-_SHOWN:]}")
        say(
            console,
            f"expected: {'learnt at concurrency 1' if due is None else json.dumps(due, ensure_ascii=False)}"[:_SHOWN],
            "dim",
        )
