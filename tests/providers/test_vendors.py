"""What particular providers and gateways put on the wire."""

import json

import pytest
from provider import Bytes, answer_to, call, piece, sse
from workspace import asks

from bulkgen.providers.chat import Assembler
from bulkgen.providers.errors import fell_back, note_error
from bulkgen.providers.parsing import read_usage
from bulkgen.providers.profiles import PROFILES
from bulkgen.providers.reply import FaultKind, Reply
from bulkgen.records import Usage


def read(*chunks, streamed=True):
    assembler, reply = Assembler(streamed=streamed), Reply(http_status=200)
    assembler.add([json.dumps({"id": "c"} | chunk).encode() for chunk in chunks] + [b"[DONE]"] * streamed)
    assembler.fill(reply)
    if assembler.error is not None:
        note_error(reply, assembler.error)
    return reply


ENDINGS = {
    None: ["stop", "end_turn", "STOP", "eos", "eos_token", "stop_sequence", "COMPLETE", "tool_calls", "function_call"],
    "truncated": ["length", "MAX_TOKENS", "max_output_tokens", "model_context_window_exceeded", "model_length"],
    "refused": ["content_filter: RECITATION", "SAFETY", "PROHIBITED_CONTENT", "guardrail_intervened", "refusal"],
    "stream_error": ["error", "abort", "cancelled", "MALFORMED_FUNCTION_CALL", "network_error", "pause_turn"],
}


@pytest.mark.parametrize("code, reason", [(code, reason) for code, reasons in ENDINGS.items() for reason in reasons])
def test_finish_reasons(code, reason):
    fault = read(piece(reason, content="Text")).fault
    assert (fault and fault.code) == code


def test_a_gateway_s_stop_does_not_hide_the_provider_s_own_reason():
    choice = {"delta": {"content": "Half"}, "finish_reason": "stop", "native_finish_reason": "MAX_TOKENS"}
    assert read({"choices": [choice]}).fault.code == "truncated"


def test_groq_s_own_field_holds_usage_and_can_end_a_stream():
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    assert read(piece("stop", content="A") | {"x_groq": {"usage": usage}}).usage == Usage(7, 2, 9)
    stopped = read(piece(content="A"), piece(content="") | {"x_groq": {"error": "over_capacity"}})
    assert (stopped.fault.kind, stopped.fault.code, stopped.maybe_billed) == (
        FaultKind.TRANSIENT,
        "over_capacity",
        True,
    )


@pytest.mark.parametrize(
    "text, answer, thinking",
    [
        ("<think>Hm.</think>\n\nYes", "Yes", "Hm."),
        ("Hm.\n</think>\nYes", "Yes", "Hm."),
        (" [THINK]Hm.[/THINK]Yes", "Yes", "Hm."),
        ("<think>Never done", None, "Never done"),
        ("Write <think> and </think>\n in it", "Write <think> and </think>\n in it", None),
    ],
)
def test_thinking_is_not_the_answer(text, answer, thinking):
    reply = read(piece("stop", content=text))
    assert (reply.text, reply.reasoning, reply.fault is None) == (answer, thinking, answer is not None)


def test_streamed_reasoning_is_joined_and_goes_back_with_the_calls():
    words = [{"type": "reasoning.text", "index": 0, "text": text} for text in ("Let me ", "look.")]
    sealed = {"type": "reasoning.encrypted", "index": 1, "data": "abc"}
    pieces = [
        piece(content="", reasoning_details=[each])
        for each in (*words, words[0] | {"text": "", "signature": "s"}, sealed)
    ]
    message = read(*pieces, piece("tool_calls", tool_calls=[call("a", "f", "{}")])).message
    assert message["reasoning_details"] == [words[0] | {"text": "Let me look.", "signature": "s"}, sealed]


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
def test_usage(usage, expected):
    assert read_usage(usage) == expected


@pytest.mark.parametrize(
    "status, error, sent, expected",
    [
        (400, {"message": "You have reached your API usage limits."}, "", "credit"),
        (400, {"message": "Invalid input: my spending limit"}, "What is my Spending limit?", "row_failure"),
        (400, {"code": "string_too_long", "message": "… spend limit …"}, "", "row_failure"),
        (403, {"message": "Flagged.", "metadata": {"flagged_input": "spending limit"}}, "", "row_failure"),
        (429, {"code": "rate_limit_exceeded", "message": "Too many: daily care"}, "Describe daily care", "throttle"),
        (429, {"code": "rate_limit_exceeded", "message": "Limit on tokens per day (TPD)"}, "", "quota"),
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, "", "credit"),
        (400, {"code": "model_decommissioned"}, "", "model"),
        (400, {"code": 400, "message": "x is not a valid model ID"}, "", "model"),
        (404, {"message": "model 'x' is unknown here"}, "", "model"),
        (400, {"code": "tool_use_failed"}, "", "transient"),
    ],
)
def test_errors(status, error, sent, expected):
    note_error(reply := Reply(http_status=status), {"error": error}, sent.encode())
    assert (reply.fault.stop or reply.fault.kind.value) == expected


def test_an_error_keeps_its_reason_and_its_wait():
    note_error(reply := Reply(http_status=400), {"error": {"message": "Upstream", "metadata": {"raw": "too hot"}}})
    assert reply.fault.message == "Upstream: too hot"
    note_error(reply := Reply(http_status=400), {"error": "Bad request", "detail": "no role"})
    assert reply.fault.message == "Bad request: no role"
    note_error(reply := Reply(http_status=429), [{"error": {"details": [{"retryDelay": "3.5s"}]}}])
    assert reply.retry_after_s == 3.5


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream", "text/plain"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_under_any_content_type_is_bought_once(ws, provider, kind, streamed):
    whole = json.dumps({"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}).encode()
    body = sse(piece("stop", content="Yes")) if streamed else whole
    provider.script = lambda seen: Bytes([b"\n ", body[:2], 0.01, body[2:]], kind)
    ws.job(asks(1))
    assert ws.run().requests == 1 and ws.column("content") == ["Yes"]


def test_synaps_names_no_model_in_its_chunks(ws, provider):
    provider.names_model_in_chunks = False
    ws.job(asks(1), provider="synaps", model="a/b", prices={"a/b": {"input": 1, "output": 1}})
    assert ws.run().cost_usd > 0
    assert [(row["content"], row["model"], row["model_requested"]) for row in ws.rows()] == [
        (answer_to("topic 0"), None, "a/b")
    ]


def test_mistral_gets_its_own_name_for_seed(ws, provider):
    ws.job(asks(1), provider="mistral", api_key_env="OPENAI_API_KEY", params={"seed": 7})
    ws.run()
    assert provider.seen[0].body["random_seed"] == 7 and "seed" not in provider.seen[0].body


@pytest.mark.parametrize(
    "served, is_another",
    [("amara-s2.1", False), ("syntic/AMARA_S2-1-2026-06-01", False), ("Amara S21", True), ("Amara S2.1 Mini", True)],
)
def test_another_spelling_is_no_fallback(served, is_another):
    assert fell_back(PROFILES["syntic"], "Amara S2.1", Reply(model=served)) == is_another


def test_marks_for_a_cache_are_sent_and_buy_nothing_again(ws, provider):
    def conversation(**marks):
        parts = [{"type": "text", "text": "Rules"} | marks]
        return [{"id": "a", "messages": [{"role": "system", "content": parts}, {"role": "user", "content": "Hi"}]}]

    ws.job(conversation(cache_control={"type": "ephemeral"}), system="First")
    ws.run()
    assert provider.seen[0].messages[0]["content"][1]["cache_control"] == {"type": "ephemeral"}
    ws.input(conversation())
    assert ws.run().requests == 0
