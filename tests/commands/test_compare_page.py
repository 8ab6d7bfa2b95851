"""The prompts and the projection on the page that `compare` writes."""

import pytest
from browser import visit
from hypothesis import given
from hypothesis import strategies as st
from workspace import PRICES, product_rows

from bulkgen.output.pages.prompt_diff import mark_differences


def test_the_page_marks_how_the_prompts_differ_and_says_how_many_rows_the_projection_covers(ws, page):
    ws.write("voice.txt", "Never mention a price.")
    rows = [{"sku": f"P{number}", "name": f"plant {number % 20}"} for number in range(40)]
    for name, tone, temperature in (("a.toml", "short", 0), ("b.toml", "warm, friendly", 1)):
        prompt = f'Write a {tone} text about {{{{ name }}}}. {{% include "voice.txt" %}}'
        settings = {"system": "You sell plants.", "params": {"temperature": temperature}, "dedupe": True}
        ws.job(rows, name, id="sku", prompt=prompt, prices=PRICES, **settings)
    assert ws.cli("compare", "a.toml", "b.toml", "-n", 2).stdout.count("for the whole job (40 rows)") == 2
    visit(page, ws.folder / "compare.html")
    assert page.inner_text(".candidates").count("for 40 rows") == 2
    assert "0.0 s" not in page.inner_text(".candidates")
    assert page.locator(".prompts .text mark").all_text_contents() == ["short", "warm, friendly", "0", "1"]
    assert page.locator(".prompts .text").nth(1).inner_text() == prompt
    assert page.inner_text(".prompts").count("You sell plants.") == 1
    page.click("text=Included file voice.txt")
    assert "Never mention a price." in page.inner_text(".prompts")


def test_the_page_warns_if_the_projections_cover_different_numbers_of_rows(ws):
    for name, count in (("a", 4), ("b", 6)):
        ws.input(product_rows(count), f"{name}.jsonl")
        ws.job(name=f"{name}.toml", input=f"{name}.jsonl", id="sku", prompt="{{ name }}")
    candidates = ws.json("compare", "a.toml", "b.toml", "-n", 1)["candidates"]
    assert [candidate["projected_rows"] for candidate in candidates] == [4, 6]
    assert "different numbers of rows" in (ws.folder / "compare.html").read_text("utf-8")


def test_a_prompt_that_prints_the_whole_row_has_every_column_beside_its_answers(ws, page):
    for name in "ab":
        ws.job([{"sku": "P1", "height": "40 cm"}], f"{name}.toml", id="sku", prompt=name + "{{ row | tojson }}")
    ws.cli("compare", "a.toml", "b.toml")
    visit(page, ws.folder / "compare.html")
    assert "40 cm" in page.inner_text(".inputs")


@pytest.mark.parametrize(
    ("first", "second", "marked"),
    [
        ("Be brief.\nName: x", "Be brief. Use no jargon.\nName: x", ["Use no jargon."]),
        ("Be brief.", "Be brief.\n", ["\n"]),
        ("red,green", "red, green", [",", ","]),
    ],
)
def test_a_mark_covers_a_whole_sentence_and_shows_a_difference_in_spacing(first, second, marked):
    assert [text for pieces in mark_differences([first, second]) for text, is_marked in pieces if is_marked] == marked


@given(st.lists(st.text("ab .-'\n<é"), min_size=1, max_size=3))
def test_marking_keeps_every_text_whole(texts):
    assert ["".join(piece for piece, _ in pieces) for pieces in mark_differences(texts)] == texts
