"""Fields that choose only the price, the speed or the cache, including answers that earlier versions hashed them in."""

from contextlib import contextmanager

import pytest
from provider import MockError
from workspace import prompt_rows

from bulkgen.plan.commit import _update_last_run
from bulkgen.prompts.request import DELIVERY_FIELDS

FLEX = {"service_tier": "flex"}


@pytest.fixture
def earlier_version(monkeypatch):
    """Runs inside this context hash every field, and record nothing about delivery fields."""

    @contextmanager
    def context():
        with monkeypatch.context() as patch:
            patch.setattr("bulkgen.prompts.request.DELIVERY_FIELDS", frozenset())
            patch.setattr("bulkgen.plan.commit._update_last_run", forget_fields)
            yield

    def forget_fields(last_run, plan):
        _update_last_run(last_run, plan)
        last_run.hashed_delivery_fields = None

    return context


def assert_nothing_is_sent(ws, **options):
    before = (len(ws.provider.requests), ws.columns("id", "content"))
    ws.run(**options)
    assert (len(ws.provider.requests), ws.columns("id", "content")) == before
    assert set(ws.columns("status", "stale")) == {("ok", False)}


@pytest.mark.parametrize("name", sorted(DELIVERY_FIELDS))
def test_setting_changing_or_removing_a_field_sends_only_new_rows(ws, provider, name):
    for count, params in enumerate([None, {name: "one"}, {name: "two"}, None], 1):
        ws.job(prompt_rows(count), params=params)
        ws.run()
    assert [request.body.get(name) for request in provider.requests] == [None, "one", "two", None]
    assert not any(ws.column("stale"))


@pytest.mark.parametrize("is_in_rows", [False, True])
def test_a_new_repeat_of_a_row_is_sent_with_the_current_fields(ws, provider, is_in_rows):
    current = {"service_tier": "priority", "max_tokens": 90}
    for count, fields in [(2, FLEX | {"max_tokens": 10}), (2, current), (3, current)]:
        rows = [{"prompt": "same"} | (fields if is_in_rows else {})] * count
        ws.job(rows, params=None if is_in_rows else fields)
        ws.run()
    assert len(provider.requests) == 3 and current.items() <= provider.requests[2].body.items()


def test_a_row_that_was_refused_is_sent_again_when_a_field_changes(ws, provider):
    provider.script = lambda request: MockError(400) if request.body["service_tier"] == "flexx" else None
    ws.job(prompt_rows(2), params={"service_tier": "flexx"})
    ws.run()
    ws.run()
    assert len(provider.requests) == 2
    ws.job(params=FLEX)
    assert ws.run().ok == 2


@pytest.mark.parametrize("keys", [{}, {"samples": 2}, {"dedupe": True}])
@pytest.mark.parametrize("has_ids", [True, False])
def test_answers_of_an_earlier_version_are_found(ws, numbered, earlier_version, maybe_lose_journal, has_ids, keys):
    rows = [{"prompt": f"topic {n % 2}"} | ({"id": n} if has_ids else {}) for n in range(3)]
    ws.job(rows, params=FLEX | {"temperature": 1}, **keys)
    with earlier_version():
        ws.run()
    for params in ({"service_tier": "priority"}, {}, FLEX | {"prompt_cache_key": "shop"}):
        maybe_lose_journal()
        ws.job(params=params | {"temperature": 1}, **keys)
        assert_nothing_is_sent(ws)


def test_fields_that_rows_set_in_an_earlier_version_are_found(ws, numbered, earlier_version, maybe_lose_journal):
    rows = [{"id": tier, "prompt": "same", "service_tier": tier} for tier in ("flex", "priority")]
    ws.job(rows)
    with earlier_version():
        ws.run()
    maybe_lose_journal()
    assert_nothing_is_sent(ws)
    maybe_lose_journal()
    ws.input([row | {"service_tier": None} for row in rows])
    assert_nothing_is_sent(ws)


def test_a_column_may_be_removed_together_with_the_upgrade(ws, earlier_version):
    ws.job([row | FLEX for row in prompt_rows(2)])
    with earlier_version():
        ws.run()
    ws.input(prompt_rows(2))
    assert_nothing_is_sent(ws)


def test_rows_that_an_earlier_version_had_not_bought_again_get_their_answers_back(ws, numbered, earlier_version):
    with earlier_version():
        ws.job(prompt_rows(3))
        ws.run()
        ws.job(params=FLEX)
        ws.run(on_change="redo", limit=1)
    assert_nothing_is_sent(ws)


def test_answers_that_an_earlier_version_kept_are_found(ws, provider, earlier_version):
    with earlier_version():
        ws.job(prompt_rows(3), params=FLEX)
        ws.run()
        ws.job(params=FLEX, system="Be brief.")
        ws.run(on_change="keep")
    assert (ws.run().ok, len(provider.requests)) == (3, 3)


@pytest.mark.parametrize("params", [{"max_tokens": 99, "service_tier": "flex"}, {}])
def test_a_new_repeat_of_a_row_without_an_id_is_sent_with_the_current_fields(ws, provider, params):
    rows = [{"prompt": "kale"}, {"prompt": "leek"}]
    ws.job(rows, params={"max_tokens": 10, "service_tier": "priority"})
    ws.run()
    ws.job(rows, params=params)
    ws.run()
    ws.job([*rows, rows[1]], params=params)
    assert ws.run().requests == 1
    body = provider.requests[-1].body
    assert {name: body[name] for name in ("max_tokens", "service_tier") if name in body} == params
