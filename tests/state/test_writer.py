"""`mark_dirty` invalidates the cached results that a write affects, and no others."""

import pytest

from bulkgen.state.database import open_temporary
from bulkgen.state.writer import mark_dirty


@pytest.fixture
def journal():
    """Yield an up-to-date journal with three clean rows. Rows 1 and 2 share request 10, and row 3 has request 20."""
    with open_temporary() as journal:
        for row, request in [(1, 10), (2, 10), (3, 20)]:
            journal.db.execute("INSERT INTO lines (row, settled) VALUES (?, 'ok')", (row,))
            journal.db.execute("INSERT INTO links (row, request) VALUES (?, ?)", (row, request))
        with journal.update_state() as job_state:
            job_state.job_and_input_fingerprint = "fingerprint"
        yield journal


def list_clean_rows(journal):
    return [row for (row,) in journal.db.execute("SELECT row FROM lines WHERE settled != '' ORDER BY row")]


@pytest.mark.parametrize(
    ("changed", "still_clean"), [({}, [1, 2, 3]), ({"rows": "SELECT 1"}, [2, 3]), ({"requests": "SELECT 10"}, [3])]
)
def test_the_affected_rows_become_dirty_and_the_output_is_no_longer_up_to_date(journal, changed, still_clean):
    mark_dirty(journal, **changed)
    assert list_clean_rows(journal) == still_clean
    assert journal.state().job_and_input_fingerprint is None


def test_an_enclosing_update_of_the_state_does_not_undo_the_invalidation(journal):
    with journal.update_state() as job_state:
        job_state.job_fingerprint = "new"
        mark_dirty(journal)
    saved = journal.state()
    assert (saved.job_fingerprint, saved.job_and_input_fingerprint) == ("new", None)
