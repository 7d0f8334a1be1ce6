"""A run under the stock `locust` command: Locust decides how many users there are, and each count is a stage."""

from .conduct import finish, showing

# isort: split
import logging
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gevent

from toolsoak.engine import stock
from toolsoak.engine.session import Session
from toolsoak.errors import UsageError
from toolsoak.metrics.exporter import Exporter
from toolsoak.plan import Settings, Stage
from toolsoak.report.console import open_console
from toolsoak.report.terminal import show_plan
from toolsoak.store.writer import choose_folder
from toolsoak.target.access import HEADERS_VARIABLE, QUERY_VARIABLE, Access, resolve, secrets_of_environment
from toolsoak.target.preflight import preflight
from toolsoak.text import parse_duration, visible
from toolsoak.verdict.summary import EXIT_CODES
from toolsoak.workload.catalogue import workload

from .run import learn, reference_stage

#: Locust sends its options to every worker, so none holds a secret. The web page can change only those it shows.
_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"default": "", "help": "By default the one that the server lists", "include_in_web_ui": True},
    "baseline": {"default": 100, "type": int, "help": "Requests at concurrency 1, first", "include_in_web_ui": True},
    "workload": {"default": "default", "help": "A toolsoak preset, or a file on the master"},
    "timeout": {"default": "300s", "help": "Longest wait for the next event"},
    "replica-header": {"default": "", "help": "A response header that names the replica"},
    "api-key-env": {"default": "", "help": "The variable that holds the API key"},
    "out": {"default": "", "help": "The run folder"},
    "metrics-port": {"default": None, "type": int, "help": "0 for none"},
    "metrics-host": {"default": "127.0.0.1", "help": "Where metrics are served"},
}
_BRIEFING_SECONDS = 5
_UNUSABLE, _INCONCLUSIVE = 2, EXIT_CODES["inconclusive"]


def _complain(error: UsageError) -> None:
    logging.getLogger("toolsoak").error(visible(str(error)))  # the web page shows the log too


def _refuse_secrets_in(url: str) -> None:
    if "@" in url or "?" in url:
        raise UsageError(
            "Locust shows --host to every worker and in its reports, so it may hold no credentials or query. "
            f"Use --toolsoak-api-key-env, {HEADERS_VARIABLE} or {QUERY_VARIABLE}."
        )


class _Conductor:
    """On the master, or in the one process of a local run."""

    def __init__(self, host: stock.Host) -> None:
        self._host, self._console = host, open_console()
        self._console.is_interactive = False  # a table that redraws would fight Locust's own output
        self._given = SimpleNamespace(**vars(host.options))  # on the command line
        self._exporter: Exporter | None = None
        self._driver: gevent.Greenlet | None = None
        self._session: Session | None = None
        self._stopping, self._tests = False, 0

    def start(self) -> None:
        if self._driver is None or self._driver.ready():
            self._host.set_exit_code(_INCONCLUSIVE)  # until there is a verdict
            self._stopping, self._driver = False, gevent.spawn(self._run)

    def stop(self) -> None:
        """Runs before Locust stops its users, so that their requests are drained and counted."""
        self._stopping = True
        if self._driver is not None and self._driver is not gevent.getcurrent():
            self._driver.join()

    def quit(self) -> None:
        """Without --run-time, Ctrl-C is how a test ends. With it, the test was cut short."""
        if self._session and not self._stopping and self._host.options.run_time:
            self._session.interrupt()
        self.stop()

    def _run(self) -> None:
        try:
            session, access = self._prepare()
        except UsageError as error:
            _complain(error)
            self._host.set_exit_code(_UNUSABLE)
        else:
            self._session = session
            session.fleet.take_over(self._host.standby)
            try:
                with showing(self._console, session):
                    self._drive(session)
            finally:
                self._session = None
                self._host.stand_by()
                session.close()
            self._host.set_exit_code(EXIT_CODES[finish(session, access).verdict])
        finally:
            if not self._stopping:
                self._host.end_test()

    def _settings(self) -> tuple[Settings, Access]:
        given, url, secrets = self._given, self._host.url, secrets_of_environment()
        if not url:
            raise UsageError("give the server's address as --host")
        _refuse_secrets_in(url)
        if url != given.host and (given.toolsoak_api_key_env or secrets.headers or secrets.query):
            raise UsageError("a key, headers or a query go only to the --host of the command line")
        try:
            timeout = parse_duration(given.toolsoak_timeout)
        except ValueError as error:
            raise UsageError(f"--toolsoak-timeout: {error}") from None
        if not timeout or self._host.options.toolsoak_baseline < 1:
            raise UsageError("--toolsoak-timeout and --toolsoak-baseline must be above zero")
        settings = Settings(
            base_urls=[f"{url}?{secrets.query}"],
            model=self._host.options.toolsoak_model or None,
            workload=[given.toolsoak_workload],
            timeout=timeout,
            replica_header=given.toolsoak_replica_header or None,
            api_key_env=given.toolsoak_api_key_env or None,
        )
        return settings, resolve(settings, map("=".join, secrets.headers.items()))

    def _prepare(self) -> tuple[Session, Access]:
        given, (settings, access) = self._given, self._settings()
        again = f"-{self._tests + 1}" if self._tests else ""  # the web page can start one test after another
        path = choose_folder(Path(f"{Path(given.toolsoak_out)}{again}") if given.toolsoak_out else None, "locust")
        self._exporter = self._exporter or Exporter(given.toolsoak_metrics_host, given.toolsoak_metrics_port)
        plan = preflight(settings, access, workload(settings.workload))
        size = self._host.options.toolsoak_baseline
        plan.stages = [Stage(name="baseline", role="baseline", concurrency=1, requests=size)]
        if stage := reference_stage(plan, [Stage(name="", role="ramp", concurrency=1)]):
            plan.stages.insert(0, stage)
        show_plan(self._console, plan)
        self._tests += 1
        return Session(plan, path, access, self._host.runner, self._exporter), access

    def _drive(self, session: Session) -> None:
        def stopping() -> bool:
            return self._stopping

        session.await_briefing(len(self._host.standby.nodes), _BRIEFING_SECONDS)
        for stage in session.plan.stages:
            if stage.role == "reference":
                learn(session, stage, stopping)
            elif not self._stopping:
                session.run(stage, stopping)
        visits: Counter[int] = Counter()
        while not self._stopping and not session.halted:
            level = self._host.settled_users()
            if not level or sum(peer.capacity or 0 for peer in session.fleet.live.values()) < level:
                session.pause()
                continue
            visits[level] += 1
            name = f"users-{level}" + (f".{visits[level]}" if visits[level] > 1 else "")
            stage = Stage(name=name, role="ramp", concurrency=level, heavy=level > 1)
            session.run(stage, lambda level=level: self._stopping or self._host.target_users != level)  # type: ignore[misc]
        if not visits and not session.halted:
            session.incident("interrupted", "Locust stopped before its users' level was reached. Raise --run-time.")


def install(events: Any) -> None:
    def add_options(parser: Any) -> None:
        parser.set_defaults(master_bind_host="127.0.0.1", web_host="127.0.0.1")  # neither port has a password
        for name, spec in _OPTIONS.items():
            variable = f"TOOLSOAK_{name.upper().replace('-', '_')}"
            parser.add_argument(f"--toolsoak-{name}", env_var=variable, **{"include_in_web_ui": False} | spec)

    def set_up(environment: Any, **_: Any) -> None:
        host = stock.Host(environment)
        try:
            _refuse_secrets_in(host.url or "")
            host.join()
        except UsageError as error:
            _complain(error)
            sys.exit(_UNUSABLE)
        if host.conducts:
            conductor = _Conductor(host)
            events.test_start.add_listener(lambda **_: conductor.start())
            events.test_stopping.add_listener(lambda **_: conductor.stop())
            events.quitting.add_listener(lambda **_: conductor.quit())

    events.init_command_line_parser.add_listener(add_options)
    events.init.add_listener(set_up)
