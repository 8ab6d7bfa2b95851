"""The report, in a real browser."""

import threading

from browser import MARKUP
from provider import Refuse, Say
from workspace import PRICES, asks, plants, wait_for

from bulkgen.commands import report as reporting
from bulkgen.events import Observer
from bulkgen.views.pages.report import render_page


def written(ws):
    return ws.folder / reporting.write_report(str(ws.folder / "job.toml"), None, render_page, Observer())


def test_the_page_searches_filters_and_keeps_markup_as_text(ws, provider, page):
    replies = {"topic 70": Refuse(400, "too_many_messages", MARKUP), "topic 1": Say(f"Crème {MARKUP}")}
    provider.script = lambda seen: replies.get(seen.prompt)
    ws.job([row | {MARKUP: MARKUP} for row in asks(80)], prices=PRICES)
    ws.run(limit=78)
    path, requests, problems = written(ws), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.goto(path.as_uri())

    def visible():
        return page.locator("tbody tr:visible td:first-child b").all_inner_texts()

    assert "3 of 80 rows" in page.inner_text("h1") and "--code too_many_messages" in page.inner_text(".mends")
    assert (visible()[:2], len(visible()), page.locator("figure").count()) == (["q70", "q0"], 50, 5)
    page.click("#more")
    assert len(visible()) == 80
    page.fill("#search", "CREME")
    assert visible() == ["q1"] and MARKUP in page.inner_text("tbody tr:visible .answer")
    page.fill("#search", "")
    page.select_option("#filter", "pending")
    assert visible() == ["q78", "q79"]
    page.select_option("#filter", "code:too_many_messages")
    assert visible() == ["q70"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert (page.locator("img, #injected").count(), requests, problems) == (0, [path.as_uri()], [])


def test_a_large_job_is_sampled_with_failures_first_and_says_so(ws, provider):
    provider.script = lambda seen: Refuse(400) if seen.prompt == "topic 2099" else Say("<>&🌿" * 1000)
    ws.job(asks(2100), limits={"concurrency": 16})
    ws.run()
    html = written(ws).read_bytes()
    assert 2_000_000 < len(html) < 10_000_000 and b"of 2,100 rows: failures first" in html
    assert html.index(b"<b>q2099</b>") < html.index(b"<b>q0</b>") and b"<b>q20" in html.split(b"<tr ")[-1]


def test_a_rare_status_is_in_the_sample_and_the_room_is_used(ws):
    ws.job(plants(2500), id="sku", prompt="{{ name }}", where="stock != 1001")
    ws.run(limit=3)
    html = written(ws).read_text()
    assert [html.count(f'data-kinds="{status}"') for status in ("ok", "skipped", "pending")] == [3, 1, 1996]


def test_the_table_shows_fields_and_every_input_but_the_id(ws, provider):
    provider.script = lambda seen: Say('{"title": "Cr\\u00e8me"}')
    ws.write("s.json", '{"type": "object", "properties": {"title": {"type": "string"}}}')
    rows = [{"sku": n, "stock": 1} | dict.fromkeys("abcdefghijkl", "x") for n in (1, 2)]
    ws.job(rows, id="sku", prompt="{{ sku }}", schema="s.json")
    ws.run()
    html = written(ws).read_text()
    assert (html.count("<dt>stock"), html.count("<dt>sku"), html.count("title: Crème")) == (2, 0, 2)
    assert "2 more columns" in html


def test_the_page_is_true_before_during_and_after_a_stopped_run(ws, provider):
    ws.job(asks(6), prices=PRICES, params={"max_tokens": 10})
    ws.cli("preview", "job.toml", "-n", 1)
    assert "Not run yet" in written(ws).read_text()
    ws.run(budget=0, stream=False)
    html = written(ws).read_text()
    assert "Raise it" in html and "--budget 0 --no-stream" in html and "last written" not in html
    gate = threading.Event()
    provider.script = lambda seen: Say(gate=gate if seen.number > 3 else None)
    ws.start("run", "job.toml", "--concurrency", 1)
    wait_for(lambda: len(provider.seen) == 4)
    assert "last written" in written(ws).read_text()
    gate.set()


def test_mixed_up_arguments_replace_nothing(ws):
    job = ws.job(asks(1)).read_text()
    ws.run()
    assert "ends in .html" in ws.cli("report", "out.parquet", "job.toml", code=2).stderr
    assert "job.toml out.html" in ws.cli("report", "out.html", code=2).stderr
    assert (ws.folder / "job.toml").read_text() == job
