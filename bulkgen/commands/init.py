"""Looks at the start of an input, for `init`."""

import re
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import printed
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.columns import normalize_name
from bulkgen.io.formats import read_chunks
from bulkgen.io.sources import local_input
from bulkgen.output.parquet import read_manifest
from bulkgen.prompts.render import REQUEST_COLUMNS

ID_NAMES = ("id", "customid", "sku", "variantsku", "productid", "itemid", "ean", "gtin", "code", "handle", "key")


PRODUCT_NAMES = ("handle", "urlhandle", "itemgroupid", "parentsku", "parentid", "productid")
# With more rows to a value than this on average, a column is a category and not a product.
MAX_VARIANTS = 50
# These change from night to night, and each change would buy the text again.
VOLATILE = re.compile(r"stock|inventory|qty|quantity|price|published|updated|modified", re.I)


class InputStart(NamedTuple):
    # Each column with an example value.
    columns: dict[str, str]
    id: str | None
    holds_requests: bool
    is_output: bool
    # A column that names a product whose variants are rows.
    group: str | None = None
    # Columns that a prompt is better off without.
    left_out: frozenset[str] = frozenset()


def sample_input(name: str, layout: ReadOptions) -> InputStart:
    with local_input(name) as path:
        batch = next(read_chunks(path, layout._replace(expected=("id", "sku", *REQUEST_COLUMNS))), None)
        is_output = Path(path).is_file() and read_manifest(path) is not None
    rows = (
        [row for line, row in zip(batch.lines, batch.rows, strict=True) if line not in batch.problems] if batch else []
    )
    if not rows:
        problems = [f"Line {line}: {problem}." for line, problem in batch.problems.items()] if batch else []
        raise JobError(f"{name} has no usable row. {problems[0] if problems else 'It is empty.'}")
    values = {
        column: [printed(row.get(column)) for row in rows] for column in {key: None for row in rows for key in row}
    }
    named = [column for wanted in ID_NAMES for column in values if normalize_name(column) == wanted]
    named += [column for column in values if normalize_name(column).endswith(("id", "sku", "code", "number"))]
    # A few gaps or repeats are bad rows, not a reason to pass over the column.
    distinct = [column for column in named if len(set(values[column]) - {""}) >= 0.9 * len(rows)]
    names = set(map(normalize_name, values))
    holds_requests = not is_output and bool(
        names & {"prompt", "messages", "conversations"} or names >= {"customid", "body"}
    )
    examples = {column: next(filter(None, cells), "") for column, cells in values.items()}
    volatile = frozenset(filter(VOLATILE.search, values))
    if not (holds_requests or is_output) and (group := _group_among(values, named, distinct)):
        of_variants = {column for column in values if _varies_within(values[group], values[column])}
        return InputStart(examples, None, holds_requests, is_output, group, volatile | of_variants)
    return InputStart(examples, distinct[0] if distinct else None, holds_requests, is_output, None, volatile)


def _varies_within(groups: list[str], cells: list[str]) -> bool:
    pairs = {(group, cell) for group, cell in zip(groups, cells, strict=True) if cell}
    return len(pairs) > len({group for group, _ in pairs})


def _group_among(values: dict[str, list[str]], likely_ids: list[str], distinct: list[str]) -> str | None:
    """A product's own name comes before a variant's. Any other id must be the only hope of one."""
    products = [column for wanted in PRODUCT_NAMES for column in values if normalize_name(column) == wanted]
    for column in products + ([] if distinct else likely_ids):
        cells = values[column]
        has_repeats = len(set(cells)) < len(cells)
        if has_repeats and all(cells) and len(set(cells)) * MAX_VARIANTS >= len(cells):
            return column
    return None
