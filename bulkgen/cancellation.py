"""Cancel checks, and waiting for blocking work in a way that can be cancelled."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")
# A cancel check is called repeatedly during a long wait, and ends the wait by raising.
CancelCheck = Callable[[], None]

CANCEL_POLL_S = 0.2


def never_cancelled() -> None:
    """Do nothing. This is the cancel check for work that cannot be cancelled."""


def run_in_background(work: Callable[[], T], check_cancelled: CancelCheck) -> T:
    """Call a function on a daemon thread, and return its result.

    This is for native code that can stall. The calling thread still handles signals, and can abandon the call.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001  (the caller raises it)
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name="bulkgen-background").start()
    return wait_for_result(future, check_cancelled)


def wait_for_result(future: Future[T], check_cancelled: CancelCheck) -> T:
    """Wait for the result of a future, and call the cancel check at intervals."""
    while not wait([future], CANCEL_POLL_S).done:
        check_cancelled()
    return future.result()
