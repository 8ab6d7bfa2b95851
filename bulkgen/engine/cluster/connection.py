"""Joins a running Ray cluster, and leaves the process as it was."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bulkgen.core.errors import JobError
from bulkgen.core.text import shorten


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address == "local":
        raise JobError('ray joins a cluster that is running. Start one with `ray start --head`, and pass "auto".')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise JobError("Ray is not installed. Install bulkgen with its ray extra.") from None
    if ray.is_initialized():  # the host program's own connection
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise JobError(f'Cannot join the Ray cluster at "{address}": {shorten(str(error), 300)}') from None
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():  # Ray's own would exit without waiting for replies
            signal.signal(number, handler)
    try:
        yield
    finally:
        ray.shutdown()
