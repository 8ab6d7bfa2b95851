"""A chat completions server that uses almost no CPU, and can enforce a hidden rate limit.

It prints its port. When its standard input closes, it prints how many requests it accepted and refused in each second.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from typing import NamedTuple

import uvloop

WORDS_IN_ANSWER = 100
DISTINCT_ANSWERS = 400
# The rate limit allows a burst of this many seconds' worth of requests.
BURST_S = 0.3
BYTES_PER_TOKEN = 4


class CannedAnswer(NamedTuple):
    """One answer, as two complete HTTP responses."""

    unstreamed: bytes
    streamed: bytes


class TokenBucket:
    """A rate limit that takes each of `rates` in turn for `step_s` seconds. With no rates, it admits everything."""

    def __init__(self, rates: list[float], step_s: float) -> None:
        self.rates = rates
        self.step_s = step_s
        self.started_at: float | None = None
        # The bucket will be full again this long after the first request.
        self.full_at = 0.0
        self.accepted: Counter[int] = Counter()
        self.refused: Counter[int] = Counter()

    def try_acquire(self) -> bool:
        """Count a request, and return whether it is within the limit."""
        self.started_at = self.started_at or time.monotonic()
        elapsed = time.monotonic() - self.started_at
        if self.rates:
            if self.full_at > elapsed + BURST_S:
                self.refused[int(elapsed)] += 1
                return False
            rate = self.rates[min(int(elapsed / self.step_s), len(self.rates) - 1)]
            self.full_at = max(self.full_at, elapsed) + 1 / rate
        self.accepted[int(elapsed)] += 1
        return True


def encode_response(status: str, content_type: str, body: str) -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def make_answer(rng: random.Random) -> CannedAnswer:
    words = [" " + "".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(2, 8))) for _ in range(WORDS_IN_ANSWER)]
    common_fields = {"id": f"chatcmpl-{rng.getrandbits(64):x}", "model": "bench"}
    usage = {"usage": {"prompt_tokens": 60, "completion_tokens": 120, "total_tokens": 180}}
    completion = {"choices": [{"message": {"role": "assistant", "content": "".join(words)}, "finish_reason": "stop"}]}
    chunks = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in words]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]} | usage)
    events = "".join(f"data: {json.dumps(common_fields | chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    return CannedAnswer(
        encode_response("200 OK", "application/json", json.dumps(common_fields | completion | usage)),
        encode_response("200 OK", "text/event-stream", events),
    )


def answer_with_labels(body: bytes) -> bytes:
    """Return a response that has one word for each row of a request, with usage that follows the texts' length."""
    request = json.loads(body)
    last_message = request["messages"][-1]["content"]
    content = "positive"
    if last_message.startswith('{"items"'):
        answers = [{"id": item["id"], "answer": content} for item in json.loads(last_message)["items"]]
        content = json.dumps({"items": answers})
    prompt = "".join(message["content"] for message in request["messages"])
    prompt += json.dumps(request.get("response_format", ""))
    usage = {"prompt_tokens": len(prompt) // BYTES_PER_TOKEN, "completion_tokens": len(content) // BYTES_PER_TOKEN}
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
    completion = {"model": "bench", "choices": [choice], "usage": usage}
    return encode_response("200 OK", "application/json", json.dumps(completion))


async def serve(options: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    rng = random.Random(0)
    bucket = TokenBucket(options.rates, options.step)
    answers = [make_answer(rng) for _ in range(DISTINCT_ANSWERS)]
    refusal = encode_response("429 Too Many Requests", "application/json", '{"error": "rate_limit_exceeded"}')

    class ChatProtocol(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            self.buffer = b""

        def data_received(self, data):
            self.buffer += data
            headers, separator, body = self.buffer.partition(b"\r\n\r\n")
            if not separator:
                return
            content_length = int(headers.lower().partition(b"content-length:")[2].split(None, 1)[0])
            if len(body) < content_length:
                return
            self.buffer = b""
            if options.labels:
                response = answer_with_labels(body)
            else:
                answer = rng.choice(answers)
                response = answer.streamed if b'"stream":true' in body else answer.unstreamed
            if not bucket.try_acquire():
                self.transport.write(refusal)
            elif options.latency:
                loop.call_later(options.latency * rng.uniform(0.5, 1.5), self.transport.write, response)
            else:
                self.transport.write(response)

    async with await loop.create_server(ChatProtocol, "127.0.0.1", 0, backlog=4096) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await loop.run_in_executor(None, sys.stdin.read)
        print(json.dumps({"accepted": bucket.accepted, "refused": bucket.refused}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="*", default=[], help="requests per second, one for each step")
    parser.add_argument("--step", type=float, default=15, help="seconds for which each rate applies")
    parser.add_argument("--latency", type=float, default=0, help="mean seconds before an answer")
    parser.add_argument("--labels", action="store_true", help="answer each row with one word, also in a pack")
    uvloop.run(serve(parser.parse_args()))
