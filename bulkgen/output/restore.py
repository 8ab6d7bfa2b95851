"""Restores a journal from an output that it did not write, because the journal was lost or another machine ran the job.

Each output row is turned back into attempts and verdicts from which `decide` produces that same row. In this module,
`row` is a row of the output as a dict, and `row_number` is its number in the journal.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import msgspec
import pyarrow as pa
from msgspec import structs

from bulkgen.errors import JobError
from bulkgen.output.parquet import OUTPUT_COLUMNS, TOKEN_COLUMNS, read_tables
from bulkgen.providers.errors import is_truncation
from bulkgen.records import (
    ALL_ROWS,
    ANSWER,
    DUPLICATE,
    EDIT,
    EDITOR_REJECTED,
    GAVE_UP,
    INVALID,
    KEPT,
    MAX_OUTPUT_VERSIONS,
    NOTED,
    OUTPUT_FORMAT,
    REJECTED,
    SKIPPED,
    STATE_COLUMN,
    UNDONE,
    Attempt,
    AttemptSummary,
    BatchLine,
    Json,
    Manifest,
    OutputVersions,
    RowState,
    Run,
    SavedDecisions,
    SavedText,
    ScannedRow,
    Usage,
    UsageTotals,
    Verdict,
    decode_row_state,
    digest,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import format_1_rejection
from bulkgen.state.importing import (
    HistoryCopier,
    find_output_answer,
    get_or_create_row,
    index_row_ids,
    remove_all_rows,
    save_output_record,
    save_row,
    set_link_sources,
)
from bulkgen.state.journal import Journal
from bulkgen.state.rereading import reread_answers
from bulkgen.state.writer import JournalWriter, link_row, share_request, unlink_row
from bulkgen.text import load_json, shorten

# These columns of the output are copied to the attempt's fields of the same names.
LAST_ATTEMPT_COLUMNS = (
    "latency_ms", "http_status", "request_id", "completion_id", "model", "model_requested", "billing_source",
    "finish_reason",
)  # fmt: skip


def restore_journal(journal: Journal, output: Path, manifest: Manifest, now: float) -> None:
    """Add the output's rows, batches and spend to the journal, as one run and in one transaction."""
    try:
        _restore(journal, output, manifest, now)
    except (pa.ArrowException, OSError, ValueError, TypeError, msgspec.DecodeError) as error:
        raise JobError(
            f"The answers in {output} cannot be restored, since it is changed or damaged ({shorten(str(error), 100)}). "
            "Put back the original or its journal, or move it away to start afresh."
        ) from None


def read_scanned_rows(output: Path, manifest: Manifest) -> Iterator[ScannedRow]:
    """Yield the output's rows as the run that wrote them had scanned them."""
    max_tokens = {name: template.max_tokens for name, template in manifest.request_templates.items()}
    rows = (row for table in read_tables(output, ["id", "error_message", STATE_COLUMN]) for row in table.to_pylist())
    for position, row in enumerate(rows, 1):
        yield _build_scanned_row(row | {"position": position}, decode_row_state(row[STATE_COLUMN]), max_tokens)


def _restore(journal: Journal, output: Path, manifest: Manifest, now: float) -> None:
    with journal.update_state() as job_state:
        restored_versions = manifest.last_run.restored_from or []
        run = journal.start_run("restore", None, now)
        run.ended_at = now
        run.totals = manifest.totals.minus(_already_counted(job_state.output_versions, restored_versions))
        journal.save_run(run)
        for name, template in manifest.request_templates.items():
            journal.save_request_template(name, template)

        job_state.output_versions.confirm(manifest.version, manifest.totals, None)
        restored_versions = [*restored_versions, manifest.version][-MAX_OUTPUT_VERSIONS:]
        job_state.last_run = structs.replace(manifest.last_run, restored_from=restored_versions)
        job_state.job_fingerprint = None
        job_state.has_unwritten_rows = False

        remove_all_rows(journal, now)
        restorer = _Restorer(journal, run, manifest)
        restorer.restore_batches(manifest, job_state.output_versions)
        restorer.restore_rows(output)
        restorer.restore_removed_rows(manifest)
        if manifest.format < OUTPUT_FORMAT:
            reread_answers(journal, now, first_attempt=run.first_attempt)
        if manifest.format == 1:  # Format 1 did not count unpriced requests.
            run.totals.unpriced = min(restorer.unpriced_rows, run.totals.requests)
            journal.save_run(run)


def _already_counted(versions: OutputVersions, restored_versions: list[str]) -> UsageTotals:
    """Return the part of the output's totals that this journal has already counted.

    That is the totals of the last output from this journal that the other run started from.
    """
    received = [totals for version_id, totals in versions.unconfirmed.items() if version_id in restored_versions]
    return received[-1] if received else versions.current_totals


class _Restorer:
    """Writes the journal records for the batches and rows of one output."""

    def __init__(self, journal: Journal, run: Run, manifest: Manifest) -> None:
        self._journal = journal
        self._run = run
        self._writer = JournalWriter(journal, manifest.last_run.request_template or "")
        self._max_tokens = {name: template.max_tokens for name, template in manifest.request_templates.items()}
        self._attempt_numbers = count(run.first_attempt)
        self._optional_columns = manifest.optional_columns
        self._shares_requests = manifest.last_run.shares_requests
        self._filled_cells = FilledCells(journal)
        self._identical_rows = HistoryCopier(journal)
        self._batch_store = BatchStore(journal)
        self.unpriced_rows = 0

    def restore_batches(self, manifest: Manifest, versions: OutputVersions) -> None:
        """Replace the journal's batches with those in the manifest.

        The other run took over every batch that this journal had written to an output. Any other batch is kept.
        """
        tokens = [batch.token for batch in manifest.batches]
        for token in (*versions.batches, *tokens):
            self._batch_store.drop(token)
        versions.batches = tokens
        for batch in manifest.batches:
            self._batch_store.save(batch)
        for key, request_hash, batch_line in manifest.removed_row_batch_lines:
            self._add_batch_line(get_or_create_row(self._journal, key, self._run.started_at), request_hash, batch_line)

    def restore_rows(self, output: Path) -> None:
        """Restore every row. Those that share another row's answer come last, so that the answer already exists."""
        self._restore_matching_rows(output, is_shared=False)
        if "shared_with" in self._optional_columns:
            index_row_ids(self._journal)
            self._restore_matching_rows(output, is_shared=True)

    def restore_removed_rows(self, manifest: Manifest) -> None:
        """Restore what editors have written for the rows that have left the input."""
        for key, review in manifest.removed_row_decisions.items():
            row_number = get_or_create_row(self._journal, key, self._run.started_at)
            row = {"id": key, "model": None, "model_requested": None}
            for text in review.texts:
                self._add_stored_text(row_number, row, text)
            if review.texts:
                self._add_open_note(link_row(self._journal, row_number, review.texts[-1].hash, "", 0), review)
        self._writer.commit()

    def _add_open_note(self, request: int, review: SavedDecisions) -> None:
        if review.open_note:
            self._writer.add_verdict(ALL_ROWS, request, Verdict(0, NOTED, self._run.number, message=review.open_note))

    def _restore_matching_rows(self, output: Path, *, is_shared: bool) -> None:
        positions = count(1)
        for table in read_tables(output, [*OUTPUT_COLUMNS.names, *self._optional_columns]):
            # The journal stores `changed_at` in microseconds, and another program may have changed the unit.
            timestamps = table["changed_at"].cast(OUTPUT_COLUMNS.field("changed_at").type).cast(pa.int64()).to_pylist()
            for row, changed_at in zip(table.drop_columns("changed_at").to_pylist(), timestamps, strict=True):
                row["position"] = next(positions)
                row["changed_at"] = changed_at
                if bool(row.get("shared_with")) == is_shared:
                    self._restore_row(row, decode_row_state(row[STATE_COLUMN]))
            self._writer.commit()

    def _restore_row(self, row: Json, state: RowState) -> None:
        scanned = _build_scanned_row(row, state, self._max_tokens)
        if row["total_tokens"] and row["cost_usd"] is None:
            self.unpriced_rows += 1
        row_number = get_or_create_row(self._journal, scanned.key, self._run.started_at)
        save_row(self._journal, row_number, scanned)
        if state.filled:
            self._filled_cells.restore(scanned.key, *state.filled)
        if state.decisions:
            self._restore_reviewed(row_number, row, state, state.decisions)
        else:
            self._restore_unreviewed(row_number, scanned, row, state)
        if state.source:
            set_link_sources(self._journal, row_number, state.content_source or state.source)
        for request_hash, batch_line in state.batch_lines or ():
            existing = self._batch_store.get_line(batch_line.token, batch_line.number)
            if existing is None:
                self._add_batch_line(row_number, request_hash, batch_line)
            elif existing.row != row_number:  # This row waits for a batch line that another row sent.
                link_run = self._run.number if request_hash == state.hash else 0
                owner_id = row.get("shared_with") or ""
                template_name = state.request_template or ""
                share_request(self._journal, row_number, existing.request, owner_id, template_name, link_run)

    def _add_batch_line(self, row_number: int, request_hash: str, batch_line: BatchLine) -> None:
        batch_line.row = row_number
        batch_line.request = link_row(self._journal, row_number, request_hash, "", 0)
        self._batch_store.add_lines([batch_line])

    def _restore_unreviewed(self, row_number: int, scanned: ScannedRow, row: Json, state: RowState) -> None:
        if shared_attempt := self._link_to_shared_answer(row_number, row, state):
            save_output_record(self._journal, row_number, shared_attempt, row["changed_at"])
            return
        if self._shares_requests and state.hash and scanned.key:
            row_hash = digest((state.status, state.hash, state.content_hash, row["content"], row["error_code"]))
            if self._copy_identical_row(row_number, row_hash, row):
                return
        content_attempt = self._add_earlier_answer(row_number, row, state) if state.content_hash else 0
        if state.hash and state.status != KEPT and (row["attempts"] or not scanned.exclusion):
            # A skipped or invalid row keeps the content that it has, so that link must stay its most recent one.
            link_run = 0 if scanned.exclusion else self._run.number
            content_attempt = self._add_current_request(row_number, link_run, row, state) or content_attempt
        if scanned.key:
            save_output_record(self._journal, row_number, content_attempt, row["changed_at"])

    def _restore_reviewed(self, row_number: int, row: Json, state: RowState, review: SavedDecisions) -> None:
        """Restore a row whose state column holds a draft, or the decisions of an editor or an undo."""
        if self._shares_requests:
            row_hash = digest((state.status, state.hash, review, row["content"], row.get("draft")))
            if self._copy_identical_row(row_number, row_hash, row):
                return
            # What is restored for this row must not reach the rows that it shared requests with.
            for request_hash in {state.hash or "", *(text.hash for text in review.texts)}:
                unlink_row(self._journal, row_number, request_hash)

        texts_by_attempt = {self._add_stored_text(row_number, row, text): text for text in review.texts}
        content_attempt = next((number for number, text in texts_by_attempt.items() if text.column == "content"), 0)
        draft_attempt = next((number for number, text in texts_by_attempt.items() if text.is_draft), 0)
        save_output_record(self._journal, row_number, content_attempt, row["changed_at"], draft_attempt)

        billed_hash = review.billed_hash or state.hash
        if not billed_hash:
            return
        link_run = 0 if state.status in (INVALID, SKIPPED) else self._run.number
        template_name = next(
            (text.request_template for text in review.texts if text.hash == billed_hash), state.request_template or ""
        )
        request = link_row(self._journal, row_number, billed_hash, template_name, link_run)
        for number, text in texts_by_attempt.items():
            if review.has_rejection and text.verdict_kind == EDITOR_REJECTED and text.hash != billed_hash:
                self._writer.add_verdict(ALL_ROWS, request, self._build_review_verdict(number, text))
        self._add_open_note(request, review)
        if review.is_undone:
            self._writer.add_verdict(ALL_ROWS, request, Verdict(0, UNDONE, self._run.number))
        self._add_combined_attempt(ALL_ROWS, request, row, state)
        self._writer.commit()

    def _link_to_shared_answer(self, row_number: int, row: Json, state: RowState) -> int:
        """Link the row to the answer of the row named in `shared_with`, and return that answer's attempt number.

        Return 0 if the row shares no answer, or if the other row has got a different one since.
        """
        owner_id = row.get("shared_with")
        has_current_answer = row["status"] in ("ok", "skipped") and state.content_hash in (None, state.hash)
        if not (owner_id and has_current_answer):
            return 0
        shared = find_output_answer(self._journal, owner_id, state.hash or "")
        if shared is None or self._journal.attempt(shared.attempt).text != row["content"]:
            return 0
        template_name = state.request_template or ""
        share_request(self._journal, row_number, shared.request, owner_id, template_name, self._run.number)
        return shared.attempt

    def _copy_identical_row(self, row_number: int, row_hash: str, row: Json) -> bool:
        """Give a row that shares a request the history of an identical row, and return whether there was one.

        A row that is not copied is remembered, so that later rows can copy it.
        """
        if owner_id := row.get("shared_with"):
            self._writer.commit()
            if self._identical_rows.copy_to(row_number, row_hash, owner_id, row["changed_at"]):
                return True
        self._identical_rows.add_source(row_hash, row_number)
        return False

    def _add_stored_text(self, row_number: int, row: Json, text: SavedText) -> int:
        """Add a text from the state column as an attempt with its verdicts, and return the attempt's number."""
        link_run = self._run.number if text.column or text.is_draft else 0
        request = link_row(self._journal, row_number, text.hash, text.request_template, link_run)
        attempt = self._new_attempt(row)
        if text.column == "content":
            _copy_reasoning_and_logprobs(attempt, row)
        content = row[text.column] if text.column else text.text
        summary = _set_answer(attempt, content, text.finish_reason, text.tool_calls, substituted=text.used_fallback)
        if text.is_edit:
            summary.kind = EDIT
            summary.private = 1
            attempt.completion_id = text.source
            self._writer.claim_attempt(row_number, attempt.number)
        self._writer.finish_attempt(request, summary, attempt)
        if text.problem:
            verdict = Verdict(attempt.number, REJECTED, self._run.number, code="invalid_output", message=text.problem)
            self._writer.add_verdict(ALL_ROWS, request, verdict)
        if text.verdict_kind:
            self._writer.add_verdict(ALL_ROWS, request, self._build_review_verdict(attempt.number, text))
        return attempt.number

    def _build_review_verdict(self, attempt_number: int, text: SavedText) -> Verdict:
        return Verdict(attempt_number, text.verdict_kind, self._run.number - 1, code=text.code, message=text.note)

    def _add_earlier_answer(self, row_number: int, row: Json, state: RowState) -> int:
        """Add the content of a row that has no good answer to its current request, and return the attempt's number."""
        template_name = state.content_template
        request = link_row(self._journal, row_number, state.content_hash or "", template_name or "", self._run.number)
        attempt = self._new_attempt(row)
        if state.status == KEPT:  # The usage that such a row reports is that of the earlier request.
            _copy_usage(attempt, row)
        self._writer.finish_attempt(request, self._copy_answer(attempt, row, state, template_name), attempt)
        if state.content_hash == state.hash and row["stale"]:
            # Format 1 left a text in `content` after a check had rejected it.
            self._writer.add_verdict(row_number, request, format_1_rejection(attempt.number))
        return attempt.number

    def _add_current_request(self, row_number: int, link_run: int, row: Json, state: RowState) -> int:
        """Add the row's current request and its attempts. Return the number of the attempt that answered it, or 0."""
        if self._shares_requests:
            # What is restored for this row must not reach the rows that it shared the request with.
            unlink_row(self._journal, row_number, state.hash or "")
        request = link_row(self._journal, row_number, state.hash or "", state.request_template or "", link_run)
        return self._add_combined_attempt(row_number, request, row, state)

    def _add_combined_attempt(self, row_number: int, request: int, row: Json, state: RowState) -> int:
        """Add one attempt that stands for all those at the request. Return its number if it has the answer, or 0."""
        attempt = self._new_attempt(row)
        is_answer = row["status"] == "ok" and not state.decisions
        if is_answer or row["attempts"]:
            _copy_usage(attempt, row)
            if is_answer:
                summary = self._copy_answer(attempt, row, state, state.request_template)
            else:
                summary = AttemptSummary(attempt.number)
            self._writer.finish_attempt(request, summary, attempt)
        if row["status"] == "failed":
            latest_attempt = attempt.number if row["attempts"] else attempt.number - 1
            verdict = Verdict(
                latest_attempt,
                GAVE_UP,
                self._run.number,
                code=row["error_code"],
                message=row["error_message"] or "",
                rules_fingerprint=state.rules_fingerprint or "",
            )
            self._writer.add_verdict(row_number, request, verdict)
        return attempt.number if is_answer else 0

    def _new_attempt(self, row: Json) -> Attempt:
        return Attempt(
            next(self._attempt_numbers),
            self._run.number,
            row["id"],
            self._run.started_at,
            row["model_requested"],
            Usage(),
            restored_attempts=0,
            model=row["model"],
            endpoint=row.get("endpoint"),
        )

    def _copy_answer(self, attempt: Attempt, row: Json, state: RowState, template_name: str | None) -> AttemptSummary:
        """Copy the row's content into the attempt, and return the attempt's summary."""
        _copy_reasoning_and_logprobs(attempt, row)
        tool_calls = load_json(row["tool_calls"] or "null")
        summary = _set_answer(
            attempt, row["content"], row["finish_reason"], tool_calls, substituted=state.used_fallback
        )
        summary.max_tokens = self._max_tokens.get(template_name or "", 0)
        return summary


def _build_scanned_row(row: Json, state: RowState, max_tokens: dict[str, int]) -> ScannedRow:
    scanned = ScannedRow(row["position"], row["id"], row["id"] if state.key is None else state.key)
    scanned.hash = state.hash or ""
    scanned.source = state.source or ""
    scanned.replaced_sources = state.content_source or ""
    scanned.max_tokens = max_tokens.get(state.request_template or "", 0)
    if state.status in (INVALID, DUPLICATE, SKIPPED):
        scanned.exclusion = state.status
        scanned.problem = row["error_message"] or ""
    elif state.status == KEPT:
        scanned.kept_hashes = state.content_hash or ""
    return scanned


def _set_answer(
    attempt: Attempt, text: str | None, finish_reason: str | None, tool_calls: list[Json] | None, *, substituted: bool
) -> AttemptSummary:
    """Store an answer in the attempt, and return the attempt's summary."""
    attempt.text = text
    attempt.finish_reason = finish_reason
    if tool_calls:
        attempt.message = {"role": "assistant", "content": text, "tool_calls": tool_calls}
    return AttemptSummary(attempt.number, ANSWER, int(is_truncation(finish_reason)), int(substituted))


def _copy_reasoning_and_logprobs(attempt: Attempt, row: Json) -> None:
    attempt.reasoning = row["reasoning"]
    attempt.logprobs = load_json(row.get("token_logprobs") or "null")


def _copy_usage(attempt: Attempt, row: Json) -> None:
    """Copy the row's total usage, and the details of its last attempt, into the attempt."""
    attempt.usage = Usage(**{name: row[name] for name in (*TOKEN_COLUMNS, "cost_usd")})
    attempt.restored_attempts = row["attempts"]
    attempt.usage_estimated = row["usage_estimated"]
    attempt.error_code = row["error_code"]
    for name in LAST_ATTEMPT_COLUMNS:
        setattr(attempt, name, row[name])
