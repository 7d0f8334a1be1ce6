"""The process of a stock `locust` command, as toolsoak sees it."""

from typing import Any

import gevent
from locust.env import Environment
from locust.runners import STATE_RUNNING, MasterRunner, Runner, WorkerRunner

from . import protocol
from .processes import own_access
from .worker import Worker


class Host:
    def __init__(self, environment: Environment) -> None:
        assert environment.runner is not None
        self._environment = environment
        self.runner: Runner = environment.runner
        self.conducts = not isinstance(self.runner, WorkerRunner)

    @property
    def options(self) -> Any:
        return self._environment.parsed_options

    @property
    def url(self) -> str | None:
        return self._environment.host

    @property
    def target_users(self) -> int:
        return int(self.runner.target_user_count or 0)

    def settled_users(self) -> int:
        """The number of users; 0 while Locust is still starting or stopping some."""
        return self.target_users if self.runner.state == STATE_RUNNING else 0

    def join(self, headers: dict[str, str]) -> None:
        """Workers report from the start, and get no orders until a test runs."""
        if self.conducts:
            self.runner.register_message(protocol.REPORT, lambda **_: None)
        if not isinstance(self.runner, MasterRunner):
            Worker(self._environment, own_access(headers, ""), own_users=False)

    def set_exit_code(self, code: int) -> None:
        self._environment.process_exit_code = code

    def fail(self, code: int) -> None:
        self.set_exit_code(code)
        gevent.spawn(self.runner.quit if self.options.headless else self.runner.stop)
