"""Builds one reply out of a Messages body, or out of its stream's events."""

import json
from collections import defaultdict
from typing import Any

from bulkgen.prompts.request import text_of
from bulkgen.text import Json, json_text, load_json, mend, mend_all, shorten
from bulkgen.wire.assembler import label_of
from bulkgen.wire.finishes import STREAM_CUT, sort_answer
from bulkgen.wire.reply import BLOCKS, Fault, FaultKind, Reply, Usage
from bulkgen.wire.thinking import put_text
from bulkgen.wire.usage import count_in, read_usage

FINISHES = {
    **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json")
COST_FIELDS = ("cost", "cost_details", "is_byok")
MISSHAPEN = (ValueError, KeyError, TypeError, AttributeError, IndexError)


class MessageReader:
    """Takes payloads in order. It never raises: what it cannot read becomes a fault."""

    def __init__(self, *, streamed: bool) -> None:
        self._streamed = streamed
        self.ended = False
        self.error: Any = None
        self._garbled: bytes | None = None
        self._has_broken_input = False
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        # By a block's index and field. They are mended once joined, since a surrogate pair may be split between two.
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)

    @property
    def complete(self) -> bool:
        return self._message.get("stop_reason") is not None

    def add(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            if self.ended or payload.strip() in (b"", b"[DONE]"):
                continue
            try:
                self._add_event(json.loads(payload.decode("utf-8-sig", "replace")))
            except (*MISSHAPEN, RecursionError):
                self._garbled, self.ended = payload, True

    def _add_event(self, event: Json) -> None:
        kind = event.get("type")
        if event.get("error"):
            self.error, self.ended = mend_all(event), True
        elif kind == "content_block_delta":
            for name in STREAMED_FIELDS:
                if isinstance(piece := event["delta"].get(name), str):
                    self._pieces[int(event["index"]), name].append(piece)
        elif kind == "content_block_start":
            self._blocks[int(event["index"])] = dict(mend_all(event["content_block"]))
        elif kind == "message_delta":
            self._message |= mend_all(event["delta"])
            self._usage |= {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
        elif kind == "message_stop":
            self.ended = True
        elif kind == "message_start" or not self._streamed:
            self._message = dict(mend_all(event["message"] if kind == "message_start" else event))
            self._usage = dict(self._message.get("usage") or {})
            self._blocks = {index: dict(block) for index, block in enumerate(self._message.get("content") or ())}

    def fill(self, reply: Reply) -> None:
        blocks, stop_reason = self._whole_blocks(), label_of(self._message.get("stop_reason"))
        text, thinking = (
            "".join(text_of(each.get(kind)) for each in blocks if each.get("type") == kind)
            for kind in ("text", "thinking")
        )
        put_text(reply, text, thinking)
        reply.finish_reason = FINISHES.get(stop_reason or "", stop_reason)
        reply.completion_id, reply.model = label_of(self._message.get("id")), label_of(self._message.get("model"))
        if self.complete or not self._streamed:  # before its end, a stream has not counted its output
            reply.usage = _read_usage(self._usage)
        if calls := [_call_of(block) for block in blocks if block.get("type") == "tool_use"]:
            reply.message = {"role": "assistant", "content": text, "tool_calls": calls, BLOCKS: blocks}
        has_answer = bool(calls or (reply.text or "").strip())
        reply.fault = self._delivery_fault() or sort_answer(reply.finish_reason, None, has_answer)

    def _whole_blocks(self) -> list[Json]:
        for (index, name), pieces in self._pieces.items():
            block, text = self._blocks.setdefault(index, {"type": name}), mend("".join(pieces))
            if name != "partial_json":
                block[name] = text_of(block.get(name)) + text
            elif text:
                try:
                    block["input"] = load_json(text)
                except ValueError:
                    self._has_broken_input = True
        self._pieces.clear()
        return [self._blocks[index] for index in sorted(self._blocks)]

    def _delivery_fault(self) -> Fault | None:
        if self._streamed and not self.complete:
            return STREAM_CUT
        if self._message.get("stop_reason") == "tool_use" and self._has_broken_input:
            return Fault(FaultKind.TRANSIENT, "bad_response", "The arguments of a tool call are not JSON.")
        if not self._streamed and (self._garbled is not None or "content" not in self._message):
            start = shorten(self._garbled.decode(errors="replace") if self._garbled else json_text(self._message), 200)
            return Fault(FaultKind.TRANSIENT, "bad_response", f"The reply is not a message: {start}")
        return None


def _call_of(block: Json) -> Json:
    function = {"name": block.get("name"), "arguments": json_text(block.get("input") or {})}
    return {"id": block.get("id"), "type": "function", "function": function}


def _read_usage(usage: Json) -> Usage | None:
    """`input_tokens` leaves out what was read from the cache or written to it."""
    plain, output = count_in(usage.get("input_tokens")), count_in(usage.get("output_tokens"))
    read, written = count_in(usage.get("cache_read_input_tokens")), count_in(usage.get("cache_creation_input_tokens"))
    prompt = None if plain is None else plain + (read or 0) + (written or 0)
    found = read_usage(
        {"prompt_tokens": prompt, "completion_tokens": output}
        | {name: usage[name] for name in COST_FIELDS if name in usage}
    )
    if found:
        by_lifetime = usage.get("cache_creation")
        found.cached_tokens, found.cache_write_tokens = read, written
        if isinstance(by_lifetime, dict):
            found.cache_write_1h_tokens = count_in(by_lifetime.get("ephemeral_1h_input_tokens")) or None
    return found
