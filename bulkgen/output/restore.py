"""Restores a journal from an output that it did not write, because the journal was lost or another machine ran the job.

The private column holds a trimmed copy of each row's records (`saved_history.py`), which are inserted under new
numbers. In this module, `row` is a row of the output as a dict, and `row_number` is its number in the journal.
"""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import msgspec
import pyarrow as pa
from msgspec import structs

from bulkgen.errors import JobError
from bulkgen.output.old_outputs import upgrade_state
from bulkgen.output.parquet import OUTPUT_COLUMNS, TOKEN_COLUMNS, read_tables
from bulkgen.records import (
    ALL_ROWS,
    ANSWER,
    AUTO_APPROVED,
    EDIT,
    EDITOR_REJECTED,
    GAVE_UP,
    IN_JUDGE_REASON,
    JUDGE,
    JUDGED,
    JUDGEMENT,
    MAX_OUTPUT_VERSIONS,
    NO_CONTENT,
    NO_SOURCE,
    OUTPUT_FORMAT,
    PASSED,
    STATE_COLUMN,
    THIS_ROW_ONLY,
    UNDONE,
    Attempt,
    AttemptSummary,
    BatchLine,
    Json,
    Manifest,
    OldRowState,
    OutputVersions,
    RowState,
    Run,
    SavedAttempt,
    SavedLink,
    ScannedRow,
    Usage,
    UsageTotals,
    Verdict,
    decode_any_row_state,
    decode_row_state,
    digest,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import VALIDATION_KINDS, RequestLink, RowHistory
from bulkgen.state.importing import (
    RestoredRequest,
    RestoredRequests,
    fill_in_source,
    get_or_create_row,
    remove_all_rows,
    save_output_record,
    save_row,
    update_link,
)
from bulkgen.state.journal import Journal
from bulkgen.state.rereading import reread_answers
from bulkgen.state.takeover import withdraw_outdated_texts
from bulkgen.state.writer import JournalWriter, link_row, share_request, unlink_row
from bulkgen.text import load_json, shorten

# `read_history` needs these columns, and the row's position.
HISTORY_COLUMNS = ("id", "content", "tool_calls", "attempts", "error_message")
# These columns describe the row's last attempt, and are copied to its fields of the same names.
LAST_ATTEMPT_COLUMNS = ("latency_ms", "request_id", "completion_id", "billing_source", "error_code", "usage_estimated")
# Each row that shares a request has its own verdicts of these kinds. The others hold for all of them, now or later.
ROW_VERDICT_KINDS = (GAVE_UP, AUTO_APPROVED, JUDGED, *VALIDATION_KINDS)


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


def read_history(row: Json, state: RowState) -> RowHistory:
    """Return the history that a row would have once it was restored, without a journal and so without its texts."""
    scanned = _build_scanned_row(row, state, {})
    history = RowHistory(0, scanned, [])
    saved_links = _read_links_from_columns(row, state, scanned) if state.links is None else state.links
    for number, saved in enumerate(saved_links, 1):
        # Stored runs count back from 0, and a link's run must not be negative.
        verdicts = [structs.replace(verdict, run=verdict.run + 1) for verdict in saved.verdicts]
        source = state.source if saved.source is None else saved.source
        link = RequestLink(number, saved.hash, saved.run + 1, saved.request_template, [], verdicts, source=source)
        for attempt in saved.attempts:
            link.add(attempt.summary)
        history.links.append(link)
    history.sort_links()
    return history


def _restore(journal: Journal, output: Path, manifest: Manifest, now: float) -> None:
    with journal.update_state() as job_state:
        restored_versions = manifest.last_run.restored_from or []
        run = journal.start_run("restore", None, now)
        run.ended_at = now
        counted = _already_counted(job_state.output_versions, restored_versions)
        run.totals = manifest.totals.minus(counted.at_least(job_state.shared_copy.totals))
        journal.save_run(run)
        for name, template in manifest.request_templates.items():
            journal.save_request_template(name, template)

        job_state.output_versions.confirm(manifest.version, manifest.totals, None)
        restored_versions = [*restored_versions, manifest.version][-MAX_OUTPUT_VERSIONS:]
        earlier_rules = job_state.last_run.rules
        job_state.last_run = structs.replace(manifest.last_run, restored_from=restored_versions)
        job_state.job_fingerprint = None
        job_state.has_unwritten_rows = False

        remove_all_rows(journal, now)
        restorer = _Restorer(journal, run, manifest)
        restorer.restore_batches(manifest, job_state.output_versions)
        restorer.restore_rows(output)
        restorer.restore_removed_rows(manifest)
        withdraw_outdated_texts(journal, run, earlier_rules, manifest.last_run.rules)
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
        self._last_attempt = run.first_attempt - 1
        self._optional_columns = manifest.optional_columns
        self._has_sources = bool(manifest.last_run.upstream or manifest.last_run.needed_steps)
        self._shares_requests = manifest.last_run.shares_requests
        self._filled_cells = FilledCells(journal)
        self._restored_requests = RestoredRequests(journal)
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
            batch_line.judged_attempt = 0  # The answers of such a row are lost.
            self._add_batch_line(get_or_create_row(self._journal, key, self._run.started_at), request_hash, batch_line)

    def restore_rows(self, output: Path) -> None:
        """Restore every row. Where requests are shared, the rows that report a cost come first, and own them."""
        if self._shares_requests:
            self._restore_matching_rows(output, lambda row: bool(row["attempts"]))
            self._restore_matching_rows(output, lambda row: not row["attempts"])
        else:
            self._restore_matching_rows(output, lambda _: True)

    def restore_removed_rows(self, manifest: Manifest) -> None:
        """Restore what editors have written for the rows that have left the input."""
        for key, links in manifest.removed_row_links.items():
            row_number = get_or_create_row(self._journal, key, self._run.started_at)
            self._add_links(row_number, {"id": key, "attempts": 0}, RowState(), links)
        self._writer.commit()

    def _restore_matching_rows(self, output: Path, matches: Callable[[Json], bool]) -> None:
        positions = count(1)
        for table in read_tables(output, [*OUTPUT_COLUMNS.names, *self._optional_columns]):
            # The journal stores `changed_at` in microseconds, and another program may have changed the unit.
            timestamps = table["changed_at"].cast(OUTPUT_COLUMNS.field("changed_at").type).cast(pa.int64()).to_pylist()
            for row, changed_at in zip(table.drop_columns("changed_at").to_pylist(), timestamps, strict=True):
                row["position"] = next(positions)
                row["changed_at"] = changed_at
                if matches(row):
                    self._restore_row(row, self._read_state(row))
            self._writer.commit()

    def _read_state(self, row: Json) -> RowState:
        state = decode_any_row_state(row[STATE_COLUMN])
        if isinstance(state, OldRowState):
            return upgrade_state(state, row, self._max_tokens)
        for link in state.links or ():
            for verdict in link.verdicts:
                if verdict.message == IN_JUDGE_REASON:
                    verdict.message = row.get("judge_reason") or ""
        return state

    def _restore_row(self, row: Json, state: RowState) -> None:
        scanned = _build_scanned_row(row, state, self._max_tokens)
        if row["total_tokens"] and row["cost_usd"] is None:
            self.unpriced_rows += 1
        row_number = get_or_create_row(self._journal, scanned.key, self._run.started_at)
        save_row(self._journal, row_number, scanned)
        if state.filled:
            self._filled_cells.restore(scanned.key, *state.filled)
        links = _read_links_from_columns(row, state, scanned) if state.links is None else state.links
        row["replaced_texts"] = state.replaced_texts or None
        numbers = self._add_links(row_number, row, state, links)
        if scanned.key:
            by_column = {saved.column: numbers[saved.summary.attempt] for saved in _list_texts(*links)}
            content_attempt = by_column.get("content", 0)
            save_output_record(self._journal, row_number, content_attempt, row["changed_at"], by_column.get("draft", 0))
        for request_hash, batch_line in state.batch_lines:
            existing = self._batch_store.get_line(batch_line.token, batch_line.number, batch_line.pack_position)
            if existing is None:
                batch_line.judged_attempt = numbers.get(batch_line.judged_attempt, 0)
                self._add_batch_line(row_number, request_hash, batch_line)
            elif existing.row != row_number and not any(
                _list_texts(link) for link in links if link.hash == request_hash
            ):
                # This row waits for a batch line that another row sent.
                link_run = self._run.number if request_hash == state.hash else 0
                owner_id = row.get("shared_with") or ""
                share_request(self._journal, row_number, existing.request, owner_id, state.request_template, link_run)

    def _add_batch_line(self, row_number: int, request_hash: str, batch_line: BatchLine) -> None:
        batch_line.row = row_number
        batch_line.request = link_row(self._journal, row_number, request_hash, "", 0)
        if self._has_sources:
            # The request may be made from a withdrawn text, so its answer counts only if the row has it again.
            fill_in_source(self._journal, row_number, batch_line.request, NO_SOURCE)
        self._batch_store.add_lines([batch_line])

    def _add_links(self, row_number: int, row: Json, state: RowState, links: list[SavedLink]) -> dict[int, int]:
        """Insert a row's records, and return the journal's numbers for its texts, by their stored numbers."""
        offset = self._last_attempt
        billed_hash = _find_billed_hash(links, state) if self._shares_requests else ""
        shared_requests = self._find_shared_requests(row, links, state) if self._shares_requests else {}
        numbers: dict[int, int] = {}
        own_verdicts_request = 0
        for link in links:
            shared_with = (row.get("shared_with") or "") if link.hash == billed_hash else ""
            if restored := shared_requests.get(link.hash):
                shared_with = shared_with or restored.row_id
                self._join_request(row_number, link, restored)
                if row["attempts"] and link.hash == billed_hash:
                    own_verdicts_request = restored.request
            else:
                restored = self._add_request(row_number, row, link, offset)
            source = state.source if link.source is None else link.source
            if source or shared_with:
                update_link(self._journal, row_number, restored.request, source, shared_with)
            numbers.update(zip((saved.summary.attempt for saved in _list_texts(link)), restored.texts, strict=True))
        if own_verdicts_request:
            self._add_judge_usage(row_number, own_verdicts_request, row)
        return numbers

    def _add_judge_usage(self, row_number: int, request: int, row: Json) -> None:
        """Record the usage of a row that has shared its answer, and has paid only for verdicts of its own."""
        record = Attempt(0, 0, "", 0.0, None, Usage(), purpose=JUDGE)
        saved = SavedAttempt(AttemptSummary(0, JUDGEMENT, private=1), record, has_usage=True)
        self._add_attempt(row_number, request, self._last_attempt + 1, saved, row)

    def _find_shared_requests(self, row: Json, links: list[SavedLink], state: RowState) -> dict[str, RestoredRequest]:
        """Return the requests, by hash, that have been restored for other rows with the same records as this row's."""
        billed_hash = _find_billed_hash(links, state)
        found = {}
        for link in links:
            # A free copy of an equal row's answer must stay a copy, or the row would report that row's usage too.
            has_own_reply = any(saved.has_usage and saved.summary.private for saved in link.attempts)
            may_be_shared = link.attempts or link.verdicts or row.get("shared_with")
            if has_own_reply or not may_be_shared or any(verdict.code == THIS_ROW_ONLY for verdict in link.verdicts):
                continue
            key = _digest(link, row)
            if row["attempts"] and link.hash == billed_hash:
                key = _add_reply_id(key, row)
            if restored := self._restored_requests.find(key):
                found[link.hash] = restored
        shared = [link for link in links if link.hash in found]
        others = [link for link in links if link.hash not in found]
        return found if _may_renumber_after(shared, others, state.hash) else {}

    def _add_request(self, row_number: int, row: Json, link: SavedLink, offset: int) -> RestoredRequest:
        if self._shares_requests:
            # What is restored for this row must not reach the rows that it shared the request with.
            unlink_row(self._journal, row_number, link.hash)
        request = link_row(self._journal, row_number, link.hash, link.request_template, self._run.number + link.run)
        for saved in link.attempts:
            self._add_attempt(row_number, request, offset + saved.summary.attempt, saved, row)
        for verdict in link.verdicts:
            # A failure comes after all the attempts that the journal had, even if the row has none.
            attempt = offset + verdict.attempt if verdict.attempt or verdict.kind == GAVE_UP else 0
            self._add_verdict(row_number, request, attempt, verdict)
        texts = [offset + saved.summary.attempt for saved in _list_texts(link)]
        restored = RestoredRequest(request, row["id"], texts, self._last_attempt)
        if self._shares_requests:
            has_usage = row["attempts"] and any(saved.has_usage for saved in link.attempts)
            key = _digest(link, row)
            self._restored_requests.add(key, restored, is_preferred=bool(has_usage))
            if has_usage and row["completion_id"]:
                self._restored_requests.add(_add_reply_id(key, row), restored, is_preferred=False)
        return restored

    def _join_request(self, row_number: int, link: SavedLink, restored: RestoredRequest) -> None:
        """Link the row to a request that another row has restored, and add only the records that are the row's own."""
        run = self._run.number + link.run
        share_request(self._journal, row_number, restored.request, "", link.request_template, run)
        numbers = {0: 0}  # A judge's verdict names no attempt.
        for saved, number in zip(_list_texts(link), restored.texts, strict=True):
            numbers[saved.summary.attempt] = number
            if saved.summary.private:
                self._writer.claim_attempt(row_number, number)
            if not saved.summary.needs_verdict:  # The other row's record of this attempt may need one.
                self._add_verdict(row_number, restored.request, number, Verdict(0, PASSED, -1))
        for verdict in link.verdicts:
            if verdict.kind == GAVE_UP:
                self._add_verdict(row_number, restored.request, restored.last_attempt, verdict)
            elif verdict.kind in ROW_VERDICT_KINDS and verdict.attempt in numbers:
                self._add_verdict(row_number, restored.request, numbers[verdict.attempt], verdict)

    def _add_attempt(self, row_number: int, request: int, number: int, saved: SavedAttempt, row: Json) -> None:
        attempt = structs.replace(saved.record) if saved.record else _read_attempt_from_columns(row)
        attempt.number = number
        attempt.run = self._run.number
        attempt.row_id = row["id"]
        attempt.started_at = self._run.started_at
        attempt.restored_attempts = 0
        if saved.column:
            attempt.text = row[saved.column]
        if saved.column == "content":
            _copy_answer_details(attempt, row)
        if saved.has_usage:
            _copy_usage(attempt, row)
        self._writer.finish_attempt(request, structs.replace(saved.summary, attempt=number), attempt)
        if saved.summary.private:
            self._writer.claim_attempt(row_number, number)
        for index, result in saved.tool_results.items():
            self._writer.add_tool_result(number, index, result)
        self._last_attempt = max(self._last_attempt, number)

    def _add_verdict(self, row_number: int, request: int, attempt: int, saved: Verdict) -> None:
        verdict = structs.replace(saved, attempt=attempt, run=self._run.number + saved.run)
        is_for_one_row = saved.kind in ROW_VERDICT_KINDS or saved.code == THIS_ROW_ONLY
        self._writer.add_verdict(row_number if is_for_one_row else ALL_ROWS, request, verdict)


def _build_scanned_row(row: Json, state: RowState, max_tokens: dict[str, int]) -> ScannedRow:
    return ScannedRow(
        position=row["position"],
        id=row["id"],
        key=row["id"] if state.key is None else state.key,
        hash=state.hash,
        exclusion=state.exclusion,
        problem=(row["error_message"] or "") if state.exclusion else "",
        max_tokens=state.max_tokens or max_tokens.get(state.request_template, 0),
        kept_hashes=state.kept_hashes,
        source=state.source,
        replaced_sources=state.replaced_sources,
    )


def _read_links_from_columns(row: Json, state: RowState, scanned: ScannedRow) -> list[SavedLink]:
    """Return the records of a row for which `is_told_by_columns` held."""
    if row["content"] is not None or row["tool_calls"] is not None:
        summary = AttemptSummary(1, ANSWER, max_tokens=scanned.max_tokens)
        attempts = [SavedAttempt(summary, column="content", has_usage=True)]
    else:
        attempts = [SavedAttempt(AttemptSummary(1), has_usage=True)] if row["attempts"] else []
    if not state.hash or (state.exclusion and not attempts):
        return []
    return [SavedLink(state.hash, state.request_template, attempts, [])]


def _read_attempt_from_columns(row: Json) -> Attempt:
    attempt = Attempt(0, 0, "", 0.0, row["model_requested"], Usage())
    attempt.model = row["model"]
    attempt.endpoint = row.get("endpoint")
    attempt.finish_reason = row["finish_reason"]
    return attempt


def _copy_answer_details(attempt: Attempt, row: Json) -> None:
    """Copy the columns that describe `content` into its attempt."""
    attempt.reasoning = row["reasoning"]
    attempt.replaced_texts = row["replaced_texts"]
    attempt.logprobs = load_json(row.get("token_logprobs") or "null")
    if tool_calls := load_json(row["tool_calls"] or "null"):
        attempt.message = {"role": "assistant", "content": attempt.text, "tool_calls": tool_calls}


def _copy_usage(attempt: Attempt, row: Json) -> None:
    """Make the attempt stand for all those that the row reports."""
    attempt.usage = Usage(**{name: row[name] for name in (*TOKEN_COLUMNS, "cost_usd")})
    attempt.restored_attempts = row["attempts"]
    attempt.http_status = row["http_status"] or attempt.http_status  # The column is set only for a failed row.
    for name in LAST_ATTEMPT_COLUMNS:
        setattr(attempt, name, row[name])


def _list_texts(*links: SavedLink) -> list[SavedAttempt]:
    return [saved for link in links for saved in link.attempts if saved.summary.kind not in (NO_CONTENT, JUDGEMENT)]


def _may_renumber_after(shared: list[SavedLink], others: list[SavedLink], current_hash: str) -> bool:
    """Return whether a row's other requests can get later attempt numbers than those that it shares.

    That would make an old edit or rejection look new, unless the current request waits for a new answer in any case.
    """
    if not others:
        return True
    if any(link.hash == current_hash and _ends_with_rejection(link) for link in shared):
        return not (_has_edit(shared) and _has_edit(others))
    has_rejection = any(verdict.kind == EDITOR_REJECTED for link in (*shared, *others) for verdict in link.verdicts)
    return not (has_rejection or _has_edit(others))


def _has_edit(links: list[SavedLink]) -> bool:
    return any(saved.summary.kind == EDIT for saved in _list_texts(*links))


def _ends_with_rejection(link: SavedLink) -> bool:
    rejected = {verdict.attempt for verdict in link.verdicts if verdict.kind == EDITOR_REJECTED}
    return any(saved.summary.attempt in rejected for saved in _list_texts(link)[-1:])


def _find_billed_hash(links: list[SavedLink], state: RowState) -> str:
    """Return the hash of the request whose usage the row reports."""
    return next((link.hash for link in links for saved in link.attempts if saved.has_usage), state.hash)


def _add_reply_id(key: str, row: Json) -> str:
    """Return the key under which two rows that both report usage share a request. They must have had the same reply."""
    return digest((key, row["completion_id"], row["request_id"], row["latency_ms"]))


def _digest(link: SavedLink, row: Json) -> str:
    """Hash what the rows that share a request have in common: its texts, and the verdicts that hold for all."""
    history = RequestLink(0, link.hash, 0, "", [], link.verdicts)
    places = {saved.summary.attempt: place for place, saved in enumerate(_list_texts(link))}
    texts = [
        (
            row[saved.column] if saved.column else saved.record and saved.record.text,
            row["tool_calls"] if saved.column == "content" else saved.record and saved.record.message,
            saved.summary.kind,
            saved.summary.private,
            history.ever_passed(saved.summary),
        )
        for saved in _list_texts(link)
    ]
    # Only `run` tells whether an undo still holds.
    verdicts = [
        structs.replace(verdict, attempt=places.get(verdict.attempt, -1), run=verdict.run * (verdict.kind == UNDONE))
        for verdict in link.verdicts
        if verdict.kind not in ROW_VERDICT_KINDS
    ]
    private_attempts = sum(saved.summary.private for saved in link.attempts)
    return digest((link.hash, texts, verdicts, private_attempts))
