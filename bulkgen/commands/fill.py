"""`fill`: writes the input again, with the answers in its cells."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from bulkgen.commands.apply import require_ids
from bulkgen.commands.files import beside
from bulkgen.commands.republish import last_schema, republish
from bulkgen.commands.session import Session, amending
from bulkgen.errors import JobError, RowError, suggest
from bulkgen.events import Supervisor
from bulkgen.facts.row import DUPLICATE
from bulkgen.facts.shape import Shape
from bulkgen.fill.filler import Filler, Fillings
from bulkgen.fill.stencil import Stencil
from bulkgen.fill.writing import FILL_SUFFIXES, FilledRow, Outline, write_filled
from bulkgen.inputs.arrow import python_rows
from bulkgen.inputs.batch import MAX_COLUMNS, Layout
from bulkgen.inputs.columns import find_column
from bulkgen.inputs.escape import escaped_cell
from bulkgen.inputs.given import local_input
from bulkgen.inputs.source import format_of, read_batches
from bulkgen.job.settings import Job
from bulkgen.journal.amendments import note_amended
from bulkgen.journal.fill_spool import FillSpool
from bulkgen.journal.filled import FilledCells
from bulkgen.output.parquet import read_tables
from bulkgen.output.stored import Manifest
from bulkgen.plan.tally import tally
from bulkgen.prompts.images import Images
from bulkgen.prompts.library import Library
from bulkgen.prompts.render import Source
from bulkgen.prompts.request import Recipe
from bulkgen.shapes.expression import Expression
from bulkgen.shapes.group import group_value
from bulkgen.shapes.unit import Member, units_of
from bulkgen.storage.place import place_of, same_place
from bulkgen.text import count_of


@dataclass
class Filled:
    rows: int = 0
    changed_rows: int = 0
    left_alone: int = 0
    first_left_alone: str = ""
    # Texts that are not in the file, since no editor has approved them yet.
    waiting: int = 0
    escaped: int = 0
    answered_rows: int = 0


def fill(job: Job, file: str, supervisor: Supervisor, *, only_changed: bool, raw: bool) -> Filled:
    if (suffix := Path(file).suffix.lower()) not in FILL_SUFFIXES:
        raise JobError(f"Cannot tell what to write from the name {file}. End it in {', '.join(FILL_SUFFIXES)}.")
    if not job.fill:
        raise JobError('The job has no [fill]. Add that line, and under it one such as: "Body" = "{{ content }}"')
    with amending(job, supervisor) as session, local_input(job.input) as source:
        journal, manifest = session.journal, session.require_output()
        require_ids(manifest)
        own_input = beside(job.output, manifest.input)
        for files in (session.files, session.files._replace(input=own_input)):
            files.require_other(file)
        work = _Fill(job, session, source, supervisor, is_elsewhere=not same_place(job.input, own_input))
        with journal.transaction():
            work.read(is_typed=suffix == ".parquet", escapes=suffix in (".csv", ".tsv") and not raw)
        with place_of(file).replacing() as draft:
            write_filled(draft, suffix, work.outline, work.rows(only_changed), has_mark=not raw and _wants_mark(source))
            # Recorded before the file is there, so that no text reaches the shop unknown to us.
            with journal.transaction():
                if work.filled.adopt():
                    note_amended(journal)
            republish(session, supervisor)
        if not work.counts.answered_rows:
            supervisor.observer.warn(f"No row of {job.input} has an id that the output has. Check id or group.")
        if escaped := work.counts.escaped:
            supervisor.observer.warn(
                f"{count_of(escaped, 'filled cell')} would be a formula in a spreadsheet, and got a leading quote. "
                "For a shop's import, pass --raw."
            )
        work.counts.waiting = tally(journal).statuses["waiting"]
        return work.counts


def _wants_mark(source: Path) -> bool:
    """A text file keeps its own byte-order mark, or its lack of one. Excel needs it to read UTF-8."""
    if format_of(source).name != "delimited" or not source.is_file():
        return True
    with source.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


class _Fill:
    def __init__(self, job: Job, session: Session, source: Path, supervisor: Supervisor, *, is_elsewhere: bool) -> None:
        self._job, self._session, self._source, self._supervisor = job, session, source, supervisor
        journal, manifest, convert = session.journal, session.require_output(), format_of(source).convert
        library = Library(Recipe(data=(journal.last_recipe() or Recipe()).data), Path(job.folder))
        templates = Source(convert, Images(None).part, supervisor.interrupts.raise_if_any, (), library)
        shape = manifest.memory.shape or Shape()
        self._stencil = Stencil(job.fill, templates, last_schema(journal), shape.each)
        self._product = Expression("group" if job.group else "id", job.group or job.id or shape.id or "id", templates)
        self._expected = (*self._product.names, *job.fill, *(manifest.memory.columns_used or ()))
        # In the job's own input, a repeated id is a row that failed.
        self._may_repeat = bool(job.group) or is_elsewhere
        self._spool, self.filled, self.counts = FillSpool(journal), FilledCells(journal), Filled()
        self._filler = Filler(self._stencil, self.filled, convert, is_elsewhere=is_elsewhere)
        self.outline = Outline(self._spool_answers(manifest, shape.each))

    def _spool_answers(self, manifest: Manifest, each: list[str]) -> list[str]:
        """Returns the headings, in the order of their templates."""
        tables = read_tables(
            self._session.published, ["id", "content", "error_code", *map(manifest.carried.__getitem__, each)]
        )
        lines = (
            (row_id, content, dict(zip(each, choices, strict=True)))
            for table in tables
            for row_id, content, code, *choices in python_rows(table)
            if code != DUPLICATE
        )
        headings: list[dict[str, None]] = [{} for _ in self._job.fill]
        with self._session.journal.transaction():
            for place, (product, answer) in enumerate(self._stencil.answers(lines)):
                self._spool.add_answer(product, place, answer)
                for found, heading in zip(headings, answer.headings, strict=True):
                    found[heading] = None
        if len(wanted := list(chain(*headings))) > MAX_COLUMNS:
            raise JobError(f"[fill] would make {len(wanted):,} columns, and the limit is {MAX_COLUMNS:,}.")
        return wanted

    def read(self, *, is_typed: bool, escapes: bool) -> None:
        job, place = self._job, format_of(self._source).place
        for batch in read_batches(self._source, Layout(job.encoding, job.delimiter, job.sheet, self._expected)):
            self._supervisor.interrupts.raise_if_any()
            self.outline.learn(batch)
            for unit in units_of(batch, 1):
                if unit.problem:
                    self._supervisor.observer.warn(f"{place} {unit.line} of {job.input} is left out: {unit.problem}.")
                else:
                    self._add(unit.members[0], is_typed=is_typed, escapes=escapes)
        self._require_columns()
        self.counts.left_alone, self.counts.first_left_alone = self._filler.left_alone, self._filler.first_left_alone

    def _add(self, member: Member, *, is_typed: bool, escapes: bool) -> None:
        row, product, fillings = member.seen, "", Fillings({}, {})
        with suppress(RowError):
            product = group_value(self._product, row)
        place = self._spool.next_place(product)
        if place and not self._may_repeat:
            product = ""
        if answers := self._spool.answers_for(product):
            self.counts.answered_rows += 1
            fillings = self._filler.fill(row, product, place, answers, self.outline.filled)
        texts = {column: escaped_cell(text) for column, text in fillings.texts.items()} if escapes else fillings.texts
        self.counts.escaped += sum(text != fillings.texts[column] for column, text in texts.items())
        self.counts.changed_rows += any(fillings)
        if is_typed:
            row = member.carried | {column: row.get(column) for column in self.outline.filled.values()}
        self._spool.add_row(product, FilledRow(row | fillings.restored, texts), is_changed=any(fillings))

    def _require_columns(self) -> None:
        own, source = self.outline.own_names, self._job.input
        if not own:
            raise JobError(f"{source} has no usable row.")
        self._product.finder.columns(dict.fromkeys(own))
        if name := min(self._product.finder.missing, default=None):
            raise JobError(f'Rows are matched by "{name}", and {source} has no such column. {suggest(name, own)}')
        if name := next((name for name in self._stencil.input_names if find_column(name, own) is None), None):
            raise JobError(f"[fill] uses row.{name}, and {source} has no such column. {suggest(name, own)}")
        for name in self._product.finder.names:
            if (column := find_column(name, own)) in self.outline.filled.values():
                raise JobError(f'[fill] cannot write "{column}", since rows are matched by it.')

    def rows(self, only_changed: bool) -> Iterator[FilledRow]:
        for row in self._spool.rows(only_changed=only_changed):
            self.counts.rows += 1
            yield row
