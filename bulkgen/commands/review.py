"""`review`: write the texts that await an editor, as a sheet or as a web page."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bulkgen.commands.session import Session, load_last_schema
from bulkgen.errors import JobError
from bulkgen.io.chunks import Counted
from bulkgen.io.storage import storage_for
from bulkgen.output.pages.cards import Card, Panel, build_panel, compress_cards, format_inputs
from bulkgen.output.parquet import CarriedByOutput
from bulkgen.output.restore import restore
from bulkgen.output.review_cells import TextCells
from bulkgen.output.review_import import ReviewImporter
from bulkgen.output.review_sheet import NoSheetError, Reviewable, ReviewLine, output_mark, read_sheet, write_sheet
from bulkgen.state.database import temporary
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history
from bulkgen.text import count_of

SHEET_SUFFIXES = (".xlsx", ".csv")
PAGE_SUFFIXES = (".html", ".htm")


def validate_review(file: str) -> None:
    if Path(file).suffix.lower() not in (*SHEET_SUFFIXES, *PAGE_SUFFIXES):
        raise JobError(f"Cannot tell what to write from the name {file}. End it in .xlsx, .csv or .html.")


def write_review(session: Session, file: str, *, with_decided: bool) -> None:
    """Write the texts to a file that has passed `validate_review`."""
    suffix = Path(file).suffix.lower()
    output = session.files.output
    with _open_journal_matching_output(session) as journal:
        session.files.validate_destination(file)
        manifest = session.require_output_with_ids()
        cells = TextCells(load_last_schema(journal))
        used = manifest.last_run.columns_used
        input_names = [name for name in manifest.carried if used is None or name in used]
        inputs = (row for _, row in CarriedByOutput(session.output_path, manifest).rows(input_names))
        lines = Counted(Reviewable(journal, cells, output).lines(inputs, with_decided=with_decided))
        if suffix in PAGE_SUFFIXES:
            from bulkgen.output.pages.layout import write_page  # Jinja is slow to load

            cards = compress_cards(_build_card(position, line, cells) for position, line in enumerate(lines))
            # The browser stores the editor's work under the token.
            page = {
                "name": Path(output).stem,
                "token": output_mark(manifest.last_run, output),
                "headings": cells.headings,
            }
            write_page(file, "review.html", [cards], page=page, text_count=cards.card_count)
        else:
            _require_no_unapplied_decisions(file, session.journal, cells, output)
            with storage_for(file).replacing() as temporary_path:
                write_sheet(temporary_path, suffix, input_names, cells, lines)
    session.context.observer.info(f"Wrote {count_of(lines.count, 'text')} to {file}")


@contextmanager
def _open_journal_matching_output(session: Session) -> Iterator[Journal]:
    """Yield a journal that has the same rows as the output.

    During a run, or after a kill, the real journal has texts whose inputs are not in the output yet.
    """
    manifest = session.require_output()
    if not session.journal.state().has_unpublished_rows:
        yield session.journal
        return
    with temporary() as journal:
        restore(journal, session.output_path, manifest, session.context.clock.wall())
        yield journal


def _require_no_unapplied_decisions(file: str, journal: Journal, cells: TextCells, output: str) -> None:
    """Raise JobError if replacing this file could lose an editor's work."""
    with storage_for(file).fetched() as path:
        if not (path.is_file() and path.stat().st_size):
            return
        try:
            lines = list(read_sheet(path, cells))
        except NoSheetError:
            return
        except JobError as error:
            raise JobError(
                f"{file} may hold an editor's work, and is left alone. {error} Or name another file."
            ) from None
    importer = ReviewImporter(journal, cells, output)
    row_numbers = importer.row_numbers(lines)
    for line in lines:
        number = row_numbers.get(line.seen.row) if line.seen else None
        row = next(load_history(journal, [number])) if number else None
        decision = importer.rule_on(line, row)
        if decision.kind and (decision.kind != "outdated" or decision.text):
            raise JobError(
                f"{file} holds decisions that are not applied, as on line {line.line}, and is left alone. "
                "Apply it, or name another file."
            )


def _build_card(position: int, line: ReviewLine, cells: TextCells) -> Card:
    panels = [Panel(fields=list(zip(cells.headings, cells.of(line.text), strict=True)), error=line.remark)]
    if line.replaces:
        panels.append(build_panel("It replaces", line.replaces, has_fields=cells.headings != ["content"]))
    return Card(position, line.id, format_inputs(line.inputs), panels, token=str(line.seen))
