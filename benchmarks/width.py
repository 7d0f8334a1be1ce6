"""Times the commands that read files, each on an input and on one ten times its size."""

import random
import statistics
import subprocess
import time

from support import exchanges
from support.cli import COMMAND, write_lines
from support.synthetic import damaged_exchange, write_run
from toolsoak.workload import filler

from .harness import describe_machine, header, row, scratch

RNG = random.Random()  # other text on each run, so that nothing is tuned to it
MANY_TOOLS = [*exchanges.TOOLS, *(exchanges.tool(f"tool_{n}", title="string", size="integer") for n in range(125))]


def english(size):
    return filler.source(RNG, size)


def chinese(size):
    return "".join(
        RNG.choices(
            "的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动同工也能下过子说产种面而方后多定行学法所民得经，。",
            k=size,
        )
    )


def timed(*args):
    """Seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, args)], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:  # rusage would count the memory that this process had when it forked
        with open(f"/proc/{process.pid}/status") as status:
            peak = max(peak, *(int(line.split()[1]) for line in status if line.startswith("VmHWM")), 0)
        time.sleep(0.005)
    assert process.returncode in (0, 1), args
    return time.perf_counter() - start, peak / 1000


def recorded(text, tools=exchanges.TOOLS, damaged=False):
    calls = [("save", {"text": text})]
    raw, body = exchanges.dsml(calls) + exchanges.EOS, exchanges.body(calls, step=4, tokens=len(text) // 4 + 50)
    if damaged:
        raw = raw.replace("tool_calls", "toolcalls", 1)
    return exchanges.record(body, f"Save this: {text}", calls, raw, {"tools": tools})


def check(count, make):
    def prepare(folder, scale):
        distinct = [make() for _ in range(min(count, 50))]
        lines = distinct * (count * scale // len(distinct))
        events = sum(line["response"]["body"].count("\n\n") - 1 for line in lines)
        return ("check", write_lines(folder / "a.jsonl", lines), "--json"), events

    return prepare


def report(rate, onset):
    return lambda folder, scale: (("report", write_run(folder / "a", 100_000 * scale, rate, onset)), None)


def compare(folder, scale):
    return (
        "compare",
        *(write_run(folder / name, 100_000 * scale, rate) for name, rate in (("a", 0), ("b", 0.1))),
    ), None


def bundle(text):
    def prepare(folder, scale):
        saved = [damaged_exchange(text(100_000 * scale), f"damaged-{n}") for n in range(5)]
        return ("bundle", write_run(folder / "a", 10_000 * scale, 1, 1, exchanges=saved)), None

    return prepare


def workloads(count, tools):
    def prepare(folder, scale):
        lines = (
            {"messages": [{"role": "user", "content": english(2000)}], "tools": tools} for _ in range(count * scale)
        )
        return ("workloads", write_lines(folder / "a.jsonl", lines)), None

    return prepare


JOBS = {
    "`check`, 1,000 answers of 300 events": check(1000, lambda: recorded(english(1100))),
    "`check`, the same in Chinese": check(1000, lambda: recorded(chinese(1100))),
    "`check`, the same, all corrupt": check(1000, lambda: recorded(english(1100), damaged=True)),
    "`check`, the same with 128 tools": check(1000, lambda: recorded(english(1100), MANY_TOOLS)),
    "`check`, 5,000 answers of 25 events": check(5000, lambda: recorded(english(200)[:75])),
    "`check`, 1 answer with 1 MB of arguments": check(1, lambda: recorded(english(1_000_000))),
    "`report`, 100,000 results": report(0.1, 16),
    "`report`, the same, all corrupt": report(1, 1),
    "`compare`, two of 100,000 results": compare,
    "`bundle`, 100 kB arguments": bundle(english),
    "`bundle`, the same in Chinese": bundle(lambda size: chinese(size // 3)),
    "`workloads`, 2,000 requests": workloads(2000, exchanges.TOOLS),
    "`workloads`, 200 requests with 128 tools": workloads(200, MANY_TOOLS),
}

if __name__ == "__main__":
    describe_machine()
    print(f"--help: {statistics.median(timed('--help')[0] for _ in range(9)):.2f} s")
    header("Command and input", "As given", "Ten times that", "Events/s at ten times")
    for name, prepare in JOBS.items():
        cells = []
        for scale in (1, 10):
            with scratch() as folder:
                args, events = prepare(folder, scale)
                seconds, megabytes = timed(*args)
            cells.append(f"{seconds:.1f} s, {megabytes:.0f} MB")
        row(name, *cells, f"{events / seconds:,.0f}" if events else "")
