import contextlib

import pytest
from hypothesis import HealthCheck, settings

from support import cli
from support import vllm as rigs

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def healthy():
    """The URL of a simulator without faults."""
    with cli.simulate() as url:
        yield url


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """`vllm(version, *faults)` is that server, started once for the session, with just these faults in its model."""
    running = {}
    with contextlib.ExitStack() as stack:

        def get(version, *faults):
            if version not in running:
                running[version] = stack.enter_context(rigs.serve(version, tmp_path_factory.mktemp("vllm")))
            return running[version].plant(*faults)

        yield get
