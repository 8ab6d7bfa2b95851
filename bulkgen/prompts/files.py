"""What templates may draw on besides the row: included files, and the tables of `[data]`. A recipe holds both."""

from pathlib import Path
from typing import Any

from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import BLANK, plain, typed_cell, typed_value
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.columns import RowView
from bulkgen.io.formats import format_of, read_chunks
from bulkgen.io.storage import require_file
from bulkgen.records import DataTable, RequestTemplate
from bulkgen.text import encode_json

# These are stored with the job, in the journal and in the output.
MAX_INCLUDED_BYTES = 8 << 20
MAX_DATA_BYTES = 8 << 20


class Library:
    """It reads no file outside `folder`, and none that the recipe already holds."""

    def __init__(self, request_template: RequestTemplate, folder: Path) -> None:
        self._files, self._folder = request_template.files, folder.resolve()
        self._included_bytes = 0
        self.tables = {name: _as_seen(table) for name, table in request_template.data.items()}

    def text_of(self, name: str) -> str | None:
        """None if there is no such file. Raises RowError."""
        if name not in self._files:
            try:
                path = (self._folder / name).resolve()
                if not path.is_relative_to(self._folder):
                    raise RowError(f'"{name}" lies outside {self._folder}, and only files under that can be included')
                if not path.is_file():
                    return None
                if self._included_bytes + path.stat().st_size > MAX_INCLUDED_BYTES:
                    raise RowError(
                        f'with "{name}", included files are above the limit of {MAX_INCLUDED_BYTES >> 20} MB'
                    )
                self._files[name] = path.read_text("utf-8-sig")
                self._included_bytes += len(self._files[name])
            except UnicodeError:
                raise RowError(f'"{name}" is not UTF-8 text. Save it with that encoding') from None
            except (OSError, ValueError, RuntimeError) as error:
                raise RowError(f'"{name}" cannot be read ({error})') from None
        return self._files[name]


def read_data_table(name: str, path: Path) -> DataTable:
    if not path.is_dir():
        require_file(path, f"file of [data] {name},")
    rows, size, kind = [], 0, format_of(path)
    for batch in read_chunks(path, ReadOptions()):
        if batch.problems:
            line, problem = min(batch.problems.items())
            raise JobError(f"{path}, {kind.place.lower()} {line}: {problem}.")
        rows += (more := plain(batch.rows))
        if (size := size + len(encode_json(more))) > MAX_DATA_BYTES:
            raise JobError(f"{path} is above the limit of {MAX_DATA_BYTES >> 20} MB for a table of [data].")
    return DataTable(rows, is_text=kind.convert is typed_cell)


def _as_seen(table: DataTable) -> list[RowView]:
    """Cells are converted once, since a template may loop over the table for every row."""
    convert = typed_cell if table.is_text else typed_value
    return [RowView({name: convert(cell) for name, cell in row.items()}, _or_blank) for row in table.rows]


def _or_blank(value: Any) -> Any:
    return BLANK if value is None else value
