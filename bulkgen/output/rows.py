"""Computes a row of the output from its history.

Besides the public columns, each row has a state column. It holds what later jobs in a chain need to know about the
row, and the records from which a lost journal is restored, which `saved_history.py` selects.
"""

from itertools import islice

from msgspec import Struct

from bulkgen.output.chain import hash_text
from bulkgen.output.saved_history import HistoryTrimmer, is_told_by_columns
from bulkgen.records import (
    EDIT,
    IN_JUDGE_REASON,
    JUDGE,
    JUDGE_ERROR,
    JUDGED,
    JUDGEMENT,
    REVIEW_REQUIRED,
    Attempt,
    Manifest,
    RowState,
    Rules,
    SavedLink,
    Usage,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import Content, Decision, billed_link, candidate_texts, decide, judge_reason, review_columns
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import RequestLink, RowHistory, is_approved, is_up_to_date
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import attempts_in_flight, total_usage
from bulkgen.state.queries import load_removed_rows_with_edits
from bulkgen.text import encode_json, to_json_text

# A later job in a chain keeps a stale text only if it was made from one of this many latest texts of the row.
MAX_REPLACED_TEXTS = 8
# This stands in for a missing attempt, so that its fields can be read without a check for None.
NO_ATTEMPT = Attempt(0, 0, "", 0.0, None, Usage())


class OutputRow(Struct, kw_only=True, gc=False):
    """One row of the output. The fields are named after the output's columns."""

    id: str
    status: str
    content: str | None
    stale: bool
    finish_reason: str | None
    reasoning: str | None
    tool_calls: str | None
    error_code: str | None = None
    error_message: str | None = None
    http_status: int | None = None
    model: str | None
    model_requested: str | None
    request_id: str | None
    completion_id: str | None
    billing_source: str | None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    usage_estimated: bool = False
    attempts: int = 0
    latency_ms: int | None
    changed_at: int | None
    bulkgen_state: bytes = b""
    shared_with: str | None = None
    draft: str | None = None
    review: str | None = None
    review_note: str | None = None
    endpoint: str | None = None
    token_logprobs: str | None = None
    judge_reason: str | None = None

    def set_usage(self, attempts: list[Attempt], last: Attempt) -> None:
        """Fill in the columns that add up the row's attempts."""
        # This is the usual case, and it needs no sums.
        if len(attempts) == 1 and attempts[0] is last and last.was_sent:
            usage = last.usage
            self.usage_estimated = last.usage_estimated
            self.attempts = 1
        else:
            usage = total_usage(attempts)
            self.usage_estimated = any(attempt.usage_estimated for attempt in attempts)
            self.attempts = sum(attempt.attempt_count for attempt in attempts)
        self.prompt_tokens = usage.prompt_tokens
        self.completion_tokens = usage.completion_tokens
        self.total_tokens = usage.total_tokens
        self.cached_tokens = usage.cached_tokens
        self.reasoning_tokens = usage.reasoning_tokens
        self.cost_usd = usage.cost_usd

    def text_size(self) -> int:
        """Return the total length of the fields that can be long."""
        return (
            len(self.content or "")
            + len(self.reasoning or "")
            + len(self.tool_calls or "")
            + len(self.bulkgen_state)
            + len(self.draft or "")
            + len(self.token_logprobs or "")
        )


class OutputRowBuilder:
    """Builds output rows. Its methods run for every dirty row, so they avoid needless calls and journal reads."""

    def __init__(self, journal: Journal, manifest: Manifest, now: float) -> None:
        self._journal = journal
        self._last_run = manifest.last_run
        self._has_draft_column = "draft" in manifest.optional_columns
        self._now_us = int(now * 1e6)
        # An output written during a run may be all that survives it, so requests in flight count as interrupted.
        self._in_flight = attempts_in_flight(journal)
        self._filled_cells = FilledCells(journal)
        batch_store = BatchStore(journal)
        self._batch_store = batch_store if batch_store.has_lines else None

    def build(self, history: RowHistory, decision: Decision) -> OutputRow:
        content = decision.content
        link = billed_link(history, decision)
        attempts = self._load_attempts(link)
        last = attempts[-1] if attempts else NO_ATTEMPT
        http_status = last.http_status
        if last.purpose == JUDGE:  # A judge's attempts add to the row's usage, but say nothing else about its text.
            last = next((attempt for attempt in reversed(attempts) if attempt.purpose != JUDGE), NO_ATTEMPT)
        if link and link.shared_with:
            # Another row reports the cost of the shared attempts.
            private_numbers = {summary.attempt for summary in link.paid_attempts if summary.private}
            attempts = [attempt for attempt in attempts if attempt.number in private_numbers]
        if len(history.links) > 1 and (current := history.current_link) and current is not link:
            # The verdict on an answer to a kept request is bought under the current one.
            judgements = () if current.attempts else current.judgements
            attempts += [self._journal.attempt(summary.attempt) for summary in judgements]

        answer = NO_ATTEMPT
        if content:
            answer = last if last.number == content.summary.attempt else self._journal.attempt(content.summary.attempt)
        text = content.text if content and content.text else answer.text
        # The model and the endpoint are those of the content, even if it is stale. An editor's text has neither.
        reported = answer if content and content.summary.kind != EDIT else last

        row = OutputRow(
            id=history.scanned.id,
            status=decision.status,
            content=text,
            stale=decision.stale,
            finish_reason=answer.finish_reason if content else last.finish_reason,
            reasoning=answer.reasoning,
            tool_calls=to_json_text(answer.tool_calls) if answer.message else None,
            model=reported.model,
            model_requested=reported.model_requested,
            request_id=last.request_id,
            endpoint=reported.endpoint,
            token_logprobs=to_json_text(answer.logprobs) if answer.logprobs else None,
            completion_id=last.completion_id,
            billing_source=last.billing_source,
            latency_ms=last.latency_ms,
            changed_at=self._find_changed_at(history, answer, text),
        )
        row.set_usage(attempts, last)
        if link and link.shared_with and not attempts:
            row.shared_with = link.shared_with
        if self._last_run.rules.review:
            row.review, row.review_note = review_columns(decision)
            if decision.draft and decision.status == "waiting":
                row.draft = load_answer_text(self._journal, decision.draft)
        if self._last_run.rules.judge:
            row.judge_reason = judge_reason(history, decision)
        if failure := decision.failure:
            row.error_code = failure.code
            row.error_message = failure.message
            row.http_status = http_status if failure.code == JUDGE_ERROR else last.http_status
        state = self._build_state(history, decision, answer)
        awaits_judge = state.batch_lines and any(line.judged_attempt for _, line in state.batch_lines)
        if awaits_judge or not is_told_by_columns(history, decision, last):
            # A judge's attempt carries the usage only if the request has no other.
            carrier = next(reversed(attempts), None) if last is NO_ATTEMPT else last
            self._add_records(state, history, decision, carrier, row)
        row.bulkgen_state = encode_json(state)
        return row

    def _load_attempts(self, link: RequestLink | None) -> list[Attempt]:
        """Return the attempts at a request. A restored attempt replaces those before it, because it includes them."""
        attempts: list[Attempt] = []
        if not link:
            return attempts
        for summary in link.paid_attempts:
            record = summary.record
            attempt = self._journal.decode_record(record) if record else self._journal.attempt(summary.attempt)
            # The record of a row's own verdicts does not include the answer that it shares.
            if attempt.includes_earlier_usage and not (summary.private and summary.kind == JUDGEMENT):
                attempts.clear()
            attempts.append(attempt)
        if link.request in self._in_flight:
            attempts += self._in_flight[link.request]
        return attempts

    def _find_changed_at(self, history: RowHistory, answer: Attempt, text: str | None) -> int | None:
        """Return when the row's content last changed. A new attempt with the same text is not a change."""
        if answer.number == history.content_attempt:
            return history.changed_at or None
        if history.content_attempt:
            previous = self._journal.attempt(history.content_attempt)
            previous_text = history.corrected_text(history.content_attempt) or previous.text
            if previous_text == text and previous.tool_calls == answer.tool_calls:
                return history.changed_at or None
        return self._now_us

    def _build_state(self, history: RowHistory, decision: Decision, answer: Attempt) -> RowState:
        """Return the value of the row's state column, without its records."""
        scanned = history.scanned
        state = RowState(scanned.hash, exclusion=scanned.exclusion)
        if scanned.hash:
            link = history.current_link
            state.request_template = link.request_template if link else self._last_run.request_template or ""
        if scanned.key != scanned.id:
            state.key = scanned.key
        if batch_store := self._batch_store:
            state.batch_lines = [
                (link.hash, line)
                for link in history.links
                for line in batch_store.find_lines(history.number, link.request)
            ]
        if self._filled_cells.has_any:
            state.filled = self._filled_cells.for_row(scanned.key)
        if scanned.source:
            state.source = scanned.source
            text = decision.content or decision.draft
            is_from_older_source = text and text.summary.kind != EDIT and not is_up_to_date(history, text.link)
            if text and is_from_older_source and text.link.source != scanned.source:
                state.content_source = text.link.source
        if decision.content and (answer.replaced_texts or len(history.links) > 1 or len(history.links[0].texts) > 1):
            state.replaced_texts = hash_replaced_texts(
                self._journal, history, decision.content, answer, self._last_run.rules
            )
        return state

    def _add_records(
        self, state: RowState, history: RowHistory, decision: Decision, last: Attempt | None, row: OutputRow
    ) -> None:
        """Add the row's trimmed history to its state, with the parts of the scanned row that `decide` reads."""
        columns = {decision.content.summary.attempt: "content"} if decision.content else {}
        if decision.draft and row.draft and self._has_draft_column:
            number = decision.draft.summary.attempt
            # A draft that has only tool calls is shown as their JSON.
            if decision.draft.text or self._journal.attempt(number).text:
                columns[number] = "draft"
        judged = [line.judged_attempt for _, line in state.batch_lines]
        trimmer = HistoryTrimmer(self._journal, history, decision, self._last_run.rules, last, columns, judged)
        state.links = trimmer.trim()
        for _, line in state.batch_lines:
            line.judged_attempt = trimmer.renumber(line.judged_attempt)
        for verdict in (verdict for link in state.links for verdict in link.verdicts):
            if row.judge_reason and verdict.kind == JUDGED and verdict.message == row.judge_reason:
                verdict.message = IN_JUDGE_REASON
        scanned = history.scanned
        state.kept_hashes = " ".join(link.hash for link in state.links if link.hash in scanned.kept_hashes)
        if any(link.source for link in state.links):
            state.replaced_sources = scanned.replaced_sources
        if decision.failure_or_flag:
            state.max_tokens = scanned.max_tokens
        answer = decision.answer
        if answer and answer.link.hash != scanned.hash and not (decision.is_edited and decision.is_answered):
            state.content_hash = answer.link.hash


def hash_replaced_texts(
    journal: Journal, history: RowHistory, content: Content, answer: Attempt, rules: Rules
) -> list[str]:
    """Hash the latest of the row's other texts that are still fit to publish. `answer` is the attempt of `content`."""
    texts = (
        summary
        for link, summary in candidate_texts(history, rules)
        if summary is not content.summary and link.passes(summary)
        if rules.review != REVIEW_REQUIRED or is_approved(link, summary)
    )
    hashes = []
    lost_hashes = list(answer.replaced_texts or ())
    for summary in islice(texts, MAX_REPLACED_TEXTS):
        attempt = journal.attempt(summary.attempt)
        text = history.corrected_text(summary.attempt) or attempt.text
        hashes.append(hash_text(text, attempt.tool_calls and to_json_text(attempt.tool_calls)))
        lost_hashes += attempt.replaced_texts or ()
    return list(dict.fromkeys([*hashes, *lost_hashes]))[:MAX_REPLACED_TEXTS]


def load_answer_text(journal: Journal, answer: Content) -> str:
    """Return an answer's text for a person to read. An answer that has only tool calls is shown as their JSON."""
    if answer.text:
        return answer.text
    attempt = journal.attempt(answer.summary.attempt)
    if attempt.tool_calls and not attempt.text:
        return to_json_text(attempt.tool_calls)
    return attempt.text or ""


def save_removed_rows(journal: Journal, rules: Rules) -> dict[str, list[SavedLink]]:
    """Return the records of the rows that have an edit or a note and have left the input, by key."""
    return {
        history.scanned.key: HistoryTrimmer(journal, history, decide(history, rules), rules, None, {}).trim()
        for history in load_removed_rows_with_edits(journal)
    }
