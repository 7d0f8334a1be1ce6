"""What each result costs the master, with 16 workers attached."""

import signal
import time

from support.cli import started, summary, wait_for

from .harness import cpu_seconds, describe_machine, header, holds, row, target, tree

WORKERS, SECONDS = 16, 20


def cost(events, level):
    """Results a second, and the master's share of a core."""
    with target(events) as bench, (bench.folder / "log").open("w") as log:
        with started(bench.toolsoak(level, "--workers", WORKERS), stdout=log) as run:
            wait_for(lambda: holds(level)(bench.get("/stats")), 300)
            time.sleep(8)
            master = tree(run)[:1]
            before, cpu = bench.get("/stats"), cpu_seconds(master)
            time.sleep(SECONDS)
            after, cpu = bench.get("/stats"), cpu_seconds(master) - cpu
            run.send_signal(signal.SIGINT)
            run.wait(120)
        assert summary(bench.folder / "run")["lost"] == 0
    seconds = after["clock"] - before["clock"]
    return (after["responses"] - before["responses"]) / seconds, cpu / seconds


if __name__ == "__main__":
    describe_machine()
    (few, idle), (many, busy) = cost(300, 64), cost(12, 512)
    header("Results a second", "Master's share of a core")
    row(f"{few:,.0f}", f"{idle:.1%}")
    row(f"{many:,.0f}", f"{busy:.1%}")
    each = (busy - idle) / (many - few)
    print(f"\nEach result: {each * 1e6:.0f} µs. Each worker: at most {idle / WORKERS:.2%} of a core.")
