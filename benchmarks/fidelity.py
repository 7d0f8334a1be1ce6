"""Whether saving CPU distorts the load or the timings: toolsoak's figures against the server's own."""

import random
import statistics
import time

from support.cli import rows
from toolsoak.plan import Plan, Server, Settings
from toolsoak.workload.presets import preset_cases
from toolsoak.workload.requests import RequestBuilder

from .harness import describe_machine, header, holds, measure, row, target

SETTINGS = [
    (256, 25, False),
    (1024, 25, False),
    (1024, 300, False),
    (1024, 1500, False),
    (256, 25, True),
    (512, 300, True),
]


def against_the_server(level, events, tls):
    seconds = events * 0.02
    with target(events, tls=tls) as bench:
        window = measure(
            bench, bench.toolsoak(level), holds(level), min(seconds, 6) + seconds + 1, max(15, seconds + 5)
        )
        theirs, ours = bench.get("/timings"), rows(bench.folder / "run")
    pairs = [(one, theirs[one["request_id"]]) for one in ours if theirs.get(one["request_id"], [0])[-1] > window.start]
    pairs = [(one, times) for one, times in pairs if one["outcome"] == "clean"]
    late = statistics.median(one["ttft"] - (first - start) for one, (start, first, _) in pairs)
    longer = statistics.median(one["duration"] / (end - start) - 1 for one, (start, _, end) in pairs)
    held = f"{window.in_flight / level:.1%}"
    row(f"{level:,}", f"{seconds:g} s", "TLS" if tls else "plain", held, f"{late * 1000:+.1f} ms", f"{longer:+.2%}")


def longest_build():
    """Building and encoding a request is the one step in which a worker serves no other stream."""
    server = Server(api="", model="m", context_length=1_000_000, characters_per_token=4.5)
    cases = [case for case in preset_cases("long-context", server.context_length) if case.context_tokens == 300_000]
    settings = Settings(seed=random.randrange(1000))
    builder, longest = (
        RequestBuilder(Plan(nonce=1, started_at=0, settings=settings, servers=[server], cases=cases), server),
        0,
    )
    for index, case in enumerate(cases * 10):
        start = time.perf_counter()
        builder.encode(builder.build(case, 1, index))
        longest = max(longest, time.perf_counter() - start)
    return longest


if __name__ == "__main__":
    describe_machine()
    print(f"The slowest of 30 builds of a 300,000-token prompt, the first included: {longest_build() * 1000:.0f} ms")
    header("Streams", "Response", "Connection", "In flight at the server", "First token, median", "Duration, median")
    for setting in SETTINGS:
        against_the_server(*setting)
