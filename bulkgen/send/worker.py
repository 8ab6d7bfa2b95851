"""The interface between deciding what to do and doing it.

A worker sends requests, calls tools and validates answers. Only plain values cross the interface, so the work can be
done in this process or on a Ray cluster.
"""

import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

from bulkgen.providers.client import Client
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.reply import Reply
from bulkgen.records import Json
from bulkgen.send.stops import Blocker
from bulkgen.validation.job_code import JobCode
from bulkgen.validation.pipeline import ValidationResult
from bulkgen.validation.validators import ValidationInput

# The limit on the requests in flight from one process to one endpoint, unless the job sets `concurrency`.
MAX_IN_FLIGHT = 2048
# The number of file descriptors that are kept for everything other than sockets.
RESERVED_FILE_DESCRIPTORS = 48


class Worker(Protocol):
    async def send(self, endpoint_index: int, body: bytes) -> Reply: ...

    async def call_tool(self, function: Json) -> str: ...

    async def validate(self, given: ValidationInput, text: str) -> ValidationResult: ...

    def blocker(self) -> Blocker | None:
        """Return what prevents this worker from taking requests at the moment, if anything does."""


class LocalWorker:
    """Does the work in this process.

    Its methods return the underlying coroutines without wrapping them, which saves a call for every row.
    """

    def __init__(self, credentials: list[Credentials], timeout_s: float, code: JobCode) -> None:
        self._clients = [Client(endpoint_credentials, timeout_s) for endpoint_credentials in credentials]
        self.call_tool = code.toolbox.call
        self.validate = code.validators.validate

    def send(self, endpoint_index: int, body: bytes) -> Coroutine[Any, Any, Reply]:
        return self._clients[endpoint_index].send(body)

    def blocker(self) -> None:
        return None

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()


def raise_open_file_limit(sockets: int) -> int:
    """Raise the limit on open files as far as is needed and allowed, and return how many of the sockets fit under it.

    The default limit is often too low, especially under cron.
    """
    if sys.platform == "win32":
        return sockets
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * sockets + RESERVED_FILE_DESCRIPTORS
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= needed:
        return sockets
    allowed = needed if hard_limit == resource.RLIM_INFINITY else min(needed, hard_limit)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard_limit))
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(1, min(sockets, soft_limit - RESERVED_FILE_DESCRIPTORS))
