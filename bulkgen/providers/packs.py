"""Combines the requests of several rows into one request, called a pack, and splits its reply into one for each row."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.prompts.request import content_text, list_attachments, merge_system_messages
from bulkgen.providers.empty_fields import drop_empty_params
from bulkgen.providers.errors import TRUNCATED
from bulkgen.providers.prompt_cache import count_turns
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import Json, Request, RequestTemplate, Usage, digest
from bulkgen.text import fix_surrogates, make_json_safe, to_json_text
from bulkgen.validation.schema import Schema, iter_subschemas

# The id of the item at each position. With 1, 2, 3, a model that skipped an item and counted on would shift the later
# answers to other rows unnoticed. None of these is a position or is next to another, and each is one token. Open
# batches depend on them, so they never change.
ITEM_IDS = tuple(str(203 + 3 * (position * 97 % 263)) for position in range(200))

INSTRUCTION = (
    'The last message is JSON with several "items". Answer each item\'s "prompt" separately, as if it were the only '
    'message. Reply with {"items": [{"id": ..., "answer": ...}]}, with one entry for each item and its id copied.'
)
# The room in a reply for the JSON around one answer, and for the JSON and code fences around all of them.
ITEM_OVERHEAD_TOKENS = 24
REPLY_OVERHEAD_TOKENS = 32

# With these params, a reply has more than one text, or something other than the model decides what its text may be.
UNPACKABLE_PARAMS = frozenset({
    "tools", "functions", "mcp_servers", "logprobs", "top_logprobs", "stop", "stop_sequences", "logit_bias", "audio",
    "prediction", "grammar", "json_schema", "structured_outputs", "guided_choice", "guided_grammar", "guided_json",
    "guided_regex", "plugins",
})  # fmt: skip

ITEM_MISSING = CallFailure(FailureKind.TRANSIENT, "pack_item_missing", "The pack's reply had no single answer for it.")
PACK_CUT_OFF = CallFailure(FailureKind.TRANSIENT, "pack_cut_off", "The pack's reply was cut off before its answer.")
PACK_UNREADABLE = CallFailure(
    FailureKind.TRANSIENT, "pack_unreadable", "The pack's reply was not a JSON list of the items that were sent."
)

# Prose and code fences may surround the list, but no other JSON, which could be the real reply.
LIST_START = re.compile(r'[^{}\[\]]*(?:\{\s*"items"\s*:\s*)?\[')
LIST_END = re.compile(r"\s*,?\s*\]\s*\}?[^{}\[\]]*")
ITEM_START = re.compile(r"\s*,?\s*\{")
ITEM_END = re.compile(r"\s*\}")
MEMBER_NAME = re.compile(r'\s*,?\s*"([^"\\]*)"\s*:\s*')
QUOTED_ID = re.compile(r'"id"\s*:\s*"?([^",\s]*)"?\s*,\s*"answer"')
DEFINITIONS_KEYWORDS = ("$defs", "definitions")

# This accepts a raw line break inside a string.
_decode_value = json.JSONDecoder(strict=False).raw_decode


# ---- Requests ----


def pack_key(request: Request, template: RequestTemplate) -> str | None:
    """Return a key that is equal for requests that can share a pack, or None if the request has to go alone."""
    if why_alone(request, template):
        return None
    return digest((request.model, request.messages[:-1], request.params, request.max_tokens))


def why_alone(request: Request, template: RequestTemplate) -> str | None:
    """Return what keeps a request out of packs, as a phrase such as "has images", or None if nothing does."""
    if request.params and (param := _find_unpackable_param(drop_empty_params(request.params))):
        return f"sets {param}"
    last = request.messages[-1]
    if last["role"] != "user" or count_turns(request.messages) > _count_examples(template) + 1:
        return "has a conversation of its own"
    if list_attachments(request):
        return "has images or files"
    if any(item_id in ITEM_IDS for item_id in QUOTED_ID.findall(content_text(last.get("content")))):
        return "quotes an answer in the format of a pack"
    return None


def pack_request(requests: Sequence[Request]) -> Request:
    """Return the one request that stands for several with the same `pack_key`. It is sent with `pack_schema`."""
    first = requests[0]
    items = [
        {"id": ITEM_IDS[position], "prompt": content_text(request.messages[-1].get("content"))}
        for position, request in enumerate(requests)
    ]
    messages = merge_system_messages(first.messages[:-1], after=INSTRUCTION)
    messages.append({"role": "user", "content": json.dumps({"items": items}, ensure_ascii=False)})
    max_tokens = first.max_tokens and len(requests) * (first.max_tokens + ITEM_OVERHEAD_TOKENS) + REPLY_OVERHEAD_TOKENS
    return Request(first.model, messages, first.params, max_tokens)


@lru_cache(64)
def pack_schema(schema: Schema | None, max_items: int | None = None) -> Schema:
    """Return the schema of a pack's reply, for a job whose answers have this schema or are text.

    Without `max_items`, a small model may start the list again and again until it is cut off.
    """
    answer, root_keywords = _nest(schema.document) if schema else ({"type": "string"}, {})
    item = _closed_object(id={"type": "string"}, answer=answer)
    bound = {"maxItems": max_items} if max_items else {}
    document = _closed_object(items={"type": "array", "items": item} | bound) | root_keywords
    return Schema(document, is_from_model=bool(schema and schema.may_forbid_extra_properties))


def _find_unpackable_param(params: Json) -> str | None:
    for name, value in params.items():
        if (
            (name in UNPACKABLE_PARAMS and value)
            or name == "web_search_options"
            or (name == "n" and value not in (None, 1))
            or (name == "response_format" and value != {"type": "text"})
            or (name == "output_config" and isinstance(value, dict) and "format" in value)
        ):
            return name
    return None


def _count_examples(template: RequestTemplate) -> int:
    """Return the number of turns that the job puts before each row's prompt."""
    if not template.messages:
        return 0
    ends_with_prompt = template.prompt is None and template.messages[-1]["role"] == "user"
    return count_turns(template.messages) - ends_with_prompt


def _closed_object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _nest(document: Json) -> tuple[Json, Json]:
    """Return a schema in a form that can be nested in another, and the keywords that move to the outer one's root."""
    answer = deepcopy(document)
    answer.pop("$id", None)
    # Providers resolve references only to the root's definitions, so a schema that refers to itself becomes one.
    name = f"answer_{digest(document)[:6]}"
    refers_to_itself = False
    for subschema in iter_subschemas(answer):
        target = subschema.get("$ref")
        if isinstance(target, str) and re.match(r"#(?!/\$defs/|/definitions/)(/|$)", target):
            subschema["$ref"] = f"#/$defs/{name}{target[1:]}"
            refers_to_itself = True
    root_keywords = {
        keyword: answer.pop(keyword) for keyword in ("$schema", *DEFINITIONS_KEYWORDS) if keyword in answer
    }
    if not refers_to_itself:
        return answer, root_keywords
    root_keywords.setdefault("$defs", {})[name] = answer
    return {"$ref": f"#/$defs/{name}"}, root_keywords


# ---- Replies ----


class _Value(NamedTuple):
    """A JSON value, and its text as the model wrote it."""

    value: Any
    text: str


def unpack(reply: Reply, size: int, schema: Json | None) -> list[Reply]:
    """Return a reply for each row of a pack, in the order of their requests. `schema` is that of one answer.

    If the call failed, each has its failure. The reasoning is left out, because it is about other rows too. So is the
    usage, which is priced as a whole before `split_usage` divides it.
    """
    is_cut_off = reply.failure == TRUNCATED
    results: Sequence[str | CallFailure]
    if reply.failure and not is_cut_off:
        results = [reply.failure] * size
    else:
        results = _read_answers(reply.text or "", ITEM_IDS[:size], schema, is_cut_off=is_cut_off)
    shared = structs.replace(reply, text=None, reasoning=None, message=None, usage=None)
    finish_reason = "stop" if is_cut_off else reply.finish_reason
    return [
        structs.replace(shared, failure=None, text=result, finish_reason=finish_reason)
        if isinstance(result, str)
        else structs.replace(shared, failure=result)
        for result in results
    ]


def split_usage(usage: Usage, size: int) -> list[Usage]:
    """Split a call's tokens and cost evenly between its rows, so that the shares add up to the whole."""
    shares = [Usage() for _ in range(size)]
    for name in Usage.__struct_fields__:
        whole = getattr(usage, name)
        if whole is not None and name not in ("cost_usd", "total_tokens"):
            for share, count in zip(shares, split_count(whole, size), strict=True):
                setattr(share, name, count)
    if usage.total_tokens is not None:
        # Some providers count reasoning only in the total.
        others = usage.total_tokens - (usage.prompt_tokens or 0) - (usage.completion_tokens or 0)
        for share, count in zip(shares, split_count(others, size), strict=True):
            share.total_tokens = (share.prompt_tokens or 0) + (share.completion_tokens or 0) + count
    if usage.cost_usd is not None:
        for share in shares:
            share.cost_usd = usage.cost_usd / size
    return shares


def split_count(whole: int, size: int) -> list[int]:
    """Split a number into integers that differ by at most 1, with the larger ones first."""
    each, remainder = divmod(whole, size)
    return [each + (position < remainder) for position in range(size)]


def _read_answers(
    text: str, item_ids: Sequence[str], schema: Json | None, *, is_cut_off: bool
) -> list[str | CallFailure]:
    """Return each item's answer, or the reason why it has none."""
    start = LIST_START.match(text)
    if start is None:
        return [PACK_CUT_OFF if is_cut_off else PACK_UNREADABLE] * len(item_ids)
    position = start.end()
    answers: dict[str, str] = {}
    mentions: Counter[str] = Counter()
    while found := _read_object(text, position):
        members, position = found
        item_id = _read_id(members.get("id"))
        mentions[item_id] += 1
        answers[item_id] = _format_answer(members["answer"], schema) if "answer" in members else ""

    is_whole = bool(LIST_END.fullmatch(text, position))
    if not is_whole:
        mentions.update(QUOTED_ID.findall(text, position))
    is_cut_inside_list = is_cut_off and not text[position:].lstrip().startswith("]")
    if not (is_whole or is_cut_inside_list) or not mentions.keys() <= set(item_ids) or (is_whole and not mentions):
        return [PACK_UNREADABLE] * len(item_ids)

    results: list[str | CallFailure] = []
    for item_id in item_ids:
        if mentions[item_id] == 1 and answers.get(item_id, "").strip():
            results.append(answers[item_id])
        else:
            results.append(ITEM_MISSING if is_whole or item_id in answers else PACK_CUT_OFF)
    return results


def _read_object(text: str, position: int) -> tuple[dict[str, _Value], int] | None:
    """Return the members of the next object in a list, and where it ends. Return None if there is no whole one.

    A JSON parser would accept an object with two ids, and keep the last.
    """
    start = ITEM_START.match(text, position)
    if start is None:
        return None
    position = start.end()
    members: dict[str, _Value] = {}
    while (name := MEMBER_NAME.match(text, position)) and name[1] not in members:
        try:
            value, position = _decode_value(text, name.end())
        except (ValueError, RecursionError):
            return None
        members[name[1]] = _Value(value, text[name.end() : position])
    end = ITEM_END.match(text, position)
    return (members, end.end()) if end else None


def _read_id(member: _Value | None) -> str:
    """Return an id as text. A model may leave out its quotes."""
    if member is None:
        return ""
    return member.value if isinstance(member.value, str) else member.text


def _format_answer(answer: _Value, schema: Json | None) -> str:
    """Return the text that the model would have written for one row alone, or "" if it gave no answer."""
    if isinstance(answer.value, str):
        # Where an object or an array is asked for, a model may put its JSON in a string.
        if schema is None or schema.get("type") in ("object", "array"):
            return fix_surrogates(answer.value)
    elif answer.value is None and schema is None:
        return ""
    # An answer that was indented as a part of the list is written again.
    return to_json_text(make_json_safe(answer.value)) if "\n" in answer.text else answer.text
