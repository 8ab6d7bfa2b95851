"""Times requests out with one timer. A timer for each, as aiohttp keeps, takes a twentieth of a row's CPU."""

import asyncio
from typing import Any


class Deadlines:
    """Cancels a task that outlasts `seconds`. All get the same time, so the oldest is always the next due."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._loop = seconds, asyncio.get_running_loop()
        self._due_at: dict[asyncio.Task[Any], float] = {}
        self._expired: set[asyncio.Task[Any]] = set()
        self._timer = self._loop.call_later(seconds, self._expire)

    def close(self) -> None:
        self._timer.cancel()

    def start(self) -> asyncio.Task[Any]:
        task = asyncio.current_task(self._loop)
        assert task
        self._due_at[task] = self._loop.time() + self._seconds
        return task

    def end(self, task: asyncio.Task[Any]) -> None:
        if self._due_at.pop(task, None) is None:
            self._expired.remove(task)
            task.uncancel()

    @property
    def has_expired(self) -> bool:
        """Tells the current task's timeout from any other cancellation."""
        return asyncio.current_task(self._loop) in self._expired

    def _expire(self) -> None:
        now = self._loop.time()
        for task in [task for task, due_at in self._due_at.items() if due_at <= now]:
            del self._due_at[task]
            self._expired.add(task)
            task.cancel()
        self._timer = self._loop.call_at(next(iter(self._due_at.values()), now + self._seconds), self._expire)
