"""Installed outside the checkout, the demo works."""

import os
import subprocess
import sys

import pytest

from support.needs import ROOT, program, require

pytestmark = pytest.mark.slow


def call(*command, cwd):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_from_the_wheel_and_from_a_git_url(tmp_path):
    require(program("git") and (ROOT / ".git").exists(), "this is not a git checkout")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    for source in (next(tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        call("venv/bin/pip", "install", "--quiet", source, cwd=tmp_path)
        assert "found the planted fault" in call("venv/bin/toolsoak", "demo", cwd=tmp_path)
        call("venv/bin/pip", "uninstall", "--yes", "toolsoak", cwd=tmp_path)
