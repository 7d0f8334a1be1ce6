"""What the simulator and the proxy share: listening until a signal comes."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from toolsoak.errors import UsageError
from toolsoak.system import raise_file_limit


@asynccontextmanager
async def listening(app: web.Application, host: str, port: int, **options: Any) -> AsyncIterator[str]:
    """Serves the application and gives its URL. Port 0 takes a free one."""
    raise_file_limit()
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1, **options)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=8192).start()
        except OSError as error:
            raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def stop_signal() -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()
