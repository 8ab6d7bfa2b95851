"""Tests that a condition without a comparison reads a text as `== true` does, and that prompts do not."""

import pytest
from workspace import product_rows

from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.prompts.templates import Template

FALSE_CELLS = ["no", " No ", "N", "0", "FALSE", "", None, 0, False]
TRUE_CELLS = ["yes", "Y", "1", "true", "plenty", "none left", 3, True]


@pytest.mark.parametrize("convert", [convert_cell, convert_value])
@pytest.mark.parametrize(
    "expression",
    ["x", "row.x", "not not x", "x and 1", "1 and x", "x or 0", "0 or x", "1 if x else 0", "[row]|selectattr('x')"],
)
def test_a_text_that_spells_false_is_false(convert, expression):
    template = Template("where", expression, convert, is_expression=True)
    assert [cell for cell in FALSE_CELLS + TRUE_CELLS if template.is_true_for({"x": cell})] == TRUE_CELLS


def test_a_text_that_is_used_as_a_value_stays_a_text():
    row = {"lang": "no"}
    assert Template("where", "(lang or 'en') == 'no' and lang != ''", convert_cell, is_expression=True).is_true_for(row)
    assert Template("id", "lang or 'en'", convert_cell, is_expression=True).evaluate(row) == "no"
    assert Template("prompt", "{% if lang %}{{ lang or 'en' }}{% endif %}", convert_cell).render(row) == "no"


def test_a_job_and_a_review_choose_rows_in_the_same_way(ws):
    rows = [row | {"in_stock": cell} for row, cell in zip(product_rows(3), ["no", "yes", "0"], strict=True)]
    ws.job(rows, id="sku", prompt="{{ name }}", where="not in_stock")
    ws.run()
    assert ws.column("status") == ["ok", "skipped", "ok"]
    ws.job(id="sku", prompt="{{ name }}")
    ws.run()
    ws.open_job().review("sheet.csv", where="in_stock")
    assert [line["id"] for line in ws.table("sheet.csv")] == ["P1"]
