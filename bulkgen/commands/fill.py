"""`fill`: write a copy of the input with the answers in its cells.

In this module a product is one row of the input, or one group of its rows. Its id links it to its answers.
"""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from bulkgen.commands.files import resolve_against_output
from bulkgen.commands.rewrite import rewrite_output
from bulkgen.commands.session import Session, load_last_schema
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RowError, option_name, suggest
from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import escape_formula
from bulkgen.io.chunks import MAX_COLUMNS, ReadOptions
from bulkgen.io.columns import find_column
from bulkgen.io.formats import detect_format, read_chunks
from bulkgen.io.sources import fetch_input
from bulkgen.io.storage import get_storage, is_same_location
from bulkgen.output.fill import CellChanges, Filler, FillTemplates
from bulkgen.output.fill_writer import FILL_SUFFIXES, FilledRow, FillLayout, write_filled
from bulkgen.output.parquet import read_tables
from bulkgen.plan.grouping import Expression, RowCells, group_key, split_chunk
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.images import ImageLoader
from bulkgen.prompts.render import RenderContext
from bulkgen.records import DUPLICATE, Manifest, RequestTemplate, Shape
from bulkgen.state.counts import count_rows
from bulkgen.state.filled import FilledCells
from bulkgen.state.temp_tables import FillTable
from bulkgen.state.writer import flag_unwritten_changes
from bulkgen.text import format_count, shorten


def validate_fill(config: JobConfig, file: str) -> None:
    if Path(file).suffix.lower() not in FILL_SUFFIXES:
        raise JobError(f"Cannot tell what to write from the name {file}. End it in {', '.join(FILL_SUFFIXES)}.")
    if not config.publishing.fill:
        raise JobError('The job has no [fill]. Add that line, and under it one such as: "Body" = "{{ content }}"')


def fill_input(session: Session, config: JobConfig, file: str, *, only_changed: bool, raw: bool) -> None:
    """Write the filled rows to a file that has passed `validate_fill`, and record which cells were filled."""
    journal = session.journal
    suffix = Path(file).suffix.lower()
    with fetch_input(config.files.input, config.files.rows) as source:
        manifest = session.require_output_with_ids()
        # The file to fill can differ from the input that the job was run on. Neither may be replaced.
        run_input = resolve_against_output(config.files.output, manifest.input)
        session.files.validate_destination(file)
        session.files._replace(input=run_input).validate_destination(file)

        is_other_input = not is_same_location(config.files.input, run_input)
        filler = _InputFiller(session, config, manifest, source, is_other_input=is_other_input)
        with journal.transaction():
            filler.read_input(keep_types=suffix == ".parquet", escape=suffix in (".csv", ".tsv") and not raw)
        with get_storage(file).replace() as temporary_path:
            has_bom = not raw and _needs_bom(source)
            write_filled(temporary_path, suffix, filler.outline, filler.filled_rows(only_changed), with_bom=has_bom)
            # The cells are recorded before the file appears, so that every text that reaches the shop is known.
            with journal.transaction():
                if filler.filled_cells.commit():
                    flag_unwritten_changes(journal)
            rewrite_output(session)
    filler.report_result(file)


def _needs_bom(source: Path) -> bool:
    """Return whether to write a byte-order mark. Excel needs one, but a text input's own choice is kept."""
    if detect_format(source).name != "delimited" or not source.is_file():
        return True
    with source.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


class _InputFiller:
    """This joins the input's rows to the output's answers, in temporary tables of the journal."""

    def __init__(
        self, session: Session, config: JobConfig, manifest: Manifest, source: Path, *, is_other_input: bool
    ) -> None:
        journal = session.journal
        self._session = session
        self._input_name = config.files.input
        self._reading = config.reading
        self._source = source

        convert = detect_format(source).convert
        data = (journal.last_request_template() or RequestTemplate()).data
        library = TemplateFiles(RequestTemplate(data=data), Path(config.files.folder))
        template_source = RenderContext(
            convert, ImageLoader(None).message_part, session.context.interrupts.raise_if_interrupted, (), library
        )
        shape = manifest.last_run.shape or Shape()
        self._templates = FillTemplates(config.publishing.fill, template_source, load_last_schema(journal), shape.each)
        self._product_id = Expression(
            "group" if config.reading.group else "id",
            config.reading.group or config.reading.id or shape.id or "id",
            template_source,
        )
        columns_used = manifest.last_run.columns_used or ()
        self._expected_columns = (*self._product_id.names, *config.publishing.fill, *columns_used)
        # In the input that the job was run on, a row that repeats an id has failed, so it has no answer.
        self._ids_may_repeat = bool(config.reading.group) or is_other_input

        self._staging = FillTable(journal)
        self.filled_cells = FilledCells(journal)
        self._filler = Filler(self._templates, self.filled_cells, convert, is_other_file=is_other_input)
        self.outline = FillLayout(self._stage_answers(manifest, shape.each, len(config.publishing.fill)))

        self._written_rows = 0
        self._answered_rows = 0
        self._changed_rows = 0
        self._escaped_cells = 0

    def read_input(self, *, keep_types: bool, escape: bool) -> None:
        """Fill every row of the input, and stage the result. `escape` quotes cells that look like formulas."""
        context = self._session.context
        position_name = detect_format(self._source).row_noun
        options = ReadOptions(
            self._reading.encoding, self._reading.delimiter, self._reading.sheet, self._expected_columns
        )
        for chunk in read_chunks(self._source, options):
            context.interrupts.raise_if_interrupted()
            self.outline.add_chunk(chunk)
            for unit in split_chunk(chunk, 1):
                if unit.problem:
                    context.observer.warn(
                        f"{position_name} {unit.line} of {self._input_name} is left out: {unit.problem}."
                    )
                else:
                    self._stage_row(unit.members[0], keep_types=keep_types, escape=escape)
        self._validate_columns()

    def filled_rows(self, only_changed: bool) -> Iterator[FilledRow]:
        for row in self._staging.rows(only_changed=only_changed):
            self._written_rows += 1
            yield row

    def report_result(self, file: str) -> None:
        """Tell the observer what was written, and what was left out."""
        observer = self._session.context.observer
        if not self._answered_rows:
            observer.warn(f"No row of {self._input_name} has an id that the output has. Check id or group.")
        if self._escaped_cells:
            observer.warn(
                f"{format_count(self._escaped_cells, 'filled cell')} would be a formula in a spreadsheet, "
                f"and got a leading quote. For a shop's import, pass {option_name('raw', True)}."
            )
        observer.info(
            f"Wrote {format_count(self._written_rows, 'row')} to {file}, of which {self._changed_rows:,} changed"
        )
        if self._filler.left_alone:
            example = shorten(self._filler.first_left_alone, 120)
            observer.info(
                f"Left the shop's own edit in {format_count(self._filler.left_alone, 'cell')}, such as {example}"
            )
        if waiting := count_rows(self._session.journal).statuses["waiting"]:
            observer.info(f"Left out {format_count(waiting, 'text')} that no editor has approved yet")

    def _stage_answers(self, manifest: Manifest, dimensions: list[str], template_count: int) -> list[str]:
        """Stage the output's answers by product, and return the headings to fill, in the order of their templates."""
        columns = ["id", "content", "error_code", *(manifest.input_columns[name] for name in dimensions)]
        rows = (
            (row_id, content, dict(zip(dimensions, values, strict=True)))
            for table in read_tables(self._session.output_path, columns)
            for row_id, content, error_code, *values in python_rows(table)
            if error_code != DUPLICATE
        )
        # The dicts serve as ordered sets.
        headings_by_template: list[dict[str, None]] = [{} for _ in range(template_count)]
        with self._session.journal.transaction():
            for index, (product, answer) in enumerate(self._templates.prepare_answers(rows)):
                self._staging.add_answer(product, index, answer)
                for template_headings, heading in zip(headings_by_template, answer.headings, strict=True):
                    template_headings[heading] = None
        headings = list(chain(*headings_by_template))
        if len(headings) > MAX_COLUMNS:
            raise JobError(f"[fill] would make {len(headings):,} columns, and the limit is {MAX_COLUMNS:,}.")
        return headings

    def _stage_row(self, member: RowCells, *, keep_types: bool, escape: bool) -> None:
        row = member.prompt_cells
        product = ""
        with suppress(RowError):
            product = group_key(self._product_id, row)
        index_in_product = self._staging.next_index(product)
        if index_in_product and not self._ids_may_repeat:
            product = ""

        changes = CellChanges({}, {})
        if answers := self._staging.answers_for(product):
            self._answered_rows += 1
            changes = self._filler.fill(row, product, index_in_product, answers, self.outline.filled_columns)
        is_changed = any(changes)
        self._changed_rows += is_changed
        texts = changes.texts
        if escape:
            texts = {column: escape_formula(text) for column, text in texts.items()}
            self._escaped_cells += sum(text != changes.texts[column] for column, text in texts.items())
        if keep_types:
            row = member.output_cells | {column: row.get(column) for column in self.outline.filled_columns.values()}
        self._staging.add_row(product, FilledRow(row | changes.restored, texts), is_changed=is_changed)

    def _validate_columns(self) -> None:
        """Raise JobError if the input lacks a column that is needed, or if the id column would be overwritten."""
        columns = self.outline.input_names
        input_name = self._input_name
        if not columns:
            raise JobError(f"{input_name} has no usable row.")
        finder = self._product_id.finder
        finder.resolve(dict.fromkeys(columns))
        if missing := min(finder.missing_names, default=None):
            raise JobError(
                f'Rows are matched by "{missing}", and {input_name} has no such column. {suggest(missing, columns)}'
            )
        for name in self._templates.input_names:
            if name and find_column(name, columns) is None:
                raise JobError(f"[fill] uses row.{name}, and {input_name} has no such column. {suggest(name, columns)}")
        for name in finder.names:
            column = find_column(name, columns)
            if column in self.outline.filled_columns.values():
                raise JobError(f'[fill] cannot write "{column}", since rows are matched by it.')
