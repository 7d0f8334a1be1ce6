"""Progress while a run goes: a table that redraws on a terminal, plain lines anywhere else."""

import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from toolsoak.metrics.progress import Progress, StageTally
from toolsoak.plan import Stage, schedule
from toolsoak.text import duration, percent
from toolsoak_validators import Outcome

from .console import STYLES, inline, say, table
from .terminal import speed

_PLAIN_SECONDS = 30
_SHOWN = (Outcome.CLEAN, Outcome.CORRUPT, Outcome.MISMATCH, Outcome.ERROR)


def _bounded(stage: Stage) -> bool:
    """Under the stock `locust` command, a stage lasts until the number of users changes."""
    return bool(stage.requests or stage.duration)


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
            say(self._console, inline(message), "yellow")
        self._messages = len(progress.messages)
        if self._live:
            self._live.update(self._drawn(), refresh=True)
            return
        for tally in progress.stages[self._stages :]:
            if tally.ended:
                say(self._console, f"{_line(tally)} in {duration(tally.seconds)}")
                self._stages, self._spoke = self._stages + 1, time.monotonic()
        if (current := progress.current) and time.monotonic() - self._spoke >= _PLAIN_SECONDS:
            outlook = f"; {_share(current):.0%} done{self._left()}" if _bounded(current.stage) else " so far"
            say(self._console, _line(current) + outlook)
            self._spoke = time.monotonic()

    def close(self) -> None:
        self.refresh()
        if self._live:
            self._live.stop()

    def _ahead(self) -> list[Stage]:
        begun = {tally.stage.name for tally in self._progress.stages}
        return [stage for stage in self._progress.plan.stages if stage.name not in begun]

    def _estimate(self, stage: Stage) -> float:
        """The plan's estimate, corrected by how the nearest level that has run bore its own out."""
        planned, done = self._estimates.get(stage.name, stage.duration or 0), self._progress.stages
        known = [t for t in done if not t.stage.duration and self._estimates.get(t.stage.name) and _share(t) > 0.1]
        if stage.duration or not known:
            return planned
        nearest = min(known, key=lambda tally: abs(tally.stage.concurrency - stage.concurrency))
        return planned * nearest.seconds / _share(nearest) / self._estimates[nearest.stage.name]

    def _left(self) -> str:
        current = self._progress.current
        if not self._estimates or (current and not _bounded(current.stage)):
            return ""
        seconds = sum(map(self._estimate, self._ahead()))
        if current:
            share = _share(current)
            seconds += (current.seconds / share if share > 0.1 else self._estimate(current.stage)) * (1 - share)
        return f", about {duration(max(seconds, 1))} left in all"

    def _drawn(self) -> RenderableType:
        progress, room = self._progress, max(2, self._console.height - 6)
        ahead = self._ahead()[: max(1, room - len(progress.stages))]
        tallies = progress.stages[-(room - len(ahead)) :] if room > len(ahead) else []
        rows = [["stage", "level", "done", *_SHOWN, "rate", "time"]]
        for tally in tallies:
            counts = [f"{tally.outcomes[outcome]:,}" for outcome in _SHOWN]
            done = "100%" if tally.ended else f"{_share(tally):.0%}" if _bounded(tally.stage) else ""
            rate = percent(tally.corruption_rate)
            rows.append([tally.stage.name, str(tally.stage.concurrency), done, *counts, rate, duration(tally.seconds)])
        drawn = table(rows, alarms=[at for at, tally in enumerate(tallies) if tally.outcomes[Outcome.CORRUPT]])
        for stage in ahead:
            cells = [inline(stage.name), str(stage.concurrency), *[""] * (len(rows[0]) - 3)]
            drawn.add_row(*cells, f"~{duration(self._estimate(stage))}", style="dim")
        state = f"{progress.in_flight} in flight" if progress.stages else "Waiting for the workers"
        status = Text(f"\n{state}{self._left()}. Ctrl-C keeps the results.", "dim")
        if progress.verdict == "fail":
            status = Text.assemble("\n", ("Failing. ", STYLES["fail"]), status[1:])
        bar = ProgressBar(total=1, completed=_share(progress.current) if progress.current else 0, width=60)
        return Group(Text(), drawn, bar, status)
