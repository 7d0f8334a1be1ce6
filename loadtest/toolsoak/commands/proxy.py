"""`toolsoak proxy`."""

import asyncio
import contextlib
import re
import time
from pathlib import Path
from urllib.parse import urlsplit

from toolsoak.plan import Settings
from toolsoak.proxy.recorder import RECORDING, Recorder
from toolsoak.proxy.relay import Relay
from toolsoak.report.console import open_console, say
from toolsoak.serving import listening, stop_signal
from toolsoak.store.records import Incident
from toolsoak.store.writer import FLUSH_SECONDS, choose_folder
from toolsoak.target.access import Access
from toolsoak.verdict.summary import Summary
from toolsoak_validators import Exchange, Judgement

from .report import conclude

_VERSIONED = re.compile(r"/v\d\w*(/|$)")  # such as /v1 or /api/v3


def proxy(settings: Settings, access: Access, out: Path | None, host: str, port: int) -> Summary:
    path = choose_folder(out, "proxy")
    asyncio.run(_serve(settings, access, path, host, port))
    summary, _ = conclude(path, strict=False)
    if (path / RECORDING).exists():
        say(
            open_console(),
            f"Load the server with this traffic: toolsoak run --workload {path / RECORDING} --base-url …",
        )
    return summary


async def _serve(settings: Settings, access: Access, path: Path, host: str, port: int) -> None:
    console, given = open_console(), settings.base_urls[0]
    api = given if _VERSIONED.search(urlsplit(given).path) else f"{given}/v1"

    def tell(exchange: Exchange, judgement: Judgement) -> None:
        if judgement.findings:
            first = judgement.findings[0]
            say(console, f"{exchange.id}: {judgement.outcome}: {first.symptom} [{first.boundary}]", "red")

    relay, stop = Relay(api, access), asyncio.ensure_future(stop_signal())
    async with relay.session, listening(relay.application(), host, port, auto_decompress=False) as url:
        recorder = relay.recorder = Recorder(path, api, settings, access)
        recorder.on_judged, full = tell, False
        say(console, f"Ctrl-C writes the summary to {path}. Point the agent at {url}/v1")
        while not (await asyncio.wait([stop], timeout=FLUSH_SECONDS))[0]:
            try:
                await asyncio.to_thread(recorder.writer.flush)
            except OSError as error:  # the agent's traffic goes on all the same
                recorder.writer.make_room()
                if not full:
                    full, text = True, f"{path} cannot be written ({error.strerror}), so exchanges are missing."
                    recorder.writer.add_event(Incident(time.time(), "disk-full", text))
                    say(console, text, "yellow")
    with contextlib.suppress(OSError):
        recorder.close()
