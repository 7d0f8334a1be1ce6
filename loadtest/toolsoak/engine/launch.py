"""Sets a run up in this process: its ports, its local workers and its signals."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

import gevent

from toolsoak.errors import UsageError
from toolsoak.metrics.exporter import Exporter
from toolsoak.plan import Plan, Settings
from toolsoak.target.access import Access

from . import processes
from .fleet import Standby
from .session import Session


class Launch:
    """Claims the ports and starts the workers before preflight, so that they load while it runs."""

    def __init__(self, settings: Settings, access: Access, top_level: int) -> None:
        self._access = access
        remote = settings.expect_workers or 0
        local = (
            settings.workers if settings.workers is not None else 0 if remote else processes.default_workers(top_level)
        )
        self._count, self._remote = local + remote, remote
        if not self._count:
            raise UsageError("--workers 0 needs --expect-workers")
        if local:
            processes.check_file_limit(-(-top_level // self._count))
        self.exporter = Exporter(settings.metrics_host, settings.metrics_port)
        self.master = processes.start_master(settings)
        self._standby = Standby(self.master)
        self._interrupt = processes.interrupt_main_greenlet()
        self._local = processes.start_local_workers(local, self.master, access)

    @contextlib.contextmanager
    def session(self, plan: Plan, path: Path, tokenizer: str | None) -> Iterator[Session]:
        session = Session(plan, path, self._access, self.master, self.exporter, tokenizer)
        session.fleet.take_over(self._standby)
        session.workers_may_come = self._workers_may_come
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup stays in force
                gevent.signal_handler(number, session.interrupt)
        self._interrupt.cancel()
        try:
            yield session
        finally:
            session.dismiss_workers()
            self.close()
            session.close()

    def wait(self, session: Session) -> None:
        session.wait_for_workers(self._count, self._local)

    def _workers_may_come(self) -> bool:
        return self._remote > 0 or any(worker.poll() is None for worker in self._local)

    def close(self) -> None:
        for worker in self._local:
            worker.kill()
            worker.wait()
