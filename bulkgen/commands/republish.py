"""Writes the output again after `apply`, `undo` or `fill`, from the journal and the last output alone."""

from itertools import zip_longest

from bulkgen.commands.files import beside
from bulkgen.commands.session import Session
from bulkgen.output.parquet import CarriedByOutput, optional_columns, read_listing
from bulkgen.output.tables import JobPaths, OutputSpec
from bulkgen.output.writer import write_output
from bulkgen.records import RequestTemplate
from bulkgen.runtime import RunContext
from bulkgen.state.journal import Journal
from bulkgen.state.queries import listing
from bulkgen.validation.schema import Schema


def last_schema(journal: Journal) -> Schema | None:
    if (document := (journal.last_request_template() or RequestTemplate()).schema) is None:
        return None
    return Schema(document)


def republish(session: Session, context: RunContext, *, may_settle: bool = True) -> None:
    journal, files, manifest = session.journal, session.files, session.require_output()
    if not (job_state := journal.state()).is_amended:
        return
    # The input's columns come from the last output, so its lines must be for the very same requests.
    if any(ours != line for ours, line in zip_longest(listing(journal), read_listing(session.output_path))):
        context.observer.warn(
            f"The last run was cut off before it wrote its rows. This is kept in {files.journal}, "
            "and reaches the output with the next run."
        )
        return
    spec = OutputSpec(
        JobPaths(beside(files.output, manifest.input), files.output, files.journal),
        CarriedByOutput(session.output_path, manifest),
        last_schema(journal),
        optional_columns(
            job_state.last_run.rules.review,
            dedupe="shared_with" in manifest.optional,
            has_endpoints=bool(job_state.last_run.endpoints),
            has_logprobs="token_logprobs" in manifest.optional,
        ),
        has_ids=manifest.has_ids,
    )
    write_output(spec, session.storage, session.output_path, context.interrupts.watch_on_upload(), is_final=may_settle)
