"""Varied text of a given size: repository notes for long prompts and source code for long arguments."""

import random
from functools import cache

NOUNS = """account archive batch billing bucket cache catalog channel client cluster column cursor digest draft export
filter folder gateway handler index invoice journal ledger manifest message order packet parser payload policy profile
queue quota record region replica report route schema segment session shard snapshot socket tenant ticket token upload
vendor window""".split()  # noqa: SIM905
VERBS = """load parse merge flush check build resolve render encode retry rotate publish collect prune fetch split rank
verify migrate schedule""".split()  # noqa: SIM905
_SENTENCES = (
    "The {a} service has to {v} each {b} before the {c} is written.",
    "After release {n} we saw the {a} {b} grow whenever a {c} was replayed.",
    "Nobody should {v} the {a} by hand, because the {b} job owns it.",
    "A slow {a} shows up first in the {b} dashboard, usually near {n} ms.",
    "We decided to {v} every {a} lazily and keep the old {b} for the {c} team.",
    "If the {a} is missing, the worker will {v} the {b} and log a warning.",
    "Review note: {v}_{a} still reads the {b} twice when the {c} is empty.",
    "The limit of {n} applies to one {a}, not to the whole {b}.",
)
_FUNCTIONS = (
    'def {v}_{a}({b}, limit={n}):\n    """Return the {c} entries of one {b}."""\n'
    "    rows = [item for item in {b}.items if item.{c}_id]\n    return rows[:limit]\n",
    "def {v}_{a}_{c}({b}):\n    if not {b}.ready:\n"
    '        raise ValueError("{b} has no {c} yet")\n    return {b}.{v}(timeout={n})\n',
    "def count_{a}({b}_list):\n    total = {n}\n    for entry in {b}_list:\n"
    "        total += len(entry.{c})\n    return total\n",
    'def {a}_settings():\n    return dict(name="{b}-{c}", action="{v}", size={n})\n',
)


def _fill(template: str, rng: random.Random) -> str:
    a, b, c = rng.sample(NOUNS, 3)
    return template.format(a=a, b=b, c=c, v=rng.choice(VERBS), n=rng.randrange(2, 900))


@cache
def _functions() -> list[str]:
    rng = random.Random(1)
    return [_fill(rng.choice(_FUNCTIONS), rng) for _ in range(1000)]


@cache
def _paragraphs() -> list[str]:
    rng = random.Random(2)
    sentences = [_fill(rng.choice(_SENTENCES), rng) for _ in range(1500)]
    prose = [" ".join(rng.choices(sentences, k=rng.randint(4, 9))) + "\n" for _ in range(2000)]
    return prose + ["\n".join(rng.choices(_functions(), k=3)) for _ in range(500)]


def _draw(pool: list[str], rng: random.Random, characters: int) -> str:
    parts: list[str] = []
    while characters > 0:
        parts.append(pool[int(rng.random() * len(pool))])
        characters -= len(parts[-1]) + 1
    return "\n".join(parts)


def notes(rng: random.Random, characters: int) -> str:
    return _draw(_paragraphs(), rng, characters)


def source(rng: random.Random, characters: int) -> str:
    return _draw(_functions(), rng, characters)
