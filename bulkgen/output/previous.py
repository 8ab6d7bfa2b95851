"""Reads lines back from the last output, so that those which have not changed need not be worked out again."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate, count
from typing import Any

import pyarrow as pa

# Row groups held at once. An input in much the same order as before needs two.
MOST_GROUPS = 3
# Reading a group for fewer of a batch's rows than this share costs more than working them out.
WORTH_READING = 0.2


class PreviousOutput:
    """Lines are numbered from 1, and 0 is none. `reader` is a ParquetFile."""

    def __init__(self, reader: Any, columns: list[str]) -> None:
        self._reader, self._columns = reader, columns
        sizes = [reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)]
        self._first_lines = list(accumulate(sizes, initial=1))
        self._held: dict[int, Any] = {}

    def within_reach(self, lines: list[int]) -> list[int]:
        """`lines`, with 0 for each that `take` cannot give cheaply."""
        groups = [bisect_right(self._first_lines, line) - 1 for line in lines]
        counts = Counter(group for group in groups if group >= 0)
        wanted = [
            group
            for group, count in counts.most_common(MOST_GROUPS)
            if group in self._held or count >= WORTH_READING * len(lines)
        ]
        if wanted:
            self._held = {group: self._read(group) for group in sorted(wanted)}
        return [line if group in self._held else 0 for line, group in zip(lines, groups, strict=True)]

    def _read(self, group: int) -> Any:
        if group in self._held:
            return self._held[group]
        return self._reader.read_row_group(group, self._columns)

    def take(self, lines: list[int], others: Any) -> Any:
        """A row for each of `lines`. The rows of `others` stand in turn for its zeros."""
        tables, taken = [others], others.num_rows
        places: dict[int, int] = {}
        for group, table in self._held.items():
            first, end = self._first_lines[group], self._first_lines[group + 1]
            if inside := [line for line in lines if first <= line < end]:
                # Only the stretch that is needed, since Arrow copies all that it takes from.
                stretch = range(min(inside), max(inside) + 1)
                tables.append(table.slice(stretch.start - first, len(stretch)).cast(others.schema))
                places.update(zip(stretch, count(taken)))
                taken += len(stretch)
        next_other = count()
        return pa.concat_tables(tables).take([places[line] if line else next(next_other) for line in lines])
