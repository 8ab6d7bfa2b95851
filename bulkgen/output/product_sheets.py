"""Finds the other sheets of a workbook that list products, such as one with their stock or prices.

Some importers read every sheet, so an import file must not carry those rows. Notes and lists of values are harmless.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from bulkgen.io.workbook import Sheet, Workbook
from bulkgen.io.xlsx import CellReader
from bulkgen.output.importers import SHOPIFY_HANDLES, select_columns

KEY_HEADINGS = ("SKU", "Variant SKU", *SHOPIFY_HANDLES)
SAMPLE_ROWS = 200


class ProductKeys(NamedTuple):
    """What identifies a product: the columns by which rows are matched, and a test for their values."""

    columns: Iterable[str]
    is_id: Callable[[str], bool]


def count_leading_rows(workbook: Workbook, sheet: Sheet, keys: ProductKeys) -> int | None:
    """Return how many row elements of a sheet come before its products, or None if it lists none."""
    reader = CellReader(workbook)
    has_header = False
    for index, row in enumerate(islice(workbook.iter_elements(sheet.part, "row"), SAMPLE_ROWS)):
        texts = [cell.strip() for cell in reader.read_row(row) if isinstance(cell, str)]
        if not has_header and select_columns(texts, [*keys.columns, *KEY_HEADINGS]):
            return index + 1
        has_header = has_header or len(texts) > 1
        # Any sheet may have a number that happens to be an id.
        if any(keys.is_id(text) for text in texts if not text.isdigit()):
            return index
    return None
