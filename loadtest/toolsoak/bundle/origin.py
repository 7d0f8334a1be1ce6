"""Tells toolsoak's own requests, which may be shown whole, from the user's."""

import json
import re
from functools import cached_property

from toolsoak.plan import Case, Plan
from toolsoak_validators import Exchange, judge_exchange

#: In the context of a replay: whether the request that it repeats was built in.
BUILT_IN = "built_in"
_TELLING_WORD = re.compile(r"[A-Za-z0-9]{6,}|[^\x00-\x7f｜▁]{3}")
_MARKUP_WORDS = {"invoke", "parameter", "string", "sentence"}


def is_ours(case: Case) -> bool:
    return case.family != "proxy" if case.recorded is None else case.recorded.context.get(BUILT_IN) is True


def is_built_in(plan: Plan, exchange: Exchange) -> bool:
    """Goes by the plan. A marker proves nothing, because a user may copy a built-in case and edit it."""
    number = exchange.context.get("case_number")
    return isinstance(number, int) and number < len(plan.cases) and is_ours(plan.cases[number])


def _words(*values: object) -> set[str]:
    texts = (re.sub(r"\\.", " ", json.dumps(value, ensure_ascii=False)) for value in values)
    return {word for text in texts for word in _TELLING_WORD.findall(text)}


class Origins:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _private(self) -> set[str]:
        theirs = (case.recorded.request for case in self._plan.cases if case.recorded and not is_ours(case))
        return _words(*(body.get(key) for body in theirs for key in ("messages", "tools"))) - _MARKUP_WORDS

    def is_public(self, exchange: Exchange) -> bool:
        """Under a mixed load, the answer to a built-in case may hold text from one of the user's requests."""
        if not is_built_in(self._plan, exchange):
            return False
        message = judge_exchange(exchange).message
        said = [exchange.raw, message.reasoning, message.content, *([c.name, c.text] for c in message.calls)]
        return not (_words(*said) - _words(exchange.request)) & self._private
