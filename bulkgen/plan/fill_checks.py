"""Finds the mistakes in the `[fill]` of a job with steps, before anything is paid for."""

import re

from bulkgen.cancellation import never_cancelled
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.cells import convert_value
from bulkgen.io.columns import find_column
from bulkgen.output.fill import CellTemplate, create_fill_context, require_input_columns
from bulkgen.output.fill_steps import StepTemplates
from bulkgen.output.step_texts import StepColumn
from bulkgen.plan.step_names import require_fields
from bulkgen.prompts.render import RenderContext
from bulkgen.records import DataTable
from bulkgen.validation.job_code import load_answer_schema

# A template without a statement or a condition has a text for every answer.
CONDITION = re.compile(r"\{%|\bif\b")


def check_fill(config: JobConfig) -> None:
    """Raise JobError if `[fill]` has a mistake that shows without the input. `config` is that of the whole job."""
    fill = config.filling.fill
    dimensions = [name for step in config.steps.values() for name in step.reading.dimensions]
    templates = StepTemplates(fill, _create_context(config), list(config.steps), dimensions)
    matched_by = config.reading.group or config.reading.id
    for (heading, text), names, cell in zip(fill.items(), templates.names, templates.cells, strict=True):
        if matched_by and find_column(heading, [matched_by]):
            raise JobError(f'[fill] cannot write "{heading}", since rows are matched by it. Fill another column.')
        if cell.plain.required_fields:
            schemas = {step: load_answer_schema(config.steps[step].validation.schema) for step in names.steps}
            require_fields([cell.plain], {step: StepColumn(schema) for step, schema in schemas.items()})
        if not (names.dimensions or CONDITION.search(text)) and (name := _find_long_list(config, names.steps)):
            raise JobError(
                f'[fill] "{heading}" is one column, but would have a text for each "{name}". Put the name in the '
                f'heading, as in "{heading} ({{{{ {name} }}}})", or fill for one value with an if.'
            )


def require_fill_columns(config: JobConfig, columns: list[str]) -> None:
    """Raise JobError if `[fill]` uses a column that the input lacks. `config` is that of any step."""
    context = _create_context(config)
    cells = [CellTemplate(f'[fill] "{heading}"', text, context) for heading, text in config.filling.fill.items()]
    require_input_columns(cells, columns, config.files.input)


def _create_context(config: JobConfig) -> RenderContext:
    """Return a context that knows the names of the tables in `[data]`, without reading them."""
    tables = {name: DataTable([], is_text=False) for name in config.prompts.data}
    return create_fill_context(tables, config.files.folder, convert_value, never_cancelled)


def _find_long_list(config: JobConfig, steps: tuple[str, ...]) -> str | None:
    """Return the name of a fixed list that gives one of these steps several rows for an input row."""
    conditions = " ".join(step.reading.where or "" for step in config.steps.values())
    names: list[str] = []
    for step, step_config in config.steps.items():
        for name, values in step_config.reading.dimensions.items():
            # A `where` may leave only one of the values.
            if not isinstance(values, str) and len(values) > 1 and name not in conditions:
                names.append(name)
        if names and step in steps:
            return names[0]
    return None
