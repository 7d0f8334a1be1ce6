"""Client CPU for each streamed event: toolsoak, a bare aiohttp loop, and the packaged load tools."""

import argparse
import itertools
import os
import statistics
import sys
from pathlib import Path

from support.cli import summary

from .harness import CLIENTS, describe_machine, header, holds, measure, row, target
from .target import MODEL

PEERS = Path(os.environ.get("PEERS_HOME", Path.home() / ".cache" / "toolsoak-peers"))
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
STREAMS, PEER_STREAMS = 1024, 128
WARM_UP, SECONDS = 13, 12  # past the staggered first answers, then two whole responses for each stream
PEER_OPTIONS = {
    "aiperf": "profile --model {model} --url {url} --endpoint-type chat --streaming --concurrency {level} "
    "--request-count 5000 --isl 32 --osl 297 --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir {out}",
    "guidellm": "run --backend kind=openai_http,target={url},model={model} --profile kind=concurrent,streams={level} "
    "--constraint kind=max_requests,count=5000 --data kind=synthetic_text,prompt_tokens=32,output_tokens=297 "
    "--output kind=json,path={out}/out.json --disable-progress",
    "inference-perf": "--server.type vllm --server.base_url {url} --server.model_name {model} --api.type chat "
    "--api.streaming true --tokenizer.pretrained_model_name_or_path {model} --data.type mock --load.type concurrent "
    '--load.stages [{{"num_requests":5000,"concurrency_level":{level}}}] --storage.local_storage.path {out}',
}


def ours(kind, level=STREAMS, *options):
    with target(kind=kind) as bench:
        window = measure(bench, bench.toolsoak(level, *options), holds(level), WARM_UP, SECONDS)
        found = summary(bench.folder / "run")
    assert found["outcomes"].keys() <= {"clean", "aborted"}, found["outcomes"]
    assert kind != "ids" or found["raw_checked"] >= found["outcomes"]["clean"], "some raw text went unchecked"
    return window, level


def ours_all_wrong():
    """The built-in mix, with its long prompts. The target's one answer is wrong for every case."""
    with target() as bench:
        return measure(bench, bench.toolsoak(STREAMS, workload="default"), holds(STREAMS), WARM_UP, SECONDS), STREAMS


def aiohttp_loop():
    with target() as bench:
        command = [sys.executable, CLIENTS / "bare_aiohttp.py", bench.url, 10**6, STREAMS]
        return measure(bench, command, holds(STREAMS), WARM_UP, SECONDS), STREAMS


def peer(name):
    with target(kind="content") as bench:
        fill = {"model": MODEL, "url": bench.url, "level": PEER_STREAMS, "out": bench.folder}
        command = [PEERS / name / "bin" / name, *(word.format(**fill) for word in PEER_OPTIONS[name].split())]
        return measure(bench, command, holds(PEER_STREAMS), WARM_UP, SECONDS, QUIET), PEER_STREAMS


def main():
    clients = {
        "toolsoak": lambda: ours("call"),
        "toolsoak-raw": lambda: ours("ids"),
        "toolsoak-default": ours_all_wrong,
        "toolsoak-2048": lambda: ours("call", 2048, "--workers", 1),
        "aiohttp": aiohttp_loop,
        **{name: lambda name=name: peer(name) for name in PEER_OPTIONS},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(clients), default=list(clients))
    args = parser.parse_args()
    describe_machine()
    rounds = [{} for _ in range(args.repeat)]
    for results, name in itertools.product(rounds, args.only):
        results[name] = clients[name]()
        print(f"{name}: {results[name][0].per_event:.1f} µs", file=sys.stderr)
    header("Client", "Streams", "Held", "µs of CPU per event (range)", f"Times {args.only[0]}", "Largest process")
    cost = {name: [one[name][0].per_event for one in rounds] for name in args.only}
    for name, costs in cost.items():
        windows, level = [one[name][0] for one in rounds], rounds[0][name][1]
        row(
            name,
            f"{level:,}",
            f"{min(window.in_flight for window in windows) / level:.1%}",
            f"{statistics.median(costs):.1f} ({min(costs):.1f}–{max(costs):.1f})",
            f"{statistics.median(costs) / statistics.median(cost[args.only[0]]):.1f}",
            f"{max(window.largest_memory for window in windows) / 1e6:.0f} MB",
        )


if __name__ == "__main__":
    main()
