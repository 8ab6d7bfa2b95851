"""Calls into native code that can stall, made so that the caller still hears signals and can walk away."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")
# Called again and again during a wait. It ends the wait by raising.
WhileWaiting = Callable[[], None]
POLL_S = 0.2


def keep_waiting() -> None: ...


def in_background(work: Callable[[], Result], while_waiting: WhileWaiting) -> Result:
    outcome: Future[Result] = Future()

    def carry_out() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001  (the caller raises it)
            outcome.set_exception(error)

    threading.Thread(target=carry_out, daemon=True, name="bulkgen-background").start()
    return result_of(outcome, while_waiting)


def result_of(outcome: Future[Result], while_waiting: WhileWaiting) -> Result:
    while not wait([outcome], POLL_S).done:
        while_waiting()
    return outcome.result()
