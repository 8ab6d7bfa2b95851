"""`compare --gold`: chooses rows that have a known answer, and finds the part of each candidate's answer to score."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.cancellation import never_cancelled
from bulkgen.commands.comparing.gold_values import (
    find_key,
    follow_path,
    is_blank,
    is_same_answer,
    parse_container,
    split_path,
)
from bulkgen.commands.preview import read_inputs
from bulkgen.errors import JobError, RowError, option_name, suggest
from bulkgen.io.arrow import python_values
from bulkgen.io.cells import convert_cell, convert_value, normalize_value
from bulkgen.io.columns import find_column
from bulkgen.io.spellings import has_decimal_commas
from bulkgen.output.schema_columns import list_properties, resolve_subschema
from bulkgen.plan.grouping import GroupRows, with_group_support
from bulkgen.plan.history import HistoryLoader
from bulkgen.plan.planner import Plan
from bulkgen.plan.reshape import GROUP_ROWS
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.render import RenderContext, Renderer
from bulkgen.records import STATE_COLUMN, Json, digest
from bulkgen.results import PreviewRow
from bulkgen.state.decide import Decision, decide
from bulkgen.text import format_count

CONTENT = "content"
HELD_TEXT = "was written by an editor, undone, or kept from an earlier prompt or model"


class Mark(NamedTuple):
    """How one candidate did on one row."""

    is_right: bool
    expected: Any
    # This is the part of the answer that was scored. It is None if the row failed.
    answer: Any
    error_code: str | None
    # The rows that `[each]` or `samples` made from one row of the input have the same number.
    input_number: int


class Gold:
    """The known answers of a comparison. They come from the first job's input, so that all candidates meet the same."""

    def __init__(self, option: str) -> None:
        self._option = option
        self._field = ""
        self.column = ""
        self.expected: dict[str, Any] = {}
        self._input_numbers: dict[str, int] = {}
        self._has_decimal_commas = False
        self._answer_paths: dict[str, list[str]] = {}
        self._leaking_candidates: list[str] = []
        self._held_count = 0

    def choose_positions(self, plan: Plan, count: int) -> list[int]:
        """Choose up to `count` rows that have a known answer, and return their positions in order.

        The rows whose ids have the smallest hashes are a random sample, which no pattern in the input can bias. It is
        the same every time and part of any larger sample, so its answers are reused.
        """
        columns = _list_columns(plan)
        self.column = self._option.strip()
        if "=" in self.column and self.column not in columns:
            self._field, self.column = (part.strip() for part in self.column.split("=", 1))
        name, *path = split_path(self.column, columns)
        input_name = plan.prepared.config.files.input
        column = find_column(name, columns)
        if column is None:
            raise self._error(f'names the column "{self.column}", and {input_name} has none. {suggest(name, columns)}')
        chosen = heapq.nsmallest(count, _read_known_answers(plan, column, path), key=lambda row: digest(row[1]))
        if not chosen:
            raise self._error(
                f'needs rows with a value in "{self.column}", and no row to answer in {input_name} has one.'
            )
        for position, row_id, value in chosen:
            self.expected[row_id] = normalize_value(value)
            self._input_numbers[row_id] = plan.staging.input_number(position)
        self._has_decimal_commas = has_decimal_commas([self.expected.values()])
        return sorted(position for position, _, _ in chosen)

    def add_candidate(self, name: str, plan: Plan, positions: list[int]) -> list[int]:
        """Check that a candidate's answers can be scored, and return the positions of the rows to score."""
        self._answer_paths[name] = self._find_answer_path(name, plan)
        if _prompt_depends_on(plan, self.column, sorted(positions)):
            self._leaking_candidates.append(name)
        loader = HistoryLoader(plan.prepared, plan.staging.journal, plan.staging, plan.shared_requests, never_cancelled)
        histories = (row.current for row in loader.load([plan.staging.row_at(position) for position in positions]))
        scorable = [row.scanned.position for row in histories if not _is_held(decide(row, plan.prepared.rules))]
        if not scorable:
            advice = f"Compare with another {option_name('output')}"
            raise self._error(f"cannot score {name}, because the text of every chosen row {HELD_TEXT}. {advice}.")
        self._held_count += len(positions) - len(scorable)
        return scorable

    def list_warnings(self) -> list[str]:
        """Return the reasons why the accuracy may be too high."""
        warnings = []
        if self._leaking_candidates:
            warnings.append(
                f'The prompt of {" and ".join(self._leaking_candidates)} prints the column "{self.column}", so the '
                "model sees the known answer, and the accuracy will be too high."
            )
        if self._held_count:
            warnings.append(
                f"The accuracy leaves out {format_count(self._held_count, 'row')} whose text {HELD_TEXT}, so it "
                f"may be too high. To score every row, compare with another {option_name('output')}."
            )
        return warnings

    def mark(self, name: str, rows: list[PreviewRow]) -> dict[str, Mark]:
        """Score a candidate's rows, by id. A row that was left pending says nothing about it, and is left out."""
        return {row.id: self._mark_row(name, row) for row in rows if row.status != "pending"}

    def _mark_row(self, name: str, row: PreviewRow) -> Mark:
        expected = self.expected[row.id]
        if row.status != "ok":
            return Mark(False, expected, None, row.error_code or row.status, self._input_numbers[row.id])
        answer = follow_path(row.content if row.fields is None else row.fields, self._answer_paths[name])
        is_right = is_same_answer(answer, expected, decimal_commas=self._has_decimal_commas)
        return Mark(is_right, expected, answer, None, self._input_numbers[row.id])

    def _find_answer_path(self, name: str, plan: Plan) -> list[str]:
        schema = plan.prepared.code.validators.schema
        if schema is None:
            if self._field in ("", CONTENT):
                return []
            advice = f"To score the whole answer, use {option_name('gold', self.column)}"
            raise self._error(f'names the field "{self._field}", and {name} has no schema. {advice}.')
        fields = _list_fields([schema.document], schema.document)
        field = self._field
        if not field or (field == CONTENT and field not in fields):
            if not fields or any(map(_holds_object, self.expected.values())):
                return []
            # An object never equals a plain value, so every row would be paid for and be wrong.
            field = find_key(self.column, fields) or ""
            if not field:
                example = option_name("gold", f"{next(iter(fields))}={self.column}")
                raise self._error(f"needs one of the fields of {name} ({', '.join(fields)}), as in {example}.")
        path = split_path(field, fields)
        schemas = [schema.document]
        for part in path:
            fields = _list_fields(schemas, schema.document)
            if key := find_key(part, fields):
                schemas = fields[key]
            elif not part.isdecimal() and (fields or not _allows_any_field(schemas, schema.document)):
                raise self._error(
                    f'names the field "{field}", and the schema of {name} has none. {suggest(part, fields)}'
                )
        return path

    def _error(self, problem: str) -> JobError:
        return JobError(f"{option_name('gold')} {problem}".rstrip())


def _list_columns(plan: Plan) -> list[str]:
    return [name for name in plan.input_columns.schema.names if name != STATE_COLUMN]


def _is_held(decision: Decision) -> bool:
    """Return whether a row is not sent although it has no answer from the candidate."""
    is_kept = decision.is_answered and decision.stale
    return not decision.should_send and (decision.is_edited or decision.is_undone or is_kept)


def _holds_object(value: Any) -> bool:
    value = parse_container(value)
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_object, value)))


def _read_known_answers(plan: Plan, column: str, path: list[str]) -> Iterator[tuple[int, str, Any]]:
    """Yield the position, the id and the known answer of each row that has one and can be sent."""
    cells = enumerate(chain.from_iterable(python_values(table[column]) for table in plan.input_columns.tables()), 1)
    for position, row_id in plan.staging.answerable_ids():
        value = follow_path(next(cell for number, cell in cells if number == position), path)
        if not is_blank(value):
            yield position, row_id, value


def _list_forms(schemas: Sequence[Any], root: Json) -> list[Json]:
    """Return these schemas together with their alternatives and the schemas of their items, at any depth."""
    forms: list[Json] = []
    waiting = list(schemas)
    while waiting:
        schema = resolve_subschema(waiting.pop(0), root)
        if schema not in forms:
            forms.append(schema)
            waiting += [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("prefixItems", ())]
            waiting += [schema["items"]] if "items" in schema else []
    return forms


def _list_fields(schemas: Sequence[Any], root: Json) -> dict[str, list[Any]]:
    """Return each field that a value of these schemas can have, with the schemas of that field."""
    fields: dict[str, list[Any]] = {}
    for form in _list_forms(schemas, root):
        for name, schema in list_properties(form, root).items():
            fields.setdefault(name, []).append(schema)
    return fields


def _allows_any_field(schemas: Sequence[Any], root: Json) -> bool:
    return any(not form or "object" in form.get("type", ()) for form in _list_forms(schemas, root))


def _prompt_depends_on(plan: Plan, column_path: str, positions: list[int]) -> bool:
    """Return whether the request of any of these rows changes when its known answer is removed.

    The names in a template would not tell, because it can print a whole row, or only another part of the same cell.
    """
    columns = _list_columns(plan)
    name, *path = split_path(column_path, columns)
    column = find_key(name, columns)
    is_named = column in plan.input_summary.columns_used
    if column is None or not (is_named or plan.reads_any_column):
        return False
    config = plan.prepared.config
    template = plan.prepared.request_template
    convert = with_group_support(convert_cell if plan.input_summary.has_text_cells else convert_value)
    files = TemplateFiles(template, Path(config.files.folder))
    renderer = Renderer(template, RenderContext(convert, lambda image: {"image": image}, never_cancelled, (), files))

    def render(row: Json) -> str | None:
        try:
            return renderer.render(row | {GROUP_ROWS: GroupRows([row])} if config.reading.group else row)[1]
        except RowError:
            return None

    table = read_inputs(plan, positions)
    for cells in zip(*(python_values(table[name]) for name in columns), strict=True):
        row = dict(zip(columns, cells, strict=True))
        row[column] = parse_container(row[column]) if path else row[column]
        request_hash = render(row)
        if request_hash != render(row | {column: _remove(row[column], path)}) or (is_named and not request_hash):
            return True
    return False


def _remove(value: Any, path: Sequence[str]) -> Any:
    """Return a copy of a value without the part at a path. A list on the way is removed whole."""
    if path and isinstance(value, dict) and (key := find_key(path[0], value)):
        return value | {key: _remove(value[key], path[1:])}
    return None
