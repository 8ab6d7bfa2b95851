"""The report's rows: what changed and when, how texts are shown, what is cut first, and what a search finds."""

import json
import random
import sqlite3
import tracemalloc
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from browser import UNSAFE_HTML, visible_row_ids, visit
from provider import MockAnswer, MockError
from workspace import product_rows, prompt_rows

from bulkgen.commands.reporting.periods import list_periods


def show_report(ws, page):
    page.goto("about:blank")
    visit(page, ws.open_job().report())


def get_counts(page):
    return page.locator("#change-counts button").all_inner_texts()


def get_panels(page, row_id):
    """Return the title and the text of each of a row's panels."""
    panels = page.locator(".row", has=page.get_by_role("heading", name=row_id, exact=True)).locator(".panel")
    return panels.evaluate_all("all => all.map(p => ['h4', '.text'].map(s => p.querySelector(s)?.textContent))")


def age_runs(ws, days):
    with closing(sqlite3.connect(ws.folder / "out.parquet.journal")) as db, db:
        for number, record in db.execute("SELECT * FROM runs").fetchall():
            run = json.loads(record)
            run["started_at"] -= days * 86400
            run["ended_at"] -= days * 86400
            db.execute("UPDATE runs SET run = ? WHERE number = ?", (json.dumps(run).encode(), number))


def choose_run(page, number):
    page.select_option("#period", label=page.locator("#period option", has_text=f"Run {number},").inner_text())


def test_the_reader_chooses_a_period_or_a_run_and_a_retry_hides_nothing(ws, numbered, page):
    ws.job(product_rows(4), id="sku", prompt="{{ name }}")
    ws.run()
    ws.retry(ids=["P0"])
    age_runs(ws, 3)
    rows = product_rows(5)
    rows[2]["name"] = "fern"
    ws.input(rows)
    ws.run()
    ws.retry(ids=["P2", "P3"])
    show_report(ws, page)
    assert (get_counts(page), visible_row_ids(page)) == (["2 changed", "1 new"], ["P2", "P3", "P4", "P0", "P1"])
    assert get_panels(page, "P2") == [["Now", "fern #2"], ["Before", "plant 2 #1"]]
    page.fill("#search", "nowhere")
    page.get_by_label("Column of filter 1").select_option("name")
    page.get_by_label("Value of name").select_option(index=1)
    page.press("#change-counts button", "Enter")
    assert visible_row_ids(page) == ["P2", "P3"]

    choose_run(page, 3)
    page.reload()
    page.wait_for_selector("body.ready")
    assert (get_counts(page), visible_row_ids(page)) == (["1 changed", "1 new"], ["P2"])
    assert get_panels(page, "P2") == [["Now", "fern #2"], ["After this run", "fern #1"], ["Before", "plant 2 #1"]]
    page.select_option("#period", label="The last 7 days of activity")
    assert get_counts(page) == ["3 changed", "1 new"]

    ws.undo()
    ws.decide(P0={"content": "By hand"}, P1="withdraw")
    show_report(ws, page)
    assert get_counts(page) == ["2 changed", "1 new", "1 withdrawn"]
    assert get_panels(page, "P3") == [[None, "plant 3 #1"]]
    assert get_panels(page, "P1") == [["Now", "No text"], ["Before", "plant 1 #1"]]

    ws.lose_journal()
    ws.input(rows[:1])
    ws.run(max_changed="100%")
    show_report(ws, page)
    assert "No text changed" in page.inner_text("#changes") and "not known" in page.inner_text("#changes")


def test_changed_words_are_marked_unless_the_text_was_rewritten(ws, provider, page):
    provider.script = lambda request: MockAnswer(request.prompt)
    before = ["A small\nplant of 30 cm for a pot.", "Likes sun."]
    after = ["A very <b>tall</b>\nplant of 90 cm for a pot.", "Grows in shade."]
    ws.job()
    for prompts in (before, after):
        ws.input([{"id": row_id, "prompt": prompt} for row_id, prompt in zip("ab", prompts, strict=True)])
        ws.run(max_changed="100%")
    show_report(ws, page)
    assert page.locator("del").all_inner_texts() == ["small", "30"]
    assert page.locator("ins").all_inner_texts() == ["very <b>tall</b>", "90"]
    assert get_panels(page, "a") == [["Now", after[0]], ["Before", before[0]]]


def test_a_day_of_activity_has_one_nightly_run_and_a_batch_that_has_just_ended(ws):
    ws.job(prompt_rows(1))
    template = ws.run() and ws.runs()[0]

    def find_default(*hours):
        start = datetime(2020, 1, 1, tzinfo=UTC)
        runs = [
            replace(template, run=number, started_at=start + timedelta(hours=begin), seconds=(end - begin) * 3600)
            for number, (begin, end) in enumerate(hours, 1)
        ]
        return list_periods(runs)[0][2:]

    assert find_default((0, 1), (24, 26), (48, 48.1)) == (3, 3)
    assert find_default((0, 1), (24, 60), (61, 62)) == (2, 3)


def test_nested_fields_have_labels_and_a_stale_text_says_so(ws, provider, page):
    answer = {"seo": {"title": UNSAFE_HTML, "tags": ["a", "b"], "none": None}, "faq": [{"q": "Sun?"}, {"q": "Frost?"}]}
    provider.script = lambda request: MockError(400) if request.prompt == "bad" else MockAnswer(json.dumps(answer))
    ws.write("s.json", '{"type": "object"}')
    ws.job([{"id": "a", "prompt": "good", "size": {"cm": 30, "pots": ["S", "M"]}}], schema="s.json")
    ws.run()
    show_report(ws, page)
    labels = [label.replace("\u203a", ">") for label in page.locator(".fields dt").all_inner_texts()]
    assert labels == ["seo > title", "seo > tags", "faq 1 > q", "faq 2 > q"]
    assert page.locator(".fields dd").all_inner_texts() == [UNSAFE_HTML, "a\nb", "Sun?", "Frost?"]
    assert "cm: 30\npots: S, M" in page.inner_text(".inputs") and "stale" not in page.inner_text(".row")

    ws.input([{"id": "a", "prompt": "bad"}])
    ws.run()
    show_report(ws, page)
    error, text = page.locator(".panel").all()
    assert (error.locator(".error").count(), text.locator(".error").count()) == (1, 0)
    assert text.locator("h4 .tag").inner_text() == "stale" and "written before" in text.inner_text()


def test_a_page_that_must_be_cut_keeps_answers_before_inputs_and_changed_rows_before_others(
    ws, provider, page, monkeypatch
):
    def make_text(seed):
        return random.Random(seed).randbytes(400).hex()

    provider.script = lambda request: MockAnswer(make_text(request.number))
    ws.job([row | {"html": make_text(row["sku"]) * 2} for row in product_rows(150)], id="sku", prompt="{{ name }}")
    ws.run()
    ws.retry(ids=["P9"])
    contents = ws.column("content")
    monkeypatch.setattr("bulkgen.commands.reporting.rows.MAX_BYTES", 90_000)
    show_report(ws, page)
    assert get_panels(page, "P0") == [[None, contents[0]]] and "answers are whole" in page.inner_text("#cuts")

    monkeypatch.setattr("bulkgen.commands.reporting.rows.MAX_BYTES", 20_000)
    show_report(ws, page)
    assert set(page.locator(".inputs dt").all_inner_texts()) == {"name"}
    assert get_panels(page, "P9")[0] == ["Now", contents[9]] and len(get_panels(page, "P0")[0][1]) < 300
    assert page.locator("#period option").count() == 2


def test_a_variant_is_found_by_its_sku_and_an_exact_name_comes_first(ws, page):
    lines = ["ivy-pot,Ivy pot,IV-20,5.00", "ivy,Ivy,IV-1,5.00", "ivy,,IV-2,7.50", "x,Red ivy,X1,1", "y,Red,Y1,1"]
    ws.write("in.csv", "\n".join(["handle,title,code,price", *lines, ""]))
    ws.job(input="in.csv", group="handle", prompt="{{ title }}", each={"lang": ["fr"]})
    ws.run()
    ws.write("in.csv", (ws.folder / "in.csv").read_text() + "ivy,,IV-3,9.00\n")
    ws.lose_journal()
    ws.run()
    (ws.folder / "in.csv").unlink()
    show_report(ws, page)
    for query, found in (("iv-2", ["ivy/fr", "ivy-pot/fr"]), ("red", ["y/fr", "x/fr"]), ("IV-3", ["ivy/fr"])):
        page.fill("#search", query)
        assert visible_row_ids(page) == found
    assert page.locator(".inputs dd").all_inner_texts()[:3] == ["Ivy", "IV-1", "IV-2, IV-3"]


def test_each_step_shows_its_own_change_and_variants_are_found(ws, numbered, page):
    rows = [{"handle": "ivy", "name": "Ivy", "sku": sku} for sku in ("A1", "B2")]
    steps = {"write": {"prompt": "{{ name }}"}, "shorten": {"prompt": "Cut {{ write }}"}}
    ws.job(rows, group="handle", steps=steps)
    ws.run()
    ws.open_job().retry(row=["ivy"], step="shorten")
    show_report(ws, page)
    page.fill("#search", "b2")
    assert get_panels(page, "ivy") == [
        ["write", "Ivy #1"],
        ["shorten", "Cut Ivy #1 #2"],
        ["shorten: before", "Cut Ivy #1 #1"],
    ]


def test_steps_have_periods_nested_fields_and_stale_labels(ws, provider, page):
    def answer(request):
        if request.prompt == "Tag Moss":
            return MockError(400)
        return MockAnswer(json.dumps({"seo": {"title": "T"}}) if "Tag" in request.prompt else request.prompt)

    provider.script = answer
    ws.write("s.json", '{"type": "object"}')
    steps = {"write": {"prompt": "{{ name }}"}, "tag": {"prompt": "Tag {{ write }}", "schema": "s.json"}}
    ws.job(steps=steps)
    for names in (["Ivy", "Box"], ["Fern", "Box"], ["Fern", "Moss"]):
        ws.input([{"id": row_id, "name": name} for row_id, name in zip("ab", names, strict=True)])
        ws.run(max_changed="100%")
    show_report(ws, page)
    assert (get_counts(page), visible_row_ids(page)) == (["2 changed"], ["b", "a"])
    assert page.locator(".fields dt").first.inner_text().split()[::2] == ["seo", "title"]
    assert page.locator(".panel h4", has_text="stale").all_text_contents() == ["tag: publishedstale"]
    lines = page.locator(".row").first.locator(".panels")
    assert [line.locator(".panel").count() for line in lines.all()] == [2, 2]
    choose_run(page, 2)
    assert get_counts(page) == ["1 changed"]
    assert get_panels(page, "a")[:2] == [["write", "Fern"], ["write: before", "Ivy"]]


@pytest.mark.parametrize("keys", [{"prompt": "{{ name }}"}, {"steps": {"write": {"prompt": "{{ name }}"}}}])
def test_a_large_job_is_never_held_in_memory(ws, page, monkeypatch, keys):
    rows = [row | {"html": random.Random(row["sku"]).randbytes(25_000).hex()} for row in product_rows(300)]
    ws.job(rows, id="sku", **keys)
    ws.run(stream=False)
    monkeypatch.setattr("bulkgen.commands.reporting.rows.MAX_BYTES", 100_000)
    show_report(ws, page)
    assert "answers are whole" in page.inner_text("#cuts") and "of 300 rows" in page.inner_text("#count")
    tracemalloc.start()
    try:
        ws.open_job().report()
        assert tracemalloc.get_traced_memory()[1] < (ws.folder / "in.jsonl").stat().st_size / 2
    finally:
        tracemalloc.stop()
