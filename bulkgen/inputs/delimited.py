"""CSV and TSV. Every cell is text, exactly as written."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from bulkgen.core.errors import JobError
from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG, Batch, Layout, batched
from bulkgen.inputs.header import Record, find_header, is_filled, matches, named_rows
from bulkgen.inputs.lines import read_lines

DELIMITERS = ",;\t|"
# Stands in for a separator where the file has one column, whose text may hold any of the real ones.
NO_DELIMITER = "\x1f"
SAMPLE_LINES = 100


def read_delimited(path: Path, layout: Layout) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = read_lines(path, layout.encoding, "strict")
    sample = list(islice(lines, SAMPLE_LINES))
    delimiter = layout.delimiter or choose_delimiter([line[:65536] for line in sample if line], layout.expected)
    return batched(named_rows(_records(chain(sample, lines), delimiter), layout.expected, ragged_is_wrong=True))


def choose_delimiter(sample: list[str], expected: tuple[str, ...]) -> str:
    """The separator under which the header names the most expected columns, and the most rows fit it."""

    def merit(delimiter: str) -> tuple[int, float, int]:
        rows = [cells for cells in csv.reader(sample, delimiter=delimiter) if any(map(is_filled, cells))]
        if not rows:
            return 0, 0.0, 0
        header, *body = rows[find_header(rows, expected) :]
        known, width = matches(header, expected), sum(map(is_filled, header))
        if len(header) == 1:
            return known, 0.5 * (delimiter == NO_DELIMITER), 0
        fitting = 1 + sum(1 < len(cells) <= len(header) for cells in body)
        return known, round(fitting / len(rows) ** 0.1 / (1 + len(body)) ** 0.9, 1), width

    return max((*DELIMITERS, NO_DELIMITER), key=merit)


def _records(lines: Iterable[str | None], delimiter: str) -> Iterator[Record]:
    too_long: set[int] = set()

    def texts() -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if line is None:
                too_long.add(number)
            yield line or "\n"

    reader = csv.reader(texts(), delimiter=delimiter, strict=True)
    while True:
        line, problem = reader.line_num + 1, None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line:  # the rows after it were swallowed, and must not vanish
                raise JobError(f"A quote opens on line {line} of the input and is not closed ({error}).") from None
            cells, problem = [], f"its quotes do not pair up ({error}). Double a quote that is part of the text"
        if too_long:
            cells, problem = [], TOO_LONG
            too_long.clear()
        yield line, [cell or None for cell in cells], problem
