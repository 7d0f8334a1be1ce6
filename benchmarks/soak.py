"""A long soak with faults: no count may be lost, and memory must stay flat after the fifth minute."""

import argparse
import re
import statistics
import sys
import time

import httpx
import pyarrow.parquet

from support.cli import COMMAND, simulate, started, summary

from .harness import describe_machine, header, row, scratch, tree

FAULTS = ("missing-open-wrapper,rate=0.01", "parser-drops-call,rate=0.005", "altered-value,rate=0.01")
FAULTS += ("crossed-answers,rate=0.001", "cut-stream,rate=0.002", "error-event,rate=0.002", "http-500,rate=0.002")
SETTLED = 300


def served(url):
    return int(re.search(r"simulator_requests_total\S* (\d+)", httpx.get(f"{url}/metrics", trust_env=False).text)[1])


def own_memory(process):
    """Without the pages of libraries, which the system may take back at any time and so hide growth."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def main(minutes):
    describe_machine()
    faults = [word for fault in FAULTS for word in ("--fault", fault)]
    with scratch() as folder, simulate("--token-interval", "0.5ms", *faults) as url, (folder / "log").open("w") as log:
        options = ["--workload", "quick", "--concurrency", 48, "--soak", f"{minutes}m", "--workers", 2]
        memory, began = {}, time.monotonic()
        with started([*COMMAND, "run", "--base-url", url, "--out", folder / "run", *options], stdout=log) as run:
            while (elapsed := time.monotonic() - began) < minutes * 60:
                for process in tree(run) if elapsed > SETTLED else ():
                    memory.setdefault("master" if process.pid == run.pid else f"worker {process.pid}", []).append(
                        own_memory(process)
                    )
                time.sleep(5)
            run.wait()
        found, total = summary(folder / "run"), served(url)
        ids = pyarrow.parquet.read_table(folder / "run/results", columns=["request_id"])["request_id"]
        size = sum(path.stat().st_size for path in (folder / "run").rglob("*"))
    preflight = total - found["requests"]
    print(f"{found['requests']:,} results, {found['lost']} lost; the server saw {preflight} more, for preflight.")
    print(f"{found['outcomes']}; the run folder has {size / 1e6:.0f} MB.")
    header("Process", "Sixth minute", "Last minute", "Growth", "Peak")
    growths = []
    for name, sizes in memory.items():
        first, last = statistics.median(sizes[:12]), statistics.median(sizes[-12:])
        growths.append(last / first - 1)
        row(name, f"{first / 1e6:.0f} MB", f"{last / 1e6:.0f} MB", f"{growths[-1]:+.1%}", f"{max(sizes) / 1e6:.0f} MB")
    exact = found["lost"] == 0 and len(ids.unique()) == found["requests"] and 0 < preflight <= 20
    return exact and max(growths) < 0.1 and found["requests"] >= 500_000 * minutes / 30


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30, choices=range(7, 1441), metavar="N")
    sys.exit(not main(parser.parse_args().minutes))
