"""Pass a change of a step's texts on to the later steps, without the input and without sending anything.

Each step's output records the versions of the earlier outputs that it was made from. A kill between two writes
therefore leaves a difference that the next command sees.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from msgspec import structs

from bulkgen.commands.steps.support.joined import write_joined_output
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.support.rewrite import OutputRows, closing_amendment, rewrite_output
from bulkgen.commands.support.session import Session
from bulkgen.config.settings import JobConfig
from bulkgen.config.steps import name_step_in_errors
from bulkgen.output.checksum import is_modified
from bulkgen.output.writer import relative_to_output
from bulkgen.plan.step_lists import StepLists
from bulkgen.plan.step_update import StepOutputFile, UpdatedChunk, UpdatedOutput
from bulkgen.records import LastRun, Manifest, Run, ScannedRow
from bulkgen.state.counts import RowCounts
from bulkgen.state.database import open_temporary
from bulkgen.state.dedupe import assign_costs
from bulkgen.state.importing import get_or_create_row, remove_all_rows
from bulkgen.state.journal import Journal
from bulkgen.state.step_sources import find_stored_rows, follow_sources, save_followed_rows
from bulkgen.state.writer import flag_unwritten_changes, flag_unwritten_decisions


def update_later_steps(sessions: StepSessions) -> None:
    """Write each step's output, in order, if it lacks a decision or a change in an earlier step's output.

    This is cheap when there is nothing to do. A missing or damaged output is left for a run to write.
    """
    outputs: dict[str, StepOutputFile] = {}
    for name, session in sessions.steps.items():
        if session.manifest is None:
            continue
        earlier = {step: output for step, output in outputs.items() if _uses_step(session.manifest, step)}
        # An earlier step may have been given another output, which readers of this one have to find.
        locations = {
            step: relative_to_output(sessions.steps[step].files.output, session.files.output) for step in earlier
        }
        is_outdated = _with_outputs(session.manifest.last_run, earlier, locations) != session.manifest.last_run
        needs_writing = is_outdated or session.journal.state().has_unwritten_changes
        if needs_writing and not is_modified(session.output_path):
            with name_step_in_errors(name):
                if earlier:
                    _update_step(session, sessions.config.steps[name] if sessions.config else None, earlier, locations)
                else:
                    rewrite_output(session)
                session.reload_output()
        outputs[name] = StepOutputFile(session.output_path, session.manifest)


def prepare_amendment(sessions: StepSessions) -> None:
    """Finish what a killed command has left. Raise JobError if a withdrawal could not reach every step's output."""
    for name, session in sessions.steps.items():
        if session.output_path.exists() or session.journal.state().output_versions.current:
            with name_step_in_errors(name):
                session.require_output()
    finish_killed_writes(sessions)


def finish_killed_writes(sessions: StepSessions) -> None:
    """Update the later steps, and then the joined output if any of them was behind."""
    manifests = [session.manifest for session in sessions.steps.values()]
    update_later_steps(sessions)
    if manifests != [session.manifest for session in sessions.steps.values()]:
        write_joined_output(sessions)


@contextmanager
def recording_amendments(sessions: StepSessions) -> Iterator[None]:
    """Give the block a transaction in every step's journal, so that an error leaves all of them as they were.

    The last step is committed first. After a kill, repeating the command then still finds the texts that it is about,
    and no output that may hold a text made from a withdrawn one can be read until it has been written.
    """
    with ExitStack() as stack:
        for session in sessions.steps.values():
            stack.enter_context(session.journal.transaction())
        yield
        amended: set[str] = set()
        for name, session in sessions.steps.items():
            manifest = session.manifest
            if manifest and any(_uses_step(manifest, earlier) for earlier in amended):
                flag_unwritten_decisions(session.journal)
            if session.journal.state().has_unwritten_decisions:
                amended.add(name)


def write_amendments(sessions: StepSessions, runs: Mapping[str, Run | None], problem: str | None = None) -> RowCounts:
    """Write every output after an `apply` or an `undo`, close its run in each step, and return the joined counts."""
    with ExitStack() as stack:
        for name, run in runs.items():
            stack.enter_context(closing_amendment(sessions.steps[name], run, problem))
        update_later_steps(sessions)
        return write_joined_output(sessions)


def _uses_step(manifest: Manifest, name: str) -> bool:
    """Return whether an output has a copy of this earlier step's texts, as it has of every step that it needs."""
    return name in manifest.input_columns and any(step.name == name for step in manifest.last_run.earlier_steps)


def _with_outputs(last_run: LastRun, earlier: Mapping[str, StepOutputFile], locations: Mapping[str, str]) -> LastRun:
    steps = [
        structs.replace(step, version=earlier[step.name].manifest.version, output=locations[step.name])
        if step.name in earlier
        else step
        for step in last_run.earlier_steps
    ]
    return structs.replace(last_run, earlier_steps=steps)


def _update_step(
    session: Session, config: JobConfig | None, earlier: Mapping[str, StepOutputFile], locations: Mapping[str, str]
) -> None:
    journal = session.journal
    manifest = session.require_output()
    last_run = _with_outputs(manifest.last_run, earlier, locations)
    # The rows that a killed run has left in the journal have passed the guard, and stay there for the next run.
    lists = StepLists.load(config, manifest) if config and not journal.state().has_unwritten_rows else None
    with open_temporary() as scratch, scratch.transaction():
        updated = UpdatedOutput(StepOutputFile(session.output_path, manifest), earlier, lists, scratch)
        with journal.update_state() as job_state:
            if updated.has_other_rows:
                _replace_rows(journal, updated, last_run, session.context.clock.wall())
                job_state.has_unwritten_rows = True
            else:
                _save_sources(journal, updated, last_run)
            if job_state.last_run.shares_requests:
                assign_costs(journal, changed_positions="")
            job_state.last_run = _with_outputs(job_state.last_run, earlier, locations)
            flag_unwritten_changes(journal)

        def read_rows() -> Iterator[ScannedRow]:
            return (row for chunk in updated.chunks() for row in _follow_chunk(journal, chunk, last_run))

        # A row stays dirty, because only a run can confirm which request it has.
        rewrite_output(session, mark_clean=False, rows=OutputRows(read_rows, updated, last_run))
    if updated.has_other_rows:
        with journal.update_state() as job_state:
            job_state.has_unwritten_rows = False


def _follow_chunk(journal: Journal, chunk: UpdatedChunk, last_run: LastRun) -> list[ScannedRow]:
    """Return the output's rows with their new sources."""
    histories = find_stored_rows(journal, chunk.rows)
    return [
        follow_sources(written, history.links if history else [], sources, last_run) if sources else written
        for written, sources, history in zip(chunk.rows, chunk.sources, histories, strict=True)
    ]


def _replace_rows(journal: Journal, updated: UpdatedOutput, last_run: LastRun, now: float) -> None:
    """Make the output's new rows the journal's current ones. A row that returns finds its history by its key."""
    remove_all_rows(journal, now)
    for chunk in updated.chunks():
        changed = {}
        for row in _follow_chunk(journal, chunk, last_run):
            changed[get_or_create_row(journal, row.key, now)] = row
        save_followed_rows(journal, changed)


def _save_sources(journal: Journal, updated: UpdatedOutput, written_run: LastRun) -> None:
    """Give the journal's rows their new sources, and mark the rows that have to be written again."""
    last_run = journal.state().last_run
    # A killed run may have left the rows of another job than the output's. Only a run can publish those.
    is_same_job = (last_run.needed_steps, last_run.request_template) == (
        written_run.needed_steps,
        written_run.request_template,
    )
    for chunk in updated.chunks():
        changed = {}
        for sources, row in zip(chunk.sources, find_stored_rows(journal, chunk.rows), strict=True):
            if row and sources:
                scanned = follow_sources(row.scanned, row.links, sources, last_run) if is_same_job else row.scanned
                if scanned != row.scanned or not is_same_job:
                    changed[row.number] = scanned
        save_followed_rows(journal, changed)
