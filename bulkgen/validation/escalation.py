"""Applies `when` in `[escalate]`, which sends a valid answer's row on to the second model."""

from collections.abc import Callable, Mapping
from typing import Any

from bulkgen.errors import JobError, suggest
from bulkgen.io.cells import BLANK, convert_value
from bulkgen.io.columns import RowView, find_column
from bulkgen.prompts.templates import Template
from bulkgen.records import Json
from bulkgen.validation.checks.table import find_fields
from bulkgen.validation.schema import ParsedAnswer, Schema
from bulkgen.validation.validators import ValidationInput, load_row_values

WHEN_KEY = "[escalate] when"


class EscalationCondition:
    """An expression over an answer's `content`, its fields and the input's `row`."""

    def __init__(self, source: str, schema: Schema | None) -> None:
        self._source = source
        self._template = Template(WHEN_KEY, source, convert_value, is_expression=True)
        self._fields = list(find_fields([schema.document], schema.document)) if schema else []
        self.needs_row = self._template.uses_row
        names = ["content", *self._fields]
        for name in self._template.variables:
            if not find_column(name, names):
                problem = f'{WHEN_KEY} uses "{name}", which is neither content nor a field of the schema.'
                raise JobError(f"{problem} {suggest(name, names)} Write a column of the input as row.{name}.")

    def create_cell_selector(self, convert: Callable[[Any], Any]) -> "CellSelector":
        template = Template(WHEN_KEY, self._source, convert, is_expression=True, given_names=self._template.variables)
        return CellSelector(template, convert)

    def is_true_for(self, given: ValidationInput, answer: ParsedAnswer) -> bool:
        """Evaluate the expression, or raise RowError."""
        if self.needs_row and not given.row:
            return False
        cells = load_row_values(given.row).when_cells if self.needs_row and given.row else {}
        # The methods of a Pydantic model's answer give way to its fields, so it is copied into a plain dict.
        values = dict(dict.items(answer.value)) if isinstance(answer.value, dict) else {}
        variables = {"content": answer.text} | {name: values.get(name) for name in self._fields}
        return self._template.is_true_for(variables, RowView(cells, _restore_blank))


class CellSelector:
    """Copies the cells that `when` reads during the scan. The columns of `template` are only those under `row`."""

    def __init__(self, template: Template, convert: Callable[[Any], Any]) -> None:
        self.template = template
        self._convert = convert

    def select_cells(self, row: Json) -> Json:
        """Return the cells as a template sees them, in a form that can be pickled. Raise RowError for a broken one."""
        view = RowView(row, self._convert)
        columns = self.template.finder.resolve(row).values()
        return {name: _copy_value(view[name]) for name in (view if self.template.reads_any_column else columns)}


def _copy_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copy_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_copy_value, value))
    return None if value is BLANK else value


def _restore_blank(cell: Any) -> Any:
    return BLANK if cell is None else cell
