"""The master's side of a run: it shares each level among the workers and accounts for every request."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gevent.event import Event
from locust.rpc.protocol import Message
from locust.runners import Runner
from msgspec.structs import replace

from toolsoak import __version__
from toolsoak.plan import Plan
from toolsoak.store.records import Evidence, IncidentKind, Result
from toolsoak.text import visible

from . import protocol
from .ledger import Ledger, shares
from .protocol import Briefing, Orders, Report


class Listener(Protocol):
    def now(self) -> float: ...
    def received(self, worker: str, results: list[Result], evidence: list[Evidence]) -> None: ...
    def incident(self, kind: IncidentKind, text: str) -> None: ...


@dataclass
class Peer:
    name: str
    heard: float
    number: int = 0  # of its last report
    ready: bool = False
    lost: bool = False
    left: bool = False
    capacity: int | None = None
    slots: int = 0
    active: int = 0
    held: int = 0  # slots that it may still be using
    answer: Orders | None = None  # to its last report
    cpu_seconds: float = 0.0
    cpu: float = 0.0  # its recent share of a core
    stage_cpu_seconds: float = 0.0
    stage_lag_seconds: float = 0.0
    stage_ticks: int = 0


def _answer_reports(
    runner: Runner, answer: Callable[[str, Report], Orders], refuse: Callable[[str, str], None]
) -> None:
    def on_report(msg: Message, **_: Any) -> None:
        node, envelope, orders = msg.node_id, msg.data, None
        if envelope["version"] == __version__:
            orders = answer(node, protocol.read_report(envelope["body"]))
        else:
            refuse(node, f"A worker of toolsoak {str(envelope['version'])[:40]} was refused: this is {__version__}.")
        runner.send_message(protocol.ORDERS, protocol.pack(orders, envelope["sent"]), node)

    runner.custom_messages.pop(protocol.REPORT, None)
    runner.register_message(protocol.REPORT, on_report)


class Standby:
    """Answers workers while there is no run, so that they do not take a long preflight for a dead master."""

    def __init__(self, runner: Runner) -> None:
        self.nodes: set[str] = set()
        self.refused: dict[str, str] = {}
        _answer_reports(runner, self._answer, self.refused.__setitem__)

    def _answer(self, node: str, report: Report) -> Orders:
        self.nodes.add(node)
        return Orders(number=report.number, closed=True, hang_up=True)


class Fleet:
    def __init__(self, runner: Runner, listener: Listener, plan: Plan, tokenizer: str | None) -> None:
        self._runner, self._listener = runner, listener
        self._briefing = Briefing(f"{plan.run_id}/", plan, tokenizer)
        self._run = self._briefing.revision
        self.peers: dict[str, Peer] = {}
        self.ledgers: list[Ledger] = []
        self.changed = Event()
        self.hang_up = self.leave = False
        self._refused: set[str] = set()
        self._checked = time.monotonic()
        _answer_reports(runner, self._answer, self._refuse)

    def take_over(self, standby: Standby) -> None:
        for node, text in standby.refused.items():
            self._refuse(node, text)
        for node in standby.nodes:
            self._runner.send_message(protocol.NUDGE, None, node)

    @property
    def live(self) -> dict[str, Peer]:
        return {node: peer for node, peer in self.peers.items() if peer.ready and not peer.lost and not peer.left}

    def brief_again(self) -> None:
        """The plan has changed."""
        self._briefing.revision += "+"
        for peer in self.peers.values():
            peer.ready = False
        self.nudge()

    def begin(self, ledger: Ledger) -> None:
        self.find_lost()
        self.ledgers.append(ledger)
        for peer in self.peers.values():
            peer.slots = peer.held = peer.stage_ticks = 0
            peer.stage_cpu_seconds = peer.stage_lag_seconds = 0.0
        self.nudge()

    def drained(self) -> bool:
        ledger = self.ledgers[-1]
        return not ledger.has_more and not any(ledger.owed[node] > 0 for node in self.live)

    def nudge(self) -> None:
        """Asks every worker to report now."""
        for node, peer in self.peers.items():
            if not peer.lost and not peer.left:
                self._runner.send_message(protocol.NUDGE, None, node)

    def find_lost(self) -> None:
        now = time.monotonic()
        absence, self._checked = now - self._checked, now
        if absence > protocol.ORDERS_LAST and self.ledgers and not self.ledgers[-1].closed:
            text = f"The master, not the server, stalled for {absence:.0f} s in {self.ledgers[-1].stage.name}."
            self._listener.incident("note", f"{text} The load paused meanwhile.")
        for peer in self.live.values():
            if absence > 2:  # we were the deaf one
                peer.heard = now
            elif now - peer.heard > protocol.LOST_AFTER:
                peer.lost = True
                self._drop(peer, f"Worker {peer.name} was silent for {protocol.LOST_AFTER:.0f} s and lost its share.")

    def _drop(self, peer: Peer, text: str) -> None:
        peer.slots = peer.held = 0
        self._listener.incident("worker-lost" if self.ledgers else "note", text)

    def _answer(self, node: str, report: Report) -> Orders:
        peer = self.peers.get(node) or self._admit(node, visible(report.name)[:80])
        if peer.answer and report.number <= peer.number:
            # The worker takes whichever copy comes first, so each has the same stage and lease. Its slots may be gone.
            orders = replace(peer.answer, clock=self._listener.now(), slots=min(peer.answer.slots, peer.slots))
        else:
            was_live = node in self.live
            self._take(node, peer, report)
            peer.lost = False
            self._note_change(node, peer, report, was_live)
            orders = peer.answer = self._orders(node, peer, report)
        peer.heard = time.monotonic()
        self.changed.set()
        return orders

    def _admit(self, node: str, name: str) -> Peer:
        taken = any(peer.name == name for peer in self.peers.values())  # containers may share a host name and a pid
        self.peers[node] = Peer(f"{name}.{len(self.peers) + 1}" if taken else name, time.monotonic())
        return self.peers[node]

    def _note_change(self, node: str, peer: Peer, report: Report, was_live: bool) -> None:
        if report.problem and report.revision == self._briefing.revision:
            text = f"Worker {peer.name} cannot take part: {report.problem[:400].rstrip('.')}."
            if was_live:
                self._drop(peer, text)
                self._refused.add(node)
            self._refuse(node, text)
        elif report.leaving:
            peer.left = True
            self._drop(peer, f"Worker {peer.name} was stopped and gave its share back.")
        elif peer.ready and not was_live and self.ledgers and not self.ledgers[-1].closed:
            self._listener.incident("note", f"Worker {peer.name} joined during {self.ledgers[-1].stage.name}.")

    def _refuse(self, node: str, text: str) -> None:
        if node not in self._refused:
            self._refused.add(node)
            self._listener.incident("note", text)

    def _take(self, node: str, peer: Peer, report: Report) -> None:
        if peer.number:
            spent = report.cpu_seconds - peer.cpu_seconds
            span = time.monotonic() - peer.heard
            peer.cpu += (spent - peer.cpu * span) / max(span, 2.0)
            peer.stage_cpu_seconds += spent
        peer.stage_lag_seconds += report.lag_seconds
        peer.stage_ticks += report.ticks
        peer.active = report.active
        peer.number, peer.cpu_seconds, peer.capacity = report.number, report.cpu_seconds, report.capacity
        peer.ready = report.revision == self._briefing.revision and not report.problem
        if not report.revision.startswith(self._run):
            return
        for result in report.results:
            self.ledgers[result.stage - 1].owed[node] -= 1
        if report.stage:
            self.ledgers[report.stage - 1].take_back(node, report.returned, report.dropped)
        if report.results:
            self._listener.received(peer.name, report.results, report.evidence)

    def _orders(self, node: str, peer: Peer, report: Report) -> Orders:
        orders = Orders(number=report.number, clock=self._listener.now(), hang_up=self.hang_up, leave=self.leave)
        peer.left |= self.leave
        if report.revision != self._briefing.revision and not peer.left:
            orders.briefing = self._briefing
        if not peer.ready or not self.ledgers or peer.left:
            return orders
        ledger = self.ledgers[-1]
        stage, live = ledger.stage, self.live
        if report.stage != stage.number:
            if report.stage and self.ledgers[report.stage - 1].owed[node] > 0:
                orders.closed = orders.hang_up = True  # it was away: it must settle its old stage first
                return orders
            orders.stage = stage
        share = dict(zip(live, shares(stage.concurrency, [one.capacity for one in live.values()]), strict=True))
        # A slot moves only once its old holder has let go of it, so the level is never exceeded.
        slots = max(0, min(share[node], stage.concurrency - sum(one.held for one in live.values() if one is not peer)))
        peer.held, peer.slots = max(slots, peer.slots, report.active), slots
        if slots:
            unfilled = {other: max(0, share[other] - ledger.owed[other]) for other in live}
            spare = ledger.left - sum(unfilled.values())
            wanted = max(report.want, 2 * slots if orders.stage else 0)
            orders.lease = ledger.lease(
                node, min(wanted, unfilled[node] + max(0, -(-spare * slots // stage.concurrency)))
            )
        orders.slots, orders.more, orders.closed = slots, ledger.has_more, ledger.closed
        return orders
