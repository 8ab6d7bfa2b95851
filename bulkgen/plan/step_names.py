"""Finds the earlier steps that a step's templates name, and refuses the names that cannot work."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bulkgen.config.settings import StepConfig
from bulkgen.errors import JobError, suggest
from bulkgen.io.chunks import RowChunk
from bulkgen.output.parquet import JOINED_COLUMNS, OUTPUT_COLUMNS
from bulkgen.output.step_texts import StepColumn
from bulkgen.plan.grouping import Expression

if TYPE_CHECKING:
    from bulkgen.prompts.field_usage import FieldPath
    from bulkgen.prompts.templates import Template


class StepNames:
    """The names of a job's steps, as one of them sees them. A step is found only by its exact name."""

    def __init__(self, step: StepConfig) -> None:
        if step.name in (*JOINED_COLUMNS.names, *OUTPUT_COLUMNS.names):
            raise JobError(f'"{step.name}" is both a step and a column of the output. Rename the step.')
        self.earlier = [earlier.name for earlier in step.earlier]
        self._not_earlier = [step.name, *step.later_names]

    def find_in_templates(self, templates: "Iterable[Template]", *, is_current: bool = True) -> set[str]:
        """Return the earlier steps that the templates use. If they are the job's current ones, refuse any other."""
        names: set[str] = set()
        for template in templates:
            if is_current:
                self._refuse_later_steps(template.key, template.finder.names)
            names.update(template.finder.names, template.possible_columns)
            if template.has_dynamic_includes:  # The file that a row chooses may name any step.
                names.update(self.earlier)
        return names.intersection(self.earlier)

    def find_in_expressions(self, expressions: Iterable[Expression]) -> set[str]:
        """Return the earlier steps that the expressions use, and refuse any other."""
        names: set[str] = set()
        for expression in expressions:
            self._refuse_later_steps(expression.key, expression.names)
            names.update(expression.names)
        return names.intersection(self.earlier)

    def refuse_clashing_columns(self, chunks: Iterable[RowChunk], input_name: str) -> Iterator[RowChunk]:
        """Yield the input's chunks, and raise JobError at a column that has the name of a step."""
        for chunk in chunks:
            for name in (*self.earlier, *self._not_earlier):
                if name in chunk.column_names:
                    raise JobError(f'"{name}" is both a step and a column of {input_name}. Rename the step.')
            yield chunk

    def _refuse_later_steps(self, key: str, names: Iterable[str]) -> None:
        for name in names:
            if name in self._not_earlier:
                raise JobError(
                    f'{key} uses "{name}", which is a step that has not run by then. A step can use only the steps '
                    "above it. If you mean a column of the input, write its exact name, or rename the step."
                )


def require_fields(templates: "Iterable[Template]", columns: Mapping[str, StepColumn]) -> None:
    """Raise JobError if a template or an expression uses a field that an earlier step's answers do not have."""
    for template in templates:
        for path in template.required_fields:
            column = columns.get(path.column)
            if column is None or not path.segments:
                continue
            if not column.has_schema and isinstance(path.segments[0], str):
                raise JobError(f'{template.key} uses {path}, and the step "{path.column}" has no schema.')
            _require_declared_field(template.key, path, column.type)


def _require_declared_field(key: str, path: "FieldPath", arrow_type: Any) -> None:
    """Follow a path through the type of a step's answers, as far as its schema lists properties and items."""
    for segment in path.segments:
        if pa.types.is_list(arrow_type) and not isinstance(segment, str):
            arrow_type = arrow_type.value_type
        elif pa.types.is_struct(arrow_type) and isinstance(segment, str):
            names = [field.name for field in arrow_type]
            if segment not in names:
                raise JobError(
                    f'{key} uses {path}, and the schema of the step "{path.column}" has no "{segment}" there. '
                    f"{suggest(segment, names)} If it may be missing, add | default('')."
                )
            arrow_type = arrow_type.field(segment).type
        else:
            return
