"""The built-in case families: a coding agent's tasks, each with one right answer that the prompt states."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from toolsoak.plan import Case
from toolsoak_validators import ExpectedCall

from . import filler, tools
from .filler import NOUNS, VERBS

SYSTEM = (
    "You are a coding agent working in the user's repository. When a message lists tool calls, make all of them "
    "in one reply, copy every value exactly and add no other call."
)
INSTRUCTION = "Make exactly these tool calls"
FACT = "RELEASE_TICKET"
FACT_PLACEHOLDER = f"<the value of {FACT} in the notes>"
LOOP = (
    "When the result comes back, call record_receipt with its receipt as trace_id. "
    "When that result comes back, reply with its confirmation code and call nothing more."
)
_SOURCE_CHARACTERS_PER_TOKEN = 3.3
_AWKWARD = (
    "用户登录失败，请检查配置文件（第 {n} 行）",
    "deploy done 🚀✅ — café №{n} 👩‍🔬",
    "print(\"it's {n}\", end='\\n')",
    'if a < {n} && b > 2 {{ path = "C:\\temp\\new"; }}',
    '<div class="row-{n}">&amp;</div></parameter></invoke>',
    "00{n}",
    '{{"retries": {n}, "tags": [null, true]}}',
    "\tindented line {n}\n  second line\n",
    "data: [DONE] {n}",
    "1e{n}",
)
_CONTROL = ("a </think> b{n}", "x</think>{n}", "</think> closes {n}")


class Draw(NamedTuple):
    """What a family makes its task from."""

    case: Case
    rng: random.Random  # the same for the same seed, stage and index
    shared: Callable[[int], str]  # notes of this many characters, the same throughout the run
    marker: str
    characters_per_token: float


class Task(NamedTuple):
    prompt: str
    tools: list[tools.Tool]
    calls: list[ExpectedCall]


def _call(draw: Draw, name: str, /, **arguments: Any) -> ExpectedCall:
    return ExpectedCall(name, {**arguments, "trace_id": draw.marker})


def _task(story: str, offered: list[tools.Tool], calls: list[ExpectedCall], hide: str | None = None) -> Task:
    listed = json.dumps([{"name": call.name, "arguments": call.arguments} for call in calls], ensure_ascii=False)
    listed = listed.replace(hide, FACT_PLACEHOLDER) if hide else listed
    return Task(f"{story}\n\n{INSTRUCTION}: {listed}", offered, calls)


def _path(rng: random.Random) -> str:
    return f"src/{rng.choice(NOUNS)}/{rng.choice(VERBS)}_{rng.choice(NOUNS)}.py"


def simple(draw: Draw) -> Task:
    """One call with a plain string."""
    story = f"The {draw.rng.choice(NOUNS)} test fails since this morning. Start by reading the module that it covers."
    return _task(story, tools.CORE, [_call(draw, "read_file", path=_path(draw.rng))])


def typed(draw: Draw) -> Task:
    """Integers, numbers, booleans, an array of objects and a nested object."""
    rng = draw.rng
    edits = [{"line": rng.randrange(1, 400), "text": f"{rng.choice(NOUNS)}_limit = {n}"} for n in (8, 64)]
    options = {"dry_run": rng.random() < 0.5, "min_similarity": rng.choice((0.25, 0.5, 0.85))}
    call = _call(draw, "edit_file", path=_path(rng), edits=edits, options=options)
    return _task("The review asked for two limits to be changed. Apply both edits.", [tools.READ, tools.EDIT], [call])


def identifiers(draw: Draw) -> Task:
    """Opaque identifiers that must be copied exactly."""
    call = _call(draw, "revert_commits", commits=[f"{draw.rng.getrandbits(40):010x}" for _ in range(8)])
    return _task("Bisecting blames these commits for the regression. Revert them.", [tools.SHELL, tools.REVERT], [call])


def parallel(draw: Draw) -> Task:
    """Two or three calls in one reply."""
    rng = draw.rng
    calls = [
        _call(draw, "read_file", path=_path(rng)),
        _call(draw, "search_code", text=f"{rng.choice(VERBS)}_{rng.choice(NOUNS)}(", ignore_case=False),
        _call(draw, "run_command", command=f"git log -n {rng.randrange(2, 30)} --oneline", timeout_seconds=20),
    ]
    story = "Gather what we need for the refactoring. The steps are independent, so run them together."
    return _task(story, tools.CORE, calls[: rng.choice((2, 2, 3))])


def awkward(draw: Draw) -> Task:
    """Chinese, emoji, quotes, code, markup-like text and strings that look like numbers."""
    text = draw.rng.choice(_AWKWARD).format(n=draw.rng.randrange(2, 99))
    call = _call(draw, "search_code", text=text, ignore_case=False)
    return _task("A bug report quotes this text. Find where it comes from.", tools.CORE, [call])


def control_tokens(draw: Draw) -> Task:
    """A value that holds a control token, right at the start of the call."""
    text = draw.rng.choice(_CONTROL).format(n=draw.rng.randrange(2, 99))
    call = _call(draw, "search_code", text=text, ignore_case=False)
    story = "Our chat template mishandles this text. Find where it is used. Do not repeat it outside the call."
    return _task(story, [tools.SEARCH], [call])


def many_tools(draw: Draw) -> Task:
    """One call among 40 tools."""
    noun = draw.rng.choice(tools.LOOKUP_NOUNS)
    call = _call(draw, f"get_{noun}", name=f"{draw.rng.choice(NOUNS)}-{draw.rng.randrange(100)}", verbose=True)
    return _task(f"Staging behaves differently from my machine. Look at the {noun} there.", tools.MANY, [call])


def write_file(draw: Draw) -> Task:
    """A file's whole content as one long argument."""
    content = filler.source(draw.rng, int((draw.case.output_tokens - 80) * _SOURCE_CHARACTERS_PER_TOKEN))
    call = _call(draw, "write_file", path=_path(draw.rng), content=content)
    return _task("The helpers were approved as they stand. Save them as a new module.", tools.CORE, [call])


def context(draw: Draw) -> Task:
    """A fact planted in long notes, with a shared, partly shared or cold prefix."""
    size, rng = int(draw.case.context_tokens * draw.characters_per_token), draw.rng
    shared = {"shared": size, "partial": size * 2 // 3}.get(draw.case.prefix, 0)
    head, tail = draw.shared(shared), filler.notes(rng, size - shared)
    # In a shared prompt the fact is shared too, so that a bad cache hit loses it.
    ticket = f"OPS-{rng.randrange(1000, 10000) if tail else 1000 + len(head) % 9000}"
    before, after = _halves(tail or head)
    text = f"{head if tail else ''}{before}\n{FACT}={ticket}\n{after}"
    story = f"Here are the team's notes.\n\n{text}\nThe release is out, so its ticket can be closed."
    story += " Look the ticket up in the notes, and put it in place of the text in angle brackets below."
    return _task(story, [tools.READ, tools.TICKET], [_call(draw, "close_ticket", ticket=ticket)], hide=ticket)


def _halves(text: str) -> tuple[str, str]:
    middle = text.find("\n\n", len(text) // 2) + 1
    return text[:middle], text[middle:]


def multi_turn(draw: Draw) -> Task:
    """A loop: a call, a call that uses its result, then a reply that uses the second result."""
    command = f"pytest -q tests/test_{draw.rng.choice(NOUNS)}.py"
    call = _call(draw, "run_command", command=command, timeout_seconds=120)
    task = _task("Run the tests before we merge.", [tools.READ, tools.SHELL, tools.RECEIPT], [call])
    return task._replace(prompt=f"{task.prompt}\n{LOOP}")


def echo(draw: Draw) -> Task:
    """A harmless tool with one simple argument, after notes of any length."""
    size = int(draw.case.context_tokens * draw.characters_per_token)
    notes = f"Here are the team's notes.\n\n{filler.notes(draw.rng, size)}\n" if size else ""
    return _task(f"{notes}Check that your tools work.", [tools.PING], [ExpectedCall("echo", {"text": draw.marker})])


FAMILIES: dict[str, Callable[[Draw], Task]] = {
    "simple": simple,
    "typed": typed,
    "identifiers": identifiers,
    "parallel": parallel,
    "awkward": awkward,
    "many-tools": many_tools,
    "write-file": write_file,
    "context": context,
    "multi-turn": multi_turn,
    "control-tokens": control_tokens,
    "echo": echo,
}
