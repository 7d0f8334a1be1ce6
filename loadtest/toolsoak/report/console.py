"""The terminal. Nothing printed here is read as markup or can hold a control character."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from toolsoak.text import visible

from .examples import Example

STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_PLAIN_WIDTH = 160


def open_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PLAIN_WIDTH
    return console


def say(console: Console, text: str = "", style: str = "") -> None:
    console.print(Text(visible(text), style), soft_wrap=True)


def table(rows: Sequence[Sequence[str]], text_columns: int = 1, alarms: Sequence[int] = ()) -> Table:
    """The first row is the header. `alarms` are the body rows to show in red."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    for at, title in enumerate(rows[0]):
        drawn.add_column(title, justify="left" if at < text_columns else "right", overflow="fold")
    for at, row in enumerate(rows[1:]):
        drawn.add_row(*(Text(visible(cell)) for cell in row), style="red" if at in alarms else None)
    return drawn


def show_example(console: Console, example: Example) -> None:
    """The findings of one exchange, with the damaged spot marked so that it shows without colour too."""
    for one in example.findings:
        say(console, f"  {one.symptom} [{one.boundary}] {one.detail}")
    if spot := example.spot:
        say(console, f"  {spot.label}:", "dim")
        text = Text.assemble(visible(spot.before), (f"⟦{visible(spot.text)}⟧", "bold reverse red"), visible(spot.after))
        for line in text.split("\n"):
            console.print(Text.assemble(("  │ ", "dim"), line), soft_wrap=True)
    for label, calls in (("parsed  ", example.parsed), ("expected", example.expected)):
        if calls is not None and example.findings:
            say(console, f"  {label} {'; '.join(calls) or 'no call'}"[:600], "dim")
