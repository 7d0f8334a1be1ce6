"""`toolsoak check`: the judge, offline."""

import gc
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from toolsoak.errors import UsageError
from toolsoak.jsonfile import Record, records
from toolsoak.text import visible
from toolsoak_validators import Exchange, Judgement, Outcome, judge_exchange

#: Exchanges shown in full for each kind of fault. Later ones get one line each.
IN_FULL = 10


def _exchange(record: Record) -> Exchange:
    if record.problem:
        raise ValueError(record.problem)
    try:
        exchange = msgspec.convert(record.value, Exchange, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"not an exchange: {error}") from None
    if exchange.response is None:
        raise ValueError('there is no "response" to judge')
    return exchange


def check(paths: list[Path], as_json: bool) -> int:
    """The exit code: 2 if a line could not be read, else 1 if an exchange is not clean."""
    gc.set_threshold(20_000)  # a request is thousands of short-lived objects, with no cycle among them
    counts: Counter[str] = Counter()
    judged = _judged(paths, counts)
    if as_json:
        for _, exchange, judgement in judged:
            findings = [{"symptom": f.symptom, "boundary": f.boundary, "detail": f.detail} for f in judgement.findings]
            print(json.dumps({"id": exchange.id, "outcome": judgement.outcome, "findings": findings}))
    else:
        _show(judged, counts)
    if not counts:
        raise UsageError(f"{', '.join(map(str, paths))} holds no exchange")
    return 2 if counts["unreadable"] else int(counts.total() != counts[Outcome.CLEAN])


def _judged(paths: list[Path], counts: Counter[str]) -> Iterator[tuple[str, Exchange, Judgement]]:
    for path in paths:
        for record in records(path):
            try:
                exchange = _exchange(record)
            except (ValueError, RecursionError) as error:
                print(visible(f"{path}, {record.place}: {error}"), file=sys.stderr)
                counts["unreadable"] += 1
                continue
            judgement = judge_exchange(exchange)
            counts[judgement.outcome] += 1
            yield f"{path}, {record.place}" if len(paths) > 1 else record.place, exchange, judgement


def _show(judged: Iterator[tuple[str, Exchange, Judgement]], counts: Counter[str]) -> None:
    from toolsoak.report.console import open_console, say, show_example
    from toolsoak.report.examples import example

    console = open_console()
    kinds: Counter[tuple[str, str]] = Counter()
    for place, exchange, judgement in judged:
        if judgement.outcome is Outcome.CLEAN:
            continue
        title = f"{place if exchange.id is None else f'{exchange.id} ({place})'}: {judgement.outcome}"
        first = judgement.findings[0] if judgement.findings else None
        if first:
            kinds[first.symptom, first.boundary] += 1
        if not first or kinds[first.symptom, first.boundary] > IN_FULL:
            print(visible(f"{title}  {first.symptom} [{first.boundary}] {first.detail}" if first else title))
            continue
        say(console, title, "bold red" if judgement.outcome is Outcome.CORRUPT else "bold")
        show_example(console, example(exchange, judgement))
        say(console, f"  next test: {first.next_test}\n", "dim")
    if kinds.total() > 1:
        for (symptom, boundary), count in kinds.most_common():
            say(console, f"{count:>7,}  {symptom} [{boundary}]")
    if counts:
        say(console, f"{counts.total():,} in all: " + ", ".join(f"{n:,} {name}" for name, n in counts.most_common()))
