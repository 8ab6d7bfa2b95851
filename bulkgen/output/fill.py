"""Renders the templates of `[fill]`, which turn an answer into the texts of cells.

A base id is the id or the group value by which input rows are matched with answers. With `group` a base id has several
input rows, and with `each` it has several answers.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from bulkgen.errors import JobError, RowError, suggest
from bulkgen.io.cells import convert_value
from bulkgen.io.columns import RowView, find_column
from bulkgen.output.schema_columns import build_schema_columns
from bulkgen.prompts.html import has_html_tags
from bulkgen.prompts.render import RenderContext
from bulkgen.prompts.templates import Template
from bulkgen.records import Json
from bulkgen.validation.schema import Schema


class AnswerSource(NamedTuple):
    """Where the content of an output row came from."""

    # The hash of the request that the row's latest text answers. If the content is stale, that may be a draft.
    request: str
    is_stale: bool
    is_edited: bool


class FillAnswer(NamedTuple):
    """One row of the output, prepared for the templates of `[fill]`."""

    row_id: str
    content: str | None
    source: AnswerSource
    # These are None if the row has no content, or if its content does not fit the current schema.
    variables: Json | None
    # Each template has one rendered heading.
    headings: list[str]


class CellTemplate:
    """The template of a cell. It escapes the answer if it has HTML tags, or if a file that the row includes has any."""

    def __init__(self, key: str, source: str, context: RenderContext) -> None:
        files = context.template_files
        self.plain = context.compile(key, source)
        self._escaping = context.compile(key, source, escapes_html=True)
        self._is_html = has_html_tags(source, files)
        self._is_html_file = cache(lambda name: has_html_tags(files.read(name) or "", files))

    def render(self, variables: Json, row: RowView) -> str:
        if not self._is_html:
            text = self.plain.render(variables, row)
            if not any(map(self._is_html_file, self.plain.last_included)):
                return text
        return self._escaping.render(variables, row)


class FillTemplates:
    """The compiled templates of `[fill]`. Each entry has one template for its heading and one for its cells."""

    def __init__(
        self, fill: Mapping[str, str], source: RenderContext, schema: Schema | None, each_names: list[str]
    ) -> None:
        source = source._replace(convert=convert_value)
        self._heading_templates = [source.compile(f'The heading of [fill] "{heading}"', heading) for heading in fill]
        self._cell_templates = [CellTemplate(f'[fill] "{heading}"', text, source) for heading, text in fill.items()]
        self._schema = schema
        self._each_names = each_names
        self._field_names = list(build_schema_columns(schema.document)) if schema else []
        for template in self._heading_templates:
            _check_variables(template, each_names)
        for cell_template in self._cell_templates:
            _check_variables(cell_template.plain, ["content", *self._field_names, *each_names])

    @property
    def input_names(self) -> list[str]:
        """The input columns that the templates refer to as `row.NAME`."""
        return [
            name
            for template in self._cell_templates
            for name in template.plain.finder.names
            if name not in template.plain.variables
        ]

    def prepare_answers(
        self, rows: Iterable[tuple[str, str | None, AnswerSource, Json]]
    ) -> Iterator[tuple[str, FillAnswer]]:
        """Yield the base id and the answer of each output row, given its id, content, source and values of `each`."""
        for row_id, content, source, each_values in rows:
            if self._each_names and all(value is None for value in each_values.values()):
                continue  # The list that `each` runs over was empty for this row.
            variables = self._build_variables(content, each_values)
            with _naming_row_in_errors(row_id):
                headings = [template.render(each_values) for template in self._heading_templates]
            base_id = row_id.rsplit("/", len(self._each_names))[0]
            yield base_id, FillAnswer(row_id, content, source, variables, headings)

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
