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
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RowError, suggest
from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import escaped_cell
from bulkgen.io.chunks import MAX_COLUMNS, ReadOptions
from bulkgen.io.columns import find_column
from bulkgen.io.formats import format_of, read_chunks
from bulkgen.io.sources import local_input
from bulkgen.io.storage import same_location, storage_for
from bulkgen.output.fill import Filler, Fillings, FillTemplates
from bulkgen.output.fill_writer import FILL_SUFFIXES, FilledRow, Outline, write_filled
from bulkgen.output.parquet import read_tables
from bulkgen.plan.grouping import Expression, Member, group_value, units_of
from bulkgen.prompts.files import Library
from bulkgen.prompts.images import Images
from bulkgen.prompts.render import Source
from bulkgen.records import DUPLICATE, Manifest, RequestTemplate, Shape
from bulkgen.runtime import RunContext
from bulkgen.state.counts import count_rows
from bulkgen.state.filled import FilledCells
from bulkgen.state.temp_tables import FillTable
from bulkgen.state.writer import note_amended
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


def fill(config: JobConfig, file: str, context: RunContext, *, only_changed: bool, raw: bool) -> Filled:
    if (suffix := Path(file).suffix.lower()) not in FILL_SUFFIXES:
        raise JobError(f"Cannot tell what to write from the name {file}. End it in {', '.join(FILL_SUFFIXES)}.")
    if not config.publishing.fill:
        raise JobError('The job has no [fill]. Add that line, and under it one such as: "Body" = "{{ content }}"')
    with amending(config, context) as session, local_input(config.files.input) as source:
        journal, manifest = session.journal, session.require_output()
        require_ids(manifest)
        own_input = beside(config.files.output, manifest.input)
        for files in (session.files, session.files._replace(input=own_input)):
            files.require_other(file)
        work = _Fill(config, session, source, context, is_elsewhere=not same_location(config.files.input, own_input))
        with journal.transaction():
            work.read(is_typed=suffix == ".parquet", escapes=suffix in (".csv", ".tsv") and not raw)
        with storage_for(file).replacing() as draft:
            write_filled(draft, suffix, work.outline, work.rows(only_changed), has_mark=not raw and _wants_mark(source))
            # Recorded before the file is there, so that no text reaches the shop unknown to us.
            with journal.transaction():
                if work.filled.adopt():
                    note_amended(journal)
            republish(session, context)
        if not work.counts.answered_rows:
            context.observer.warn(f"No row of {config.files.input} has an id that the output has. Check id or group.")
        if escaped := work.counts.escaped:
            context.observer.warn(
                f"{count_of(escaped, 'filled cell')} would be a formula in a spreadsheet, and got a leading quote. "
                "For a shop's import, pass --raw."
            )
        work.counts.waiting = count_rows(journal).statuses["waiting"]
        return work.counts


def _wants_mark(source: Path) -> bool:
    """A text file keeps its own byte-order mark, or its lack of one. Excel needs it to read UTF-8."""
    if format_of(source).name != "delimited" or not source.is_file():
        return True
    with source.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


class _Fill:
    def __init__(
        self, config: JobConfig, session: Session, source: Path, context: RunContext, *, is_elsewhere: bool
    ) -> None:
        self._config, self._session, self._source, self._context = config, session, source, context
        journal, manifest, convert = session.journal, session.require_output(), format_of(source).convert
        library = Library(
            RequestTemplate(data=(journal.last_request_template() or RequestTemplate()).data), Path(config.files.folder)
        )
        templates = Source(convert, Images(None).part, context.interrupts.raise_if_any, (), library)
        shape = manifest.last_run.shape or Shape()
        self._fill_templates = FillTemplates(config.publishing.fill, templates, last_schema(journal), shape.each)
        self._product = Expression(
            "group" if config.reading.group else "id",
            config.reading.group or config.reading.id or shape.id or "id",
            templates,
        )
        self._expected = (*self._product.names, *config.publishing.fill, *(manifest.last_run.columns_used or ()))
        # In the job's own input, a repeated id is a row that failed.
        self._may_repeat = bool(config.reading.group) or is_elsewhere
        self._staging, self.filled, self.counts = FillTable(journal), FilledCells(journal), Filled()
        self._filler = Filler(self._fill_templates, self.filled, convert, is_elsewhere=is_elsewhere)
        self.outline = Outline(self._spool_answers(manifest, shape.each))

    def _spool_answers(self, manifest: Manifest, each: list[str]) -> list[str]:
        """Returns the headings, in the order of their templates."""
        tables = read_tables(
            self._session.output_path, ["id", "content", "error_code", *map(manifest.carried.__getitem__, each)]
        )
        lines = (
            (row_id, content, dict(zip(each, choices, strict=True)))
            for table in tables
            for row_id, content, code, *choices in python_rows(table)
            if code != DUPLICATE
        )
        headings: list[dict[str, None]] = [{} for _ in self._config.publishing.fill]
        with self._session.journal.transaction():
            for place, (product, answer) in enumerate(self._fill_templates.answers(lines)):
                self._staging.add_answer(product, place, answer)
                for found, heading in zip(headings, answer.headings, strict=True):
                    found[heading] = None
        if len(wanted := list(chain(*headings))) > MAX_COLUMNS:
            raise JobError(f"[fill] would make {len(wanted):,} columns, and the limit is {MAX_COLUMNS:,}.")
        return wanted

    def read(self, *, is_typed: bool, escapes: bool) -> None:
        config, place = self._config, format_of(self._source).place
        for batch in read_chunks(
            self._source,
            ReadOptions(config.reading.encoding, config.reading.delimiter, config.reading.sheet, self._expected),
        ):
            self._context.interrupts.raise_if_any()
            self.outline.learn(batch)
            for unit in units_of(batch, 1):
                if unit.problem:
                    self._context.observer.warn(
                        f"{place} {unit.line} of {config.files.input} is left out: {unit.problem}."
                    )
                else:
                    self._add(unit.members[0], is_typed=is_typed, escapes=escapes)
        self._require_columns()
        self.counts.left_alone, self.counts.first_left_alone = self._filler.left_alone, self._filler.first_left_alone

    def _add(self, member: Member, *, is_typed: bool, escapes: bool) -> None:
        row, product, fillings = member.seen, "", Fillings({}, {})
        with suppress(RowError):
            product = group_value(self._product, row)
        place = self._staging.next_place(product)
        if place and not self._may_repeat:
            product = ""
        if answers := self._staging.answers_for(product):
            self.counts.answered_rows += 1
            fillings = self._filler.fill(row, product, place, answers, self.outline.filled)
        texts = {column: escaped_cell(text) for column, text in fillings.texts.items()} if escapes else fillings.texts
        self.counts.escaped += sum(text != fillings.texts[column] for column, text in texts.items())
        self.counts.changed_rows += any(fillings)
        if is_typed:
            row = member.carried | {column: row.get(column) for column in self.outline.filled.values()}
        self._staging.add_row(product, FilledRow(row | fillings.restored, texts), is_changed=any(fillings))

    def _require_columns(self) -> None:
        own, source = self.outline.own_names, self._config.files.input
        if not own:
            raise JobError(f"{source} has no usable row.")
        self._product.finder.columns(dict.fromkeys(own))
        if name := min(self._product.finder.missing, default=None):
            raise JobError(f'Rows are matched by "{name}", and {source} has no such column. {suggest(name, own)}')
        if name := next((name for name in self._fill_templates.input_names if find_column(name, own) is None), None):
            raise JobError(f"[fill] uses row.{name}, and {source} has no such column. {suggest(name, own)}")
        for name in self._product.finder.names:
            if (column := find_column(name, own)) in self.outline.filled.values():
                raise JobError(f'[fill] cannot write "{column}", since rows are matched by it.')

    def rows(self, only_changed: bool) -> Iterator[FilledRow]:
        for row in self._staging.rows(only_changed=only_changed):
            self.counts.rows += 1
            yield row
