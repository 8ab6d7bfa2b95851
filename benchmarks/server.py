"""A chat server that costs almost nothing, with a hidden rate limit if asked.

It prints its port. When its input closes, it prints what it accepted and refused in each second.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter

import uvloop

WORDS_IN_ANSWER = 100
BURST_S = 0.3


def response(status: str, kind: str, body: str) -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def canned(rng: random.Random) -> tuple[bytes, bytes]:
    """One answer, whole and streamed."""
    words = [" " + "".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(2, 8))) for _ in range(WORDS_IN_ANSWER)]
    head = {"id": f"chatcmpl-{rng.getrandbits(64):x}", "model": "bench"}
    usage = {"usage": {"prompt_tokens": 60, "completion_tokens": 120, "total_tokens": 180}}
    whole = {"choices": [{"message": {"role": "assistant", "content": "".join(words)}, "finish_reason": "stop"}]}
    chunks = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in words]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]} | usage)
    events = "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    plain = response("200 OK", "application/json", json.dumps(head | whole | usage))
    return plain, response("200 OK", "text/event-stream", events)


class Limit:
    """A token bucket whose rate steps through `rates`, one for each `step_s`."""

    def __init__(self, rates: list[float], step_s: float) -> None:
        self.rates, self.step_s = rates, step_s
        self.started: float | None = None
        self.free_at = 0.0
        self.accepted: Counter[int] = Counter()
        self.refused: Counter[int] = Counter()

    def admits(self) -> bool:
        self.started = self.started or time.monotonic()
        age = time.monotonic() - self.started
        admitted = not self.rates or self.free_at <= age + BURST_S
        if admitted and self.rates:
            self.free_at = max(self.free_at, age) + 1 / self.rates[min(int(age / self.step_s), len(self.rates) - 1)]
        (self.accepted if admitted else self.refused)[int(age)] += 1
        return admitted


async def serve(options: argparse.Namespace) -> None:
    rng, limit, loop = random.Random(0), Limit(options.rates, options.step), asyncio.get_running_loop()
    answers = [canned(rng) for _ in range(400)]
    refusal = response("429 Too Many Requests", "application/json", '{"error": "rate_limit_exceeded"}')

    class Chat(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.received = transport, b""

        def data_received(self, data):
            self.received += data
            head, ended, body = self.received.partition(b"\r\n\r\n")
            if not ended or len(body) < int(head.lower().partition(b"content-length:")[2].split(None, 1)[0]):
                return
            self.received = b""
            answer = rng.choice(answers)[b'"stream":true' in body]
            if not limit.admits():
                self.transport.write(refusal)
            elif options.latency:
                loop.call_later(options.latency * rng.uniform(0.5, 1.5), self.transport.write, answer)
            else:
                self.transport.write(answer)

    async with await loop.create_server(Chat, "127.0.0.1", 0, queue=4096) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await loop.run_in_executor(None, sys.stdin.read)
        print(json.dumps({"accepted": limit.accepted, "refused": limit.refused}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="*", default=[])
    parser.add_argument("--step", type=float, default=15)
    parser.add_argument("--latency", type=float, default=0)
    uvloop.run(serve(parser.parse_args()))
