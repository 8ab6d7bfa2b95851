"""`apply` for a job with steps: record the decisions on each step's texts, and pass them on to the later steps."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from bulkgen.commands.apply import (
    FolderPosition,
    RecordedDecisions,
    describe_problems,
    record_decisions,
    require_nothing_waiting,
    summarize_decisions,
)
from bulkgen.commands.status import total_rows
from bulkgen.commands.steps.support.renames import require_linked_steps
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.update import prepare_amendment, recording_amendments, write_amendments
from bulkgen.commands.support.session import Session, load_last_schema
from bulkgen.config.settings import JobConfig
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import JobError
from bulkgen.io.storage import get_storage, require_file
from bulkgen.output.review_cells import AnswerCells
from bulkgen.output.review_reader import ReturnedSheet, find_step_parts, is_review_sheet, read_sheet
from bulkgen.output.review_token import hash_output_identity
from bulkgen.results import DECISION_KINDS, ApplyResult


def apply_to_steps(
    sessions: StepSessions, config: JobConfig, file: str, position: FolderPosition | None = None
) -> ApplyResult:
    """Apply a file that has passed `validate_apply`. Each line says which step it belongs to.

    Every line is judged by the texts that the editor saw, before any decision reaches a later step.
    """
    with get_storage(file).fetch() as path:
        require_file(path, "sheet")
        require_linked_steps(sessions)
        prepare_amendment(sessions)
        sheets = _read_selected_sheets(sessions, path, file)
    recorded = {name: RecordedDecisions(Counter(), [], None) for name in sessions.steps}
    with recording_amendments(sessions):
        for name, sheet in sheets.items():
            session = sessions.steps[name]
            with name_step_in_errors(name):
                session.require_output_with_ids()
                recorded[name] = record_decisions(session, config.steps[name], sheet, file, position)
    problems = [replace(problem, step=name) for name, step in recorded.items() for problem in step.problems]
    counts = write_amendments(
        sessions, {name: step.run for name, step in recorded.items()}, describe_problems(problems)
    )
    kinds = {kind: sum(step.kinds[kind] for step in recorded.values()) for kind in DECISION_KINDS}
    steps = {name: summarize_decisions(session, recorded[name]) for name, session in sessions.selected.items()}
    return ApplyResult(**total_rows(counts), **kinds, problems=problems, steps=steps)


def read_step_sheets(sessions: StepSessions, path: Path) -> dict[str, ReturnedSheet]:
    """Read the lines of each step that has a part in a returned file."""
    hashes = {
        name: hash_output_identity(session.journal.state().last_run, session.files.output)
        for name, session in sessions.steps.items()
    }
    sheets = {}
    for name, part in find_step_parts(path, hashes).items():
        with name_step_in_errors(name):
            sheets[name] = read_sheet(path, _load_cells(sessions.steps[name]), part)
    return sheets


def _read_selected_sheets(sessions: StepSessions, path: Path, file: str) -> dict[str, ReturnedSheet]:
    """Read the parts of a file that the command covers. Raise JobError if it has none, and should have some."""
    selected = sessions.selected
    sheets = {name: sheet for name, sheet in read_step_sheets(sessions, path).items() if name in selected}
    if not sheets:
        if is_review_sheet(path):
            owner = "step" if len(selected) < len(sessions.steps) else "job"
            raise JobError(
                f"{file} was made for another output than this {owner}'s. Apply it with the {owner} that it was made "
                "for."
            )
        # Without a single token, any step's reader can say what is wrong with the file.
        name, session = next(iter(selected.items()))
        sheets = {name: read_sheet(path, _load_cells(session))}
    if all(sheet.is_empty for sheet in sheets.values()):
        for session in selected.values():
            require_nothing_waiting(session, file)
    return {name: sheet for name, sheet in sheets.items() if sheet.lines}


def _load_cells(session: Session) -> AnswerCells:
    return AnswerCells(load_last_schema(session.journal))
