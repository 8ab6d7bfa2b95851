"""Anthropic's Messages dialect. Requests are kept in the shape of chat completions, and translated as they leave."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from typing import Any

from bulkgen.prompts.request import text_of, with_system
from bulkgen.providers.chat import key_headers
from bulkgen.providers.dialect import AnswerFormat, Dialect
from bulkgen.providers.errors import STREAM_CUT, sort_answer
from bulkgen.providers.parsing import count_in, label_of, put_text, read_usage
from bulkgen.providers.profiles import NOT_IN_MESSAGES, Profile
from bulkgen.providers.reply import BLOCKS, Fault, FaultKind, Reply
from bulkgen.records import Json, Request, Usage
from bulkgen.text import fix_surrogates, json_text, load_json, make_json_safe, shorten

# The later version refuses `temperature`, even where the model takes it.
VERSION = "2023-06-01"
USUAL_MAX_TOKENS = 4096
DATA_URL = re.compile(r"data:([\w/.+-]+);base64,")
TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}


def _headers(profile: Profile, key: str | None) -> dict[str, str]:
    """A server of another vendor may want the key either way."""
    headers = {"anthropic-version": VERSION} | ({"x-api-key": key} if key else {})
    return headers if profile.name == "anthropic" else headers | key_headers(profile, key)


def _encode(request: Request, later: list[Json], profile: Profile, answer_format: AnswerFormat | None) -> Json:
    said = [each | {"role": "system"} if each["role"] == "developer" else each for each in (*request.messages, *later)]
    said = with_system(said, after=answer_format.instruction if answer_format else None)
    body: Json = {"model": request.model, "max_tokens": request.max_tokens or USUAL_MAX_TOKENS}
    if said and said[0]["role"] == "system":
        body["system"] = said.pop(0)["content"]
    params = dict(request.params)
    if answer_format and answer_format.response_format:
        params["response_format"] = answer_format.response_format
    return body | {"messages": _turns(said)} | _fields(params) | {"stream": profile.streams}


def _turns(said: list[Json]) -> list[Json]:
    """All the results of one message's tool calls go into the next."""
    turns = []
    for are_results, messages in groupby(said, lambda message: message["role"] == "tool"):
        if are_results:
            turns.append({"role": "user", "content": list(map(_tool_result, messages))})
        else:
            turns += [{"role": message["role"], "content": _content_of(message)} for message in messages]
    return turns


def _content_of(message: Json) -> Any:
    if BLOCKS in message:
        return [block for block in message[BLOCKS] if block.get("text") != ""]
    content, calls = message.get("content"), message.get("tool_calls") or ()
    if isinstance(content, str) and content.strip() and not calls:
        return content
    parts = content if isinstance(content, list) else [text_of(content)]
    blocks = [block for block in map(_block, parts) if block.get("type") != "text" or text_of([block]).strip()]
    return [*blocks, *map(_tool_use, calls)] or "(empty)"


def _block(part: Any) -> Json:
    if not isinstance(part, dict):
        return {"type": "text", "text": text_of(part)}
    if (image := part.get("image_url")) is None:
        return part
    url = str(image.get("url") if isinstance(image, dict) else image)
    if inline := DATA_URL.match(url):
        return {"type": "image", "source": {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}}
    return {"type": "image", "source": {"type": "url", "url": url}}


def _tool_use(call: Json) -> Json:
    function, arguments = call.get("function") or {}, None
    with suppress(ValueError, TypeError):
        arguments = load_json(function.get("arguments") or "{}")
    given = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": call.get("id"), "name": function.get("name"), "input": given}


def _tool_result(message: Json) -> Json:
    return {
        "type": "tool_result",
        "tool_use_id": message.get("tool_call_id"),
        "content": text_of(message.get("content")),
    }


def _fields(params: Json) -> Json:
    """Those of chat completions get their names here. Any other goes as it is."""
    fields = {name: value for name, value in params.items() if name not in (*NOT_IN_MESSAGES, "stream_options")}
    if stop := fields.pop("stop", None):
        fields["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := fields.pop("user", None):
        fields["metadata"] = {"user_id": user}
    if fields.get("service_tier") not in ("auto", "standard_only"):
        fields.pop("service_tier", None)
    if config := _output_config(fields.pop("response_format", None), fields.pop("reasoning_effort", None)):
        fields["output_config"] = config | fields.get("output_config", {})
    choice, in_parallel = fields.pop("tool_choice", None), fields.pop("parallel_tool_calls", True)
    if "tools" in fields:
        fields["tools"] = list(map(_tool, fields["tools"]))
        if choice or not in_parallel:
            fields["tool_choice"] = _tool_choice(choice) | ({} if in_parallel else {"disable_parallel_tool_use": True})
    return fields


def _output_config(response_format: Any, effort: Any) -> Json:
    wanted = response_format.get("json_schema") if isinstance(response_format, dict) else None
    config = {"effort": effort} if effort else {}
    if isinstance(wanted, dict):
        config["format"] = {"type": "json_schema", "schema": wanted.get("schema")}
    return config


def _tool(tool: Any) -> Any:
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    described = {name: function[name] for name in ("name", "description", "strict") if name in function}
    return described | {"input_schema": function.get("parameters") or {"type": "object"}}


def _tool_choice(choice: Any) -> Json:
    if not isinstance(choice, dict):
        return {"type": TOOL_CHOICES.get(str(choice or "auto"), choice)}
    return (
        {"type": "tool", "name": choice["function"].get("name")} if isinstance(choice.get("function"), dict) else choice
    )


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
            self.error, self.ended = make_json_safe(event), True
        elif kind == "content_block_delta":
            for name in STREAMED_FIELDS:
                if isinstance(piece := event["delta"].get(name), str):
                    self._pieces[int(event["index"]), name].append(piece)
        elif kind == "content_block_start":
            self._blocks[int(event["index"])] = dict(make_json_safe(event["content_block"]))
        elif kind == "message_delta":
            self._message |= make_json_safe(event["delta"])
            self._usage |= {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
        elif kind == "message_stop":
            self.ended = True
        elif kind == "message_start" or not self._streamed:
            self._message = dict(make_json_safe(event["message"] if kind == "message_start" else event))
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
            block, text = self._blocks.setdefault(index, {"type": name}), fix_surrogates("".join(pieces))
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


MESSAGES = Dialect("/messages", _headers, _encode, MessageReader)


# Builds one reply out of a Messages body, or out of its stream's events.


FINISHES = {
    **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json")
COST_FIELDS = ("cost", "cost_details", "is_byok")
MISSHAPEN = (ValueError, KeyError, TypeError, AttributeError, IndexError)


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
