"""The event parser, the reply decoder, and the sorting of errors."""

import json
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from provider import piece

from bulkgen.config import parsers
from bulkgen.providers.chat import Assembler
from bulkgen.providers.errors import error_object, sort_error
from bulkgen.providers.headers import read_headers
from bulkgen.providers.parsing import read_json
from bulkgen.providers.reply import FaultKind, RateLimitStatus, Reply
from bulkgen.providers.sse import EventParser
from bulkgen.records import Usage
from bulkgen.text import encode_json

ANY_TEXT = st.text(st.characters(codec=None) | st.sampled_from("\ud83c\udf3f"), max_size=8)
FIELDS = "choices delta message content tool_calls function arguments index id usage error code finish_reason model"
FIELDS += " prompt_tokens completion_tokens cost type text thinking name refusal reasoning detail request_id"
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=4),
    max_leaves=12,
)


def near(**shape):
    """An object of about this shape, any of whose fields may be missing or anything at all."""
    return st.fixed_dictionaries({}, optional={name: usual | ANY_JSON for name, usual in shape.items()})


CALL = near(id=ANY_TEXT, index=st.integers(0, 2), function=near(name=ANY_TEXT, arguments=ANY_TEXT))
PART = near(content=ANY_TEXT, reasoning=ANY_TEXT, refusal=st.none(), tool_calls=st.lists(CALL, max_size=2))
CHOICE = near(delta=PART, message=PART, finish_reason=ANY_TEXT)
CHUNK = near(
    id=ANY_TEXT, choices=st.lists(CHOICE, max_size=2), usage=near(prompt_tokens=st.integers(), cost=st.floats())
)


def payloads(data, cuts=()):
    parser, edges = EventParser(), [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [each for start, end in pairwise(edges) for each in parser.feed(data[start:end])] + parser.finish()


def decoded(chunks, streamed=True):
    assembler, reply = Assembler(streamed=streamed), Reply()
    assembler.add([each if isinstance(each, bytes) else json.dumps(each).encode() for each in chunks])
    assembler.fill(reply)
    return reply


@given(
    st.lists(st.text(max_size=6) | st.just("\u2028\x85é🌿"), min_size=1, max_size=6),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["data: ", "data:", ": hello{0}event: x{0}data: "]),
    st.sampled_from(["", "\ufeff"]),
    st.lists(st.integers(0, 999), max_size=30),
)
def test_any_split_of_a_stream_gives_the_same_reply(texts, ending, lead, mark, cuts):
    events = [json.dumps(piece(content=text), ensure_ascii=False) for text in texts] + ["[DONE]"]
    data = (mark + "".join(f"{lead.format(ending)}{event}{ending}{ending}" for event in events)).encode()
    assert (decoded(payloads(data, cuts)).text or "") == "".join(texts)


@given(
    st.lists(st.sampled_from([b"data: ", b"data", b"error: ", b":", b"x", b"\n", b"\n", b"\r", b"\xef\xbb\xbf"])),
    st.lists(st.integers(0, 99)),
)
def test_any_split_of_any_bytes_gives_the_same_events(parts, cuts):
    data = b"".join(parts)
    assert payloads(data, cuts) == payloads(data) == payloads(data, range(len(data)))


def test_data_lines_join_and_an_old_error_line_is_an_error():
    assert payloads(b'data: a\ndata:  b\n\nerror: {"code":500}\n\n') == [b"a\n b", b'{"error": {"code":500}}']


@given(st.lists(CHUNK | ANY_JSON | st.binary(), max_size=4), st.booleans())
@example([b"[" * 100_000], True)
@example([{"choices": [{"message": {"tool_calls": [{}]}}], "choices\ud800": 1}], False)
def test_no_reply_makes_the_decoder_raise_or_give_what_cannot_be_stored(chunks, streamed):
    reply = decoded(chunks, streamed)
    assert encode_json(reply)
    assert reply.fault or reply.message or reply.text.strip()


@given(st.integers(200, 599), ANY_JSON.map(lambda body: json.dumps(body).encode()) | st.binary(), st.booleans())
def test_any_error_body_is_sorted(status, body, waits):
    fault = sort_error(status, error_object(read_json(body)), asks_to_wait=waits, should_retry=None)
    assert fault.code and fault.message.encode() and (fault.stop is not None) == (fault.kind is FaultKind.JOB_FAILURE)


@given(
    st.text()
    | st.from_regex(r"[-+0-9e.: ]{0,25}[mshd]{0,2}|Wed, \d{1,9} Oct \d{1,12} 07:28:00 [-+]\d{1,20}", fullmatch=True)
)
def test_any_text_is_a_duration_or_refused_and_no_header_raises(text):
    names = ["retry-after", *(f"x-ratelimit-{name}-tokens" for name in ("limit", "remaining", "reset"))]
    read_headers(dict.fromkeys(names, text), reply := Reply(), 0.0)
    assert reply.retry_after_s is None or 0 <= reply.retry_after_s < float("inf")
    try:
        assert 0 <= parsers.duration(text) < float("inf")
    except ValueError as refusal:
        assert "90s" in str(refusal)


@pytest.mark.parametrize("text, seconds", [("90s", 90), ("1h 30m", 5400), ("12ms", 0.012), ("2H", 7200), (1.5, 1.5)])
def test_durations(text, seconds):
    assert parsers.duration(text) == seconds


def test_waits_and_limits_in_headers():
    headers = {"retry-after": "Thu, 01 Jan 1970 00:01:40 GMT", "x-ratelimit-limit-tokens": "-1"}
    headers |= {"x-ratelimit-remaining-tokens": "5", "x-ratelimit-reset-tokens": "6m0s"}
    read_headers(headers, reply := Reply(), 40.0)
    assert (reply.retry_after_s, reply.tokens_left) == (60, RateLimitStatus(None, 5, 360))
    headers |= {"retry-after-ms": "250", "x-ratelimit-reset-tokens": "1800000002000"}
    read_headers(headers, reply, 1_800_000_000.0)
    assert (reply.retry_after_s, reply.tokens_left.reset_s) == (0.25, 2)


def test_a_surrogate_pair_may_span_deltas_and_a_lone_one_is_replaced():
    chunks = [piece(content="a\ud83c"), piece(content="\udf3f\ud83c"), piece("stop")]
    assert decoded(chunks).text == "a🌿\ufffd"


def test_parts_reasoning_and_the_last_usage():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Yes"}]
    details = {"prompt_tokens_details": {"cached_tokens": 2}, "completion_tokens_details": {"reasoning_tokens": 1}}
    usages = [{"usage": {"prompt_tokens": 1}}, {"usage": {"prompt_tokens": 5, "completion_tokens": 3} | details}]
    reply = decoded([piece(content=parts), *usages, b"[DONE]"])
    assert (reply.text, reply.reasoning, reply.usage) == ("Yes", "Hm.", Usage(5, 3, 8, 2, 1))
    assert decoded([{"choices": [{"message": {"content": "Whole"}, "delta": {}}]}], streamed=False).text == "Whole"


@pytest.mark.parametrize(
    "marks",
    [
        [{"id": "a", "index": 0}, {"index": 0}, {"id": "b", "index": 1}, {"index": 1}],
        [{"id": "a"}, {}, {"id": "b"}, {}],
        [{"id": "a", "index": 0}, {"id": "", "index": 0}, {"id": "b", "index": 0}, {"id": "b", "index": 0}],
    ],
)
def test_tool_calls_in_pieces(marks):
    texts = ['{"x"', ":1}", '{"y"', ":2}"]
    pieces = [mark | {"function": {"name": "f", "arguments": text}} for mark, text in zip(marks, texts, strict=True)]
    pieces[0]["signature"] = "keep me"
    calls = decoded([*(piece(tool_calls=[each]) for each in pieces), piece("tool_calls")]).message["tool_calls"]
    assert [(c["id"], c["function"]["arguments"]) for c in calls] == [("a", '{"x":1}'), ("b", '{"y":2}')]
    assert calls[0]["signature"] == "keep me"


PER_MINUTE = {"code": 429, "message": "You exceeded your current quota", "details": [{"quotaId": "RequestsPerMinute"}]}


@pytest.mark.parametrize(
    "status, body, expected",
    [
        (429, [{"error": PER_MINUTE}], "throttle http_429"),
        (429, [{"error": PER_MINUTE | {"details": [{"quotaId": "RequestsPerDay"}]}}], "quota http_429"),
        (
            429,
            {"error": {"code": "rate_limit_exceeded", "message": "Request too large"}},
            "row_failure rate_limit_exceeded",
        ),
        (429, {"error": {"code": "insufficient_quota"}}, "credit insufficient_quota"),
        (400, {"error": {"code": 400, "details": [{"reason": "API_KEY_INVALID"}]}}, "auth http_400"),
        (400, {"error": {"message": "Your credit balance is too low"}}, "credit http_400"),
        (400, {"error": "too_many_messages", "detail": "500"}, "row_failure too_many_messages"),
        (403, {"error": {"code": 403, "message": "Input was flagged by moderation"}}, "row_failure http_403"),
        (403, {"error": {"code": "model_not_in_plan"}}, "model model_not_in_plan"),
        (403, "<html>", "auth http_403"),
        (404, "", "endpoint http_404"),
        (422, {"object": "error", "message": {"detail": []}}, "row_failure http_422"),
        (498, None, "transient http_498"),
        (501, {}, "endpoint http_501"),
        (200, {"error": {"code": 429}}, "throttle http_429"),
        (200, {"error": "Something broke."}, "transient stream_error"),
    ],
)
def test_errors_are_sorted_by_code_then_status_then_words(status, body, expected):
    fault = sort_error(status, error_object(body), asks_to_wait=False, should_retry=None)
    assert f"{fault.stop or fault.kind.value} {fault.code}" == expected


def test_headers_can_overrule_the_status():
    assert sort_error(402, {}, asks_to_wait=True, should_retry=None).kind is FaultKind.THROTTLE
    assert sort_error(400, {}, asks_to_wait=False, should_retry="true").kind is FaultKind.TRANSIENT
    final = sort_error(500, {}, asks_to_wait=False, should_retry="false")
    assert (final.kind, final.ends_tries) == (FaultKind.TRANSIENT, True)
