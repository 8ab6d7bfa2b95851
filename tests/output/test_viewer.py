"""What the three pages share: search, filters, focus, print, and text that stays text."""

import json
import shutil

import lint_pages
from browser import UNSAFE_HTML, visible_row_ids, visit
from provider import MockAnswer

HOSTILE = UNSAFE_HTML + "<!--<script>{{ 7 * 7 }}\u2028"


def write_shop_page(ws):
    """Write a review page of 60 products, in which "Tools" is a category and also a part of other cells."""
    categories = ["Tools", "Garden Tools", "tools", "Seeds", ""]
    rows = [
        {"sku": f"P{59 - i}", "name": f"Rake {59 - i}", "category": categories[i % 5], "brand": "AB"[i % 2]}
        for i in range(60)
    ]
    rows[0]["name"] = "Tools for Rake 5\n" + "and so on\n" * 60
    ws.job(rows, id="sku", prompt="{{ name }} {{ category }} {{ brand }}", review="required")
    ws.run()
    return ws.review("review.html")


def test_rows_are_found_by_exact_values_and_by_search(ws, page):
    visit(page, write_shop_page(ws))
    page.get_by_label("Column of filter 1").select_option("category")
    values = page.get_by_label("Value of category")
    assert "(blank) (12)" in values.locator("option").all_inner_texts()
    values.focus()
    values.select_option("Tools (12)")
    assert visible_row_ids(page) == [f"P{number}" for number in range(59, 0, -5)]
    assert values.evaluate("menu => menu === document.activeElement")
    page.get_by_label("Column of filter 2").select_option("brand")
    page.get_by_label("Value of brand").select_option("A (6)")
    visit(page, ws.folder / "review.html")
    assert page.inner_text("#count") == "6 of 60 rows, where category is “Tools” and brand is “A”"

    for _ in range(2):
        page.get_by_label("Column of filter 1").select_option(index=0)
    assert page.inner_text("#count") == "The first 50 of 60 rows"
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert len(visible_row_ids(page)) == 60
    for query in ("p5", "RAKE 5"):
        page.fill("#search", query)
        assert visible_row_ids(page)[0] == "P5" and len(visible_row_ids(page)) > 10
    page.emulate_media(media="print")
    assert "Search: “RAKE 5”" in page.locator("#count").evaluate("count => getComputedStyle(count, '::after').content")


def test_the_keyboard_never_moves_the_focus_behind_the_bar(ws, page):
    visit(page, write_shop_page(ws))
    page.locator(".row").nth(2).focus()
    assert page.locator(".row").first.bounding_box()["height"] > page.viewport_size["height"]
    for key in ["k", "k", "j", "j", *["Shift+Tab"] * 8]:
        page.keyboard.press(key)
        bar = page.locator(".sticky").bounding_box()
        assert bar["y"] + bar["height"] <= page.locator(":focus").bounding_box()["y"] < page.viewport_size["height"]


def test_markup_stays_text_and_nothing_is_requested_on_any_page(ws, provider, page):
    """The `page` fixture looks for requests and for injected elements too."""
    provider.script = lambda request: MockAnswer(json.dumps({HOSTILE: [HOSTILE], "nested": {HOSTILE: HOSTILE}}))
    rows = [{"sku": f"{number}{HOSTILE}", HOSTILE: HOSTILE, "<img src=y>": "<img src=z>"} for number in range(2)]
    properties = {HOSTILE: {"type": "array", "items": {"type": "string"}}, "nested": {"type": "object"}}
    ws.write("schema.json", json.dumps({"type": "object", "properties": properties}))
    names = ["<img src=x>.toml", "job.toml"]
    for name in names:
        prompt = f"{{{{ row }}}} {{{{ row['<img src=y>'] }}}} {UNSAFE_HTML} {name}"
        ws.job(rows, name, id="sku", prompt=prompt, system=HOSTILE, schema="schema.json", review="required")
    ws.run()
    ws.review("review.html")
    ws.cli("report", "job.toml", "report.html")
    ws.cli("compare", *names)
    for name in ("review.html", "report.html", "compare.html"):
        visit(page, ws.folder / name)
        page.get_by_label("Column of filter 1").select_option(index=1)
        page.locator("#conditions select").nth(1).select_option(index=1)
        page.fill("#search", "<img src=x")
        assert UNSAFE_HTML in page.locator(".row").first.inner_text()
        assert page.locator("img, #injected").count() == 0 and page.title() != "1"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_linter_reports_a_mistake_at_its_line(tmp_path):
    folder = shutil.copytree(lint_pages.PAGES, tmp_path / "pages")
    (folder / "compare.js").write_text("showRows();\nbyId('rows').innerHTML = misspelt;\n")
    problems = [problem for problem in lint_pages.lint_pages(folder) if problem.startswith("compare.js:2: ")]
    assert len(problems) == 2 and "misspelt is not defined" in problems[1]
