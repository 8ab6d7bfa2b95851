"""The report, in a real browser."""

import json
import random
import threading
from datetime import UTC, datetime, timedelta

import pytest
from browser import UNSAFE_HTML, visible_row_ids, visit
from provider import MockAnswer, MockError
from workspace import PRICES, product_rows, prompt_rows, wait_for


def write_report(ws):
    return ws.open_job().report()


def test_the_page_searches_filters_and_keeps_markup_as_text(ws, provider, page):
    replies = {
        "topic 70": MockError(400, "odd_row", UNSAFE_HTML),
        "topic 1": MockAnswer(f"Crème d\u2019or {UNSAFE_HTML}"),
    }
    provider.script = lambda request: replies.get(request.prompt)
    columns = dict.fromkeys("abcdefghijklm", "x") | {UNSAFE_HTML: UNSAFE_HTML}
    ws.job([row | columns | {"last": f"name{row['id']}"} for row in prompt_rows(80)], prices=PRICES)
    ws.run(limit=78)
    visit(page, write_report(ws))
    assert "3 of 80 rows" in page.inner_text("h1") and "--code odd_row" in page.inner_text(".fixes")
    assert (visible_row_ids(page)[:2], len(visible_row_ids(page)), page.locator("figure").count()) == (
        ["q70", "q0"],
        50,
        5,
    )
    page.press("#more", "Enter")
    assert len(visible_row_ids(page)) == 80 and page.evaluate("document.activeElement.matches('.row')")
    for query, first in (("CREME d'or", ["q1"]), ("q7", ["q7"]), ("nameq33", ["q33"]), ("nowhere", [])):
        page.fill("#search", query)
        assert visible_row_ids(page)[:1] == first
    assert "No row matches" in page.inner_text("#count")
    page.fill("#search", "topic")
    page.select_option("#filter", "pending")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body.ready")
    assert (visible_row_ids(page), page.input_value("#search")) == (["q78", "q79"], "topic")
    page.press(".copy", "Enter")
    assert page.evaluate("getSelection().toString()").startswith(f"bulkgen retry {ws.folder / 'job.toml'}")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_print_has_the_charts_and_every_row(ws, page):
    ws.job(prompt_rows(300))
    ws.run()
    visit(page, write_report(ws))
    page.pdf()
    assert (len(visible_row_ids(page)), page.inner_text("#count")) == (300, "300 rows")
    page.emulate_media(media="print")
    assert page.evaluate("getComputedStyle(document.querySelector('.bars i')).printColorAdjust") == "exact"


def run_twice(ws, provider, rows):
    """Run a job twice, so that its last row fails and the one before it changes. Return the first run's texts."""
    provider.script = lambda request: (
        MockError(400) if request.prompt == "bad" else MockAnswer(random.Random(request.prompt).randbytes(500).hex())
    )
    ws.job(prompt_rows(rows))
    ws.run()
    ws.input(
        [*prompt_rows(rows - 2), {"id": f"q{rows - 2}", "prompt": "other"}, {"id": f"q{rows - 1}", "prompt": "bad"}]
    )
    before = ws.column("content")
    ws.run()
    return before


def test_changed_rows_show_both_texts_and_stale_failures_count_as_failed(ws, provider, page):
    before = run_twice(ws, provider, 4)
    visit(page, write_report(ws))
    assert page.locator(".figures .card").all_inner_texts()[:2] == ["3\nok", "1\nfailed\n1 with stale text"]
    page.select_option("#filter", "changed")
    assert visible_row_ids(page) == ["q2"]
    assert page.locator(".panel .text").all_text_contents() == [ws.column("content")[2], before[2]]


@pytest.mark.parametrize("max_bytes, has_all_rows", [(200_000, True), (20_000, False)])
def test_a_large_report_truncates_texts_and_then_leaves_out_ordinary_rows(
    ws, provider, page, monkeypatch, max_bytes, has_all_rows
):
    monkeypatch.setattr("bulkgen.commands.reporting.rows.MAX_BYTES", max_bytes)
    run_twice(ws, provider, 900)
    visit(page, write_report(ws))
    assert visible_row_ids(page)[:3] == ["q899", "q898", "q0"] and "texts are cut" in page.inner_text("body")
    assert ("of 900 rows" in page.inner_text("#count")) == has_all_rows


def test_a_refused_run_comes_first(ws, page):
    ws.job(prompt_rows(101))
    ws.run()
    ws.refusal(system="Be brief.")
    visit(page, write_report(ws))
    assert page.inner_text("h1") == "The last run was refused" and "max_changed" in page.inner_text("header")


def test_a_spent_daily_budget_says_when_to_run_again(ws):
    ws.job(prompt_rows(9), params={"max_tokens": 10}, limits={"token_budget": 420, "budget_per": "day"})
    ws.run()
    assert f"From {datetime.now(UTC) + timedelta(1):%Y-%m-%d} 00:00 UTC" in write_report(ws).read_text()


def test_fields_are_labelled_and_a_long_one_hides_none(ws, provider, page):
    provider.script = lambda request: MockAnswer(json.dumps({"long": "word " * 900, "bullets": ["a", "b"]}))
    ws.write("s.json", '{"type": "object", "properties": {"long": {"type": "string"}}}')
    ws.job(product_rows(1), id="sku", prompt="{{ name }}", schema="s.json")
    ws.run()
    visit(page, write_report(ws))
    assert page.locator(".row dt").all_inner_texts() == ["name", "notes", "stock", "long", "bullets"]
    assert page.locator(".fields li:visible").all_inner_texts() == ["a", "b"]


def test_the_page_is_accurate_before_during_and_after_a_stopped_run(ws, provider):
    ws.job(prompt_rows(6), prices=PRICES, params={"max_tokens": 10})
    ws.cli("preview", "job.toml", "-n", 1)
    assert "Not run yet" in write_report(ws).read_text()
    ws.run(budget=0, stream=False)
    html = write_report(ws).read_text()
    assert "Raise the budget" in html and "--budget 0 --no-stream" in html and "last written" not in html
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate if request.number > 3 else None)
    ws.start("run", "job.toml", "--concurrency", 1)
    wait_for(lambda: len(provider.requests) == 4)
    assert "last written" in write_report(ws).read_text()
    gate.set()


def test_mixed_up_arguments_replace_nothing(ws):
    job = ws.job(prompt_rows(1)).read_text()
    ws.run()
    assert "ends in .html" in ws.cli("report", "out.parquet", "job.toml", code=2).stderr
    assert "job.toml out.html" in ws.cli("report", "out.html", code=2).stderr
    assert (ws.folder / "job.toml").read_text() == job
