"""Parsing event streams, chat completions and headers, including arbitrary and malformed ones."""

import json
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from provider import make_chunk

from bulkgen.config import parsers
from bulkgen.providers.chat import ChatReader
from bulkgen.providers.errors import classify_error, unwrap_error
from bulkgen.providers.headers import read_headers
from bulkgen.providers.parsing import parse_body
from bulkgen.providers.reply import FailureKind, RateLimitStatus, Reply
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


def roughly(**shape):
    """Generate objects of roughly this shape, in which any field may be missing or hold arbitrary JSON."""
    return st.fixed_dictionaries({}, optional={name: strategy | ANY_JSON for name, strategy in shape.items()})


CALL = roughly(id=ANY_TEXT, index=st.integers(0, 2), function=roughly(name=ANY_TEXT, arguments=ANY_TEXT))
MESSAGE = roughly(content=ANY_TEXT, reasoning=ANY_TEXT, refusal=st.none(), tool_calls=st.lists(CALL, max_size=2))
CHOICE = roughly(delta=MESSAGE, message=MESSAGE, finish_reason=ANY_TEXT)
CHUNK = roughly(
    id=ANY_TEXT, choices=st.lists(CHOICE, max_size=2), usage=roughly(prompt_tokens=st.integers(), cost=st.floats())
)


def parse_events(data, cuts=()):
    """Split the bytes at the given offsets, feed them to a parser, and return the payloads."""
    parser = EventParser()
    offsets = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    payloads = []
    for start, end in pairwise(offsets):
        payloads += parser.feed(data[start:end])
    return payloads + parser.flush()


def read_reply(chunks, streamed=True):
    reader = ChatReader(streamed=streamed)
    reader.feed([chunk if isinstance(chunk, bytes) else json.dumps(chunk).encode() for chunk in chunks])
    reply = Reply()
    reader.populate(reply)
    return reply


@given(
    st.lists(st.text(max_size=6) | st.just("\u2028\x85é🌿"), min_size=1, max_size=6),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["data: ", "data:", ": hello{0}event: x{0}data: "]),
    st.sampled_from(["", "\ufeff"]),
    st.lists(st.integers(0, 999), max_size=30),
)
def test_any_split_of_a_stream_gives_the_same_reply(texts, newline, prefix, bom, cuts):
    events = [json.dumps(make_chunk(content=text), ensure_ascii=False) for text in texts] + ["[DONE]"]
    data = (bom + "".join(f"{prefix.format(newline)}{event}{newline}{newline}" for event in events)).encode()
    assert (read_reply(parse_events(data, cuts)).text or "") == "".join(texts)


@given(
    st.lists(st.sampled_from([b"data: ", b"data", b"error: ", b":", b"x", b"\n", b"\n", b"\r", b"\xef\xbb\xbf"])),
    st.lists(st.integers(0, 99)),
)
def test_any_split_of_any_bytes_gives_the_same_events(parts, cuts):
    data = b"".join(parts)
    assert parse_events(data, cuts) == parse_events(data) == parse_events(data, range(len(data)))


def test_data_lines_are_joined_and_an_error_line_becomes_an_error_object():
    assert parse_events(b'data: a\ndata:  b\n\nerror: {"code":500}\n\n') == [b"a\n b", b'{"error": {"code":500}}']


@given(st.lists(CHUNK | ANY_JSON | st.binary(), max_size=4), st.booleans())
@example([b"[" * 100_000], True)
@example([{"choices": [{"message": {"tool_calls": [{}]}}], "choices\ud800": 1}], False)
def test_the_reader_never_raises_and_its_reply_can_always_be_stored(chunks, streamed):
    reply = read_reply(chunks, streamed)
    assert encode_json(reply)
    assert reply.failure or reply.message or reply.text.strip()


@given(st.integers(200, 599), ANY_JSON.map(lambda body: json.dumps(body).encode()) | st.binary(), st.booleans())
def test_any_error_body_is_classified(status, body, has_retry_after):
    failure = classify_error(status, unwrap_error(parse_body(body)), has_retry_after=has_retry_after, should_retry=None)
    assert failure.code
    assert failure.message.encode()
    assert (failure.stop_reason is not None) == (failure.kind is FailureKind.JOB_FAILURE)


@given(
    st.text()
    | st.from_regex(r"[-+0-9e.: ]{0,25}[mshd]{0,2}|Wed, \d{1,9} Oct \d{1,12} 07:28:00 [-+]\d{1,20}", fullmatch=True)
)
def test_any_text_is_a_duration_or_refused_and_no_header_raises(text):
    names = ["retry-after", *(f"x-ratelimit-{name}-tokens" for name in ("limit", "remaining", "reset"))]
    reply = Reply()
    read_headers(dict.fromkeys(names, text), reply, 0.0)
    assert reply.retry_after_s is None or 0 <= reply.retry_after_s < float("inf")
    try:
        assert 0 <= parsers.parse_duration(text) < float("inf")
    except ValueError as error:
        assert "90s" in str(error)


@pytest.mark.parametrize("text, seconds", [("90s", 90), ("1h 30m", 5400), ("12ms", 0.012), ("2H", 7200), (1.5, 1.5)])
def test_a_duration_is_converted_to_seconds(text, seconds):
    assert parsers.parse_duration(text) == seconds


def test_retry_delays_and_rate_limits_are_read_from_headers():
    headers = {"retry-after": "Thu, 01 Jan 1970 00:01:40 GMT", "x-ratelimit-limit-tokens": "-1"}
    headers |= {"x-ratelimit-remaining-tokens": "5", "x-ratelimit-reset-tokens": "6m0s"}
    reply = Reply()
    read_headers(headers, reply, 40.0)
    assert (reply.retry_after_s, reply.tokens_left) == (60, RateLimitStatus(None, 5, 360))
    headers |= {"retry-after-ms": "250", "x-ratelimit-reset-tokens": "1800000002000"}
    read_headers(headers, reply, 1_800_000_000.0)
    assert (reply.retry_after_s, reply.tokens_left.reset_s) == (0.25, 2)


def test_a_surrogate_pair_may_span_deltas_and_a_lone_one_is_replaced():
    chunks = [make_chunk(content="a\ud83c"), make_chunk(content="\udf3f\ud83c"), make_chunk("stop")]
    assert read_reply(chunks).text == "a🌿\ufffd"


def test_content_parts_are_split_into_text_and_reasoning_and_the_last_usage_wins():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Yes"}]
    details = {"prompt_tokens_details": {"cached_tokens": 2}, "completion_tokens_details": {"reasoning_tokens": 1}}
    usages = [{"usage": {"prompt_tokens": 1}}, {"usage": {"prompt_tokens": 5, "completion_tokens": 3} | details}]
    reply = read_reply([make_chunk(content=parts), *usages, b"[DONE]"])
    assert (reply.text, reply.reasoning, reply.usage) == ("Yes", "Hm.", Usage(5, 3, 8, 2, 1))
    assert read_reply([{"choices": [{"message": {"content": "Whole"}, "delta": {}}]}], streamed=False).text == "Whole"


@pytest.mark.parametrize(
    "labels",
    [
        [{"id": "a", "index": 0}, {"index": 0}, {"id": "b", "index": 1}, {"index": 1}],
        [{"id": "a"}, {}, {"id": "b"}, {}],
        [{"id": "a", "index": 0}, {"id": "", "index": 0}, {"id": "b", "index": 0}, {"id": "b", "index": 0}],
    ],
)
def test_streamed_tool_calls_are_joined_by_id_or_index_or_order(labels):
    fragments = ['{"x"', ":1}", '{"y"', ":2}"]
    functions = [{"name": "f", "arguments": fragment} for fragment in fragments]
    deltas = [label | {"function": function} for label, function in zip(labels, functions, strict=True)]
    deltas[0]["signature"] = "keep me"
    calls = read_reply([*(make_chunk(tool_calls=[delta]) for delta in deltas), make_chunk("tool_calls")]).message[
        "tool_calls"
    ]
    assert [(call["id"], call["function"]["arguments"]) for call in calls] == [("a", '{"x":1}'), ("b", '{"y":2}')]
    assert calls[0]["signature"] == "keep me"
