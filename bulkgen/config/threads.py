"""Runs the user's tools and checks off the event loop, on daemon threads that cannot keep the process alive."""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from bulkgen.cancellation import CancelCheck, wait_for_result

MAX_CONCURRENT_CALLS = 64


class CaughtError(NamedTuple):
    """An exception from the user's function. It is returned, because a SystemExit must not reach the event loop."""

    error: BaseException


class _Task(NamedTuple):
    function: Callable[[], Any]
    future: Future[Any]


class UserCodeExecutor:
    """A thread pool for the user's functions, which may be sync or async, and may never return.

    A thread is started whenever none is idle, so a call never waits behind a function that is stuck.
    """

    def __init__(self) -> None:
        # None in the queue makes the threads exit.
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._call_slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_lock = threading.Lock()

    async def call(self, function: Callable[[], Any], timeout_s: float) -> Any:
        """Return the function's result, or a `CaughtError` if it raises.

        Raise TimeoutError after `timeout_s`. The stuck call then no longer counts toward the limit on concurrent calls.
        """
        async with self._call_slots:
            future = self._submit(function)
            async with asyncio.timeout(timeout_s):
                result = await asyncio.wrap_future(future)
                if inspect.isawaitable(result):
                    return await asyncio.wrap_future(self._submit_awaitable(result))
                return result

    def call_blocking(self, function: Callable[[], Any], timeout_s: float, check_cancelled: CancelCheck) -> Any:
        """Do the same as `call`, for a caller that has no running event loop."""
        deadline = time.monotonic() + timeout_s

        def check_cancelled_or_timed_out() -> None:
            check_cancelled()
            if time.monotonic() > deadline:
                raise TimeoutError

        result = wait_for_result(self._submit(function), check_cancelled_or_timed_out)
        if inspect.isawaitable(result):
            return wait_for_result(self._submit_awaitable(result), check_cancelled_or_timed_out)
        return result

    def close(self) -> None:
        """Signal the threads to exit, without waiting for them."""
        self._tasks.put(None)
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put(_Task(function, future))
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._run_tasks, daemon=True, name="bulkgen-tool").start()
        return future

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            if task.future.set_running_or_notify_cancel():
                try:
                    task.future.set_result(task.function())
                except BaseException as error:  # noqa: BLE001  (the user's code can raise anything)
                    task.future.set_result(CaughtError(error))
            self._idle_threads.release()
        self._tasks.put(None)  # Pass the signal to exit on to the next thread.

    def _submit_awaitable(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """Await the result of an async function on a separate event loop.

        All of the user's async functions run on that one loop, so they can share a client and cannot block the loop
        that sends requests.
        """

        async def await_and_catch() -> Any:
            try:
                return await awaitable
            except BaseException as error:  # noqa: BLE001  (even a CancelledError may come from the user's code)
                return CaughtError(error)

        with self._loop_lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_loop, args=[self._loop], daemon=True, name="bulkgen-async").start()
        return asyncio.run_coroutine_threadsafe(await_and_catch(), self._loop)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
