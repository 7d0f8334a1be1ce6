"""The sentences of a run's verdict."""

import numpy as np

from toolsoak.store.reader import Run
from toolsoak.text import count, duration, percent

from .figures import rate
from .rows import CORRUPT, JUDGED, End, Kind, Rows
from .spike import Spike
from .stats import Sample
from .summary import Concentration, Rate, Rise, Shift, Summary

_SUBJECT = {
    "corrupt": "Tool calls corrupt",
    "mismatch": "Tool calls go wrong",
    "truncated": "Responses run to the token cap",
    "error": "Requests fail",
}


def share(sample: Sample | Rate) -> str:
    return f"{sample.events:,} of {sample.trials:,} ({percent(sample.rate)})"


def corruption(rows: Rows, summary: Summary) -> str:
    corrupt = rows.end == End.CORRUPT
    first = int(np.argmax(corrupt))
    sample = Sample(int(corrupt.sum()), int(rows.among(JUDGED).sum()))
    stage, at = summary.stages[rows.stage[first] - 1], duration(float(rows.start[first]))
    return f"{share(sample)} judged responses were corrupt; the first came in {stage.name}, {at} into the run."


def rise(kind: Kind, found: Rise) -> str:
    where = f" with {found.variable} {found.value}" if found.variable else ""
    numbers = f"{share(found.low)} up to concurrency {found.below}, {share(found.high)} from {found.level} on"
    meaning = {
        "load": "The rate fell again at lower load.",
        "persistent": f"Lower load was then faulty too: persistent since {duration(found.since)}, from load or uptime.",
        "episode": f"It did not come back at that level: an episode from {duration(found.since)}.",
        "unconfirmed": "No rerun at lower load settled whether load or uptime is the cause.",
    }[found.cause]
    return f"{kind.plural.capitalize()}{where} rose: {numbers} (p {_p(found.p)}). {meaning}"


def spike(kind: Kind, found: Spike) -> str:
    return (
        f"{kind.plural.capitalize()} stand out at concurrency {found.level}: {share(found.first)}, and "
        f"{share(found.again)} when it was run again, against {share(found.others)} at the other levels."
    )


def _p(value: float) -> str:
    return "< 1e-99" if value < 1e-99 else f"= {value:.1g}"


def shift(kind: Kind, found: Shift) -> str:
    when = {
        "decay": f"rose in the soak from {duration(found.start)} on",
        "episode": f"came in an episode of the soak from {duration(found.start)} to {duration(found.end or 0)}",
        "after-load": f"were higher at the same level after the load, from {duration(found.start)}",
    }[found.shape]
    return f"{kind.plural.capitalize()} {when}: {share(found.during)}, against {share(found.otherwise)}."


def concentration(kind: Kind, found: Concentration) -> str:
    return (
        f"{kind.plural.capitalize()} concentrate in {found.variable} {found.value}: "
        f"{share(found.inside)}, against {share(found.outside)} in the rest."
    )


def fail_headline(kind: Kind, summary: Summary) -> str:
    if summary.onset_concurrency:
        when = f"from concurrency {summary.onset_concurrency}"
    elif summary.persistent_since is not None:
        when = f"persistently since {duration(summary.persistent_since)}, from load or uptime"
    elif summary.load_dependent is False:
        when = "at concurrency 1 already, with no rise under load"
    else:
        when = "in this run, which cannot tell whether load is the cause"
    known = summary.boundary not in (None, "unknown")
    layer = f"The first broken layer is {summary.boundary}." if known else "The evidence does not show the layer."
    return f"{_SUBJECT[kind.name]} {when}. {layer}"


def pass_headline(summary: Summary) -> str:
    top = max(stage.concurrency for stage in summary.stages)
    judged = sum(stage.judged for stage in summary.stages)
    corrupt = summary.outcomes.get(CORRUPT.name, 0)
    within = ", within the limit" if corrupt else ""
    within += f"; {cut:,} more stopped at the token cap" if (cut := summary.outcomes.get("truncated")) else ""
    return f"Tool calls stayed right up to concurrency {top}: {corrupt:,} of {judged:,} corrupt{within}."


def earned(rows: Rows, summary: Summary, smallest_rise: float | None) -> list[str]:
    """What a pass has shown, and no more."""
    said = []
    for level in sorted({stage.concurrency for stage in summary.stages}):
        rates = [stage.corruption for stage in summary.stages if stage.concurrency == level]
        both = rate(sum(one.events for one in rates), sum(one.trials for one in rates))
        said.append(
            f"Concurrency {level}: {both.events:,} of {both.trials:,} corrupt: "
            f"under {percent(both.high)} at 95% confidence."
        )
    if smallest_rise is not None:
        said.append(
            f"The smallest rise that it could have seen is to {percent(smallest_rise)} mismatches at the top level."
        )
    judged = rows.among(JUDGED)
    longest = [
        float(np.nan_to_num(tokens[judged]).max(initial=0)) for tokens in (rows.prompt_tokens, rows.completion_tokens)
    ]
    if all(longest):
        said.append(f"The longest context was {longest[0]:,.0f} tokens and the longest output {longest[1]:,.0f}.")
    return said


def what_passed(summary: Summary, enough: int) -> list[str]:
    fine = [stage for stage in summary.stages if stage.judged >= enough and not stage.corruption.events]
    bounds = ", ".join(f"{stage.name} (under {percent(stage.corruption.high)})" for stage in fine)
    return [f"No corruption, at 95% confidence, in {bounds}."] if fine else []


def not_tried(run: Run, rows: Rows) -> list[str]:
    plan, sent = run.plan, np.unique(rows.case).tolist()
    cases = [plan.cases[at] for at in sent]
    ran = {log.stage.name for log in run.stages}
    skipped = [stage.name for stage in plan.stages if stage.name not in ran]
    unsent = len(plan.cases) - len(cases)
    blind = rows.among(JUDGED) & ~rows.raw_checked
    where = ", ".join(run.stages[number - 1].stage.name for number in np.unique(rows.stage[blind]))
    gaps = {
        f"the stages {', '.join(skipped)}": skipped,
        f"{unsent:,} of the {count(len(plan.cases), 'case')}": unsent,
        f"the raw text ({plan.servers[0].raw_note}), so damage that the parser hides": not rows.raw_checked.any(),
        f"the raw text of {count(int(blind.sum()), 'response')} in {where} (--tokenizer needs no /detokenize)": (
            blind.any() and rows.raw_checked.any()
        ),
        "a soak (--soak)": not plan.settings.soak,
        "prompts over 16,000 tokens": not (rows.prompt_tokens >= 16_000).any(),
        "outputs over 1,000 tokens": not (rows.completion_tokens >= 1000).any(),
        "thinking": not any(case.thinking for case in cases),
        "later turns": plan.built_in and not (rows.turn > 0).any(),
        "hang-ups": not (rows.end == End.ABORTED).any(),
        "values with control tokens (--workload parser)": all(case.family != "control-tokens" for case in cases),
        "your own traffic (--workload FILE)": plan.built_in,
        "cross-request leaks, which need the built-in markers": all(case.recorded for case in plan.cases),
    }
    return [text for text, missing in gaps.items() if missing]
