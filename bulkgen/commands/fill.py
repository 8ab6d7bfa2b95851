"""`fill`: write the answers into the input's cells, as a file for a shop to import.

A base id identifies one row of the input, or one group of its rows, and links it to its answers.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.fill_feedback import require_no_feedback
from bulkgen.commands.refused_inputs import require_accepted_input
from bulkgen.commands.rewrite import open_publishable_output, rewrite_output
from bulkgen.commands.session import Session, load_last_schema
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RowError, option_name, suggest
from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import ErrorCell, convert_cell, format_value
from bulkgen.io.chunks import MAX_COLUMNS, ReadOptions, RowChunk
from bulkgen.io.columns import find_column
from bulkgen.io.formats import detect_format, read_chunks
from bulkgen.io.sources import fetch_input
from bulkgen.io.storage import get_storage, is_same_location
from bulkgen.output.chain import Chain, ChainedOutput, open_chain, require_usable
from bulkgen.output.fill import AnswerSource, FillTemplates
from bulkgen.output.fill_cells import CellChanges, Filler, FillInput
from bulkgen.output.fill_writer import (
    FILL_SUFFIXES,
    FilledRow,
    FillLayout,
    choose_encoding,
    find_workbook,
    write_filled,
)
from bulkgen.output.formulas import is_formula
from bulkgen.output.importers import Importer, detect_importer, select_columns
from bulkgen.output.locations import resolve_against_output
from bulkgen.output.parquet import InputColumnsReader, read_manifest, read_tables
from bulkgen.plan.grouping import Expression, RowCells, group_key, split_chunk
from bulkgen.plan.reshape import GROUP_ROWS
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.images import ImageLoader
from bulkgen.prompts.render import RenderContext, Renderer
from bulkgen.records import (
    DUPLICATE,
    STATE_COLUMN,
    FilledCell,
    Json,
    Manifest,
    RequestTemplate,
    Shape,
    decode_row_state,
)
from bulkgen.state.counts import count_rows
from bulkgen.state.filled import FilledCells
from bulkgen.state.temp_tables import FillLevel, FillTable
from bulkgen.state.writer import flag_unwritten_changes
from bulkgen.text import format_count, shorten


class FillOptions(NamedTuple):
    """Which rows and columns `fill` writes, and in what form."""

    only_changed: bool = False
    raw: bool = False
    # Each of these is the name of a further column to write, or several names with commas between them.
    columns: Sequence[str] = ()
    all_columns: bool = False


def validate_fill(config: JobConfig, file: str) -> None:
    if Path(file).suffix.lower() not in FILL_SUFFIXES:
        raise JobError(f"Cannot tell what to write from the name {file}. End it in {', '.join(FILL_SUFFIXES)}.")
    if not config.filling.fill:
        raise JobError('The job has no [fill]. Add that line, and under it one such as: "Body" = "{{ content }}"')


def fill_input(session: Session, config: JobConfig, file: str, options: FillOptions) -> None:
    """Write the filled rows to a file that has passed `validate_fill`, and record which cells were filled."""
    journal = session.journal
    suffix = Path(file).suffix.lower()
    with fetch_input(config.files.input, config.files.rows) as source, open_publishable_output(session) as output_path:
        manifest = session.require_output_with_ids()
        if source_manifest := read_manifest(source):
            require_usable(ChainedOutput(config.files.input, source, source_manifest))
        # The file to fill can differ from the input that the job was run on.
        run_input = resolve_against_output(config.files.output, manifest.input)
        session.files.validate_destination(file)

        is_other_input = not is_same_location(config.files.input, run_input)
        output = ChainedOutput(config.files.output, output_path, manifest)
        with open_chain(output, session.context.interrupts.raise_if_interrupted) as job_chain:
            require_accepted_input(session, config, source, job_chain.outputs[1:], is_other_input=is_other_input)
            filler = _InputFiller(
                replace(session, output_path=output_path),
                config,
                manifest,
                source,
                options,
                job_chain=job_chain,
                is_other_input=is_other_input,
            )
            workbook = find_workbook(source) if suffix == ".xlsx" else None
            with journal.transaction():
                filler.read_input(
                    keep_types=suffix == ".parquet",
                    is_verbatim=suffix != ".parquet" and not workbook,
                    escape=suffix in (".csv", ".tsv") and not options.raw,
                )
        with get_storage(file).replace() as temporary_path:
            if workbook:
                filler.write_workbook(temporary_path, workbook)
            else:
                encoding = choose_encoding(source, config.reading.encoding, raw=options.raw)
                write_filled(temporary_path, suffix, filler.layout, filler.filled_rows(), encoding)
            # The cells are recorded before the file appears, so that every text that reaches the shop is known.
            with journal.transaction():
                if filler.filled_cells.commit():
                    flag_unwritten_changes(journal)
            rewrite_output(session)
    filler.report_result(file)


def _to_comparable(value: object) -> str:
    """Return a cell as text that is the same whether its column is typed or holds text."""
    return format_value(convert_cell(format_value(value)))


def _is_output(source: Path) -> bool:
    return source.is_file() and read_manifest(source) is not None


def _may_print_any_column(renderer: Renderer) -> bool:
    """Return whether a prompt can print columns that it does not name, through `row` or a group's `rows`."""
    return any(template.reads_any_column or GROUP_ROWS in template.finder.names for template in renderer.templates)


class _InputFiller:
    """This joins the input's rows to the output's answers, in temporary tables of the journal."""

    def __init__(
        self,
        session: Session,
        config: JobConfig,
        manifest: Manifest,
        source: Path,
        options: FillOptions,
        *,
        job_chain: Chain,
        is_other_input: bool,
    ) -> None:
        journal = session.journal
        self._session = session
        self._input_name = config.files.input
        self._reading = config.reading
        self._source = source
        self._options = options

        convert = detect_format(source).convert
        request_template = journal.last_request_template() or RequestTemplate()
        folder = Path(config.files.folder)
        library = TemplateFiles(RequestTemplate(data=request_template.data), folder)
        template_source = RenderContext(
            convert, ImageLoader(None).message_part, session.context.interrupts.raise_if_interrupted, (), library
        )
        self._job_chain = job_chain
        self._withdrawn_rows = 0
        shape = manifest.last_run.shape or Shape()
        if is_other_input and not _is_output(source):
            # The file is an export of the shop, so its rows are those that the first job of a chain has read.
            shape = manifest.last_run.feed_shape
        # A chained job's `id` column is that of the earlier output, which the shop's export does not have.
        own_id = None if manifest.last_run.upstream and config.reading.id == "id" else config.reading.id
        group = config.reading.group or (None if own_id else shape.group)
        self._templates = FillTemplates(config.filling.fill, template_source, load_last_schema(journal), shape.each)
        self._base_id = Expression(
            "group" if group else "id",
            group or own_id or shape.id or "id",
            template_source,
        )
        columns_used = manifest.last_run.columns_used or ()
        self._expected_columns = (*self._base_id.names, *config.filling.fill, *columns_used)
        # In the input that the job was run on, a row that repeats an id has failed, so it has no answer.
        self._ids_may_repeat = bool(config.reading.group) or is_other_input

        # Several rows have had each of these ids, in the last run or in the file that is filled.
        self._repeated_ids: set[str] = set()
        self._manifest = manifest

        self._staging = FillTable(journal)
        self.filled_cells = FilledCells(journal)
        renderer = Renderer(
            request_template, template_source._replace(template_files=TemplateFiles(request_template, folder))
        )
        prompt_columns = None if _may_print_any_column(renderer) else list(columns_used)
        fill_input = FillInput(convert, is_other_input, prompt_columns, self._read_with_records)
        self._filler = Filler(self._templates, self.filled_cells, fill_input)
        self._importer = Importer()
        # If the importer needs every variant of a product, this is the column that links them.
        self._product_column: str | None = None
        self._first_row_columns: list[str] = []
        self.layout = FillLayout(self._stage_answers(manifest, shape.each, len(config.filling.fill)))

        self._written_rows = 0
        self._answered_rows = 0
        self._changed_rows = 0
        self._escaped_cells = 0
        self._emptied_sheets: list[str] = []

    def read_input(self, *, keep_types: bool, is_verbatim: bool, escape: bool) -> None:
        """Fill every row of the input, and stage the result. `escape` quotes the texts that are formulas."""
        position_name = detect_format(self._source).row_noun
        for chunk in self._read_chunks(is_verbatim=is_verbatim):
            if not self.layout.input_names:
                self._detect_importer(chunk.column_names)
            self.layout.add_chunk(chunk)
            for unit in split_chunk(chunk, 1):
                if unit.problem:
                    # An importer may delete a variant whose line is missing, so no file is better than part of one.
                    raise JobError(
                        f"{position_name} {unit.line} of {self._input_name} cannot be read, so nothing was written: "
                        f"{unit.problem}."
                    )
                self._stage_row(unit.line, unit.members[0], keep_types=keep_types, escape=escape)
        self._validate_columns()
        check_cancelled = self._session.context.interrupts.raise_if_interrupted
        filled_columns = list(self.layout.filled_columns.values())
        require_no_feedback(self._job_chain, self._input_name, self._source, filled_columns, check_cancelled)
        self._require_same_first_rows()
        self._choose_columns()

    def filled_rows(self) -> Iterator[FilledRow]:
        """Yield the rows that belong in the file."""
        options = self._options
        level = FillLevel.UNFILLED if options.all_columns else FillLevel.FILLED
        names = self.layout.names
        # Shopify gives each further image a row. With nothing but its handle left, it would stand for a blank variant.
        has_variants = not options.all_columns and select_columns(names, [self._importer.variant_column])
        other_names = [name for name in names if name != self._product_column]
        for row in self._staging.rows(FillLevel.CHANGED if options.only_changed else level):
            has_own_text = any(name not in self._first_row_columns for name in row.changes)
            if has_variants and not has_own_text and not any(format_value(row.cells.get(name)) for name in other_names):
                continue
            self._written_rows += 1
            yield row

    def write_workbook(self, path: Path, workbook: Path) -> None:
        """Write the rows into a copy of the input's workbook."""
        # openpyxl is slow to load.
        from bulkgen.output.fill_workbook import WorkbookCopier
        from bulkgen.output.product_sheets import ProductKeys

        options = self._options
        keys = ProductKeys(self._base_id.names, lambda text: bool(self._staging.answers_for(text)))
        is_full = options.all_columns and not options.only_changed
        copier = WorkbookCopier(workbook, self._reading.sheet, None if options.all_columns else keys, is_full=is_full)
        copier.write(path, self.layout, self.filled_rows())
        self._emptied_sheets = copier.emptied_sheets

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
        for title in self._emptied_sheets:
            observer.info(
                f'Left out the products on the sheet "{title}", so that an import cannot reset them. '
                f"To keep them, pass {option_name('all_columns', True)}"
            )
        if self._withdrawn_rows:
            observer.info(
                f"Left out {format_count(self._withdrawn_rows, 'text')} made from what an earlier job has withdrawn"
            )
        if waiting := count_rows(self._session.journal).statuses["waiting"]:
            observer.info(f"Left out {format_count(waiting, 'text')} that no editor has approved yet")

    def _detect_importer(self, columns: list[str]) -> None:
        self._importer = detect_importer(columns)
        self._product_column = next(iter(select_columns(columns, self._importer.product_columns)), None)
        self._first_row_columns = select_columns(columns, self._importer.first_row_columns)
        self._filler.row_key_columns = select_columns(columns, self._importer.row_key_columns)

    def _stage_answers(self, manifest: Manifest, dimensions: list[str], template_count: int) -> list[str]:
        """Stage the output's answers by base id, and return the headings to fill, in the order of their templates."""
        rows = self._read_answers(manifest, dimensions)
        # The dicts serve as ordered sets.
        headings_by_template: list[dict[str, None]] = [{} for _ in range(template_count)]
        with self._session.journal.transaction():
            for index, (base_id, answer) in enumerate(self._templates.prepare_answers(rows)):
                self._staging.add_answer(base_id, index, answer)
                for template_headings, heading in zip(headings_by_template, answer.headings, strict=True):
                    template_headings[heading] = None
        headings = list(chain(*headings_by_template))
        if len(headings) > MAX_COLUMNS:
            raise JobError(f"[fill] would make {len(headings):,} columns, and the limit is {MAX_COLUMNS:,}.")
        return headings

    def _read_answers(
        self, manifest: Manifest, dimensions: list[str]
    ) -> Iterator[tuple[str, str | None, AnswerSource, Json]]:
        """Yield each output row's id, content, source and values of `each`."""
        each_columns = {name: manifest.input_columns[name] for name in dimensions}
        columns = ["id", "content", "error_code", "stale", STATE_COLUMN, *each_columns.values()]
        has_review = "review" in manifest.optional_columns
        if has_review:
            columns.append("review")
        for table in read_tables(self._session.output_path, columns):
            for values in python_rows(table):
                row = dict(zip(columns, values, strict=True))
                if row["error_code"] == DUPLICATE:
                    self._repeated_ids.add(row["id"].rsplit("/", len(dimensions))[0])
                    continue
                state = decode_row_state(row[STATE_COLUMN])
                is_edited = has_review and row["review"] == "edited"
                source = AnswerSource(state.content_hash or state.hash, row["stale"], is_edited)
                if row["content"] is not None and self._job_chain.is_withdrawn(state):
                    row["content"] = None
                    self._withdrawn_rows += 1
                yield row["id"], row["content"], source, {name: row[column] for name, column in each_columns.items()}

    def _read_chunks(self, *, is_verbatim: bool = False) -> Iterator[RowChunk]:
        reading = self._reading
        options = ReadOptions(
            reading.encoding,
            reading.delimiter,
            reading.sheet,
            self._expected_columns,
            keeps_errors=is_verbatim,
            keeps_digits=is_verbatim,
        )
        for chunk in read_chunks(self._source, options):
            self._session.context.interrupts.raise_if_interrupted()
            yield chunk

    def _read_with_records(self) -> Iterator[tuple[str, Json, list[FilledCell]]]:
        """Yield each input row with its base id and the records of its cells, as they were before this command."""
        stored = FilledCells(self._session.journal)
        rows = chain.from_iterable(chunk.rows for chunk in self._read_chunks())
        for base_id, product_rows in groupby(rows, self._find_product):
            cells = list(chain(*stored.for_base_id(base_id).values()))
            for index, row in enumerate(product_rows):
                yield base_id, row, [cell for cell in cells if cell.index == index]

    def _find_product(self, row: Json) -> str:
        """Return the row's id or group, or "" if it has none."""
        with suppress(RowError):
            return group_key(self._base_id, row)
        return ""

    def _stage_row(self, line: int, member: RowCells, *, keep_types: bool, escape: bool) -> None:
        row = {name: None if type(value) is ErrorCell else value for name, value in member.prompt_cells.items()}
        base_id = self._find_product(row)
        index_in_base = self._staging.next_index(base_id)
        if index_in_base and not self._ids_may_repeat:
            self._repeated_ids.add(base_id)
            base_id = ""

        changes = CellChanges({}, {}, {}, [])
        if answers := self._staging.answers_for(base_id):
            self._answered_rows += 1
            changes = self._filler.fill(row, base_id, index_in_base, answers, self.layout.filled_columns)
        level = FillLevel.FILLED if changes.imported or changes.texts or changes.withdrawn else FillLevel.UNFILLED
        # A text that the shop keeps only on the first row would never be seen to arrive in the others.
        ignored = self._first_row_columns if index_in_base else ()
        if changes.restored or any(name not in ignored or row.get(name) for name in changes.texts):
            level = FillLevel.CHANGED
            self._changed_rows += 1
        # A number that is in the shop already keeps its type.
        texts = changes.texts | {
            name: text for name, text in changes.imported.items() if isinstance(row.get(name), str)
        }
        if escape:
            formulas = {column: "'" + text for column, text in texts.items() if is_formula(text)}
            self._escaped_cells += len(formulas)
            texts |= formulas

        group = base_id if self._options.all_columns else ""
        if self._product_column:
            group = format_value(row.get(self._product_column))
        new_values = changes.restored | {name: text for name, text in texts.items() if text != row.get(name)}
        cells = member.prompt_cells
        if keep_types:
            cells = member.output_cells | {column: row.get(column) for column in self.layout.filled_columns.values()}
        self._staging.add_row(FilledRow(line, cells, new_values), level, group)

    def _require_same_first_rows(self) -> None:
        """Raise JobError if the first row with a repeated id is not the one that the run answered under that id."""
        if self._ids_may_repeat or not self._repeated_ids:
            return
        last_run = self._manifest.last_run
        each = last_run.shape.each if last_run.shape else []
        names = [name for name in last_run.columns_used or () if name in self.layout.input_names and name not in each]
        answered: dict[str, Json] = {}
        for row_id, cells in InputColumnsReader(self._session.output_path, self._manifest).rows(names):
            if (base_id := row_id.rsplit("/", len(each))[0]) in self._repeated_ids:
                answered.setdefault(base_id, self.filled_cells.original_inputs(row_id, cells))
        for row in chain.from_iterable(chunk.rows for chunk in self._read_chunks()):
            base_id = self._find_product(row)
            expected = answered.pop(base_id, {})
            found = self.filled_cells.original_inputs(base_id, row) if expected else {}
            if any(_to_comparable(found.get(name)) != _to_comparable(cell) for name, cell in expected.items()):
                raise JobError(
                    f'Several rows of {self._input_name} have had the id "{shorten(base_id, 60)}", and its text was '
                    "written for another of them. Give each row its own id, and run the job."
                )

    def _choose_columns(self) -> None:
        """Keep only the columns that identify a row, that the user has asked for, or that the importer needs."""
        columns = self.layout.input_names
        kept = set(self._base_id.finder.resolve(dict.fromkeys(columns)).values())
        for names in self._options.columns:
            # A column's own name may contain a comma.
            for name in [names] if find_column(names, columns) else next(csv.reader([names], skipinitialspace=True)):
                column = find_column(name, [*dict.fromkeys([*columns, *self.layout.filled_columns.values()])])
                if column is None:
                    raise JobError(
                        f'{option_name("columns")} names "{name}", and {self._input_name} has no such column. '
                        f"{suggest(name, columns)}"
                    )
                kept.add(column)
        kept.update(self._importer.needed_columns(columns, [*kept, *self.layout.filled_columns.values()]))
        if not self._options.all_columns:
            self.layout.kept_columns = kept

    def _validate_columns(self) -> None:
        """Raise JobError if the input lacks a column that is needed, or if the id column would be overwritten."""
        columns = self.layout.input_names
        input_name = self._input_name
        if not columns:
            raise JobError(f"{input_name} has no usable row.")
        finder = self._base_id.finder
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
            if column in self.layout.filled_columns.values():
                raise JobError(f'[fill] cannot write "{column}", since rows are matched by it.')
