"""The chat completions dialect."""

import json
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from bulkgen.prompts.request import text_of, with_system
from bulkgen.providers.dialect import AnswerFormat, Dialect
from bulkgen.providers.errors import STREAM_CUT, fault_in_finish, sort_answer
from bulkgen.providers.parsing import UNREADABLE, add_reasoning_details, label_of, put_text, read_json, read_usage
from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import BLOCKS, Fault, FaultKind, Reply
from bulkgen.records import Json, Request
from bulkgen.text import fix_surrogates, json_text, make_json_safe, shorten


def _encode(request: Request, later: list[Json], profile: Profile, answer_format: AnswerFormat | None) -> Json:
    messages = [*request.messages, *map(_without_blocks, later)] if later else request.messages
    body: dict[str, Any] = {"model": request.model, "messages": messages, **request.params}
    if answer_format:
        if answer_format.instruction:
            body["messages"] = with_system(messages, after=answer_format.instruction)
        if answer_format.response_format:
            body["response_format"] = answer_format.response_format
    if request.max_tokens is not None:
        body[profile.max_tokens_field] = request.max_tokens
    if "seed" in body and profile.seed_field != "seed":
        body[profile.seed_field] = body.pop("seed")
    body["stream"] = profile.streams
    if profile.streams and profile.needs_stream_options:
        body["stream_options"] = {"include_usage": True}
    return body


def key_headers(profile: Profile, key: str | None) -> dict[str, str]:
    return {profile.key_header: f"Bearer {key}" if profile.key_header == "Authorization" else key} if key else {}


def _without_blocks(message: Json) -> Json:
    """A conversation may have begun in another dialect."""
    return {name: value for name, value in message.items() if name != BLOCKS}


# The shapes of a chat completion, and of a stream's chunks.


class Message(Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    refusal: Any = None
    tool_calls: list[Json] | None = None


class Choice(Struct, gc=False):
    index: int | None = 0
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None
    # A gateway's word for it can be kinder than that of the provider behind it.
    native_finish_reason: Any = None
    logprobs: Any = None
    error: Any = None


class Chunk(Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[Choice] | None = None
    usage: Any = None
    service_tier: Any = None
    x_groq: Any = None
    error: Any = None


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
                self.error, self.ended = {"error": make_json_safe(stopped)}, True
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
            self.error, self.ended = {"error": make_json_safe(choice.error)}, True

    def _read_loosely(self, payload: bytes) -> Chunk | None:
        """For what the strict decoder refuses: NaN, bad bytes, half a surrogate pair, an end mark with spaces."""
        text = payload.decode("utf-8-sig", "replace").strip()
        if text == "[DONE]":
            self._done = self.ended = True
        elif text:
            try:
                self._loose, parsed = True, json.loads(text)
                make_json_safe(parsed)  # refuses here, not later, what is nested too deeply
                return msgspec.convert(parsed[0] if isinstance(parsed, list) and parsed else parsed, Chunk)
            except (ValueError, msgspec.ValidationError, RecursionError):
                self._garbled, self.ended = payload, True
        return None

    def _add_parts(self, content: Any) -> None:
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict) and part.get("type") == "thinking":
                self._reasoning.append(text_of(make_json_safe(part.get("thinking"))))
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
            text, reasoning, refusal = fix_surrogates(text), fix_surrogates(reasoning), fix_surrogates(refusal)
            reply.finish_reason = make_json_safe(self._finish_reason)
        put_text(reply, text, reasoning)
        if self._logprobs:
            reply.logprobs = make_json_safe(self._logprobs)
        if self._others:
            reply.other_choices = make_json_safe([self._others[index] for index in sorted(self._others)])
        if self._service_tier:
            reply.service_tier = label_of(self._service_tier)
        reply.completion_id, reply.model = label_of(self._id), label_of(self._model)
        reply.usage = read_usage(self._usage) if isinstance(self._usage, dict) else None
        if self._calls:
            # Some providers need their reasoning back with the calls that it led to.
            thought: Json = {self._reasoning_field: reasoning} if self._reasoning_field else {}
            if self._reasoning_details:
                thought["reasoning_details"] = make_json_safe(self._reasoning_details)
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


CHAT = Dialect("/chat/completions", key_headers, _encode, Assembler)


class PlainDelta(Struct, gc=False):
    content: str
    reasoning_content: None = None
    reasoning: None = None
    reasoning_details: None = None
    refusal: None = None
    tool_calls: None = None


class PlainChoice(Struct, gc=False):
    delta: PlainDelta
    index: Literal[0] = 0
    finish_reason: None = None
    logprobs: None = None
    error: None = None


class PlainChunk(Struct, gc=False):
    """A chunk that holds text and nothing else, as nearly all do. Its decoder refuses any other."""

    choices: tuple[PlainChoice]
    usage: None = None
    x_groq: None = None
    error: None = None


# Joins tool calls that arrive in pieces.


class _Call(NamedTuple):
    fields: Json
    argument_pieces: list[str]


class ToolCalls:
    """A new id starts a call; else a piece goes by its index; else it extends the last call."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_id: dict[str, int] = {}
        self._by_index: dict[int, int] = {}

    def add(self, pieces: list[Json], *, in_pieces: bool) -> None:
        for piece in pieces:
            place = self._place(piece) if in_pieces else len(self._calls)
            if place == len(self._calls):
                self._calls.append(_Call({"id": "", "type": "function", "function": {"name": ""}}, []))
            _extend(self._calls[place], piece)

    def _place(self, piece: Json) -> int:
        call_id, index, new = piece.get("id"), piece.get("index"), len(self._calls)
        if call_id and isinstance(call_id, str):
            # One id under a fresh index is a second call from a server that reuses ids.
            reused = isinstance(index, int) and index not in self._by_index
            place = self._by_id[call_id] = new if reused else self._by_id.get(call_id, new)
        elif isinstance(index, int):
            place = self._by_index.get(index, new)
        else:
            place = max(0, new - 1)
        if isinstance(index, int):
            self._by_index[index] = place
        return place

    def whole(self) -> list[Json]:
        return [_joined(call) for call in self._calls]


def _extend(call: _Call, piece: Json) -> None:
    call.fields.update((key, value) for key, value in piece.items() if value and key not in ("index", "function"))
    if isinstance(function := piece.get("function"), dict):
        call.fields["function"].update((key, value) for key, value in function.items() if value and key != "arguments")
        if (more := function.get("arguments")) is not None:
            call.argument_pieces.append(more if isinstance(more, str) else json_text(make_json_safe(more)))


def _joined(call: _Call) -> Any:
    function = call.fields["function"] | {"arguments": "".join(call.argument_pieces)}
    return make_json_safe(call.fields | {"function": function})


# Builds one reply out of a JSON body, or out of a stream's chunks.


_decode_chunk = msgspec.json.Decoder(Chunk).decode
_decode_plain = msgspec.json.Decoder(PlainChunk).decode


def _logprobs_in(choice: Choice) -> list[Any]:
    found = choice.logprobs.get("content", [choice.logprobs]) if isinstance(choice.logprobs, dict) else choice.logprobs
    return found if isinstance(found, list) else []
