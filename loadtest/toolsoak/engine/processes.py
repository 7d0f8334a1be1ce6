"""Locust runners in this process, and worker processes on this machine."""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

import gevent
import locust.runners
from gevent.socket import wait_read
from locust.env import Environment
from locust.runners import MasterRunner

from toolsoak.errors import UsageError
from toolsoak.plan import Plan, Settings
from toolsoak.system import COMMAND, cores, raise_file_limit
from toolsoak.target.access import (
    HEADERS_VARIABLE,
    QUERY_VARIABLE,
    Access,
    key_header,
    parse_query,
    secrets_of_environment,
)

from . import protocol
from .worker import ToolsoakUser, Worker

STREAMS_PER_WORKER = 1024
#: Hands a local worker the secrets of the command line, which never travel over Locust's port.
_SECRETS = "TOOLSOAK_WORKER_SECRETS"
_HOST = re.compile(r"[A-Za-z0-9][\w.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*", re.ASCII)
_SETTLE_SECONDS = 5


def default_workers(top_level: int) -> int:
    """One for each 1,024 streams, leaving a core for the master."""
    return max(1, min(-(-top_level // STREAMS_PER_WORKER), cores() - 1))


def check_file_limit(streams: int) -> None:
    """A stream needs a connection, and may need another for its raw text."""
    needed, limit = 2 * streams + 100, raise_file_limit()
    if limit < needed:
        raise UsageError(
            f"{streams} streams in one worker need {needed} open files, and the limit is {limit}. "
            "Raise it (ulimit -Hn) or use more --workers."
        )


def start_master(settings: Settings) -> MasterRunner:
    host, port = settings.master_bind_host.strip("[]").replace("*", "0.0.0.0"), settings.master_port
    if port is None:
        port = protocol.DEFAULT_PORT if settings.expect_workers else 0
    if not _HOST.fullmatch(host):
        raise UsageError("--master-bind-host must be an address of this machine, like 10.0.0.5, or 0.0.0.0 for all")
    raise_file_limit()
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            address = trial.getsockname()[0]  # ZeroMQ binds to no name
    except (OSError, UnicodeError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"the master cannot listen on {host}:{port}: {reason}. Check --master-bind-host and --master-port."
        ) from None
    return Environment(user_classes=[ToolsoakUser]).create_master_runner(address, port)


def start_local_workers(count: int, master: MasterRunner, access: Access) -> list[subprocess.Popen[bytes]]:
    host = "127.0.0.1" if master.master_bind_host in ("0.0.0.0", "::") else master.master_bind_host
    command = [*COMMAND, "worker", "--master-host", host, "--master-port", str(master.server.port)]
    environment = os.environ | {_SECRETS: json.dumps([access.headers, access.query])}
    # In a session of their own, Ctrl-C reaches only the master. They end when their standard input does.
    return [
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True) for _ in range(count)
    ]


def own_access(headers: dict[str, str], query: str) -> Callable[[Plan], Access]:
    """A remote worker's secrets come from its own environment and command line."""
    given = secrets_of_environment()
    headers, query = given.headers | headers, parse_query(query) or given.query

    def access(plan: Plan) -> Access:
        settings = plan.settings
        if missing := [name for name in settings.header_names if name not in headers]:
            raise UsageError(f"the run sends the header {missing[0]}; give this worker its value in {HEADERS_VARIABLE}")
        if settings.has_query and not query:
            raise UsageError(f"the run's URL has a query; give it to this worker in {QUERY_VARIABLE}")
        top = max((stage.concurrency for stage in plan.stages), default=1)
        check_file_limit(-(-top // ((settings.workers or 0) + (settings.expect_workers or 1))))
        own = Access(headers | key_header(settings.api_key_env), query, settings.ca_pem)
        _check_reach(plan, own)
        return own

    return access


def _check_reach(plan: Plan, access: Access) -> None:
    """Preflight ran on the master. A route or key that only this machine lacks must not count against the server."""
    from toolsoak.target.client import Client  # local workers never need httpx
    from toolsoak.target.discovery import refusal

    for server in plan.servers:
        with contextlib.closing(Client(server.api, access)) as client:
            if error := refusal(client.call(f"{server.api}/models"), server.api, plan.settings):
                raise error


def interrupt_main_greenlet() -> gevent.signal_handler:
    """Left alone, Ctrl-C is raised in whichever greenlet runs, and some of Locust's swallow it."""
    hub = gevent.get_hub()
    return gevent.signal_handler(signal.SIGINT, hub.loop.run_callback, hub.parent.throw, KeyboardInterrupt)


def run_worker(host: str, port: int, headers: dict[str, str], query: str) -> None:
    """Works until the master says to leave. Raises UsageError if it is refused or the master is gone."""
    if not _HOST.fullmatch(host := host.strip("[]")):
        raise UsageError("--master-host must be a host name or address alone; the port goes in --master-port")
    if given := os.environ.pop(_SECRETS, None):
        headers, query = json.loads(given)
        gevent.spawn(_end_with_parent)

        def access(plan: Plan) -> Access:
            return Access(headers, query, plan.settings.ca_pem)
    else:
        access = _announcing(own_access(headers, query))  # type: ignore[assignment]
        print(f"Waiting for the master at {host}:{port}.", flush=True)

    # Locust would quit after a freeze or a step of the wall clock. The worker notices a dead master by itself.
    locust.runners.MASTER_HEARTBEAT_TIMEOUT = math.inf  # type: ignore[assignment]
    environment = Environment(user_classes=[ToolsoakUser])
    early = gevent.signal_handler(signal.SIGINT, os._exit, 0)
    try:
        runner = environment.create_worker_runner(host, port)
    except ConnectionError:
        raise UsageError(f"no master answered at {host}:{port}; check its --master-bind-host") from None
    worker = Worker(environment, access, own_users=True)

    def stop() -> None:
        worker.stop()
        gevent.spawn_later(_SETTLE_SECONDS, worker.gone.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        gevent.signal_handler(number, stop)
    early.cancel()
    worker.gone.wait()
    runner.greenlet.kill()
    runner.client.close(linger=0)
    if worker.problem:
        raise UsageError(worker.problem)


def _announcing(access: Callable[[Plan], Access]) -> Callable[[Plan], Access]:
    def announced(plan: Plan) -> Access:
        own = access(plan)
        print(f"Joined run {plan.run_id}.", flush=True)
        return own

    return announced


def _end_with_parent() -> None:
    wait_read(sys.stdin.fileno())
    os._exit(0)
