"""Joins a running Ray cluster, and leaves the process as it was."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bulkgen.errors import JobError
from bulkgen.events import Interrupts
from bulkgen.storage.background import in_background
from bulkgen.text import shorten

JOIN_S = 20


@contextmanager
def connected(address: str, interrupts: Interrupts) -> Iterator[None]:
    if address == "local":
        raise JobError('ray joins a cluster that is running. Start one with `ray start --head`, and pass "auto".')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # With this, and started off the main thread, Ray sets no signal handlers. Its own would not wait for replies.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    try:
        import ray
    except ImportError:
        raise JobError("Ray is not installed. Install bulkgen with its ray extra.") from None
    if ray.is_initialized():  # the host program's own connection
        yield
        return
    give_up_at = time.monotonic() + JOIN_S

    def while_waiting() -> None:
        interrupts.raise_if_any()
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"it did not answer in {JOIN_S} s. Check the address, and that its head is running.")

    try:
        in_background(lambda: ray.init(address, log_to_driver=False, logging_level=logging.ERROR), while_waiting)
    except (OSError, ValueError, RuntimeError) as error:
        raise JobError(f'Cannot join the Ray cluster at "{address}": {shorten(str(error), 300)}') from None
    try:
        yield
    finally:
        ray.shutdown()
