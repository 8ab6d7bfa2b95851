"""Renders the templates of `[fill]`, which turn an answer into the texts of cells.

A base id is the id or the group value by which input rows are matched with answers. With `group` a base id has several
input rows, and with `each` it has several answers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError, RowError, suggest
from bulkgen.io.cells import convert_value
from bulkgen.io.columns import RowView, find_column
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.html import has_html_tags
from bulkgen.prompts.images import ImageLoader
from bulkgen.prompts.render import RenderContext
from bulkgen.prompts.templates import Template
from bulkgen.records import DataTable, Json, RequestTemplate


class AnswerSource(NamedTuple):
    """Where the content of an output row came from."""

    # The hash of the request that the row's latest text answers. If the content is stale, that may be a draft.
    request: str
    is_stale: bool
    is_edited: bool
    # The columns that the prompt prints, or None if it may print any.
    prompt_columns: list[str] | None


class FillAnswer(NamedTuple):
    """What some templates of `[fill]` make their cells from, for one row of an output."""

    row_id: str
    # The records of the answer's cells are stored under this key.
    key: str
    # Each of those templates has its index here, with its rendered heading.
    headings: list[tuple[int, str]]
    content: str | None = None
    source: AnswerSource = AnswerSource("", False, False, None)
    # These are None if the row has no content, or if its content does not fit the current schema.
    variables: Json | None = None
    # Whether a text that was written into these cells must be taken out again.
    is_withdrawn: bool = False
    # This mirrors the field of `FilledCell`.
    step_texts: Mapping[str, tuple[str, str]] = {}
    # In a job without steps, these are the hashes of the row's texts that are fit to publish. A job with steps has a
    # separate answer for the cells that were filled from any other text.
    usable_hashes: list[str] | None = None


class CellTemplate:
    """The template of a cell. It escapes the answer if it has HTML tags, or if a file that the row includes has any."""

    def __init__(self, key: str, text: str, context: RenderContext) -> None:
        files = context.template_files
        self.plain = context.compile(key, text)
        self._escaping = context.compile(key, text, escapes_html=True)
        self._is_html = has_html_tags(text, files)
        self._is_html_file = cache(lambda name: has_html_tags(files.read(name) or "", files))

    def render(self, variables: Json, row: RowView) -> str:
        if not self._is_html:
            text = self.plain.render(variables, row)
            if not any(map(self._is_html_file, self.plain.last_included)):
                return text
        return self._escaping.render(variables, row)


class FillTemplates:
    """The compiled templates of `[fill]`. Each entry has one template for its heading and one for its cells.

    `answer_names` are the variables that only a cell can use.
    """

    def __init__(
        self, fill: Mapping[str, str], context: RenderContext, answer_names: list[str], each_names: list[str]
    ) -> None:
        context = context._replace(convert=convert_value)
        self.headings = [context.compile(f'The heading of [fill] "{heading}"', heading) for heading in fill]
        self.cells = [CellTemplate(f'[fill] "{heading}"', text, context) for heading, text in fill.items()]
        for template in self.headings:
            _check_variables(template, each_names)
        for cell_template in self.cells:
            _check_variables(cell_template.plain, [*answer_names, *each_names])

    def render_headings(self, row_id: str, each_values: Json, indexes: Iterable[int]) -> list[tuple[int, str]]:
        """Return the index and the heading of each of these templates."""
        with _naming_row_in_errors(row_id):
            return [(index, self.headings[index].render(each_values)) for index in indexes]

    def render_cells(self, answer: FillAnswer, row: RowView) -> list[tuple[str, str]]:
        """Return the heading and the text of each cell. All texts are empty if the answer has no usable content."""
        with _naming_row_in_errors(answer.row_id):
            return [
                (heading, "" if answer.variables is None else self.cells[index].render(answer.variables, row))
                for index, heading in answer.headings
            ]


def create_fill_context(
    tables: dict[str, DataTable], folder: str, convert: Callable[[Any], Any], check_cancelled: CancelCheck
) -> RenderContext:
    """Return the context for the templates of `[fill]`. The files that they include are no part of any request."""
    files = TemplateFiles(RequestTemplate(data=tables), Path(folder))
    return RenderContext(convert, ImageLoader(None).message_part, check_cancelled, (), files)


def require_input_columns(cells: Iterable[CellTemplate], columns: list[str], input_name: str) -> None:
    """Raise JobError if a template refers to a column as `row.NAME`, and the input lacks it."""
    for cell in cells:
        for name in cell.plain.finder.names:
            if name and name not in cell.plain.variables and find_column(name, columns) is None:
                raise JobError(f"[fill] uses row.{name}, and {input_name} has no such column. {suggest(name, columns)}")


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
