"""The load engine, and the only package that imports Locust.

Importing Locust patches the interpreter for gevent, which must happen before anything imports `ssl`.
So a command that sends load imports this package first, and no other command imports it at all.
"""

import logging

import locust  # noqa: F401

logging.getLogger("locust").addHandler(logging.NullHandler())
