"""The templates of `[fill]`, and the answers that they are rendered with."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from bulkgen.answers.fields import columns_of
from bulkgen.errors import JobError, RowError, suggest
from bulkgen.inputs.cells import typed_value
from bulkgen.inputs.columns import find_column
from bulkgen.prompts.render import Source
from bulkgen.prompts.row_view import RowView
from bulkgen.prompts.templates import Template
from bulkgen.text import Json

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema


class Answer(NamedTuple):
    """One row of the output."""

    key: str
    content: str | None
    # What the templates see. None where there is no content, or none that fits today's schema.
    values: Json | None
    # One for each template.
    headings: list[str]


class Stencil:
    def __init__(self, fill: Mapping[str, str], source: Source, schema: "Schema | None", each: list[str]) -> None:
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
