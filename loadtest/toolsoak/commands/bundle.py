"""`toolsoak bundle`."""

from pathlib import Path

from toolsoak.bundle.archive import build
from toolsoak.errors import UsageError
from toolsoak.report.console import open_console, say
from toolsoak.text import count
from toolsoak.verdict.assess import assess


def bundle(folder: Path, out: Path | None, metadata: dict[str, str], whole: bool) -> None:
    if out and out.suffix != ".zip":
        raise UsageError(f"--out must end in .zip, and {out} does not")
    for taken in (path for path in (out, out and out.with_suffix(".md")) if path and path.exists()):
        raise UsageError(f"{taken} already exists; give another --out")
    out = out or folder / "bundle.zip"
    text, kept, left_out = build(assess(folder), out, metadata, whole)
    console = open_console()
    say(console, f"Bundle: {out} ({count(kept, 'example')})\nIssue text: {text}")
    if left_out:
        say(
            console,
            f"Left out {count(left_out, 'example')} that could not be redacted with the same symptoms.",
            "yellow",
        )
    say(console, "Nothing but keys was redacted." if whole else "Read both before you share them.")
