"""toolsoak's user for the stock `locust` command. See docs/distributed.md.

locust -f locustfile.py --host http://localhost:8000 --headless --users 64 --spawn-rate 64 --run-time 10m
"""

import locust

from toolsoak.commands.stock import install
from toolsoak.engine.worker import ToolsoakUser

install(locust.events)

__all__ = ["ToolsoakUser"]
