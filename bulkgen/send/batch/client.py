"""Calls a provider's batch API, and retries the calls that fail for a transient reason."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import BinaryIO, NamedTuple, TypeVar

from bulkgen.config.settings import CostConfig, RetryConfig
from bulkgen.providers.batch_anthropic import AnthropicBatches
from bulkgen.providers.batch_api import BatchApiError, BatchHttpClient, BatchInfo, BatchProtocol
from bulkgen.providers.batch_openai import OpenAIBatches
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.prices import Prices
from bulkgen.providers.profiles import build_url, with_dialect
from bulkgen.providers.reply import FailureKind
from bulkgen.records import digest
from bulkgen.runtime import Clock, Observer, Stop
from bulkgen.send import stops
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.health import UNREACHABLE_PATIENCE_S, backoff_s

T = TypeVar("T")

MAX_LINE_BYTES = 64 << 20
# A provider may not know a batch or a file for a moment after acknowledging it, so a 404 is retried for 15 seconds.
LAG_RETRY_S = 0.5
MAX_LAG_RETRIES = 30
# Once a 404 has outlasted those, the others probably have the same cause, and a job may have hundreds of batches.
MAX_LATER_LAG_RETRIES = 4

# The batch protocol that goes with each value of the `api` setting.
PROTOCOLS: dict[str, Callable[[BatchHttpClient], BatchProtocol]] = {"chat": OpenAIBatches, "messages": AnthropicBatches}


class RetriesExhaustedError(Exception):
    """A call to the batch API kept failing for longer than the job's patience."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop.message)
        self.stop = stop


class BatchConnection(NamedTuple):
    """What is needed to work with the batches of one dialect."""

    http: BatchHttpClient
    protocol: BatchProtocol
    endpoint: Endpoint


class BatchClient:
    """Reaches each batch in the dialect that it was submitted in, with the job's current address and key."""

    def __init__(
        self, credentials: Credentials, retries: RetryConfig, costs: CostConfig, clock: Clock, observer: Observer
    ) -> None:
        self._retries = retries
        self._costs = costs
        self._credentials = credentials
        self._clock = clock
        self.observer = observer
        self._max_lag_retries = MAX_LAG_RETRIES
        self._connections: dict[str, BatchConnection] = {}
        self._has_reached_provider = False
        self.profile = credentials.profile
        # The hash is long enough to distinguish accounts, and too short to reveal anything about the key.
        self.account_hash = digest((build_url(credentials.profile, ""), credentials.key))[:6]

    def connection(self, api: str) -> BatchConnection:
        """Return the connection for a dialect, and create it on first use."""
        if api not in self._connections:
            profile = with_dialect(self.profile, api)._replace(streams=False)
            endpoint_config = self._credentials.endpoint._replace(profile=profile)
            http = BatchHttpClient(self._credentials._replace(endpoint=endpoint_config), self._retries.timeout)
            endpoint = Endpoint.for_batches(endpoint_config, Prices(self._costs, profile, in_batches=True))
            self._connections[api] = BatchConnection(http, PROTOCOLS[api](http), endpoint)
        return self._connections[api]

    async def call_with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call that is safe to repeat.

        Raise BatchApiError if the provider refuses it, and RetriesExhaustedError if it keeps failing.
        """
        started_at = self._clock.monotonic()
        failures = 0
        while True:
            try:
                result = await call()
            except BatchApiError as error:
                if not error.is_retryable:
                    raise
                failures += 1
                await self.back_off(error, failures, started_at)
            else:
                self._has_reached_provider = True
                return result

    async def look_up(self, call: Callable[[], Awaitable[T]]) -> T:
        """Do what `call_with_retries` does, for a batch or a file that the provider has said exists."""
        retries = 0
        while True:
            try:
                return await self.call_with_retries(call)
            except BatchApiError as error:
                if error.status != 404 or not await self.wait_out_lag(retries):
                    raise
                retries += 1

    async def wait_out_lag(self, retries: int) -> bool:
        """Sleep before asking again about something that was unknown. Return False if it has had time to appear."""
        if retries >= self._max_lag_retries:
            self._max_lag_retries = MAX_LATER_LAG_RETRIES
            return False
        await asyncio.sleep(LAG_RETRY_S)
        return True

    async def back_off(self, error: BatchApiError, failures: int, started_at: float) -> None:
        """Sleep before a retry. Raise RetriesExhaustedError if the job's patience would run out first."""
        if error.failure.kind is not FailureKind.UNREACHABLE:
            self._has_reached_provider = True
        patience_s = self._retries.patience
        if not self._has_reached_provider:
            patience_s = min(patience_s, UNREACHABLE_PATIENCE_S)
        remaining_s = started_at + patience_s - self._clock.monotonic()
        retry_after_s = error.retry_after_s or 0.0
        if remaining_s <= retry_after_s:
            reason = "quota" if error.failure.kind is FailureKind.THROTTLE else "outage"
            raise RetriesExhaustedError(stops.for_failure(reason, error.failure, self.profile))
        self.observer.on_retry(f"A call about a batch failed as {error.failure.code}; trying again.")
        await asyncio.sleep(max(retry_after_s, min(remaining_s, backoff_s(failures))))

    @asynccontextmanager
    async def download(self, api: str, remote: BatchInfo, *, first_line_only: bool = False) -> AsyncIterator[BinaryIO]:
        """Yield a temporary file with the results of a batch that has ended.

        They are downloaded in full before any line is read, so that a slow validator cannot hold a connection open.
        """
        http = self.connection(api).http

        async def download_to(offset: int, route: str) -> None:
            file.seek(offset)
            file.truncate()
            await http.download(route, file, first_line_only=first_line_only)
            file.write(b"\n")

        with tempfile.TemporaryFile() as file:
            if remote.results_route:
                await self.look_up(partial(download_to, 0, remote.results_route))
            if remote.errors_route:
                try:
                    await self.look_up(partial(download_to, file.tell(), remote.errors_route))
                except BatchApiError as error:
                    # The answers are paid for, so they are collected even if the file of errors is gone.
                    if error.status not in (404, 410):
                        raise
            file.seek(0)
            yield file

    async def aclose(self) -> None:
        for connection in self._connections.values():
            await connection.http.aclose()
