"""Reads the status of every current row of a step's journal, which is newer than its output during a run."""

from collections.abc import Iterator
from typing import NamedTuple

from bulkgen.records import AWAITS_STEP
from bulkgen.state.decide import Decision, decide
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_dirty_rows

SELECT_ROWS = f"""
SELECT id, key IS NULL, set_aside = '{AWAITS_STEP}', coalesce(settled, ''), stale
FROM rows LEFT JOIN lines ON row = number WHERE position ORDER BY position
"""


class RowStatus(NamedTuple):
    id: str
    has_key: bool
    # Whether the row is skipped only because an earlier step has no text for it.
    awaits_text: bool
    # For a clean row, this has only the status and whether the text is stale.
    decision: Decision


def list_row_statuses(journal: Journal) -> Iterator[RowStatus]:
    """Yield the current rows in order, under the rules of the last run. Only the dirty ones are decided again."""
    rules = journal.state().last_run.rules
    dirty_rows = load_dirty_rows(journal)
    for row_id, lacks_key, awaits_text, clean_status, stale in journal.db.execute(SELECT_ROWS):
        decision = Decision(clean_status, stale=bool(stale)) if clean_status else decide(next(dirty_rows), rules)
        yield RowStatus(row_id, not lacks_key, bool(awaits_text), decision)


def find_multiplied_ids(journal: Journal, row_id: str, limit: int) -> list[str]:
    """Return the first few ids that `[each]` has made from this one."""
    query = "SELECT id FROM rows WHERE position AND instr(id, ? || '/') = 1 ORDER BY position LIMIT ?"
    return [found for (found,) in journal.db.execute(query, (row_id, limit))]
