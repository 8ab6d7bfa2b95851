"""The token in a sheet's `seen` column. It is made of digests, so it holds when the journal is lost."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from bulkgen.facts.editorial import edits_of, latest_veto
from bulkgen.facts.row import Facts
from bulkgen.journal.journal import Journal
from bulkgen.journal.memory import LastRun
from bulkgen.prompts.request import digest

# It starts with letters, so that no spreadsheet takes it for a number.
TOKEN = re.compile(r"seen-([0-9a-f]{6})-([0-9a-f]{14})-([0-9a-f]{12})-([0-9a-f]{10})-([0-9a-f]{4})-([0-9a-f]{4})")
NO_REQUEST = "0" * 10


class Seen(NamedTuple):
    output: str
    row: str
    text: str
    # The start of the hash of the request whose inputs were shown.
    request: str
    # These two change with each edit, and with each rejection.
    edit: str
    veto: str

    @classmethod
    def read(cls, cell: str) -> "Seen | None":
        found = TOKEN.search(cell.lower())
        return cls(*found.groups()) if found else None

    @classmethod
    def of(cls, journal: Journal, row: Facts, output: str, text: str) -> "Seen":
        edit = next((journal.attempt(edit.attempt).completion_id for _, edit in edits_of(row)[-1:]), None)
        veto = latest_veto(row, row.links)
        request = row.entry.hash[:10] or NO_REQUEST
        return cls(output, row_mark(row.entry.key), text, request, digest(edit)[:4], digest(veto and veto.code)[:4])

    def __str__(self) -> str:
        return "-".join(["seen", *self])

    @property
    def source(self) -> str:
        """Kept with the decision that was made on this line."""
        return digest([self.text, self.request, self.edit, self.veto])[:8]


def row_mark(key: str) -> str:
    return digest(key)[:14]


def output_mark(last_run: LastRun, output: str) -> str:
    """An output that began in format 1 has no tag, and goes by its name."""
    return digest(last_run.tag or PurePosixPath(output).name)[:6]
