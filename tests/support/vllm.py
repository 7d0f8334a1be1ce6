"""The real `vllm serve` with a scripted model, as built by tests/rig/setup.sh."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx

from .cli import free_port, started, wait_for
from .needs import ROOT, require

HOME = Path(os.environ.get("RIG_HOME", Path.home() / ".cache" / "toolsoak-rig"))


@dataclass
class Rig:
    url: str
    tokenizer: Path
    faults: Path

    def plant(self, *faults):
        """Gives the model these `toolsoak simulate --fault` values. With none, it is healthy."""
        self.faults.write_text("\n".join(faults))
        return self


@contextlib.contextmanager
def serve(version, folder):
    model = HOME / version / "model"
    require(model.is_dir(), f"vLLM {version} is not built; run: bash tests/rig/setup.sh {version}")
    port, log = free_port(), folder / "vllm.log"
    rig = Rig(f"http://127.0.0.1:{port}", model / "tokenizer.json", folder / "faults").plant()
    options = ["--version", version, "--port", port, "--faults", rig.faults, "--tokens-per-step", 4]
    with log.open("w") as out, started([sys.executable, ROOT / "tests/rig/serve.py", *options], stdout=out) as server:

        def ready():
            assert server.poll() is None, log.read_text()[-4000:]
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{rig.url}/health", trust_env=False).is_success

        wait_for(ready, 600)
        yield rig
