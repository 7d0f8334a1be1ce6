"""The commands that send load. Each imports the engine before anything else."""

from pathlib import Path
from typing import Any

import click

from toolsoak.errors import UsageError

from .options import COUNT, DURATION, ENGINE, HEADER, LEVEL, LEVELS, OUT, PATH, PORT, RATE, settle

_SIZES = ("requests", "duration", "budget")


def _exit_code(verdict: str) -> int:
    from toolsoak.verdict.summary import EXIT_CODES

    return EXIT_CODES[verdict]


@click.command()
@click.option(
    "--base-url",
    "base_urls",
    required=True,
    multiple=True,
    metavar="URL",
    help="With or without /v1. Repeat it for replicas.",
)
@click.option("--concurrency", type=LEVELS, help="The levels, in order. [default: 1,3,8,16,33,64,128,256]")
@click.option("--requests", type=COUNT, metavar="N", help="For each stage. [default: 100, or 4 times the level]")
@click.option("--duration", type=DURATION, help="For each stage, instead of a count.")
@click.option("--budget", type=DURATION, help="Size the stages so that the run takes this long.")
@click.option("--soak", type=DURATION, help="After the ramp, hold a level this long.")
@click.option("--soak-concurrency", type=LEVEL, metavar="N", help="[default: the top level]")
@click.option(
    "--workload", multiple=True, metavar="NAME|FILE", help="A preset, file or folder. Repeatable. [default: default]"
)
@click.option("--skip-long", is_flag=True, default=None, help="Leave out cases that are too long for the model.")
@click.option("--max-corruption-rate", type=RATE, help="Tolerate this much. [default: none at all]")
@click.option("--max-mismatch-rate", type=RATE, help="[default: 5% for built-in cases, 50% for yours]")
@click.option("--fail-fast", is_flag=True, default=None, help="Stop at the first certain failure.")
@click.option("--replica-header", metavar="NAME", help="A response header that names the replica.")
@ENGINE
@click.pass_context
def run(ctx: click.Context, /, out: Path | None, **options: Any) -> int:
    """Ramp a server and give a verdict."""
    from toolsoak.commands.run import run as run_command

    sizes = [name for name in _SIZES if options[name]]
    flags = [name for name in sizes if ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE]
    if len(flags or sizes) > 1:
        raise UsageError(f"give only one of {' and '.join(f'--{name}' for name in flags or sizes)}")
    options |= {name: None for name in sizes if flags and name not in flags}
    if options["soak_concurrency"] and not options["soak"]:
        raise UsageError("--soak-concurrency needs --soak")
    options["max_corruption_rate"] = options["max_corruption_rate"] or None
    return _exit_code(run_command(*settle(options), out).verdict)


@click.command()
@OUT
def demo(out: Path | None) -> int:
    """Find a planted fault in a simulated server, offline."""
    from toolsoak.commands.demo import demo as demo_command

    return 0 if demo_command(out) else 1


@click.command()
@click.option("--base-url", required=True, metavar="URL")
@click.option("--candidate-url", metavar="URL", help="Another quant or build, to set against the first.")
@click.option("--request", metavar="FILE", help="A real agent's recorded requests; the first five are used.")
@click.option("--concurrency", type=click.IntRange(2, 100_000), metavar="N", help="Of the loaded cells. [default: 32]")
@click.option("--requests", type=COUNT, metavar="N", help="Repeats of each cell. [default: 10]")
@ENGINE
def diagnose(
    base_url: str,
    candidate_url: str | None,
    request: str | None,
    concurrency: int | None,
    out: Path | None,
    **options: Any,
) -> int:
    """Change one variable at a time to find the first broken boundary."""
    from toolsoak.commands.diagnose import diagnose as diagnose_command

    options["base_urls"] = tuple(filter(None, (base_url, candidate_url)))
    return _exit_code(diagnose_command(*settle(options), out, concurrency, request).verdict)


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--base-url", "base_urls", multiple=True, metavar="URL", help="[default: the run's]")
@click.option("--id", "ids", multiple=True, metavar="ID", help="Only this exchange. Repeatable.")
@click.option("--concurrency", type=LEVEL, metavar="N", help="The load to start from. [default: where it failed]")
@click.option("--budget", type=DURATION, help="[default: 10m]")
@ENGINE
def reproduce(folder: Path, ids: tuple[str, ...], concurrency: int | None, out: Path | None, **options: Any) -> int:
    """Send a run's failing requests again, alone and under load. Exits 1 if the fault comes back."""
    from toolsoak.commands.reproduce import reproduce as reproduce_command

    # isort: split
    from toolsoak.plan import Settings
    from toolsoak.verdict.assess import assess

    source = assess(folder)
    old = source.run.plan.settings
    # A folder may come from anyone, so it never chooses which variable is read for a key, or which ports open.
    kept = ("base_urls", "model", "workload", "seed", "timeout", "raw", "extra_body", "metadata", "ca_pem")
    settings, access = settle(options, Settings(**{name: getattr(old, name) for name in kept}))
    return _exit_code(reproduce_command(source, settings, access, out, list(ids), concurrency).verdict)


@click.command()
@click.option("--master-host", required=True, metavar="HOST")
@click.option("--master-port", type=PORT, default=5557, show_default=True, metavar="PORT")
@HEADER
@click.option("--query", default="", help="The query of the run's --base-url, which the master does not send.")
def worker(master_host: str, master_port: int, headers: tuple[str, ...], query: str) -> None:
    """Send load for a master that runs with --expect-workers."""
    from toolsoak.engine.processes import run_worker

    # isort: split
    from toolsoak.target.access import parse_headers

    run_worker(master_host, master_port, parse_headers(headers), query)


COMMANDS = (run, demo, diagnose, reproduce, worker)
