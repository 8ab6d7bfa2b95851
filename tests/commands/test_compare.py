"""`compare`, and its page."""

import pytest
from browser import UNSAFE_HTML, visible_row_ids, visit
from provider import MockAnswer, MockError
from workspace import MODEL, PRICES, product_rows, prompt_rows


def test_jobs_are_compared_on_the_same_rows_and_the_page_shows_them_side_by_side(ws, provider, page):
    provider.script = lambda request: (
        MockError(400, "bad", UNSAFE_HTML)
        if request.prompt == "b plant 5"
        else MockAnswer(request.prompt + UNSAFE_HTML)
    )
    for name in "ab":
        ws.job(product_rows(40), f"{name}.toml", id="sku", prompt=name + " {{ name }}", prices=PRICES)
    first, second = ws.json("compare", "a.toml", "b.toml", "-n", 4)["candidates"]
    assert [(candidate["name"], candidate["ok"], candidate["failed"]) for candidate in (first, second)] == [
        ("a.toml", 4, 0),
        ("b.toml", 3, 1),
    ]
    assert first["projected_cost_usd"] == pytest.approx(10 * first["cost_usd"])
    visit(page, ws.folder / "compare.html")
    assert visible_row_ids(page) == ["P5", "P15", "P25", "P35"]
    assert page.locator(".row").nth(1).locator(".panel .text").all_inner_texts() == [
        f"{name} plant 15{UNSAFE_HTML}" for name in "ab"
    ]
    page.select_option("#filter", "failed")
    assert visible_row_ids(page) == ["P5"]
    assert "3 of 4 (75%)" in ws.cli("compare", "a.toml", "b.toml", "-n", 4).stdout and len(provider.requests) == 8
    assert not (ws.folder / "out.parquet").exists() and ws.run("a.toml").requests == 36


def test_a_run_of_one_of_the_compared_models_reuses_its_answers(ws, provider):
    ws.job(prompt_rows(10))
    candidates = ws.json("compare", "job.toml", "--model", MODEL, "--model", "Amara Quick", "-n", 2)["candidates"]
    assert [candidate["name"] for candidate in candidates] == [MODEL, "Amara Quick"]
    ws.job(model="Amara Quick")
    assert ws.run().requests == 8


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "only one"),
        (["bad.toml"], "colour"),
        (["other.toml"], "same row ids"),
        (["bad.toml", "--page", "in.jsonl"], ".html"),
    ],
)
def test_a_mistake_in_any_candidate_is_found_before_anything_is_sent(ws, provider, arguments, message):
    ws.job(product_rows(3), id="sku", prompt="{{ name }}")
    ws.job(name="bad.toml", id="sku", prompt="{{ colour }}")
    ws.job(name="other.toml", id="name", prompt="{{ name }}")
    assert message in ws.cli("compare", "job.toml", *arguments, code=2).stderr and not provider.requests


@pytest.mark.parametrize("count", [2, 4, 6])
def test_a_sample_covers_every_language(ws, count):
    ws.job(product_rows(12), id="sku", prompt="{{ name }} {{ lang }}", each={"lang": ["en", "de"]})
    assert sorted(row.id[-2:] for row in ws.preview(count).rows) == ["de"] * (count // 2) + ["en"] * (count // 2)


def test_the_whole_job_is_projected_at_its_batch_price(ws):
    for name, batch in (("live.toml", False), ("batch.toml", True)):
        ws.job(product_rows(8), name, provider="openai", id="sku", prompt="{{ name }}", prices=PRICES, batch=batch)
    live, batch = ws.json("compare", "live.toml", "batch.toml", "-n", 2)["candidates"]
    assert batch["projected_cost_usd"] == pytest.approx(live["projected_cost_usd"] / 2)


def test_the_models_of_one_job_share_its_budget(ws, provider):
    provider.script = lambda request: MockAnswer(usage={"completion_tokens": 100})
    prices = {name: {"input": 0, "output": 10} for name in (MODEL, "Amara Quick")}
    ws.job(prompt_rows(4), prices=prices, params={"max_tokens": 100}, limits={"budget": 0.0065})
    arguments = ("compare", "job.toml", "--model", MODEL, "--model", "Amara Quick", "-n", 4)
    candidates = ws.json(*arguments, code=5)["candidates"]
    assert [(candidate["ok"], candidate["stopped"]) for candidate in candidates] == [(4, None), (2, "budget")]


def test_a_projection_leaves_out_the_rows_that_were_lost_to_errors(ws, provider):
    replies = {"topic 0": MockError(500), "topic 1": MockError(400, "bad_row")}
    answer = MockAnswer(usage={"completion_tokens": 100})
    provider.script = lambda request: replies.get(request.prompt, answer)
    prices = {name: {"input": 0, "output": 10} for name in (MODEL, "Amara Quick")}
    ws.job(prompt_rows(5), prices=prices, limits={"attempts": 1})
    candidates = ws.json("compare", "job.toml", "--model", MODEL, "--model", "Amara Quick", "-n", 5)["candidates"]
    assert [candidate["projected_cost_usd"] for candidate in candidates] == pytest.approx([0.005, 0.005])


def test_a_budget_that_the_command_sets_covers_jobs_with_different_outputs(ws, provider):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 10, "completion_tokens": 990})
    for name in "ab":
        ws.job(prompt_rows(6), name=f"{name}.toml", output=f"{name}.parquet", params={"max_tokens": 990})
    ws.cli("compare", "a.toml", "b.toml", "-n", 6, "--token-budget", 8500, code=5)
    assert len(provider.requests) == 8
