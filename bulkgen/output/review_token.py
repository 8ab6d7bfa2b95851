"""The token that ties a line of a review sheet to its row and to the text that the editor saw."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from bulkgen.records import LastRun, digest
from bulkgen.state.history import RowHistory, find_editor_rejection, list_edits
from bulkgen.state.journal import Journal

# A token starts with letters, so that no spreadsheet takes it for a number.
TOKEN_PATTERN = re.compile(
    r"seen-([0-9a-f]{6})-([0-9a-f]{14})-([0-9a-f]{12})-([0-9a-f]{10})-([0-9a-f]{4})-([0-9a-f]{4})"
)
# This takes the place of the request hash for a row that could not be rendered.
NO_REQUEST = "0" * 10


class ReviewToken(NamedTuple):
    """The value of a sheet's `seen` column.

    It consists of hashes and not of the journal's numbers, so it stays valid if the journal is lost. Editors hold
    sheets from earlier releases, so neither the order of the fields nor the way they are computed can change.
    """

    output_hash: str
    row_hash: str
    text_hash: str
    # This is the start of the hash of the request whose inputs the sheet shows.
    request_prefix: str
    # These two change with each edit of the row and with each rejection, which reveals an outdated line.
    edit_hash: str
    rejection_hash: str

    @classmethod
    def parse(cls, cell: str) -> "ReviewToken | None":
        match = TOKEN_PATTERN.search(cell.lower())
        return cls(*match.groups()) if match else None

    def __str__(self) -> str:
        return "-".join(["seen", *self])

    @property
    def line_hash(self) -> str:
        """A hash that is stored with a decision, so that the line is recognised if it is applied again."""
        return digest([self.text_hash, self.request_prefix, self.edit_hash, self.rejection_hash])[:8]


def hash_output_identity(last_run: LastRun, output: str) -> str:
    """Return the hash that identifies an output in tokens. An output from format 1 has no id, so its name is used."""
    return digest(last_run.output_id or PurePosixPath(output).name)[:6]


def hash_row_key(key: str) -> str:
    return digest(key)[:14]


def hash_latest_edit(journal: Journal, row: RowHistory) -> str:
    # An edit is stored as an attempt, whose `completion_id` identifies the sheet line that it came from.
    line_hash = next((journal.attempt(edit.attempt).completion_id for _, edit in list_edits(row)[-1:]), None)
    return digest(line_hash)[:4]


def hash_latest_rejection(row: RowHistory) -> str:
    rejection = find_editor_rejection(row, row.links)
    return digest(rejection.code if rejection else None)[:4]
