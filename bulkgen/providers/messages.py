"""The dialect of Anthropic's Messages API.

Requests and conversations are stored in the chat completions format, so this module translates them when they are sent
and translates the responses back. `MESSAGES`, at the end of the module, combines the two directions.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from typing import Any

from bulkgen.prompts.request import content_text, merge_system_messages
from bulkgen.providers.chat import build_auth_headers
from bulkgen.providers.dialect import AnswerFormat, Dialect
from bulkgen.providers.empty_fields import EMPTY_CONTENT, is_blank_text
from bulkgen.providers.errors import INCOMPLETE_STREAM, classify_answer
from bulkgen.providers.parsing import parse_count, parse_label, parse_usage, set_reply_text
from bulkgen.providers.profiles import CHAT_ONLY_PARAMS, Profile
from bulkgen.providers.provider_tools import find_answer_start, is_paused_turn, parse_web_searches
from bulkgen.providers.reply import CONTAINER_KEY, CONTENT_BLOCKS_KEY, CallFailure, FailureKind, Reply
from bulkgen.records import Json, Request, Usage
from bulkgen.text import fix_surrogates, load_json, make_json_safe, shorten, to_json_text

# The later version rejects `temperature`, even for models that support it.
API_VERSION = "2023-06-01"
# The API requires `max_tokens`, so an answer gets this many if the job sets none.
DEFAULT_MAX_TOKENS = 4096
DATA_URL_PATTERN = re.compile(r"data:([\w/.+-]+);base64,")
TOOL_CHOICE_TYPES = {"auto": "auto", "required": "any", "none": "none"}
FINISH_REASON_BY_STOP_REASON = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")
COST_FIELDS = ("cost", "cost_details", "is_byok")
# Events are not validated first, so one with the wrong shape raises one of these.
MALFORMED_EVENT_ERRORS = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


def build_headers(profile: Profile, key: str | None) -> dict[str, str]:
    headers = {"anthropic-version": API_VERSION}
    if key:
        headers["x-api-key"] = key
    if profile.name != "anthropic":
        # Another vendor's server may expect the key in either header.
        headers |= build_auth_headers(profile, key)
    return headers


def encode_request(
    request: Request, later_messages: list[Json], profile: Profile, answer_format: AnswerFormat | None
) -> Json:
    """Build the body of a Messages request. `later_messages` are the tool turns and repairs so far."""
    messages = [
        message | {"role": "system"} if message["role"] == "developer" else message
        for message in (*request.messages, *later_messages)
    ]
    messages = merge_system_messages(messages, after=answer_format.instruction if answer_format else None)
    body: Json = {"model": request.model, "max_tokens": request.max_tokens or default_max_tokens(request.params)}
    if messages and messages[0]["role"] == "system":
        body["system"] = messages.pop(0)["content"]
    body["messages"] = _convert_messages(_join_paused_turns(messages) if later_messages else messages)
    params = dict(request.params)
    if answer_format and answer_format.response_format:
        params["response_format"] = answer_format.response_format
    body |= _convert_params(params)
    for message in later_messages:
        if CONTAINER_KEY in message and not isinstance(body.get("container"), dict):
            body["container"] = message[CONTAINER_KEY]
    body["stream"] = profile.streams
    return body


def default_max_tokens(params: Json) -> int:
    """Return the limit for a request that sets none. Thinking counts against the limit, so its budget is added."""
    thinking = params.get("thinking")
    thinking_budget = parse_count(thinking.get("budget_tokens")) if isinstance(thinking, dict) else None
    return DEFAULT_MAX_TOKENS + (thinking_budget or 0)


class MessagesReader:
    """The `ReplyReader` that builds a reply from a Messages response, or from the events of a stream."""

    def __init__(self, *, streamed: bool) -> None:
        self.ended = False
        self.error: Any = None
        self._streamed = streamed
        self._invalid_payload: bytes | None = None
        self._has_invalid_tool_input = False
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        # The keys are a block's index and field. Surrogates are fixed after joining, as a pair may span two fragments.
        self._fragments: dict[tuple[int, str], list[str]] = defaultdict(list)

    @property
    def is_complete(self) -> bool:
        return self._message.get("stop_reason") is not None

    def feed(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            if self.ended or payload.strip() in (b"", b"[DONE]"):
                continue
            try:
                self._add_event(json.loads(payload.decode("utf-8-sig", "replace")))
            except MALFORMED_EVENT_ERRORS:
                self._invalid_payload = payload
                self.ended = True

    def populate(self, reply: Reply) -> None:
        blocks = self._build_blocks()
        answer_start = find_answer_start(blocks)
        text = _join_blocks(blocks[answer_start:], "text")
        reply.used_provider_tools = answer_start > 0
        reply.web_searches = parse_web_searches(self._usage)
        set_reply_text(reply, text, _join_blocks(blocks, "thinking"))
        stop_reason = parse_label(self._message.get("stop_reason"))
        reply.finish_reason = FINISH_REASON_BY_STOP_REASON.get(stop_reason or "", stop_reason)
        reply.completion_id = parse_label(self._message.get("id"))
        reply.model = parse_label(self._message.get("model"))
        reply.speed = parse_label(self._usage.get("speed"))
        if self.is_complete or not self._streamed:  # A stream counts its output tokens only at the end.
            reply.usage = _convert_usage(self._usage)
        tool_calls = [_to_tool_call(block) for block in blocks if block.get("type") == "tool_use"]
        is_paused = stop_reason == "pause_turn" and reply.used_provider_tools
        if tool_calls or is_paused:
            reply.message = self._build_message(text, tool_calls, blocks)
        reply.failure = self._find_protocol_failure()
        if reply.failure is None and not is_paused:
            has_answer = bool(tool_calls or (reply.text or "").strip())
            reply.failure = classify_answer(reply.finish_reason, None, has_answer)

    def _build_message(self, text: str, tool_calls: list[Json], blocks: list[Json]) -> Json:
        """Return the reply as a chat message that can be sent back in the next request."""
        message: Json = {"role": "assistant", "content": text, CONTENT_BLOCKS_KEY: blocks}
        if tool_calls:
            message["tool_calls"] = tool_calls
        container = self._message.get("container")
        if isinstance(container, dict) and isinstance(container.get("id"), str):
            message[CONTAINER_KEY] = container["id"]
        return message

    def _add_event(self, event: Json) -> None:
        """Apply one event of a stream, or the whole response if it is not streamed."""
        event_type = event.get("type")
        if event.get("error"):
            self.error = make_json_safe(event)
            self.ended = True
        elif event_type == "content_block_delta":
            for field in DELTA_FIELDS:
                fragment = event["delta"].get(field)
                if isinstance(fragment, str):
                    self._fragments[int(event["index"]), field].append(fragment)
        elif event_type == "content_block_start":
            self._blocks[int(event["index"])] = dict(make_json_safe(event["content_block"]))
        elif event_type == "message_delta":
            self._message |= make_json_safe(event["delta"])
            self._usage |= {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
        elif event_type == "message_stop":
            self.ended = True
        elif event_type == "message_start" or not self._streamed:
            self._message = dict(make_json_safe(event["message"] if event_type == "message_start" else event))
            self._usage = dict(self._message.get("usage") or {})
            self._blocks = {index: dict(block) for index, block in enumerate(self._message.get("content") or ())}

    def _build_blocks(self) -> list[Json]:
        """Join the streamed fragments into their content blocks, and return the blocks in order."""
        for (index, field), fragments in self._fragments.items():
            block = self._blocks.setdefault(index, {"type": field})
            text = fix_surrogates("".join(fragments))
            if field != "partial_json":
                block[field] = content_text(block.get(field)) + text
            elif text:
                try:
                    block["input"] = load_json(text)
                except ValueError:
                    self._has_invalid_tool_input = True
        self._fragments.clear()
        return [self._blocks[index] for index in sorted(self._blocks)]

    def _find_protocol_failure(self) -> CallFailure | None:
        """Return a failure if what arrived is not a whole, well-formed message."""
        if self._streamed and not self.is_complete:
            return INCOMPLETE_STREAM
        if self._message.get("stop_reason") == "tool_use" and self._has_invalid_tool_input:
            return CallFailure(FailureKind.TRANSIENT, "bad_response", "The arguments of a tool call are not JSON.")
        if not self._streamed and (self._invalid_payload is not None or "content" not in self._message):
            body = (
                self._invalid_payload.decode(errors="replace") if self._invalid_payload else to_json_text(self._message)
            )
            return CallFailure(
                FailureKind.TRANSIENT, "bad_response", f"The reply is not a message: {shorten(body, 200)}"
            )
        return None


def _join_paused_turns(messages: list[Json]) -> list[Json]:
    """Join each paused reply to its continuation, because together they are one turn."""
    joined: list[Json] = []
    for message in messages:
        if joined and message["role"] == "assistant" and is_paused_turn(joined[-1]):
            content = _convert_content(message)
            blocks = [_to_block(content)] if isinstance(content, str) else content
            joined[-1] = message | {CONTENT_BLOCKS_KEY: [*joined[-1][CONTENT_BLOCKS_KEY], *blocks]}
        else:
            joined.append(message)
    return joined


def _convert_messages(messages: list[Json]) -> list[Json]:
    """Convert chat messages. Consecutive tool results become a single user message, as the API requires."""
    converted = []
    for is_tool_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_tool_result:
            converted.append({"role": "user", "content": list(map(_to_tool_result_block, group))})
        else:
            converted += [{"role": message["role"], "content": _convert_content(message)} for message in group]
    return converted


def _convert_content(message: Json) -> Any:
    """Return a message's content as a string or as blocks, without the blank text that the API rejects."""
    if CONTENT_BLOCKS_KEY in message:
        return [block for block in message[CONTENT_BLOCKS_KEY] if not is_blank_text(block)]
    content = message.get("content")
    tool_calls = message.get("tool_calls") or ()
    if isinstance(content, str) and content.strip() and not tool_calls:
        return content
    parts = content if isinstance(content, list) else [content_text(content)]
    blocks = [block for block in map(_to_block, parts) if not is_blank_text(block)]
    blocks += map(_to_tool_use_block, tool_calls)
    return blocks or EMPTY_CONTENT


def _to_block(part: Any) -> Json:
    """Convert one part of a chat message's content. Of the objects, only an image needs to change."""
    if not isinstance(part, dict):
        return {"type": "text", "text": content_text(part)}
    image = part.get("image_url")
    if image is None:
        return part
    url = str(image.get("url") if isinstance(image, dict) else image)
    if match := DATA_URL_PATTERN.match(url):
        return {"type": "image", "source": {"type": "base64", "media_type": match[1], "data": url[match.end() :]}}
    return {"type": "image", "source": {"type": "url", "url": url}}


def _to_tool_use_block(tool_call: Json) -> Json:
    function = tool_call.get("function") or {}
    arguments = None
    with suppress(ValueError, TypeError):
        arguments = load_json(function.get("arguments") or "{}")
    if not isinstance(arguments, dict):
        arguments = {}
    return {"type": "tool_use", "id": tool_call.get("id"), "name": function.get("name"), "input": arguments}


def _to_tool_result_block(message: Json) -> Json:
    return {
        "type": "tool_result",
        "tool_use_id": message.get("tool_call_id"),
        "content": content_text(message.get("content")),
    }


def _convert_params(params: Json) -> Json:
    """Translate chat completion parameters to their Messages equivalents. Unknown parameters pass through unchanged."""
    fields = {name: value for name, value in params.items() if name not in (*CHAT_ONLY_PARAMS, "stream_options")}
    if stop := fields.pop("stop", None):
        fields["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := fields.pop("user", None):
        fields["metadata"] = {"user_id": user}
    if fields.get("service_tier") not in ("auto", "standard_only"):
        fields.pop("service_tier", None)
    output_config = _build_output_config(fields.pop("response_format", None), fields.pop("reasoning_effort", None))
    if output_config:
        fields["output_config"] = output_config | fields.get("output_config", {})
    tool_choice = fields.pop("tool_choice", None)
    allows_parallel_calls = fields.pop("parallel_tool_calls", True)
    if "tools" in fields:
        fields["tools"] = list(map(_convert_tool, fields["tools"]))
        if not allows_parallel_calls:
            fields["tool_choice"] = _convert_tool_choice(tool_choice) | {"disable_parallel_tool_use": True}
        elif tool_choice:
            fields["tool_choice"] = _convert_tool_choice(tool_choice)
    return fields


def _build_output_config(response_format: Any, effort: Any) -> Json:
    json_schema = response_format.get("json_schema") if isinstance(response_format, dict) else None
    output_config = {"effort": effort} if effort else {}
    if isinstance(json_schema, dict):
        output_config["format"] = {"type": "json_schema", "schema": json_schema.get("schema")}
    return output_config


def _convert_tool(tool: Any) -> Any:
    """Convert a function tool. Any other kind of tool passes through unchanged."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return tool
    converted = {name: function[name] for name in ("name", "description", "strict") if name in function}
    converted["input_schema"] = function.get("parameters") or {"type": "object"}
    return converted


def _convert_tool_choice(choice: Any) -> Json:
    if not isinstance(choice, dict):
        return {"type": TOOL_CHOICE_TYPES.get(str(choice or "auto"), choice)}
    if isinstance(choice.get("function"), dict):
        return {"type": "tool", "name": choice["function"].get("name")}
    return choice


def _join_blocks(blocks: list[Json], block_type: str) -> str:
    """Join the text of the blocks of one type. A block keeps its text in the field that is named after its type."""
    return "".join(content_text(block.get(block_type)) for block in blocks if block.get("type") == block_type)


def _to_tool_call(block: Json) -> Json:
    function = {"name": block.get("name"), "arguments": to_json_text(block.get("input") or {})}
    return {"id": block.get("id"), "type": "function", "function": function}


def _convert_usage(raw_usage: Json) -> Usage | None:
    """Convert Anthropic's usage, whose `input_tokens` excludes the tokens read from the cache or written to it."""
    input_tokens = parse_count(raw_usage.get("input_tokens"))
    output_tokens = parse_count(raw_usage.get("output_tokens"))
    cache_reads = parse_count(raw_usage.get("cache_read_input_tokens"))
    cache_writes = parse_count(raw_usage.get("cache_creation_input_tokens"))
    prompt_tokens = None if input_tokens is None else input_tokens + (cache_reads or 0) + (cache_writes or 0)
    cost_fields = {name: raw_usage[name] for name in COST_FIELDS if name in raw_usage}
    usage = parse_usage({"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens, **cost_fields})
    if usage:
        usage.cached_tokens = cache_reads
        usage.cache_write_tokens = cache_writes
        output_details = raw_usage.get("output_tokens_details")
        if isinstance(output_details, dict):
            usage.reasoning_tokens = parse_count(output_details.get("thinking_tokens"))
        writes_by_lifetime = raw_usage.get("cache_creation")
        if isinstance(writes_by_lifetime, dict):
            usage.cache_write_1h_tokens = parse_count(writes_by_lifetime.get("ephemeral_1h_input_tokens")) or None
    return usage


MESSAGES = Dialect("/messages", build_headers, encode_request, MessagesReader)
