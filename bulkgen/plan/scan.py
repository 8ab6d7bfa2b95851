"""Reads the input once, renders each row that needs it, and stores the results in the staging table."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import UnsavedFormula, convert_cell, to_builtin
from bulkgen.io.chunks import MAX_ROW_BYTES, ROW_TOO_LONG, RowChunk, RowOrigin
from bulkgen.io.column_store import ColumnStore
from bulkgen.plan.earlier_rows import list_earlier_rows
from bulkgen.plan.fingerprint import RowHasher
from bulkgen.plan.grouping import GroupRows
from bulkgen.plan.prepare import PreparedJob
from bulkgen.plan.reader import InputReader
from bulkgen.plan.reshape import GROUP_ROWS, PreviousIds, job_shape, shapes_differ
from bulkgen.prompts.render import Renderer
from bulkgen.providers.prices import size_as_text
from bulkgen.records import AWAITS_STEP, INVALID, NO_SOURCE, SKIPPED, STATE_COLUMN, InputSummary, Json, Request, Shape
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal
from bulkgen.state.staging import RenderedRow, StagingTable
from bulkgen.text import encode_json, fix_surrogates
from bulkgen.validation.validators import RowValues

# The input summary lists at most this many of the models that rows ask for.
MAX_MODELS = 100
# All rows that were not reshaped share this origin.
NOT_RESHAPED = RowOrigin(0, [])


class Scanner:
    """Fills the staging table from a job's input, and builds a summary of that input."""

    def __init__(
        self,
        prepared: PreparedJob,
        job_fingerprint: str,
        journal: Journal,
        staging: StagingTable,
        filled: FilledCells,
        check_cancelled: Callable[[], None],
    ) -> None:
        reader = InputReader(prepared, journal, filled, check_cancelled)
        self._prepared = prepared
        self._config = prepared.config
        self._needs_row_values = prepared.code.validators.needs_row
        self._staging = staging
        self._earlier_hashes = staging.earlier_hashes
        self._judgements = None
        if prepared.judge:
            from bulkgen.state.judgements import JudgementStore  # Most jobs have no judge.

            self._judgements = JudgementStore(journal)
        self._check_cancelled = check_cancelled
        self.reader = reader
        self._format = reader.format
        self._renderer = reader.renderer
        self._kept_renderers = {
            name: reader.create_renderer(template) for name, template in prepared.kept_templates.items()
        }
        self._retry_renderer = reader.create_renderer(prepared.retry_template) if prepared.retry_template else None
        upstream = reader.upstream
        salt = f"{job_fingerprint} {reader.format.name} {upstream and upstream.has_ids} {reader.id_finder.names}"
        self._row_hasher = RowHasher(salt, reader.relevant_columns())
        self._compress = journal.compressor(f"requests {prepared.request_template.name}").compress
        self._summary = InputSummary(shape=job_shape(prepared.config), upstream=upstream.record if upstream else None)

        last_run = journal.state().last_run
        previous_shape = last_run.shape or Shape()
        self.has_new_shape = bool(last_run.request_template) and shapes_differ(previous_shape, self._summary.shape)
        self._previous_ids = PreviousIds(previous_shape, reader.render_context) if self.has_new_shape else None

    def scan(self, input_columns: ColumnStore, last_scan: InputSummary | None) -> InputSummary:
        """Stage every row, copy the input's columns into `input_columns`, and return a summary of the input.

        If `last_scan` is given, a row with the same cells as a clean row is a cache hit, and is not rendered.
        """
        summary = self._summary
        templates = self.reader.templates
        if last_scan and not last_scan.has_ids and (not summary.shape.is_plain or self.reader.copies_row_numbers):
            # The id of such a row contains the number of its input row, which a cache hit does not provide.
            last_scan = None
        for chunk in self.reader.read_rows():
            if summary.rows:
                self._check_cancelled()
            self._stage_chunk(chunk, last_scan)
            for template in templates:
                template.field_usage.observe(chunk)
            input_columns.add(chunk.for_output)
            summary.rows += len(chunk)

        columns = [name for name in input_columns.schema.names if name != STATE_COLUMN]
        if columns or self._staging.has_usable_row():
            self.reader.require_columns(columns)
        self._earlier_hashes.update_staged_rows()
        self._assign_keys()
        usages = [template.field_usage for template in templates]
        summary.absent_names = self.reader.select_input_fields(name for usage in usages for name in usage.absent_fields)
        summary.blank_names = self.reader.select_input_fields(name for usage in usages for name in usage.blank_fields)
        if not self._staging.has_usable_row():
            input_name = self._config.files.input
            require_template_names(summary, input_name)
            raise JobError(f"{input_name} has no usable row. {self._staging.first_problem() or 'It is empty.'}")
        self._complete_summary(columns)
        return summary

    def render_dirty_cache_hits(self, reader: InputReader) -> None:
        """Read the input again, and render the cache hits that have no clean history, such as new repeats of a row.

        The stored request cannot stand in for theirs, since its max_tokens and its delivery fields may be out of date.
        """
        first_position = 1
        for chunk in reader.read_rows():
            self._check_cancelled()
            if hits := self._staging.find_dirty_cache_hits(first_position, first_position + len(chunk) - 1):
                row_hashes = self._row_hasher.hash_rows(chunk)
                for position, cell_digest in hits:
                    index = position - first_position
                    if row_hashes[index] == cell_digest:
                        rendered = RenderedRow(position, chunk.line_numbers[index], "", cell_digest)
                        origin = chunk.origins[index] if chunk.origins else NOT_RESHAPED
                        self._staging.set_request(self._render(rendered, chunk.row(index), origin, chunk))
            first_position += len(chunk)
        if self._staging.has_dirty_cache_hits():
            raise JobError(f"{self._config.files.input} changed while it was being read. Run again.")

    def _stage_chunk(self, chunk: RowChunk, last_scan: InputSummary | None) -> None:
        first_position = self._summary.rows + 1
        row_hashes = self._row_hasher.hash_rows(chunk)
        if last_scan is None:
            to_render: Iterable[tuple[int, Json]] = enumerate(chunk.rows)
        else:
            cached = self._stage_cache_hits(chunk, first_position, row_hashes, last_scan)
            # Building a row's dict takes time, so it is done only for the rows that are rendered.
            to_render = (
                (index, chunk.row(index)) for index in range(len(chunk)) if first_position + index not in cached
            )
        origins = chunk.origins or [NOT_RESHAPED] * len(chunk)
        self._staging.add(
            self._render(
                RenderedRow(first_position + index, chunk.line_numbers[index], "", row_hashes[index]),
                row,
                origins[index],
                chunk,
            )
            for index, row in to_render
        )
        if self._kept_renderers:
            self._staging.add_kept_hashes(self._render_kept_hashes(chunk, first_position, origins))
        if self._previous_ids:
            for position, (row, origin) in enumerate(zip(chunk.rows, origins, strict=True), first_position):
                previous_ids = self._previous_ids.find(origin.members or [row])
                self._staging.add_previous_ids((position, row_id) for row_id in previous_ids)

    def _stage_cache_hits(
        self, chunk: RowChunk, first_position: int, row_hashes: list[bytes], last_scan: InputSummary
    ) -> set[int]:
        """Stage the rows that have the same cells as a clean row, and return their positions."""
        # A line of 0 excludes a row. The first row is always rendered, so that the models and fields in use are known.
        lines = [0, *(0 if line in chunk.problems else line for line in chunk.line_numbers[1:])]
        positions = self._staging.add_cache_hits(first_position, lines, row_hashes, last_scan.has_ids)
        if positions:
            self._summary.id_columns |= last_scan.id_columns
            self._summary.asks_logprobs = self._summary.asks_logprobs or last_scan.asks_logprobs
        return positions

    def _render(self, rendered: RenderedRow, row: Json, origin: RowOrigin, chunk: RowChunk) -> RenderedRow:
        """Fill in `rendered` with the row's id and request, or with the reason why it is not sent, and return it."""
        rendered.id = self.reader.get_id(row) if origin.group is None else origin.group
        if origin is not NOT_RESHAPED:
            if rendered.id:
                rendered.id += origin.suffix
            rendered.input_row = origin.number
            rendered.suffix = origin.suffix
        if upstream := self.reader.upstream:
            rendered.source, rendered.replaced_sources = upstream.find_sources(origin.members or [row])
        if origin.source == NO_SOURCE:
            return self._await_earlier_step(rendered, row, origin)
        if origin.source and rendered.source != NO_SOURCE:
            rendered.source = f"{rendered.source} {origin.source}".lstrip()
            rendered.replaced_sources = f"{rendered.replaced_sources} {origin.replaced_sources}".strip()
        if origin.is_empty:
            rendered.exclusion = SKIPPED
            return rendered
        is_skipped = False
        try:
            if rendered.line in chunk.problems or origin.problem:
                raise RowError(chunk.problems.get(rendered.line, origin.problem))
            is_skipped = self.reader.is_skipped(row, origin)
            request, request_hash = self._renderer.render(row, origin.sample)
            body = encode_json(request)
            if len(body) > MAX_ROW_BYTES:
                raise RowError(ROW_TOO_LONG)
            if self._prepared.judge and not is_skipped:
                self._stage_rubric(rendered.position, row, self._prepared.judge.model or request.model)
            # A placeholder says nothing about a stored answer, and the user's check might fail on it.
            if self._needs_row_values and not origin.estimated_columns:
                rendered.pickled_row = self._pickle_row_values(row, rendered.line, is_skipped=is_skipped)
        except RowError as error:
            if is_skipped:
                rendered.exclusion = SKIPPED
            elif origin.estimated_columns:
                # The template may work with the real text.
                notes = self.reader.notes.estimates
                notes.unrendered_rows += 1
                notes.first_problem = notes.first_problem or fix_surrogates(str(error))
                rendered.exclusion = AWAITS_STEP
            else:
                rendered.exclusion = INVALID
                rendered.problem = fix_surrogates(f"{self._format.row_noun} {rendered.line}: {error}.")
            return rendered
        rendered.hash = request_hash
        if earlier_hashes := self._list_earlier_hashes(self._renderer, row, origin.sample, request):
            self._earlier_hashes.add_candidates(rendered.position, [*earlier_hashes, request_hash])
        rendered.max_tokens = request.max_tokens or 0
        rendered.body = self._compress(body)
        rendered.size = size_as_text(request.messages, len(body))
        if is_skipped:
            rendered.exclusion = SKIPPED
        elif len(self._summary.models) < MAX_MODELS:
            self._summary.models.add(request.model)
        if self._retry_renderer and not is_skipped:
            rendered.retry_body = self._render_for_retry(self._retry_renderer, row, origin, rendered.line)
        return rendered

    def _await_earlier_step(self, rendered: RenderedRow, row: Json, origin: RowOrigin) -> RenderedRow:
        """Set aside a row that lacks an earlier step's text. It has no request until that text is published."""
        rendered.source = NO_SOURCE
        rendered.replaced_sources = ""
        if self.reader.is_skipped_without_texts(row, origin):
            rendered.exclusion = SKIPPED
            return rendered
        rendered.exclusion = AWAITS_STEP
        # The model's price and its endpoints are checked before the earlier step spends anything.
        template = self._prepared.request_template
        if model := (template.params | template.flag_params).get("model", template.model):
            self._summary.models.add(model)
        return rendered

    def _pickle_row_values(self, row: Json, line: int, *, is_skipped: bool) -> bytes | str:
        """Return what the validators need from a row. It is empty for a skipped row that the checks cannot handle."""
        values = RowValues()
        if self._config.validation.check:
            values.cells = convert_row_for_check(row, self.reader.convert)
        try:
            if check_renderer := self.reader.check_renderer:
                values.checks = check_renderer.render(row, f"{self._format.row_noun} {line}")
            if self.reader.when:
                values.when_cells = self.reader.when.select_cells(row)
        except (JobError, RowError):
            if not is_skipped:
                raise
            return ""
        return pickle.dumps(values)

    def _stage_rubric(self, position: int, row: Json, model: str) -> None:
        """Render the judge's criteria for a row, or raise RowError."""
        from bulkgen.validation.judge import Rubric

        assert self._judgements
        criteria = self.reader.criteria.render(row).strip() if self.reader.criteria else ""
        if not criteria:
            raise RowError("its criteria for the judge are blank")
        self._judgements.add_rubric(position, Rubric(criteria, model))

    def _render_for_retry(self, renderer: Renderer, row: Json, origin: RowOrigin, line: int) -> bytes:
        """Return the row's compressed request with the prompts that were given to `retry`."""
        try:
            request, _ = renderer.render(row, origin.sample)
        except RowError as error:
            raise JobError(f"{self._format.row_noun} {line}, with the wording given to retry: {error}.") from None
        return self._compress(encode_json(request))

    def _render_kept_hashes(
        self, chunk: RowChunk, first_position: int, origins: list[RowOrigin]
    ) -> Iterator[tuple[int, str, str]]:
        """Yield (position, template name, request hash) for each row under each kept template that can render it."""
        for position, (row, origin) in enumerate(zip(chunk.rows, origins, strict=True), first_position):
            for name, renderer in self._kept_renderers.items():
                with suppress(RowError):
                    request, request_hash = renderer.render(row, origin.sample)
                    yield position, name, request_hash
                    for earlier_hash in self._list_earlier_hashes(renderer, row, origin.sample, request):
                        yield position, name, earlier_hash

    def _list_earlier_hashes(self, renderer: Renderer, row: Json, sample: int, request: Request) -> list[str]:
        """Return the other hashes that versions before 0.3.0 may have given the row's request."""
        field_sets = self._earlier_hashes.field_sets_for(request)
        hashes = renderer.earlier_hashes(row, sample, field_sets) if field_sets else []
        if STATE_COLUMN in row and self._earlier_hashes.has_stored_requests and _may_list_columns(renderer):
            for earlier_row in list_earlier_rows(row):
                with suppress(RowError):
                    hashes += renderer.earlier_hashes(earlier_row, sample, [*field_sets, {}])
        return hashes

    def _assign_keys(self) -> None:
        """Give each staged row the key that identifies it across runs: its id, or else its request and occurrence."""
        config = self._config
        summary = self._summary
        summary.id_columns |= self.reader.id_columns
        summary.has_ids = bool(summary.id_columns or config.reading.id or config.reading.group)
        if summary.has_ids:
            id_name = config.reading.id or config.reading.group or min(summary.id_columns)
            summary.shape.id = None if config.reading.group else id_name
            self._staging.matcher.key_by_id(self._format.row_noun, id_name, skipped_may_repeat=bool(summary.upstream))
        elif config.validation.review or config.filling.fill:
            feature = "review" if config.validation.review else "[fill]"
            raise JobError(f"{feature} needs to recognise rows from one run to the next. Set id or group.")
        else:
            self._staging.matcher.key_by_occurrence()

    def _complete_summary(self, columns: list[str]) -> None:
        """Add what the reader and the renderer have recorded about the rows to the summary."""
        summary = self._summary
        renderer = self._renderer
        overrides = self._prepared.overrides or {}
        summary.fields_used = renderer.fields_used
        summary.overridden_fields = renderer.overridden_fields
        has_fixed_prompt = all(template.is_constant for template in renderer.templates)
        summary.has_fixed_prompt = has_fixed_prompt and not renderer.rows_are_requests
        if renderer.requests_logprobs or overrides.get("logprobs"):
            summary.asks_logprobs = True
        if renderer.requests_multiple_choices or overrides.get("n", 1) != 1:
            summary.asks_choices = True
        summary.reader_warning = self.reader.warning
        summary.has_text_cells = self._format.convert is convert_cell
        summary.columns_used = renderer.columns_used(columns)
        includes_files = any(template.has_dynamic_includes for template in self.reader.templates)
        summary.reads_files = self._prepared.images.has_read_files or includes_files


def _may_list_columns(renderer: Renderer) -> bool:
    return any(template.reads_any_column or GROUP_ROWS in template.variables for template in renderer.templates)


def require_template_names(summary: InputSummary, input_name: str) -> None:
    """Raise JobError if a template prints a nested name that no row has."""
    if name := min(summary.absent_names, default=None):
        advice = "Fix the name, or add | default('') if it may be missing"
        raise JobError(f"A template prints {name}, and no row of {input_name} has it. {advice}.")


def convert_row_for_check(row: Json, convert: Callable[[Any], Any]) -> Json:
    """Return the row that a Python check receives, which has those columns of the output that come from the input."""
    cells = {name: value for name, value in row.items() if name != STATE_COLUMN and type(value) is not GroupRows}
    return {
        name: None if type(value) is UnsavedFormula else to_builtin(convert(value)) for name, value in cells.items()
    }
