"""Shares the records of filled cells between the steps of a job.

Any step may print a cell that any other has filled, and steps may be added or removed. So each step's journal and
output have a copy of all the records, which that step's runs keep up to date with what the input holds. The copies are
merged into a temporary journal, where each cell has one record and the key is the base id, and copied back from there.
"""

import heapq
import uuid
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from bulkgen.io.chunks import chunk_by_count
from bulkgen.records import FilledCell, FilledVersion, Shape
from bulkgen.state.database import open_temporary
from bulkgen.state.filled import FilledCells, decode_cells
from bulkgen.state.journal import Journal
from bulkgen.state.writer import flag_unwritten_changes, mark_dirty
from bulkgen.text import encode_json

# The records of a base id that has no row in a step have a key that starts with this, so that it is no row's key.
NO_ROW_PREFIX = "\x1f"
BASE_IDS_PER_CHUNK = 256


class _StoredRecords(NamedTuple):
    """One row of a step's table of filled cells."""

    base_id: str
    key: str
    encoded: bytes
    step: str
    version: int


class _Copy(NamedTuple):
    """One step's record of a cell."""

    cell: FilledCell
    step: str
    version: int


def align_records(journals: Mapping[str, Journal], *, may_write: bool) -> None:
    """Give every step the records of all steps, unless it has them. Without `may_write`, only this connection does."""
    if not any(journal.scalar("SELECT 1 FROM filled LIMIT 1") for journal in journals.values()):
        return
    names = {journal.state().last_run.filled_version.name for journal in journals.values()}
    if len(names) == 1 and "" not in names:
        return
    with open_temporary() as merged:
        merge_records(journals, merged)
        if may_write:
            copy_records(merged, journals)
        else:
            for journal in journals.values():
                _shadow_records(merged, journal)


def merge_records(journals: Mapping[str, Journal], merged: Journal) -> None:
    """Merge the steps' records into an empty journal."""
    stored = heapq.merge(*(_read_records(*item) for item in journals.items()), key=attrgetter("base_id"))
    with merged.transaction():
        for base_id, records in groupby(stored, attrgetter("base_id")):
            copies: dict[tuple[str, int], list[_Copy]] = {}
            for copy in _list_copies(records):
                copies.setdefault((copy.cell.column, copy.cell.index), []).append(copy)
            cells = [_merge_copies(copies[place]) for place in sorted(copies)]
            merged.db.execute("INSERT INTO filled VALUES (?1, ?1, ?2)", (base_id, encode_json(cells)))


def copy_records(merged: Journal, journals: Mapping[str, Journal]) -> None:
    """Replace each step's records with the merged ones. The steps' outputs then have to be written again."""
    number = max(journal.state().last_run.filled_version.number for journal in journals.values())
    version = FilledVersion(number + 1, uuid.uuid4().hex)
    for step, journal in journals.items():
        records = (
            (base_id, [structs.replace(cell, is_copy=_find_owner(cell) != step) for cell in decode_cells(encoded)])
            for base_id, encoded in merged.db.execute("SELECT product, cells FROM filled")
        )
        with journal.update_state() as job_state:
            _store_records(journal, step, records)
            job_state.last_run.filled_version = version
            mark_dirty(journal)
            if job_state.output_versions.names:
                flag_unwritten_changes(journal)


def attach_records(journal: Journal, step: str) -> None:
    """Move the records that belong to no current row of a step to one that has their base id.

    The output saves only the records of its rows, and a step may have got its records before its rows.
    """
    query = "SELECT DISTINCT product FROM filled LEFT JOIN rows USING (key) WHERE coalesce(position, 0) = 0"
    journal.db.execute(f"CREATE TEMP TABLE detached_fills AS {query}")
    filled_cells = FilledCells(journal)
    records = (
        (base_id, list(chain(*filled_cells.for_base_id(base_id).values())))
        for (base_id,) in journal.db.execute("SELECT product FROM detached_fills")
    )
    _store_records(journal, step, records)
    journal.db.execute("DROP TABLE detached_fills")


def _read_records(step: str, journal: Journal) -> Iterator[_StoredRecords]:
    version = journal.state().last_run.filled_version.number
    # A restore can leave an older record of a cell under another key, so the newest comes first.
    for base_id, key, encoded in journal.db.execute("SELECT product, key, cells FROM filled ORDER BY 1, rowid DESC"):
        yield _StoredRecords(base_id, key, encoded, step, version)


def _list_copies(records: Iterable[_StoredRecords]) -> Iterator[_Copy]:
    for record in records:
        for cell in decode_cells(record.encoded):
            if not cell.is_copy and record.step not in cell.step_texts:
                # The cell was filled by a single job whose output the step has taken over, or under another name.
                cell.step_texts = {record.step: (record.key, "")}
            yield _Copy(cell, record.step, record.version)


def _merge_copies(copies: list[_Copy]) -> FilledCell:
    """Return the newest record of a cell, with what only the others know. The step that wrote its text knows most."""
    best = max(copies, key=lambda copy: (copy.version, not copy.cell.is_copy, bool(copy.cell.content_hash)))
    cell = best.cell
    for other, step, version in copies:
        cell.ever_held_generated_text = cell.ever_held_generated_text or other.ever_held_generated_text
        if version == best.version and step in cell.step_texts:
            # A change is still to be answered while any step that the text is made from has not been run on it.
            has_change = other.has_unplanned_change or other.original != cell.original
            cell.has_unplanned_change = cell.has_unplanned_change or has_change
        for text_hash in other.text_hashes:
            if text_hash not in cell.text_hashes:
                cell.text_hashes = [*cell.text_hashes, text_hash]
                if (original := other.replaced.get(text_hash, other.original)) != cell.original:
                    cell.replaced = cell.replaced | {text_hash: original}
    cell.is_copy = False
    return cell


def _find_owner(cell: FilledCell) -> str:
    """Return the last step that a cell's text was made from."""
    return next(reversed(cell.step_texts), "")


def _store_records(journal: Journal, step: str, records: Iterable[tuple[str, list[FilledCell]]]) -> None:
    """Store the records of these base ids, each under the row that its text was made from, or else the first row."""
    db = journal.db
    suffix_count = len((journal.state().last_run.shape or Shape()).each)
    for chunk in chunk_by_count(records, BASE_IDS_PER_CHUNK):
        changed_rows: list[int] = []
        for base_id, cells in chunk:
            rows = _find_rows(journal, base_id, suffix_count)
            first_key = next(iter(rows), NO_ROW_PREFIX + base_id)
            cells_by_key: dict[str, list[FilledCell]] = {}
            for cell in cells:
                row_id, _ = cell.step_texts.get(step, ("", ""))
                cells_by_key.setdefault(row_id if row_id in rows else first_key, []).append(cell)
            encoded = {key: encode_json(row_cells) for key, row_cells in cells_by_key.items()}
            if encoded != dict(db.execute("SELECT key, cells FROM filled WHERE product = ?", (base_id,))):
                db.execute("DELETE FROM filled WHERE product = ?", (base_id,))
                db.executemany("INSERT INTO filled VALUES (?, ?, ?)", [(key, base_id, encoded[key]) for key in encoded])
                changed_rows += rows.values()
        if changed_rows:
            mark_dirty(journal, rows=", ".join(map(str, changed_rows)))


def _find_rows(journal: Journal, base_id: str, suffix_count: int) -> dict[str, int]:
    """Return the numbers of the current rows that have this base id, by key and in order."""
    # The keys that start with "a/" sort from there up to "a0". They include those of a base id such as "a/b".
    query = """SELECT key, number FROM rows LEFT JOIN filled USING (key)
        WHERE (key = ?1 OR key > ?1 || '/' AND key < ?1 || '0') AND position AND coalesce(product, ?1) = ?1
        ORDER BY position"""
    rows = journal.db.execute(query, (base_id,))
    return {key: number for key, number in rows if key.count("/", len(base_id)) <= suffix_count}


def _shadow_records(merged: Journal, journal: Journal) -> None:
    """Put the merged records in a temporary table, which SQLite then reads in place of the journal's."""
    journal.db.execute("CREATE TEMP TABLE filled (key TEXT PRIMARY KEY, product TEXT, cells BLOB)")
    journal.db.execute("CREATE INDEX temp.filled_by_product ON filled (product)")
    with journal.snapshot():
        journal.db.executemany("INSERT INTO temp.filled VALUES (?, ?, ?)", merged.db.execute("SELECT * FROM filled"))
