"""The standalone script of a reproduction."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import msgspec

from toolsoak.plan import Plan
from toolsoak.store.reader import Run
from toolsoak.verdict.probes import REPLAY
from toolsoak.workload.requests import RequestBuilder

from .origin import is_ours
from .redaction import public_request

_MAX_BACKGROUND = 20
Request = dict[str, Any]


def script(plan: Plan, api: str, level: int, shown: Callable[[Request], Request] = dict) -> str:
    """Its requests are one string literal, so that no text of theirs becomes code."""
    builder = RequestBuilder(plan, plan.servers[0])
    failing = [builder.build(case, 0, at) for at, case in enumerate(plan.cases) if case.family == REPLAY]
    others = [case for case in plan.cases if case.family != REPLAY and not case.heavy]
    spread = others[:: max(1, len(others) // _MAX_BACKGROUND)]
    data = {
        "api": api,
        "concurrency": level,
        "failing": [
            {"request": shown(one.request), "expected_calls": one.expected_calls, "marker": one.marker}
            for one in failing
        ],
        "background": [shown(builder.build(case, 0, 1000 + at).request) for at, case in enumerate(spread)],
    }
    template = files("toolsoak.bundle").joinpath("reproduce_script.py.txt").read_text(encoding="utf-8")
    return template.replace("__DATA__", ascii(msgspec.json.encode(data).decode()))


def public_script(run: Run) -> str | None:
    """The script for a bug report. A user's requests have none: redacted, they would provoke nothing."""
    if run.plan.kind != "reproduce" or not all(map(is_ours, run.plan.cases)):
        return None
    level = max((log.stage.concurrency for log in run.stages), default=1)
    return script(run.plan, "http://localhost:8000/v1", level, public_request)
