"""Writes the output again after `apply`, `undo` or `fill`, from the journal and the last output alone."""

import operator
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING

from bulkgen.commands.session import Session, beside
from bulkgen.events import Supervisor
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import listed_ids
from bulkgen.output.carried import CarriedByOutput
from bulkgen.output.edition import Edition, Places
from bulkgen.output.parquet import optional_columns
from bulkgen.output.publish import publish
from bulkgen.prompts.request import Recipe

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema


def last_recipe(journal: Journal) -> Recipe:
    return journal.recipes().get(journal.memory().last_run.recipe or "") or Recipe()


def last_schema(journal: Journal) -> "Schema | None":
    if (document := last_recipe(journal).schema) is None:
        return None
    from bulkgen.answers.schema import Schema  # its validator is slow to load

    return Schema(document)


def republish(session: Session, supervisor: Supervisor, *, may_settle: bool = True) -> None:
    journal, files, manifest = session.journal, session.files, session.require_output()
    if not (memory := journal.memory()).is_amended:
        return
    carry = CarriedByOutput(session.published, manifest)
    if any(starmap(operator.ne, zip_longest(listed_ids(journal), (row_id for row_id, _ in carry.rows(()))))):
        supervisor.observer.warn(
            f"The last run was cut off before it wrote its rows. This is kept in {files.journal}, "
            "and reaches the output with the next run."
        )
        return
    edition = Edition(
        Places(beside(files.output, manifest.input), files.output, files.journal),
        carry,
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
