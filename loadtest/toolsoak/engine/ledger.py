"""The master's account of one stage: which request indexes are out, and with whom."""

from collections import Counter, deque

from toolsoak.plan import Stage
from toolsoak.workload.deck import Deck

from .protocol import Range

MAX_REQUESTS = 1 << 30


class Ledger:
    def __init__(self, stage: Stage, deck: Deck) -> None:
        self.stage, self._deck = stage, deck
        self._free: deque[Range] = deque([(0, stage.requests or MAX_REQUESTS)])
        self.left = stage.requests or MAX_REQUESTS
        self.closed = False
        self.issued = 0  # handed out and not given back
        self.owed: Counter[str] = Counter()  # issued without a result yet, by worker

    @property
    def has_more(self) -> bool:
        return self.left > 0 and not self.closed

    def lease(self, worker: str, count: int) -> list[Range]:
        """Indexes for about this many requests. A case's turns are never split between workers."""
        ranges: list[Range] = []
        while count > 0 and self._free and not self.closed:
            start, end = self._free.popleft()
            stop = min(start + count, end)
            while stop < end and self._deck[stop % len(self._deck)][1]:
                stop += 1
            if stop < end:
                self._free.appendleft((stop, end))
            ranges.append((start, stop))
            count -= stop - start
            self._move(worker, stop - start)
            self.left -= stop - start
        return ranges

    def take_back(self, worker: str, ranges: list[Range], dropped: int) -> None:
        returned = sum(stop - start for start, stop in ranges)
        self._free.extendleft(reversed(ranges))
        self.left += returned
        self._move(worker, -returned - dropped)

    def _move(self, worker: str, count: int) -> None:
        self.issued += count
        self.owed[worker] += count


def shares(level: int, capacities: list[int | None]) -> list[int]:
    """Splits a level as evenly as the workers' capacities allow."""
    given = [0] * len(capacities)
    limits = [level if capacity is None else capacity for capacity in capacities]
    for rank, at in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        given[at] = min(limits[at], -(-level // (len(limits) - rank)))
        level -= given[at]
    return given
