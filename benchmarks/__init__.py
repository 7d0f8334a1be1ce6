"""Run each from the checkout, like `python -m benchmarks.streams`. They use the tests' helpers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
