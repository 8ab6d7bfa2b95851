"""Computes a row of the output from its history.

Besides the public columns, each row has a state column. It holds what a restore needs in order to rebuild the row's
history if the journal is lost, including the decisions of editors.
"""

from itertools import islice

from msgspec import Struct

from bulkgen.output.chain import hash_text
from bulkgen.records import (
    DONE,
    EDIT,
    EDITOR_REJECTED,
    FAILED,
    KEPT,
    REVIEW_REQUIRED,
    SEND,
    Attempt,
    LastRun,
    RowState,
    Rules,
    SavedDecisions,
    SavedText,
    Usage,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import (
    Content,
    Decision,
    billed_link,
    candidate_texts,
    decide,
    find_last_approved,
    review_columns,
    validation_problem,
)
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import (
    RequestLink,
    RowHistory,
    find_editor_rejection,
    find_open_note,
    find_review_verdict,
    is_approved,
    is_reviewed,
    is_up_to_date,
    list_edits,
)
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
    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    cached_tokens: int | None
    reasoning_tokens: int | None
    cost_usd: float | None
    usage_estimated: bool
    attempts: int
    latency_ms: int | None
    changed_at: int | None
    bulkgen_state: bytes
    shared_with: str | None = None
    draft: str | None = None
    review: str | None = None
    review_note: str | None = None
    endpoint: str | None = None
    token_logprobs: str | None = None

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

    def __init__(self, journal: Journal, last_run: LastRun, now: float) -> None:
        self._journal = journal
        self._last_run = last_run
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
        if link and link.shared_with:
            # Another row reports the cost of the shared attempts.
            private_numbers = {summary.attempt for summary in link.attempts if summary.private}
            attempts = [attempt for attempt in attempts if attempt.number in private_numbers]

        answer = NO_ATTEMPT
        if content:
            answer = last if last.number == content.summary.attempt else self._journal.attempt(content.summary.attempt)
        text = content.text if content and content.text else answer.text
        # The model and the endpoint are those of the content, even if it is stale. An editor's text has neither.
        reported = answer if content and content.summary.kind != EDIT else last

        if len(attempts) == 1 and last.was_sent:  # This is the usual case, and it needs no sums.
            usage = last.usage
            is_estimated = last.usage_estimated
            attempt_count = 1
        else:
            usage = total_usage(attempts)
            is_estimated = any(attempt.usage_estimated for attempt in attempts)
            attempt_count = sum(attempt.attempt_count for attempt in attempts)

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
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            cost_usd=usage.cost_usd,
            usage_estimated=is_estimated,
            attempts=attempt_count,
            latency_ms=last.latency_ms,
            changed_at=self._find_changed_at(history, answer, text),
            bulkgen_state=encode_json(self._build_state(history, decision)),
        )
        if link and link.shared_with and not attempts:
            row.shared_with = link.shared_with
        if self._last_run.rules.review:
            row.review, row.review_note = review_columns(decision)
            if decision.draft and decision.status == "waiting":
                row.draft = load_answer_text(self._journal, decision.draft)
        if failure := decision.failure:
            row.error_code = failure.code
            row.error_message = failure.message
            row.http_status = last.http_status
        return row

    def _load_attempts(self, link: RequestLink | None) -> list[Attempt]:
        """Return the attempts at a request. A restored attempt replaces those before it, because it includes them."""
        attempts: list[Attempt] = []
        if not link:
            return attempts
        for summary in link.attempts:
            record = summary.record
            attempt = self._journal.decode_record(record) if record else self._journal.attempt(summary.attempt)
            if attempt.includes_earlier_usage:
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

    def _build_state(self, history: RowHistory, decision: Decision) -> RowState:
        """Return the value of the row's state column."""
        scanned = history.scanned
        state = RowState(_stored_status(history, decision))
        if scanned.hash:
            current_link = history.current_link
            state.hash = scanned.hash
            state.request_template = current_link.request_template if current_link else self._last_run.request_template
        if scanned.key != scanned.id:
            state.key = scanned.key
        if decision.failure:
            state.rules_fingerprint = decision.failure.rules_fingerprint
        answer = decision.answer
        if answer and state.status != DONE:
            state.content_hash = answer.link.hash
            state.content_template = answer.link.request_template
        if decision.draft or is_reviewed(history):
            state.decisions = _build_review_state(self._journal, history, decision, self._last_run.rules)
        if batch_store := self._batch_store:
            batch_lines = [
                (link.hash, line)
                for link in history.links
                for line in batch_store.find_lines(history.number, link.request)
            ]
            state.batch_lines = batch_lines or None
        if self._filled_cells.has_any:
            state.filled = self._filled_cells.for_row(scanned.key)
        if decision.content and decision.content.summary.used_fallback:
            state.used_fallback = True
        if scanned.source:
            state.source = scanned.source
            text = decision.content or decision.draft
            is_from_older_source = text and text.summary.kind != EDIT and not is_up_to_date(history, text.link)
            if text and is_from_older_source and text.link.source != scanned.source:
                state.content_source = text.link.source
        if decision.content and (len(history.links) > 1 or len(history.links[0].texts) > 1):
            state.replaced_texts = self._hash_replaced_texts(history, decision.content) or None
        return state

    def _hash_replaced_texts(self, history: RowHistory, content: Content) -> list[str]:
        """Hash the latest of the row's other texts that are still fit to publish."""
        rules = self._last_run.rules
        texts = (
            summary
            for link, summary in candidate_texts(history, rules)
            if summary is not content.summary and link.passes(summary)
            if rules.review != REVIEW_REQUIRED or is_approved(link, summary)
        )
        hashes = []
        for summary in islice(texts, MAX_REPLACED_TEXTS):
            attempt = self._journal.attempt(summary.attempt)
            text = history.corrected_text(summary.attempt) or attempt.text
            hashes.append(hash_text(text, attempt.tool_calls and to_json_text(attempt.tool_calls)))
        return hashes


def load_answer_text(journal: Journal, answer: Content) -> str:
    """Return an answer's text for a person to read. An answer that has only tool calls is shown as their JSON."""
    if answer.text:
        return answer.text
    attempt = journal.attempt(answer.summary.attempt)
    if attempt.tool_calls and not attempt.text:
        return to_json_text(attempt.tool_calls)
    return attempt.text or ""


def save_removed_rows(journal: Journal, rules: Rules) -> dict[str, SavedDecisions]:
    """Return the review history of the rows that have an edit or a note and have left the input, by key."""
    saved = {}
    for history in load_removed_rows_with_edits(journal):
        decision = decide(history, rules)
        review = _build_review_state(journal, history, decision, rules)
        # No column of the output holds the texts of such a row.
        in_columns = {"content": decision.content, "draft": decision.draft}
        for text in review.texts:
            if answer := in_columns.get(text.column):
                text.text = answer.text or journal.attempt(answer.summary.attempt).text
                text.column = ""
        saved[history.scanned.key] = review
    return saved


def _stored_status(history: RowHistory, decision: Decision) -> str:
    """Return the row's status as the state column records it."""
    if history.scanned.exclusion:
        return history.scanned.exclusion
    if decision.status == "ok":
        return KEPT if decision.stale and not decision.is_edited else DONE
    if decision.draft and decision.status == "waiting":
        return DONE if decision.draft.link is history.current_link or decision.is_edited else KEPT
    return SEND if decision.should_send or decision.is_undone else FAILED


def _build_review_state(journal: Journal, history: RowHistory, decision: Decision, rules: Rules) -> SavedDecisions:
    """Collect the texts that the output must store so that review decisions survive the loss of the journal.

    They are the row's content, its draft, the approved text that it would fall back to, its latest edit, and its
    latest rejected text.
    """
    texts = [decision.content, decision.draft, find_last_approved(history, rules, excluding=decision.content)]
    texts += [Content(*edit) for edit in list_edits(history)[-1:]]
    if rejection := decision.rejection or find_editor_rejection(history, history.links):
        for link in history.links:
            texts += [Content(link, summary) for summary in link.texts if summary.attempt == rejection.attempt]
    # Where one attempt appears twice, the earlier entry wins.
    by_attempt = {text.summary.attempt: text for text in reversed(texts) if text}
    billed = billed_link(history, decision)
    return SavedDecisions(
        [_build_stored_text(journal, by_attempt[number], decision, rules) for number in sorted(by_attempt)],
        billed.hash if billed and billed is not history.current_link else None,
        has_rejection=decision.rejection is not None,
        is_undone=decision.is_undone,
        open_note=find_open_note(history),
    )


def _build_stored_text(journal: Journal, text: Content, decision: Decision, rules: Rules) -> SavedText:
    """Describe one text for the state column. If a public column holds the text, only that column's name is stored."""
    link = text.link
    summary = text.summary
    attempt = journal.attempt(summary.attempt)
    is_edit = summary.kind == EDIT
    stored = SavedText(
        link.hash,
        link.request_template,
        finish_reason=attempt.finish_reason,
        is_edit=is_edit,
        problem=validation_problem(text),
        used_fallback=bool(summary.used_fallback),
        tool_calls=attempt.tool_calls,
        is_draft=text is decision.draft,
        source=attempt.completion_id if is_edit else None,
    )
    if verdict := find_review_verdict(link, summary.attempt):
        stored.verdict_kind = verdict.kind
        stored.note = verdict.message
        stored.code = verdict.code
    if text is decision.content:
        stored.column = "content"
    elif stored.is_draft and decision.status == "waiting" and rules.review == REVIEW_REQUIRED and attempt.text:
        stored.column = "draft"
    elif stored.verdict_kind != EDITOR_REJECTED or is_edit or decision.rejection:
        # A rejected reply is needed only until it has been sent back to the model with the editor's note.
        stored.text = text.text or attempt.text
    return stored
