"""Locust runners in this process, and worker processes on this machine."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

import gevent
from gevent.socket import wait_read
from locust.env import Environment
from locust.runners import MasterRunner

from toolsoak.errors import UsageError
from toolsoak.plan import Settings
from toolsoak.system import COMMAND, cores, raise_file_limit
from toolsoak.target.access import Access, key_header

from . import protocol
from .worker import ToolsoakUser, Worker

STREAMS_PER_WORKER = 1024
#: Hands a local worker the secrets of the command line, which never travel over Locust's port.
_SECRETS = "TOOLSOAK_WORKER_SECRETS"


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
    host = settings.master_bind_host
    port = settings.master_port or (protocol.DEFAULT_PORT if settings.expect_workers else 0)
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UsageError(f"the master cannot listen on {host}:{port}: {error.strerror}. Try --master-port.") from None
    return Environment(user_classes=[ToolsoakUser]).create_master_runner(host, port)


def start_local_workers(count: int, master: MasterRunner, access: Access) -> list[subprocess.Popen[bytes]]:
    host = "127.0.0.1" if master.master_bind_host in ("0.0.0.0", "::") else master.master_bind_host
    command = [*COMMAND, "worker", "--master-host", host, "--master-port", str(master.server.port)]
    environment = os.environ | {_SECRETS: json.dumps([access.headers, access.query])}
    # In a session of their own, Ctrl-C reaches only the master. They end when their standard input does.
    return [
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True) for _ in range(count)
    ]


def own_access(headers: dict[str, str], query: str) -> Callable[[Settings], Access]:
    """A remote worker's secrets come from its own environment and command line."""

    def access(settings: Settings) -> Access:
        if missing := [name for name in settings.header_names if name not in headers]:
            raise UsageError(f"the run sends the header {missing[0]}; give this worker its value with --header")
        if settings.has_query and not query:
            raise UsageError("the run's URL has a query; give it to this worker with --query")
        return Access(headers | key_header(settings.api_key_env), query, settings.ca_pem)

    return access


def run_worker(host: str, port: int, headers: dict[str, str], query: str) -> None:
    """Works until the master says to leave. Raises UsageError if it is refused or the master is gone."""
    access = own_access(headers, query)
    if given := os.environ.pop(_SECRETS, None):
        headers, query = json.loads(given)
        gevent.spawn(_end_with_parent)

        def access(settings: Settings) -> Access:
            return Access(headers, query, settings.ca_pem)

    environment = Environment(user_classes=[ToolsoakUser])
    try:
        runner = environment.create_worker_runner(host, port)
    except ConnectionError:
        raise UsageError(f"no master answered at {host}:{port}; check its --master-bind-host") from None
    worker = Worker(environment, access, own_users=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        gevent.signal_handler(number, worker.gone.set)
    worker.gone.wait()
    runner.client.close(linger=0)
    if worker.problem:
        raise UsageError(worker.problem)


def _end_with_parent() -> None:
    wait_read(sys.stdin.fileno())
    os._exit(0)
