"""The command line. Each command imports its code only when it runs, so `--help` is quick and loads no Locust."""

import io
import os
import sys
import traceback

import click

from toolsoak import __version__
from toolsoak.errors import UsageError
from toolsoak.text import visible

from . import load, offline, servers


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="toolsoak")
def cli() -> None:
    """Finds tool calls that are right one at a time and corrupt under load.

    Exit codes: 0 pass, 1 fail, 2 bad usage or an unusable endpoint, 3 inconclusive.
    """


for _module in (load, offline, servers):
    for _command in _module.COMMANDS:
        cli.add_command(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads would take CPU from the load
    try:
        code = cli.main(prog_name="toolsoak", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = 2
    except UsageError as error:
        print(f"Error: {visible(str(error))}", file=sys.stderr)
        code = 2
    except click.Abort:
        print("Interrupted.", file=sys.stderr)
        code = 3
    except Exception:  # a crash must not read as a verdict of fail
        traceback.print_exc()
        code = 3
    sys.exit(code)
