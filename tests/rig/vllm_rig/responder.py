"""The scripted model behind the real server: the simulator's answers and faults, read from a rendered prompt.

The file that `--faults` names holds one `toolsoak simulate --fault` value a line. It is read for each request,
so a test can change the model without restarting the server.
"""

import random
import time
from dataclasses import dataclass
from pathlib import Path

from toolsoak.simulator import faults
from toolsoak.simulator.model import render, reply_to

USER = "<｜User｜>"
RNG = random.Random(0)
STARTED = time.monotonic()


@dataclass(frozen=True)
class Context:
    """What the engine knows about a request when it is about to produce its first token."""

    request_id: str
    in_flight: int  # running and waiting requests, this one included
    thinking: bool  # the prompt ends in <think>, so the completion should close it
    constrained: bool  # vLLM attached a grammar, which would forbid damaged markup


def respond(prompt: str, context: Context, fault_file: str | None) -> str:
    last = prompt.rpartition(USER)[2]
    raw = render(reply_to(last, "<tool_result>" in last, []), context.thinking)
    now = faults.Situation(context.in_flight, time.monotonic() - STARTED, set())
    for line in Path(fault_file).read_text().split() if fault_file and not context.constrained else ():
        if (fault := faults.parse(line)).strikes(now, RNG):
            return faults.GENERATION[fault.kind](raw)
    return raw
