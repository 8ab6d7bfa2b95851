"""The chat completions dialect, which OpenAI defined and most providers accept.

`CHAT`, at the end of the module, combines the request encoder with `ChatReader`, which parses responses.
"""

import json
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from bulkgen.prompts.request import content_text, merge_system_messages
from bulkgen.providers.dialect import AnswerFormat, Dialect
from bulkgen.providers.errors import INCOMPLETE_STREAM, classify_answer, classify_finish_reason
from bulkgen.providers.parsing import merge_reasoning_details, parse_body, parse_label, parse_usage, set_reply_text
from bulkgen.providers.profiles import Profile
from bulkgen.providers.provider_tools import parse_web_searches
from bulkgen.providers.reply import CONTAINER_KEY, CONTENT_BLOCKS_KEY, CallFailure, FailureKind, Reply
from bulkgen.providers.tool_turns import is_json_object
from bulkgen.records import Json, Request
from bulkgen.text import fix_surrogates, make_json_safe, shorten, to_json_text

DECODE_ERRORS = (ValueError, msgspec.DecodeError, RecursionError)


def build_auth_headers(profile: Profile, key: str | None) -> dict[str, str]:
    if not key:
        return {}
    return {profile.key_header: f"Bearer {key}" if profile.key_header == "Authorization" else key}


def encode_request(
    request: Request, later_messages: list[Json], profile: Profile, answer_format: AnswerFormat | None
) -> Json:
    """Build the body of a chat completion request. `later_messages` are the tool turns and repairs so far."""
    messages = [*request.messages, *map(_drop_content_blocks, later_messages)] if later_messages else request.messages
    body: Json = {"model": request.model, "messages": messages, **request.params}
    if answer_format:
        if answer_format.instruction:
            body["messages"] = merge_system_messages(messages, after=answer_format.instruction)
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


class _Message(Struct, gc=False):
    """A whole assistant message, or a streamed delta of one."""

    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    refusal: Any = None
    tool_calls: list[Json] | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    # A gateway may report "stop" even though the upstream provider's reason, given here, was a failure.
    native_finish_reason: Any = None
    logprobs: Any = None
    error: Any = None


class _Chunk(Struct, gc=False):
    """A whole chat completion, or one chunk of a stream."""

    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    service_tier: Any = None
    x_groq: Any = None
    error: Any = None


class _TextDelta(Struct, gc=False):
    content: str
    reasoning_content: None = None
    reasoning: None = None
    reasoning_details: None = None
    refusal: None = None
    tool_calls: None = None


class _TextChoice(Struct, gc=False, kw_only=True):
    # The fields are in the order in which servers send them, because msgspec finds them fastest that way.
    index: Literal[0] = 0
    delta: _TextDelta
    finish_reason: None = None
    logprobs: None = None
    error: None = None


class _TextChunk(Struct, gc=False):
    """A chunk that holds only text, as nearly all do. The fields of type None make its decoder reject other chunks."""

    choices: tuple[_TextChoice]
    usage: None = None
    x_groq: None = None
    error: None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_decode_text_chunk = msgspec.json.Decoder(_TextChunk).decode


class ChatReader:
    """The `ReplyReader` that builds a reply from a chat completion, or from the chunks of a stream."""

    def __init__(self, *, streamed: bool) -> None:
        self.ended = False
        self.error: Any = None
        self._streamed = streamed
        self._received_done = False
        self._invalid_payload: bytes | None = None
        # Whether the lenient parser was used. Its text may contain lone surrogates, which are fixed once the fragments
        # are joined.
        self._used_lenient_parser = False
        self._id: Any = None
        self._model: Any = None
        self._usage: Any = None
        self._service_tier: Any = None
        self._finish_reason: str | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field: str | None = None
        self._reasoning_details: list[Json] = []
        self._refusal: list[str] = []
        self._tool_calls: _ToolCallAccumulator | None = None
        self._original_message: Json | None = None
        self._logprobs: list[Any] | None = None
        self._other_choices: dict[int, Json] | None = None

    @property
    def is_complete(self) -> bool:
        return self._received_done or self._finish_reason is not None

    def feed(self, payloads: list[bytes]) -> None:
        # This runs for every streamed token, so text-only chunks stay in the tight inner loop. Any other chunk leaves
        # that loop for `_add_payload`, and so does the first, which has the id.
        append_text = self._text.append
        remaining = iter(payloads)
        while not self.ended:
            try:
                for payload in remaining:
                    if self._id is None:
                        break
                    append_text(_decode_text_chunk(payload).choices[0].delta.content)
                else:
                    return
            except DECODE_ERRORS:
                pass
            self._add_payload(payload)

    def populate(self, reply: Reply) -> None:
        text = "".join(self._text)
        reasoning = "".join(self._reasoning)
        refusal = "".join(self._refusal)
        reply.finish_reason = self._finish_reason
        if self._used_lenient_parser:
            text = fix_surrogates(text)
            reasoning = fix_surrogates(reasoning)
            refusal = fix_surrogates(refusal)
            reply.finish_reason = make_json_safe(self._finish_reason)
        set_reply_text(reply, text, reasoning)
        if self._logprobs:
            reply.logprobs = make_json_safe(self._logprobs)
        if self._other_choices:
            reply.other_choices = make_json_safe([self._other_choices[index] for index in sorted(self._other_choices)])
        if self._service_tier:
            reply.service_tier = parse_label(self._service_tier)
        reply.completion_id = parse_label(self._id)
        reply.model = parse_label(self._model)
        reply.usage = parse_usage(self._usage) if isinstance(self._usage, dict) else None
        reply.web_searches = parse_web_searches(self._usage)
        if self._tool_calls:
            reply.message = self._original_message or self._build_message(text, reasoning, self._tool_calls.build())
        has_answer = bool(self._tool_calls or (reply.text and not reply.text.isspace()))
        reply.failure = self._find_protocol_failure() or classify_answer(reply.finish_reason, refusal, has_answer)

    def _add_payload(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self._received_done = True
            self.ended = True
            return
        chunk: _Chunk | None
        try:
            chunk = _decode_chunk(payload)
        except DECODE_ERRORS:
            chunk = self._decode_leniently(payload)
        if chunk is None:
            return
        self._id = chunk.id or self._id
        self._model = chunk.model or self._model
        self._usage = chunk.usage or self._usage
        self._service_tier = chunk.service_tier or self._service_tier
        if isinstance(chunk.x_groq, dict):
            self._usage = self._usage or chunk.x_groq.get("usage")
            if groq_error := chunk.x_groq.get("error"):
                self._end_with_error({"error": make_json_safe(groq_error)})
        if chunk.error:
            self._end_with_error(parse_body(payload))
        for choice in chunk.choices or ():
            if choice.index:
                self._add_other_choice(choice.index, choice)
            else:
                self._add_first_choice(choice, payload)

    def _decode_leniently(self, payload: bytes) -> _Chunk | None:
        """Decode what msgspec rejects: NaN, invalid UTF-8, half a surrogate pair, or [DONE] with spaces around it."""
        text = payload.decode("utf-8-sig", "replace").strip()
        if text == "[DONE]":
            self._received_done = True
            self.ended = True
        elif text:
            try:
                parsed = json.loads(text)
                self._used_lenient_parser = True
                make_json_safe(parsed)  # If the JSON is nested too deeply, this raises now and not in `populate`.
                if isinstance(parsed, list) and parsed:
                    parsed = parsed[0]
                return msgspec.convert(parsed, _Chunk)
            except (ValueError, msgspec.ValidationError, RecursionError):
                self._invalid_payload = payload
                self.ended = True
        return None

    def _end_with_error(self, error: Any) -> None:
        self.error = error
        self.ended = True

    def _add_first_choice(self, choice: _Choice, payload: bytes) -> None:
        # A stream should use `delta` and a whole response `message`, but some servers send the other one, or both.
        message = (choice.delta or choice.message) if self._streamed else (choice.message or choice.delta)
        if message:
            if type(message.content) is str:
                self._text.append(message.content)
            elif message.content:
                self._add_content_parts(message.content)
            has_reasoning = message.reasoning_content or message.reasoning or message.reasoning_details
            # Even empty reasoning is kept if it comes with a tool call or a refusal, so that the field is sent back.
            if has_reasoning or message.tool_calls or message.refusal:
                self._add_reasoning(message)
            if isinstance(message.refusal, str):
                self._refusal.append(message.refusal)
            if message.tool_calls:
                self._add_tool_calls(message.tool_calls, payload, is_delta=message is choice.delta)
        if choice.logprobs:
            self._logprobs = self._logprobs or []
            self._logprobs += _extract_logprobs(choice)
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason
        native_reason = choice.native_finish_reason
        upstream_failed = isinstance(native_reason, str) and classify_finish_reason(native_reason)
        if upstream_failed and not classify_finish_reason(self._finish_reason):
            self._finish_reason = native_reason
        if choice.error:
            self._end_with_error({"error": make_json_safe(choice.error)})

    def _add_other_choice(self, index: int, choice: _Choice) -> None:
        self._other_choices = self._other_choices or {}
        other = self._other_choices.setdefault(index, {"index": index, "content": "", "finish_reason": None})
        if message := choice.delta or choice.message:
            other["content"] += content_text(message.content)
            if message.tool_calls:
                other.setdefault("tool_calls", []).extend(message.tool_calls)
        if logprobs := _extract_logprobs(choice):
            other.setdefault("logprobs", []).extend(logprobs)
        other["finish_reason"] = choice.finish_reason or other["finish_reason"]

    def _add_content_parts(self, content: Any) -> None:
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict) and part.get("type") == "thinking":
                self._reasoning.append(content_text(make_json_safe(part.get("thinking"))))
            else:
                self._text.append(content_text([part]))

    def _add_reasoning(self, message: _Message) -> None:
        reasoning = message.reasoning_content or message.reasoning
        if isinstance(reasoning, str):
            self._reasoning.append(reasoning)
            self._reasoning_field = "reasoning_content" if message.reasoning_content else "reasoning"
        if isinstance(message.reasoning_details, list):
            merge_reasoning_details(self._reasoning_details, message.reasoning_details)

    def _add_tool_calls(self, tool_calls: list[Json], payload: bytes, *, is_delta: bool) -> None:
        self._tool_calls = self._tool_calls or _ToolCallAccumulator()
        self._tool_calls.add(tool_calls, are_deltas=is_delta)
        if is_delta:
            return
        # A whole message is sent back exactly as it arrived, including the fields that `_Message` does not declare.
        body = parse_body(payload)
        if isinstance(body, dict):
            self._original_message = next(
                choice["message"] for choice in body["choices"] if not choice.get("index") and choice.get("message")
            )

    def _build_message(self, text: str, reasoning: str, tool_calls: list[Json]) -> Json:
        """Rebuild the assistant's message from a stream, with its reasoning, which some providers need sent back."""
        message: Json = {"role": "assistant", "content": text}
        if self._reasoning_field:
            message[self._reasoning_field] = reasoning
        if self._reasoning_details:
            message["reasoning_details"] = make_json_safe(self._reasoning_details)
        message["tool_calls"] = tool_calls
        return message

    def _find_protocol_failure(self) -> CallFailure | None:
        """Return a failure if what arrived is not a whole chat completion."""
        # Invalid data after a stream's finish reason does not affect the answer.
        if self._invalid_payload is not None and not (self._streamed and self._finish_reason):
            excerpt = shorten(self._invalid_payload.decode(errors="replace"), 200)
            return CallFailure(FailureKind.TRANSIENT, "bad_response", f"The reply is not a chat completion: {excerpt}")
        if self._streamed:
            return None if self.is_complete else INCOMPLETE_STREAM
        if not (self._id or self._usage or self._finish_reason or self._text or self._tool_calls):
            return CallFailure(
                FailureKind.TRANSIENT, "bad_response", "The reply is blank, or is not a chat completion."
            )
        return None


class _PartialToolCall(NamedTuple):
    fields: Json
    argument_fragments: list[str]

    def merge(self, delta: Json) -> None:
        """Append the delta's arguments, and take any other field that it sets."""
        self.fields.update((key, value) for key, value in delta.items() if value and key not in ("index", "function"))
        function = delta.get("function")
        if not isinstance(function, dict):
            return
        self.fields["function"].update((key, value) for key, value in function.items() if value and key != "arguments")
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            self.argument_fragments.append(arguments)
        elif arguments is not None:
            self.argument_fragments.append(to_json_text(make_json_safe(arguments)))

    def is_followed_by(self, delta: Json) -> bool:
        """Return whether this call is complete and the delta starts another, by naming a function and its arguments."""
        function = delta.get("function")
        has_call = isinstance(function, dict) and function.get("name") and function.get("arguments")
        return bool(has_call) and is_json_object("".join(self.argument_fragments))

    def build(self) -> Any:
        function = self.fields["function"] | {"arguments": "".join(self.argument_fragments)}
        return make_json_safe(self.fields | {"function": function})


class _ToolCallAccumulator:
    """Joins the tool calls that a stream delivers as deltas."""

    def __init__(self) -> None:
        self._calls: list[_PartialToolCall] = []
        self._position_by_id: dict[str, int] = {}
        self._position_by_index: dict[int, int] = {}

    def add(self, tool_calls: list[Json], *, are_deltas: bool) -> None:
        for tool_call in tool_calls:
            position = self._assign_position(tool_call) if are_deltas else len(self._calls)
            if position == len(self._calls):
                self._calls.append(_PartialToolCall({"id": "", "type": "function", "function": {"name": ""}}, []))
            self._calls[position].merge(tool_call)

    def build(self) -> list[Json]:
        return [call.build() for call in self._calls]

    def _assign_position(self, delta: Json) -> int:
        """Return the position of the call that a delta belongs to, which is one past the end for a new call.

        A new id starts a call. A delta with no id is matched by its index, and one with neither extends the last call.
        Some servers give every call the same id and index, or none, so a complete call is not extended by another.
        """
        call_id = delta.get("id")
        index = delta.get("index")
        new_position = len(self._calls)
        if call_id and isinstance(call_id, str):
            # Some servers reuse ids, so a new index starts a call even if its id is known.
            is_new_index = isinstance(index, int) and index not in self._position_by_index
            position = new_position if is_new_index else self._position_by_id.get(call_id, new_position)
        elif isinstance(index, int):
            position = self._position_by_index.get(index, new_position)
        else:
            position = max(0, new_position - 1)
        if position < new_position and self._calls[position].is_followed_by(delta):
            position = new_position
        if call_id and isinstance(call_id, str):
            self._position_by_id[call_id] = position
        if isinstance(index, int):
            self._position_by_index[index] = position
        return position


def _drop_content_blocks(message: Json) -> Json:
    """Remove Anthropic's content blocks, which a message has if its conversation began in the Messages dialect."""
    return {name: value for name, value in message.items() if name not in (CONTENT_BLOCKS_KEY, CONTAINER_KEY)}


def _extract_logprobs(choice: _Choice) -> list[Any]:
    logprobs = choice.logprobs
    if isinstance(logprobs, dict):
        logprobs = logprobs.get("content", [logprobs])
    return logprobs if isinstance(logprobs, list) else []


CHAT = Dialect("/chat/completions", build_auth_headers, encode_request, ChatReader)
