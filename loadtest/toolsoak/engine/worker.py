"""A worker's side of a run: it holds exactly the slots that the master gives it, and reports every result."""

import gc
import os
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import gevent
from gevent.event import Event
from locust import User, task
from locust.env import Environment
from locust.rpc.protocol import Message

from toolsoak import __version__
from toolsoak.errors import UsageError
from toolsoak.plan import Plan
from toolsoak.store.records import Evidence, Result
from toolsoak.system import raise_file_limit
from toolsoak.target.access import Access
from toolsoak_validators import Outcome

from . import protocol
from .player import Equipment, Player
from .protocol import Orders, Report
from .sender import Attempt

_TICK = 0.05
_FIRST_BACKOFF, _MAX_BACKOFF, _MAX_RETRY_AFTER = 0.05, 2.0, 10
_EVENTS_TO_NOTICE, _MAX_NOTICE_SECONDS = 3, 0.1
_FAILURES = (Outcome.CORRUPT, Outcome.MISMATCH, Outcome.ERROR)


class HangUp(BaseException):
    """Thrown into a user to end its request now."""


class ResponseFault(Exception):
    """How a response that is not right shows in Locust's own statistics."""


class ToolsoakUser(User):
    """Sends one case after another whenever its worker has a slot for it."""

    @task
    def play(self) -> None:
        worker: Worker = self.environment.toolsoak_worker
        worker.serve()


class Worker:
    """`access` gives the secrets for a plan. With `own_users`, the worker starts the users that its slots need."""

    def __init__(self, environment: Environment, access: Callable[[Plan], Access], *, own_users: bool) -> None:
        assert environment.runner is not None
        self._environment, self._runner = environment, environment.runner
        self._access, self._own_users = access, own_users
        environment.toolsoak_worker = self  # type: ignore[attr-defined]
        self.problem: str | None = None
        self.gone = Event()  # the master has said to leave, or has been silent too long
        self._stopping = False
        self._report = Report(number=0, name=f"{socket.gethostname()}-{os.getpid()}", revision="")
        self._kit: Equipment | None = None
        self._player: Player | None = None
        self._orders = Orders(number=0)
        self._valid_until = 0.0
        self._clock: tuple[float, float] = (float("inf"), 0.0)  # best round trip, and the offset that it gave
        self._lease: deque[protocol.Range] = deque()
        self._leased = self._used = self._reserve = self._unfinished = 0
        self._active: set[gevent.Greenlet] = set()
        self._parked: deque[Event] = deque()
        self._answer: tuple[Orders, float] | None = None
        self._answered, self._due = Event(), Event()
        self._runner.register_message(protocol.ORDERS, self._on_orders)
        self._runner.register_message(protocol.NUDGE, lambda **_: self._due.set())
        gevent.spawn(self._talk).link(lambda _: self.gone.set())
        gevent.spawn(self._watch_lag)

    def stop(self) -> None:
        """Hangs up, and leaves once the master has every result and every unused index."""
        self._stopping = True
        self.hang_up()
        self._due.set()

    # Users

    def serve(self) -> None:
        """The life of one user."""
        backoff, me = 0.0, gevent.getcurrent()
        while True:
            try:
                while not (self._lease and len(self._active) < self._orders.slots and self._may_start()):
                    self._park()
                self._active.add(me)
                try:
                    backoff = self._play_case(backoff)
                finally:
                    self._active.discard(me)
            except HangUp:
                continue
            except Exception as error:
                self._crash(error)

    def _crash(self, error: Exception) -> None:
        """A request whose result can never come would hold its stage open for ever, so the worker drops out."""
        if not self.problem:
            traceback.print_exception(error)
            self.problem = f"toolsoak itself failed with {type(error).__name__}; please report the worker's output"
            self._due.set()

    def _may_start(self) -> bool:
        return not (self._orders.closed or self._stopping or self.problem) and time.monotonic() < self._valid_until

    def _park(self) -> None:
        self._parked.append(woken := Event())
        if not self._active and not self._unfinished:
            self._due.set()
        try:
            woken.wait()
        finally:
            if not woken.is_set():
                self._parked.remove(woken)

    def _play_case(self, backoff: float) -> float:
        player = self._player
        assert player is not None
        first, end = self._lease.popleft()
        stop = min(first + player.turns_from(first), end)
        if stop < end:
            self._lease.appendleft((stop, end))
        self._leased -= stop - first
        self._used += stop - first
        if self._orders.more and self._leased <= self._reserve // 2:
            self._due.set()
        index, earlier = first, None
        try:
            while index < stop and (index == first or self._may_start()):
                index += 1
                self._unfinished += 1
                attempt, earlier = player.play(index - 1, first, earlier)
                backoff = _backoff(attempt, backoff)
                if wait := backoff or _time_to_notice(attempt):
                    gevent.sleep(wait)
        finally:
            self._report.dropped += stop - index
        return backoff

    def _record(self, result: Result, evidence: Evidence | None) -> None:
        self._unfinished -= 1
        self._report.results.append(result)
        if evidence:
            self._report.evidence.append(evidence)
        if not self._own_users:
            self._tell_locust(result)
        if not self._unfinished and not self._active:
            self._due.set()

    def _tell_locust(self, result: Result) -> None:
        assert self._kit is not None
        fault = ResponseFault(f"{result.outcome}: {result.symptoms[0]}") if result.outcome in _FAILURES else None
        self._environment.events.request.fire(
            request_type="POST",
            name=self._kit.plan.cases[result.case].family,
            response_time=result.duration * 1000,
            response_length=0,
            exception=fault,
            context={},
        )

    # The master

    def _talk(self) -> None:
        while not self._orders.leave:
            self._due.clear()
            report, self._answer, waited = self._next_report(), None, 0.0
            while self._answer is None:
                self._answered.clear()
                self._runner.send_message(protocol.REPORT, protocol.pack(report, time.monotonic()))
                self._answered.wait(protocol.RESEND_SECONDS)
                if self.gone.is_set():
                    return
                waited += protocol.RESEND_SECONDS  # not the clock: time spent frozen is not the master's silence
                if self._own_users and self._answer is None and waited >= protocol.GIVE_UP_AFTER:
                    self.problem = f"the master has been silent for {protocol.GIVE_UP_AFTER:.0f} s"
                    return
            if report.leaving or (report.problem and self._own_users):
                return
            self._obey(*self._answer)
            self._due.wait(0 if self._orders.leave else protocol.REPORT_SECONDS)

    def _next_report(self) -> Report:
        report, orders = self._report, self._orders
        report.number += 1
        self._report = Report(number=report.number, name=report.name, revision=report.revision, stage=report.stage)
        report.problem, report.active, report.cpu_seconds = self.problem, len(self._active), time.process_time()
        report.capacity = None if self._own_users else self._runner.user_count
        report.leaving = self._stopping and not self._active and not self._unfinished
        if orders.closed or not orders.slots or self._stopping:
            report.returned, self._leased = list(self._lease), 0
            self._lease.clear()
        # Enough to fill every slot again and to last about a second, and few enough that little is in doubt if we die.
        self._reserve = max(8, orders.slots + 4 * self._used, self._reserve * 3 // 4)
        report.want, self._used = max(0, self._reserve - self._leased), 0
        return report

    def _on_orders(self, msg: Message, **_: Any) -> None:
        if msg.data["version"] != __version__:
            self.problem = f"the master runs toolsoak {msg.data['version']} and this worker {__version__}; match them"
            self.gone.set()
        elif (orders := protocol.read_orders(msg.data["body"])).number == self._report.number and not self._answer:
            sent, now = msg.data["sent"], time.monotonic()
            if orders.clock is not None:
                # The quickest round trip tells the master's clock best. Old ones fade, since clocks drift.
                sample = (now - sent, orders.clock - (sent + now) / 2)
                self._clock = min((self._clock[0] * 1.01, self._clock[1]), sample)
            self._answer = (orders, sent)
        else:
            return
        self._answered.set()

    def _obey(self, orders: Orders, asked_at: float) -> None:
        if orders.briefing and self._is_settled():
            self._equip(orders.briefing)
        elif orders.briefing:
            orders.closed = orders.hang_up = True  # the briefing comes again
        if orders.stage and self._kit and orders.stage.number != self._report.stage:
            self._kit.close_idle()
            self._lease.clear()
            self._leased = self._reserve = 0
            self._player = Player(self._kit, orders.stage, self._clock[1], self._record, self._crash)
            self._report.stage = orders.stage.number
        self._lease += orders.lease
        self._leased += sum(stop - start for start, stop in orders.lease)
        if self._lease and (orders.closed or not orders.slots):
            self._due.set()
        self._orders, self._valid_until = orders, asked_at + protocol.ORDERS_LAST
        for detokenizer in self._kit.detokenizers if self._kit else ():
            detokenizer.width = max(4, orders.slots)
        if orders.hang_up:
            self.hang_up()
        missing = orders.slots - len(self._runner.user_greenlets)
        if self._own_users and missing > 0:
            self._runner.spawn_users({ToolsoakUser.__name__: missing})
        for _ in range(min(len(self._parked), orders.slots - len(self._active), self._leased)):
            self._parked.popleft().set()

    def hang_up(self) -> None:
        for user in list(self._active):
            gevent.kill(user, HangUp)
        for detokenizer in self._kit.detokenizers if self._kit else ():
            detokenizer.hang_up()

    def _is_settled(self) -> bool:
        """Whether nothing is left of the last briefing. It may have been another run's, even another master's."""
        busy = self._active or (self._unfinished and not self.problem)
        return not (busy or self._lease or self._report.results or self._report.dropped)

    def _equip(self, briefing: protocol.Briefing) -> None:
        raise_file_limit()
        self._due.set()
        self.problem, self._report.revision, self._report.stage = None, briefing.revision, 0
        self._clock, self._unfinished = (float("inf"), 0.0), 0
        try:
            self._kit = Equipment(briefing, self._access(briefing.plan))
        except UsageError as error:
            self.problem = str(error)
            return
        # Responses make few reference cycles, and a full collection would stall every stream.
        gc.collect()
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)

    def _watch_lag(self) -> None:
        while True:
            before = time.monotonic()
            gevent.sleep(_TICK)
            self._report.lag_seconds += max(0.0, time.monotonic() - before - _TICK)
            self._report.ticks += 1


def _time_to_notice(attempt: Attempt) -> float:
    """A server learns of a hang-up when it next writes. Until then the request still counts toward its load."""
    if attempt.ending != "aborted" or not attempt.first:
        return 0.0
    return min(_EVENTS_TO_NOTICE * (attempt.end - attempt.start) / attempt.judge.events, _MAX_NOTICE_SECONDS)


def _backoff(attempt: Attempt, last: float) -> float:
    """A user whose requests get no whole answer waits ever longer, so that a failing server meets no hot loop."""
    if attempt.ending == "aborted" or (attempt.status == 200 and attempt.judge.finished):
        return 0.0
    asked = attempt.headers.get(b"retry-after", b"").strip()
    wait = min(int(asked), _MAX_RETRY_AFTER) if asked.isdigit() and len(asked) < 9 else 0
    return max(wait, min(last * 2 or _FIRST_BACKOFF, _MAX_BACKOFF))
