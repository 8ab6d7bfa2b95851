"""The scriptable server, with OpenAI's Files and Batches, and Anthropic's Messages and Message Batches."""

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

from provider import Bytes, Handler, Provider, Refuse, Say, Seen, answer_to, sse

STOPS = {"stop": "end_turn", "length": "max_tokens"}
ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error"}
PAGE = 2


@dataclass
class Held:
    id: str
    # By custom id, in their order.
    bodies: dict
    fields: dict
    created_at: float = field(default_factory=time.time)
    results: dict = field(default_factory=dict)
    # None while it is open.
    ending: str | None = None
    is_cancelling: bool = False
    problems: list = field(default_factory=list)


class BatchHandler(Handler):
    def do_POST(self):
        if self.path.endswith(("/chat/completions", "/messages")):
            super().do_POST()
        else:
            self.route()

    def route(self):
        data, address = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        path = address.path.removeprefix("/v1")
        reply = self.server.before(self.command, path)
        if reply is None:
            with self.server.lock:
                reply = self.server.act(self.command, path, dict(parse_qsl(address.query)), data, self.headers)
            reply = self.server.after(self.command, path) or reply
        if isinstance(reply, Refuse):
            error = json.dumps({"error": {"code": reply.code, "message": reply.message}}).encode()
            reply = Bytes([error], "application/json", reply.status, reply.headers)
        elif not isinstance(reply, Bytes):
            reply = Bytes([reply if isinstance(reply, bytes) else json.dumps(reply).encode()], "application/json")
        with suppress(OSError):
            self.write(Seen(0, 0, "", {}, {}, path, 0), reply)

    do_GET = do_DELETE = route

    def spoken(self, seen, say):
        if not seen.path.endswith("/messages"):
            return super().spoken(seen, say)
        time.sleep(say.after_s)
        message = self.server.message(seen, say)
        if not seen.body["stream"]:
            return Bytes([json.dumps(message).encode()], "application/json", headers=say.headers)
        return Bytes([b"".join(map(sse, events_of(message)))], headers=say.headers)


def events_of(message):
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        whole = {"partial_json": json.dumps(block["input"])} if "input" in block else block
        texts = {name: text for name, text in whole.items() if name != "type"}
        opened = block | ({"input": {}} if "input" in block else dict.fromkeys(texts, ""))
        yield {"type": "content_block_start", "index": index, "content_block": opened}
        for name, text in texts.items():
            yield from ({"type": "content_block_delta", "index": index, "delta": {name: letter}} for letter in text)
    yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    yield {"type": "message_stop"}


class BatchProvider(Provider):
    """A batch ends when it is first looked at, unless `holds` is set. A cancelled one ends at the next look."""

    def __init__(self, name):
        super().__init__()
        self.RequestHandlerClass, self.name, self.is_inline = BatchHandler, name, name == "anthropic"
        self.batches, self.files, self.lock, self._numbers = {}, {}, threading.RLock(), count(1)
        self.holds, self.room, self._cached = False, math.inf, set()
        # Each may return a reply in place of the usual one. The second runs once the call has taken effect.
        self.before = self.after = lambda method, path: None
        self.validate = lambda bodies: []

    @property
    def sizes(self):
        return [len(batch.bodies) for batch in self.batches.values()]

    @property
    def billed(self):
        return sorted(seen.prompt for seen in self.seen if seen.usage)

    @property
    def live(self):
        return [seen for seen in self.seen if seen.path != "batch"]

    def work(self, lines=sys.maxsize, ending=None):
        """Run more lines of each open batch."""
        with self.lock:
            for batch in self._open():
                self._run(batch, lines)
                if ending:
                    self._end(batch, ending)

    def add_stranger(self, size):
        body = {"model": "theirs", "messages": [{"role": "user", "content": "theirs"}]}
        return self._hold({f"theirs-{n}": body for n in range(size)}, {})

    def message(self, seen, say):
        blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "s1"}] if "thinking" in seen.body else []
        for each in say.calls or ():
            function = each["function"]
            blocks.append(
                {
                    "type": "tool_use",
                    "id": each["id"],
                    "name": function["name"],
                    "input": json.loads(function["arguments"]),
                }
            )
        text = "" if say.calls else answer_to(seen.prompt) if say.text is None else say.text
        blocks += [{"type": "text", "text": text}] if text else []
        system = json.dumps(seen.body.get("system", ""))
        usage = {"input_tokens": 8 + len(json.dumps(seen.messages)) // 4, "output_tokens": 2 + len(text) // 4}
        if "cache_control" in system:
            usage["cache_read_input_tokens" if system in self._cached else "cache_creation_input_tokens"] = (
                len(system) // 4
            )
            self._cached.add(system)
        else:
            usage["input_tokens"] += len(system) // 4
        seen.usage = usage | (say.usage or {})
        stop_reason = "tool_use" if say.calls else STOPS.get(say.finish, say.finish)
        head = {"id": f"msg-{seen.number}", "type": "message", "model": seen.body["model"]}
        return head | {"content": blocks, "stop_reason": stop_reason, "usage": seen.usage}

    def act(self, method, path, query, data, headers):
        kind, name, verb = [*path.removeprefix("/messages").split("/")[1:], None, None][:3]
        if name and name not in (self.files if kind == "files" else self.batches):
            return Refuse(404, "not_found")
        if kind == "files":
            return self._on_file(method, name, query, data, headers)
        if not name:
            return (
                self._create(json.loads(data))
                if method == "POST"
                else self._page(map(self._view, self.batches.values()), query)
            )
        batch = self.batches[name]
        if verb == "results":
            return self._lines(batch.results.values())
        if verb == "cancel":
            batch.is_cancelling = not batch.ending
        elif method == "DELETE":
            batch.fields["is_deleted"] = True
        elif not batch.ending and (batch.problems or batch.is_cancelling or not self.holds):
            self._end(batch, "failed" if batch.problems else "cancelled" if batch.is_cancelling else "completed")
        return self._view(batch)

    def _on_file(self, method, name, query, data, headers):
        if method == "POST":
            form = message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + data)
            (part,) = (part for part in form.get_payload() if part.get_filename())
            return {"id": self._store(part.get_payload(decode=True), part.get_filename())}
        if method == "DELETE":
            return {"deleted": bool(self.files.pop(name))}
        listed = ({"id": key, "filename": filename} for key, (filename, _) in self.files.items())
        return self.files[name][1] if name else self._page(listed, query)

    def _store(self, data, filename="results.jsonl"):
        self.files[name := f"file-{next(self._numbers)}"] = filename, data
        return name

    def _page(self, items, query):
        items = list(items)[::-1]
        after = query.get("after_id" if self.is_inline else "after")
        rest = items[[item["id"] for item in items].index(after) + 1 :] if after else items
        return {"data": rest[:PAGE], "has_more": len(rest) > PAGE}

    def _open(self):
        return [batch for batch in self.batches.values() if not (batch.ending or batch.problems)]

    def _create(self, body):
        lines = body.pop("requests", None) or map(json.loads, self.files[body["input_file_id"]][1].splitlines())
        bodies = {line["custom_id"]: line.get("params") or line["body"] for line in lines}
        assert len({each["model"] for each in bodies.values()}) == 1 and not any(
            "stream" in each for each in bodies.values()
        )
        is_too_many = len(bodies) + sum(len(batch.bodies) for batch in self._open()) > self.room
        if is_too_many and self.is_inline:
            return Refuse(429)
        batch = self._hold(bodies, body)
        batch.problems = [{"code": "token_limit_exceeded"}] if is_too_many else self.validate(list(bodies.values()))
        return self._view(batch) | {"status": "validating"}

    def _hold(self, bodies, fields):
        batch = Held(f"batch_{next(self._numbers)}", bodies, fields)
        self.batches[batch.id] = batch
        return batch

    def _run(self, batch, lines):
        for custom_id, body in list(batch.bodies.items())[len(batch.results) :][:lines]:
            seen = self.arrived(body | {"stream": False}, {}, "batch")
            reply = self.script(seen) or Say()
            self.left()
            batch.results[custom_id] = {"custom_id": custom_id} | self._result(seen, reply)

    def _result(self, seen, reply):
        if isinstance(reply, Refuse):
            error = {
                "error": {
                    "type": ERROR_TYPES.get(reply.status, "api_error"),
                    "code": reply.code,
                    "message": reply.message,
                }
            }
            inline, status, body = {"type": "errored", "error": error}, reply.status, error
        elif self.is_inline:
            inline, status, body = {"type": "succeeded", "message": self.message(seen, reply)}, 200, None
        else:
            inline, status, body = None, 200, json.loads(Handler.spoken(None, seen, reply).pieces[0])
        response = {"status_code": status, "request_id": seen.request_id, "body": body}
        return {"result": inline} if self.is_inline else {"response": response}

    def _end(self, batch, ending):
        if ending == "completed":
            self._run(batch, sys.maxsize)
        batch.ending = ending
        answers = [each for each in batch.results.values() if each.get("response", {}).get("status_code") == 200]
        for custom_id in batch.bodies.keys() - batch.results.keys() if ending != "failed" else ():
            not_run = (
                {"result": {"type": ending.replace("ll", "l")}}
                if self.is_inline
                else {"error": {"code": f"batch_{ending}"}}
            )
            batch.results[custom_id] = {"custom_id": custom_id} | not_run
        others = [each for each in batch.results.values() if each.get("response", {}).get("status_code") != 200]
        for kind, results in () if self.is_inline else (("output", answers), ("error", others)):
            batch.fields[f"{kind}_file_id"] = self._store(self._lines(results)) if results else None

    def _lines(self, results):
        return "".join(f"{json.dumps(each)}\n" for each in reversed(list(results))).encode()

    def _view(self, batch):
        if not self.is_inline:
            status = batch.ending or ("cancelling" if batch.is_cancelling else "in_progress")
            return batch.fields | {"id": batch.id, "status": status, "errors": {"data": batch.problems}}
        counts = (
            Counter(each["result"]["type"] for each in batch.results.values())
            if batch.ending
            else {"processing": len(batch.bodies)}
        )
        return {
            "id": batch.id,
            "processing_status": "ended" if batch.ending else "canceling" if batch.is_cancelling else "in_progress",
            "created_at": datetime.fromtimestamp(batch.created_at, UTC).isoformat(),
            "request_counts": counts,
        }
