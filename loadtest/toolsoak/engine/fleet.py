"""The master's side of a run: it shares each level among the workers and accounts for every request."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from gevent.event import Event
from locust.rpc.protocol import Message
from locust.runners import Runner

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
    lease: list[protocol.Range] = field(default_factory=list)  # the answer to its last report
    cpu_seconds: float = 0.0
    cpu: float = 0.0  # its recent share of a core
    stage_cpu_seconds: float = 0.0
    stage_lag_seconds: float = 0.0
    stage_ticks: int = 0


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
        runner.custom_messages.pop(protocol.REPORT, None)  # stock Locust may run one test after another
        runner.register_message(protocol.REPORT, self._on_report)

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
        self._runner.send_message(protocol.NUDGE)

    def find_lost(self) -> None:
        now = time.monotonic()
        stalled, self._checked = now - self._checked > 2, now
        for peer in self.live.values():
            if stalled:  # we were the deaf one
                peer.heard = now
            elif now - peer.heard > protocol.LOST_AFTER:
                peer.lost, peer.slots, peer.held = True, 0, 0
                silence = f"{protocol.LOST_AFTER:.0f} s"
                self._listener.incident(
                    "worker-lost", f"Worker {peer.name} was silent for {silence} and lost its share."
                )

    def _on_report(self, msg: Message, **_: Any) -> None:
        node, envelope = msg.node_id, msg.data
        if envelope["version"] != __version__:
            self._refuse(
                node, f"A worker of toolsoak {str(envelope['version'])[:40]} was refused: this is {__version__}."
            )
            self._runner.send_message(protocol.ORDERS, protocol.pack(None), node)
            return
        report = protocol.read_report(envelope["body"])
        peer = self.peers.setdefault(node, Peer(visible(report.name)[:80], time.monotonic()))
        fresh = report.number != peer.number
        if report.problem:
            self._refuse(node, f"Worker {peer.name} cannot take part: {report.problem[:300]}.")
        if fresh:
            self._take(node, peer, report)
        peer.heard, peer.lost = time.monotonic(), False
        orders = self._orders(node, peer, report, fresh)
        self._runner.send_message(protocol.ORDERS, protocol.pack(orders, envelope["sent"]), node)
        self.changed.set()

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
        peer.ready, peer.lease = report.revision == self._briefing.revision and not report.problem, []
        if not report.revision.startswith(self._run):
            return
        for result in report.results:
            self.ledgers[result.stage - 1].owed[node] -= 1
        if report.stage:
            self.ledgers[report.stage - 1].take_back(node, report.returned, report.dropped)
        if report.results:
            self._listener.received(peer.name, report.results, report.evidence)

    def _orders(self, node: str, peer: Peer, report: Report, fresh: bool) -> Orders:
        orders = Orders(number=report.number, clock=self._listener.now(), hang_up=self.hang_up, leave=self.leave)
        peer.left = self.leave
        if not peer.ready and not report.problem and not self.leave:
            orders.briefing = self._briefing
        if not peer.ready or not self.ledgers or self.leave:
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
        if fresh and slots:
            unfilled = {other: max(0, share[other] - ledger.owed[other]) for other in live}
            spare = ledger.left - sum(unfilled.values())
            wanted = max(report.want, 2 * slots if orders.stage else 0)
            peer.lease = ledger.lease(
                node, min(wanted, unfilled[node] + max(0, -(-spare * slots // stage.concurrency)))
            )
        orders.slots, orders.more, orders.closed = slots, ledger.has_more, ledger.closed
        orders.lease = peer.lease
        return orders
