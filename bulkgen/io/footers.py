"""Leaves out the records under a header that are not rows: units, totals, repeated headers, rules and footers.

Sending such a record would pay for a text about nothing, but leaving out a real row would be worse. So a word such as
"Total" is never enough. The record must also differ in shape from the row above it, or add up the rows above it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from bulkgen.errors import JobError
from bulkgen.io.cells import UnsavedFormula, format_value
from bulkgen.io.chunks import ReadNotes, is_chunk_full
from bulkgen.io.record_blocks import RecordBlock, count_chars, has_value
from bulkgen.text import shorten

# Footers are looked for among this many records at the end of a table.
MAX_FOOTER_RECORDS = 10
# A record is compared with at most this many of the rows above it.
MAX_ROWS_ABOVE = 200
MAX_LABEL_LENGTH = 300
MAX_TOTAL_LABEL_LENGTH = 50
# A column whose cells have this many words on average holds prose, among which a note cannot be recognised.
PROSE_WORDS = 5
FENCE = "```"
TOTAL_WORDS = (
    r"(?:grand |sub-? ?|sous-)?tota(?:ls?|al|le|les|ux|lt)(?: général| general| geral)?|sum|suma|summa|somme|razem"
    r"|(?:gesamt|zwischen|end)?summe|gesamt(?:ergebnis)?|insgesamt|итого|всего|合計|合计|総計|总计|小計|小计|합계"
)
TOTAL_LABEL = re.compile(rf"(?:{TOTAL_WORDS})\s*:?\s*(?:\(.*\):?)?")
TOTAL_WORD = re.compile(rf"\b(?:{TOTAL_WORDS})\b")
# Every one of those words has one of these in it, and this is much quicker to search for in every row.
TOTAL_STEM = re.compile("tota|sum|somme|razem|gesamt|итого|всего|計|计|계")
AMOUNT = re.compile(
    r"(?:[A-Z]{3} |[$€£¥] ?)?(?P<digits>[-+]?\d[\d.,' \xa0\u202f]*?) ?(?:[$€£¥%]|[A-Z]{3}|items|rows|products|records)?"
)
# These label the other figures that stand beside a total.
FIGURE_LABEL = re.compile(r"(?:average|avg|mean|median|min(?:imum)?|max(?:imum)?|count|vat|tax)\b[\s\d.,%:()@]*")
UNIT = re.compile(r"[\[(].{1,12}[\])]|[$€£¥%]|eur|usd|gbp|chf|[mck]?[mgl]|lbs?|oz|in|pcs|units|°[cf]")
SUM_FORMULA = re.compile(r"=\s*(?:SUM|SUBTOTAL)\(", re.IGNORECASE)
# Database clients and Markdown draw such a rule under the header.
RULE = re.compile(r":?[-=_+]{3,}:?")
# These lines are no row even in a table of one column. DOS ends a file with Ctrl-Z.
END_MARK = re.compile(r"```|[\x1a\x00]+|\(\d[\d,]* rows?(?: affected)?\)")
ORIGIN_WORDS = r"(?:generated|exported|printed|created|downloaded|prepared|updated)"
# A caption has its value in the next cell.
CAPTION = re.compile(
    rf"[^:]+:|trailer|{ORIGIN_WORDS}(?: on| at| by)?|(?:total|number of) (?:rows|records|items|products)"
)
FOOTER_TEXT = re.compile(
    r"[-=_*]{3,}|#\s|©|\(c\)|copyright\b|\*\s"
    rf"|(?:\w+ )?{ORIGIN_WORDS}(?: (?:on|at|by|from|with)\b|:| \d)"
    r"|(?:source|notes?|count|rows|records|total|total \w+|number of \w+|export date|date):"
    r"|(?:total )?\d[\d,.]* (?:rows?|records?|items?|products?|results?|lines?)\b"
    r"|page \d+ of \d+$|end of (?:report|file|export|data|list)\b|eof$"
)

Cells = Sequence[Any]


class FooterFilter:
    """Filters the records of one table, and describes those that it leaves out in `notes`."""

    def __init__(self, header: Cells, titles: list[list[Any]], notes: ReadNotes) -> None:
        self._notes = notes
        self._header = _to_labels(header)
        self._first_heading = header[0]
        self._titles = [_to_labels(title) for title in titles]
        self._is_fenced = any(title[0].startswith(FENCE) for title in self._titles if title)
        self._known_labels = {label for labels in (self._header, *self._titles) for label in labels}
        # These are the last rows of the earlier blocks. Long texts are shortened, to save memory.
        self._earlier_rows: list[Cells] = []

    def filter(self, blocks: Iterable[RecordBlock]) -> Iterator[RecordBlock]:
        """Yield the blocks without the records that are not rows. Raise JobError at the header of another table."""
        held: RecordBlock | None = None
        for block in blocks:
            if held and _is_small(block) and _is_short(held.cells[-1]):
                # A footer may have begun in the held block, so its last records move to this one.
                tail = takewhile(_is_short, reversed(held.cells[len(block.cells) - MAX_FOOTER_RECORDS :]))
                first_moved = held.line_numbers[-len(list(tail))]
                block = held.after_line(first_moved - 1).followed_by(block)
                held = held.filter([number < first_moved for number in held.line_numbers])
            if held:
                yield from self._filter_block(held, is_last=False)
            held = block
        if held:
            yield from self._filter_block(held, is_last=True)

    def _filter_block(self, block: RecordBlock, *, is_last: bool) -> Iterator[RecordBlock]:
        rows = list(self._earlier_rows)
        is_row: list[bool] = []
        known_labels = self._known_labels
        for line_number, cells in zip(block.line_numbers, block.cells, strict=True):
            first = cells[0] if cells and cells[0] else next(filter(has_value, cells), None)
            label = first.strip().casefold() if isinstance(first, str) and len(first) <= MAX_LABEL_LENGTH else ""
            # The label rules out nearly every record, so the others are the only ones that are examined.
            may_be_total = len(label) <= MAX_TOTAL_LABEL_LENGTH and TOTAL_STEM.search(label)
            is_suspect = may_be_total or label in known_labels or label[:1] in "-=_+:`"
            is_units = not rows and not is_row and _is_row_of_units(cells, block.cells[1:MAX_FOOTER_RECORDS])
            if is_units or (label and is_suspect and self._is_interruption(line_number, cells, label, rows)):
                is_row.append(False)
            else:
                is_row.append(True)
                rows.append(cells)
        if is_last:
            self._mark_footers(block, is_row, rows)
        self._earlier_rows = [_shorten_cells(cells) for cells in rows[-MAX_ROWS_ABOVE:]]
        if not all(is_row):
            for line_number, cells, is_kept in zip(block.line_numbers, block.cells, is_row, strict=True):
                if not is_kept:
                    self._notes.add_left_out(f'line {line_number} ("{_describe(cells)}")')
            block = block.filter(is_row)
        if block.line_numbers:
            yield block

    def _is_interruption(self, line_number: int, cells: Cells, label: str, rows: list[Cells]) -> bool:
        """Return whether a record anywhere in the table is a repeated header or title, a rule or a row of totals."""
        labels = _to_labels(cells)
        if labels == self._header and len(labels) == 1:
            # In one column, the heading may also be an ordinary value, so it must be spelled exactly as above.
            return cells[0] == self._first_heading and bool(rows) and rows[-1] != cells
        if labels == self._header or labels in self._titles:
            return True
        values = list(filter(None, labels))
        shared_names = set(values).intersection(self._header)
        if len(shared_names) > max(1, len(values) / 2):
            raise JobError(
                f'Line {line_number} of the input ("{_describe(cells)}") is the header of a table with other columns. '
                "Put each table in a file of its own, and name their folder as the input."
            )
        if values == [FENCE] or (len(values) > 1 and all(map(RULE.fullmatch, values))):
            return True
        return bool(TOTAL_WORD.search(label)) and _is_labelled_total(cells, label, rows[-MAX_ROWS_ABOVE:])

    def _mark_footers(self, block: RecordBlock, is_row: list[bool], rows: list[Cells]) -> None:
        """Set `is_row` to False for the footers at the end of the last block. `rows` are the rows found so far."""
        indexes = [index for index, is_kept in enumerate(is_row) if is_kept][-MAX_FOOTER_RECORDS:]
        fence_index = len(is_row)
        if self._is_fenced:
            # What follows the closing fence is the rest of a chat message.
            last_indexes = range(len(is_row))[-MAX_FOOTER_RECORDS:]
            fences = (index for index in last_indexes if _to_labels(block.cells[index]) == [FENCE])
            fence_index = max(fences, default=fence_index)
        for start, first_index in enumerate(indexes):
            footer_indexes = indexes[start:]
            above = rows[: -len(footer_indexes)][-MAX_ROWS_ABOVE:]
            is_set_apart = _is_set_apart(block, first_index)
            if above and all(
                index > fence_index or _is_footer(block.cells[index], above, is_set_apart=is_set_apart)
                for index in footer_indexes
            ):
                for index in footer_indexes:
                    is_row[index] = False
                return


def _is_row_of_units(cells: Cells, below: Sequence[Cells]) -> bool:
    """Return whether the first record under the header has only units, each above a column of numbers."""
    units = {index: label for index, label in enumerate(_to_labels(cells)) if label not in ("", "-")}
    return bool(units and below) and all(
        UNIT.fullmatch(unit)
        and any(_is_amount(_cell_at(row, index)) for row in below)
        and not any(_is_text(_cell_at(row, index)) for row in below)
        for index, unit in units.items()
    )


def _is_labelled_total(cells: Cells, label: str, above: list[Cells]) -> bool:
    """Return whether a record, whose first value `label` has a word such as "total" in it, is a row of totals."""
    amounts = list(filter(has_value, cells))[1:]
    if not above or not amounts or not all(map(_is_amount, amounts)):
        return False
    # A spreadsheet labels a subtotal with the name of its group, as in "Ferns Total".
    is_subtotal = label.removesuffix(" total") in _to_labels(above[-1]) and label.endswith(" total")
    if TOTAL_LABEL.fullmatch(label) or is_subtotal:
        return _lacks_text(cells, above) or _adds_up(cells, above)
    return _lacks_text(cells, above) and _adds_up(cells, above)


def _is_footer(cells: Cells, above: list[Cells], *, is_set_apart: bool) -> bool:
    """Return whether a record at the end of a table is a note about it, or a row of totals that has no label."""
    values = list(filter(has_value, cells))
    if not values or not _is_short(cells):
        return False
    label = _to_labels(values)[0]
    if len(values) == 1 and END_MARK.fullmatch(label):
        return True
    if not has_value(cells[0]) and all(map(_is_amount, values)):
        return all(row and has_value(row[0]) for row in above) and _adds_up(cells, above)
    has_only_amounts = len(values) > 1 and all(map(_is_amount, values[1:]))
    if has_only_amounts and _lacks_text(cells, above):
        # A total may be labelled in any language, but a label stands out only in a column of codes.
        stands_out = not _is_code(cells[0]) and all(row and _is_code(row[0]) for row in above)
        if FIGURE_LABEL.fullmatch(label) or (stands_out and len(above) < MAX_ROWS_ABOVE and _adds_up(cells, above)):
            return True
    if not has_value(cells[0]) or any(sum(map(has_value, row)) <= len(values) for row in above):
        return False
    if len(values) > 1:
        return len(values) == 2 and bool(CAPTION.fullmatch(label))
    if sum(len(format_value(row[0])[:MAX_LABEL_LENGTH].split()) for row in above) >= PROSE_WORDS * len(above):
        return False
    if FOOTER_TEXT.match(label) or TOTAL_LABEL.fullmatch(label):
        return True
    is_sentence = len(label.split()) >= 3
    return is_sentence and (is_set_apart or all(_is_code(row[0]) for row in above))


def _is_set_apart(block: RecordBlock, index: int) -> bool:
    """Return whether a record follows an empty line, in a block whose earlier records take one line each."""
    numbers = block.line_numbers
    if index < 2 or numbers[index - 1] - numbers[0] != index - 1:
        return False
    lines_above = 1 + sum(cell.count("\n") for cell in block.cells[index - 1] if isinstance(cell, str))
    return numbers[index] - numbers[index - 1] > lines_above


def _lacks_text(cells: Cells, above: list[Cells]) -> bool:
    """Return whether a record has no text in a column where all the rows above it have some."""
    for index in range(len(above[-1])):
        column = (_cell_at(row, index) for row in above)
        if not _is_text(_cell_at(cells, index)) and all(map(_is_text, column)):
            return True
    return False


def _adds_up(cells: Cells, above: list[Cells]) -> bool:
    """Return whether one of a record's numbers is the sum of two or more of the rows directly above it."""
    for index, cell in enumerate(cells):
        if isinstance(cell, UnsavedFormula) and SUM_FORMULA.match(cell):
            return True
        total = _parse_amount(cell)
        if not total:
            continue
        running_sum = 0.0
        count = 0
        for row in reversed(above):
            if amount := _parse_amount(_cell_at(row, index)):
                running_sum += amount
                count += 1
                if count > 1 and abs(running_sum - total) < 0.005:
                    return True
        # The earlier rows of a long table are no longer known, so its total only has to be large enough.
        if len(above) == MAX_ROWS_ABOVE and 0 < running_sum < total:
            return True
    return False


def _parse_amount(cell: Any) -> float | None:
    """Return the number in a cell, which may have a currency and grouped digits, or None if it holds no number."""
    if isinstance(cell, int | float):
        return None if isinstance(cell, bool) or abs(cell) > 1e300 else float(cell)
    match = AMOUNT.fullmatch(cell.strip()) if isinstance(cell, str) and len(cell) <= MAX_LABEL_LENGTH else None
    if match is None:
        return None
    # A separator before one or two final digits is the decimal point, and so is the only dot in a number.
    parts = re.fullmatch(r"(.*)[.,](\d\d?)|([^.]*)\.(\d+)|(.*)()", match["digits"])
    whole, fraction = [part for part in parts.groups() if part is not None] if parts else ("0", "")
    return float(f"{re.sub(r'[^0-9-]', '', whole) or 0}.{fraction}0")


def _is_amount(cell: Any) -> bool:
    return isinstance(cell, UnsavedFormula) or _parse_amount(cell) is not None


def _is_text(cell: Any) -> bool:
    return has_value(cell) and not _is_amount(cell)


def _is_code(cell: Any) -> bool:
    """Return whether a cell is one word with a digit in it, as an id usually is."""
    text = format_value(cell).strip()
    return " " not in text and any(map(str.isdigit, text))


def _is_small(block: RecordBlock) -> bool:
    count = len(block.cells)
    return count < MAX_FOOTER_RECORDS and not is_chunk_full(count, sum(map(count_chars, block.cells)))


def _is_short(cells: Cells) -> bool:
    return all(len(cell) <= MAX_LABEL_LENGTH for cell in cells if isinstance(cell, str))


def _cell_at(cells: Cells, index: int) -> Any:
    return cells[index] if index < len(cells) else None


def _shorten_cells(cells: Cells) -> Cells:
    return cells if _is_short(cells) else [cell[:MAX_LABEL_LENGTH] if isinstance(cell, str) else cell for cell in cells]


def _to_labels(cells: Cells) -> list[str]:
    """Return the cells as trimmed text in lower case, without the empty ones at the end."""
    labels = [format_value(cell).strip().casefold() for cell in cells]
    while labels and not labels[-1]:
        labels.pop()
    return labels


def _describe(cells: Cells) -> str:
    text = shorten(", ".join(format_value(cell) for cell in cells if has_value(cell)), 40)
    return "".join(filter(str.isprintable, text))
