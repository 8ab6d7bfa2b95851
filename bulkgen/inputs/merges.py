"""Gives the value of a cell that is merged downwards to each row that it spans."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from openpyxl.utils.cell import column_index_from_string

from bulkgen.inputs.table import Block

# Merges are listed after the rows. Parsing the sheet once more to reach them would double the time.
MERGE = re.compile(rb"""mergeCell\s[^<>]*?ref=["'](?P<column>[A-Z]+)(?P<top>\d+):[A-Z]+(?P<bottom>\d+)["']""")
LONGEST_MERGE_BYTES = 200


class Span(NamedTuple):
    last_line: int
    value: Any


class Merges:
    def __init__(self, sheet_xml: Iterable[bytes]) -> None:
        # The last line of each merge, by its first line and then its cell's place.
        self._last_lines: dict[int, dict[int, int]] = defaultdict(dict)
        self._open: dict[int, Span] = {}
        text = b""
        for chunk in sheet_xml:
            text = text[-LONGEST_MERGE_BYTES:] + chunk
            for merge in MERGE.finditer(text):
                top, bottom = int(merge["top"]), int(merge["bottom"])
                if bottom > top:
                    self._last_lines[top][column_index_from_string(merge["column"].decode()) - 1] = bottom

    def fill(self, block: Block) -> None:
        """Takes the blocks in order."""
        if not self._last_lines:
            return
        for line, cells in zip(block.lines, block.cells, strict=True):
            self._open = {place: span for place, span in self._open.items() if span.last_line >= line}
            for place, span in self._open.items():
                cells.extend([None] * (place + 1 - len(cells)))
                if cells[place] is None:
                    cells[place] = span.value
            for place, last_line in self._last_lines.get(line, {}).items():
                if place < len(cells):
                    self._open[place] = Span(last_line, cells[place])
