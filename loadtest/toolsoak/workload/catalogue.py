"""From what `--workload` names to the cases of a run."""

from collections.abc import Callable

from toolsoak.plan import Case

from . import files
from .presets import PRESETS, preset_cases


def workload(names: list[str]) -> Callable[[int | None], list[Case]]:
    """Reads the files now, so that a bad one is refused at once. Presets wait for the server's context length."""
    recorded = files.load(names)

    def cases(context_length: int | None) -> list[Case]:
        return [*(case for name in names if name in PRESETS for case in preset_cases(name, context_length)), *recorded]

    return cases
