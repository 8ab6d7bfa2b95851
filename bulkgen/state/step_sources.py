"""Gives a later step's row the sources that the earlier steps have now, without rendering its request.

The row's history tells which request it had when it last had these sources. `decide` then does the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from bulkgen.records import AWAITS_STEP, DUPLICATE, INVALID, NO_SOURCE, SKIPPED, LastRun, ScannedRow
from bulkgen.state.history import RequestLink, RowHistory, is_rendered, unrendered_hash
from bulkgen.state.importing import save_row
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history
from bulkgen.state.writer import LINK_HASH, mark_dirty
from bulkgen.text import to_json_text


class StepSources(NamedTuple):
    """The part of a row's `source` and `replaced_sources` that comes from the earlier steps of its job."""

    source: str
    replaced_sources: str = ""
    # Whether one of those steps skips the row, and has only kept its text.
    is_skipped: bool = False
    # A row that has this source keeps its request, which prints nothing that has changed since.
    equivalent_source: str = ""


def follow_sources(scanned: ScannedRow, links: list[RequestLink], new: StepSources, last_run: LastRun) -> ScannedRow:
    """Return the row as a scan would find it with these sources, as far as that can be told from its links."""
    if scanned.exclusion == DUPLICATE or (scanned.exclusion == INVALID and not scanned.key):
        return scanned
    if new.source == NO_SOURCE:
        # The hash stays, so that the row's answers can still be passed on if the job's ids change.
        exclusion = SKIPPED if scanned.exclusion == SKIPPED else AWAITS_STEP
        return structs.replace(scanned, exclusion=exclusion, problem="", source=NO_SOURCE, replaced_sources="")

    # If the job's input is the output of another job, that job's sources come first, and only a run updates them.
    count = len(last_run.needed_steps)
    from_input = scanned.source.split()[:-count]
    replaced_in_input = [
        source
        for link in (links if last_run.upstream else ())
        for source in link.source.split()[:-count]
        if source in scanned.replaced_sources
    ]
    row = structs.replace(
        scanned,
        source=" ".join([*from_input, new.source]),
        replaced_sources=" ".join([*dict.fromkeys(replaced_in_input), *new.replaced_sources.split()]),
    )
    if scanned.source in (row.source, new.equivalent_source or None):
        return row

    # The new text may mend an invalid row. One that a list has only just made, and so has no source, stays as it is.
    if row.exclusion != SKIPPED and (scanned.source or not row.exclusion):
        row.exclusion = SKIPPED if new.is_skipped else ""
        row.problem = ""
    made_from = [link for link in links if link.source.endswith(row.source) and _was_wanted(link)]
    current = next((link for link in made_from if link.request_template == last_run.request_template), None)
    if current:
        row.source = current.source
    row.hash = current.hash if current else unrendered_hash(row.source)
    kept_templates = last_run.kept_templates or ()
    row.kept_hashes = " ".join(link.hash for link in made_from if link.request_template in kept_templates)
    return row


def find_stored_rows(journal: Journal, rows: Sequence[ScannedRow]) -> list[RowHistory | None]:
    """Return the history of each of these consecutive rows of an output. A row without a key is found by position."""
    by_key = dict(
        journal.db.execute(
            "SELECT key, number FROM rows WHERE key IN (SELECT value FROM json_each(?))",
            (to_json_text([row.key for row in rows]),),
        )
    )
    by_position = {}
    if not all(row.key for row in rows):
        query = "SELECT position, number FROM rows WHERE key IS NULL AND position BETWEEN ? AND ?"
        by_position = dict(journal.db.execute(query, (rows[0].position, rows[-1].position)))
    numbers = [by_key.get(row.key) if row.key else by_position.get(row.position) for row in rows]
    histories = {history.number: history for history in load_history(journal, list(filter(None, numbers)))}
    return [histories.get(number or 0) for number in numbers]


def save_followed_rows(journal: Journal, rows: dict[int, ScannedRow]) -> None:
    """Store rows, by their numbers, whose sources have changed. As in a run, a row's request gets its source."""
    for number, scanned in rows.items():
        if scanned.position:
            save_row(journal, number, scanned)
        if scanned.source != NO_SOURCE:
            statement = f"UPDATE links SET source = ? WHERE row = ? AND {LINK_HASH} = ?"
            journal.db.execute(statement, (scanned.source, number, scanned.hash))
    if rows:
        mark_dirty(journal, rows=f"SELECT value FROM json_each('{to_json_text(list(rows))}')")


def _was_wanted(link: RequestLink) -> bool:
    """Return whether a run has had this request for the row. Only then is the link's source that of the request."""
    return is_rendered(link.hash) and not link.has_pending_preview
