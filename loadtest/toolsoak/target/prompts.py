"""The rendered prompts of a run's examples, decoded while the server is still there to ask."""

import contextlib
import re
from pathlib import Path

import msgspec

from toolsoak.plan import Plan
from toolsoak_validators import Exchange

from .access import Access
from .client import Client
from .tokenizer import Decode

_FILE = "prompts.json"
_IDS = re.compile(r'"prompt_token_ids":\s*(\[[\d,\s]+\])')


def save_prompts(folder: Path, plan: Plan, access: Access, decode: Decode | None, exchanges: list[Exchange]) -> None:
    """A prompt that cannot be had is left out; a bundle then marks it missing."""
    prompts, servers = {}, {stage.name: stage.server for stage in plan.stages}
    with contextlib.suppress(OSError):
        for exchange in exchanges:
            if exchange.response and (match := _IDS.search(exchange.response.body)):
                server = plan.servers[servers.get(exchange.context["stage"]) or 0]
                with contextlib.closing(Client(server.api, access)) as client:
                    try:
                        ids = msgspec.json.decode(match[1])
                        text = decode(ids) if decode else client.detokenize(server, ids)
                    except (ValueError, TypeError, OverflowError):
                        continue
                if text is None:
                    break
                prompts[str(exchange.id)] = access.scrub(text, error=False)
        if prompts:
            (folder / _FILE).write_bytes(msgspec.json.encode(prompts))


def load_prompts(folder: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=dict[str, str])
    except (OSError, ValueError):
        return {}
