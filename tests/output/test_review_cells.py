"""Tests of which returned cells count as edits."""

from bulkgen.output.review_cells import AnswerCells
from bulkgen.validation.schema import Schema


def test_a_currency_on_the_same_number_is_no_edit():
    cells = AnswerCells(Schema({"type": "object", "properties": {"price": {"type": "number"}}}))
    assert cells.apply_edits('{"price": 8.5}', ["$8.50"], [False]) is None
    assert cells.apply_edits('{"price": 8.5}', ["$9.50"], [False]) == '{"price":9.5}'


def test_a_serial_number_in_a_text_cell_is_no_edit():
    assert AnswerCells(None).apply_edits("2026-03-01", ["46082"], [True]) is None
    assert AnswerCells(None).apply_edits("2026-03-01", ["1 March 2026"], [True]) == "1 March 2026"
