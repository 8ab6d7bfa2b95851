"""Tests which address, key and headers a route gets from its table and from the job."""

import pytest

from bulkgen.errors import JobError
from bulkgen.providers.routes import is_batched_route, route_endpoints

JOB_URL = "http://127.0.0.1:1/v1"
OTHER_URL = "http://127.0.0.1:2/v1"
HEADERS = {"X-Team": "shop", "X-Token": "${SHOP_TOKEN}"}


def load(ws, judge, options=None, **keys):
    keys = {"provider": "openai", "base_url": JOB_URL, "api_key_env": "SHOP_KEY", "headers": HEADERS} | keys
    ws.job(judge={"criteria": "Kind."} | judge, **keys)
    return ws.load(**options or {})


def describe(config):
    return [
        (each.profile.name, each.profile.base_url, each.profile.key_env, dict(each.headers), each.shared_index)
        for each in route_endpoints(config, "judge")
    ]


@pytest.mark.parametrize(
    "judge, expected",
    [
        ({}, ("openai", JOB_URL, "SHOP_KEY", HEADERS, 0)),
        ({"provider": "OpenAI", "rpm": 5}, ("openai", JOB_URL, "SHOP_KEY", HEADERS, 0)),
        ({"base_url": JOB_URL + "/", "api_key_env": "SHOP_KEY"}, ("openai", JOB_URL, "SHOP_KEY", HEADERS, 0)),
        ({"api_key_env": "READER_KEY"}, ("openai", JOB_URL, "READER_KEY", HEADERS, None)),
        ({"headers": {"X-Team": "qa"}}, ("openai", JOB_URL, "SHOP_KEY", HEADERS | {"X-Team": "qa"}, None)),
        ({"base_url": OTHER_URL}, ("custom", OTHER_URL, None, {}, None)),
        ({"base_url": OTHER_URL, "api_key_env": "READER_KEY"}, ("custom", OTHER_URL, "READER_KEY", {}, None)),
        ({"provider": "groq"}, ("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY", {}, None)),
        ({"provider": "groq", "base_url": OTHER_URL}, ("groq", OTHER_URL, "GROQ_API_KEY", {}, None)),
        ({"provider": "openai", "base_url": OTHER_URL}, ("openai", OTHER_URL, None, {"X-Team": "shop"}, None)),
    ],
)
def test_a_secret_goes_only_to_the_server_that_it_is_for(ws, judge, expected):
    config = load(ws, judge, batch=True)
    assert describe(config) == [expected]
    assert is_batched_route(config, "judge") == (expected[-1] == 0)


def test_another_server_gets_nothing_from_a_job_that_names_no_provider(ws):
    assert describe(load(ws, {"base_url": OTHER_URL}, provider=None)) == [("custom", OTHER_URL, None, {}, None)]


def test_secrets_that_all_replicas_share_do_not_go_to_the_judge_s_server(ws):
    config = load(ws, {"provider": "openai", "base_url": OTHER_URL}, base_url=None, endpoints=[{"base_url": JOB_URL}])
    assert describe(config) == [("openai", OTHER_URL, None, {"X-Team": "shop"}, None)]


def test_the_judge_s_key_does_not_follow_a_job_that_an_option_moves(ws):
    config = load(ws, {"api_key_env": "READER_KEY"}, {"base_url": OTHER_URL})
    assert describe(config) == [("openai", OTHER_URL, None, {}, 0)]


@pytest.mark.parametrize(
    "judge, expected",
    [
        ({}, [(0, None), (1, "llama")]),
        ({"model": "reader"}, [(0, None)]),
        ({"model": "llama"}, [(0, None), (1, "llama")]),
        ({"model": "reader", "provider": "vllm"}, [(1, None)]),
        ({"api_key_env": "READER_KEY"}, [(None, None)]),
    ],
)
def test_the_judge_shares_the_endpoints_that_serve_its_model(ws, judge, expected):
    config = load(ws, judge, endpoints=[{"name": "a"}, {"provider": "vllm", "base_url": OTHER_URL, "model": "llama"}])
    assert [(each.shared_index, each.model) for each in route_endpoints(config, "judge")] == expected


@pytest.mark.parametrize(
    "judge, message",
    [
        ({"provider": "grok"}, 'There is no provider "grok"'),
        ({"base_url": "localhost"}, "base_url must be a web address"),
        ({"provider": "azure"}, "azure has no address"),
        ({"model": "reader"}, "Every endpoint names a model of its own"),
    ],
)
def test_an_unusable_address_names_the_table(ws, judge, message):
    with pytest.raises(JobError, match=rf"^\[judge\]: {message}"):
        route_endpoints(load(ws, judge, endpoints=[{"model": "deployment"}]), "judge")
