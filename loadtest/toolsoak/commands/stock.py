"""A run under the stock `locust` command: Locust decides how many users there are, and each count is a stage."""

from .conduct import finish

# isort: split
import os
from collections import Counter
from pathlib import Path
from typing import Any

import gevent

from toolsoak.engine import stock
from toolsoak.engine.session import Session
from toolsoak.errors import UsageError
from toolsoak.metrics.exporter import Exporter
from toolsoak.plan import Settings, Stage
from toolsoak.report.console import open_console, say
from toolsoak.report.terminal import show_plan
from toolsoak.store.writer import choose_folder
from toolsoak.target.access import Access, parse_headers, resolve
from toolsoak.target.preflight import preflight
from toolsoak.verdict.summary import EXIT_CODES
from toolsoak.workload.catalogue import workload

from .run import learn, reference_stage

#: Not an option: Locust sends its options to every worker and shows them in its web page.
HEADERS = "TOOLSOAK_HEADERS"
_OPTIONS: dict[str, dict[str, Any]] = {
    "workload": {"default": "default", "help": "A toolsoak preset, or a file on the master"},
    "model": {"default": "", "help": "By default the one that the server lists"},
    "baseline": {"default": 100, "type": int, "help": "Requests at concurrency 1, before the users' level"},
    "api-key-env": {"default": "", "help": "The variable that holds the API key", "include_in_web_ui": False},
    "out": {"default": "", "help": "The run folder", "include_in_web_ui": False},
    "metrics-port": {"default": None, "type": int, "help": "0 for none", "include_in_web_ui": False},
    "metrics-host": {"default": "127.0.0.1", "help": "Where metrics are served", "include_in_web_ui": False},
}


def _headers() -> list[str]:
    return [line for line in os.environ.get(HEADERS, "").split("\n") if line.strip()]


class _Conductor:
    """On the master, or in the one process of a local run."""

    def __init__(self, host: stock.Host) -> None:
        self._host, self._console = host, open_console()
        self._exporter: Exporter | None = None
        self._driver: gevent.Greenlet | None = None
        self._stopping = False

    def start(self) -> None:
        self._stopping, self._driver = False, gevent.spawn(self._run)

    def stop(self) -> None:
        """Runs before Locust stops its users, so that their requests are drained and counted."""
        self._stopping, driver, self._driver = True, self._driver, None
        if driver is not None and driver is not gevent.getcurrent():
            driver.join()

    def _run(self) -> None:
        try:
            session, access = self._prepare()
        except UsageError as error:
            say(self._console, f"Error: {error}")
            self._host.fail(2)
            return
        self._drive(session)
        session.close()
        self._host.set_exit_code(EXIT_CODES[finish(session, access).verdict])

    def _prepare(self) -> tuple[Session, Access]:
        options = self._host.options
        if not self._host.url:
            raise UsageError("give the server's address as --host")
        settings = Settings(
            base_urls=[self._host.url],
            model=options.toolsoak_model or None,
            workload=[options.toolsoak_workload],
            api_key_env=options.toolsoak_api_key_env or None,
            expect_workers=1,
        )
        access = resolve(settings, _headers())
        path = choose_folder(Path(options.toolsoak_out) if options.toolsoak_out else None, "locust")
        self._exporter = self._exporter or Exporter(options.toolsoak_metrics_host, options.toolsoak_metrics_port)
        plan = preflight(settings, access, workload(settings.workload))
        plan.stages = [
            Stage(name="baseline", role="baseline", concurrency=1, requests=max(1, options.toolsoak_baseline))
        ]
        if stage := reference_stage(plan, [Stage(name="", role="ramp", concurrency=1)]):
            plan.stages.insert(0, stage)
        show_plan(self._console, plan)
        return Session(plan, path, access, self._host.runner, self._exporter), access

    def _drive(self, session: Session) -> None:
        def stopping() -> bool:
            return self._stopping

        for stage in session.plan.stages:
            if stage.role == "reference":
                learn(session, stage, stopping)
            elif not self._stopping:
                session.run(stage, stopping)
        visits: Counter[int] = Counter()
        while not self._stopping and not session.halted:
            level = self._host.settled_users()
            if not level or sum(peer.capacity or 0 for peer in session.fleet.live.values()) < level:
                gevent.sleep(0.1)
                continue
            visits[level] += 1
            name = f"users-{level}" + (f".{visits[level]}" if visits[level] > 1 else "")
            stage = Stage(name=name, role="ramp", concurrency=level, heavy=level > 1)
            session.run(stage, lambda level=level: self._stopping or self._host.target_users != level)  # type: ignore[misc]
        if not visits:
            session.incident("interrupted", "Locust stopped before its users' level was reached. Raise --run-time.")


def install(events: Any) -> None:
    def add_options(parser: Any) -> None:
        for name, spec in _OPTIONS.items():
            parser.add_argument(f"--toolsoak-{name}", env_var=f"TOOLSOAK_{name.upper().replace('-', '_')}", **spec)

    def set_up(environment: Any, **_: Any) -> None:
        host = stock.Host(environment)
        host.join(parse_headers(_headers()))
        if host.conducts:
            conductor = _Conductor(host)
            events.test_start.add_listener(lambda **_: conductor.start())
            events.test_stopping.add_listener(lambda **_: conductor.stop())

    events.init_command_line_parser.add_listener(add_options)
    events.init.add_listener(set_up)
