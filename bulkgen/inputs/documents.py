"""Documents, of which each is one row."""

from collections.abc import Iterator
from pathlib import Path

from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG, Batch, Layout, RowBatch, batch_sized
from bulkgen.inputs.lines import ENCODING_ADVICE, opened_text
from bulkgen.text import Json, mend

DOCUMENT_SUFFIXES = (".md", ".markdown", ".txt", ".html", ".htm")


def read_documents(folder: Path, files: list[Path], layout: Layout) -> Iterator[Batch]:
    read = ((number, *_document(folder, file, layout)) for number, file in enumerate(files, 1))
    for group in batch_sized(read, lambda each: len(each[1]["text"] or "")):
        problems = {number: problem for number, _, problem in group if problem}
        yield RowBatch([number for number, _, _ in group], [row for _, row, _ in group], problems)


def _document(folder: Path, file: Path, layout: Layout) -> tuple[Json, str]:
    """With why it cannot be used, if it cannot."""
    name = mend(file.relative_to(folder).as_posix())
    row: Json = {"id": name, "path": name, "text": None}
    try:
        with opened_text(file, layout.encoding, "strict") as opened:
            text = opened.read(MAX_ROW_BYTES + 1).removeprefix("\ufeff")
    except UnicodeError:
        return row, f"{name} is not in the expected encoding. {ENCODING_ADVICE}"
    return (row, TOO_LONG) if len(text) > MAX_ROW_BYTES else (row | {"text": text}, "")
