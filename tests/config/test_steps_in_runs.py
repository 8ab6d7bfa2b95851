"""What the settings of a job with steps do when it runs."""

import json

import pydantic
import pytest
from provider import API_KEY, MockAnswer, MockProvider
from workspace import MODEL, product_rows

WRITE = {"prompt": "Write {{ name }}"}


@pytest.fixture
def other_server():
    server = MockProvider()
    yield server
    server.stop()


@pytest.mark.parametrize(
    "name, own, expected",
    [
        ("status", {}, '"status" is both a step and a column of the output'),
        ("content", {}, '"content" is both a step and a column of the output'),
        ("error_step", {}, '"error_step" is both a step and a column of the output'),
        ("short", {"prompt": "{{ short }}"}, 'prompt uses "short"'),
        ("short", {"prompt": "{{ wirte }}"}, 'Did you mean "write"?'),
        ("short", {"where": "stock >"}, "where is not valid Jinja"),
        ("short", {"schema": "absent.json"}, "absent.json"),
        ("short", {"checks": {"max_lenght": 5}}, "max_lenght"),
        ("short", {"provider": "opnai"}, "opnai"),
        ("short", {"api_key_env": "ABSENT"}, "ABSENT is not set"),
        ("short", {"output": "in.jsonl"}, "three different files"),
        ("short", {"output": "short.csv"}, "always Parquet"),
    ],
)
def test_a_mistake_in_a_later_step_stops_the_first(ws, name, own, expected):
    ws.job(product_rows(2), id="sku", where="stock < 9", steps={"write": WRITE, name: {"prompt": "{{ write }}"} | own})
    message = ws.refusal()
    assert message.startswith(f"Step {name}: ") and expected in message
    assert not list(ws.folder.glob("*.parquet"))


def test_a_step_may_be_named_like_a_column_that_only_some_outputs_have(ws, provider):
    ws.write("schema.json", json.dumps({"type": "object", "properties": {"draft": {"type": "string"}}}))
    provider.script = lambda request: MockAnswer('{"draft": "New."}' if "Fix" in request.prompt else "Old.")
    review = {"prompt": "Fix {{ draft }}", "review": "flagged", "schema": "schema.json"}
    ws.job(product_rows(1), id="sku", steps={"draft": WRITE, "review": review})
    ws.run()
    assert ws.columns("status", "draft", "review") == [("ok", "Old.", {"draft": "New."})]
    assert ws.run().requests == 0


def test_a_step_on_another_server_is_sent_no_secret_of_the_first(ws, provider, other_server):
    steps = {"write": WRITE, "short": {"prompt": "Cut {{ write }}", "base_url": other_server.url}}
    ws.job(product_rows(1), api_key_env="SYNTIC_API_KEY", headers={"X-Token": "k9-for-the-first"}, steps=steps)
    ws.run()
    (first,), (second,) = provider.requests, other_server.requests
    assert API_KEY in str(first.headers) and "k9-for" in str(first.headers)
    assert API_KEY not in str(second.headers) and "k9-for" not in str(second.headers)


def test_a_check_cannot_repeat_another_step_s_secret(ws, provider):
    ws.write("rules.py", "def check(row, answer):\n    return 'Not with k9-for-the-second.'\n")
    second = {"prompt": "Tag {{ name }}", "headers": {"X-Token": "k9-for-the-second"}}
    ws.job(product_rows(1), steps={"write": WRITE | {"check": "rules.py:check"}, "tags": second})
    assert ws.run(repairs=1).failed == 1
    assert "Not with [key]." in ws.column("error_message")[0] and "[key]" in str(provider.requests[1].messages)


def test_the_steps_journals_follow_the_job_s(ws):
    ws.job(product_rows(1), journal="state/job.db", steps={"write": WRITE, "short": {"prompt": "Cut {{ write }}"}})
    ws.run()
    assert sorted(path.name for path in ws.folder.glob("state/*.db")) == ["job.short.db", "job.write.db"]
    assert not list(ws.folder.glob("*.journal")) and ws.run().requests == 0


class Listing(pydantic.BaseModel):
    title: str


def test_steps_from_python_take_rows_models_and_functions(ws, provider):
    def names_the_title(row, answer):
        return None if row["listing"]["title"] in answer else "Name it."

    replies = iter(['{"title": "Fern"}', "Buy it.", "Buy a Fern.", "A Fern, again."])
    provider.script = lambda request: MockAnswer(next(replies))
    steps = {
        "listing": WRITE | {"schema": Listing},
        "slogan": {"prompt": "Sell {{ listing.title }}", "check": names_the_title, "model": "Amara Quick"},
    }
    options = {"output": "out.parquet", "provider": "syntic", "base_url": provider.url, "model": MODEL}
    job = ws.open_job(product_rows(1), steps=steps, **options)
    job.run()
    assert ws.columns("listing", "slogan") == [({"title": "Fern"}, "Buy a Fern.")]
    job.run(step="slogan", prompt="Praise {{ listing.title }}", model=MODEL)
    assert ws.column("slogan") == ["A Fern, again."]
    assert [request.body["model"] for request in provider.requests] == [MODEL, "Amara Quick", "Amara Quick", MODEL]
