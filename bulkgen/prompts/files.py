"""Reads the files that templates use: included templates, and the tables of `[data]`.

Their contents are kept in the job's `RequestTemplate`, so a row can be rendered again after the files have changed.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import BLANK, UnsavedFormula, convert_cell, convert_value, normalize_value
from bulkgen.io.chunks import ReadNotes, ReadOptions
from bulkgen.io.columns import RowView
from bulkgen.io.formats import detect_format, read_chunks
from bulkgen.io.spellings import has_decimal_commas, mark_if_ambiguous
from bulkgen.io.storage import require_file
from bulkgen.records import DataTable, RequestTemplate
from bulkgen.text import encode_json

# The sizes are limited because the contents are stored in the journal and in the output.
MAX_INCLUDED_BYTES = 8 << 20
MAX_DATA_BYTES = 8 << 20


class TemplateFiles:
    """Gives templates their included files and data tables.

    A file comes from the request template if that already holds it. Otherwise it is read from under `folder`, never
    from outside it, and is added to the request template.
    """

    def __init__(self, request_template: RequestTemplate, folder: Path) -> None:
        self._files = request_template.files
        self._folder = folder.resolve()
        self._included_bytes = 0
        self.tables = {name: _convert_table(table) for name, table in request_template.data.items()}

    def read(self, name: str) -> str | None:
        """Return the text of an included file, or None if it does not exist. Raise RowError if it cannot be used."""
        if name in self._files:
            return self._files[name]
        try:
            path = (self._folder / name).resolve()
            if not path.is_relative_to(self._folder):
                raise RowError(f'"{name}" lies outside {self._folder}, and only files under that can be included')
            if not path.is_file():
                return None
            if self._included_bytes + path.stat().st_size > MAX_INCLUDED_BYTES:
                raise RowError(f'with "{name}", included files are above the limit of {MAX_INCLUDED_BYTES >> 20} MB')
            text = path.read_text("utf-8-sig")
        except UnicodeError:
            raise RowError(f'"{name}" is not UTF-8 text. Save it with that encoding') from None
        except (OSError, ValueError, RuntimeError) as error:
            raise RowError(f'"{name}" cannot be read ({error})') from None
        self._files[name] = text
        self._included_bytes += len(text)
        return text


def read_data_table(name: str, path: Path) -> DataTable:
    """Read one table of `[data]` into memory. Raise JobError if it has a bad row or is too large."""
    if not path.is_dir():
        require_file(path, f"file of [data] {name},")
    file_format = detect_format(path)
    rows = []
    size = 0
    for chunk in read_chunks(path, ReadOptions(keeps_footers=True)):
        if chunk.problems:
            line, problem = min(chunk.problems.items())
            raise JobError(f"{path}, {file_format.row_noun.lower()} {line}: {problem}.")
        for line, row in zip(chunk.line_numbers, chunk.rows, strict=True):
            if formula := next((cell for cell in row.values() if isinstance(cell, UnsavedFormula)), None):
                raise JobError(f"{path}, row {line}: {formula.problem}.")
        chunk_rows = normalize_value(chunk.rows)
        rows += chunk_rows
        size += len(encode_json(chunk_rows))
        if size > MAX_DATA_BYTES:
            raise JobError(f"{path} is above the limit of {MAX_DATA_BYTES >> 20} MB for a table of [data].")
    return DataTable(rows, is_text=file_format.convert is convert_cell)


def find_table_warnings(name: str, path: Path, table: DataTable) -> list[str]:
    """Return warnings about a table of `[data]` that may not hold what its templates expect."""
    notes = ReadNotes()
    if table.is_text:
        with suppress(JobError):  # An input may not have a second header, but a table for reference may.
            deque(read_chunks(path, ReadOptions(notes=notes)), maxlen=0)
    warnings = []
    if notes.left_out_count:
        warnings.append(f"[data] {name} has rows that look like totals, headers or footers: {notes.left_out}.")
    if notes.unread_sheets and all(len(row) <= 1 for row in table.rows):
        warnings.append(
            f"[data] {name} is the first sheet of {path.name}, which has only one column. "
            f'If the table is on "{notes.unread_sheets[0]}", move that sheet to the front.'
        )
    return warnings


def select_named_tables(tables: Mapping[str, DataTable], templates: Sequence[str]) -> dict[str, DataTable]:
    """Return the tables that any of these templates may read, because it holds their name."""
    return {name: table for name, table in tables.items() if any(name in text for text in templates)}


def _convert_table(table: DataTable) -> list[RowView]:
    """Convert every cell in advance, because a template may loop over the table for each row of the input."""
    convert = convert_cell if table.is_text else convert_value
    rows = table.rows
    if table.is_text and has_decimal_commas(row.values() for row in rows):
        rows = [{name: mark_if_ambiguous(cell) for name, cell in row.items()} for row in rows]
    return [RowView({name: convert(cell) for name, cell in row.items()}, _none_to_blank) for row in rows]


def _none_to_blank(value: Any) -> Any:
    return BLANK if value is None else value
