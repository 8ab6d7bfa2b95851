"""Where batches are handed in and fetched: a provider's protocols, with calls that outlast passing faults."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import count
from typing import BinaryIO, NamedTuple, TypeVar

from bulkgen.config.settings import JobConfig
from bulkgen.providers.batch_anthropic import InlineBatches
from bulkgen.providers.batch_api import BatchProtocol, CallError, Calls
from bulkgen.providers.batch_openai import FileBatches
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.prices import Prices
from bulkgen.providers.profiles import speaking, url_of
from bulkgen.providers.reply import FaultKind
from bulkgen.records import digest
from bulkgen.runtime import Clock, Observer, Stop
from bulkgen.send import stops
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.health import NEVER_REACHED_S, backoff_s

Result = TypeVar("Result")
MAX_LINE_BYTES = 64 << 20
PROTOCOLS: dict[str, Callable[[Calls], BatchProtocol]] = {"chat": FileBatches, "messages": InlineBatches}


class GaveUpError(Exception):
    """A call kept failing for longer than the job's patience."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop.message)
        self.stop = stop


class Route(NamedTuple):
    calls: Calls
    protocol: BatchProtocol
    endpoint: Endpoint


class BatchClient:
    """A batch is spoken to in the dialect that it was sent in, at the address and with the key of today's job."""

    def __init__(self, config: JobConfig, credentials: Credentials, clock: Clock, observer: Observer) -> None:
        self._config, self._credentials, self._clock, self._observer = config, credentials, clock, observer
        self._routes: dict[str, Route] = {}
        self._was_reached = False
        self.profile = credentials.profile
        # Short, so that it tells one account from another and nothing of the key.
        self.account = digest((url_of(credentials.profile, ""), credentials.key))[:6]

    async def aclose(self) -> None:
        for route in self._routes.values():
            await route.calls.aclose()

    def route(self, api: str) -> Route:
        if api not in self._routes:
            config, profile = self._config, speaking(self.profile, api)._replace(streams=False)
            endpoint = self._credentials.endpoint._replace(profile=profile)
            calls = Calls(self._credentials._replace(endpoint=endpoint), config.retries.timeout)
            self._routes[api] = Route(
                calls, PROTOCOLS[api](calls), Endpoint.unpaced(endpoint, Prices(config, profile, in_batches=True))
            )
        return self._routes[api]

    async def patiently(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """For a call that is safe to repeat. Raises GaveUpError, or CallError if it is refused."""
        began_at, failures = self._clock.monotonic(), count(1)
        while True:
            try:
                result = await call()
            except CallError as error:
                if not error.may_pass:
                    raise
                await self.pause_after(error, next(failures), began_at)
            else:
                self._was_reached = True
                return result

    async def pause_after(self, error: CallError, failures: int, began_at: float) -> None:
        self._was_reached |= error.fault.kind is not FaultKind.UNREACHABLE
        patience_s = (
            self._config.retries.patience if self._was_reached else min(self._config.retries.patience, NEVER_REACHED_S)
        )
        left_s, asked_s = began_at + patience_s - self._clock.monotonic(), error.retry_after_s or 0.0
        if left_s <= asked_s:
            reason = "quota" if error.fault.kind is FaultKind.THROTTLE else "outage"
            raise GaveUpError(stops.for_fault(reason, error.fault, self.profile))
        self._observer.retrying(f"A call about a batch failed as {error.fault.code}; trying again.")
        await asyncio.sleep(max(asked_s, min(left_s, backoff_s(failures))))

    @asynccontextmanager
    async def downloaded(
        self, api: str, routes: list[str], *, first_line_only: bool = False
    ) -> AsyncIterator[BinaryIO]:
        """Whole, before any is read: a slow check must not hold a connection open."""
        calls = self.route(api).calls

        async def download_all() -> None:
            file.seek(0)
            file.truncate()
            for route in routes:
                await calls.download(route, file, first_line_only=first_line_only)
                file.write(b"\n")

        with tempfile.TemporaryFile() as file:
            await self.patiently(download_all)
            file.seek(0)
            yield file
