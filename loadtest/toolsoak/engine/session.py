"""One run in progress: its fleet, folder and metrics. Commands drive it one stage at a time."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from locust.runners import Runner
from msgspec.structs import replace

from toolsoak.metrics.exporter import Exporter
from toolsoak.metrics.progress import Progress
from toolsoak.plan import Plan, Stage
from toolsoak.store import records
from toolsoak.store.records import Evidence, IncidentKind, Result
from toolsoak.store.writer import FLUSH_SECONDS, RunWriter
from toolsoak.target import server_metrics
from toolsoak.target.access import Access
from toolsoak.target.client import Client
from toolsoak.text import duration
from toolsoak.workload.deck import deck
from toolsoak_validators import Outcome
from toolsoak_validators.markers import MAX_STAGES

from .fleet import Fleet
from .ledger import Ledger

T = TypeVar("T")

DOWN_SECONDS, DOWN_SECONDS_IN_SOAK = 30, 600
NO_WORKER_SECONDS = 60
_WAIT_FOR_WORKERS_SECONDS = 600
_GRACE_SECONDS = 2.0
_SAMPLE_SECONDS = 2.0
_BUSY_SHARE, _BUSY_SECONDS = 0.9, 5.0


class _Outage:
    """The errors since the server last answered. One that began before an answered request tells nothing."""

    def __init__(self) -> None:
        self._answered = 0.0  # when the latest such request began
        self._starts: list[float] = []  # of the first few errors

    def add(self, results: list[Result]) -> None:
        for result in results:
            if result.outcome is not Outcome.ERROR:
                self._answered, self._starts = max(self._answered, result.start), []
            elif result.start > self._answered and len(self._starts) < 3:
                self._starts.append(result.start)

    def seconds(self, now: float) -> float:
        return now - min(self._starts) if len(self._starts) == 3 else 0.0


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)


class Session:
    def __init__(
        self, plan: Plan, path: Path, access: Access, runner: Runner, exporter: Exporter, tokenizer: str | None = None
    ) -> None:
        self._epoch = time.time() - time.monotonic()
        self.plan, self.path, self.exporter = plan, path, exporter
        self.progress = Progress(plan)
        self._writer, self._writing = RunWriter(path, plan), Semaphore()
        self.fleet = Fleet(runner, self, plan, tokenizer)
        self.halted: IncidentKind | None = None
        self.unwritten = ""  # what the folder itself cannot tell
        #: Sees each saved exchange. It returns whether the run folder should keep it.
        self.keep_evidence: Callable[[Evidence], bool] = lambda _: True
        self._issued: dict[int, int] = {}
        self.workers_may_come: Callable[[], bool] = lambda: True
        self.interrupted = Event()
        self._outage = _Outage()
        self._closing = Event()
        exporter.attach(self.progress)
        self._flusher = gevent.spawn(self._flush_regularly)
        self._samplers = [gevent.spawn(self._sample, at, access) for at in range(len(plan.servers))]

    def now(self) -> float:
        """Unix time that never jumps."""
        return self._epoch + time.monotonic()

    def received(self, worker: str, results: list[Result], evidence: list[Evidence]) -> None:
        self._writer.add_results(worker, results)
        for one in filter(self.keep_evidence, evidence):
            self._writer.add_evidence(one)
        self.progress.add(results)
        self.exporter.add(results)
        self._outage.add(results)
        if self.plan.settings.fail_fast and self.progress.verdict == "fail":
            self.halt("fail-fast", "Stopped at the first certain failure (--fail-fast).")

    def incident(self, kind: IncidentKind, text: str) -> None:
        self._writer.add_event(records.Incident(self.now(), kind, text))
        self.progress.messages.append(text)

    def halt(self, kind: IncidentKind, text: str) -> None:
        """Starts nothing more. Requests in flight get a moment to finish and are then hung up."""
        if not self.halted:
            self.halted = kind
            self.incident(kind, text)
            self.fleet.changed.set()

    def interrupt(self) -> None:
        if not self._closing.is_set():
            self.halt("interrupted", "The run was interrupted.")
        self.interrupted.set()

    def wait_for_workers(self, count: int, local: list[subprocess.Popen[bytes]]) -> None:
        deadline = time.monotonic() + _WAIT_FOR_WORKERS_SECONDS
        joined = 0
        while len(self.fleet.live) < count and not self.halted:
            self.pause()
            if joined != (joined := len(self.fleet.live)) and self.plan.settings.expect_workers:
                self.progress.messages.append(f"{joined} of {count} workers joined.")
            if time.monotonic() > deadline or any(worker.poll() is not None for worker in local):
                self.halt("no-workers", f"Only {len(self.fleet.live)} of {count} workers joined.")

    def replan(self) -> None:
        """Saves the changed plan and hands it to the workers."""
        count = len(self.fleet.live)
        self._in_thread(self._writer.write_plan)
        self.fleet.brief_again()
        self.await_briefing(count, NO_WORKER_SECONDS)

    def await_briefing(self, count: int, seconds: float) -> None:
        """Gives workers that are already there time to take the plan in."""
        deadline = time.monotonic() + seconds
        while len(self.fleet.live) < count and not self.halted and time.monotonic() < deadline:
            self.pause()

    def run(self, stage: Stage, until: Callable[[], bool] = lambda: False) -> None:
        """Holds the stage's level until its requests or time are used up, then drains it."""
        if len(self.fleet.ledgers) + 1 >= MAX_STAGES:
            self.halt("interrupted", f"Stopped after {MAX_STAGES - 1:,} stages, the most that markers tell apart.")
        if self.halted:
            return
        fleet, started, cpu_before = self.fleet, self.now(), time.thread_time()
        stage = replace(stage, number=len(fleet.ledgers) + 1)
        ledger = Ledger(stage, deck(self.plan.cases, stage, self.plan.settings.seed))
        self._writer.add_stage(stage)
        self._writer.add_event(records.StageStarted(started, stage))
        self.progress.begin(stage)
        self.exporter.begin(stage)
        fleet.begin(ledger)
        staffed, hang_up_at = started, None
        while not fleet.drained():
            self.pause()
            now = self.now()
            staffed = now if fleet.live else staffed
            self._check_health(stage, now, staffed)
            if not ledger.closed and (self.halted or until() or now - started >= (stage.duration or float("inf"))):
                ledger.closed = True
                fleet.nudge()
            hang_up_at = hang_up_at or (now + _GRACE_SECONDS if self.halted else None)
            if hang_up_at and now >= hang_up_at and not fleet.hang_up:
                fleet.hang_up = True
                fleet.nudge()
        ledger.closed = True
        peers, seconds = fleet.peers.values(), self.now() - started
        cpu = max((peer.stage_cpu_seconds for peer in peers), default=0.0) / max(seconds, 1e-3)
        lag = max((peer.stage_lag_seconds / peer.stage_ticks for peer in peers if peer.stage_ticks), default=0.0)
        self._writer.add_event(records.StageEnded(self.now(), stage.number, round(min(cpu, 1.0), 3), round(lag, 4)))
        if seconds >= _BUSY_SECONDS and time.thread_time() - cpu_before > _BUSY_SHARE * seconds:
            text = f"The load generator's master, not the server, was saturated in {stage.name}. Give it a faster core."
            self.incident("master-saturated", text)
        self.progress.end()

    def analyse(self, read: Callable[[Path], T]) -> T:
        """Brings the folder up to date and reads it, while the workers' reports are still answered."""
        self._flush()
        with self._writing:
            return self._in_thread(lambda: read(self.path))

    def close(self) -> None:
        """Ends the run and leaves its folder whole."""
        self._closing.set()
        gevent.killall(self._samplers)
        self._flusher.join()
        self._flush()
        self._writer.add_event(records.Finished(self.now()))
        try:
            self._in_thread(self._writer.close)
        except OSError as error:
            self.unwritten = f"The last results could not be written: {_reason(error)}."

    def dismiss_workers(self) -> None:
        """Waits until each has heard or is lost, so that one that died in the last seconds is noticed too."""
        self.fleet.leave = True
        self.fleet.nudge()
        while self.fleet.live:
            self.pause()

    def pause(self) -> None:
        """Waits a moment for news of the fleet."""
        self.fleet.changed.wait(0.05)
        self.fleet.changed.clear()
        self.fleet.find_lost()
        live = self.fleet.live.values()
        self.progress.workers = {peer.name: peer.cpu for peer in live}
        self.progress.in_flight = sum(peer.active for peer in live)

    def _check_health(self, stage: Stage, now: float, staffed: float) -> None:
        if (down := self._outage.seconds(now)) > (DOWN_SECONDS_IN_SOAK if stage.role == "soak" else DOWN_SECONDS):
            self.halt("target-down", f"Stopped after every request had failed for {duration(down)}.")
        if now > staffed and (now - staffed > NO_WORKER_SECONDS or not self.workers_may_come()):
            self.halt("no-workers", "Stopped because no worker was left.")

    @staticmethod
    def _in_thread(work: Callable[[], T]) -> T:
        """Parquet and numpy would block every greenlet, Locust's heartbeats among them."""

        def caught() -> tuple[T] | Exception:
            try:
                return (work(),)
            except Exception as error:  # the pool would print it as well as raise it
                return error

        outcome: tuple[T] | Exception = gevent.get_hub().threadpool.apply(caught)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome[0]

    def _flush(self) -> None:
        for number, ledger in enumerate(self.fleet.ledgers, 1):
            if self._issued.get(number) != ledger.issued:
                self._issued[number] = ledger.issued
                self._writer.add_event(records.Issued(self.now(), number, ledger.issued))
        with self._writing:
            try:
                self._in_thread(self._writer.flush)
            except OSError as error:
                self._writer.make_room()
                self.halt("disk-full", f"Stopped because {self.path} cannot be written: {_reason(error)}.")

    def _flush_regularly(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._flush()

    def _sample(self, server: int, access: Access) -> None:
        if "speculative_decoding" not in self.plan.servers[server].details:  # preflight saw none of vLLM's series
            return
        root = self.plan.servers[server].root
        with contextlib.closing(Client(root, access)) as client:
            while True:
                if values := server_metrics.read(client.try_call(f"{root}/metrics").text):
                    self._writer.add_event(records.ServerSample(self.now(), server, values))
                self.exporter.relay(server, values)
                gevent.sleep(_SAMPLE_SECONDS)
