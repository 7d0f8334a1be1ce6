"""The terminal. Nothing printed here is read as markup or can hold a control character."""

import contextlib
import io
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import IO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from toolsoak.text import visible

from .examples import Example

STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_PLAIN_WIDTH = 160


class _Output(io.TextIOBase):
    """Standard output that falls silent when it cannot be written, so that the reports are still written."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if not isinstance(error, BrokenPipeError):  # a reader that has gone wants no more
                with contextlib.suppress(OSError):
                    os.write(2, f"Cannot write to standard output: {error.strerror}.\n".encode())
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def isatty(self) -> bool:
        return self._stream.isatty()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding


def open_console() -> Console:
    console = Console(file=cast(IO[str], _Output()), markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PLAIN_WIDTH
    return console


def say(console: Console, text: str = "", style: str = "") -> None:
    console.print(Text(visible(text), style), soft_wrap=True)


def sentence(console: Console, text: str, style: str = "", lead: str = "") -> None:
    """Wrapped at words on a terminal, and one line in a log."""
    lines = [lead + inline(text)]
    if console.is_terminal:
        hang = " " * max(len(lead), 2)
        lines = textwrap.wrap(lines[0], console.width, subsequent_indent=hang, break_on_hyphens=False)
    say(console, "\n".join(lines), style)


def inline(text: str) -> str:
    """Text from elsewhere that cannot start a line of its own, and so cannot pass for a verdict or a CI command."""
    return visible(text).replace("\n", "\\n")


def table(rows: Sequence[Sequence[str]], text_columns: int = 1, alarms: Sequence[int] = ()) -> Table:
    """The first row is the header. `alarms` are the body rows to show in red."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    for at, title in enumerate(rows[0]):
        drawn.add_column(title, justify="left" if at < text_columns else "right", overflow="fold")
    for at, row in enumerate(rows[1:]):
        drawn.add_row(*(Text(inline(cell)) for cell in row), style="red" if at in alarms else None)
    return drawn


def show_example(console: Console, example: Example) -> None:
    """The findings of one exchange, with the damaged spot marked so that it shows without colour too."""
    for one in example.findings:
        sentence(console, f"{one.symptom} [{one.boundary}] {one.detail}", lead="  ")
    if spot := example.spot:
        say(console, f"  {spot.label}:", "dim")
        mark = f"⟦{visible(spot.text)}⟧" if spot.marked else ""
        text = Text.assemble(visible(spot.before), (mark, "bold reverse red"), visible(spot.after))
        for line in text.split("\n"):
            console.print(Text.assemble(("  │ ", "dim"), line), soft_wrap=True)
    for label, calls in (("parsed  ", example.parsed), ("expected", example.expected)):
        if calls is not None and example.findings:
            say(console, inline(f"  {label} {'; '.join(calls) or 'no call'}")[:600], "dim")
