"""The commands that only read files."""

from pathlib import Path

import click

from .options import COUNT, METADATA, PATH, SEED


@click.command()
@click.argument("files", nargs=-1, required=True, type=PATH, metavar="FILE.jsonl...")
@click.option("--json", "as_json", is_flag=True, help="One line of JSON for each exchange.")
def check(files: tuple[Path, ...], as_json: bool) -> int:
    """Judge recorded exchanges. Exits 1 if one is not clean, 2 if a line is unreadable."""
    from toolsoak.commands.check import check as check_command

    return check_command(list(files), as_json)


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
def report(folder: Path) -> int:
    """Rebuild a run's summary and reports from its folder. Exits with its verdict."""
    from toolsoak.commands.report import conclude
    from toolsoak.verdict.summary import EXIT_CODES

    return EXIT_CODES[conclude(folder)[0].verdict]


@click.command()
@click.argument("a", type=PATH, metavar="DIR_A")
@click.argument("b", type=PATH, metavar="DIR_B")
@click.option(
    "--max-slowdown", type=click.FloatRange(1.2), metavar="FACTOR", help="Also count slower medians as a regression."
)
@click.option("--out", type=PATH, metavar="FILE.html", help="[default: DIR_B/compare.html]")
def compare(a: Path, b: Path, max_slowdown: float | None, out: Path | None) -> int:
    """Set run B against run A. Exits 1 if B is worse."""
    from toolsoak.commands.compare import compare_runs
    from toolsoak.verdict.summary import EXIT_CODES

    return EXIT_CODES[compare_runs(a, b, out, max_slowdown)]


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--out", type=PATH, metavar="FILE.zip", help="[default: DIR/bundle.zip]")
@METADATA
@click.option("--no-redact", is_flag=True, help="Keep prompts, arguments, hosts and paths.")
def bundle(folder: Path, out: Path | None, metadata: tuple[tuple[str, str], ...], no_redact: bool) -> None:
    """Make a redacted bug report of a run: a zip and an issue text."""
    from toolsoak.commands.bundle import bundle as bundle_command

    bundle_command(folder, out, dict(metadata), no_redact)


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME|FILE]...")
@click.option("--samples", type=COUNT, default=3, show_default=True, metavar="N", help="Requests to show.")
@click.option("--seed", type=SEED, default=0, metavar="N")
@click.option("--context-length", type=click.IntRange(2048), default=131_072, show_default=True, metavar="N")
@click.option("--json", "as_json", is_flag=True, help="Print the requests as workload lines.")
def workloads(names: tuple[str, ...], samples: int, seed: int, context_length: int, as_json: bool) -> None:
    """List the presets, or preview a workload."""
    from toolsoak.commands.workloads import list_presets, preview

    if names:
        preview(list(names), samples, seed, context_length, as_json)
    else:
        list_presets()


COMMANDS = (check, report, compare, bundle, workloads)
