"""Runs the user's functions away from the event loop, on threads that cannot keep the process alive."""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from bulkgen.runtime import CancelCheck, result_of

MAX_THREADS = 64


class Work(NamedTuple):
    function: Callable[[], Any]
    outcome: Future[Any]


class Raised:
    """What the user's function raised, as a value, since a SystemExit must not reach the event loop."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Threads:
    """Work never waits behind a stuck function: a thread is started whenever none is idle."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._slots = asyncio.Semaphore(MAX_THREADS)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    async def call(self, function: Callable[[], Any], timeout_s: float) -> Any:
        """The function's result or `Raised`. Raises TimeoutError, and then a stuck thread gives up its slot."""
        async with self._slots:
            outcome = self.start(function)
            async with asyncio.timeout(timeout_s):
                result = await asyncio.wrap_future(outcome)
                return await asyncio.wrap_future(self._finish(result)) if inspect.isawaitable(result) else result

    def wait(self, function: Callable[[], Any], timeout_s: float, check_cancelled: CancelCheck) -> Any:
        """`call`, for where no loop is running."""
        give_up_at = time.monotonic() + timeout_s

        def watch() -> None:
            check_cancelled()
            if time.monotonic() > give_up_at:
                raise TimeoutError

        result = result_of(self.start(function), watch)
        return result_of(self._finish(result), watch) if inspect.isawaitable(result) else result

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._work.put(Work(function, outcome))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, daemon=True, name="bulkgen-tool").start()
        return outcome

    def _serve(self) -> None:
        while work := self._work.get():
            if work.outcome.set_running_or_notify_cancel():
                try:
                    work.outcome.set_result(work.function())
                except BaseException as error:  # noqa: BLE001  (the user's code can raise anything)
                    work.outcome.set_result(Raised(error))
            self._idle.release()
        self._work.put(None)  # for the next thread

    def _finish(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """Async functions share one loop of their own, so that they can share a client, and not block ours."""

        async def guarded() -> Any:
            try:
                return await awaitable
            except BaseException as error:  # noqa: BLE001  (even a CancelledError may be the user's own)
                return Raised(error)

        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_loop, args=[self._loop], daemon=True, name="bulkgen-async").start()
        return asyncio.run_coroutine_threadsafe(guarded(), self._loop)

    def close(self) -> None:
        self._work.put(None)
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
