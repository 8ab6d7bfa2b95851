"""Reads the input once, renders each row that needs it, and spools the result."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import native, typed_cell
from bulkgen.io.chunks import MAX_ROW_BYTES, TOO_LONG, Label, RowChunk
from bulkgen.io.column_store import ColumnStore
from bulkgen.plan.fingerprint import CellDigests
from bulkgen.plan.grouping import GroupRows
from bulkgen.plan.prepare import PreparedJob
from bulkgen.plan.reading import Reading
from bulkgen.plan.reshape import PreviousIds, is_reshaped, shape_of
from bulkgen.prompts.render import Renderer
from bulkgen.records import INVALID, SKIPPED, STATE_COLUMN, InputSummary, Json, Shape
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal
from bulkgen.state.staging import Rendered, StagingTable
from bulkgen.text import encode_json, fix_surrogates

MAX_MODELS = 100
# The label of a row that was not reshaped.
AS_READ = Label(0, [])


def require_printed_names(scanned: InputSummary, input_name: str) -> None:
    if name := min(scanned.absent_names, default=None):
        advice = "Mend the name, or add | default('') if it may be missing"
        raise JobError(f"A template prints {name}, and no row of {input_name} has it. {advice}.")


class Scanner:
    def __init__(
        self,
        prepared: PreparedJob,
        basis: str,
        journal: Journal,
        staging: StagingTable,
        filled: FilledCells,
        check_cancelled: Callable[[], None],
    ) -> None:
        config = self._config = prepared.config
        self._prepared, self._staging, self._check_cancelled = prepared, staging, check_cancelled
        reading = self._reading = Reading(prepared, journal, filled, check_cancelled)
        self._renderer, self._format = reading.renderer, reading.format
        self._former = {name: reading.renderer_for(each) for name, each in prepared.former.items()}
        self._reworded = reading.renderer_for(prepared.reworded) if prepared.reworded else None
        salt = f"{basis} {self._format.name} {reading.is_chained} {reading.ids.names}"
        self._cell_digests = CellDigests(salt, reading.names_read())
        self._pack = journal.compressor(f"requests {prepared.request_template.name}").compress
        self._found = InputSummary(shape=shape_of(config))
        last_run = journal.state().last_run
        self.is_reshaped_anew = bool(last_run.request_template) and is_reshaped(
            last_run.shape or Shape(), self._found.shape
        )
        self._previous_ids = PreviousIds(last_run.shape or Shape(), reading.source) if self.is_reshaped_anew else None

    def scan(self, carry: ColumnStore, last_scan: InputSummary | None) -> InputSummary:
        """With `last_scan`, a row that has a settled row's cells is taken as that one was rendered."""
        config, found, templates = self._config, self._found, self._reading.templates
        if last_scan and not (last_scan.has_ids or found.shape.is_plain):
            last_scan = None  # its id is made of its input row's number, which a twin does not tell
        for batch in self._reading.batches():
            if found.rows:
                self._check_cancelled()
            self._spool_batch(batch, last_scan)
            for template in templates:
                template.sightings.look_at(batch)
            carry.add(batch.carried)
            found.rows += len(batch)
        columns = [name for name in carry.schema.names if name != STATE_COLUMN]
        if columns or self._staging.has_usable_row():
            self._reading.require_columns(columns)
        self._give_keys()
        found.absent_names = sorted({name for each in templates for name in each.sightings.absent})
        found.blank_names = sorted({name for each in templates for name in each.sightings.blank})
        if not self._staging.has_usable_row():
            require_printed_names(found, config.files.input)
            raise JobError(f"{config.files.input} has no usable row. {self._staging.first_problem() or 'It is empty.'}")
        found.fields_used, found.overruled = self._renderer.fields_used, self._renderer.overruled
        found.prints_no_column = not self._renderer.reads_requests and all(
            each.is_fixed for each in self._renderer.templates
        )
        overrides = self._prepared.overrides or {}
        found.asks_logprobs |= self._renderer.asks_logprobs or bool(overrides.get("logprobs"))
        found.asks_choices |= self._renderer.asks_choices or overrides.get("n", 1) != 1
        found.left_out_warning = self._reading.warning
        found.has_text_cells = self._format.convert is typed_cell
        found.columns_used = self._renderer.columns_used(columns)
        found.reads_files = self._prepared.images.has_read_files or any(each.includes_by_row for each in templates)
        return found

    def _spool_batch(self, batch: RowChunk, last_scan: InputSummary | None) -> None:
        first, cells = self._found.rows + 1, self._cell_digests.of(batch)
        if last_scan is None:
            rows: Iterable[tuple[int, Json]] = enumerate(batch.rows)
        else:
            # The first is always rendered, so that the models and fields in use stay known.
            lines = [0, *(0 if line in batch.problems else line for line in batch.lines[1:])]
            twins = self._staging.add_twins(first, lines, cells, last_scan.has_ids)
            if twins:
                self._found.id_columns |= last_scan.id_columns
                self._found.asks_logprobs |= last_scan.asks_logprobs
            rows = ((index, batch.row(index)) for index in range(len(batch)) if first + index not in twins)
        labels = batch.labels or [AS_READ] * len(batch)
        self._staging.add(
            self._rendered(Rendered(first + index, batch.lines[index], "", cells[index]), row, labels[index], batch)
            for index, row in rows
        )
        if self._former:
            self._staging.add_former(self._as_formerly(batch, labels))
        if previous_ids := self._previous_ids:
            for position, (row, label) in enumerate(zip(batch.rows, labels, strict=True), first):
                self._staging.add_kin((position, each) for each in previous_ids.earlier_ids(label.members or [row]))

    def _rendered(self, rendered: Rendered, row: Json, label: Label, batch: RowChunk) -> Rendered:
        rendered.id = self._reading.id_of(row) if label.group is None else label.group
        if label is not AS_READ:
            rendered.id = rendered.id and rendered.id + label.suffix
            rendered.input_row, rendered.suffix = label.number, label.suffix
        if label.is_empty:
            rendered.set_aside = SKIPPED
            return rendered
        is_skipped = False
        try:
            if rendered.line in batch.problems:
                raise RowError(batch.problems[rendered.line])
            is_skipped = self._reading.skips(row)
            request, request_hash = self._renderer.render(row, label.sample)
            if len(body := encode_json(request)) > MAX_ROW_BYTES:
                raise RowError(TOO_LONG)
        except RowError as error:
            if is_skipped:
                rendered.set_aside = SKIPPED
            else:
                rendered.set_aside, rendered.problem = (
                    INVALID,
                    fix_surrogates(f"{self._format.place} {rendered.line}: {error}."),
                )
            return rendered
        rendered.hash, rendered.max_tokens = request_hash, request.max_tokens or 0
        rendered.body, rendered.size = self._pack(body), len(body)
        if is_skipped:
            rendered.set_aside = SKIPPED
        elif len(self._found.models) < MAX_MODELS:
            self._found.models.add(request.model)
        if self._config.validation.check:
            rendered.data = row_for_check(row, self._format.convert)
        if self._reworded and not is_skipped:
            rendered.reworded = self._in_other_words(self._reworded, row, label, rendered.line)
        return rendered

    def _in_other_words(self, reworded: Renderer, row: Json, label: Label, line: int) -> bytes:
        try:
            return self._pack(encode_json(reworded.render(row, label.sample)[0]))
        except RowError as error:
            raise JobError(f"{self._format.place} {line}, with the wording given to retry: {error}.") from None

    def _give_keys(self) -> None:
        config, found = self._config, self._found
        found.id_columns |= self._reading.id_columns
        found.has_ids = bool(found.id_columns or config.reading.id or config.reading.group)
        if found.has_ids:
            id_name = config.reading.id or config.reading.group or min(found.id_columns)
            found.shape.id = None if config.reading.group else id_name
            self._staging.identities.key_by_id(self._format.place, id_name, skipped_may_repeat=self._reading.is_chained)
        elif config.validation.review or config.publishing.fill:
            raise JobError(
                f"{'review' if config.validation.review else '[fill]'} needs to know rows from night to night. "
                "Set id or group."
            )
        else:
            self._staging.identities.key_by_occurrence()

    def _as_formerly(self, batch: RowChunk, labels: list[Label]) -> Iterator[tuple[int, str, str]]:
        for position, (row, label) in enumerate(zip(batch.rows, labels, strict=True), self._found.rows + 1):
            for name, renderer in self._former.items():
                with suppress(RowError):
                    yield position, name, renderer.render(row, label.sample)[1]


def row_for_check(row: Json, convert: Callable[[Any], Any]) -> bytes:
    """The columns of the output that come from the input, pickled."""
    cells = {name: value for name, value in row.items() if name != STATE_COLUMN and type(value) is not GroupRows}
    return pickle.dumps({name: native(convert(value)) for name, value in cells.items()})
