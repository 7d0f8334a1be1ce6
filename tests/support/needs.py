"""What a test may need that a machine may lack."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def require(present, reason):
    """Skips the test, or fails it under .ci/run, which installs everything."""
    if not present:
        (pytest.fail if os.environ.get("TOOLSOAK_REQUIRE_ALL") else pytest.skip)(reason)


def program(*names):
    """The path of the first of these programs that is installed."""
    path = next(filter(None, map(shutil.which, names)), None)
    require(path, f"{names[0]} is not installed")
    return path


def outside_data(name):
    """A file or folder of test data that is not the project's to distribute. Without it, the test is skipped."""
    folder = os.environ.get("TOOLSOAK_TEST_DATA")
    if not folder or not (path := Path(folder) / name).exists():
        pytest.skip(f"{name} is not under $TOOLSOAK_TEST_DATA")
    return path
