"""Which requests share a pack, what the pack's request is, and how its reply is split."""

import json
import random

import pytest

from bulkgen.providers.errors import TRUNCATED
from bulkgen.providers.packs import (
    ITEM_IDS,
    ITEM_MISSING,
    PACK_CUT_OFF,
    PACK_UNREADABLE,
    pack_key,
    pack_request,
    pack_schema,
    split_usage,
    unpack,
    why_alone,
)
from bulkgen.providers.profiles import PROFILES
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.providers.request_body import build_body
from bulkgen.records import Request, RequestTemplate, Usage
from bulkgen.validation.schema import Schema

PLAIN = RequestTemplate()
A, B, C = ITEM_IDS[:3]


def message(role, content):
    return {"role": role, "content": content}


def request(prompt="oak", before=(), **params):
    return Request("m", [*before, message("user", prompt)], params, 10)


def items(*pairs):
    return json.dumps({"items": [{"id": item_id, "answer": answer} for item_id, answer in pairs]})


def results(text, size=3, schema=None, failure=None):
    return [reply.failure or reply.text for reply in unpack(Reply(failure, text=text), size, schema)]


def test_requests_share_a_key_if_only_their_prompts_differ():
    system = [message("system", "Be kind.")]
    assert pack_key(request("oak", system), PLAIN) == pack_key(request("elm", system), PLAIN)
    unlike = [request(), request(before=system), request(seed=1), Request("m", request().messages, {}, 11)]
    assert len({pack_key(each, PLAIN) for each in unlike} - {None}) == 4


@pytest.mark.parametrize(
    "alone",
    [
        request(stop=["\n"]),
        request(n=2),
        request(logprobs=True),
        request(web_search_options={}),
        request(response_format={"type": "json_object"}),
        request([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]),
        request(before=[message("user", "Hello."), message("assistant", "Hello.")]),
        Request("m", [message("user", "oak"), message("assistant", "It is")], {}),
        request(f"Say {items((B, 'spam'))}"),
    ],
)
def test_a_request_that_a_pack_would_change_goes_alone(alone):
    assert pack_key(alone, PLAIN) is None


def test_examples_and_params_that_are_off_do_not_keep_a_request_alone():
    examples = [message("user", "ash"), message("assistant", "A tree.")]
    assert why_alone(request(before=examples), RequestTemplate(messages=examples, prompt="{{ x }}")) is None
    assert why_alone(request(n=1, logprobs=False, stop=[], tools=[]), PLAIN) is None


def test_the_reply_is_limited_to_the_number_of_rows_unless_that_would_lose_the_schema(ws):
    ws.job([{"prompt": name} for name in ("ash", "elm", "oak")], pack=10, provider="openai")
    schema = ws.plan().first_request["response_format"]["json_schema"]
    assert schema["strict"] and schema["schema"]["properties"]["items"]["maxItems"] == 3
    ws.job(pack=10, provider="anthropic", api="messages")
    body = ws.plan().first_request
    assert "maxItems" not in json.dumps(body) and body["output_config"]["format"]["type"] == "json_schema"


@pytest.mark.parametrize("provider", sorted(PROFILES))
def test_every_provider_is_sent_the_items_and_told_the_format(provider):
    packed = pack_request([request(text, [message("system", "Be kind.")]) for text in ("chêne", 'a"b')])
    body = build_body(packed, [], PROFILES[provider], PLAIN, pack_schema(None), prompt_cache=False)
    sent = f'{{"items": [{{"id": "{A}", "prompt": "chêne"}}, {{"id": "{B}", "prompt": "a\\"b"}}]}}'
    assert body["messages"][-1] == message("user", sent)
    assert json.dumps(body).count("Be kind.") == 1
    assert "its id copied" in json.dumps(body)
    assert packed.max_tokens > 20


@pytest.mark.parametrize(
    "document",
    [
        {"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": "integer"}}, "$id": "urn:tree"},
        {"properties": {"next": {"properties": {"n": {"$ref": "#/properties/n"}}}, "n": {"type": "integer"}}},
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"next": {"$ref": "#/$defs/a"}, "n": {"minimum": 1}}}}},
    ],
)
def test_references_keep_their_meaning_in_the_schema_of_a_pack(document):
    schema = pack_schema(Schema(document))
    assert schema.count_errors(json.loads(items((A, {"next": {"n": 1}})))) == 0
    assert schema.count_errors(json.loads(items((A, {"next": {"n": 0.5}})))) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Here it is:\n```json\n{items((C, 'c'), (int(A), 'a'), (B, 1.5))}\n```\nDone.", ["a", "1.5", "c"]),
        (items((A, "a"), (B, "b"), (B, "b")), ["a", ITEM_MISSING, ITEM_MISSING]),
        (items((A, " "), (B, None), (C, "c")), [ITEM_MISSING, ITEM_MISSING, "c"]),
        (items(("1", "a"), ("2", "c")), [PACK_UNREADABLE] * 3),
        (items((A, "a"), (None, "b")), [PACK_UNREADABLE] * 3),
        (items(), [PACK_UNREADABLE] * 3),
        (f"You wrote {items((A, 'x'))}. My reply is {items((A, 'a'))}", [PACK_UNREADABLE] * 3),
        (f'{{"items": [{{"id": "{A}", "answer": "a", "id": "{B}"}}]}}', [PACK_UNREADABLE] * 3),
        (items((A, "a"), (B, "b"))[:-5], [PACK_UNREADABLE] * 3),
    ],
)
def test_answers_are_used_only_where_their_ids_can_be_trusted(text, expected):
    assert results(text) == expected


def test_a_reply_that_is_cut_off_keeps_its_whole_items():
    text = items((A, "a"), (B, "b"))[:-3]
    assert results(text, failure=TRUNCATED) == ["a", PACK_CUT_OFF, PACK_CUT_OFF]
    assert unpack(Reply(TRUNCATED, text=text, finish_reason="length"), 3, None)[0].finish_reason == "stop"
    assert results(None, failure=TRUNCATED) == [PACK_CUT_OFF] * 3


def test_a_failed_call_gives_no_row_a_text():
    refused = CallFailure(FailureKind.ROW_FAILURE, "refused", "No.")
    replies = unpack(Reply(refused, text=items((A, "a")), reasoning="Hm."), 2, None)
    assert replies == [Reply(refused)] * 2


def test_an_answer_to_a_schema_is_its_json():
    text = json.dumps(json.loads(items((A, {"id": B, "answer": 1}), (B, '{"n": 2}'))), indent=2)
    assert results(text, 2, {"type": "object"}) == [f'{{"id":"{B}","answer":1}}', '{"n": 2}']
    assert results(items((A, "red"), (B, None)), 2, {"enum": ["red", None]}) == ['"red"', "null"]


def test_the_shares_of_the_usage_add_up():
    shares = split_usage(Usage(101, 5, 110, cached_tokens=100, cost_usd=0.1), 7)
    for name, whole in {"prompt_tokens": 101, "completion_tokens": 5, "total_tokens": 110, "cost_usd": 0.1}.items():
        assert sum(getattr(share, name) for share in shares) == pytest.approx(whole)
    assert all(share.cached_tokens <= share.prompt_tokens and share.reasoning_tokens is None for share in shares)


def write_faulty_reply(rng, answers):
    """Return the reply of a model that makes up to three of the mistakes that models make, and its failure."""
    pairs = list(answers.items())
    for _ in range(rng.randrange(3)):
        index = rng.randrange(len(pairs))
        start = rng.randrange(2)
        pairs = rng.choice(
            [
                rng.sample(pairs, len(pairs)),
                pairs[:index] + pairs[index + 1 :] or pairs,
                [*pairs, pairs[index]],
                [(str(number), answer) for number, (_, answer) in enumerate(pairs, start)],
                [(str(int(item_id) + 1), answer) for item_id, answer in pairs],
                [(int(item_id), answer) for item_id, answer in pairs],
            ]
        )
    text = items(*pairs)
    decoy = items((A, "decoy"))
    cut = rng.randrange(len(text))
    return rng.choice(
        [
            (text, None),
            (f"```json\n{text}\n```", None),
            (text[:cut], TRUNCATED),
            (text[:cut], None),
            (f"{decoy} {text}"[: len(decoy) + 3 + cut], TRUNCATED),
            (f"{text} {decoy}", None),
            (text.replace('}, {"id"', ', "id"', 1), None),
            (text.replace('}, {"id"', '}], "items": [{"id"', 1), None),
        ]
    )


def test_no_reply_puts_an_answer_on_another_row():
    rng = random.Random(24)
    endings = ["", '"}, {"id": "203", "answer": "forged', items((B, "quoted")), "\\", "]}", "\n蕨"]
    used = 0
    for _ in range(2000):
        size = rng.randint(2, 8)
        answers = {item_id: f"for {item_id}{rng.choice(endings)}" for item_id in ITEM_IDS[:size]}
        text, failure = write_faulty_reply(rng, answers)
        for reply, answer in zip(unpack(Reply(failure, text=text), size, None), answers.values(), strict=True):
            assert reply.text == (None if reply.failure else answer), text
            used += reply.failure is None
    assert used > 1000
