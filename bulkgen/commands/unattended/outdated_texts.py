"""Finds the rows whose text in the shop is outdated, so that a run can name those that its import file leaves out."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from bulkgen.commands.support.session import Session
from bulkgen.errors import BulkgenError
from bulkgen.io.arrow import python_rows
from bulkgen.output.chain import hash_text
from bulkgen.output.parquet import read_tables
from bulkgen.records import STATE_COLUMN, FilledCell, decode_row_state
from bulkgen.state.cell_hashes import hash_cell
from bulkgen.state.filled import FilledCells, find_last_text
from bulkgen.state.queries import has_current_base_id
from bulkgen.text import format_count


def list_outdated(sessions: Iterable[Session]) -> list[str]:
    """Return the base ids that were last filled from a text which the output no longer has."""
    base_ids: dict[str, None] = {}
    for session in sessions:
        # The run reports an output that cannot be read.
        with suppress(BulkgenError, OSError):
            if session.output_path.exists() and FilledCells(session.journal).has_any:
                base_ids.update(dict.fromkeys(_read_outdated(session)))
    return list(base_ids)


def describe_outdated(count: int) -> str:
    """Return the start of a sentence about this many outdated rows."""
    return f"The shop may still show a withdrawn or corrected text for {format_count(count, 'row')}"


def select_removed(sessions: list[Session], base_ids: list[str]) -> list[str]:
    """Return those of the base ids that have left the input."""
    return [
        base_id
        for base_id in base_ids
        if not any(has_current_base_id(session.journal, base_id) for session in sessions)
    ]


def _read_outdated(session: Session) -> Iterator[str]:
    for table in read_tables(session.output_path, ["content", STATE_COLUMN]):
        for content, state in python_rows(table):
            base_id, cells = decode_row_state(state).filled or ("", [])
            cells = [cell for cell in cells if _has_generated_text(cell)]
            # One current cell is enough, because a column that has left `[fill]` keeps its record.
            if cells and (content is None or not any(_is_made_from(cell, content) for cell in cells)):
                yield base_id


def _has_generated_text(cell: FilledCell) -> bool:
    """Return whether `fill` last gave the cell a text from this output, and nobody has edited that in the shop."""
    return bool(cell.content_hash) and not cell.is_copy and not (cell.is_overwritten and cell.ever_held_generated_text)


def _is_made_from(cell: FilledCell, content: str) -> bool:
    if not cell.step_texts:
        return cell.content_hash == hash_cell(content)
    _, text_hash = find_last_text(cell.step_texts)
    return text_hash in ("", hash_text(content, None))
