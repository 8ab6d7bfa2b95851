"""Works out which cells of an input row `fill` changes, and records the text that each cell was given.

A product is the id or the group value by which input rows are matched with answers. With `group` a product has several
input rows, and with `each` it has several answers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from bulkgen.errors import JobError, RowError, suggest
from bulkgen.io.cells import convert_value, normalize_value
from bulkgen.io.columns import RowView, find_column
from bulkgen.output.schema_columns import build_schema_columns
from bulkgen.prompts.render import RenderContext
from bulkgen.prompts.templates import Template
from bulkgen.records import FilledCell, Json
from bulkgen.state.filled import (
    FilledCells,
    find_filled_cell,
    hash_cell,
    record_filled_text,
    update_filled_cell,
    with_original_values,
)
from bulkgen.text import encode_json
from bulkgen.validation.schema import Schema


class FillAnswer(NamedTuple):
    """One row of the output, prepared for the templates of `[fill]`."""

    row_id: str
    content: str | None
    # These are None if the row has no content, or if its content does not fit the current schema.
    variables: Json | None
    # Each template has one rendered heading.
    headings: list[str]


class CellChanges(NamedTuple):
    """The cells of a row that differ from the input, by column."""

    texts: dict[str, str]
    # A cell whose generated text was withdrawn gets its original value back.
    restored: Json


class FillTemplates:
    """The compiled templates of `[fill]`. Each entry has one template for its heading and one for its cells."""

    def __init__(
        self, fill: Mapping[str, str], source: RenderContext, schema: Schema | None, each_names: list[str]
    ) -> None:
        source = source._replace(convert=convert_value)
        self._heading_templates = [source.compile(f'The heading of [fill] "{heading}"', heading) for heading in fill]
        self._cell_templates = [source.compile(f'[fill] "{heading}"', text) for heading, text in fill.items()]
        self._schema = schema
        self._each_names = each_names
        self._field_names = list(build_schema_columns(schema.document)) if schema else []
        for template in self._heading_templates:
            _check_variables(template, each_names)
        for template in self._cell_templates:
            _check_variables(template, ["content", *self._field_names, *each_names])

    @property
    def input_names(self) -> list[str]:
        """The input columns that the templates refer to as `row.NAME`."""
        return [
            name
            for template in self._cell_templates
            for name in template.finder.names
            if name not in template.variables
        ]

    def prepare_answers(self, rows: Iterable[tuple[str, str | None, Json]]) -> Iterator[tuple[str, FillAnswer]]:
        """Yield the product and the answer of each output row, given its id, its content and its values of `each`."""
        for row_id, content, each_values in rows:
            if self._each_names and all(value is None for value in each_values.values()):
                continue  # The list that `each` runs over was empty for this row.
            variables = self._build_variables(content, each_values)
            with _naming_row_in_errors(row_id):
                headings = [template.render(each_values) for template in self._heading_templates]
            product = row_id.rsplit("/", len(self._each_names))[0]
            yield product, FillAnswer(row_id, content, variables, headings)

    def render_cells(self, answer: FillAnswer, row: RowView) -> list[str]:
        """Return the text of each template. All are empty if the answer has no usable content."""
        with _naming_row_in_errors(answer.row_id):
            return [
                template.render(answer.variables, row) if answer.variables else "" for template in self._cell_templates
            ]

    def _build_variables(self, content: str | None, each_values: Json) -> Json | None:
        if content is None:
            return None
        fields = self._schema.parse_fields(content) if content and self._schema and self._field_names else {}
        if fields is None:
            return None
        return {"content": content} | dict.fromkeys(self._field_names) | fields | each_values


class Filler:
    """Fills input rows one at a time. `is_elsewhere` means that they come from another file than the job's input."""

    def __init__(
        self, templates: FillTemplates, filled_cells: FilledCells, convert: Callable[[Any], Any], *, is_other_file: bool
    ) -> None:
        self._templates = templates
        self._filled_cells = filled_cells
        self._convert = convert
        self._is_other_file = is_other_file
        # A cell that someone has edited in the shop is left alone. These count such cells, and describe the first.
        self.left_alone = 0
        self.first_left_alone = ""

    def fill(
        self, row: Json, product: str, index: int, answers: list[FillAnswer], columns: Mapping[str, str]
    ) -> CellChanges:
        """Return the changes that a product's answers make to one of its input rows.

        `index` is the row's index among the rows of its product, and `columns` maps each heading to its column.
        """
        cells_by_id = self._filled_cells.for_product(product)
        product_cells = [cell for cells in cells_by_id.values() for cell in cells]
        original_row = RowView(with_original_values(row, index, product_cells), self._convert)
        texts: dict[str, str] = {}
        restored: Json = {}
        # This maps each column to the id of the output row that has a text for it.
        filled_by: dict[str, str] = {}
        for answer in answers:
            cells = cells_by_id.get(answer.row_id, [])
            cells_before = encode_json(cells)
            for heading, text in zip(answer.headings, self._templates.render_cells(answer, original_row), strict=True):
                column = columns[heading]
                has_text = bool(text.strip())
                cell = _refresh_cell(cells, product_cells, row, column, index, has_text=has_text)
                if cell and has_text:
                    if column in filled_by:
                        raise JobError(_describe_conflict(column, filled_by[column], answer.row_id))
                    filled_by[column] = answer.row_id
                    if self._record_text(cell, text, answer):
                        texts[column] = text
                elif cell and answer.content is None:
                    cell.content_hash = ""
                    if cell.holds_generated_text and column in row:
                        restored[column] = cell.original
            if encode_json(cells) != cells_before:
                self._filled_cells.stage(answer.row_id, product, cells)
        return CellChanges(
            {column: text for column, text in texts.items() if hash_cell(text) != hash_cell(row.get(column))},
            {
                column: value
                for column, value in restored.items()
                if column not in filled_by and hash_cell(value) != hash_cell(row[column])
            },
        )

    def _record_text(self, cell: FilledCell, text: str, answer: FillAnswer) -> bool:
        """Record that the cell gets the text, and return True.

        Return False instead if the cell was edited in the shop and the row's content has not changed since.
        """
        content = answer.content or ""
        cell.is_in_other_file = self._is_other_file
        if cell.is_overwritten and cell.content_hash == hash_cell(content):
            self.left_alone += 1
            self.first_left_alone = self.first_left_alone or f'"{cell.column}" of {answer.row_id}'
            return False
        record_filled_text(cell, text, content)
        return True


def _refresh_cell(
    cells: list[FilledCell], product_cells: list[FilledCell], row: Json, column: str, index: int, *, has_text: bool
) -> FilledCell | None:
    """Return the record of one cell, updated with the value that the input now has there.

    A missing record is added to `cells` if there is a text for the cell, or if the cell holds a text that one of
    `cells` was given.
    """
    cell = next((cell for cell in cells if cell.column == column and cell.index == index), None)
    if cell is None and (has_text or find_filled_cell(cells, column, index, row.get(column))):
        cell = FilledCell(column, index, normalize_value(row.get(column)))
        cells.append(cell)
    if cell and column in row:
        update_filled_cell(product_cells, cell, row[column])
    return cell


def _describe_conflict(column: str, first_id: str, second_id: str) -> str:
    if first_id == second_id:
        return f'[fill] has two templates for the column "{column}". Remove one.'
    advice = 'Put the name from [each] in the heading, as in "Title ({{ lang }})", or fill for one value with an if.'
    return f'Rows {first_id} and {second_id} both have an answer for the cell "{column}". {advice}'


def _check_variables(template: Template, available: list[str]) -> None:
    """Raise JobError if the template needs a variable that is not available."""
    for name in template.required_variables:
        if find_column(name, available) is None:
            advice = suggest(name, available) or "A heading can use only the names of [each]."
            raise JobError(
                f'{template.key} uses "{name}", which an answer does not have. {advice} An input\'s cell is row.{name}.'
            )


@contextmanager
def _naming_row_in_errors(row_id: str) -> Iterator[None]:
    """Turn a RowError into a JobError that names the row."""
    try:
        yield
    except RowError as error:
        raise JobError(f"Row {row_id}: {error}.") from None
