"""Multiplies a row by the `[each]` and `samples` of one step after another.

A row passes through one stage for each step up to its own. A stage multiplies the row, and the caller then adds that
step's text, which the lists of the next stage may use. `step_rows.py` does this from the job's input, and
`step_lists.py` from a step's output.
"""

from typing import NamedTuple

from msgspec import Struct

from bulkgen.config.settings import MAX_COMBINATIONS, StepConfig
from bulkgen.output.step_texts import StepText
from bulkgen.plan.grouping import RowCells
from bulkgen.plan.reshape import Combination, Dimensions, rename_columns
from bulkgen.plan.step_names import StepNames
from bulkgen.prompts.render import RenderContext
from bulkgen.records import Json


class PartialRow(Struct, gc=False):
    """An input row or a group, as the stages so far have left it."""

    cells: RowCells
    # The cells as the earlier steps' outputs hold them, by which a row without an id finds its texts.
    key_cells: Json = {}
    # Each earlier step's text, with the id that its source is made from.
    texts: dict[str, tuple[str, StepText | None]] = {}
    id_suffix: str = ""
    # Whether a list was empty, invalid or still without its text, so that no later stage multiplies the row.
    has_stopped: bool = False
    problem: str = ""

    def with_values(self, combination: Combination) -> "PartialRow":
        """Return a copy that has one combination of a stage's values."""
        prompt_cells, output_cells, key_cells = (
            rename_columns(cells, combination.values) | combination.values
            for cells in (self.cells.prompt_cells, self.cells.output_cells, self.key_cells)
        )
        return PartialRow(
            RowCells(prompt_cells, output_cells),
            key_cells,
            dict(self.texts),
            self.id_suffix + combination.id_suffix,
            has_stopped=combination.is_blank,
            problem=self.problem or combination.problem,
        )

    def lacks_text(self, steps: set[str]) -> bool:
        """Return whether any of these earlier steps has no text for the row."""
        return any(self.cells.prompt_cells[name] is None for name in steps)


class Stage(NamedTuple):
    """One step's part in building the rows."""

    # The name of an earlier step, or None for the last stage, which is that of the step itself.
    step: str | None
    dimensions: Dimensions
    # The earlier steps that the stage's lists are computed from.
    needed_steps: set[str]

    def multiply(self, rows: list[PartialRow]) -> list[PartialRow]:
        """Apply the stage's lists to the rows from one input row. The limit on rows holds for all stages together."""
        dimensions = self.dimensions
        if not dimensions.names:
            return rows
        results: list[PartialRow] = []
        for index, row in enumerate(rows):
            if row.has_stopped or row.lacks_text(self.needed_steps):
                results.append(row.with_values(dimensions.blank()))
            else:
                results += map(row.with_values, dimensions.expand(row.cells.prompt_cells))
            rows_left = len(rows) - index - 1  # Each of these will give at least one result.
            if len(results) + rows_left > MAX_COMBINATIONS:
                problem = f"the [each] of its steps would make more than {MAX_COMBINATIONS:,} rows of it"
                return [row.with_values(dimensions.blank(problem)) for row in rows]
        return results


def build_stages(step: StepConfig, own_dimensions: Dimensions, context: RenderContext) -> list[Stage]:
    """Return the stages of the earlier steps, followed by that of the step itself."""
    names = StepNames(step)
    earlier = [(other.name, Dimensions(other.dimensions, context)) for other in step.earlier]
    return [
        Stage(name, dimensions, names.find_in_expressions(dimensions.expressions.values()))
        for name, dimensions in (*earlier, (None, own_dimensions))
    ]
