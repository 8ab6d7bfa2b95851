"""Finds a table's header among its first rows, and makes column names of it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from bulkgen.errors import JobError
from bulkgen.inputs.cells import printed
from bulkgen.inputs.columns import loose

LONGEST_LABEL = 60
NOT_A_LABEL = re.compile(
    r"^[-+]?\d[\d\s.,:/T-]*$"  # a number, a date or a time
    r"|[:!]$"  # a caption
    r"|\s\S+\s.*[.?]$"  # a sentence of three words or more
)


def is_filled(cell: object) -> bool:
    return cell is not None and not (isinstance(cell, str) and not cell.strip())


def count_expected(cells: Sequence[Any], expected: Iterable[str]) -> int:
    """How many of the expected names are among the cells."""
    return len({loose(cell) for cell in cells if isinstance(cell, str)} & {loose(name) for name in expected})


def is_label(cell: object) -> bool:
    """Whether a cell could be a column's name, and not a number, a date or a sentence."""
    return isinstance(cell, str) and len(cell) <= LONGEST_LABEL and not NOT_A_LABEL.search(cell.strip())


def find_header(rows: Sequence[Sequence[Any]], expected: Sequence[str]) -> int:
    """The place of the first row that spans the table. Names that the job uses settle what shape alone cannot."""
    filled = [list(filter(is_filled, cells)) for cells in rows]
    is_title = [_is_title(cells, filled[place + 1 :]) for place, cells in enumerate(rows)]
    known = [count_expected(cells, expected) for cells in rows]
    by_shape = is_title.index(False)
    by_names = max(range(len(rows)), key=lambda place: (known[place], not is_title[place], -place))
    if known[by_names] == 1:
        # One word in a later row may be data that happens to spell a column's name.
        width = len(filled[by_shape])
        is_convincing = by_names < by_shape or len(filled[by_names]) > width or width == 1
        return by_names if is_convincing else by_shape
    return by_names if known[by_names] else by_shape


def _is_title(cells: Sequence[Any], filled_below: list[list[Any]]) -> bool:
    """Whether a row stands above the table, judged by the filled cells of each row below it."""
    own = list(filter(is_filled, cells))
    wider = [row for row in filled_below if len(row) > len(own)]
    if not wider:
        return False
    labels_follow = all(map(is_label, wider[0]))
    # As in ",name", where pandas leaves its index unnamed.
    may_follow_index = len(cells) <= 2 and not is_filled(cells[0])
    if len(own) == 1 and not may_follow_index:
        many_are_wider = len(wider) > len(filled_below) / 4
        return many_are_wider or (labels_follow and len(cells) > 1)
    is_narrow = len(own) <= len(wider[0]) / 2
    return labels_follow and (is_narrow or not all(map(is_label, own)))


def column_names(header: Sequence[Any], expected: Sequence[str]) -> dict[int, str]:
    """A distinct name for each filled cell, by its place."""
    names: dict[int, str] = {}
    for place, cell in enumerate(header):
        if name := printed(cell).strip():
            if name in names.values() and count_expected([name], expected):
                raise JobError(f'Two columns of the input are named "{name}". Rename one of them.')
            while name in names.values():
                name = f"{name}_{place + 1}"
            names[place] = name
    return names
