"""Brings a journal up to an output that it did not write: a lost journal, or another machine's run.

Each line is turned back into the facts from which `decide` comes to that line.
"""

from itertools import count
from pathlib import Path

import msgspec
import pyarrow as pa
from msgspec import structs

from bulkgen.errors import JobError
from bulkgen.facts.attempt import Attempt
from bulkgen.facts.batch import BatchLine
from bulkgen.facts.row import (
    ALL_ROWS,
    ANSWER,
    DUPLICATE,
    EDIT,
    GAVE_UP,
    INVALID,
    REJECTED,
    SKIPPED,
    UNDONE,
    VETOED,
    Entry,
    Outcome,
    Verdict,
    turned_down,
)
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.filing import (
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
from bulkgen.journal.filled import FilledCells
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.memory import MOST_PUBLICATIONS, Publications
from bulkgen.journal.recorder import Recorder
from bulkgen.money.books import Books
from bulkgen.output.parquet import COLUMNS, STATE, TOKEN_COLUMNS, read_tables
from bulkgen.output.stored import KEPT, KeptDecisions, KeptText, Manifest, RowState, decode_state
from bulkgen.prompts.request import digest
from bulkgen.text import Json, load_json, shorten
from bulkgen.wire.finishes import is_cut_off
from bulkgen.wire.reply import Usage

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
    with journal.remembering() as memory:
        run = journal.start_run("restore", None, now)
        taken_over = manifest.memory.taken_over or []
        run.ended_at, run.books = now, manifest.books.plus(_our_share(memory.publications, taken_over), sign=-1)
        journal.save_run(run)
        for name, recipe in manifest.recipes.items():
            journal.keep_recipe(name, recipe)
        memory.publications.confirm(manifest.publication, manifest.books, None)
        taken_over = [*taken_over, manifest.publication][-MOST_PUBLICATIONS:]
        memory.last_run = structs.replace(manifest.memory, taken_over=taken_over)
        memory.basis = memory.published_source = None
        memory.has_unpublished_rows = False
        unlist_all_rows(journal, now)
        restorer = _Restorer(journal, run, manifest)
        restorer.replace_batches(manifest, memory.publications)
        restorer.add_all(output)
        if manifest.format == 1:  # which did not count them
            run.books.unpriced = min(restorer.unpriced_rows, run.books.requests)
            journal.save_run(run)


def _our_share(ours: Publications, taken_over: list[str]) -> Books:
    """The spend in another run's output that came from this journal: that of our last publication to reach it."""
    landed = [books for name, books in ours.unconfirmed.items() if name in taken_over]
    return landed[-1] if landed else ours.current_books


class _Restorer:
    def __init__(self, journal: Journal, run: Run, manifest: Manifest) -> None:
        self._journal, self._run = journal, run
        self._recorder = Recorder(journal, manifest.memory.recipe or "")
        self._max_tokens = {name: recipe.max_tokens for name, recipe in manifest.recipes.items()}
        self._attempt_numbers = count(run.first_attempt)
        self._optional, self._shares_requests = manifest.optional, manifest.memory.shares_requests
        self._filled, self._likenesses = FilledCells(journal), Likenesses(journal)
        self._batches = BatchBook(journal)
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
                        self._add_line(line, decode_state(line[STATE]))
                self._recorder.commit()
            if "shared_with" in columns and not sharers:
                index_ids(self._journal)

    def _add_line(self, line: Json, state: RowState) -> None:
        entry = self._entry_of(line, state)
        if line["total_tokens"] and line["cost_usd"] is None:
            self.unpriced_rows += 1
        row = number_for_key(self._journal, entry.key, self._run.started_at)
        list_row(self._journal, row, entry)
        if state.filled:
            self._filled.keep(entry.key, *state.filled)
        if state.decisions:
            self._add_reviewed(row, line, state, state.decisions)
        else:
            self._add_unreviewed(row, entry, line, state)
        for request_hash, batch_line in state.batched or ():
            if (known := self._batches.line(batch_line.token, batch_line.number)) is None:
                self._add_batch_line(row, request_hash, batch_line)
            elif known.row != row:  # it waits for a line that another row sent
                wanted_in = self._run.number if request_hash == state.hash else 0
                carrier_id = line.get("shared_with") or ""
                share_request(self._journal, row, known.request, carrier_id, state.recipe or "", wanted_in)

    def _add_unreviewed(self, row: int, entry: Entry, line: Json, state: RowState) -> None:
        # A row that is set aside goes on showing what it has, so that must stay its most recent link.
        wanted_in = 0 if entry.set_aside else self._run.number
        if shared := self._join_carrier(row, line, state):
            note_shown(self._journal, row, shared, line["changed_at"])
            return
        if self._shares_requests and state.hash and entry.key:
            likeness = digest((state.fate, state.hash, state.content_hash, line["content"], line["error_code"]))
            if self._copies_a_like_row(row, likeness, line):
                return
        shown = self._add_earlier_answer(row, line, state) if state.content_hash else 0
        if state.hash and state.fate != KEPT and (line["attempts"] or not entry.set_aside):
            shown = self._add_own(row, wanted_in, line, state) or shown
        if entry.key:
            note_shown(self._journal, row, shown, line["changed_at"])

    def _copies_a_like_row(self, row: int, likeness: str, line: Json) -> bool:
        """A row that shares takes over from one whose line says the same. Any other is noted for later ones."""
        if carrier_id := line.get("shared_with"):
            self._recorder.commit()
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
        recipe = next((text.recipe for text in kept.texts if text.hash == billed_hash), state.recipe or "")
        request = link_row(self._journal, row, billed_hash, recipe, wanted_in)
        for attempt, text in numbered:
            if kept.has_veto and text.says == VETOED and text.hash != billed_hash:
                self._recorder.judged(ALL_ROWS, request, self._word_on(attempt, text))
        if kept.is_undone:
            self._recorder.judged(ALL_ROWS, request, Verdict(0, UNDONE, self._run.number))
        self._add_own_attempts(ALL_ROWS, request, line, state)
        self._recorder.commit()

    def _add_kept_text(self, row: int, line: Json, text: KeptText) -> int:
        is_present = bool(text.column or text.is_held)
        request = link_row(self._journal, row, text.hash, text.recipe, self._run.number if is_present else 0)
        attempt = self._new_attempt(line)
        attempt.model, attempt.model_requested = line["model"], line["model_requested"]
        if text.column == "content":
            _take_by_products(attempt, line)
        content = line[text.column] if text.column else text.text
        outcome = _as_answer(attempt, content, text.finish_reason, text.tool_calls, substituted=text.substituted)
        if text.is_edit:
            outcome.offers, outcome.private, attempt.completion_id = EDIT, 1, text.source
            self._recorder.claimed(row, attempt.number)
        self._recorder.closed(request, outcome, attempt)
        if text.problem:
            problem = Verdict(attempt.number, REJECTED, self._run.number, code="invalid_output", message=text.problem)
            self._recorder.judged(ALL_ROWS, request, problem)
        if text.says:
            self._recorder.judged(ALL_ROWS, request, self._word_on(attempt.number, text))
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
        share_request(self._journal, row, carrier.request, line["shared_with"], state.recipe or "", self._run.number)
        return carrier.attempt

    def _add_own(self, row: int, wanted_in: int, line: Json, state: RowState) -> int:
        if self._shares_requests:  # what is restored for this row must not reach others
            unlink_row(self._journal, row, state.hash or "")
        request = link_row(self._journal, row, state.hash or "", state.recipe or "", wanted_in)
        return self._add_own_attempts(row, request, line, state)

    def _entry_of(self, line: Json, state: RowState) -> Entry:
        entry = Entry(line["position"], line["id"], line["id"] if state.key is None else state.key)
        entry.hash, entry.max_tokens = state.hash or "", self._max_tokens.get(state.recipe or "", 0)
        if state.fate in (INVALID, DUPLICATE, SKIPPED):
            entry.set_aside, entry.problem = state.fate, line["error_message"] or ""
        elif state.fate == KEPT:
            entry.kept_hashes = state.content_hash or ""
        return entry

    def _add_earlier_answer(self, row: int, line: Json, state: RowState) -> int:
        request = link_row(self._journal, row, state.content_hash or "", state.content_recipe or "", self._run.number)
        attempt = self._new_attempt(line)
        if state.fate == KEPT:  # its usage is that of the earlier request
            _take_usage(attempt, line)
        self._recorder.closed(request, self._answer(attempt, line, state, state.content_recipe), attempt)
        if state.content_hash == state.hash and line["stale"]:  # format 1 went on showing what a check turned down
            self._recorder.judged(row, request, turned_down(attempt.number))
        return attempt.number

    def _add_own_attempts(self, row: int, request: int, line: Json, state: RowState) -> int:
        """One record stands for them all. Returns its number if it holds the row's answer."""
        attempt, is_answer = self._new_attempt(line), line["status"] == "ok" and not state.decisions
        if is_answer or line["attempts"]:
            _take_usage(attempt, line)
            outcome = self._answer(attempt, line, state, state.recipe) if is_answer else Outcome(attempt.number)
            self._recorder.closed(request, outcome, attempt)
        if line["status"] == "failed":
            code, message = line["error_code"], line["error_message"] or ""
            latest = attempt.number if line["attempts"] else attempt.number - 1
            verdict = Verdict(latest, GAVE_UP, self._run.number, code=code, message=message, rules=state.rules or "")
            self._recorder.judged(row, request, verdict)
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

    def _answer(self, attempt: Attempt, line: Json, state: RowState, recipe: str | None) -> Outcome:
        _take_by_products(attempt, line)
        calls = load_json(line["tool_calls"] or "null")
        outcome = _as_answer(attempt, line["content"], line["finish_reason"], calls, substituted=state.substituted)
        outcome.max_tokens = self._max_tokens.get(recipe or "", 0)
        return outcome


def _as_answer(
    attempt: Attempt, text: str | None, finish_reason: str | None, calls: list[Json] | None, *, substituted: bool
) -> Outcome:
    attempt.text, attempt.finish_reason = text, finish_reason
    if calls:
        attempt.message = {"role": "assistant", "content": text, "tool_calls": calls}
    return Outcome(attempt.number, ANSWER, int(is_cut_off(finish_reason)), int(substituted))


def _take_by_products(attempt: Attempt, line: Json) -> None:
    attempt.reasoning = line["reasoning"]
    attempt.logprobs = load_json(line.get("token_logprobs") or "null")


def _take_usage(attempt: Attempt, line: Json) -> None:
    attempt.usage = Usage(**{name: line[name] for name in (*TOKEN_COLUMNS, "cost_usd")})
    attempt.restored, attempt.usage_estimated = line["attempts"], line["usage_estimated"]
    attempt.error_code = line["error_code"]
    for name in OF_THE_LAST_ATTEMPT:
        setattr(attempt, name, line[name])
