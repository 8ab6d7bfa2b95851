"""`review` for a job with steps: write a worksheet for each step under review, or one page."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from bulkgen.commands.review import (
    ReviewOptions,
    UnknownColumnError,
    is_sheet_name,
    require_no_unapplied_decisions,
    select_texts,
    write_review_page,
    write_review_sheet,
)
from bulkgen.commands.reviewing.page_rules import load_page_rules
from bulkgen.commands.steps.apply import read_step_sheets
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.support.session import Session
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import JobError, option_name
from bulkgen.output.review_reader import NotAReviewSheetError, SheetLine
from bulkgen.output.review_sheet import SelectedTexts, name_worksheets
from bulkgen.output.review_token import hash_output_identity
from bulkgen.text import format_count


def write_step_review(sessions: StepSessions, file: str, options: ReviewOptions) -> None:
    """Write the texts to a file that has passed `validate_review`. The options apply to each step separately."""
    names = choose_reviewed_steps(sessions, file, can_select_step=True)
    sessions.validate_destination(file, may_replace_sheet=is_sheet_name(file))
    with ExitStack() as stack:
        steps = _select_all_texts(sessions, names, options, stack)
        if is_sheet_name(file):
            require_no_unapplied_decisions(file, lambda path: _read_lines(sessions, path))
            worksheets = name_worksheets(sessions.steps)
            count = write_review_sheet(file, {worksheets[name]: texts for name, texts in steps.items()})
        else:
            # The token must not depend on which steps the page has, or the browser would lose the editor's work.
            first = next(session for session in sessions.steps.values() if session.manifest)
            token = hash_output_identity(first.require_output().last_run, first.files.output)
            configs = sessions.config.steps if sessions.config else {}
            rules = {name: load_page_rules(sessions.steps[name], configs.get(name), steps[name]) for name in steps}
            count = write_review_page(file, sessions.files.output, token, steps, rules)
    sessions.context.observer.info(f"Wrote {format_count(count, 'text')} to {file}")


def choose_reviewed_steps(sessions: StepSessions, file: str, *, can_select_step: bool) -> list[str]:
    """Return the step that the command names, or else those that set `review`, or else all.

    Raise JobError if the file cannot hold them.
    """

    def sets_review(name: str) -> bool:
        if sessions.config:
            return bool(sessions.config.steps[name].validation.review)
        return bool(sessions.steps[name].journal.state().last_run.rules.review)

    names = list(filter(sets_review, sessions.selected)) or list(sessions.selected)
    if Path(file).suffix.lower() == ".csv" and len(names) > 1:
        advice = (
            f"Choose one, as in {option_name('step', names[0])}, or name"
            if can_select_step
            else f"In place of {file}, name"
        )
        raise JobError(
            f"A CSV file holds the texts of one step, and this job has {', '.join(names)}. "
            f"{advice} a .xlsx or .html file."
        )
    return names


def _select_all_texts(
    sessions: StepSessions, names: list[str], options: ReviewOptions, stack: ExitStack
) -> dict[str, SelectedTexts]:
    """Select the texts of each step, apart from one that has no output yet or lacks a column that `where` uses."""
    steps = {}
    unknown_column = None
    for name in [name for name in names if sessions.steps[name].output_path.exists()] or names:
        try:
            with name_step_in_errors(name):
                steps[name] = stack.enter_context(select_texts(sessions.steps[name], options))
        except UnknownColumnError as error:
            unknown_column = error
    if unknown_column and not steps:
        raise unknown_column
    return steps


def _read_lines(sessions: StepSessions, path: Path) -> Iterator[tuple[Session, list[SheetLine]]]:
    sheets = read_step_sheets(sessions, path)
    if not sheets:
        raise NotAReviewSheetError("It is not a sheet of this job.")
    for name, sheet in sheets.items():
        yield sessions.steps[name], sheet.lines
