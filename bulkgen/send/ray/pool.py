"""A `Worker` that is backed by Ray actors.

The actors only send requests, call tools and validate answers. The scheduler on the driver makes every decision.
"""

import asyncio
import time
from itertools import count
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RunError, option_name
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import Json
from bulkgen.runtime import Interrupts, Observer, Stop
from bulkgen.send.ray.actor import CodeBundle, RayActor, RemoteCall
from bulkgen.send.stops import TICK_S, Blocker
from bulkgen.validation.pipeline import ValidationResult
from bulkgen.validation.validators import ValidationInput

if TYPE_CHECKING:
    from bulkgen.validation.checks.templates import LoadedChecks

START_TIMEOUT_S = 120.0
# An actor is replaced if it does not respond in this time plus `tool_timeout`, since a tool can block its process.
RESPONSE_TIMEOUT_S = 30.0
# A Ray call costs the driver half a millisecond, so each actor gets all the work from this interval in a single call.
EXCHANGE_INTERVAL_S = 0.01
# The run gives up when this many actors in succession die while starting, or while running the same call.
MAX_LOST_ACTORS = 3


class _ActorLostError(Exception):
    """An actor died or stopped responding before it returned the result of a call."""


class _ActorChannel:
    """The calls that have been assigned to one running actor."""

    def __init__(self) -> None:
        self.unsent: list[RemoteCall] = []
        # The future of every unfinished call, including the unsent ones, by the call's id.
        self.futures: dict[int, asyncio.Future[Any]] = {}


class RayPool:
    """A `Worker` that spreads its calls over Ray actors, and replaces any actor that is lost."""

    def __init__(
        self, config: JobConfig, checks: "LoadedChecks | None", credentials: list[Credentials], observer: Observer
    ) -> None:
        self.size = config.cluster.workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._bundle = CodeBundle.from_config(config, checks)
        self._credentials = credentials
        self._observer = observer
        self._response_timeout_s = RESPONSE_TIMEOUT_S + config.validation.tool_timeout
        self._actor_class: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(RayActor)
        self._channels: list[_ActorChannel] = []
        self._call_ids = count()
        self._start_error: BaseException | None = None
        self._supervisors = [asyncio.create_task(self._supervise_actor()) for _ in range(self.size)]

    async def wait_until_ready(self, interrupts: Interrupts) -> None:
        """Wait until the first actor has started. Raise JobError if none can."""
        give_up_at = time.monotonic() + START_TIMEOUT_S
        while not self._channels and not interrupts.count:
            if self._start_error or time.monotonic() > give_up_at:
                cause = self._start_error or "Check that the cluster has a free CPU."
                raise JobError(f"No Ray actor could start. {cause}")
            await asyncio.sleep(EXCHANGE_INTERVAL_S)

    async def send(self, endpoint_index: int, body: bytes) -> Reply:
        if not self._channels:
            # If requests waited here, they would pile up and then be sent together, above any rate limit.
            return Reply(CallFailure(FailureKind.TRANSIENT, "interrupted", "No Ray actor was left to send it."))
        try:
            reply: Reply = await self._call("send", endpoint_index, body)
        except _ActorLostError:
            return Reply(
                CallFailure(FailureKind.TRANSIENT, "interrupted", "Its Ray actor was lost."), maybe_billed=True
            )
        return reply

    async def call_tool(self, function: Json) -> str:
        return str(await self._call_with_retries("call_tool", function))

    async def validate(self, given: ValidationInput, text: str) -> ValidationResult:
        return ValidationResult(*await self._call_with_retries("validate", given, text))

    def blocker(self) -> Blocker | None:
        if self._channels:
            return None
        advice = self._start_error or "Check the cluster, and run again."
        return Blocker("the cluster", Stop("outage", f"Every Ray actor is lost. {advice}"))

    async def aclose(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def _call_with_retries(self, method: str, *arguments: Any) -> Any:
        for _ in range(MAX_LOST_ACTORS):
            try:
                return await self._call(method, *arguments)
            except _ActorLostError:
                continue
        problem = f"{MAX_LOST_ACTORS} Ray actors died while running one call of a tool or check."
        raise RunError(f"{problem} Try it without {option_name('ray')}.")

    async def _call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker on one of the actors."""
        while not self._channels:  # The scheduler cancels this wait when the job's patience runs out.
            await asyncio.sleep(TICK_S)
        call_id = next(self._call_ids)
        # The less busy of two actors is nearly as good a choice as the least busy of all, and is quicker to find.
        first = self._channels[call_id % len(self._channels)]
        second = self._channels[(call_id + 1) % len(self._channels)]
        channel = first if len(first.futures) <= len(second.futures) else second

        future = asyncio.get_running_loop().create_future()
        channel.futures[call_id] = future
        channel.unsent.append((call_id, method, arguments))
        result = await future
        if isinstance(result, Exception):
            raise result
        return result

    async def _supervise_actor(self) -> None:
        """Keep one actor running, by starting another whenever it is lost."""
        failed_starts = 0
        while self._start_error is None:
            actor = self._actor_class.remote()
            channel = _ActorChannel()
            try:
                failed_starts += 1
                if start_error := await actor.start.remote(self._bundle, self._credentials):
                    self._start_error = start_error
                    return
                failed_starts = 0
                self._channels.append(channel)
                await self._exchange_forever(actor, channel)
            except (RayError, TimeoutError) as error:
                if failed_starts >= MAX_LOST_ACTORS:
                    question = "Is this version of bulkgen installed on every node?"
                    self._start_error = RunError(f"{question} ({type(error).__name__})")
                elif not failed_starts:
                    calls = len(channel.futures)
                    self._observer.warn(f"A Ray actor was lost with {calls} calls under way. They will be retried.")
            finally:
                ray.kill(actor)
                self._close_channel(channel)

    async def _exchange_forever(self, actor: Any, channel: _ActorChannel) -> None:
        """Send new calls to the actor and deliver its results, until it is lost."""
        while True:
            await asyncio.sleep(EXCHANGE_INTERVAL_S)
            if not channel.futures:
                continue
            calls = channel.unsent
            channel.unsent = []
            async with asyncio.timeout(self._response_timeout_s):
                results = await actor.exchange.remote(calls)
            for call_id, result in results:
                future = channel.futures.pop(call_id)
                if not future.done():
                    future.set_result(result)

    def _close_channel(self, channel: _ActorChannel) -> None:
        if channel in self._channels:
            self._channels.remove(channel)
        for future in channel.futures.values():
            if not future.done():
                future.set_result(_ActorLostError())
