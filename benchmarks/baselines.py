"""The clients that bulkgen is compared with: `baselines.py bare|bare-stream|flexllm URL INPUT CONCURRENCY`."""

import asyncio
import gc
import json
import sys
from pathlib import Path


async def run_bare_client(url: str, source: Path, concurrency: int, stream: bool) -> None:
    """Do only what every client must: send each request, and decode the text of its answer. Nothing is stored."""
    import aiohttp
    import msgspec

    message = msgspec.defstruct("Message", [("content", str, "")], gc=False)
    choice = msgspec.defstruct("Choice", [("delta" if stream else "message", message)], gc=False)
    decode = msgspec.json.Decoder(msgspec.defstruct("Reply", [("choices", list[choice])], gc=False)).decode

    def decode_text(body: bytes) -> str:
        if not stream:
            return decode(body).choices[0].message.content
        return "".join([decode(line[6:]).choices[0].delta.content for line in body.split(b"\n\n")[:-2]])

    async def send_rows() -> None:
        while line := rows.readline():
            user_message = {"role": "user", "content": msgspec.json.decode(line)["prompt"]}
            request = msgspec.json.encode({"model": "bench", "messages": [user_message], "stream": stream})
            async with session.post(f"{url}/chat/completions", data=request) as response:
                if not decode_text(await response.read()):
                    raise RuntimeError("an empty answer")

    with source.open("rb") as rows:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
            for _ in range(concurrency):
                tasks.create_task(send_rows())


async def run_flexllm(url: str, source: Path, concurrency: int) -> None:
    """Run flexllm, a client that also saves its progress. Its cost tracking is off, because it downloads prices."""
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
    client_name, url, source, concurrency = sys.argv[1:]
    if client_name == "flexllm":
        asyncio.run(run_flexllm(url, Path(source), int(concurrency)))
    else:
        import uvloop

        gc.set_threshold(100_000, 20, 100)
        uvloop.run(run_bare_client(url, Path(source), int(concurrency), client_name == "bare-stream"))
