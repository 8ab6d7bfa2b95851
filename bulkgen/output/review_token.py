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
# On a line that the page has saved, the token is followed by the ids of the saves that changed the line, oldest first.
SAVES_PATTERN = re.compile(TOKEN_PATTERN.pattern + r" saves((?:-[0-9a-f]{8})+)")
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

    def identify_line(self, file_id: str) -> str:
        """Return the id of this row's line in a save or a file. It is stored, and differs between rows and steps."""
        return digest([self.output_hash, self.row_hash, file_id])[:12]


def parse_saves(cell: str) -> tuple[str, ...]:
    """Return the ids that a line has had in the page's saves, oldest first. A line of a sheet has none."""
    match = SAVES_PATTERN.search(cell.lower())
    if match is None:
        return ()
    *fields, save_ids = match.groups()
    token = ReviewToken(*fields)
    return tuple(token.identify_line(save_id) for save_id in save_ids.split("-")[1:])


def find_edit_source(journal: Journal, row: RowHistory) -> str | None:
    """Return what identifies the line that the row's latest edit came from, or None if it has no edit."""
    # An edit is stored as an attempt, with its source as the `completion_id`.
    return next((journal.attempt(edit.attempt).completion_id for _, edit in list_edits(row)[-1:]), None)


def hash_output_identity(last_run: LastRun, output: str) -> str:
    """Return the hash that identifies an output in tokens. An output from format 1 has no id, so its name is used."""
    return digest(last_run.output_id or PurePosixPath(output).name)[:6]


def hash_row_key(key: str) -> str:
    return digest(key)[:14]


def hash_latest_edit(journal: Journal, row: RowHistory) -> str:
    return hash_edit_source(find_edit_source(journal, row))


def hash_edit_source(source: str | None) -> str:
    return digest(source)[:4]


def hash_latest_rejection(row: RowHistory) -> str:
    rejection = find_editor_rejection(row, row.links)
    return digest(rejection.code if rejection else None)[:4]
