"""`toolsoak demo`: the real engine against the simulator, with a fault planted under load."""

from .run import run

# isort: split
import os
import subprocess
from pathlib import Path

from toolsoak.errors import UsageError
from toolsoak.plan import Settings
from toolsoak.report.console import open_console, say
from toolsoak.system import COMMAND
from toolsoak.target.access import Access

_ONSET = 16


def demo(out: Path | None) -> bool:
    """Whether the run found what was planted."""
    console = open_console()
    say(console, "A simulated server loses the opening DSML wrapper in 1 of 4 answers above 10 requests in flight.\n")
    os.environ["no_proxy"] = "*"
    options = ["--port", "0", "--token-interval", "0.1ms", "--fault", "missing-open-wrapper,rate=0.25,from=11"]
    with subprocess.Popen([*COMMAND, "simulate", *options], stdout=subprocess.PIPE, text=True) as simulator:
        try:
            assert simulator.stdout is not None
            if not (words := simulator.stdout.readline().split()):
                raise UsageError("the simulator did not start")
            settings = Settings(
                base_urls=[words[-1]], concurrency=[1, 4, 8, _ONSET, 32], requests=128, workload=["quick"]
            )
            summary = run(settings, Access({}), out, kind="demo")
        finally:
            simulator.terminate()
    found = (summary.onset_concurrency, summary.boundary) == (_ONSET, "generation")
    verdict = f"found the planted fault: onset at concurrency {_ONSET}, in generation" if found else "MISSED the fault"
    say(console, f"The demo {verdict}.", "bold")
    return found
