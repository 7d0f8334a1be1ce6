"""Writes a run folder of any size in seconds, without sending anything."""

import msgspec
import numpy as np
import pyarrow as pa

from toolsoak.plan import Plan, Server, Settings, Stage
from toolsoak.store import evidence, parts, records
from toolsoak.store.writer import RunWriter
from toolsoak.target.access import Access
from toolsoak.workload.presets import preset_cases
from toolsoak_validators import Exchange, Response, judge_exchange

STARTED_AT = 1_800_000_000.0
LEVELS = (1, 3, 8, 16, 33, 64, 128, 256)
SYMPTOMS = {"corrupt": "missing-open-wrapper", "mismatch": "missing-call", "error": "http-error"}
_SECONDS_EACH, _PART_ROWS, _SAMPLE_SECONDS, _MAX_SAMPLES = 0.5, 100_000, 2, 130_000
_CALL = """<｜DSML｜invoke name="read_file">
<｜DSML｜parameter name="path" string="true">{}</｜DSML｜parameter>
</｜DSML｜invoke>"""


def damaged_exchange(value="a.py", name="damaged"):
    """A call that lost its opening wrapper and so arrived as content. `value` is its argument."""
    raw = f"{_CALL.format(value)}\n</｜DSML｜tool_calls>"
    choice = {"index": 0, "message": {"role": "assistant", "content": raw}, "finish_reason": "stop"}
    tool = {"type": "function", "function": {"name": "read_file", "parameters": {"type": "object"}}}
    return msgspec.convert(
        {
            "id": name,
            "request": {"messages": [{"role": "user", "content": f"Read {value}"}], "tools": [tool]},
            "expected_calls": [{"name": "read_file", "arguments": {"path": value}}],
            "raw": raw,
            "response": Response(200, "application/json", msgspec.json.encode({"choices": [choice]}).decode()),
        },
        Exchange,
    )


def write_run(
    folder, results, rate=0.1, onset=16, *, fault="corrupt", levels=LEVELS, exchanges=None, server=None, sample=None,
    **settings,
):  # fmt: skip
    """A finished run of `results` rows, shared evenly among a baseline, a ramp and a recovery.

    From concurrency `onset` on, a share `rate` of them ends as `fault`. `exchanges` are the evidence, `server` holds
    fields of the plan's Server, `sample(level, seconds)` gives vLLM's metrics, and `settings` go to the plan.
    """
    stages = [Stage(name="baseline", role="baseline", concurrency=1)]
    stages += [Stage(name=f"ramp-{level}", role="ramp", concurrency=level) for level in levels[1:]]
    stages += [Stage(name="recovery", role="recovery", concurrency=1)]
    for number, stage in enumerate(stages, 1):
        stage.number, stage.requests = number, len(range(number - 1, results, len(stages)))
    described = {"api": "http://localhost:8000/v1", "model": "deepseek-v4", "version": "synthetic"} | (server or {})
    plan = Plan(
        nonce=0x5EED,
        started_at=STARTED_AT,
        settings=Settings(concurrency=list(levels), workload=["quick"], **settings),
        servers=[Server(**described)],
        cases=list(preset_cases("quick", None)),
        stages=stages,
    )
    writer, rng, now, part = RunWriter(folder, plan), np.random.default_rng(0), STARTED_AT, 0
    lengths = [-(-stage.requests // stage.concurrency) * _SECONDS_EACH for stage in stages]
    interval = max(_SAMPLE_SECONDS, sum(lengths) / _MAX_SAMPLES)
    for stage, seconds in zip(stages, lengths, strict=True):
        writer.add_stage(stage)
        writer.add_event(records.StageStarted(now, stage))
        share = rate if stage.concurrency >= onset else 0
        for first in range(0, stage.requests, _PART_ROWS):
            index = np.arange(first, min(first + _PART_ROWS, stage.requests))
            parts.write(
                folder / "results", part, _table(plan, stage, index, now, fault, rng.random(len(index)) < share)
            )
            part += 1
        for at in np.arange(now, now + seconds, interval).tolist():
            if values := (sample or _sample)(stage.concurrency, at - STARTED_AT):
                writer.add_event(records.ServerSample(at, 0, values))
        now += seconds
        writer.add_event(records.Issued(now, stage.number, stage.requests))
        writer.add_event(records.StageEnded(now, stage.number))
    faulty = next((stage for stage in stages if stage.concurrency >= onset and rate), None)
    if exchanges is None:
        exchanges = [damaged_exchange()] if faulty and fault == "corrupt" else []
    for exchange in exchanges:
        stage, judgement = faulty or stages[0], judge_exchange(exchange)
        context = {"stage": stage.name, "concurrency": stage.concurrency}
        line = evidence.line(exchange, exchange.response.body.encode(), judgement, Access({}), context)
        writer.add_line(f"evidence/{stage.name}.jsonl", line)
    writer.add_event(records.Finished(now))
    writer.flush()
    (folder / ".reserve").unlink(missing_ok=True)
    parts.merge(folder / "results")
    return folder


def _sample(level, seconds):
    return {"running": level, "waiting": 0, "kv_cache": min(1, level / 300), "preemptions": 0}


def _table(plan, stage, index, began, fault, faulty):
    size, case = len(index), index % len(plan.cases)
    cases = pa.Table.from_pylist([{"case": one.id, "heavy": one.heavy, **one.variables()} for one in plan.cases])

    def either(clean, otherwise):
        return pa.array([clean, otherwise]).take(faulty.astype(np.int8))

    same = {
        "stage": stage.name, "stage_number": stage.number, "concurrency": stage.concurrency, "turn": 0,
        "worker": "worker", "replica": "", "duration": _SECONDS_EACH, "prompt_tokens": 600, "completion_tokens": 91,
        "events": 93, "raw_checked": True,
    }  # fmt: skip
    columns = {
        **{name: pa.repeat(value, size) for name, value in same.items()},
        **{name: cases[name].take(case) for name in cases.column_names},
        "index": index,
        "request_id": np.char.add(f"ts{plan.run_tag:x}-{stage.number}-", index.astype(str)),
        "case_number": case,
        "start": began + index // stage.concurrency * _SECONDS_EACH,
        "ttft": 0.02 + stage.concurrency / (max(plan.settings.concurrency) * 10) * (1 + index % 7 / 10),
        "status": either(200, 500 if fault == "error" else 200),
        "outcome": either("clean", fault),
        "symptoms": either([], [SYMPTOMS[fault]]),
        "boundaries": either([], ["unknown" if fault == "error" else "generation"]),
    }
    return pa.table({name: columns[name] for name in parts.SCHEMA.names}).cast(parts.SCHEMA)
