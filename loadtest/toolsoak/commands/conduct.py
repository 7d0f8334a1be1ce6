"""What every command that sends load does around its own stages."""

import toolsoak.engine  # noqa: F401  (first: it patches the interpreter)

# isort: split
import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import gevent
from rich.console import Console

from toolsoak.engine.launch import Launch
from toolsoak.engine.session import Session
from toolsoak.plan import Case, Plan, Settings
from toolsoak.report.console import open_console, say
from toolsoak.report.live import LiveView
from toolsoak.report.terminal import show_plan
from toolsoak.store.writer import choose_folder
from toolsoak.target import tokenizer
from toolsoak.target.access import Access
from toolsoak.target.preflight import preflight
from toolsoak.target.prompts import save_prompts
from toolsoak.text import count
from toolsoak.verdict.summary import Summary

from .report import conclude

_REFRESH_SECONDS = 0.5


@dataclass
class Procedure:
    """A command's own part: its cases, its planned stages and how it drives them."""

    kind: str
    cases: Callable[[int | None], list[Case]]
    lay_out: Callable[[Plan], None]
    drive: Callable[[Session], None]
    top_level: int


def conduct(procedure: Procedure, settings: Settings, access: Access, out: Path | None) -> Summary:
    console, path = open_console(), choose_folder(out, procedure.kind)
    vocabulary = tokenizer.load(settings.tokenizer) if settings.tokenizer and settings.raw else None
    decode = tokenizer.decoder(vocabulary) if vocabulary else None
    launch = Launch(settings, access, procedure.top_level)
    try:
        say(console, "Preflight: trying a few requests, one at a time.", "dim")
        plan = preflight(settings, access, procedure.cases, decode)
        procedure.lay_out(plan)
        show_plan(console, plan)
        metrics = launch.exporter.url or f"off{' (the default port is busy)' if settings.metrics_port is None else ''}"
        say(console, f"Results: {path}   Metrics: {metrics}")
        if settings.expect_workers:
            address = f"{settings.master_bind_host}:{launch.master.server.port}"
            say(console, f"Waiting for {count(settings.expect_workers, 'worker')} at {address}.")
        gc.freeze()
        with launch.session(plan, path, vocabulary) as session, showing(console, session):
            launch.wait(session)
            procedure.drive(session)
    finally:
        launch.close()
    return finish(session, access, decode)


def finish(session: Session, access: Access, decode: tokenizer.Decode | None = None) -> Summary:
    """Writes and shows the reports of a closed session, and gives Prometheus the final figures."""
    console = open_console()
    if session.unwritten:
        say(console, session.unwritten, "yellow")
    summary, examples = conclude(session.path, strict=False)
    session.progress.verdict, session.progress.onset = summary.verdict, summary.onset_concurrency
    session.interrupted.clear()  # the verdict is out, so another Ctrl-C cuts the rest short
    if not session.halted:
        exchanges = [example.exchange for example in examples]
        saving = gevent.spawn(save_prompts, session.path, session.plan, access, decode, exchanges)
        gevent.wait([saving, session.interrupted], count=1)
    session.exporter.linger(lambda text: say(console, text, "dim"), until=session.interrupted.is_set)
    return summary


@contextlib.contextmanager
def showing(console: Console, session: Session) -> Iterator[None]:
    """Keeps the session's progress and messages on the console."""
    view = LiveView(console, session.progress)

    def draw() -> None:
        while True:
            view.refresh()
            gevent.sleep(_REFRESH_SECONDS)

    drawing = gevent.spawn(draw)
    try:
        yield
    finally:
        drawing.kill()
        view.close()
