"""Makes a conversation's tool turns valid for the next request, even where the model's own turn was not.

The journal keeps each turn as it arrived. These corrections apply only to what is sent, and they give the same result
on every turn, so that the provider's prompt cache still matches.
"""

import json
import re
from itertools import count
from typing import Any, NoReturn

from bulkgen.providers.empty_fields import EMPTY_CONTENT
from bulkgen.providers.reply import CONTENT_BLOCKS_KEY
from bulkgen.records import Json
from bulkgen.text import to_json_text

INVALID_NAME_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
MAX_NAME_LENGTH = 64


def correct_tool_turns(request_messages: list[Json], later_messages: list[Json], id_pattern: str) -> list[Json]:
    """Return the later messages with well-formed tool calls, each with its own id that matches `id_pattern`."""
    used_ids = {str(message.get("tool_call_id")) for message in request_messages}
    unanswered_ids: list[str] = []
    corrected = []
    for message in later_messages:
        if message.get("tool_calls"):
            calls = [_correct_call(call, used_ids, id_pattern) for call in message["tool_calls"]]
            unanswered_ids = [call["id"] for call in calls]
            corrected.append(_replace_calls(message, calls))
        elif message.get("role") == "tool" and unanswered_ids:
            # The results are stored in the order of their calls.
            content = message["content"] if message["content"].strip() else EMPTY_CONTENT
            corrected.append(message | {"tool_call_id": unanswered_ids.pop(0), "content": content})
        else:
            corrected.append(message)
    return corrected


def lift_tool_choice(params: Json, job_tools: list[Json]) -> Json:
    """Return the params for a turn after the tools have run, when a forced call would leave no way to answer.

    A call to a tool that has no Python function is itself the answer, so a choice that allows one stays.
    """
    choice = params.get("tool_choice")
    if not choice:
        return params
    answer_tools = {_tool_name(tool) for tool in params.get("tools", ()) if tool not in job_tools} - {None}
    if name := _tool_name(choice):
        return params if name in answer_tools else params | {"tool_choice": "auto"}
    if answer_tools:
        return params
    if choice in ("required", "any"):
        return params | {"tool_choice": "auto"}
    if isinstance(choice, dict) and choice.get("type") == "any":
        return params | {"tool_choice": choice | {"type": "auto"}}
    if isinstance(choice, dict) and isinstance(choice.get("allowed_tools"), dict):
        return params | {"tool_choice": choice | {"allowed_tools": choice["allowed_tools"] | {"mode": "auto"}}}
    return params


def _tool_name(tool: Any) -> str | None:
    """Return the name in a tool's definition or in a choice of one tool, in either dialect."""
    if not isinstance(tool, dict):
        return None
    function = tool.get("function")
    if isinstance(function, dict):
        return str(function.get("name"))
    # A tool that the provider runs by itself has another type, and calling it is no answer.
    return str(tool["name"]) if "name" in tool and tool.get("type", "tool") in ("tool", "custom") else None


def _correct_call(call: Json, used_ids: set[str], id_pattern: str) -> Json:
    """Return a valid copy of the call, and add its id to `used_ids`."""
    call_id = call.get("id")
    if not isinstance(call_id, str) or call_id in used_ids or not re.fullmatch(id_pattern, call_id):
        # Nine letters and digits are the one form that every provider accepts.
        call_id = next(new_id for number in count(1) if (new_id := f"call{number:05}") not in used_ids)
    used_ids.add(call_id)
    function = call["function"] if isinstance(call.get("function"), dict) else {}
    name = INVALID_NAME_CHARACTER.sub("_", str(function.get("name") or "unnamed"))[:MAX_NAME_LENGTH]
    function = function | {"name": name, "arguments": _correct_arguments(function.get("arguments"))}
    return call | {"id": call_id, "type": call.get("type") or "function", "function": function}


def _correct_arguments(arguments: Any) -> str:
    """Return the text of a JSON object. It is empty for invalid arguments, whose problem the call's result reports."""
    if isinstance(arguments, dict):
        return to_json_text(arguments)
    return str(arguments) if is_json_object(arguments) else "{}"


def is_json_object(text: Any) -> bool:
    """Return whether the value is the text of one whole object in standard JSON."""
    try:
        return isinstance(json.loads(text, parse_constant=_reject_constant), dict)
    except (ValueError, TypeError, RecursionError):
        return False


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


def _replace_calls(message: Json, calls: list[Json]) -> Json:
    """Return the assistant's message with these calls, in both of the forms in which it may hold them."""
    corrected = message | {"role": "assistant", "tool_calls": calls}
    if isinstance(message.get("content"), str) and message["content"].isspace():
        corrected["content"] = ""
    if CONTENT_BLOCKS_KEY in message:
        remaining_calls = iter(calls)
        corrected[CONTENT_BLOCKS_KEY] = [
            _update_block(block, next(remaining_calls)) if block.get("type") == "tool_use" else block
            for block in message[CONTENT_BLOCKS_KEY]
        ]
    return corrected


def _update_block(block: Json, call: Json) -> Json:
    function = call["function"]
    return block | {"id": call["id"], "name": function["name"], "input": json.loads(function["arguments"])}
