"""The order in which a stage draws its cases. Request `index` is entry `index % len(deck)`."""

import random
from collections import defaultdict

from toolsoak.plan import Case, Stage

#: A case's number and one of its turns. The turns of a case follow each other.
Deck = list[tuple[int, int]]

_REQUESTS_PER_HANG_UP = 50
_HEAVY_SPAN = 0.6


def deck(cases: list[Case], stage: Stage, seed: int) -> Deck:
    """Spreads each family evenly, so that any stretch of the deck holds nearly the whole mix."""
    weights = stage.mix or {at: case.weight for at, case in enumerate(cases) if stage.heavy or not case.heavy}
    groups: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
    hang_ups: list[int] = []
    for at, weight in weights.items():
        (hang_ups if cases[at].hang_up else groups[cases[at].family, cases[at].heavy]).extend([at] * weight)
    placed = []
    for (family, heavy), members in groups.items():
        rng = random.Random(f"{seed}/{family}/{heavy}")
        rng.shuffle(members)
        # Heavy cases come early, or a stage would end on one of them running alone.
        phase, span = rng.random(), _HEAVY_SPAN if heavy else 1
        placed += [((rank + phase) / len(members) * span, at) for rank, at in enumerate(members)]
    entries: Deck = []
    hung_up = 0
    for _, at in sorted(placed):
        entries += [(at, turn) for turn in range(cases[at].turns)]
        if hang_ups and len(entries) + 1 >= _REQUESTS_PER_HANG_UP * (hung_up + 1):
            entries.append((hang_ups.pop(), 0))
            hung_up += 1
    return entries
