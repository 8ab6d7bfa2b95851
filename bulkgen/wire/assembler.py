"""Builds one reply out of a JSON body, or out of a stream's chunks."""

import json
from typing import Any

import msgspec

from bulkgen.prompts.request import text_of
from bulkgen.text import Json, load_json, mend, mend_all, shorten
from bulkgen.wire.chunks import Choice, Chunk, Message, PlainChunk
from bulkgen.wire.finishes import STREAM_CUT, fault_in_finish, sort_answer
from bulkgen.wire.reply import Fault, FaultKind, Reply
from bulkgen.wire.thinking import add_reasoning_details, put_text
from bulkgen.wire.tool_calls import ToolCalls
from bulkgen.wire.usage import read_usage

LONGEST_LABEL = 500


_decode_chunk = msgspec.json.Decoder(Chunk).decode
_decode_plain = msgspec.json.Decoder(PlainChunk).decode
UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


class Assembler:
    """Takes payloads in order. It never raises: what it cannot read becomes a fault."""

    def __init__(self, *, streamed: bool) -> None:
        self._streamed = streamed
        self.ended = False
        self.error: Any = None
        self._done = False
        self._garbled: bytes | None = None
        # Whether any payload needed the lenient parser, so that its text may need mending.
        self._loose = False
        self._id = self._model = self._usage = self._service_tier = None
        self._finish_reason: str | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field: str | None = None
        self._reasoning_details: list[Json] = []
        self._refusal: list[str] = []
        self._calls: ToolCalls | None = None
        self._message: Json | None = None
        self._logprobs: list[Any] | None = None
        self._others: dict[int, Json] | None = None

    def add(self, payloads: list[bytes]) -> None:
        """Plain chunks stay in the inner loop. Any other, and the first, which has the id, go to `_add_any`."""
        add_text, rest = self._text.append, iter(payloads)
        while not self.ended:
            try:
                for payload in rest:
                    if self._id is None:
                        break
                    add_text(_decode_plain(payload).choices[0].delta.content)
                else:
                    return
            except UNREADABLE:
                pass
            self._add_any(payload)

    def _add_any(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self._done = self.ended = True
            return
        chunk: Chunk | None
        try:
            chunk = _decode_chunk(payload)
        except UNREADABLE:
            chunk = self._read_loosely(payload)
        if chunk is None:
            return
        self._id, self._model = chunk.id or self._id, chunk.model or self._model
        if chunk.usage:
            self._usage = chunk.usage
        self._service_tier = chunk.service_tier or self._service_tier
        if isinstance(chunk.x_groq, dict):
            self._usage = self._usage or chunk.x_groq.get("usage")
            if stopped := chunk.x_groq.get("error"):
                self.error, self.ended = {"error": mend_all(stopped)}, True
        if chunk.error:
            self.error, self.ended = read_json(payload), True
        for choice in chunk.choices or ():
            if not choice.index:
                self._add_choice(choice, payload)
            else:
                self._add_other(choice.index, choice)

    def _add_other(self, index: int, choice: Choice) -> None:
        self._others = self._others or {}
        other = self._others.setdefault(index, {"index": index, "content": "", "finish_reason": None})
        if part := choice.delta or choice.message:
            other["content"] += text_of(part.content)
            if part.tool_calls:
                other.setdefault("tool_calls", []).extend(part.tool_calls)
        if logprobs := _logprobs_in(choice):
            other.setdefault("logprobs", []).extend(logprobs)
        other["finish_reason"] = choice.finish_reason or other["finish_reason"]

    def _add_choice(self, choice: Choice, payload: bytes) -> None:
        # Some servers send the other field, or both.
        if part := (choice.delta or choice.message) if self._streamed else (choice.message or choice.delta):
            if type(part.content) is str:
                self._text.append(part.content)
            elif part.content:
                self._add_parts(part.content)
            if part.tool_calls or part.reasoning_content or part.reasoning or part.refusal or part.reasoning_details:
                self._add_extras(part, None if part is choice.delta else payload)
        if choice.logprobs:
            self._logprobs = self._logprobs or []
            self._logprobs += _logprobs_in(choice)
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason
        native = choice.native_finish_reason
        if isinstance(native, str) and fault_in_finish(native) and not fault_in_finish(self._finish_reason):
            self._finish_reason = native
        if choice.error:
            self.error, self.ended = {"error": mend_all(choice.error)}, True

    def _read_loosely(self, payload: bytes) -> Chunk | None:
        """For what the strict decoder refuses: NaN, bad bytes, half a surrogate pair, an end mark with spaces."""
        text = payload.decode("utf-8-sig", "replace").strip()
        if text == "[DONE]":
            self._done = self.ended = True
        elif text:
            try:
                self._loose, parsed = True, json.loads(text)
                mend_all(parsed)  # refuses here, not later, what is nested too deeply
                return msgspec.convert(parsed[0] if isinstance(parsed, list) and parsed else parsed, Chunk)
            except (ValueError, msgspec.ValidationError, RecursionError):
                self._garbled, self.ended = payload, True
        return None

    def _add_parts(self, content: Any) -> None:
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict) and part.get("type") == "thinking":
                self._reasoning.append(text_of(mend_all(part.get("thinking"))))
            else:
                self._text.append(text_of([part]))

    def _add_extras(self, part: Message, whole: bytes | None) -> None:
        """`whole` is the payload if `part` is a whole message, and None if it is a delta."""
        if isinstance(reasoning := part.reasoning_content or part.reasoning, str):
            self._reasoning.append(reasoning)
            self._reasoning_field = "reasoning_content" if part.reasoning_content else "reasoning"
        if isinstance(part.reasoning_details, list):
            add_reasoning_details(self._reasoning_details, part.reasoning_details)
        if isinstance(part.refusal, str):
            self._refusal.append(part.refusal)
        if part.tool_calls:
            self._calls = self._calls or ToolCalls()
            self._calls.add(part.tool_calls, in_pieces=whole is None)
            if whole is not None and isinstance(body := read_json(whole), dict):
                self._message = next(c["message"] for c in body["choices"] if not c.get("index") and c.get("message"))

    @property
    def complete(self) -> bool:
        return self._done or self._finish_reason is not None

    def fill(self, reply: Reply) -> None:
        """Put what was read into the reply, with any fault but an error object, which needs the headers to sort."""
        text, reasoning, refusal = "".join(self._text), "".join(self._reasoning), "".join(self._refusal)
        reply.finish_reason = self._finish_reason
        if self._loose:
            text, reasoning, refusal = mend(text), mend(reasoning), mend(refusal)
            reply.finish_reason = mend_all(self._finish_reason)
        put_text(reply, text, reasoning)
        if self._logprobs:
            reply.logprobs = mend_all(self._logprobs)
        if self._others:
            reply.other_choices = mend_all([self._others[index] for index in sorted(self._others)])
        if self._service_tier:
            reply.service_tier = label_of(self._service_tier)
        reply.completion_id, reply.model = label_of(self._id), label_of(self._model)
        reply.usage = read_usage(self._usage) if isinstance(self._usage, dict) else None
        if self._calls:
            # Some providers need their reasoning back with the calls that it led to.
            thought: Json = {self._reasoning_field: reasoning} if self._reasoning_field else {}
            if self._reasoning_details:
                thought["reasoning_details"] = mend_all(self._reasoning_details)
            streamed_message = {"role": "assistant", "content": text, **thought, "tool_calls": self._calls.whole()}
            reply.message = self._message or streamed_message
        has_answer = bool(self._calls or (reply.text and not reply.text.isspace()))
        reply.fault = self._delivery_fault() or sort_answer(reply.finish_reason, refusal, has_answer)

    def _delivery_fault(self) -> Fault | None:
        """Why what arrived is not a whole completion, if it is not."""
        # Rubbish after a stream's last word costs the answer nothing.
        if self._garbled is not None and not (self._streamed and self._finish_reason):
            start = shorten(self._garbled.decode(errors="replace"), 200)
            return Fault(FaultKind.TRANSIENT, "bad_response", f"The reply is not a chat completion: {start}")
        if self._streamed:
            if not self.complete:
                return STREAM_CUT
        elif not (self._id or self._usage or self._finish_reason or self._text or self._calls):
            return Fault(FaultKind.TRANSIENT, "bad_response", "The reply is blank, or is not a chat completion.")
        return None


def _logprobs_in(choice: Choice) -> list[Any]:
    found = choice.logprobs.get("content", [choice.logprobs]) if isinstance(choice.logprobs, dict) else choice.logprobs
    return found if isinstance(found, list) else []


def read_json(body: bytes) -> Any:
    """The body's JSON, or its text when it has none."""
    text = body.decode("utf-8-sig", "replace")
    try:
        return load_json(text)
    except ValueError:
        return text


def label_of(value: object) -> str | None:
    return mend(str(value))[:LONGEST_LABEL] if isinstance(value, str | int) else None
