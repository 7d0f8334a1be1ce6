"""Progress while a run goes: a table that redraws on a terminal, plain lines anywhere else."""

import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from toolsoak.metrics.progress import Progress, StageTally
from toolsoak.plan import schedule
from toolsoak.text import duration
from toolsoak_validators import Outcome

from .console import say, table
from .terminal import speed

_PLAIN_SECONDS = 30
_SHOWN = (Outcome.CLEAN, Outcome.CORRUPT, Outcome.MISMATCH, Outcome.ERROR)


def _share(tally: StageTally) -> float:
    stage = tally.stage
    by_count = tally.outcomes.total() / stage.requests if stage.requests else 0
    return min(1.0, max(by_count, tally.seconds / stage.duration if stage.duration else 0))


def _line(tally: StageTally) -> str:
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in tally.outcomes.most_common()) or "no response yet"
    return f"{tally.stage.name} (concurrency {tally.stage.concurrency}): {counts}"


class LiveView:
    def __init__(self, console: Console, progress: Progress) -> None:
        self._console, self._progress = console, progress
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else None
        self._messages = self._stages = 0
        self._spoke = time.monotonic()
        self._estimates = {
            stage.name: schedule.estimate(stage, progress.plan.cases, speed(progress.plan))
            for stage in progress.plan.stages
        }
        if self._live:
            self._live.start()

    def refresh(self) -> None:
        progress = self._progress
        for message in progress.messages[self._messages :]:
            say(self._console, message, "yellow")
        self._messages = len(progress.messages)
        if self._live:
            self._live.update(self._drawn(), refresh=True)
            return
        for tally in progress.stages[self._stages :]:
            if tally.ended:
                say(self._console, f"{_line(tally)} in {duration(tally.seconds)}")
                self._stages, self._spoke = self._stages + 1, time.monotonic()
        if (current := progress.current) and time.monotonic() - self._spoke >= _PLAIN_SECONDS:
            say(self._console, f"{_line(current)}; {_share(current):.0%} done{self._left()}")
            self._spoke = time.monotonic()

    def close(self) -> None:
        self.refresh()
        if self._live:
            self._live.stop()

    def _left(self) -> str:
        progress, current = self._progress, self._progress.current
        if not self._estimates:
            return ""
        begun = {tally.stage.name for tally in progress.stages}
        seconds = sum(estimate for name, estimate in self._estimates.items() if name not in begun)
        if current:
            share, planned = _share(current), self._estimates.get(current.stage.name, 0)
            seconds += (current.seconds / share if share > 0.1 else planned) * (1 - share)
        return f", about {duration(max(seconds, 1))} left in all"

    def _drawn(self) -> RenderableType:
        progress = self._progress
        tallies = progress.stages[-max(3, self._console.height - 8) :]
        rows = [["stage", "level", "done", *_SHOWN, "time"]]
        for tally in tallies:
            counts = [f"{tally.outcomes[outcome]:,}" for outcome in _SHOWN]
            done = "100%" if tally.ended else f"{_share(tally):.0%}"
            rows.append([tally.stage.name, str(tally.stage.concurrency), done, *counts, duration(tally.seconds)])
        alarms = [at for at, tally in enumerate(tallies) if tally.outcomes[Outcome.CORRUPT]]
        status = f"{progress.in_flight} in flight{self._left()}. Ctrl-C keeps the results."
        bar = ProgressBar(total=1, completed=_share(progress.current) if progress.current else 0, width=60)
        return Group(table(rows, alarms=alarms), bar, Text(f"\n{status}", "dim"))
