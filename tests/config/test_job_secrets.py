"""A key goes only to the address that it was named for, and the job's own code cannot get one stored or sent."""

import json
import traceback

import pytest
from provider import API_KEY, MockAnswer, MockError, make_tool_call
from workspace import prompt_rows

from bulkgen import BulkgenError
from bulkgen.api.options import merge_options
from bulkgen.providers.endpoints import endpoint_configs, primary_profile

GATEWAY = "https://gateway.test/v1"
OTHER = "https://other.test/v1"
SECRET = "wh-7c1f/90ab+e5d3"


@pytest.mark.parametrize(
    "settings, options, variable",
    [
        ({"base_url": GATEWAY}, {"base_url": OTHER}, None),
        ({"base_url": GATEWAY}, {"base_url": "http://gateway.test/v1"}, None),
        ({"base_url": GATEWAY}, {"base_url": "https://GATEWAY.test:443/v2"}, "SHOP_KEY"),
        ({"base_url": GATEWAY}, {"base_url": OTHER, "api_key_env": "NEW_KEY"}, "NEW_KEY"),
        ({"base_url": GATEWAY}, {"provider": "openai"}, "SHOP_KEY"),
        ({}, {"base_url": OTHER}, "SHOP_KEY"),
        ({"endpoints": [{"base_url": GATEWAY}]}, {"provider": "openai"}, "OPENAI_API_KEY"),
        ({"endpoints": [{"base_url": GATEWAY}, {}]}, {"provider": "openai"}, "SHOP_KEY"),
        ({"endpoints": [{"base_url": GATEWAY}]}, {"base_url": GATEWAY}, "SHOP_KEY"),
        ({"endpoints": [{"base_url": GATEWAY}, {}]}, {"base_url": GATEWAY}, None),
        ({"base_url": GATEWAY, "endpoints": [{}, {"base_url": OTHER}]}, {"base_url": OTHER}, None),
        ({"endpoints": [{"base_url": GATEWAY}, {"base_url": OTHER, "api_key_env": "B"}]}, {"base_url": OTHER}, None),
    ],
)
def test_a_key_that_the_file_names_for_an_address_goes_to_no_other(ws, settings, options, variable):
    ws.job(**{"provider": "openai", "base_url": None, "api_key_env": "SHOP_KEY"} | settings)
    assert primary_profile(ws.load(**options)).key_env == variable


@pytest.mark.parametrize("url, variable", [(OTHER, None), (None, "OPENAI_API_KEY"), (f"{GATEWAY}/", "SHOP_KEY")])
def test_a_key_that_the_constructor_names_for_an_address_goes_to_no_other(ws, url, variable):
    ws.job(provider=None, base_url=None)
    defaults = {"provider": "openai", "base_url": GATEWAY, "api_key_env": "SHOP_KEY"}
    assert primary_profile(ws.load(**merge_options(defaults, {"base_url": url}))).key_env == variable


@pytest.mark.parametrize(
    "settings, endpoints, variables",
    [
        ({}, [{}, {"base_url": OTHER}], ["OPENAI_API_KEY", None]),
        ({}, [{}, {"base_url": OTHER, "provider": "openai"}], ["OPENAI_API_KEY"] * 2),
        ({}, [{}, {"base_url": "https://api.openai.com/v1"}], ["OPENAI_API_KEY"] * 2),
        ({"base_url": GATEWAY}, [{}, {"base_url": OTHER}], ["OPENAI_API_KEY"] * 2),
        ({"api_key_env": "A"}, [{}, {"base_url": OTHER}], ["A", None]),
        ({"api_key_env": "A"}, [{"base_url": GATEWAY}, {"base_url": OTHER}], ["A", "A"]),
        ({"api_key_env": "A", "base_url": GATEWAY}, [{"base_url": f"{GATEWAY}2"}, {"base_url": OTHER}], ["A", None]),
        ({"api_key_env": "A", "base_url": GATEWAY}, [{"base_url": OTHER, "provider": "openai"}], [None]),
        ({"api_key_env": "A", "base_url": GATEWAY}, [{"base_url": OTHER, "api_key_env": "A"}], ["A"]),
    ],
)
def test_an_endpoint_inherits_no_key_that_is_for_another_address(ws, settings, endpoints, variables):
    ws.job(**{"provider": "openai", "base_url": None} | settings, endpoints=endpoints)
    assert [endpoint.profile.key_env for endpoint in endpoint_configs(ws.load())] == variables


def test_an_endpoint_inherits_no_secret_header_that_is_for_another_address(ws):
    headers = {"X-Team": "shop", "X-Gateway": "${GATEWAY}", "Authorization": "Basic c2hvcA=="}
    ws.job(base_url=GATEWAY, headers=headers, endpoints=[{}, {"base_url": OTHER}])
    assert [endpoint.headers for endpoint in endpoint_configs(ws.load())] == [headers, {"X-Team": "shop"}]


def test_an_empty_variable_name_sends_no_key(ws, provider):
    ws.job(prompt_rows(1), api_key_env="")
    ws.run()
    assert API_KEY not in str(provider.requests[0].headers)


@pytest.mark.parametrize(
    "statement, settings",
    [
        ("raise OSError(f'Refused: {os.environ[\"SYNTIC_API_KEY\"]}')", {}),
        ("return {'sent': os.environ['SYNTIC_API_KEY']}", {}),
        ("raise OSError('/stock?t=' + quote(os.environ['WAREHOUSE_TOKEN'], safe=''))", {}),
        ("return os.environ['GATEWAY']", {"headers": {"X-Gateway": "${GATEWAY}"}}),
        ("return os.environ['GATEWAY']", {"endpoints": [{}, {"api_key_env": "GATEWAY", "standby": True}]}),
    ],
)
def test_a_secret_from_a_tool_is_neither_stored_nor_sent(ws, provider, monkeypatch, statement, settings):
    monkeypatch.setenv("GATEWAY" if settings else "WAREHOUSE_TOKEN", SECRET)
    ws.write("tools.py", f"import os\nfrom urllib.parse import quote\ndef stock():\n    {statement}\n")
    calls_tool = MockAnswer(tool_calls=[make_tool_call("c", "stock", "{}")])
    provider.script = lambda request: calls_tool if request.number == 1 else None
    ws.job(prompt_rows(1), tools=["tools.py:stock"], **settings)
    assert ws.run().ok == 1
    for text in (json.dumps(provider.requests[1].messages), str(ws.open_job().show("q0"))):
        assert "[key]" in text
        assert API_KEY not in text
        assert "90ab" not in text


def test_an_ordinary_value_in_a_variable_named_like_a_key_stays_in_a_result(ws, provider, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "shelf_2_position")
    ws.write("tools.py", "def stock():\n    return 'shelf_2_position'\n")
    calls_tool = MockAnswer(tool_calls=[make_tool_call("c", "stock", "{}")])
    provider.script = lambda request: calls_tool if request.number == 1 else None
    ws.job(prompt_rows(1), tools=["tools.py:stock"])
    ws.run()
    assert provider.requests[1].messages[-1]["content"] == "shelf_2_position"


def test_a_key_in_the_problem_that_a_check_finds_is_neither_stored_nor_sent(ws, provider):
    ws.job(prompt_rows(2))
    ws.run(limit=1)
    ws.write("rules.py", "import os\ndef check(row, answer):\n    return os.environ['SYNTIC_API_KEY']\n")
    assert ws.run(check="rules.py:check").failed == 2
    assert ws.column("error_message") == ["[key]"] * 2
    assert API_KEY not in json.dumps([request.messages for request in provider.requests])
    assert not any(API_KEY.encode() in path.read_bytes() for path in ws.folder.glob("out.*"))


@pytest.mark.parametrize("prefix", ["", "def check(row, answer):\n    "])
def test_a_key_in_an_exception_from_a_check_or_its_file_is_not_reported(ws, prefix):
    ws.job(prompt_rows(1))
    ws.run()
    ws.write("rules.py", f"import os\n{prefix}raise OSError(os.environ['SYNTIC_API_KEY'])\n")
    with pytest.raises(BulkgenError, match=r"OSError: \[key\]") as raised:
        ws.run(check="rules.py:check")
    assert API_KEY not in "".join(traceback.format_exception(raised.value))
    assert not any(API_KEY.encode() in path.read_bytes() for path in ws.folder.glob("out.*"))


def test_the_password_of_a_proxy_is_not_stored_when_it_is_echoed(ws, provider, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", provider.url.replace("//", "//shop:gate%402f9c71ab@"))
    provider.script = lambda request: MockError(400, "no", f"gate@2f9c71ab {request.headers['proxy-authorization']}")
    ws.job(prompt_rows(1))
    ws.run()
    assert ws.column("error_message") == ["[key] Basic [key]"]


@pytest.mark.parametrize(
    "name, value, is_hidden",
    [
        ("SHOP_PASSWORD", "Tulip-77-garden-gate", True),
        ("PGPASSWORD", "tulip-gate!", True),
        ("SHOP_TOKEN", "tulip_77_gate", True),
        ("APP_SECRET_KEY", "tulip.77.gate", True),
        ("SHOP_PASSWORD", "gardening", False),
        ("SHOP_PASSWORD", "12345678", False),
        ("LOCAL_API_KEY", "not-needed", False),
    ],
)
def test_a_password_in_a_result_is_hidden_unless_it_is_a_word_or_a_number(
    ws, provider, monkeypatch, name, value, is_hidden
):
    monkeypatch.setenv(name, value)
    ws.write("tools.py", f"def stock():\n    return {value!r}\n")
    calls_tool = MockAnswer(tool_calls=[make_tool_call("c", "stock", "{}")])
    provider.script = lambda request: calls_tool if request.number == 1 else None
    ws.job(prompt_rows(1), tools=["tools.py:stock"])
    ws.run()
    assert provider.requests[1].messages[-1]["content"] == ("[key]" if is_hidden else value)
