"""CSV and TSV. Every cell is text, exactly as written."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from bulkgen.inputs.batch import MAX_ROW_BYTES, Batch, Layout
from bulkgen.inputs.header import count_expected, find_header, is_filled, is_label
from bulkgen.inputs.lines import line_groups, read_lines
from bulkgen.inputs.quoting import CarefulParser, Spelling
from bulkgen.inputs.table import Block, table_batches

DELIMITERS = ",;\t|"
# Stands in for a separator where the file has one column, whose text may hold any of the real ones.
NO_DELIMITER = "\x1f"
SAMPLE_LINES = 100
SAMPLE_LINE_CHARS = 65536
# A real separator must fit this share of the rows to be preferred to reading the file as one column.
ONE_COLUMN_SHARE = 0.5


class Merit(NamedTuple):
    """How well a separator suits a file. An earlier field outweighs all later ones."""

    expected_names: int = 0
    is_plausible: bool = False
    # Of the rows, to one decimal so that a few odd ones decide nothing.
    fitting_share: float = 0.0
    names: int = 0


def read_delimited(path: Path, layout: Layout) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = read_lines(path, layout.encoding, "strict")
    sample = list(islice(lines, SAMPLE_LINES))
    spelling = _spelling_of([line[:SAMPLE_LINE_CHARS] for line in sample if line], layout)
    for batch in table_batches(_blocks(chain(sample, lines), spelling), layout.expected, ragged_is_wrong=True):
        batch.delimiter = None if spelling.delimiter == NO_DELIMITER else spelling.delimiter
        yield batch


def _spelling_of(sample: list[str], layout: Layout) -> Spelling:
    candidates = (*DELIMITERS, NO_DELIMITER)
    delimiter = layout.delimiter or max(candidates, key=lambda each: _merit(each, sample, layout.expected))
    rows = _filled_rows(sample, delimiter)
    header = rows[find_header(rows, layout.expected)] if rows else []
    return Spelling(delimiter, is_spaced=any(name.startswith(" ") for name in header[1:]), width=len(header))


def _merit(delimiter: str, sample: list[str], expected: tuple[str, ...]) -> Merit:
    rows = _filled_rows(sample, delimiter)
    if not rows:
        return Merit()
    place = find_header(rows, expected)
    header, *body = rows[place:]
    names = list(filter(is_filled, header))
    if len(header) > 1:
        fitting = [cells for cells in (header, *body) if 1 < len(cells) <= len(header)]
        share = round(len(fitting) / (1 + len(body)), 1)
    else:
        share = ONE_COLUMN_SHARE if delimiter == NO_DELIMITER else 0.0
    # A header far down the file, or made of sentences, is more likely a one-column file's text.
    is_plausible = len(header) == 1 or place == 0 or (bool(body) and all(map(is_label, names)))
    return Merit(count_expected(header, expected), is_plausible, share, len(names))


def _filled_rows(sample: list[str], delimiter: str) -> list[list[str]]:
    return [cells for cells in csv.reader(sample, delimiter=delimiter) if any(map(is_filled, cells))]


def _blocks(lines: Iterator[str | None], spelling: Spelling) -> Iterator[Block]:
    first_line = 1
    for group in line_groups(lines):
        block = _parse_at_once(group, first_line, spelling)
        if block:
            first_line += len(group)
            yield block
            continue
        # The group may end inside a quoted cell, so the parser may go on into the lines after it.
        parser = CarefulParser(chain(group, lines), first_line, spelling)
        yield parser.block(at_least_lines=len(group))
        while parser.has_lines_ahead:
            yield parser.block(at_least_lines=1)
        first_line = parser.next_line


def _parse_at_once(group: list[str | None], first_line: int, spelling: Spelling) -> Block | None:
    """None unless each line is one well-formed record."""
    try:
        cells = spelling.parse_all(list(filter(None, group)))
    except csv.Error:
        return None
    if len(cells) != len(group):
        return None
    return Block(list(range(first_line, first_line + len(group))), cells)
