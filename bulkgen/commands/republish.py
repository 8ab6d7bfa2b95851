"""Writes the output again after `apply`, `undo` or `fill`, from the journal and the last output alone."""

from itertools import zip_longest
from typing import TYPE_CHECKING

from bulkgen.commands.files import beside
from bulkgen.commands.session import Session
from bulkgen.events import Supervisor
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import listing
from bulkgen.output.carried import CarriedByOutput
from bulkgen.output.edition import Edition, Places
from bulkgen.output.parquet import optional_columns, read_listing
from bulkgen.output.publish import publish
from bulkgen.prompts.request import Recipe

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema


def last_schema(journal: Journal) -> "Schema | None":
    if (document := (journal.last_recipe() or Recipe()).schema) is None:
        return None
    from bulkgen.answers.schema import Schema  # its validator is slow to load

    return Schema(document)


def republish(session: Session, supervisor: Supervisor, *, may_settle: bool = True) -> None:
    journal, files, manifest = session.journal, session.files, session.require_output()
    if not (memory := journal.memory()).is_amended:
        return
    # The input's columns come from the last output, so its lines must be for the very same requests.
    if any(ours != line for ours, line in zip_longest(listing(journal), read_listing(session.published))):
        supervisor.observer.warn(
            f"The last run was cut off before it wrote its rows. This is kept in {files.journal}, "
            "and reaches the output with the next run."
        )
        return
    edition = Edition(
        Places(beside(files.output, manifest.input), files.output, files.journal),
        CarriedByOutput(session.published, manifest),
        last_schema(journal),
        optional_columns(
            memory.last_run.rules.review,
            dedupe="shared_with" in manifest.optional,
            has_endpoints=bool(memory.last_run.endpoints),
            has_logprobs="token_logprobs" in manifest.optional,
        ),
        has_ids=manifest.has_ids,
    )
    publish(edition, session.place, session.published, supervisor.interrupts.watch_on_upload(), is_final=may_settle)
