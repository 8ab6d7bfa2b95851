"""Finds a table's header among its first rows, and names each row's cells by it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import median_low
from typing import Any

from bulkgen.core.cells import printed
from bulkgen.core.columns import loose
from bulkgen.core.errors import JobError
from bulkgen.core.records import Json

SAMPLE_ROWS = 40
# A line number, its cells with None for an empty one, and why it cannot be used.
Record = tuple[int, Sequence[Any], str | None]


def is_filled(cell: object) -> bool:
    return cell is not None and not (isinstance(cell, str) and not cell.strip())


def matches(cells: Sequence[Any], expected: Iterable[str]) -> int:
    return len({loose(cell) for cell in cells if isinstance(cell, str)} & {loose(name) for name in expected})


def find_header(rows: Sequence[Sequence[Any]], expected: Sequence[str]) -> int:
    """The place of the first row that spans the table. Names that the job uses settle what width alone cannot."""
    widths = [sum(map(is_filled, cells)) for cells in rows]

    def spans(place: int) -> bool:
        if not (below := widths[place + 1 :]):
            return True
        if widths[place] == 1 and sum(width > 1 for width in below) * 4 > len(below):
            return False
        unnamed_index = widths[place] > 1 and not is_filled(rows[place][0])  # as pandas writes its index
        return widths[place] + unnamed_index >= median_low(below)

    first = next(place for place in range(len(rows)) if spans(place))
    best = max(range(len(rows)), key=lambda place: (matches(rows[place], expected), spans(place), -place))
    # One word in a later row may be data that happens to spell a column's name.
    known = matches(rows[best], expected)
    return (
        best if known > 1 or (known and (best < first or widths[best] > widths[first] or widths[first] == 1)) else first
    )


def named_rows(
    records: Iterable[Record], expected: Sequence[str], *, ragged_is_wrong: bool
) -> Iterator[tuple[int, Json, str | None, int]]:
    """The rows under the header, in the form that `batched` takes."""
    filled = (record for record in records if record[2] or any(map(is_filled, record[1])))
    sample = list(islice(filled, SAMPLE_ROWS))
    readable = [record for record in sample if not record[2]]
    if not readable:
        return
    header_line, header, _ = readable[find_header([cells for _, cells, _ in readable], expected)]
    names = _names(header, expected)
    for line, cells, problem in chain((record for record in sample if record[0] > header_line), filled):
        row = dict.fromkeys(names.values())
        for place, cell in enumerate(cells):
            if cell is not None and (place in names or is_filled(cell)):
                row[names.get(place) or f"column_{place + 1}"] = cell
        if ragged_is_wrong and any(map(is_filled, cells[len(header) :])):
            problem = f"it has {len(cells)} cells under a header of {len(header)}. Quote text that holds the separator"
        yield line, row, problem, sum(len(cell) for cell in cells if isinstance(cell, str))


def _names(header: Sequence[Any], expected: Sequence[str]) -> dict[int, str]:
    names: dict[int, str] = {}
    for place, cell in enumerate(header):
        if name := printed(cell).strip():
            if name in names.values() and matches([name], expected):
                raise JobError(f'Two columns of the input are named "{name}". Rename one of them.')
            while name in names.values():
                name = f"{name}_{place + 1}"
            names[place] = name
    return names
