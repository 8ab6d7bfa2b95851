"""Finds a table's header among its first rows, and names each row's cells by it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from bulkgen.errors import JobError
from bulkgen.inputs.cells import printed
from bulkgen.inputs.columns import loose
from bulkgen.text import Json

SAMPLE_ROWS = 40
NOT_A_LABEL = re.compile(r"^[-+]?\d[\d\s.,:/T-]*$|[:!]$|\s\S+\s.*[.?]$")
# A line number, its cells with None for an empty one, and why it cannot be used.
Record = tuple[int, Sequence[Any], str | None]


def is_filled(cell: object) -> bool:
    return cell is not None and not (isinstance(cell, str) and not cell.strip())


def matches(cells: Sequence[Any], expected: Iterable[str]) -> int:
    return len({loose(cell) for cell in cells if isinstance(cell, str)} & {loose(name) for name in expected})


def is_label(cell: object) -> bool:
    """Whether a cell could be a column's name, and not a number, a date or a sentence."""
    return isinstance(cell, str) and len(cell) <= 60 and not NOT_A_LABEL.search(cell.strip())


def find_header(rows: Sequence[Sequence[Any]], expected: Sequence[str]) -> int:
    """The place of the first row that spans the table. Names that the job uses settle what shape alone cannot."""
    filled = [list(filter(is_filled, cells)) for cells in rows]

    def is_title(place: int) -> bool:
        own, below = filled[place], filled[place + 1 :]
        wider = [cells for cells in below if len(cells) > len(own)]
        if not wider:
            return False
        labels_follow = all(map(is_label, wider[0]))
        if len(own) == 1 and (is_filled(rows[place][0]) or len(rows[place]) > 2):  # not pandas' unnamed index
            return len(wider) * 4 > len(below) or (labels_follow and len(rows[place]) > 1)
        return labels_follow and (2 * len(own) <= len(wider[0]) or not all(map(is_label, own)))

    first = next(place for place in range(len(rows)) if not is_title(place))
    best = max(range(len(rows)), key=lambda place: (matches(rows[place], expected), not is_title(place), -place))
    known, width = matches(rows[best], expected), len(filled[first])
    # One word in a later row may be data that happens to spell a column's name.
    return best if known > 1 or (known and (best < first or len(filled[best]) > width or width == 1)) else first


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
    if sample[0][2] and not matches(header, expected):
        raise JobError(f"Line {sample[0][0]} of the input may be its header, and {sample[0][2]}.")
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
