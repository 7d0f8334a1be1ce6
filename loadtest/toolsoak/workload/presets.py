"""The named mixes of built-in cases."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

from msgspec.structs import replace

from toolsoak.plan import Case

ASSUMED_CONTEXT = 32_768

# Most use `auto`, because forcing a call makes vLLM apply a grammar that hides wrapper faults.
_VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    {"thinking": True, "sampling": "sampled"},
    {"stream": False},
    {"tool_choice": "required"},
    {"thinking": True},
    {"sampling": "sampled"},
    {"tool_choice": "named"},
    {"stream": False, "thinking": True, "sampling": "sampled"},
    {},
    {"tool_choice": "required", "thinking": True},
    {"sampling": "sampled"},
)
_OUTPUT_TOKENS = {"simple": 70, "typed": 150, "identifiers": 120, "parallel": 190, "awkward": 95, "many-tools": 85}


class _Mix:
    def __init__(self, context_length: int) -> None:
        self.cases: list[Case] = []
        self._variants = cycle(_VARIANTS)
        self._room = context_length

    def add(self, family: str, count: int, **fixed: Any) -> None:
        """Adds `count` cases of a family, taking the variants in turn."""
        for _ in range(count):
            chosen = {"output_tokens": _OUTPUT_TOKENS.get(family, 70), **next(self._variants), **fixed}
            case = Case(id=f"{family}-{len(self.cases) + 1}", family=family, **chosen)
            if family in ("parallel", "multi-turn") and case.tool_choice == "named":
                case = replace(case, tool_choice="auto")
            if family == "many-tools":
                case = replace(case, context_tokens=4000, prefix="shared")
                if self._room < 7000:
                    continue
            self.cases.append(case)

    def add_context(self, count: int, prefix: str, tokens: float, heavy: bool) -> None:
        # The rest is for the tools, the answer and the error in the estimate of a text's tokens.
        tokens = min(tokens, self._room * 0.93 - min(6000, 1400 + self._room * 0.2))
        self.add("context", count if tokens >= 500 else 0, prefix=prefix, context_tokens=int(tokens), heavy=heavy)

    def add_long_output(self, count: int, tokens: int) -> None:
        tokens = max(150, min(tokens, (self._room - 1200) // 4))
        self.add("write-file", count, output_tokens=tokens, heavy=True, tool_choice="auto")

    def add_hang_ups(self, count: int) -> None:
        self.add("write-file", count, output_tokens=300, hang_up=True, stream=True)


def _quick(mix: _Mix) -> None:
    """Short single calls only, for a first look."""
    for family, count in (("simple", 7), ("typed", 4), ("parallel", 3), ("awkward", 4), ("identifiers", 2)):
        mix.add(family, count)


def _default(mix: _Mix) -> None:
    """Every family, with long outputs and contexts at the loaded levels."""
    for family, count in (("simple", 18), ("typed", 11), ("identifiers", 6), ("parallel", 11), ("awkward", 14)):
        mix.add(family, count)
    mix.add("many-tools", 7)
    mix.add("write-file", 4, output_tokens=300)
    for prefix in ("shared", "partial", "cold"):
        mix.add_context(4, prefix, 5000, heavy=False)
    mix.add("multi-turn", 5, turns=3)
    mix.add_hang_ups(2)
    mix.add_long_output(3, 4000)
    mix.add_context(1, "shared", 24_000, heavy=True)
    mix.add_context(1, "partial", 64_000, heavy=True)
    mix.add_context(1, "cold", 128_000, heavy=True)


def _long_context(mix: _Mix) -> None:
    """Prompts up to the server's limit (300,000 tokens at most) and 12,000-token outputs, beside short calls."""
    mix.add("simple", 22)
    mix.add("identifiers", 9)
    for prefix in ("shared", "partial", "cold"):
        mix.add_context(6, prefix, 20_000, heavy=False)
        for tokens in (64_000, 128_000, 300_000):
            mix.add_context(1, prefix, tokens, heavy=True)
    mix.add_hang_ups(1)
    mix.add_long_output(2, 12_000)


def _agent(mix: _Mix) -> None:
    """Mostly multi-turn loops, many tools and shared prefixes, as a coding agent sends them."""
    mix.add("multi-turn", 16, turns=3)
    for family, count in (("many-tools", 18), ("parallel", 10), ("typed", 8)):
        mix.add(family, count)
    mix.add("write-file", 4, output_tokens=400)
    for prefix in ("shared", "partial"):
        mix.add_context(5, prefix, 12_000, heavy=False)
    mix.add_hang_ups(2)
    mix.add_long_output(2, 4000)


def _parser(mix: _Mix) -> None:
    """Values that hold control tokens, with thinking on, streamed and not. It tests the server's parser."""
    fixed = {"thinking": True, "tool_choice": "auto", "sampling": "greedy", "output_tokens": 90}
    mix.add("control-tokens", 1, weight=19, stream=True, **fixed)
    mix.add("control-tokens", 1, stream=False, **fixed)


PRESETS: dict[str, Callable[[_Mix], None]] = {
    "default": _default,
    "quick": _quick,
    "long-context": _long_context,
    "agent": _agent,
    "parser": _parser,
}


def preset_cases(name: str, context_length: int | None) -> Iterator[Case]:
    mix = _Mix(context_length or ASSUMED_CONTEXT)
    PRESETS[name](mix)
    return iter(mix.cases)
