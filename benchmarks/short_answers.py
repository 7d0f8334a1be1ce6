"""Requests for each CPU second on 25-event answers, against a plain Locust HttpUser."""

import statistics
import sys

from .harness import CLIENTS, describe_machine, header, holds, measure, row, target

LEVEL, EVENTS = 128, 25


def locust(bench):
    options = ["--headless", "--only-summary", "--host", bench.url, "--users", LEVEL, "--spawn-rate", LEVEL]
    return [sys.executable, "-m", "locust", "-f", CLIENTS / "plain_locust.py", *options]


def rate(command, interval):
    with target(EVENTS, interval=interval) as bench:
        ready = holds(LEVEL) if interval else lambda stats: stats["responses"] > 2000
        window = measure(bench, command(bench), ready, 2, 6)
    return window.responses / window.cpu


if __name__ == "__main__":
    describe_machine()
    header("Answer", "toolsoak", "Locust HttpUser", "Ratio")
    for name, interval in (("paced, 0.5 s", 0.02), ("in one write", 0)):
        rounds = [(rate(lambda bench: bench.toolsoak(LEVEL), interval), rate(locust, interval)) for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        row(name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}")
