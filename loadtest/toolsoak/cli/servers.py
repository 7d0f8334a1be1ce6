"""The commands that listen."""

from pathlib import Path
from typing import Any

import click

from .options import ACCESS, INTERVAL, METADATA, OUT, PORT, SEED, group, settle

_LISTEN = group(
    click.option("--port", type=PORT, required=True, metavar="PORT", help="0 takes a free one."),
    click.option("--host", default="127.0.0.1", show_default=True),
)


@click.command()
@_LISTEN
@click.option("--token-interval", type=INTERVAL, default="0ms", show_default=True, help="Time between tokens.")
@click.option(
    "--fault", "specs", multiple=True, metavar="KIND[,OPTION...]",
    help="Like missing-open-wrapper,rate=0.1,from=16. Options: rate, from, after, until, only, lasting. Repeatable.",
)  # fmt: skip
@click.option("--model", default="deepseek-v4", show_default=True)
@click.option("--context-length", type=click.IntRange(1), default=131_072, show_default=True, metavar="N")
@click.option("--api-key-env", metavar="VAR", help="Demand the key that this variable holds.")
@click.option("--seed", type=SEED, default=0, metavar="N", help="Seeds which responses a fault strikes.")
def simulate(
    port: int, host: str, token_interval: float, specs: tuple[str, ...], model: str, context_length: int,
    api_key_env: str | None, seed: int,
) -> None:  # fmt: skip
    """Serve a stand-in for vLLM. It is healthy unless faults are asked for."""
    from toolsoak.simulator import faults
    from toolsoak.simulator.engine import Engine
    from toolsoak.simulator.server import Simulator, serve
    from toolsoak.target.access import key_header

    engine = Engine(model, context_length, [faults.parse(spec) for spec in specs], seed)
    simulator = Simulator(engine, token_interval, key_header(api_key_env).get("authorization"))
    serve(simulator, host, port, lambda url: print(f"Simulating {model} at {url}", flush=True))


@click.command()
@click.option("--base-url", required=True, metavar="URL", help="The real server.")
@_LISTEN
@ACCESS
@METADATA
@OUT
def proxy(base_url: str, port: int, host: str, out: Path | None, **options: Any) -> int:
    """Sit between an agent and the server, and judge both. Ctrl-C writes the summary."""
    from toolsoak.commands.proxy import proxy as proxy_command
    from toolsoak.verdict.summary import EXIT_CODES

    options |= {"base_urls": (base_url,), "workload": ("proxied",)}
    return EXIT_CODES[proxy_command(*settle(options), out, host, port).verdict]


COMMANDS = (simulate, proxy)
