"""A worker made of Ray actors. It only carries work to them and results back: the driver decides everything."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError

from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RunError
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.records import Json
from bulkgen.runtime import Interrupts, Observer, Stop, in_background
from bulkgen.send.ray.actor import CodeBundle, Order, RayActor
from bulkgen.send.stops import Obstacle
from bulkgen.text import shorten
from bulkgen.validation.pipeline import ValidationResult

# A call costs the driver half a millisecond, so each actor gets one for all that gathers in this time.
CHUNK_S = 0.01
# An actor is given up after this much silence on top of tool_timeout, since a tool can hold its whole process.
SILENCE_S = 30.0
START_S = 120.0
MAX_LOSSES = 3


class _LostError(Exception):
    pass


class _Link:
    """One living actor, with the work that is on its way there or being done."""

    def __init__(self) -> None:
        self.orders: list[Order] = []
        self.awaited: dict[int, asyncio.Future[Any]] = {}


class RayPool:
    def __init__(self, config: JobConfig, credentials: list[Credentials], observer: Observer) -> None:
        self.size = config.cluster.workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._setup, self._observer = (CodeBundle.of(config), credentials), observer
        self._silence_s = SILENCE_S + config.validation.tool_timeout
        self._station: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(RayActor)
        self._links: list[_Link] = []
        self._numbers = count()
        self._failure: BaseException | None = None
        self._tasks = [asyncio.create_task(self._keep_one_actor()) for _ in range(self.size)]

    async def ready(self, interrupts: Interrupts) -> None:
        give_up_at = time.monotonic() + START_S
        while not self._links and not interrupts.count:
            if self._failure or time.monotonic() > give_up_at:
                cause = self._failure or "Check that the cluster has a free CPU."
                raise JobError(f"No Ray actor could start. {cause}")
            await asyncio.sleep(CHUNK_S)

    def obstacle(self) -> Obstacle | None:
        if self._links:
            return None
        advice = self._failure or "Check the cluster, and run again."
        return Obstacle("the cluster", Stop("outage", f"Every Ray actor is lost. {advice}"))

    async def send(self, place: int, body: bytes) -> Reply:
        if not self._links:  # to wait here would let requests pile up, and then leave together above any limit
            return Reply(Fault(FaultKind.TRANSIENT, "interrupted", "No Ray actor was left to send it."))
        try:
            reply: Reply = await self._order("send", place, body)
        except _LostError:
            return Reply(Fault(FaultKind.TRANSIENT, "interrupted", "Its Ray actor was lost."), maybe_billed=True)
        return reply

    async def call_tool(self, function: Json) -> str:
        return str(await self._order_until_done("call_tool", function))

    async def examine(self, row: bytes | None, text: str) -> ValidationResult:
        return ValidationResult(*await self._order_until_done("examine", row, text))

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _order_until_done(self, method: str, *arguments: Any) -> Any:
        for _ in range(MAX_LOSSES):
            try:
                return await self._order(method, *arguments)
            except _LostError:
                continue
        raise RunError(f"{MAX_LOSSES} Ray actors died while running one call of a tool or check. Try it without --ray.")

    async def _order(self, method: str, *arguments: Any) -> Any:
        while not self._links:  # the loop ends this wait when its patience does
            await asyncio.sleep(10 * CHUNK_S)
        number = next(self._numbers)
        # The less busy of two is nearly as good as the least busy of all.
        one, other = self._links[number % len(self._links)], self._links[(number + 1) % len(self._links)]
        link = one if len(one.awaited) <= len(other.awaited) else other
        link.orders.append((number, method, arguments))
        link.awaited[number] = asyncio.get_running_loop().create_future()
        if isinstance(result := await link.awaited[number], Exception):
            raise result
        return result

    async def _keep_one_actor(self) -> None:
        failed_starts = 0
        while self._failure is None:
            actor, link = self._station.remote(), _Link()
            try:
                failed_starts += 1
                if problem := await actor.start.remote(*self._setup):
                    self._failure = problem
                    return
                failed_starts = 0
                self._links.append(link)
                await self._ferry(actor, link)
            except (RayError, TimeoutError) as error:
                if failed_starts >= MAX_LOSSES:
                    self._failure = RunError(
                        f"Is this version of bulkgen installed on every node? ({type(error).__name__})"
                    )
                elif not failed_starts:
                    self._observer.warn(
                        f"A Ray actor was lost with {len(link.awaited)} calls under way. They go again."
                    )
            finally:
                ray.kill(actor)
                self._drop(link)

    async def _ferry(self, actor: Any, link: _Link) -> None:
        while True:
            await asyncio.sleep(CHUNK_S)
            if link.awaited:
                orders, link.orders = link.orders, []
                async with asyncio.timeout(self._silence_s):
                    finished = await actor.exchange.remote(orders)
                for number, result in finished:
                    if not (future := link.awaited.pop(number)).done():
                        future.set_result(result)

    def _drop(self, link: _Link) -> None:
        if link in self._links:
            self._links.remove(link)
        for future in link.awaited.values():
            if not future.done():
                future.set_result(_LostError())


# Joins a running Ray cluster, and leaves the process as it was.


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

    def check_cancelled() -> None:
        interrupts.raise_if_any()
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"it did not answer in {JOIN_S} s. Check the address, and that its head is running.")

    try:
        in_background(lambda: ray.init(address, log_to_driver=False, logging_level=logging.ERROR), check_cancelled)
    except (OSError, ValueError, RuntimeError) as error:
        raise JobError(f'Cannot join the Ray cluster at "{address}": {shorten(str(error), 300)}') from None
    try:
        yield
    finally:
        ray.shutdown()
