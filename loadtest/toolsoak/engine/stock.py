"""The process of a stock `locust` command, as toolsoak sees it."""

from typing import Any

import gevent
from locust.env import Environment
from locust.runners import STATE_RUNNING, MasterRunner, Runner, WorkerRunner

from .fleet import Standby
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

    def join(self) -> None:
        """Workers report from the start, and get no stage until a test runs."""
        if self.conducts:
            self.stand_by()
        if not isinstance(self.runner, MasterRunner):
            Worker(self._environment, own_access({}, ""), own_users=False)

    def stand_by(self) -> None:
        self.standby = Standby(self.runner)

    def set_exit_code(self, code: int) -> None:
        self._environment.process_exit_code = code

    def end_test(self) -> None:
        gevent.spawn(self.runner.quit if self.options.headless else self.runner.stop)
