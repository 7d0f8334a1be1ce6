"""The commands that listen: what the proxy adds to the first token, and what a request costs the simulator."""

import asyncio
import json
import re
import statistics
import time

import aiohttp
import httpx

from support.cli import COMMAND, started

from .harness import cpu_seconds, describe_machine, header, row, target, tree
from .width import MANY_TOOLS, chinese, english, exchanges

STREAMS = 100


async def first_tokens(url, body, name):
    """Seconds to the first token of each request, by its id."""
    seen = {}

    async def user(session, number):
        for turn in range(4):
            start, key = time.monotonic(), f"{name}-{number}-{turn}"
            headers = {"x-request-id": key, "content-type": "application/json"}
            async with session.post(f"{url}/v1/chat/completions", data=body, headers=headers) as response:
                async for data in response.content.iter_any():
                    if key not in seen and b"tool_calls" in data:
                        seen[key] = time.monotonic() - start

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(user(session, number) for number in range(STREAMS)))
    return seen


def proxy(name, prompt, tools):
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "tools": tools, "stream": True}).encode()
    with target(events=150) as bench:
        with started(
            [*COMMAND, "proxy", "--base-url", bench.url, "--port", 0, "--out", bench.folder / "run"]
        ) as process:
            urls = iter(lambda: re.findall(r"http://127\.0\.0\.1:\d+", process.stdout.readline()), None)
            url = next(one for line in urls for one in line if one != bench.url)
            seen = {
                way: asyncio.run(first_tokens(to, body, way)) for way, to in (("direct", bench.url), ("proxy", url))
            }
        theirs = bench.get("/timings")
    # The server's own wait is taken out of each, since it depends on where in a step a request arrives.
    direct, through = (
        statistics.median(seconds - (theirs[key][1] - theirs[key][0]) for key, seconds in one.items() if key in theirs)
        for one in seen.values()
    )
    row(name, f"{(through - direct) * 1000:.1f} ms")


def simulator(name, make):
    cells, command = [], [*COMMAND, "simulate", "--port", 0, "--context-length", 10**7]
    with started(command) as process, httpx.Client(trust_env=False, timeout=120) as client:
        client.base_url = process.stdout.readline().split()[-1]
        for size, count in ((10_000, 100), (100_000, 20), (1_000_000, 3)):
            prompts = [f"Call save with {json.dumps({'text': make(size)}, ensure_ascii=False)}" for _ in range(count)]
            before = cpu_seconds(tree(process))
            for prompt in prompts:
                body = {"messages": [{"role": "user", "content": prompt}], "tools": MANY_TOOLS, "stream": True}
                client.post("/v1/chat/completions", json=body).raise_for_status()
            cells.append(f"{(cpu_seconds(tree(process)) - before) / count * 1000:,.0f} ms")
    row(name, *cells)


if __name__ == "__main__":
    describe_machine()
    header(f"`proxy`, {STREAMS} streams", "Added to the first token, median")
    proxy("2 kB requests", english(2000), exchanges.TOOLS)
    proxy("200 kB requests in Chinese, 128 tools", chinese(30_000), MANY_TOOLS)
    header("`simulate`, CPU for an argument of", "10 kB", "100 kB", "1 MB")
    simulator("source code", english)
    simulator("Chinese", lambda size: chinese(size // 3))
