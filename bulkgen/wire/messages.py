"""Anthropic's Messages dialect. Requests are kept in the shape of chat completions, and translated as they leave."""

import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from bulkgen.prompts.request import Request, text_of, with_system
from bulkgen.providers import NOT_IN_MESSAGES, Profile
from bulkgen.text import Json, load_json
from bulkgen.wire.chat import key_headers
from bulkgen.wire.dialect import AnswerFormat, Dialect
from bulkgen.wire.message_reader import MessageReader
from bulkgen.wire.reply import BLOCKS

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


MESSAGES = Dialect("/messages", _headers, _encode, MessageReader)
