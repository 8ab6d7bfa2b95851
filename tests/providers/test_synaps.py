"""The fields, limits and prices that Synaps publishes."""

import pytest
from provider import ChatHandler, MockAnswer, MockError, RawResponse, json_response, make_chunk, sse
from workspace import MODEL, prompt_rows

from bulkgen.providers.profiles import PROFILES


@pytest.mark.parametrize(
    ("params", "reasoning", "warning"),
    [
        ({"reasoning_effort": "low", "max_completion_tokens": 9, "seed": 1}, {"effort": "low"}, ""),
        ({"reasoning_effort": "low", "reasoning": {"max_tokens": 9}}, {"max_tokens": 9}, "reasoning_effort"),
        ({"min_p": 0.1, "user": "shop"}, None, "min_p, user"),
    ],
)
def test_a_field_is_passed_on_translated_or_named_in_a_warning(ws, provider, params, reasoning, warning):
    ws.job(prompt_rows(1), provider="synaps", params=params)
    ws.run()
    (request,) = provider.requests
    assert (request.body.get("reasoning"), request.body.get("reasoning_effort")) == (reasoning, None)
    assert ws.warnings == (warning and f"synaps ignores {warning}.")


@pytest.mark.parametrize(("key_names", "seconds"), [(["A"], 120), (["A", "A"], 120), (["A", "B"], 60)])
def test_plan_counts_on_the_published_limit_for_each_key(ws, provider, key_names, seconds):
    endpoints = [{"name": f"e{n}", "base_url": provider.url, "api_key_env": name} for n, name in enumerate(key_names)]
    ws.job(prompt_rows(120), provider="synaps", endpoints=endpoints)
    assert ws.plan().seconds == seconds


@pytest.mark.parametrize("is_at_limit", [True, False])
def test_a_reply_that_breaks_off_at_the_time_limit_says_so(ws, provider, monkeypatch, is_at_limit):
    if is_at_limit:
        monkeypatch.setitem(PROFILES, "synaps", PROFILES["synaps"]._replace(max_call_s=30))
        monkeypatch.setattr("bulkgen.providers.client.CUT_OFF_TOLERANCE", 1)
    provider.script = lambda request: RawResponse([sse(make_chunk(content="Half"))])
    ws.job(prompt_rows(1), provider="synaps")
    ws.run()
    assert ("near 30 s" in ws.column("error_message")[0]) is is_at_limit


def test_a_gateway_error_at_the_time_limit_counts_as_billed(ws, provider, monkeypatch):
    monkeypatch.setattr("bulkgen.providers.client.CUT_OFF_TOLERANCE", 1)
    provider.script = lambda request: MockError(504)
    ws.job(prompt_rows(1), provider="synaps", limits={"attempts": 2})
    assert ws.run().estimated_requests == 2


def listing(completion_price):
    pricing = {"prompt_per_million_usd": 1, "completion_per_million_usd": completion_price}
    return json_response({"data": [{"id": "unpriced"}, {"id": MODEL, "pricing": pricing}]})


@pytest.mark.parametrize(
    ("response", "costs"),
    [
        (listing(1000), [None]),
        (listing(1), [0.002]),
        (listing(-1), [0.002]),
        (json_response({}, 500), [0.002]),
        (RawResponse([b"<html>"], "text/html"), [0.002]),
    ],
)
def test_a_budget_reserves_by_the_price_list_if_there_is_one(ws, provider, monkeypatch, response, costs):
    monkeypatch.setattr(ChatHandler, "do_GET", lambda handler: handler.write_response(response, "list"), raising=False)
    provider.script = lambda request: MockAnswer(usage={"cost": 0.002})
    ws.job(prompt_rows(1), provider="synaps", params={"max_tokens": 2000}, limits={"budget": 1})
    ws.run()
    assert ws.column("cost_usd") == costs
