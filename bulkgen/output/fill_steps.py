"""Turns the results of a job's steps into the answers that the templates of `[fill]` make cells from.

Each template needs only the steps that it names, and has an answer for each row of the last of those. So a description
is written once for a product, however many languages a later step multiplies it by.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.columns import RowView, find_column
from bulkgen.output.fill import AnswerSource, FillAnswer, FillTemplates
from bulkgen.output.fill_results import PublishedRow, ResultReader
from bulkgen.output.step_texts import StepColumn, earlier_id
from bulkgen.prompts.render import RenderContext
from bulkgen.prompts.templates import Template
from bulkgen.records import FilledCell, Json, digest
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import Grouper


class TemplateNames(NamedTuple):
    """The steps, and the names of `[each]` and `samples`, that one entry of `[fill]` uses."""

    steps: tuple[str, ...]
    dimensions: tuple[str, ...]


class StepTemplates(FillTemplates):
    """The templates of `[fill]` in a job with steps."""

    def __init__(
        self, fill: Mapping[str, str], context: RenderContext, steps: list[str], dimensions: list[str]
    ) -> None:
        super().__init__(fill, context, steps, dimensions)
        self._steps = steps
        self._dimensions = dimensions
        self.names = [
            self._find_names(heading, cell.plain) for heading, cell in zip(self.headings, self.cells, strict=True)
        ]

    def render_cells(self, answer: FillAnswer, row: RowView) -> list[tuple[str, str]]:
        cells = super().render_cells(answer, row)
        for index, _ in () if answer.variables is None else answer.headings:
            template = self.cells[index].plain
            if template.has_dynamic_includes:
                self._require_known_names(index, template)
        return cells

    def _find_names(self, *templates: Template) -> TemplateNames:
        available = [*self._steps, *self._dimensions]
        used = {find_column(name, available) for template in templates for name in template.variables}
        return TemplateNames(
            tuple(name for name in self._steps if name in used),
            tuple(name for name in self._dimensions if name in used),
        )

    def _require_known_names(self, index: int, template: Template) -> None:
        """Raise JobError if a file that a row has chosen uses a step or a list that the template does not."""
        known = self.names[index]
        found = self._find_names(template)
        for name in (*found.steps, *found.dimensions):
            if name not in (*known.steps, *known.dimensions) and (name in found.steps or not known.steps):
                raise JobError(
                    f'{template.key} uses "{name}" only in a file that the row chooses. Name it in the template too, '
                    f"as in {{% if {name} %}}, so that the cell waits for it."
                )


class _ProductResults:
    """The results that each step has for one base id."""

    def __init__(self, base_id: str, readers: Mapping[str, ResultReader]) -> None:
        self.base_id = base_id
        self._readers = readers
        # Each step's results are keyed by their ids.
        self.by_step: dict[str, dict[str, PublishedRow]] = {step: {} for step in readers}

    def list_rows(self, step: str) -> Iterator[tuple[PublishedRow, dict[str, str]]]:
        """Yield a step's results, each with the part that every list has added to its id.

        A row is left out if a list has not multiplied it, because that was empty or still waits for a text.
        """
        dimensions = self._readers[step].shape.each
        for result in self.by_step[step].values():
            parts = result.id[len(self.base_id) :].split("/")[1:]
            if len(parts) == len(dimensions):
                yield result, dict(zip(dimensions, parts, strict=True))

    def find(self, step: str, id_parts: Mapping[str, str]) -> PublishedRow | None:
        """Return a step's result for the row whose id has these parts."""
        reader = self._readers.get(step)
        if reader is None or any(name not in id_parts for name in reader.shape.each):
            return None
        return self.by_step[step].get("/".join([self.base_id, *(id_parts[name] for name in reader.shape.each)]))

    def find_any_text(self) -> dict[str, PublishedRow]:
        """Return the first result that has a text, by its step, or nothing."""
        for step, results in self.by_step.items():
            for result in results.values():
                if result.content is not None:
                    return {step: result}
        return {}

    def has_withdrawn_text(self, cell: FilledCell) -> bool:
        """Return whether one of the texts that a cell was last filled from has been withdrawn since."""
        for step, (row_id, text_hash) in cell.step_texts.items():
            result = self.by_step.get(step, {}).get(row_id)
            if result and text_hash not in result.usable_hashes:
                return True
        return False


class StepAnswers:
    """The answers of a job with steps. `readers` has those that have an output, in order.

    `journal` is a temporary one, with the records of all the filled cells. With `selected_step`, only the templates
    that name that step have answers.
    """

    def __init__(
        self, templates: StepTemplates, readers: Mapping[str, ResultReader], journal: Journal, selected_step: str | None
    ) -> None:
        self.templates: FillTemplates = templates
        self.readers = list(readers.values())
        self.columns = {step: StepColumn(reader.schema) for step, reader in readers.items()}
        self._readers = readers
        self._journal = journal
        self._filled_cells = FilledCells(journal)
        self._selected_step = selected_step
        # The templates that use the same names share their answers.
        self._indexes: dict[TemplateNames, list[int]] = {}
        for index, names in enumerate(templates.names):
            if selected_step is None or selected_step in names.steps:
                self._indexes.setdefault(names, []).append(index)
        self._has_varying_headings = any(
            templates.headings[index].variables for indexes in self._indexes.values() for index in indexes
        )
        self._row_steps = {names: self._find_row_step(names) for names in self._indexes}
        self._source_steps = {names: self._find_source_steps(names.steps) for names in self._indexes}

    @property
    def named_steps(self) -> set[str]:
        return {step for names in self._indexes for step in names.steps}

    def read(self) -> Iterator[tuple[str, FillAnswer]]:
        """Yield each answer with its base id."""
        for product in self._read_products():
            answers = [answer for names in self._indexes for answer in self._build_answers(product, names)]
            if self._filled_cells.has_any:
                answers += self._build_withdrawals(product, answers)
            for answer in answers:
                yield product.base_id, answer

    def _find_row_step(self, names: TemplateNames) -> str | None:
        """Return the step for each of whose rows the templates have an answer, or None if no list multiplies them."""
        steps = [step for step in names.steps if step in self._readers]
        for dimension in names.dimensions:
            steps += [step for step, reader in self._readers.items() if dimension in reader.shape.each][:1]
        step = max(steps, key=lambda step: len(self._readers[step].shape.each), default=None)
        return step if step and self._readers[step].shape.each else None

    def _find_source_steps(self, named_steps: Iterable[str]) -> list[str]:
        """Return these steps and all that their texts are made from, in order."""
        steps = set(named_steps)
        for step in reversed(list(self._readers)):
            if step in steps:
                steps.update(self._readers[step].output.manifest.last_run.needed_steps)
        return [step for step in self._readers if step in steps]

    def _read_products(self) -> Iterator[_ProductResults]:
        results = (
            (earlier_id(result.id, list(result.each_values.values()), 0), step, result)
            for step, reader in self._readers.items()
            for result in reader.read()
        )
        grouper = Grouper(self._journal)
        grouper.add((number, item[0], pickle.dumps(item)) for number, item in enumerate(results))
        for records in grouper.groups():
            items = [pickle.loads(record) for record in records]
            product = _ProductResults(items[0][0], self._readers)
            for _, step, result in items:
                product.by_step[step].setdefault(result.id, result)
            yield product

    def _build_answers(self, product: _ProductResults, names: TemplateNames) -> Iterator[FillAnswer]:
        row_step = self._row_steps[names]
        rows = product.list_rows(row_step) if row_step else [(None, {})]
        for row, id_parts in rows:
            if any(name not in id_parts for name in names.dimensions):
                return  # No step has been run with that list yet.
            row_id = row.id if row else product.base_id
            each_values = row.each_values if row else {}
            headings = self.templates.render_headings(row_id, each_values, self._indexes[names])
            results = {step: found for step in self._source_steps[names] if (found := product.find(step, id_parts))}
            answer = FillAnswer(row_id, product.base_id, headings)
            if names.steps:
                yield self._add_texts(answer, names.steps, results, each_values)
            elif results := product.find_any_text():
                yield answer._replace(content="", variables=each_values, step_texts=_list_texts(results))
            else:
                yield answer

    def _add_texts(
        self, answer: FillAnswer, named_steps: Sequence[str], results: dict[str, PublishedRow], each_values: Json
    ) -> FillAnswer:
        """Return the answer with the texts of the named steps, or unchanged if one of them has none."""
        variables = dict(each_values)
        contents = []
        for step in named_steps:
            content = results[step].content if step in results else None
            variables[step] = None if content is None else self.columns[step].value(content)
            if content is None or variables[step] is None:
                return answer
            contents.append(content)
        return answer._replace(
            content="\n".join(contents),
            source=_combine_sources(results, named_steps),
            variables=variables,
            step_texts=_list_texts(results),
        )

    def _build_withdrawals(self, product: _ProductResults, answers: list[FillAnswer]) -> list[FillAnswer]:
        """Return an answer for the product's cells that were filled from a text which has been withdrawn, if any."""
        cells = self._filled_cells.for_base_id(product.base_id).get(product.base_id, [])
        headings = [heading for answer in answers for _, heading in answer.headings]
        columns = [cell.column for cell in cells if product.has_withdrawn_text(cell) and self._covers(cell, headings)]
        if not columns:
            return []
        # No template has this index, so a column that only this answer names comes last.
        index = len(self.templates.cells)
        withdrawn = [(index, column) for column in dict.fromkeys(columns)]
        return [FillAnswer(product.base_id, product.base_id, withdrawn, is_withdrawn=True)]

    def _covers(self, cell: FilledCell, headings: list[str]) -> bool:
        """Return whether the templates may have filled a cell, for which they now give these headings."""
        if any(find_column(heading, [cell.column]) for heading in headings):
            return True
        # The row that gave the heading is gone if its list came from a text that has been withdrawn.
        is_selected = self._selected_step is None or self._selected_step in cell.step_texts
        may_be_in_shop = cell.holds_generated_text or not cell.ever_held_generated_text
        return self._has_varying_headings and is_selected and may_be_in_shop


def _list_texts(results: Mapping[str, PublishedRow]) -> dict[str, tuple[str, str]]:
    return {step: (result.id, result.text_hash) for step, result in results.items() if result.content is not None}


def _combine_sources(results: Mapping[str, PublishedRow], named_steps: Sequence[str]) -> AnswerSource:
    """Describe the named steps' texts as one. A change that an earlier step prints reaches them too."""
    named = [results[step].source for step in named_steps]
    printed = [result.source.prompt_columns for result in results.values()]
    return AnswerSource(
        request=named[0].request if len(named) == 1 else digest([source.request for source in named]),
        is_stale=any(result.source.is_stale for result in results.values()),
        is_edited=all(source.is_edited for source in named),
        prompt_columns=None if None in printed else [column for columns in printed for column in columns or ()],
    )
