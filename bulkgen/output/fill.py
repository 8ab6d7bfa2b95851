"""Decides what goes into the cells of one input row, and keeps the record of what each was given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from bulkgen.errors import JobError, RowError, suggest
from bulkgen.io.cells import plain, typed_value
from bulkgen.io.columns import RowView, find_column
from bulkgen.output.schema_columns import columns_of
from bulkgen.prompts.render import Source
from bulkgen.prompts.templates import Template
from bulkgen.records import FilledCell, Json
from bulkgen.state.filled import FilledCells, giver_of, mark_of, observe_among, record_filled_text, unmasked
from bulkgen.text import encode_json
from bulkgen.validation.schema import Schema


class Fillings(NamedTuple):
    """The cells that differ from the input's, by column."""

    texts: dict[str, str]
    # The values that withdrawn texts had replaced.
    restored: Json


# The templates of `[fill]`, and the answers that they are rendered with.


class Answer(NamedTuple):
    """One row of the output."""

    key: str
    content: str | None
    # What the templates see. None where there is no content, or none that fits today's schema.
    values: Json | None
    # One for each template.
    headings: list[str]


class FillTemplates:
    def __init__(self, fill: Mapping[str, str], source: Source, schema: Schema | None, each: list[str]) -> None:
        source = source._replace(convert=typed_value)
        self._headings = [source.compile(f'The heading of [fill] "{heading}"', heading) for heading in fill]
        self._cells = [source.compile(f'[fill] "{heading}"', text) for heading, text in fill.items()]
        self._schema, self._each = schema, each
        self._fields = list(columns_of(schema.document)) if schema else []
        for template in self._headings:
            _require_known(template, each)
        for template in self._cells:
            _require_known(template, ["content", *self._fields, *each])

    @property
    def input_names(self) -> list[str]:
        """The columns that templates name under `row`."""
        return [name for each in self._cells for name in each.finder.names if name not in each.names]

    def answers(self, lines: Iterable[tuple[str, str | None, Json]]) -> Iterator[tuple[str, Answer]]:
        """Each with its product, from lines of an id, a content and the values of `each`."""
        for row_id, content, choices in lines:
            if self._each and all(value is None for value in choices.values()):  # its list was empty
                continue
            fields = self._schema.fields_in(content) if content and self._schema and self._fields else {}
            values = None
            if content is not None and fields is not None:
                values = {"content": content} | dict.fromkeys(self._fields) | fields | choices
            with _explained(row_id):
                headings = [template.render(choices) for template in self._headings]
            yield row_id.rsplit("/", len(self._each))[0], Answer(row_id, content, values, headings)

    def texts(self, answer: Answer, row: RowView) -> list[str]:
        with _explained(answer.key):
            return [template.render(answer.values, row) if answer.values else "" for template in self._cells]


class Filler:
    def __init__(
        self, fill_templates: FillTemplates, filled: FilledCells, convert: Callable[[Any], Any], *, is_elsewhere: bool
    ) -> None:
        self._fill_templates, self._filled, self._convert, self._is_elsewhere = (
            fill_templates,
            filled,
            convert,
            is_elsewhere,
        )
        # Cells that keep the shop's own edit.
        self.left_alone = 0
        self.first_left_alone = ""

    def fill(self, row: Json, product: str, place: int, answers: list[Answer], columns: Mapping[str, str]) -> Fillings:
        """`place` is the row's among those of its product. `columns` is by heading."""
        by_key = self._filled.of_product(product)
        known = [cell for cells in by_key.values() for cell in cells]
        own_cells = RowView(unmasked(row, place, known), self._convert)
        fillings, givers = Fillings({}, {}), dict[str, str]()
        for answer in answers:
            cells = by_key.get(answer.key, [])
            before = encode_json(cells)
            for heading, text in zip(answer.headings, self._fill_templates.texts(answer, own_cells), strict=True):
                column = columns[heading]
                cell = _cell_at(cells, known, row, column, place, is_wanted=bool(text.strip()))
                if cell and text.strip():
                    if column in givers:
                        raise JobError(_two_answers(column, givers[column], answer.key))
                    givers[column] = answer.key
                    self._give(cell, text, answer, fillings)
                elif cell and answer.content is None:
                    cell.content = ""
                    if cell.is_back and column in row:
                        fillings.restored[column] = cell.original
            if encode_json(cells) != before:
                self._filled.change(answer.key, product, cells)
        return Fillings(
            {column: text for column, text in fillings.texts.items() if mark_of(text) != mark_of(row.get(column))},
            {
                column: value
                for column, value in fillings.restored.items()
                if column not in givers and mark_of(value) != mark_of(row[column])
            },
        )

    def _give(self, cell: FilledCell, text: str, answer: Answer, fillings: Fillings) -> None:
        content = answer.content or ""
        cell.is_elsewhere = self._is_elsewhere
        if cell.is_left_alone and cell.content == mark_of(content):
            self.left_alone += 1
            self.first_left_alone = self.first_left_alone or f'"{cell.column}" of {answer.key}'
        else:
            record_filled_text(cell, text, content)
            fillings.texts[cell.column] = text


def _cell_at(
    cells: list[FilledCell], known: list[FilledCell], row: Json, column: str, place: int, *, is_wanted: bool
) -> FilledCell | None:
    """Its record, up to date. A new one is added to `cells` if it is wanted, or if the cell holds a text from them."""
    cell = next((each for each in cells if each.column == column and each.place == place), None)
    if cell is None and (is_wanted or giver_of(cells, column, place, row.get(column))):
        cells.append(cell := FilledCell(column, place, plain(row.get(column))))
    if cell and column in row:
        observe_among(known, cell, row[column])
    return cell


def _two_answers(column: str, one: str, other: str) -> str:
    if one == other:
        return f'[fill] has two templates for the column "{column}". Remove one.'
    advice = 'Put the name from [each] in the heading, as in "Title ({{ lang }})", or fill for one value with an if.'
    return f'Rows {one} and {other} both have an answer for the cell "{column}". {advice}'


def _require_known(template: Template, known: list[str]) -> None:
    if name := next((name for name in template.needed if find_column(name, known) is None), None):
        advice = suggest(name, known) or "A heading can use only the names of [each]."
        raise JobError(
            f'{template.key} uses "{name}", which an answer does not have. {advice} An input\'s cell is row.{name}.'
        )


@contextmanager
def _explained(row_id: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise JobError(f"Row {row_id}: {error}.") from None
