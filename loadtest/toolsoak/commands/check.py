"""`toolsoak check`: the judge, offline."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from toolsoak.errors import UsageError
from toolsoak.jsonfile import Record, records
from toolsoak.text import visible
from toolsoak_validators import Exchange, Judgement, Outcome, judge_exchange


def _exchange(record: Record) -> Exchange:
    if record.problem:
        raise ValueError(record.problem)
    exchange = msgspec.convert(record.value, Exchange)
    if exchange.response is None:
        raise ValueError('there is no "response" to judge')
    return exchange


def check(paths: list[Path], as_json: bool) -> int:
    """The exit code: 2 if a line could not be read, else 1 if an exchange is not clean."""
    counts: Counter[str] = Counter()
    judged = _judged(paths, counts)
    if as_json:
        for _, exchange, judgement in judged:
            findings = [{"symptom": f.symptom, "boundary": f.boundary, "detail": f.detail} for f in judgement.findings]
            identifier = visible(exchange.id) if isinstance(exchange.id, str) else exchange.id
            line = {"id": identifier, "outcome": judgement.outcome, "findings": findings}
            sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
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
            yield record.place, exchange, judgement


def _show(judged: Iterator[tuple[str, Exchange, Judgement]], counts: Counter[str]) -> None:
    from toolsoak.report.console import open_console, say, show_example
    from toolsoak.report.examples import example

    console = open_console()
    for place, exchange, judgement in judged:
        if judgement.outcome is not Outcome.CLEAN:
            name = place if exchange.id is None else f"{exchange.id} ({place})"
            say(console, f"{name}: {judgement.outcome}", "bold red" if judgement.outcome is Outcome.CORRUPT else "bold")
            shown = example(exchange, judgement)
            show_example(console, shown)
            say(console, f"  next test: {shown.next_test}\n" if shown.findings else "", "dim")
    if counts:
        say(console, f"{counts.total():,} in all: " + ", ".join(f"{n:,} {name}" for name, n in counts.most_common()))
