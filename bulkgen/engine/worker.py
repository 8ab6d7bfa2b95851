"""The seam between deciding and doing. Plain values cross it, so the work can be done here or elsewhere."""

from typing import Protocol

from bulkgen.answers.kit import Kit, Verdict
from bulkgen.core.profiles import Profile
from bulkgen.core.records import Json, Reply
from bulkgen.wire.client import Client


class Worker(Protocol):
    async def send(self, body: bytes) -> Reply: ...

    async def call_tool(self, function: Json) -> str: ...

    async def examine(self, row: bytes | None, text: str) -> Verdict: ...

    async def close(self) -> None: ...


class LocalWorker:
    def __init__(self, profile: Profile, key: str | None, timeout_s: float, kit: Kit) -> None:
        client = Client(profile, key, timeout_s)
        self.send, self.close = client.send, client.close
        self.call_tool, self.examine = kit.toolbox.call, kit.examine
