"""Brings a journal up to an output that it did not write: a lost journal, or another machine's run.

Each line is turned back into the facts from which `decide` comes to that line.
"""

from itertools import count
from pathlib import Path

import msgspec
import pyarrow as pa
from msgspec import structs

from bulkgen.errors import JobError
from bulkgen.output.parquet import COLUMNS, TOKEN_COLUMNS, read_tables
from bulkgen.providers.errors import is_cut_off
from bulkgen.records import (
    ALL_ROWS,
    ANSWER,
    DUPLICATE,
    EDIT,
    GAVE_UP,
    INVALID,
    KEPT,
    MAX_PUBLICATIONS,
    REJECTED,
    SKIPPED,
    STATE_COLUMN,
    UNDONE,
    VETOED,
    Attempt,
    AttemptSummary,
    BatchLine,
    Json,
    KeptDecisions,
    KeptText,
    Manifest,
    Publications,
    RowState,
    Run,
    ScannedRow,
    Usage,
    UsageTotals,
    Verdict,
    decode_state,
    digest,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import turned_down
from bulkgen.state.journal import Journal
from bulkgen.state.writer import (
    JournalWriter,
    Likenesses,
    answer_shown_by,
    index_ids,
    link_row,
    list_row,
    note_shown,
    number_for_key,
    share_request,
    unlink_row,
    unlist_all_rows,
)
from bulkgen.text import load_json, shorten

OF_THE_LAST_ATTEMPT = (
    "latency_ms", "http_status", "request_id", "completion_id", "model", "model_requested", "billing_source",
    "finish_reason",
)  # fmt: skip


def restore(journal: Journal, output: Path, manifest: Manifest, now: float) -> None:
    try:
        _restore(journal, output, manifest, now)
    except (pa.ArrowException, OSError, ValueError, TypeError, msgspec.DecodeError) as error:
        raise JobError(
            f"The answers in {output} cannot be restored, since it is changed or damaged ({shorten(str(error), 100)}). "
            "Put back the original or its journal, or move it away to start afresh."
        ) from None


def _restore(journal: Journal, output: Path, manifest: Manifest, now: float) -> None:
    with journal.update_state() as job_state:
        run = journal.start_run("restore", None, now)
        taken_over = manifest.last_run.taken_over or []
        run.ended_at, run.totals = now, manifest.totals.plus(_our_share(job_state.publications, taken_over), sign=-1)
        journal.save_run(run)
        for name, request_template in manifest.request_templates.items():
            journal.save_request_template(name, request_template)
        job_state.publications.confirm(manifest.publication, manifest.totals, None)
        taken_over = [*taken_over, manifest.publication][-MAX_PUBLICATIONS:]
        job_state.last_run = structs.replace(manifest.last_run, taken_over=taken_over)
        job_state.job_fingerprint = job_state.published_source = None
        job_state.has_unpublished_rows = False
        unlist_all_rows(journal, now)
        restorer = _Restorer(journal, run, manifest)
        restorer.replace_batches(manifest, job_state.publications)
        restorer.add_all(output)
        if manifest.format == 1:  # which did not count them
            run.totals.unpriced = min(restorer.unpriced_rows, run.totals.requests)
            journal.save_run(run)


def _our_share(ours: Publications, taken_over: list[str]) -> UsageTotals:
    """The spend in another run's output that came from this journal: that of our last publication to reach it."""
    landed = [totals for name, totals in ours.unconfirmed.items() if name in taken_over]
    return landed[-1] if landed else ours.current_totals


class _Restorer:
    def __init__(self, journal: Journal, run: Run, manifest: Manifest) -> None:
        self._journal, self._run = journal, run
        self._writer = JournalWriter(journal, manifest.last_run.request_template or "")
        self._max_tokens = {
            name: request_template.max_tokens for name, request_template in manifest.request_templates.items()
        }
        self._attempt_numbers = count(run.first_attempt)
        self._optional, self._shares_requests = manifest.optional, manifest.last_run.shares_requests
        self._filled, self._likenesses = FilledCells(journal), Likenesses(journal)
        self._batches = BatchStore(journal)
        self.unpriced_rows = 0

    def replace_batches(self, manifest: Manifest, publications: Publications) -> None:
        """Those that we had published are the other run's to tell of. Any that we had not stay."""
        told_of = [batch.token for batch in manifest.batches]
        for token in (*publications.batches, *told_of):
            self._batches.drop(token)
        publications.batches = told_of
        for batch in manifest.batches:
            self._batches.save(batch)
        for key, request_hash, line in manifest.unlisted_lines:
            self._add_batch_line(number_for_key(self._journal, key, self._run.started_at), request_hash, line)

    def _add_batch_line(self, row: int, request_hash: str, line: BatchLine) -> None:
        line.row, line.request = row, link_row(self._journal, row, request_hash, "", 0)
        self._batches.add_lines([line])

    def add_all(self, output: Path) -> None:
        """Rows that share another's answer come second, when that one is there to be joined."""
        columns = [*COLUMNS.names, *self._optional]
        for sharers in (False, True) if "shared_with" in columns else (False,):
            positions = count(1)
            for table in read_tables(output, columns):
                moments = table["changed_at"].cast(COLUMNS.field("changed_at").type).cast(pa.int64()).to_pylist()
                for line, changed_at in zip(table.drop_columns("changed_at").to_pylist(), moments, strict=True):
                    line["position"], line["changed_at"] = next(positions), changed_at
                    if bool(line.get("shared_with")) == sharers:
                        self._add_line(line, decode_state(line[STATE_COLUMN]))
                self._writer.commit()
            if "shared_with" in columns and not sharers:
                index_ids(self._journal)

    def _add_line(self, line: Json, state: RowState) -> None:
        scanned = self._entry_of(line, state)
        if line["total_tokens"] and line["cost_usd"] is None:
            self.unpriced_rows += 1
        row = number_for_key(self._journal, scanned.key, self._run.started_at)
        list_row(self._journal, row, scanned)
        if state.filled:
            self._filled.keep(scanned.key, *state.filled)
        if state.decisions:
            self._add_reviewed(row, line, state, state.decisions)
        else:
            self._add_unreviewed(row, scanned, line, state)
        for request_hash, batch_line in state.batched or ():
            if (known := self._batches.line(batch_line.token, batch_line.number)) is None:
                self._add_batch_line(row, request_hash, batch_line)
            elif known.row != row:  # it waits for a line that another row sent
                wanted_in = self._run.number if request_hash == state.hash else 0
                carrier_id = line.get("shared_with") or ""
                share_request(self._journal, row, known.request, carrier_id, state.request_template or "", wanted_in)

    def _add_unreviewed(self, row: int, scanned: ScannedRow, line: Json, state: RowState) -> None:
        # A row that is set aside goes on showing what it has, so that must stay its most recent link.
        wanted_in = 0 if scanned.set_aside else self._run.number
        if shared := self._join_carrier(row, line, state):
            note_shown(self._journal, row, shared, line["changed_at"])
            return
        if self._shares_requests and state.hash and scanned.key:
            likeness = digest((state.fate, state.hash, state.content_hash, line["content"], line["error_code"]))
            if self._copies_a_like_row(row, likeness, line):
                return
        shown = self._add_earlier_answer(row, line, state) if state.content_hash else 0
        if state.hash and state.fate != KEPT and (line["attempts"] or not scanned.set_aside):
            shown = self._add_own(row, wanted_in, line, state) or shown
        if scanned.key:
            note_shown(self._journal, row, shown, line["changed_at"])

    def _copies_a_like_row(self, row: int, likeness: str, line: Json) -> bool:
        """A row that shares takes over from one whose line says the same. Any other is noted for later ones."""
        if carrier_id := line.get("shared_with"):
            self._writer.commit()
            if self._likenesses.copy_to(row, likeness, carrier_id, line["changed_at"]):
                return True
        self._likenesses.note(likeness, row)
        return False

    def _add_reviewed(self, row: int, line: Json, state: RowState, kept: KeptDecisions) -> None:
        likeness = digest((state.fate, state.hash, kept, line["content"], line.get("draft")))
        if self._shares_requests:
            if self._copies_a_like_row(row, likeness, line):
                return
            # What is restored for this row must not reach others.
            for request_hash in {state.hash or "", *(text.hash for text in kept.texts)}:
                unlink_row(self._journal, row, request_hash)
        attempts = [self._add_kept_text(row, line, text) for text in kept.texts]
        numbered = list(zip(attempts, kept.texts, strict=True))
        shown = next((attempt for attempt, text in numbered if text.column == "content"), 0)
        held = next((attempt for attempt, text in numbered if text.is_held), 0)
        note_shown(self._journal, row, shown, line["changed_at"], held)
        if not (billed_hash := kept.billed_hash or state.hash):
            return
        wanted_in = 0 if state.fate in (INVALID, SKIPPED) else self._run.number
        request_template = next(
            (text.request_template for text in kept.texts if text.hash == billed_hash), state.request_template or ""
        )
        request = link_row(self._journal, row, billed_hash, request_template, wanted_in)
        for attempt, text in numbered:
            if kept.has_veto and text.says == VETOED and text.hash != billed_hash:
                self._writer.judged(ALL_ROWS, request, self._word_on(attempt, text))
        if kept.is_undone:
            self._writer.judged(ALL_ROWS, request, Verdict(0, UNDONE, self._run.number))
        self._add_own_attempts(ALL_ROWS, request, line, state)
        self._writer.commit()

    def _add_kept_text(self, row: int, line: Json, text: KeptText) -> int:
        is_present = bool(text.column or text.is_held)
        request = link_row(self._journal, row, text.hash, text.request_template, self._run.number if is_present else 0)
        attempt = self._new_attempt(line)
        attempt.model, attempt.model_requested = line["model"], line["model_requested"]
        if text.column == "content":
            _take_by_products(attempt, line)
        content = line[text.column] if text.column else text.text
        outcome = _as_answer(attempt, content, text.finish_reason, text.tool_calls, substituted=text.substituted)
        if text.is_edit:
            outcome.offers, outcome.private, attempt.completion_id = EDIT, 1, text.source
            self._writer.claimed(row, attempt.number)
        self._writer.closed(request, outcome, attempt)
        if text.problem:
            problem = Verdict(attempt.number, REJECTED, self._run.number, code="invalid_output", message=text.problem)
            self._writer.judged(ALL_ROWS, request, problem)
        if text.says:
            self._writer.judged(ALL_ROWS, request, self._word_on(attempt.number, text))
        return attempt.number

    def _word_on(self, attempt: int, text: KeptText) -> Verdict:
        return Verdict(attempt, text.says, self._run.number - 1, code=text.code, message=text.note)

    def _join_carrier(self, row: int, line: Json, state: RowState) -> int:
        """Returns the answer that it shares, unless the row that carries the cost has since got another."""
        shows_own_answer = line["status"] in ("ok", "skipped") and state.content_hash in (None, state.hash)
        if not (line.get("shared_with") and shows_own_answer):
            return 0
        carrier = answer_shown_by(self._journal, line["shared_with"], state.hash or "")
        if carrier is None or self._journal.attempt(carrier.attempt).text != line["content"]:
            return 0
        share_request(
            self._journal, row, carrier.request, line["shared_with"], state.request_template or "", self._run.number
        )
        return carrier.attempt

    def _add_own(self, row: int, wanted_in: int, line: Json, state: RowState) -> int:
        if self._shares_requests:  # what is restored for this row must not reach others
            unlink_row(self._journal, row, state.hash or "")
        request = link_row(self._journal, row, state.hash or "", state.request_template or "", wanted_in)
        return self._add_own_attempts(row, request, line, state)

    def _entry_of(self, line: Json, state: RowState) -> ScannedRow:
        scanned = ScannedRow(line["position"], line["id"], line["id"] if state.key is None else state.key)
        scanned.hash, scanned.max_tokens = state.hash or "", self._max_tokens.get(state.request_template or "", 0)
        if state.fate in (INVALID, DUPLICATE, SKIPPED):
            scanned.set_aside, scanned.problem = state.fate, line["error_message"] or ""
        elif state.fate == KEPT:
            scanned.kept_hashes = state.content_hash or ""
        return scanned

    def _add_earlier_answer(self, row: int, line: Json, state: RowState) -> int:
        request = link_row(self._journal, row, state.content_hash or "", state.content_recipe or "", self._run.number)
        attempt = self._new_attempt(line)
        if state.fate == KEPT:  # its usage is that of the earlier request
            _take_usage(attempt, line)
        self._writer.closed(request, self._answer(attempt, line, state, state.content_recipe), attempt)
        if state.content_hash == state.hash and line["stale"]:  # format 1 went on showing what a check turned down
            self._writer.judged(row, request, turned_down(attempt.number))
        return attempt.number

    def _add_own_attempts(self, row: int, request: int, line: Json, state: RowState) -> int:
        """One record stands for them all. Returns its number if it holds the row's answer."""
        attempt, is_answer = self._new_attempt(line), line["status"] == "ok" and not state.decisions
        if is_answer or line["attempts"]:
            _take_usage(attempt, line)
            outcome = (
                self._answer(attempt, line, state, state.request_template)
                if is_answer
                else AttemptSummary(attempt.number)
            )
            self._writer.closed(request, outcome, attempt)
        if line["status"] == "failed":
            code, message = line["error_code"], line["error_message"] or ""
            latest = attempt.number if line["attempts"] else attempt.number - 1
            verdict = Verdict(latest, GAVE_UP, self._run.number, code=code, message=message, rules=state.rules or "")
            self._writer.judged(row, request, verdict)
        return attempt.number if is_answer else 0

    def _new_attempt(self, line: Json) -> Attempt:
        run = self._run
        return Attempt(
            next(self._attempt_numbers),
            run.number,
            line["id"],
            run.started_at,
            None,
            Usage(),
            restored=0,
            endpoint=line.get("endpoint"),
        )

    def _answer(self, attempt: Attempt, line: Json, state: RowState, request_template: str | None) -> AttemptSummary:
        _take_by_products(attempt, line)
        calls = load_json(line["tool_calls"] or "null")
        outcome = _as_answer(attempt, line["content"], line["finish_reason"], calls, substituted=state.substituted)
        outcome.max_tokens = self._max_tokens.get(request_template or "", 0)
        return outcome


def _as_answer(
    attempt: Attempt, text: str | None, finish_reason: str | None, calls: list[Json] | None, *, substituted: bool
) -> AttemptSummary:
    attempt.text, attempt.finish_reason = text, finish_reason
    if calls:
        attempt.message = {"role": "assistant", "content": text, "tool_calls": calls}
    return AttemptSummary(attempt.number, ANSWER, int(is_cut_off(finish_reason)), int(substituted))


def _take_by_products(attempt: Attempt, line: Json) -> None:
    attempt.reasoning = line["reasoning"]
    attempt.logprobs = load_json(line.get("token_logprobs") or "null")


def _take_usage(attempt: Attempt, line: Json) -> None:
    attempt.usage = Usage(**{name: line[name] for name in (*TOKEN_COLUMNS, "cost_usd")})
    attempt.restored, attempt.usage_estimated = line["attempts"], line["usage_estimated"]
    attempt.error_code = line["error_code"]
    for name in OF_THE_LAST_ATTEMPT:
        setattr(attempt, name, line[name])
