"""Write the joined output of a job with steps, and read its rows from the steps' outputs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bulkgen.commands.steps.support.former import FormerSpend, find_former_spend
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.support.session import Session
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import RunError
from bulkgen.io.permissions import read_permissions
from bulkgen.io.storage import is_remote
from bulkgen.output.checksum import PLACEHOLDER_METADATA, read_verified_checksum, write_checksum
from bulkgen.output.joined import JoinedRows, StepOutput
from bulkgen.output.parquet import JOINED_METADATA_KEY, read_joined_manifest, write_parquet
from bulkgen.output.withdrawals import require_decisions_written
from bulkgen.output.writer import back_up_modified_output, relative_to_output
from bulkgen.records import OUTPUT_FORMAT, JoinedCounts, JoinedManifest, JoinedStep
from bulkgen.state.counts import RowCounts
from bulkgen.state.database import open_temporary
from bulkgen.text import to_json_text


def write_joined_output(sessions: StepSessions) -> RowCounts:
    """Bring the joined output up to date with the steps' outputs, and return the counts of its rows.

    The caller holds the lock, and has reloaded each output that it has written. Nothing is written while no step has
    an output.
    """
    output = sessions.files.output
    outputs = list_step_outputs(sessions)
    if not any(step.manifest for step in outputs):
        return to_row_counts(JoinedCounts())
    steps = [
        JoinedStep(
            step.name,
            relative_to_output(sessions.steps[step.name].files.output, output),
            step.dimensions,
            step.manifest.version if step.manifest else "",
        )
        for step in outputs
    ]
    former = find_former_spend(sessions)
    if sessions.output_path.exists():
        previous = read_joined_manifest(sessions.output_path)
        if previous is None or not read_verified_checksum(sessions.output_path):
            backup = back_up_modified_output(sessions.output_path, output)
            sessions.context.observer.warn(
                f"{output} was changed or damaged, and is written anew. The earlier file is kept as {backup}."
            )
        elif (previous.name, previous.steps, previous.former_spend) == (Path(output).name, steps, former.totals):
            sessions.storage.touch()
            return to_row_counts(previous.counts)
    try:
        with open_temporary() as scratch:
            return to_row_counts(_write(sessions, JoinedRows(outputs, scratch), steps, former))
    except OSError as error:
        advice = "The answers are safe in the steps' outputs. Fix the problem, and run again."
        raise RunError(f"Cannot write {output}: {error.strerror or error}. {advice}") from error


@contextmanager
def open_joined_rows(sessions: StepSessions, *, step_columns: Sequence[str] = ()) -> Iterator[JoinedRows]:
    """Open the rows that the joined output would have if it were written now.

    Raise JobError if an output is lost, or may hold a withdrawn text.
    """
    _require_readable(sessions.steps)
    with open_temporary() as scratch:
        yield JoinedRows(list_step_outputs(sessions), scratch, step_columns=step_columns)


def list_step_outputs(sessions: StepSessions) -> list[StepOutput]:
    """Return each step's output, in order."""
    dimensions = list_dimensions(sessions)
    return [
        StepOutput(name, dimensions[name], session.output_path, session.manifest)
        for name, session in sessions.steps.items()
    ]


def list_dimensions(sessions: StepSessions) -> dict[str, list[str]]:
    """Return the names that each step adds with `[each]` and `samples`."""
    if sessions.config:
        return {name: list(step.reading.dimensions) for name, step in sessions.config.steps.items()}
    dimensions: dict[str, list[str]] = {}
    earlier: list[str] = []
    for name, session in sessions.steps.items():
        shape = session.manifest.last_run.shape if session.manifest else None
        dimensions[name] = [dimension for dimension in (shape.each if shape else ()) if dimension not in earlier]
        earlier += dimensions[name]
    return dimensions


def to_row_counts(counts: JoinedCounts) -> RowCounts:
    return RowCounts(Counter(counts.statuses), counts.stale, Counter(counts.errors), counts.examples)


def _require_readable(steps: Mapping[str, Session]) -> None:
    for name, session in steps.items():
        with name_step_in_errors(name):
            if session.manifest:
                require_decisions_written(session.files.output, session.manifest, session.files.journal)
            elif session.output_path.exists():
                session.require_output()


def _write(sessions: StepSessions, rows: JoinedRows, steps: list[JoinedStep], former: FormerSpend) -> JoinedCounts:
    """Replace the joined output, and return the counts of its rows."""
    metadata = dict(PLACEHOLDER_METADATA)
    name = Path(sessions.files.output).name
    step_spend = {}
    output_ids = dict(former.output_ids)
    for step in steps:
        if step_manifest := sessions.steps[step.name].manifest:
            step_spend[step.output] = step_manifest.totals
            output_ids[step.output] = step_manifest.last_run.output_id or ""

    def tables() -> Iterator[Any]:
        yield from rows.tables()
        # The counts are known only now, just before the file's footer is written.
        manifest = JoinedManifest(
            OUTPUT_FORMAT,
            name,
            rows.has_ids,
            steps,
            rows.input_columns,
            rows.counts,
            former.totals,
            step_spend,
            output_ids,
        )
        metadata[JOINED_METADATA_KEY] = to_json_text(manifest)

    # A new file is open to the same people as the texts that it repeats.
    first = next(session for session in sessions.steps.values() if session.manifest)
    like = None if is_remote(first.files.output) else read_permissions(Path(first.files.output))
    with sessions.storage.replace(sessions.context.interrupts.create_upload_cancel_check(), like=like) as temp_path:
        write_parquet(temp_path, rows.schema, tables(), metadata)
        write_checksum(temp_path)
    return rows.counts
