"""What a provider receives for a request: no empty fields, valid tool turns, and the fields that its model needs."""

import pytest
from provider import MockAnswer, RawResponse, make_chunk, make_tool_call, sse
from workspace import prompt_rows

from bulkgen.providers.profiles import PROFILES, with_dialect
from bulkgen.providers.request_body import build_body
from bulkgen.records import Request, RequestTemplate

QUESTION = {"role": "user", "content": "How many?"}
STOCK = {"type": "function", "function": {"name": "stock"}}
REPORT = {"type": "function", "function": {"name": "report"}}
STOCK_SOURCE = 'def stock(sku: str) -> str:\n    """Count."""\n    return sku.lower()\n'
EXPLICIT = {"mode": "explicit"}
MESSAGES_PROFILE = with_dialect(PROFILES["anthropic"], "messages")


def body_for(profile, model="m", messages=(QUESTION,), later=(), examples=(), prompt_cache=False, **params):
    profile = PROFILES[profile] if isinstance(profile, str) else profile
    template = RequestTemplate(tools=[STOCK], messages=list(examples))
    request = Request(model, list(messages), params)
    return build_body(request, list(later), profile, template, None, prompt_cache=prompt_cache)


def tool_turn(*calls, result="3", **fields):
    results = [{"role": "tool", "tool_call_id": call.get("id"), "content": result} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": list(calls)} | fields, *results]


@pytest.mark.parametrize("profile", ["vllm", MESSAGES_PROFILE])
def test_empty_fields_are_left_out(profile):
    empty = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "stop": [""], "response_format": {}}
    assert body_for(profile, **empty) == body_for(profile)


def test_zero_false_and_unknown_empty_fields_are_sent():
    params = {"temperature": 0, "logprobs": False, "web_search_options": {}}
    assert body_for("vllm", **params).items() >= params.items()


def test_empty_parts_of_messages_are_left_out():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
    messages = [
        {"role": "assistant", "content": "Hello.", "tool_calls": [], "name": ""},
        {"role": "user", "content": [{"type": "text", "text": " "}, image]},
    ]
    expected = [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": [image]}]
    assert body_for("vllm", messages=messages)["messages"] == expected


def test_the_default_token_limit_is_on_top_of_the_thinking_budget():
    assert body_for(MESSAGES_PROFILE, thinking={"type": "enabled", "budget_tokens": 5000})["max_tokens"] == 9096


def test_ids_are_distinct_across_turns_and_stay_the_same_in_later_requests():
    call = make_tool_call("same", "stock", "{}")
    first_turn = tool_turn(call, call, {"function": call["function"]})
    earlier = body_for("vllm", later=first_turn, tools=[STOCK])["messages"]
    messages = body_for("vllm", later=first_turn + tool_turn(call), tools=[STOCK])["messages"]
    ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    assert ids == ["same", "call00001", "call00002", "call00003"]
    assert ids == [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert messages[: len(earlier)] == earlier


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [('{ "a": 1 }', '{ "a": 1 }'), ({"a": 1}, '{"a":1}')]
    + [(invalid, "{}") for invalid in ('{"a', "", None, "[1]", '{"a": NaN}')],
)
def test_arguments_go_back_as_the_text_of_an_object(arguments, sent):
    later = tool_turn(make_tool_call("from-elsewhere", "my stock", arguments), result="")
    _, message, result = body_for("mistral", later=later, tools=[STOCK])["messages"]
    assert message["tool_calls"] == [make_tool_call("call00001", "my_stock", sent)]
    assert result["content"] == "(empty)"


def test_content_blocks_go_back_with_valid_ids_and_no_blank_text():
    thinking = {"type": "thinking", "thinking": "", "signature": "s"}
    use = {"type": "tool_use", "id": "stock:0", "name": "stock", "input": {}}
    blocks = [thinking, {"type": "text", "text": "\n"}, use]
    later = tool_turn(make_tool_call("stock:0", "stock", "{}"), content_blocks=blocks)
    _, message, results = body_for(MESSAGES_PROFILE, later=later, tools=[STOCK])["messages"]
    assert message["content"] == [thinking, use | {"id": "call00001"}]
    assert results["content"][0]["tool_use_id"] == "call00001"


@pytest.mark.parametrize(
    ("choice", "tools", "after_tools"),
    [
        ("required", [STOCK], "auto"),
        (STOCK, [STOCK, REPORT], "auto"),
        ({"type": "tool", "name": "stock"}, [STOCK], "auto"),
        ({"type": "any"}, [STOCK], {"type": "auto"}),
        ("required", [STOCK, REPORT], "required"),
        ("none", [STOCK], "none"),
    ],
)
def test_a_forced_choice_is_lifted_unless_a_call_can_be_the_answer(choice, tools, after_tools):
    later = tool_turn(make_tool_call("a", "stock", "{}"))
    assert body_for("vllm", tools=tools, tool_choice=choice)["tool_choice"] == choice
    assert body_for("vllm", later=later, tools=tools, tool_choice=choice)["tool_choice"] == after_tools


@pytest.mark.parametrize("labels", [{}, {"index": 0}, {"index": 0, "id": "same"}])
def test_streamed_calls_that_nothing_tells_apart_are_separate(ws, provider, labels):
    calls = [make_tool_call("", "stock", f'{{"sku": "{sku}"}}') | labels for sku in "AB"]
    chunks = [*(make_chunk(tool_calls=[call]) for call in calls), make_chunk("tool_calls")]
    provider.script = lambda request: RawResponse(list(map(sse, chunks))) if request.number == 1 else MockAnswer()
    ws.write("tools.py", STOCK_SOURCE)
    ws.job(prompt_rows(1), tools=["tools.py:stock"], stream=True)
    ws.run()
    assert [message["content"] for message in provider.requests[1].messages[2:]] == ["a", "b"]


@pytest.mark.parametrize(
    ("provider_name", "model", "is_new"),
    [("openai", model, True) for model in ("gpt-5.6", "gpt-5.10-mini", "gpt-6-sol", "ft:gpt-5.6-sol:shop::x")]
    + [("openai", model, False) for model in ("gpt-5.5", "gpt-5-2025-08-07", "gpt-35-turbo", "gpt-oss-120b", "o3")]
    + [("azure", "gpt-5.6", False), ("openrouter", "gpt-5.6", False)],
)
def test_only_newer_models_at_openai_get_their_own_fields(provider_name, model, is_new):
    body = body_for(provider_name, model, tools=[STOCK])
    expected = (EXPLICIT, "none") if is_new else (None, None)
    assert (body.get("prompt_cache_options"), body.get("reasoning_effort")) == expected
    assert "reasoning_effort" not in body_for(provider_name, model, tools=[])


def test_a_jobs_own_fields_win_at_openai():
    own = {"reasoning_effort": "high", "prompt_cache_options": {"mode": "implicit"}}
    assert body_for("openai", "gpt-5.6", tools=[STOCK], **own).items() >= own.items()


def test_breakpoints_at_openai_follow_the_shared_messages_only():
    examples = [{"role": role, "content": "Example"} for role in ("user", "assistant") * 2]
    messages = [{"role": "system", "content": "Guide"}, *examples, QUESTION]
    sent = body_for("openai", "gpt-5.6", messages, examples=examples, prompt_cache=True)["messages"]
    assert [index for index, message in enumerate(sent) if message != messages[index]] == [0, 3, 4]
    assert sent[0]["content"] == [{"type": "text", "text": "Guide", "prompt_cache_breakpoint": EXPLICIT}]
    assert body_for("openai", "gpt-5.6", messages, examples=examples)["messages"] == messages


@pytest.mark.parametrize(
    ("model", "effort", "warning"),
    [("gpt-5.6", "low", "does not lower"), ("gpt-6-astra", None, "Responses API"), ("gpt-5.6", "none", None)],
)
def test_tools_that_openai_will_refuse_get_a_warning(ws, model, effort, warning):
    params = {"tools": [STOCK]} | ({"reasoning_effort": effort} if effort else {})
    ws.job(prompt_rows(1), provider="openai", model=model, params=params)
    ws.plan()
    assert warning in ws.warnings if warning else not ws.warnings


def test_a_number_in_quotes_is_sent_as_a_number():
    body = body_for("openai", temperature="0.5", seed="7", user="7")
    assert (body["temperature"], body["seed"], body["user"]) == (0.5, 7, "7")
