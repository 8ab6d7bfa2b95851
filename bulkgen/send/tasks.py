"""The scheduler's asyncio tasks, each of which starts only after the journal's next commit."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class TaskQueue:
    """The requests, tool calls and validations in progress.

    A coroutine does not start when it is added. The caller first commits the journal, so that the records which the
    coroutine depends on are durable, and then calls `start_pending`.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[None]] = set()
        self._pending: list[Coroutine[Any, Any, None]] = []
        self._wakeup = asyncio.Event()
        self.wake = self._wakeup.set

    def __bool__(self) -> bool:
        return bool(self._running or self._pending)

    def add(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._pending.append(coroutine)

    def start_pending(self) -> None:
        pending = self._pending
        self._pending = []
        loop = asyncio.get_running_loop()
        for coroutine in pending:
            task = loop.create_task(coroutine)
            self._running.add(task)
            task.add_done_callback(self._on_done)

    def discard_pending(self) -> None:
        while self._pending:
            self._pending.pop().close()

    async def wait(self, timeout_s: float) -> None:
        """Wait until a task ends, `wake` is called or the timeout passes."""
        timer = asyncio.get_running_loop().call_later(timeout_s, self.wake)
        await self._wakeup.wait()
        self._wakeup.clear()
        timer.cancel()

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self.discard_pending()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self.wake()
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)
