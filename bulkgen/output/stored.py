"""What an output keeps, in its private column and its metadata, so that it alone is enough to resume."""

import msgspec
from msgspec import Struct

from bulkgen.facts.batch import BatchLine, SentBatch
from bulkgen.facts.filled import FilledCell
from bulkgen.journal.memory import LastRun
from bulkgen.money.books import Books
from bulkgen.prompts.request import Recipe
from bulkgen.text import Json

# A row's fate in the private column is one of these, or why it is set aside. These words are stored.
DONE, KEPT, FAILED, SEND = "done", "kept", "failed", "send"


class KeptText(Struct, array_like=True, omit_defaults=True):
    """A text that a person's decision rests on, or that waits for one."""

    hash: str
    recipe: str
    # The line's column that holds it, unless `text` does.
    column: str = ""
    # As in the verdict on it.
    says: str = ""
    note: str = ""
    code: str = ""
    finish_reason: str | None = None
    is_edit: bool = False
    text: str | None = None
    # What the check has against it.
    problem: str = ""
    substituted: bool = False
    tool_calls: list[Json] | None = None
    is_held: bool = False
    # For an edit, a mark of the sheet's line that it came from.
    source: str | None = None


class KeptDecisions(Struct, array_like=True, omit_defaults=True):
    # Oldest first.
    texts: list[KeptText]
    # The request whose attempts the line reports, where that is not the row's own.
    billed_hash: str | None = None
    # As in `Decision`.
    has_veto: bool = False
    is_undone: bool = False


class RowState(Struct, array_like=True, omit_defaults=True, gc=False):
    """The private column. A stored format: add fields only at the end, with defaults."""

    fate: str
    hash: str | None = None
    recipe: str | None = None
    # None where the key is the id, and "" for a row that has none.
    key: str | None = None
    # What a standing failure was judged by.
    rules: str | None = None
    # The request that `content` answers, on a row that has no good answer of its own.
    content_hash: str | None = None
    content_recipe: str | None = None
    # `content` came from another model than was asked for.
    substituted: bool = False
    decisions: KeptDecisions | None = None
    # The product that `fill` has written this row's text for, and into which cells.
    filled: tuple[str, list[FilledCell]] | None = None
    # Its requests in open batches, each by its hash.
    batched: list[tuple[str, BatchLine]] | None = None


decode_state = msgspec.json.Decoder(RowState).decode


class Manifest(Struct):
    """The output's file metadata."""

    format: int
    publication: str
    # Both are relative to the output's folder.
    input: str
    journal: str
    has_ids: bool
    books: Books
    recipes: dict[str, Recipe]
    # Input column to output column.
    carried: dict[str, str]
    memory: LastRun
    # Those of OPTIONAL_COLUMNS that it has.
    optional: list[str] = []
    batches: list[SentBatch] = []
    # Lines of those whose rows have left, each with its row's key and its request's hash.
    unlisted_lines: list[tuple[str, str, BatchLine]] = []
