"""`init`: inspect the first rows of an input, to find what a job file for it should say."""

import re
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import format_value
from bulkgen.io.chunks import ReadOptions, RowChunk
from bulkgen.io.columns import normalize_name
from bulkgen.io.formats import read_chunks
from bulkgen.io.sources import fetch_input
from bulkgen.output.parquet import read_manifest
from bulkgen.prompts.render import REQUEST_COLUMNS

# These are normalized column names, with the most likely first.
ID_NAMES = ("id", "customid", "sku", "variantsku", "productid", "itemid", "ean", "gtin", "code", "handle", "key")
ID_SUFFIXES = ("id", "sku", "code", "number")
PRODUCT_NAMES = ("handle", "urlhandle", "itemgroupid", "parentsku", "parentid", "productid")
# A few gaps or repeats in an id column are bad rows, and no reason to pass over the column.
MIN_DISTINCT_FRACTION = 0.9
# If a column has more rows than this for each value on average, it names a category and not a product.
MAX_VARIANTS = 50
# These columns change from night to night, and each change would buy the text again.
VOLATILE_NAME = re.compile(r"stock|inventory|qty|quantity|price|published|updated|modified", re.I)


class InputSample(NamedTuple):
    """What the first rows of an input show."""

    # This maps each column to an example value.
    columns: dict[str, str]
    # At most one of `id` and `group` is set. `group` is a column that names a product whose variants are rows.
    id: str | None
    group: str | None
    # Whether each row has its own prompt or messages.
    has_requests: bool
    # Whether the input is an output of bulkgen.
    is_output: bool
    # A prompt is better off without these columns.
    excluded: frozenset[str]


def sample_input(name: str, options: ReadOptions) -> InputSample:
    with fetch_input(name) as path:
        chunk = next(read_chunks(path, options._replace(expected_columns=("id", "sku", *REQUEST_COLUMNS))), None)
        is_output = path.is_file() and read_manifest(path) is not None
    columns = _read_columns(name, chunk)

    id_candidates = _find_columns(columns, ID_NAMES)
    id_candidates += [column for column in columns if normalize_name(column).endswith(ID_SUFFIXES)]
    id_column = next((column for column in id_candidates if _is_mostly_distinct(columns[column])), None)
    names = set(map(normalize_name, columns))
    has_request_column = bool(names & {"prompt", "messages", "conversations"}) or names >= {"customid", "body"}
    has_requests = has_request_column and not is_output

    group = None
    if not (has_requests or is_output):
        # A column that is named like a product comes first. Another id is tried only if no column is distinct.
        group_candidates = _find_columns(columns, PRODUCT_NAMES) + ([] if id_column else id_candidates)
        group = next((column for column in group_candidates if _can_group_by(columns[column])), None)
    excluded = frozenset(filter(VOLATILE_NAME.search, columns))
    if group:
        id_column = None
        excluded |= {column for column, cells in columns.items() if _varies_within_groups(cells, columns[group])}
    examples = {column: next(filter(None, cells), "") for column, cells in columns.items()}
    return InputSample(examples, id_column, group, has_requests, is_output, excluded)


def _read_columns(input_name: str, chunk: RowChunk | None) -> dict[str, list[str]]:
    """Return the cells of the chunk's valid rows as text, by column."""
    if not chunk:
        raise JobError(f"{input_name} has no usable row. It is empty.")
    rows = [row for line, row in zip(chunk.line_numbers, chunk.rows, strict=True) if line not in chunk.problems]
    if not rows:
        reason = next((f"Line {line}: {problem}." for line, problem in chunk.problems.items()), "It is empty.")
        raise JobError(f"{input_name} has no usable row. {reason}")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [format_value(row.get(name)) for row in rows] for name in names}


def _find_columns(columns: dict[str, list[str]], normalized_names: tuple[str, ...]) -> list[str]:
    return [column for name in normalized_names for column in columns if normalize_name(column) == name]


def _is_mostly_distinct(cells: list[str]) -> bool:
    return len(set(cells) - {""}) >= MIN_DISTINCT_FRACTION * len(cells)


def _can_group_by(cells: list[str]) -> bool:
    group_count = len(set(cells))
    return all(cells) and group_count < len(cells) <= group_count * MAX_VARIANTS


def _varies_within_groups(cells: list[str], groups: list[str]) -> bool:
    pairs = {(group, cell) for group, cell in zip(groups, cells, strict=True) if cell}
    return len(pairs) > len({group for group, _ in pairs})
