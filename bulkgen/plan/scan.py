"""Reads the input once, renders each row that needs it, and spools the result."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from bulkgen.errors import JobError, RowError, suggest
from bulkgen.facts.row import INVALID, SKIPPED
from bulkgen.facts.scanned import Scanned
from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG, Batch, Layout
from bulkgen.inputs.carry import Carry
from bulkgen.inputs.cells import native, printed
from bulkgen.inputs.columns import Finder
from bulkgen.inputs.source import format_of, read_batches
from bulkgen.job.chat_fields import CHAT_FIELDS
from bulkgen.journal.journal import Journal
from bulkgen.journal.spool import Rendered, Spool
from bulkgen.output.parquet import COLUMNS, STATE, read_manifest
from bulkgen.plan.brief import Brief
from bulkgen.plan.shortcuts import CellDigests
from bulkgen.prompts.render import REQUEST_COLUMNS, Renderer, Source
from bulkgen.text import Json, encode_json, mend

USUAL_IDS = ("id", "custom_id")
# In the output of another job, a row with neither has no answer.
ANSWER_COLUMNS = ("content", "tool_calls")
MOST_MODELS = 100


def require_printed_names(scanned: Scanned, input_name: str) -> None:
    for name in scanned.absent_names:
        advice = "Mend the name, or add | default('') if it may be missing"
        raise JobError(f"A template prints {name}, and no row of {input_name} has it. {advice}.")


class Scanner:
    def __init__(
        self, brief: Brief, basis: str, journal: Journal, spool: Spool, heed_stops: Callable[[], None]
    ) -> None:
        job, path = brief.job, brief.source
        self._brief, self._job, self._spool, self._heed_stops = brief, job, spool, heed_stops
        self._format = format_of(path)
        self._upstream = read_manifest(path) if path.is_file() and self._format.name == "parquet" else None
        source = Source(self._format.convert, brief.images.part, heed_stops, COLUMNS.names if self._upstream else ())
        self._renderer = Renderer(brief.recipe, source)
        self._former = {name: Renderer(each, source) for name, each in brief.former.items()}
        self._reworded = Renderer(brief.reworded, source) if brief.reworded else None
        if job.prompt is not None and not (job.model or job.forced.get("model")):
            raise JobError("The job names no model. Set model, or pass --model.")
        self._where = source.compile("where", job.where, is_test=True) if job.where else None
        self._templates = [*self._renderer.templates, *filter(None, [self._where])]
        numbered_upstream = self._upstream is not None and not self._upstream.has_ids
        self._ids = Finder([job.id] if job.id else [] if numbered_upstream else USUAL_IDS)
        salt = f"{basis} {self._format.name} {self._upstream is not None} {self._ids.names}"
        self._cell_digests = CellDigests(salt, self._names_read())
        self._pack = journal.packer(f"requests {brief.recipe.name}").pack
        self._found = Scanned()

    def _names_read(self) -> list[str] | None:
        if any(template.reads_any_column for template in self._templates):
            return None
        names = [*self._names_expected(), *(() if self._job.prompt else CHAT_FIELDS)]
        return [*names, *ANSWER_COLUMNS] if self._upstream else names

    def _names_expected(self) -> tuple[str, ...]:
        used = [name for template in self._templates for name in template.finder.names]
        return *used, *self._ids.names, *(() if self._job.prompt else REQUEST_COLUMNS)

    def scan(self, carry: Carry, last_scan: Scanned | None) -> Scanned:
        """With `last_scan`, a row that has a settled row's cells is taken as that one was rendered."""
        job, found = self._job, self._found
        for batch in read_batches(
            self._brief.source, Layout(job.encoding, job.delimiter, job.sheet, self._names_expected())
        ):
            if found.rows:
                self._heed_stops()
            self._spool_batch(batch, last_scan)
            for template in self._templates:
                template.sightings.look_at(batch)
            carry.add(batch)
            found.rows += len(batch)
        columns = [name for name in carry.schema.names if name != STATE]
        self._require_columns(columns)
        self._give_keys()
        found.absent_names = sorted({name for each in self._templates for name in each.sightings.absent})
        found.blank_names = sorted({name for each in self._templates for name in each.sightings.blank})
        if not self._spool.has_usable_row():
            require_printed_names(found, job.input)
            raise JobError(f"{job.input} has no usable row. {self._spool.first_problem() or 'It is empty.'}")
        found.fields_used, found.overruled = self._renderer.fields_used, self._renderer.overruled
        found.prints_no_column = bool(job.prompt) and all(each.is_fixed for each in self._renderer.templates)
        found.columns_used = self._renderer.columns_used(columns)
        found.reads_images = self._brief.images.has_read_files
        return found

    def _spool_batch(self, batch: Batch, last_scan: Scanned | None) -> None:
        first, cells = self._found.rows + 1, self._cell_digests.of(batch)
        if last_scan is None:
            rows: Iterable[tuple[int, Json]] = enumerate(batch.rows)
        else:
            # The first is always rendered, so that the models and fields in use stay known.
            readable = [index for index in range(1, len(batch)) if batch.lines[index] not in batch.problems]
            twins = self._spool.add_twins(
                ((first + index, batch.lines[index], cells[index]) for index in readable), first, last_scan.has_ids
            )
            if twins:
                self._found.id_columns |= last_scan.id_columns
            rows = ((index, batch.row(index)) for index in range(len(batch)) if first + index not in twins)
        self._spool.add(
            self._rendered(Rendered(first + index, batch.lines[index], self._id_of(row), cells[index]), row, batch)
            for index, row in rows
        )
        if self._former:
            self._spool.add_former(self._as_formerly(batch))

    def _rendered(self, rendered: Rendered, row: Json, batch: Batch) -> Rendered:
        is_skipped = False
        try:
            if rendered.line in batch.problems:
                raise RowError(batch.problems[rendered.line])
            is_skipped = self._skips(row)
            request, request_hash = self._renderer.render(row)
            if len(body := encode_json(request)) > MAX_ROW_BYTES:
                raise RowError(TOO_LONG)
        except RowError as error:
            if is_skipped:
                rendered.set_aside = SKIPPED
            else:
                rendered.set_aside, rendered.problem = INVALID, mend(f"{self._format.place} {rendered.line}: {error}.")
            return rendered
        rendered.hash, rendered.max_tokens = request_hash, request.max_tokens or 0
        rendered.body, rendered.size = self._pack(body), len(body)
        if is_skipped:
            rendered.set_aside = SKIPPED
        elif len(self._found.models) < MOST_MODELS:
            self._found.models.add(request.model)
        if self._job.check:
            rendered.data = pickle.dumps(self._for_check(row))
        if self._reworded and not is_skipped:
            try:
                rendered.reworded = self._pack(encode_json(self._reworded.render(row)[0]))
            except RowError as error:
                raise JobError(
                    f"{self._format.place} {rendered.line}, with the wording given to retry: {error}."
                ) from None
        return rendered

    def _give_keys(self) -> None:
        found = self._found
        found.has_ids = bool(found.id_columns or self._job.id)
        if found.has_ids:
            id_name = self._job.id or min(found.id_columns)
            self._spool.key_by_id(self._format.place, id_name, skipped_may_repeat=self._upstream is not None)
        else:
            self._spool.key_by_occurrence()

    def _require_columns(self, columns: list[str]) -> None:
        if not columns and not self._spool.has_usable_row():
            return
        wanted = [(template.key, template.finder) for template in self._templates]
        if self._job.id:
            wanted.append(("id", self._ids))
        for key, finder in wanted:
            if finder.missing:  # a column may be only in rows that were not rendered
                finder.columns(dict.fromkeys(columns))
            for name in finder.missing:
                advice = suggest(name, columns)
                if self._format.name == "xlsx" and not self._job.sheet:
                    advice += " For another sheet, set sheet."
                raise JobError(f'{key} uses "{name}", and no row of {self._job.input} has it. {advice}')

    def _id_of(self, row: Json) -> str:
        for column in self._ids.columns(row).values():
            value = row[column]
            text = value if type(value) is str else printed(value)
            if text and not text.isspace():
                self._found.id_columns.add(column)
                return text
        return ""

    def _skips(self, row: Json) -> bool:
        if self._upstream and all(row[name] is None for name in ANSWER_COLUMNS):
            return True
        return self._where is not None and not self._where.render(row)

    def _for_check(self, row: Json) -> Json:
        return {name: native(self._format.convert(value)) for name, value in row.items() if name != STATE}

    def _as_formerly(self, batch: Batch) -> Iterator[tuple[int, str, str]]:
        for position, row in enumerate(batch.rows, self._found.rows + 1):
            for name, renderer in self._former.items():
                with suppress(RowError):
                    yield position, name, renderer.render(row)[1]
