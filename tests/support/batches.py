"""Extends the scriptable server with OpenAI's Files and Batches APIs, and Anthropic's Messages and Message Batches."""

import json
import math
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email import message_from_bytes
from itertools import count
from urllib.parse import parse_qsl, urlsplit

from provider import ChatHandler, MockAnswer, MockError, MockProvider, RawResponse, build_completion, json_response, sse

ANTHROPIC_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens"}
ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error"}
# Pages are small, so that clients have to follow them.
PAGE_SIZE = 2


@dataclass
class MockBatch:
    """A batch at the provider. The archives in tests/formats store these fields by name, so do not rename them."""

    id: str
    # These are the request bodies by custom id, in the order in which they were submitted.
    bodies: dict
    # These are the batch's other fields, which OpenAI's API returns with it.
    fields: dict
    created_at: float = field(default_factory=time.time)
    results: dict = field(default_factory=dict)
    # This is the final status, or None while the batch is open.
    ending: str | None = None
    is_cancelling: bool = False
    # A batch with validation errors fails without running.
    problems: list = field(default_factory=list)


class BatchHandler(ChatHandler):
    """Serves the batch and file routes, and live requests in either dialect."""

    def do_POST(self):
        if self.path.endswith(("/chat/completions", "/messages")):
            super().do_POST()
        else:
            self.handle_batch_call()

    def handle_batch_call(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        path = url.path.removeprefix("/v1")
        reply = self.server.before(self.command, path)
        if reply is None:
            with self.server.lock:
                reply = self.server.route(self.command, path, dict(parse_qsl(url.query)), data, self.headers)
            reply = self.server.after(self.command, path) or reply
        if isinstance(reply, MockError):
            reply = reply.to_response()
        elif isinstance(reply, bytes):
            reply = RawResponse([reply], "application/json")
        elif not isinstance(reply, RawResponse):
            reply = json_response(reply)
        with suppress(OSError):
            self.write_response(reply, "req-0")

    do_GET = do_DELETE = handle_batch_call

    def encode_answer(self, request, reply):
        if not request.path.endswith("/messages"):
            return super().encode_answer(request, reply)
        time.sleep(reply.delay_s)
        message = self.server.build_message(request, reply)
        if not request.body["stream"]:
            return json_response(message, headers=reply.headers)
        return RawResponse([b"".join(map(sse, _split_into_events(message)))], headers=reply.headers)


class MockBatchProvider(MockProvider):
    """A provider with the batch API of "openai" or "anthropic".

    A batch ends when it is first polled, unless `keeps_batches_open` is set. A cancelled batch always ends at the next
    poll.
    """

    def __init__(self, name):
        super().__init__()
        self.RequestHandlerClass = BatchHandler
        self.name = name
        # Anthropic takes a batch's requests in the call that creates it, and OpenAI takes them in a file.
        self.is_inline = name == "anthropic"
        self.batches = {}
        # This maps each file's id to its name and content.
        self.files = {}
        self.lock = threading.RLock()
        self.keeps_batches_open = False
        # The open batches may have this many requests in all.
        self.max_queued_requests = math.inf
        # These hooks run before and after a batch call takes effect. Each may return a reply in place of the usual one.
        self.before = lambda method, path: None
        self.after = lambda method, path: None
        # This hook returns the validation errors of a new batch.
        self.validate = lambda bodies: []
        self._numbers = count(1)
        self._cached_prompts = set()

    @property
    def sizes(self):
        """The number of requests in each batch."""
        return [len(batch.bodies) for batch in self.batches.values()]

    @property
    def billed(self):
        """The prompts of the requests that were billed, sorted."""
        return sorted(request.prompt for request in self.requests if request.usage)

    @property
    def live(self):
        """The requests that were not part of a batch."""
        return [request for request in self.requests if request.path != "batch"]

    def process_batches(self, lines=sys.maxsize, ending=None):
        """Run up to `lines` more requests of each open batch. Then end the batch with the status `ending`, if given."""
        with self.lock:
            for batch in self._open_batches():
                self._run_requests(batch, lines)
                if ending:
                    self._end_batch(batch, ending)

    def add_foreign_batch(self, size):
        """Add a batch that another client of the same account has created."""
        body = {"model": "theirs", "messages": [{"role": "user", "content": "theirs"}]}
        return self._add_batch({f"theirs-{n}": body for n in range(size)}, {})

    def build_message(self, request, reply):
        """Return a reply in the format of Anthropic's Messages API, and record the request's usage."""
        blocks = []
        if "thinking" in request.body:
            blocks.append({"type": "thinking", "thinking": "Hm.", "signature": "s1"})
        for scripted_call in reply.tool_calls or ():
            function = scripted_call["function"]
            arguments = json.loads(function["arguments"])
            blocks.append({"type": "tool_use", "id": scripted_call["id"], "name": function["name"], "input": arguments})
        text = reply.text_for(request)
        if text:
            blocks.append({"type": "text", "text": text})

        usage = {"input_tokens": 8 + len(json.dumps(request.messages)) // 4, "output_tokens": 2 + len(text) // 4}
        system = json.dumps(request.body.get("system", ""))
        system_tokens = len(system) // 4
        if "cache_control" not in system:
            usage["input_tokens"] += system_tokens
        elif system in self._cached_prompts:
            usage["cache_read_input_tokens"] = system_tokens
        else:
            usage["cache_creation_input_tokens"] = system_tokens
            self._cached_prompts.add(system)
        request.usage = usage | (reply.usage or {})

        return {
            "id": f"msg-{request.number}",
            "type": "message",
            "model": request.body["model"],
            "content": blocks,
            "stop_reason": "tool_use"
            if reply.tool_calls
            else ANTHROPIC_STOP_REASONS.get(reply.finish_reason, reply.finish_reason),
            "usage": request.usage,
        }

    def route(self, method, path, query, data, headers):
        """Carry out a call to /files or /batches. Return a JSON value, bytes or a `MockError`."""
        segments = path.removeprefix("/messages").split("/")[1:]
        collection, item_id, action = [*segments, None, None][:3]
        if item_id and item_id not in (self.files if collection == "files" else self.batches):
            return MockError(404, "not_found")
        if collection == "files":
            return self._route_file_call(method, item_id, query, data, headers)
        if item_id:
            return self._route_batch_call(method, self.batches[item_id], action)
        if method == "POST":
            return self._create_batch(json.loads(data))
        return self._paginate(map(self._describe_batch, self.batches.values()), query)

    def _route_file_call(self, method, file_id, query, data, headers):
        if method == "POST":
            form = message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + data)
            (upload,) = (part for part in form.get_payload() if part.get_filename())
            return {"id": self._add_file(upload.get_payload(decode=True), upload.get_filename())}
        if method == "DELETE":
            del self.files[file_id]
            return {"deleted": True}
        if file_id:
            _, content = self.files[file_id]
            return content
        return self._paginate(({"id": key, "filename": filename} for key, (filename, _) in self.files.items()), query)

    def _route_batch_call(self, method, batch, action):
        if action == "results":
            return _encode_results(batch.results.values())
        if action == "cancel":
            batch.is_cancelling = not batch.ending
        elif method == "DELETE":
            batch.fields["is_deleted"] = True
        elif not batch.ending:
            if batch.problems:
                self._end_batch(batch, "failed")
            elif batch.is_cancelling:
                self._end_batch(batch, "cancelled")
            elif not self.keeps_batches_open:
                self._end_batch(batch, "completed")
        return self._describe_batch(batch)

    def _paginate(self, items, query):
        """Return one page of a listing, with the newest items first."""
        items = list(items)[::-1]
        if cursor := query.get("after_id" if self.is_inline else "after"):
            ids = [item["id"] for item in items]
            items = items[ids.index(cursor) + 1 :]
        return {"data": items[:PAGE_SIZE], "has_more": len(items) > PAGE_SIZE}

    def _add_file(self, content, filename="results.jsonl"):
        file_id = f"file-{next(self._numbers)}"
        self.files[file_id] = (filename, content)
        return file_id

    def _add_batch(self, bodies, fields):
        batch = MockBatch(f"batch_{next(self._numbers)}", bodies, fields)
        self.batches[batch.id] = batch
        return batch

    def _open_batches(self):
        return [batch for batch in self.batches.values() if not (batch.ending or batch.problems)]

    def _create_batch(self, fields):
        lines = fields.pop("requests", None)
        if not lines:
            _, content = self.files[fields["input_file_id"]]
            lines = map(json.loads, content.splitlines())
        bodies = {line["custom_id"]: line.get("params") or line["body"] for line in lines}
        assert len({body["model"] for body in bodies.values()}) == 1
        assert not any("stream" in body for body in bodies.values())

        # When the queue is full, Anthropic refuses the call. OpenAI accepts the batch and then fails it.
        is_queue_full = (
            len(bodies) + sum(len(batch.bodies) for batch in self._open_batches()) > self.max_queued_requests
        )
        if is_queue_full and self.is_inline:
            return MockError(429)
        batch = self._add_batch(bodies, fields)
        batch.problems = [{"code": "token_limit_exceeded"}] if is_queue_full else self.validate(list(bodies.values()))
        return self._describe_batch(batch) | {"status": "validating"}

    def _run_requests(self, batch, max_requests):
        remaining = list(batch.bodies.items())[len(batch.results) :]
        for custom_id, body in remaining[:max_requests]:
            request = self.start_request(body | {"stream": False}, {}, "batch")
            reply = self.script(request) or MockAnswer()
            self.end_request()
            batch.results[custom_id] = {"custom_id": custom_id} | self._build_result(request, reply)

    def _build_result(self, request, reply):
        """Return a request's line of the results, without its custom id."""
        if isinstance(reply, MockError):
            error_type = ERROR_TYPES.get(reply.status, "api_error")
            error = {"error": {"type": error_type, "code": reply.code, "message": reply.message}}
            if self.is_inline:
                return {"result": {"type": "errored", "error": error}}
            return {"response": {"status_code": reply.status, "request_id": request.request_id, "body": error}}
        if self.is_inline:
            return {"result": {"type": "succeeded", "message": self.build_message(request, reply)}}
        completion = build_completion(request, reply)
        return {"response": {"status_code": 200, "request_id": request.request_id, "body": completion}}

    def _end_batch(self, batch, status):
        if status == "completed":
            self._run_requests(batch, sys.maxsize)
        batch.ending = status
        if status != "failed":
            if self.is_inline:
                not_run = {"result": {"type": "canceled" if status == "cancelled" else status}}
            else:
                not_run = {"error": {"code": f"batch_{status}"}}
            for custom_id in batch.bodies.keys() - batch.results.keys():
                batch.results[custom_id] = {"custom_id": custom_id} | not_run
        if not self.is_inline:
            successes = [result for result in batch.results.values() if _is_success(result)]
            failures = [result for result in batch.results.values() if not _is_success(result)]
            batch.fields["output_file_id"] = self._add_file(_encode_results(successes)) if successes else None
            batch.fields["error_file_id"] = self._add_file(_encode_results(failures)) if failures else None

    def _describe_batch(self, batch):
        """Return the batch object that the API reports."""
        if not self.is_inline:
            status = batch.ending or ("cancelling" if batch.is_cancelling else "in_progress")
            return batch.fields | {"id": batch.id, "status": status, "errors": {"data": batch.problems}}
        if batch.ending:
            status = "ended"
            request_counts = Counter(line["result"]["type"] for line in batch.results.values())
        else:
            status = "canceling" if batch.is_cancelling else "in_progress"
            request_counts = {"processing": len(batch.bodies)}
        return {
            "id": batch.id,
            "processing_status": status,
            "created_at": datetime.fromtimestamp(batch.created_at, UTC).isoformat(),
            "request_counts": request_counts,
        }


def _split_into_events(message):
    """Yield the events that stream an Anthropic message, one character at a time."""
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if "input" in block:
            streamed_fields = {"partial_json": json.dumps(block["input"])}
            empty_block = block | {"input": {}}
        else:
            streamed_fields = {name: text for name, text in block.items() if name != "type"}
            empty_block = block | dict.fromkeys(streamed_fields, "")
        yield {"type": "content_block_start", "index": index, "content_block": empty_block}
        for name, text in streamed_fields.items():
            for character in text:
                yield {"type": "content_block_delta", "index": index, "delta": {name: character}}
    yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _is_success(result):
    return result.get("response", {}).get("status_code") == 200


def _encode_results(results):
    """Encode results as JSONL. They are reversed, because providers do not promise to keep their order."""
    return "".join(f"{json.dumps(result)}\n" for result in reversed(list(results))).encode()
