"""The plan before a run and the summary after it."""

from rich.console import Console

from toolsoak.plan import Plan, schedule
from toolsoak.text import count, duration
from toolsoak.verdict.summary import Summary

from . import tables
from .console import STYLES, say, sentence, show_example, table
from .examples import Example

_RAW = {"tokenizer": "decoded locally", "detokenize": "through /detokenize"}


def speed(plan: Plan) -> float:
    return plan.servers[0].tokens_per_second or schedule.NOMINAL_TOKENS_PER_SECOND


def show_plan(console: Console, plan: Plan) -> None:
    for server in plan.servers:
        context = f"{server.context_length:,} tokens" if server.context_length else "unknown"
        version = server.version or "an unknown server"
        sentence(console, f"{server.api}: {server.model} on {version}, context {context}", "bold")
        sentence(console, f"Tool calling is on. Raw text: {_RAW.get(server.raw, f'off ({server.raw_note})')}.")
    for note in plan.notes:
        sentence(console, note, "yellow")
    if plan.kind != "run":
        return
    rows = [["stage", "level", "size", "estimate"]]
    estimates = [schedule.estimate(stage, plan.cases, speed(plan)) for stage in plan.stages]
    for stage, seconds in zip(plan.stages, estimates, strict=True):
        size = duration(stage.duration) if stage.duration else count(stage.requests or 0, "request")
        rows.append([stage.name, str(stage.concurrency), size, duration(seconds)])
    console.print(table(rows))
    total = duration(sum(estimates))
    say(console, f"{count(len(plan.cases), 'case')}; about {total} if each stream keeps {speed(plan):,.0f} tokens/s.")


def show_summary(console: Console, summary: Summary, examples: list[Example]) -> None:
    """Ends on the verdict, which is what stays on the screen."""
    say(console)
    if summary.table:
        alarms = [at for at, row in enumerate(summary.table[1:]) if row[-1].startswith("FAIL")]
        console.print(table(summary.table, 3 if summary.kind == "diagnose" else 1, alarms), "")
    elif summary.stages:
        console.print(table(tables.outcomes(summary), alarms=tables.faulty_stages(summary)), "")
        console.print(table(tables.capacity(summary)))
        say(console, "Times are median / 99th percentile. Goodput counts clean responses.\n", "dim")
    if any(one.variable == "replica" for one in summary.slices):
        console.print(table(tables.slices(summary, "replica")), "")
    if summary.symptoms:
        console.print(table(tables.symptoms(summary), 2), "")
    sentence(console, f"{summary.verdict.upper()}: {summary.headline}", STYLES[summary.verdict])
    for line in (*summary.reasons, *tables.facts(summary)):
        sentence(console, line, lead="  - ")
    for note in summary.notes:
        sentence(console, f"Note: {note}", "dim", "  ")
    if summary.not_tried and (summary.verdict != "fail" or summary.kind == "diagnose"):
        sentence(console, f"{tables.gaps_label(summary)}: {'; '.join(summary.not_tried)}.", "dim", "  ")
    if summary.next_test:
        sentence(console, f"Next test: {summary.next_test}", lead="  ")
    if examples and summary.verdict != "pass":
        context = examples[0].exchange.context
        say(console, f"\nOne {context['outcome']} response, {examples[0].exchange.id} in {context['stage']}:", "bold")
        show_example(console, examples[0])
