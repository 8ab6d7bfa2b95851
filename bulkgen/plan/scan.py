"""Reads the input once, renders each row, and spools the result."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bulkgen.answers.kit import Kit
from bulkgen.decide import INVALID, SKIPPED
from bulkgen.errors import JobError, RowError, suggest
from bulkgen.events import Interrupts
from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG, Batch, Layout
from bulkgen.inputs.carry import Carry
from bulkgen.inputs.cells import native, printed
from bulkgen.inputs.columns import Finder
from bulkgen.inputs.source import format_of, read_batches
from bulkgen.job.settings import Job
from bulkgen.journal.spool import Spool
from bulkgen.output.parquet import STATE, read_manifest
from bulkgen.prompts.render import REQUEST_COLUMNS, Renderer, compile_template
from bulkgen.prompts.request import Recipe
from bulkgen.text import Json, encode_json, mend

USUAL_IDS = ("id", "custom_id")
MOST_MODELS = 100


@dataclass
class Scanned:
    """What is known of the input as a whole."""

    rows: int = 0
    has_ids: bool = False
    # The input column `id` is the id itself, and so is not carried a second time.
    id_is_own_column: bool = False
    prints_no_column: bool = False
    models: set[str] = field(default_factory=set)
    fields_used: set[str] = field(default_factory=set)
    overruled: set[str] = field(default_factory=set)
    # The columns that requests are made from.
    columns_used: list[str] = field(default_factory=list)


def recipe_of(job: Job, kit: Kit) -> Recipe:
    schema = kit.schema.document if kit.schema else None
    tools = kit.toolbox.definitions
    return Recipe(
        job.model, job.system, job.prompt, dict(job.params), dict(job.forced), tools, schema, list(job.images)
    )


class Scanner:
    def __init__(self, job: Job, kit: Kit, path: Path, recipe: Recipe, former: dict[str, Recipe]) -> None:
        self._job, self._path = job, path
        self._format = format_of(path)
        convert = self._format.convert
        self._renderer = Renderer(recipe, convert, kit.images.part)
        self._former = {name: Renderer(each, convert, kit.images.part) for name, each in former.items()}
        if job.prompt is not None and not (job.model or job.forced.get("model")):
            raise JobError("The job names no model. Set model, or pass --model.")
        self._where = compile_template("where", job.where, convert, is_test=True) if job.where else None
        self._templates = [*self._renderer.templates, *filter(None, [self._where])]
        self._upstream = read_manifest(path) if path.is_file() and self._format.name == "parquet" else None
        numbered_upstream = self._upstream is not None and not self._upstream.has_ids
        self._ids = Finder([job.id] if job.id else [] if numbered_upstream else USUAL_IDS)
        self._id_columns: set[str] = set()
        self._found = Scanned()

    def scan(self, spool: Spool, carry: Carry, interrupts: Interrupts) -> Scanned:
        job, found = self._job, self._found
        used = [name for template in self._templates for name in template.finder.names]
        expected = (*used, *self._ids.names, *(() if job.prompt else REQUEST_COLUMNS))
        for batch in read_batches(self._path, Layout(job.encoding, job.delimiter, job.sheet, expected)):
            interrupts.raise_if_any()
            spool.add(self._spooled(batch))
            if self._former:
                spool.add_former(self._as_formerly(batch))
            carry.add(batch)
            found.rows += len(batch.rows)
        columns = [name for name in carry.schema.names if name != STATE]
        self._require_columns(columns)
        found.has_ids = bool(self._id_columns or job.id)
        found.id_is_own_column = self._id_columns == {"id"}
        if found.has_ids:
            id_name = job.id or min(self._id_columns)
            spool.key_by_id(self._format.place, id_name, skipped_may_repeat=self._upstream is not None)
        else:
            spool.key_by_occurrence()
        if not spool.has_usable_row():
            raise JobError(f"{job.input} has no usable row. {spool.first_problem() or 'It is empty.'}")
        found.fields_used, found.overruled = self._renderer.fields_used, self._renderer.overruled
        found.prints_no_column = bool(job.prompt) and all(each.is_fixed for each in self._renderer.templates)
        found.columns_used = self._renderer.columns_used(columns)
        return found

    def _require_columns(self, columns: list[str]) -> None:
        if not columns:
            return
        everything = dict.fromkeys(columns)
        sheets = " For another sheet, set sheet." * (self._format.name == "xlsx" and not self._job.sheet)
        wanted = [(template.key, template.finder) for template in self._templates]
        for key, finder in wanted + [("id", self._ids)] * bool(self._job.id):
            finder.columns(everything if finder.missing else {})  # a column may be only in rows that were not rendered
            for name in finder.missing:
                raise JobError(
                    f'{key} uses "{name}", and no row of {self._job.input} has it. {suggest(name, columns)}{sheets}'
                )

    def _spooled(self, batch: Batch) -> Iterator[tuple[Any, ...]]:
        models, render, problems = self._found.models, self._renderer.render, batch.problems
        keeps_rows, selective = bool(self._job.check), bool(self._where or self._upstream)
        for position, (line, row) in enumerate(zip(batch.lines, batch.rows, strict=True), self._found.rows + 1):
            row_id, skipped = self._id_of(row), False
            try:
                if line in problems:
                    raise RowError(problems[line])
                skipped = selective and self._skips(row)
                request, digest = render(row)
                if len(body := encode_json(request)) > MAX_ROW_BYTES:
                    raise RowError(TOO_LONG)
            except RowError as error:
                problem = "" if skipped else mend(f"{self._format.place} {line}: {error}.")
                yield position, line, row_id, "", SKIPPED if skipped else INVALID, problem, 0, b"", ""
                continue
            if request.model not in models and len(models) < MOST_MODELS and not skipped:
                models.add(request.model)
            data = pickle.dumps(self._for_check(row)) if keeps_rows else ""
            yield position, line, row_id, digest, SKIPPED if skipped else "", "", request.max_tokens or 0, body, data

    def _id_of(self, row: Json) -> str:
        for column in self._ids.columns(row).values():
            value = row[column]
            text = value if type(value) is str else printed(value)
            if text and not text.isspace():
                self._id_columns.add(column)
                return text
        return ""

    def _skips(self, row: Json) -> bool:
        if self._upstream and row["content"] is None and row["tool_calls"] is None:
            return True
        return self._where is not None and not self._where.render(row)

    def _for_check(self, row: Json) -> Json:
        return {name: native(self._format.convert(value)) for name, value in row.items() if name != STATE}

    def _as_formerly(self, batch: Batch) -> Iterator[tuple[int, str, str]]:
        for position, row in enumerate(batch.rows, self._found.rows + 1):
            for name, renderer in self._former.items():
                with suppress(RowError):
                    yield position, name, renderer.render(row)[1]
