"""The seam between deciding and doing. Plain values cross it, so the work can be done here or elsewhere."""

import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

from bulkgen.providers.client import Client
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.reply import Reply
from bulkgen.records import Json
from bulkgen.send.stops import Obstacle
from bulkgen.validation.job_code import JobCode
from bulkgen.validation.pipeline import ValidationResult

MAX_IN_FLIGHT = 2048
SPARE_FILES = 48


class Worker(Protocol):
    async def send(self, place: int, body: bytes) -> Reply:
        """To the endpoint with that place among the job's."""

    async def call_tool(self, function: Json) -> str: ...

    async def examine(self, row: bytes | None, text: str) -> ValidationResult: ...

    def obstacle(self) -> Obstacle | None: ...


class LocalWorker:
    def __init__(self, credentials: list[Credentials], timeout_s: float, code: JobCode) -> None:
        self._clients = [Client(each, timeout_s) for each in credentials]
        self.call_tool, self.examine = code.toolbox.call, code.validators.validate

    def send(self, place: int, body: bytes) -> Coroutine[Any, Any, Reply]:
        return self._clients[place].send(body)

    async def aclose(self) -> None:
        for client in self._clients:
            await client.close()

    def obstacle(self) -> None:
        return None


def room_for_sockets(wanted: int) -> int:
    """Raise the limit on open files as far as is needed and allowed, since cron's is low."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard == resource.RLIM_INFINITY else min(needed, hard), hard)
        )
    return max(1, min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES))
