"""What master and workers say to each other, over Locust's messages.

A worker sends one numbered Report and repeats it until the Orders with that number come back. So the master
counts each result once whatever the link does, and a slow master is never flooded. Orders hold the whole state,
never a change to it.
"""

from typing import Any

import msgspec
from msgspec import Struct

from toolsoak import __version__
from toolsoak.plan import Plan, Stage
from toolsoak.store.records import Evidence, Result

REPORT, ORDERS, NUDGE = "toolsoak_report", "toolsoak_orders", "toolsoak_nudge"
DEFAULT_PORT = 5557
REPORT_SECONDS = 0.25
RESEND_SECONDS = 2.0
#: A worker starts no request on orders older than this. The master waits longer before it gives its slots away.
ORDERS_LAST = 5.0
LOST_AFTER = 7.0
GIVE_UP_AFTER = 30.0

Range = tuple[int, int]


class Report(Struct, kw_only=True):
    number: int
    name: str
    revision: str  # of the briefing that the worker holds
    problem: str | None = None  # why it cannot work on that briefing
    leaving: bool = False  # it was told to stop, and this report settles all that it held
    capacity: int | None = None  # its users, where stock Locust decides that
    stage: int = 0
    active: int = 0
    want: int = 0  # how many more request indexes it could use
    returned: list[Range] = []  # indexes of `stage` that it will not use
    dropped: int = 0  # later turns that it will not send
    results: list[Result] = []
    evidence: list[Evidence] = []
    cpu_seconds: float = 0.0
    lag_seconds: float = 0.0
    ticks: int = 0


class Briefing(Struct):
    revision: str
    plan: Plan
    tokenizer: str | None


class Orders(Struct, kw_only=True):
    number: int
    clock: float | None = None  # None while there is no run
    briefing: Briefing | None = None
    stage: Stage | None = None  # sent until the worker reports that it has it
    slots: int = 0
    lease: list[Range] = []
    more: bool = False  # the stage has indexes left to hand out
    closed: bool = False  # start nothing more, not even a case's next turn
    hang_up: bool = False
    leave: bool = False


def pack(message: Report | Orders | None, sent: float = 0.0) -> dict[str, Any]:
    """The envelope is the same in every version, so that a worker of another one is refused clearly."""
    return {"version": __version__, "sent": sent, "body": msgspec.msgpack.encode(message)}


read_report = msgspec.msgpack.Decoder(Report).decode
read_orders = msgspec.msgpack.Decoder(Orders).decode
