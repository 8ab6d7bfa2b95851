"""The quirks of particular providers and gateways."""

import json

import pytest
from provider import RawResponse, default_answer, make_chunk, make_tool_call, sse
from workspace import prompt_rows

from bulkgen.providers.chat import ChatReader
from bulkgen.providers.errors import set_reply_error
from bulkgen.providers.parsing import parse_usage
from bulkgen.providers.reply import FailureKind, Reply
from bulkgen.records import Usage


def read_reply(*chunks, streamed=True):
    """Parse the chunks as the client would, and return the reply."""
    reader = ChatReader(streamed=streamed)
    reply = Reply(http_status=200)
    reader.feed([json.dumps({"id": "c"} | chunk).encode() for chunk in chunks] + [b"[DONE]"] * streamed)
    reader.populate(reply)
    if reader.error is not None:
        set_reply_error(reply, reader.error)
    return reply


FINISH_REASONS_BY_CODE = {
    None: ["stop", "end_turn", "STOP", "eos", "eos_token", "stop_sequence", "COMPLETE", "tool_calls", "function_call"],
    "truncated": ["length", "MAX_TOKENS", "max_output_tokens", "model_context_window_exceeded", "model_length"],
    "refused": ["content_filter: RECITATION", "SAFETY", "PROHIBITED_CONTENT", "guardrail_intervened", "refusal"],
    "stream_error": ["error", "abort", "cancelled", "MALFORMED_FUNCTION_CALL", "network_error", "pause_turn"],
}


@pytest.mark.parametrize(
    "code, reason", [(code, reason) for code, reasons in FINISH_REASONS_BY_CODE.items() for reason in reasons]
)
def test_each_finish_reason_gives_the_right_error_code(code, reason):
    failure = read_reply(make_chunk(reason, content="Text")).failure
    assert (failure and failure.code) == code


def test_a_gateway_that_reports_stop_does_not_hide_the_upstream_finish_reason():
    choice = {"delta": {"content": "Half"}, "finish_reason": "stop", "native_finish_reason": "MAX_TOKENS"}
    assert read_reply({"choices": [choice]}).failure.code == "truncated"


def test_x_groq_holds_usage_and_can_end_a_stream():
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    assert read_reply(make_chunk("stop", content="A") | {"x_groq": {"usage": usage}}).usage == Usage(7, 2, 9)
    stopped = read_reply(make_chunk(content="A"), make_chunk(content="") | {"x_groq": {"error": "over_capacity"}})
    assert stopped.failure.kind is FailureKind.TRANSIENT
    assert stopped.failure.code == "over_capacity"
    assert stopped.maybe_billed is True


@pytest.mark.parametrize(
    "text, answer, reasoning",
    [
        ("<think>Hm.</think>\n\nYes", "Yes", "Hm."),
        ("Hm.\n</think>\nYes", "Yes", "Hm."),
        (" [THINK]Hm.[/THINK]Yes", "Yes", "Hm."),
        ("<think>Never done", None, "Never done"),
        ("Write <think> and </think>\n in it", "Write <think> and </think>\n in it", None),
    ],
)
def test_tagged_reasoning_is_removed_from_the_answer(text, answer, reasoning):
    reply = read_reply(make_chunk("stop", content=text))
    assert (reply.text, reply.reasoning, reply.failure is None) == (answer, reasoning, answer is not None)


def test_streamed_reasoning_is_joined_and_goes_back_with_the_calls():
    first = {"type": "reasoning.text", "index": 0, "text": "Let me "}
    second = first | {"text": "look."}
    signature = first | {"text": "", "signature": "s"}
    encrypted = {"type": "reasoning.encrypted", "index": 1, "data": "abc"}
    chunks = [make_chunk(content="", reasoning_details=[detail]) for detail in (first, second, signature, encrypted)]
    message = read_reply(*chunks, make_chunk("tool_calls", tool_calls=[make_tool_call("a", "f", "{}")])).message
    assert message["reasoning_details"] == [first | {"text": "Let me look.", "signature": "s"}, encrypted]


COUNTS = {"prompt_tokens": 10, "completion_tokens": 2}


@pytest.mark.parametrize(
    "usage, expected",
    [
        ({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0, "cost": 0}, None),
        (COUNTS | {"prompt_cache_hit_tokens": 6}, Usage(10, 2, 12, 6)),
        (COUNTS | {"prompt_tokens_details": {"cache_write_tokens": 8}}, Usage(10, 2, 12, cache_write_tokens=8)),
        (COUNTS | {"cost": 1, "cost_details": {"upstream_inference_cost": 1}}, Usage(10, 2, 12, cost_usd=1)),
        (
            COUNTS | {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 20}},
            Usage(10, 2, 12, cost_usd=21),
        ),
        (COUNTS | {"cost": 0, "is_byok": True}, Usage(10, 2, 12)),
    ],
)
def test_usage_is_parsed_in_the_format_of_each_vendor(usage, expected):
    assert parse_usage(usage) == expected


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream", "text/plain"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_under_any_content_type_is_paid_for_once(ws, provider, content_type, streamed):
    completion = json.dumps({"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}).encode()
    body = sse(make_chunk("stop", content="Yes")) if streamed else completion
    provider.script = lambda request: RawResponse([b"\n ", body[:2], 0.01, body[2:]], content_type)
    ws.job(prompt_rows(1))
    assert ws.run().requests == 1
    assert ws.column("content") == ["Yes"]


def test_a_stream_that_names_no_model_is_priced_as_the_requested_model(ws, provider):
    provider.names_model_in_chunks = False
    ws.job(prompt_rows(1), provider="synaps", model="a/b", prices={"a/b": {"input": 1, "output": 1}})
    assert ws.run().cost_usd > 0
    assert [(row["content"], row["model"], row["model_requested"]) for row in ws.rows()] == [
        (default_answer("topic 0"), None, "a/b")
    ]


def test_seed_is_sent_to_mistral_as_random_seed(ws, provider):
    ws.job(prompt_rows(1), provider="mistral", api_key_env="OPENAI_API_KEY", params={"seed": 7})
    ws.run()
    assert provider.requests[0].body["random_seed"] == 7
    assert "seed" not in provider.requests[0].body


def test_cache_control_in_the_input_is_sent_and_removing_it_resends_nothing(ws, provider):
    def conversation(**extra_fields):
        parts = [{"type": "text", "text": "Rules"} | extra_fields]
        return [{"id": "a", "messages": [{"role": "system", "content": parts}, {"role": "user", "content": "Hi"}]}]

    ws.job(conversation(cache_control={"type": "ephemeral"}), system="First")
    ws.run()
    assert provider.requests[0].messages[0]["content"][1]["cache_control"] == {"type": "ephemeral"}
    ws.input(conversation())
    assert ws.run().requests == 0
