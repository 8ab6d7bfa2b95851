"""Builds the file that `fill` writes, from the input and the answers of a job or of its steps.

A base id identifies one row of the input, or one group of its rows, and links it to its answers.
"""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple, Protocol

from bulkgen.commands.filling.feedback import require_no_feedback
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RowError, option_name, suggest
from bulkgen.io.cells import ErrorCell, format_value, to_comparable_text
from bulkgen.io.chunks import MAX_COLUMNS, ReadOptions, RowChunk
from bulkgen.io.columns import find_column
from bulkgen.io.formats import detect_format, read_chunks
from bulkgen.io.storage import get_storage
from bulkgen.output.fill import FillAnswer, FillTemplates, require_input_columns
from bulkgen.output.fill_cells import CellChanges, Filler, FillInput
from bulkgen.output.fill_results import ResultReader
from bulkgen.output.fill_writer import FilledRow, FillLayout, choose_encoding, find_workbook, write_filled
from bulkgen.output.formulas import is_formula
from bulkgen.output.importers import Importer, detect_importer, select_columns
from bulkgen.output.parquet import InputColumnsReader
from bulkgen.plan.grouping import Expression, RowCells, group_key, split_chunk
from bulkgen.prompts.render import RenderContext
from bulkgen.records import FilledCell, Json
from bulkgen.runtime import RunContext
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import FillLevel, FillTable
from bulkgen.text import format_count, shorten


class FillOptions(NamedTuple):
    """Which rows and columns `fill` writes, and in what form."""

    only_changed: bool = False
    raw: bool = False
    # Each of these is the name of a further column to write, or several names with commas between them.
    columns: Sequence[str] = ()
    all_columns: bool = False


class FillSource(NamedTuple):
    """The file that is filled. `path` is its local copy."""

    path: Path
    # Whether it is not the file that the job was run on.
    is_other_file: bool
    context: RenderContext


class Answers(Protocol):
    """The answers that the templates of `[fill]` make cells from."""

    templates: FillTemplates
    # There is one for each output that the answers come from. The first decides how rows are matched.
    readers: list[ResultReader]

    def read(self) -> Iterator[tuple[str, FillAnswer]]:
        """Yield each answer with its base id."""


class ImportFile:
    """Joins the input's rows to the answers, in temporary tables of `journal`, which has the filled cells' records."""

    def __init__(
        self,
        config: JobConfig,
        context: RunContext,
        journal: Journal,
        source: FillSource,
        answers: Answers,
        options: FillOptions,
    ) -> None:
        self._context = context
        self._journal = journal
        self._input_name = config.files.input
        self._reading = config.reading
        self._source = source.path
        self._options = options
        self._readers = answers.readers
        self._templates = answers.templates

        first = answers.readers[0]
        # A chained job's `id` column is that of the earlier output, which the shop's export does not have.
        is_chained = first.output.manifest.last_run.upstream
        own_id = None if is_chained and config.reading.id == "id" else config.reading.id
        group = config.reading.group or (None if own_id else first.shape.group)
        self._base_id = Expression(
            "group" if group else "id", group or own_id or first.shape.id or "id", source.context
        )
        columns_used = (reader.output.manifest.last_run.columns_used or () for reader in self._readers)
        self._expected_columns = (*self._base_id.names, *config.filling.fill, *chain(*columns_used))
        # In the input that the job was run on, a row that repeats an id has failed, so it has no answer.
        self._ids_may_repeat = bool(config.reading.group) or source.is_other_file
        # Several rows of the file that is filled have each of these ids.
        self._repeated_ids: set[str] = set()

        self._staging = FillTable(journal)
        self._filled_cells = FilledCells(journal)
        fill_input = FillInput(source.context.convert, source.is_other_file, self._read_with_records)
        self._filler = Filler(self._templates, self._filled_cells, fill_input)
        self._importer = Importer()
        # If the importer needs every variant of a product, this is the column that links them.
        self._product_column: str | None = None
        self._first_row_columns: list[str] = []
        self._layout = FillLayout(self._stage_answers(answers))

        self._written_rows = 0
        self._answered_rows = 0
        self._changed_rows = 0
        self._escaped_cells = 0
        self._emptied_sheets: list[str] = []

    def write(self, file: str, save_records: Callable[[FilledCells], None], *, waiting_rows: int) -> None:
        """Write the file, and report the result. `save_records` must store the staged records for good."""
        suffix = Path(file).suffix.lower()
        raw = self._options.raw
        workbook = find_workbook(self._source) if suffix == ".xlsx" else None
        with self._journal.transaction():
            self._read_input(
                keep_types=suffix == ".parquet",
                is_verbatim=suffix != ".parquet" and not workbook,
                escape=suffix in (".csv", ".tsv") and not raw,
            )
        with get_storage(file).replace() as temporary_path:
            if workbook:
                self._write_workbook(temporary_path, workbook)
            else:
                encoding = choose_encoding(self._source, self._reading.encoding, raw=raw)
                write_filled(temporary_path, suffix, self._layout, self._list_rows(), encoding)
            # The cells are recorded before the file appears, so that every text that reaches the shop is known.
            save_records(self._filled_cells)
        self._report_result(file, waiting_rows)

    def _read_input(self, *, keep_types: bool, is_verbatim: bool, escape: bool) -> None:
        """Fill every row of the input, and stage the result. `escape` quotes the texts that are formulas."""
        position_name = detect_format(self._source).row_noun
        for chunk in self._read_chunks(is_verbatim=is_verbatim):
            if not self._layout.input_names:
                self._detect_importer(chunk.column_names)
            self._layout.add_chunk(chunk)
            for unit in split_chunk(chunk, 1):
                if unit.problem:
                    # An importer may delete a variant whose line is missing, so no file is better than part of one.
                    raise JobError(
                        f"{position_name} {unit.line} of {self._input_name} cannot be read, so nothing was written: "
                        f"{unit.problem}."
                    )
                self._stage_row(unit.line, unit.members[0], keep_types=keep_types, escape=escape)
        self._validate_columns()
        check_cancelled = self._context.interrupts.raise_if_interrupted
        filled_columns = list(self._layout.filled_columns.values())
        require_no_feedback(self._readers[0].chain, self._input_name, self._source, filled_columns, check_cancelled)
        for reader in self._readers:
            self._require_same_first_rows(reader)
        self._choose_columns()

    def _list_rows(self) -> Iterator[FilledRow]:
        """Yield the rows that belong in the file."""
        options = self._options
        level = FillLevel.UNFILLED if options.all_columns else FillLevel.FILLED
        names = self._layout.names
        # Shopify gives each further image a row. With nothing but its handle left, it would stand for a blank variant.
        has_variants = not options.all_columns and select_columns(names, [self._importer.variant_column])
        other_names = [name for name in names if name != self._product_column]
        for row in self._staging.rows(FillLevel.CHANGED if options.only_changed else level):
            has_own_text = any(name not in self._first_row_columns for name in row.changes)
            if has_variants and not has_own_text and not any(format_value(row.cells.get(name)) for name in other_names):
                continue
            self._written_rows += 1
            yield row

    def _write_workbook(self, path: Path, workbook: Path) -> None:
        """Write the rows into a copy of the input's workbook."""
        # openpyxl is slow to load.
        from bulkgen.output.fill_workbook import WorkbookCopier
        from bulkgen.output.product_sheets import ProductKeys

        options = self._options
        keys = ProductKeys(self._base_id.names, lambda text: bool(self._staging.answers_for(text)))
        is_full = options.all_columns and not options.only_changed
        copier = WorkbookCopier(workbook, self._reading.sheet, None if options.all_columns else keys, is_full=is_full)
        copier.write(path, self._layout, self._list_rows())
        self._emptied_sheets = copier.emptied_sheets

    def _report_result(self, file: str, waiting_rows: int) -> None:
        """Tell the observer what was written, and what was left out."""
        observer = self._context.observer
        if not self._answered_rows:
            observer.warn(
                f"No row of {self._input_name} has an id that the output has. Check the job's id or group setting."
            )
        if self._escaped_cells:
            observer.warn(
                f"{format_count(self._escaped_cells, 'filled cell')} got a leading quote, because a spreadsheet would "
                f"read the text as a formula. For a shop's import, pass {option_name('raw', True)}."
            )
        if self._written_rows:
            observer.info(
                f"Wrote {format_count(self._written_rows, 'row')} to {file}, of which {self._changed_rows:,} changed"
            )
        else:
            observer.info(f"Wrote {file} with no rows, because there is nothing to import")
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
        if withdrawn := sum(reader.withdrawn_rows for reader in self._readers):
            observer.info(f"Left out {format_count(withdrawn, 'text')} made from what an earlier job has withdrawn")
        if waiting_rows:
            observer.info(f"Left out {format_count(waiting_rows, 'text')} that no editor has approved yet")

    def _detect_importer(self, columns: list[str]) -> None:
        self._importer = detect_importer(columns)
        self._product_column = next(iter(select_columns(columns, self._importer.product_columns)), None)
        self._first_row_columns = select_columns(columns, self._importer.first_row_columns)
        self._filler.row_key_columns = select_columns(columns, self._importer.row_key_columns)

    def _stage_answers(self, answers: Answers) -> list[str]:
        """Stage the answers by base id, and return the headings to fill, in the order of their templates."""
        # The inner dicts serve as ordered sets.
        headings_by_template: dict[int, dict[str, None]] = {}
        with self._journal.transaction():
            for position, (base_id, answer) in enumerate(answers.read()):
                self._staging.add_answer(base_id, position, answer)
                for index, heading in answer.headings:
                    headings_by_template.setdefault(index, {})[heading] = None
        headings = [heading for index in sorted(headings_by_template) for heading in headings_by_template[index]]
        if len(headings) > MAX_COLUMNS:
            raise JobError(f"[fill] would make {len(headings):,} columns, and the limit is {MAX_COLUMNS:,}.")
        return headings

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
            self._context.interrupts.raise_if_interrupted()
            yield chunk

    def _read_with_records(self) -> Iterator[tuple[str, Json, list[FilledCell]]]:
        """Yield each input row with its base id and the records of its cells, as they were before this command."""
        stored = FilledCells(self._journal)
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
            changes = self._filler.fill(row, base_id, index_in_base, answers, self._layout.filled_columns)
        level = FillLevel.FILLED if changes.imported or changes.texts else FillLevel.UNFILLED
        # A text that the shop keeps only on the first row would never be seen to arrive in the others.
        ignored = self._first_row_columns if index_in_base else ()
        if changes.restored or changes.withdrawn or any(name not in ignored or row.get(name) for name in changes.texts):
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
            cells = member.output_cells | {column: row.get(column) for column in self._layout.filled_columns.values()}
        self._staging.add_row(FilledRow(line, cells, new_values), level, group)

    def _require_same_first_rows(self, reader: ResultReader) -> None:
        """Raise JobError if the first row with a repeated id is not the one that the run answered under that id."""
        repeated_ids = self._repeated_ids | reader.repeated_ids
        if self._ids_may_repeat or not repeated_ids:
            return
        output = reader.output
        last_run = output.manifest.last_run
        each = last_run.shape.each if last_run.shape else []
        names = [name for name in last_run.columns_used or () if name in self._layout.input_names and name not in each]
        answered: dict[str, Json] = {}
        for row_id, cells in InputColumnsReader(output.path, output.manifest).rows(names):
            if (base_id := row_id.rsplit("/", len(each))[0]) in repeated_ids:
                answered.setdefault(base_id, self._filled_cells.original_values(base_id, cells))
        for row in chain.from_iterable(chunk.rows for chunk in self._read_chunks()):
            base_id = self._find_product(row)
            expected = answered.pop(base_id, {})
            found = self._filled_cells.original_values(base_id, row) if expected else {}
            if any(to_comparable_text(found.get(name)) != to_comparable_text(cell) for name, cell in expected.items()):
                raise JobError(
                    f'Several rows of {self._input_name} have had the id "{shorten(base_id, 60)}", and its text was '
                    "written for another of them. Give each row its own id, and run the job."
                )

    def _choose_columns(self) -> None:
        """Keep only the columns that identify a row, that the user has asked for, or that the importer needs."""
        columns = self._layout.input_names
        kept = set(self._base_id.finder.resolve(dict.fromkeys(columns)).values())
        for names in self._options.columns:
            # A column's own name may contain a comma.
            for name in [names] if find_column(names, columns) else next(csv.reader([names], skipinitialspace=True)):
                column = find_column(name, [*dict.fromkeys([*columns, *self._layout.filled_columns.values()])])
                if column is None:
                    raise JobError(
                        f'{option_name("columns")} names "{name}", and {self._input_name} has no such column. '
                        f"{suggest(name, columns)}"
                    )
                kept.add(column)
        kept.update(self._importer.needed_columns(columns, [*kept, *self._layout.filled_columns.values()]))
        if not self._options.all_columns:
            self._layout.kept_columns = kept

    def _validate_columns(self) -> None:
        """Raise JobError if the input lacks a column that is needed, or if the id column would be overwritten."""
        columns = self._layout.input_names
        input_name = self._input_name
        if not columns:
            raise JobError(f"{input_name} has no usable row.")
        finder = self._base_id.finder
        finder.resolve(dict.fromkeys(columns))
        if missing := min(finder.missing_names, default=None):
            raise JobError(
                f'Rows are matched by "{missing}", and {input_name} has no such column. {suggest(missing, columns)}'
            )
        require_input_columns(self._templates.cells, columns, input_name)
        for name in finder.names:
            column = find_column(name, columns)
            if column in self._layout.filled_columns.values():
                raise JobError(f'[fill] cannot write "{column}", since rows are matched by it. Fill another column.')
