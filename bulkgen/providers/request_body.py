"""Builds the body that a provider receives from a provider-neutral request.

Nothing here changes the request or its hash, so adapting a request to a provider never causes it to be paid for again.
"""

from bulkgen.config.settings import NUMBER_FIELDS
from bulkgen.io.spellings import read_numbers
from bulkgen.providers.answer_format import choose_answer_format
from bulkgen.providers.chat import CHAT
from bulkgen.providers.dialect import Dialect
from bulkgen.providers.empty_fields import drop_empty_message_fields, drop_empty_params
from bulkgen.providers.messages import MESSAGES
from bulkgen.providers.model_names import can_turn_off_reasoning, is_gpt_from
from bulkgen.providers.profiles import Profile
from bulkgen.providers.prompt_cache import add_cache_fields, count_turns
from bulkgen.providers.tool_turns import correct_tool_turns, lift_tool_choice
from bulkgen.records import Json, Request, RequestTemplate
from bulkgen.validation.schema import Schema

DIALECTS = {"chat": CHAT, "messages": MESSAGES}


def get_dialect(profile: Profile) -> Dialect:
    return DIALECTS[profile.api]


def build_body(
    request: Request,
    later_messages: list[Json],
    profile: Profile,
    template: RequestTemplate,
    schema: Schema | None,
    *,
    prompt_cache: bool,
) -> Json:
    """Build the body for a request that was rendered from `template`, and for the messages that have followed it."""
    params = _adapt_params(request.params, request.model, profile) if request.params else request.params
    has_tools = "tools" in params
    if later_messages:
        later_messages = _adapt_later_messages(request.messages, later_messages, profile, has_tools=has_tools)
        if any(message["role"] == "tool" for message in later_messages):
            params = lift_tool_choice(params, template.tools)
    messages = list(map(drop_empty_message_fields, request.messages))
    adapted = Request(request.model, messages, params, request.max_tokens)
    answer_format = choose_answer_format(schema, profile, has_tools) if schema else None
    body = get_dialect(profile).encode(adapted, later_messages, profile, answer_format)
    if profile.cache_control_model_prefix is None and profile.explicit_cache_from is None:
        return body
    # The template's messages are examples that all rows share, so they are cached. The last message never is.
    examples = min(count_turns(messages) - 1, count_turns(template.messages)) if template.messages else 0
    return add_cache_fields(body, profile, examples, prompt_cache=prompt_cache)


def build_judge_body(request: Request, profile: Profile) -> Json:
    """Build the body for a request to the judge, which has none of the job's schema, tools or examples."""
    from bulkgen.validation.judge import verdict_schema  # Most jobs have no judge.

    return build_body(request, [], profile, RequestTemplate(), verdict_schema(), prompt_cache=False)


def _adapt_params(params: Json, model: str, profile: Profile) -> Json:
    """Return a copy of the params in the form that the provider and the model accept."""
    params = drop_empty_params(params)
    for name in NUMBER_FIELDS:
        # A job file may have a number in quotes.
        if isinstance(params.get(name), str) and len(numbers := read_numbers(params[name])) == 1:
            params[name] = numbers[0]
    if "reasoning_effort" in params:
        if profile.nests_reasoning_effort:
            params.setdefault("reasoning", {"effort": params.pop("reasoning_effort")})
    elif (
        "tools" in params and is_gpt_from(model, profile.tools_forbid_reasoning_from) and can_turn_off_reasoning(model)
    ):
        params["reasoning_effort"] = "none"
    return params


def _adapt_later_messages(
    request_messages: list[Json], later_messages: list[Json], profile: Profile, *, has_tools: bool
) -> list[Json]:
    corrected = correct_tool_turns(request_messages, later_messages, profile.tool_id_pattern)
    if not (profile.requires_reasoning_history and has_tools):
        return corrected
    # The provider requires this field on every assistant message, even one that holds an editor's text.
    return [{"reasoning_content": ""} | message if message["role"] == "assistant" else message for message in corrected]
