"""`review`: writes the texts that await an editor, as a sheet or a page."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.apply import require_ids
from bulkgen.commands.page_file import write_page
from bulkgen.commands.republish import last_schema
from bulkgen.commands.session import Session, reading
from bulkgen.errors import JobError
from bulkgen.io.chunks import Counted
from bulkgen.io.storage import storage_for
from bulkgen.output.pages.cards import Card, PageData, Panel, compress_cards, inputs_of, panel_of
from bulkgen.output.parquet import CarriedByOutput
from bulkgen.output.restore import restore
from bulkgen.output.review_cells import TextCells
from bulkgen.output.review_import import ReviewImporter
from bulkgen.output.review_sheet import NoSheetError, Reviewable, ReviewLine, output_mark, read_sheet, write_sheet
from bulkgen.runtime import Observer
from bulkgen.state.database import temporary
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history

SHEET_SUFFIXES = (".xlsx", ".csv")
PAGE_SUFFIXES = (".html", ".htm")


class ReviewPage(NamedTuple):
    name: str
    # What the browser keeps her work under.
    mark: str
    headings: list[str]
    pack: PageData


def write_review(
    where: str, file: str, render_page: Callable[[ReviewPage], str], observer: Observer, *, with_decided: bool
) -> int:
    """Returns the number of lines."""
    if (suffix := Path(file).suffix.lower()) not in (*SHEET_SUFFIXES, *PAGE_SUFFIXES):
        raise JobError(f"Cannot tell what to write from the name {file}. End it in .xlsx, .csv or .html.")
    with reading(where, observer) as session, _as_published(session) as journal:
        session.files.require_other(file)
        manifest, output = session.require_output(), session.files.output
        require_ids(manifest)
        cells = TextCells(last_schema(journal))
        used = manifest.last_run.columns_used
        names = [name for name in manifest.carried if used is None or name in used]
        inputs = (row for _, row in CarriedByOutput(session.output_path, manifest).rows(names))
        lines = Counted(Reviewable(journal, cells, output).lines(inputs, with_decided=with_decided))
        if suffix in PAGE_SUFFIXES:
            pack = compress_cards(_card(place, line, cells) for place, line in enumerate(lines))
            page = ReviewPage(Path(output).stem, output_mark(manifest.last_run, output), cells.headings, pack)
            write_page(file, render_page(page))
        else:
            _require_applied(file, session.journal, cells, output)
            with storage_for(file).replacing() as draft:
                write_sheet(draft, suffix, names, cells, lines)
        return lines.count


@contextmanager
def _as_published(session: Session) -> Iterator[Journal]:
    """During a run, or after a kill, the journal has texts whose inputs the output does not have yet."""
    manifest = session.require_output()
    if not session.journal.state().has_unpublished_rows:
        yield session.journal
        return
    with temporary() as journal:
        restore(journal, session.output_path, manifest, time.time())
        yield journal


def _require_applied(file: str, journal: Journal, cells: TextCells, output: str) -> None:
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
    numbers = importer.row_numbers(lines)
    for typed in lines:
        number = numbers.get(typed.seen.row) if typed.seen else None
        decision = importer.rule_on(typed, next(load_history(journal, [number])) if number else None)
        if decision.kind and (decision.kind != "outdated" or decision.text):
            raise JobError(
                f"{file} holds decisions that are not applied, as on line {typed.line}, and is left alone. "
                "Apply it, or name another file."
            )


def _card(place: int, line: ReviewLine, cells: TextCells) -> Card:
    panels = [Panel(fields=list(zip(cells.headings, cells.of(line.text), strict=True)), error=line.remark)]
    if line.replaces:
        panels.append(panel_of("It replaces", line.replaces, has_fields=cells.headings != ["content"]))
    return Card(place, line.id, inputs_of(line.inputs), panels, more={"seen": str(line.seen)})
