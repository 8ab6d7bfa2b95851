"""Connects to a Ray cluster.

Unlike `pool`, this module can be imported without Ray, so that it can report that Ray is not installed.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from bulkgen.cancellation import run_in_background
from bulkgen.config.variables import require_expanded
from bulkgen.errors import JobError
from bulkgen.runtime import Interrupts
from bulkgen.text import shorten

CONNECT_TIMEOUT_S = 20
NOT_INSTALLED = "Ray is not installed. Install bulkgen with its ray extra."


def require_ray(address: str) -> None:
    """Raise JobError for the mistakes that can be found without connecting."""
    require_expanded(address)
    if address == "local":
        raise JobError(
            "The ray setting needs a cluster that is already running. Start one with `ray start --head`, and pass "
            '"auto".'
        )
    if find_spec("ray") is None:
        raise JobError(NOT_INSTALLED)


@contextmanager
def connect_to_cluster(address: str, interrupts: Interrupts) -> Iterator[None]:
    """Connect to a running Ray cluster, and disconnect afterwards unless the host program was already connected."""
    require_ray(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray's signal handlers would not wait for replies. It installs none if this is set and it starts on another thread.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    try:
        import ray
    except ImportError:
        raise JobError(NOT_INSTALLED) from None
    if ray.is_initialized():
        yield
        return
    give_up_at = time.monotonic() + CONNECT_TIMEOUT_S

    def check_cancelled() -> None:
        interrupts.raise_if_interrupted()
        if time.monotonic() > give_up_at:
            advice = "Check the address, and that its head is running."
            raise TimeoutError(f"it did not answer in {CONNECT_TIMEOUT_S} s. {advice}")

    try:
        run_in_background(lambda: ray.init(address, log_to_driver=False, logging_level=logging.ERROR), check_cancelled)
    except (OSError, ValueError, RuntimeError) as error:
        raise JobError(f'Cannot join the Ray cluster at "{address}": {shorten(str(error), 300)}') from None
    try:
        yield
    finally:
        ray.shutdown()
