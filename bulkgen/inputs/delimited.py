"""CSV and TSV. Every cell is text, exactly as written."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from bulkgen.errors import JobError
from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG, Batch, Layout, batched
from bulkgen.inputs.header import Record, find_header, is_filled, is_label, matches, named_rows
from bulkgen.inputs.lines import read_lines

DELIMITERS = ",;\t|"
# Stands in for a separator where the file has one column, whose text may hold any of the real ones.
NO_DELIMITER = "\x1f"
SAMPLE_LINES = 100


def read_delimited(path: Path, layout: Layout) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = read_lines(path, layout.encoding, "strict")
    sample = list(islice(lines, SAMPLE_LINES))
    starts = [line[:65536] for line in sample if line]
    delimiter = layout.delimiter or choose_delimiter(starts, layout.expected)
    # A header typed with a space after a separator shows that such spaces are not part of the values.
    rows = _filled_rows(starts, delimiter)
    spaced = bool(rows) and any(name.startswith(" ") for name in rows[find_header(rows, layout.expected)][1:])
    records = _records(chain(sample, lines), delimiter, spaced)
    return batched(named_rows(records, layout.expected, ragged_is_wrong=True))


def choose_delimiter(sample: list[str], expected: tuple[str, ...]) -> str:
    """The separator under which the header names the most expected columns, and the most rows fit it."""

    def merit(delimiter: str) -> tuple[int, bool, float, int]:
        rows = _filled_rows(sample, delimiter)
        if not rows:
            return 0, False, 0.0, 0
        header, *body = rows[find_header(rows, expected) :]
        names = list(filter(is_filled, header))
        fitting = sum(1 < len(cells) <= len(header) for cells in body)
        share = round((1 + fitting) / (1 + len(body)), 1) if len(header) > 1 else 0.5 * (delimiter == NO_DELIMITER)
        # A header far down the file, or made of sentences, is more likely a one-column file's text.
        plausible = len(header) == 1 or len(rows) - len(body) == 1 or (bool(body) and all(map(is_label, names)))
        return matches(header, expected), plausible, share, len(names)

    return max((*DELIMITERS, NO_DELIMITER), key=merit)


def _filled_rows(sample: list[str], delimiter: str) -> list[list[str]]:
    return [cells for cells in csv.reader(sample, delimiter=delimiter) if any(map(is_filled, cells))]


def _records(lines: Iterable[str | None], delimiter: str, spaced: bool) -> Iterator[Record]:
    taken: list[str | None] = []

    def texts() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text or "\n"

    reader = csv.reader(texts(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:
                raise _open_quote(line) from None
            cells = (taken[0] or "").rstrip("\r\n").split(delimiter)  # the quotes are text, as in: "Peace" rose
        # Many TSV writers quote nothing, and then each of these lines was a row.
        if len(taken) > 1 and delimiter == "\t" and all(0 < (t or "").count("\t") == len(cells) - 1 for t in taken):
            raise _open_quote(line)
        yield (line, [], TOO_LONG) if None in taken else (line, [cell or None for cell in cells], None)


def _open_quote(line: int) -> JobError:
    return JobError(f'A quote on line {line} of the input would swallow the rows after it. Close it, or write "".')
