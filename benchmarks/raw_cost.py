"""What raw capture costs a real vLLM's API process, on the rig of tests/rig."""

import statistics

import psutil

from support import vllm
from support.cli import run, summary

from .harness import cpu_seconds, describe_machine, header, row, scratch

if __name__ == "__main__":
    describe_machine()
    with scratch() as folder, vllm.serve("0.36.0", folder) as rig:
        (server,) = psutil.Process().children()[0].children()
        modes = {"`--no-raw`": ["--no-raw"], "`--tokenizer`": ["--tokenizer", rig.tokenizer], "`/detokenize`": []}
        costs = {name: [] for name in modes}
        for repeat in range(4):
            for number, (name, options) in enumerate(modes.items()):
                out, before = folder / f"{repeat}-{number}", cpu_seconds([server])
                assert run(rig.url, out, "--concurrency", "1,16", *options).code == 0
                costs[name].append((cpu_seconds([server]) - before) / summary(out)["requests"])
    header("Raw text", "API process CPU for each request", "Ratio")
    medians = {name: statistics.median(each[1:]) for name, each in costs.items()}  # the first round warms up
    for name, cost in medians.items():
        row(name, f"{cost * 1000:.1f} ms", f"{cost / medians['`--no-raw`']:.2f}")
