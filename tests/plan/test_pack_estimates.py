"""What `plan` and `preview` expect of a job that packs its rows, and when `plan` suggests packing."""

import json

import pytest
from packed import list_items, with_packs
from provider import MockAnswer
from workspace import PRICES, prompt_rows

INSTRUCTIONS = "Name the topic in one word. " * 80


def write_job(ws, rows, **keys):
    ws.job(rows, **{"system": INSTRUCTIONS, "params": {"max_tokens": 5}, "prices": PRICES} | keys)


def test_packs_lower_the_requests_the_cost_and_the_time(ws):
    write_job(ws, prompt_rows(90), pack=20, limits={"rpm": 60})
    alone = ws.plan(pack=1)
    packed = ws.plan()
    assert (alone.requests, alone.seconds, packed.requests, packed.seconds) == (90, 90, 5, 5)
    assert packed.prompt_tokens < alone.prompt_tokens / 8 and packed.completion_tokens > alone.completion_tokens
    assert packed.cost_usd < alone.cost_usd / 3 and "about 5 requests" in packed.basis
    assert len(json.loads(packed.first_request["messages"][-1]["content"])["items"]) == 20
    assert ws.plan(limit=21).requests == 2


def test_a_job_larger_than_the_sample_is_scaled_from_it(ws):
    write_job(ws, prompt_rows(1500), pack=30)
    assert ws.plan().requests == 50


@pytest.mark.parametrize(
    ("rows", "keys", "requests", "note"),
    [
        (prompt_rows(12), {"system": "You know {{ id }}."}, 12, "same system text"),
        (prompt_rows(12), {"params": {"stop": ["."]}}, 12, "A row that sets stop is sent on its own"),
        ([{"prompt": f"p{n}", "temperature": n % 2} for n in range(12)], {}, 2, ""),
        (prompt_rows(2), {"samples": 3}, 3, ""),
        ([{"prompt": f"p{n % 10}"} for n in range(40)], {"dedupe": True}, 1, ""),
        (prompt_rows(12), {"judge": {"criteria": "It is true."}}, 2 + 12, ""),
    ],
)
def test_only_like_rows_are_counted_as_packed(ws, rows, keys, requests, note):
    write_job(ws, rows, pack=10, **keys)
    plan = ws.plan()
    assert plan.requests == requests and note in plan.basis


def test_each_step_is_estimated_at_its_own_size(ws):
    steps = {"sort": {"prompt": "{{ prompt }}", "pack": 10}, "reply": {"prompt": "Reply to {{ id }}: {{ sort }}"}}
    write_job(ws, prompt_rows(30), steps=steps)
    plan = ws.plan()
    assert (plan.steps["sort"].requests, plan.steps["reply"].requests, plan.requests) == (3, 30, 33)
    assert plan.steps["sort"].pack_saving is None and plan.steps["reply"].pack_saving.pack == 25


def test_a_batch_of_packs_has_both_savings(ws):
    write_job(ws, prompt_rows(40), provider="openai", pack=20)
    assert ws.plan(batch=True).cost_usd == pytest.approx(ws.plan().cost_usd / 2)


def test_the_suggested_saving_is_what_a_plan_with_packs_shows(ws):
    write_job(ws, prompt_rows(100))
    alone = ws.plan()
    packed = ws.plan(pack=25)
    assert (alone.pack_saving.pack, alone.pack_saving.requests, packed.pack_saving) == (25, 96, None)
    assert alone.pack_saving.cost_usd == pytest.approx(alone.cost_usd - packed.cost_usd)
    assert "pack = 25 would save about $" in ws.cli("plan", "job.toml").stdout

    write_job(ws, None, prices=None)
    saving = ws.plan().pack_saving
    assert saving.cost_usd is None and saving.tokens == alone.pack_saving.tokens


@pytest.mark.parametrize(
    "keys",
    [
        {"system": None},
        {"params": {"max_tokens": 150}},
        {"system": "{{ id }}" + INSTRUCTIONS},
        {"limits": {"limit": 3}},
    ],
)
def test_packing_is_not_suggested_where_it_would_save_little(ws, keys):
    write_job(ws, prompt_rows(100), **keys)
    assert ws.plan().pack_saving is None


@pytest.mark.parametrize(("previewed", "sent"), [(1, 20), (4, 20), (20, 20), (10, 1)])
def test_a_preview_at_one_size_predicts_a_run_at_another(ws, provider, previewed, sent):
    provider.script = with_packs(lambda request: MockAnswer("garden"))
    write_job(ws, prompt_rows(60))
    preview = ws.preview(20, pack=previewed)
    assert (preview.requests, preview.remaining.requests) == (20 / previewed, 40 / previewed)
    plan = ws.plan(pack=sent)
    summary = ws.run(pack=sent)
    assert plan.requests == summary.requests
    assert plan.prompt_tokens == pytest.approx(summary.prompt_tokens, rel=0.3)
    assert plan.cost_usd == pytest.approx(summary.cost_usd, rel=0.3)


def test_what_larger_packs_wasted_is_not_expected_of_smaller_ones(ws, provider):
    answer = with_packs(lambda request: MockAnswer("garden"))
    provider.script = lambda request: MockAnswer("Sorry. " * 200) if len(list_items(request)) > 5 else answer(request)
    write_job(ws, prompt_rows(60))
    ws.preview(20, pack=20)
    assert ws.plan(pack=20).completion_tokens > 2 * ws.plan(pack=5).completion_tokens
    assert ws.plan(pack=5).cost_usd == pytest.approx(ws.run(pack=5).cost_usd, rel=0.3)
