"""What toolsoak asks of the operating system."""

import contextlib
import os
import resource
import sys

#: Runs this same installation, whatever the working directory holds.
COMMAND = (sys.executable, "-P", "-m", "toolsoak")


def raise_file_limit() -> int:
    """Raises the limit on open files as far as the system lets us, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10_240, 1 << 20):  # macOS refuses a large limit even under an unlimited hard one
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if wanted > soft:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
