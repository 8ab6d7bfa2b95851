"""What bulkgen is measured beside: `rivals.py bare|bare-stream|flexllm URL INPUT CONCURRENCY`."""

import asyncio
import gc
import json
import sys
from pathlib import Path


async def bare(url: str, source: Path, concurrency: int, stream: bool) -> None:
    """The least that any client must do: send, and decode the answer's text. It keeps nothing."""
    import aiohttp
    import msgspec

    part = msgspec.defstruct("Part", [("content", str, "")], gc=False)
    choice = msgspec.defstruct("Choice", [("delta" if stream else "message", part)], gc=False)
    decode = msgspec.json.Decoder(msgspec.defstruct("Reply", [("choices", list[choice])], gc=False)).decode

    def text_of(body: bytes) -> str:
        if not stream:
            return decode(body).choices[0].message.content
        return "".join([decode(line[6:]).choices[0].delta.content for line in body.split(b"\n\n")[:-2]])

    async def sender() -> None:
        while line := rows.readline():
            question = {"role": "user", "content": msgspec.json.decode(line)["prompt"]}
            request = msgspec.json.encode({"model": "bench", "messages": [question], "stream": stream})
            async with session.post(f"{url}/chat/completions", data=request) as response:
                if not text_of(await response.read()):
                    raise RuntimeError("an empty answer")

    with source.open("rb") as rows:
        pool = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=pool) as session, asyncio.TaskGroup() as senders:
            for _ in range(concurrency):
                senders.create_task(sender())


async def flexllm(url: str, source: Path, concurrency: int) -> None:
    """A batch client that also checkpoints. Its cost tracking stays off, since that downloads a price list."""
    from flexllm import LLMClient

    prompts = [json.loads(line)["prompt"] for line in source.read_text().splitlines()]
    client = LLMClient(
        provider="openai", base_url=url, api_key="none", model="bench", concurrency_limit=concurrency, max_qps=1e9
    )
    async with client:
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        options = {"output_jsonl": str(source.with_name("flexllm.jsonl")), "show_progress": False, "track_cost": False}
        async for _ in client.chat_batch_iter(conversations, **options):
            pass


if __name__ == "__main__":
    which, url, source, concurrency = sys.argv[1:]
    if which == "flexllm":
        asyncio.run(flexllm(url, Path(source), int(concurrency)))
    else:
        import uvloop

        gc.set_threshold(100_000, 20, 100)
        uvloop.run(bare(url, Path(source), int(concurrency), which == "bare-stream"))
