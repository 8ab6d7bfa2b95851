"""`review`: write the texts that await an editor, as a sheet or as a web page."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.reviewing.page_rules import load_page_rules
from bulkgen.commands.support.files import PAGE_SUFFIXES
from bulkgen.commands.support.session import Session, load_last_schema
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RowError, option_name, suggest
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.io.storage import get_storage
from bulkgen.output.chain import ChainedOutput, require_withdrawals_written
from bulkgen.output.pages.cards import compress_cards
from bulkgen.output.pages.review_cards import PageRules, build_review_card
from bulkgen.output.parquet import InputColumnsReader
from bulkgen.output.restore import restore_journal
from bulkgen.output.review_cells import AnswerCells
from bulkgen.output.review_import import ReviewDecision, ReviewImporter
from bulkgen.output.review_reader import NotAReviewSheetError, SheetLine, is_review_sheet, read_sheet
from bulkgen.output.review_selection import ReviewSelector
from bulkgen.output.review_sheet import SHEET_NAME, SelectedTexts, write_sheet
from bulkgen.output.review_token import hash_output_identity
from bulkgen.records import Json, Manifest
from bulkgen.state.database import open_temporary
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history
from bulkgen.text import format_count

SHEET_SUFFIXES = (".xlsx", ".csv")


class ReviewOptions(NamedTuple):
    """Which rows `review` lists."""

    with_decided: bool = False
    # The number of published texts to add as a spot check.
    sample: int = 0
    limit: int | None = None
    # An expression over the input's columns.
    where: str | None = None


class UnknownColumnError(JobError):
    """The expression that selects rows uses a column that the output does not have."""


class UnappliedDecisionsError(JobError):
    """The sheet that would be replaced may hold an editor's work."""


def validate_review(file: str) -> None:
    if Path(file).suffix.lower() not in (*SHEET_SUFFIXES, *PAGE_SUFFIXES):
        raise JobError(f"Cannot tell what to write from the name {file}. Use a name that ends in .xlsx, .csv or .html.")


def write_review(session: Session, file: str, options: ReviewOptions, config: JobConfig | None = None) -> None:
    """Write the texts to a file that has passed `validate_review`. A page shows the limits that `config` sets."""
    output = session.files.output
    session.require_output()
    session.files.validate_destination(file, may_replace_sheet=is_sheet_name(file))
    with select_texts(session, options) as texts:
        if is_sheet_name(file):
            require_no_unapplied_decisions(file, lambda path: [(session, read_sheet(path, texts.answer_cells).lines)])
            count = write_review_sheet(file, {SHEET_NAME: texts})
        else:
            token = hash_output_identity(session.require_output().last_run, output)
            count = write_review_page(file, output, token, {"": texts}, {"": load_page_rules(session, config, texts)})
    session.context.observer.info(f"Wrote {format_count(count, 'text')} to {file}")


def is_sheet_name(file: str) -> bool:
    return Path(file).suffix.lower() in SHEET_SUFFIXES


@contextmanager
def select_texts(session: Session, options: ReviewOptions) -> Iterator[SelectedTexts]:
    """Choose the texts of a job or a step that an editor is shown. They can be listed until the block ends."""
    manifest = session.require_output_with_ids()
    output = ChainedOutput(session.files.output, session.output_path, manifest)
    require_withdrawals_written(output, session.context.interrupts.raise_if_interrupted)
    with _open_journal_matching_output(session) as journal:
        cells = AnswerCells(load_last_schema(journal))
        used = manifest.last_run.columns_used
        input_names = [name for name in manifest.input_columns if used is None or name in used]
        selector = ReviewSelector(journal, cells, session.files.output)
        matches = None if options.where is None else _evaluate_where(options.where, session, journal, manifest)
        selector.select(matches, include_decided=options.with_decided, sample=options.sample, limit=options.limit)

        def read_inputs() -> Iterator[Json]:
            return (row for _, row in InputColumnsReader(session.output_path, manifest).rows(input_names))

        yield SelectedTexts(input_names, cells, lambda: selector.items(read_inputs))


def write_review_sheet(file: str, worksheets: Mapping[str, SelectedTexts]) -> int:
    """Replace the file with these texts, which are given by the name of their worksheet, and return their number."""
    with get_storage(file).replace() as temporary_path:
        return write_sheet(temporary_path, Path(file).suffix.lower(), worksheets)


def write_review_page(
    file: str, output: str, token: str, steps: Mapping[str, SelectedTexts], rules: Mapping[str, PageRules]
) -> int:
    """Replace the file with a page of these texts, and return their number.

    The texts and rules are given by the name of their step, which is "" in a single job. The browser stores the
    editor's work under `token`.
    """
    from bulkgen.output.pages.layout import write_page  # Jinja is slow to load

    items = ((step, item) for step, texts in steps.items() for item in texts.list_items())
    cards = compress_cards(
        build_review_card(position, item, steps[step].answer_cells, step, rules[step])
        for position, (step, item) in enumerate(items)
    )
    headings = dict.fromkeys(heading for texts in steps.values() for heading in texts.answer_cells.headings)
    shared_rules = {step: step_rules.shared for step, step_rules in rules.items()}
    page = {"name": Path(output).stem, "token": token, "headings": list(headings), "rules": shared_rules}
    write_page(file, "review.html", [cards], page=page, text_count=cards.card_count)
    return cards.card_count


def _evaluate_where(expression: str, session: Session, journal: Journal, manifest: Manifest) -> Iterator[bool]:
    """Yield whether the expression is true for each row of the output. It sees the cells that the prompt saw."""
    from bulkgen.prompts.templates import Template  # Jinja is slow to load

    key = option_name("where")
    convert = convert_cell if manifest.last_run.has_text_cells else convert_value
    template = Template(key, expression, convert, session.context.interrupts.raise_if_interrupted, is_expression=True)
    available = ["id", *manifest.input_columns]
    used = template.finder.resolve(dict.fromkeys(available)).values()
    if name := next(iter(template.finder.missing_names), None):
        raise UnknownColumnError(f'{key} uses "{name}", and the input has no such column. {suggest(name, available)}')
    filled = FilledCells(journal)
    reader = InputColumnsReader(session.output_path, manifest)
    for row_id, cells in reader.rows(available if template.reads_any_column else used):
        try:
            yield template.is_true_for({"id": row_id} | filled.original_inputs(row_id, cells))
        except RowError as error:
            raise JobError(f"In row {row_id}, {error}.") from None


@contextmanager
def _open_journal_matching_output(session: Session) -> Iterator[Journal]:
    """Yield a journal that has the same rows as the output.

    During a run, or after a kill, the real journal has texts whose inputs are not in the output yet.
    """
    manifest = session.require_output()
    if not session.journal.state().has_unwritten_rows:
        yield session.journal
        return
    with open_temporary() as journal:
        restore_journal(journal, session.output_path, manifest, session.context.clock.wall())
        yield journal


def require_no_unapplied_decisions(
    file: str, read_lines: Callable[[Path], Iterable[tuple[Session, list[SheetLine]]]]
) -> None:
    """Raise JobError if replacing this file could lose an editor's work. `read_lines` reads each job's or step's."""
    with get_storage(file).fetch() as path:
        if not (path.is_file() and path.stat().st_size):
            return
        try:
            parts = list(read_lines(path))
        except JobError as error:
            if isinstance(error, NotAReviewSheetError) and not is_review_sheet(path):
                return
            raise UnappliedDecisionsError(
                f"{file} may hold an editor's work, so it was not overwritten. {error} You can also name another file."
            ) from None
    for session, lines in parts:
        _require_applied(file, session, lines)


def _require_applied(file: str, session: Session, lines: list[SheetLine]) -> None:
    journal = session.journal
    importer = ReviewImporter(journal, AnswerCells(load_last_schema(journal)), session.files.output)
    row_numbers = importer.find_row_numbers(lines)
    for line in lines:
        number = row_numbers.get(line.token.row_hash) if line.token else None
        row = next(load_history(journal, [number])) if number else None
        decision = importer.evaluate(line, row)
        if decision.kind == "outdated" and not decision.text:
            decision = importer.evaluate_note(line, row) if row else ReviewDecision()
        if decision.kind:
            raise UnappliedDecisionsError(
                f"{file} holds decisions or notes that are not applied yet, as on line {line.number}, so it was not "
                "overwritten. Apply it, or name another file."
            )
