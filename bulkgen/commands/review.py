"""`review`: writes the texts that await an editor, as a sheet or a page."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bulkgen.batching import Counted
from bulkgen.commands.apply import require_ids
from bulkgen.commands.cards import Card, Pack, Panel, inputs_of, packed, panel_of
from bulkgen.commands.page_file import write_page
from bulkgen.commands.republish import last_schema
from bulkgen.commands.session import Session, reading
from bulkgen.errors import JobError
from bulkgen.events import Observer
from bulkgen.journal.file import temporary
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import facts_of
from bulkgen.output.carried import CarriedByOutput
from bulkgen.output.restore import restore
from bulkgen.review.cells import TextCells
from bulkgen.review.lines import Reviewable, ReviewLine
from bulkgen.review.ruling import Judge
from bulkgen.review.seen import output_mark
from bulkgen.review.sheet import NoSheetError, read_sheet, write_sheet
from bulkgen.storage.place import place_of

SHEET_SUFFIXES = (".xlsx", ".csv")
PAGE_SUFFIXES = (".html", ".htm")


class ReviewPage(NamedTuple):
    name: str
    # What the browser keeps her work under.
    mark: str
    headings: list[str]
    pack: Pack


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
        used = manifest.memory.columns_used
        names = [name for name in manifest.carried if used is None or name in used]
        inputs = (row for _, row in CarriedByOutput(session.published, manifest).rows(names))
        lines = Counted(Reviewable(journal, cells, output).lines(inputs, with_decided=with_decided))
        if suffix in PAGE_SUFFIXES:
            pack = packed(_card(place, line, cells) for place, line in enumerate(lines))
            page = ReviewPage(Path(output).stem, output_mark(manifest.memory, output), cells.headings, pack)
            write_page(file, render_page(page))
        else:
            _require_applied(file, session.journal, cells, output)
            with place_of(file).replacing() as draft:
                write_sheet(draft, suffix, names, cells, lines)
        return lines.count


@contextmanager
def _as_published(session: Session) -> Iterator[Journal]:
    """During a run, or after a kill, the journal has texts whose inputs the output does not have yet."""
    manifest = session.require_output()
    if not session.journal.memory().has_unpublished_rows:
        yield session.journal
        return
    with temporary() as journal:
        restore(journal, session.published, manifest, time.time())
        yield journal


def _require_applied(file: str, journal: Journal, cells: TextCells, output: str) -> None:
    with place_of(file).fetched() as path:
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
    judge = Judge(journal, cells, output)
    numbers = judge.row_numbers(lines)
    for typed in lines:
        number = numbers.get(typed.seen.row) if typed.seen else None
        ruling = judge.rule_on(typed, next(facts_of(journal, [number])) if number else None)
        if ruling.kind and (ruling.kind != "outdated" or ruling.text):
            raise JobError(
                f"{file} holds decisions that are not applied, as on line {typed.line}, and is left alone. "
                "Apply it, or name another file."
            )


def _card(place: int, line: ReviewLine, cells: TextCells) -> Card:
    panels = [Panel(fields=list(zip(cells.headings, cells.of(line.text), strict=True)), error=line.remark)]
    if line.replaces:
        panels.append(panel_of("It replaces", line.replaces, has_fields=cells.headings != ["content"]))
    return Card(place, line.id, inputs_of(line.inputs), panels, more={"seen": str(line.seen)})
