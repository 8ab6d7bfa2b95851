"""The loop's work in progress. Work that is added starts only after the next commit, which it may rest on."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Tasks:
    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[None]] = set()
        self._added: list[Coroutine[Any, Any, None]] = []
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    def __bool__(self) -> bool:
        return bool(self._running or self._added)

    def add(self, work: Coroutine[Any, Any, None]) -> None:
        self._added.append(work)

    def start_added(self) -> None:
        added, self._added = self._added, []
        for work in added:
            task = asyncio.create_task(work)
            self._running.add(task)
            task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self.wake()
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    async def rest(self, most_s: float) -> None:
        """Until something calls `wake`, as a task does when it ends."""
        timer = asyncio.get_running_loop().call_later(most_s, self.wake)
        await self._woken.wait()
        self._woken.clear()
        timer.cancel()

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self.drop_added()

    def drop_added(self) -> None:
        while self._added:
            self._added.pop().close()
