"""Works out a row's line of the output from its facts."""

from msgspec import Struct

from bulkgen.records import (
    DONE,
    EDIT,
    FAILED,
    KEPT,
    REQUIRED,
    SEND,
    VETOED,
    Attempt,
    KeptDecisions,
    KeptText,
    LastRun,
    RowState,
    Rules,
    Usage,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import Content, Decision, billed_link, last_approved, problem_with, review_of
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import RequestLink, RowHistory, edits_of, is_reviewed, latest_veto, word_on
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import open_attempts, total_usage
from bulkgen.text import encode_json, json_text

NO_ATTEMPT = Attempt(0, 0, "", 0.0, None, Usage())


class Line(Struct, kw_only=True, gc=False):
    """Its fields have the names of the output's columns."""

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

    def size(self) -> int:
        return (
            len(self.content or "")
            + len(self.reasoning or "")
            + len(self.tool_calls or "")
            + len(self.bulkgen_state)
            + len(self.draft or "")
            + len(self.token_logprobs or "")
        )


class LineMaker:
    def __init__(self, journal: Journal, last_run: LastRun, now: float) -> None:
        self._journal, self._last_run = journal, last_run
        self._now_us = int(now * 1e6)
        # An output written during a run may be all that outlives it, so it counts what is in flight as interrupted.
        self._in_flight = open_attempts(journal)
        self._filled = FilledCells(journal)
        self._batches = book if (book := BatchStore(journal)).has_lines else None

    def line_of(self, row: RowHistory, decision: Decision) -> Line:
        content = decision.content
        link = billed_link(row, decision)
        attempts = self._attempts_at(link)
        last = attempts[-1] if attempts else NO_ATTEMPT
        if link and link.shared_with:
            own = {outcome.attempt for outcome in link.attempts if outcome.private}
            attempts = [attempt for attempt in attempts if attempt.number in own]
        answer = NO_ATTEMPT
        if content:
            answer = last if last.number == content.summary.attempt else self._journal.attempt(content.summary.attempt)
        text = content.text if content and content.text else answer.text
        served = answer if decision.shows_the_model_s_answer else last
        if len(attempts) == 1 and last.was_sent:
            usage, is_estimated, count = last.usage, last.usage_estimated, 1
        else:
            usage, is_estimated = total_usage(attempts), any(each.usage_estimated for each in attempts)
            count = sum(each.sendings for each in attempts)
        line = Line(
            id=row.scanned.id,
            status=decision.status,
            content=text,
            stale=decision.stale,
            finish_reason=answer.finish_reason if content else last.finish_reason,
            reasoning=answer.reasoning,
            tool_calls=json_text(answer.tool_calls) if answer.message else None,
            model=served.model,
            model_requested=served.model_requested,
            request_id=last.request_id,
            endpoint=served.endpoint,
            token_logprobs=json_text(answer.logprobs) if answer.logprobs else None,
            completion_id=last.completion_id,
            billing_source=last.billing_source,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            cost_usd=usage.cost_usd,
            usage_estimated=is_estimated,
            attempts=count,
            latency_ms=last.latency_ms,
            changed_at=self._changed_at(row, answer, text),
            bulkgen_state=encode_json(self._state_of(row, decision)),
        )
        if link and link.shared_with and not attempts:
            line.shared_with = link.shared_with
        if self._last_run.rules.review:
            line.review, line.review_note = review_of(decision)
            if decision.held and decision.status == "waiting":
                line.draft = text_of_answer(self._journal, decision.held)
        if failure := decision.failure:
            line.error_code, line.error_message, line.http_status = failure.code, failure.message, last.http_status
        return line

    def _attempts_at(self, link: RequestLink | None) -> list[Attempt]:
        """From the last restored record on, since that sums those before it."""
        attempts: list[Attempt] = []
        for outcome in link.attempts if link else ():
            record = outcome.record
            attempt = self._journal.attempt_in(record) if record else self._journal.attempt(outcome.attempt)
            if attempt.sums_earlier:
                attempts.clear()
            attempts.append(attempt)
        if link and link.request in self._in_flight:
            attempts += self._in_flight[link.request]
        return attempts

    def _changed_at(self, row: RowHistory, answer: Attempt, text: str | None) -> int | None:
        """Another attempt that says the same is no change."""
        if answer.number == row.shown:
            return row.changed_at or None
        if row.shown:
            before = self._journal.attempt(row.shown)
            if (row.tidied_text(row.shown) or before.text, before.tool_calls) == (text, answer.tool_calls):
                return row.changed_at or None
        return self._now_us

    def _state_of(self, row: RowHistory, decision: Decision) -> RowState:
        scanned, own, content = row.scanned, row.own, decision.content
        state = RowState(_fate_of(row, decision))
        if scanned.hash:
            state.hash, state.request_template = (
                scanned.hash,
                own.request_template if own else self._last_run.request_template,
            )
        if scanned.key != scanned.id:
            state.key = scanned.key
        if decision.failure:
            state.rules = decision.failure.rules
        if (answer := decision.answer) and state.fate != DONE:
            state.content_hash, state.content_recipe = answer.link.hash, answer.link.request_template
        if decision.held or is_reviewed(row):
            state.decisions = decisions_to_keep(self._journal, row, decision, self._last_run.rules)
        if book := self._batches:
            lines = [(link.hash, line) for link in row.links for line in book.lines_of(row.number, link.request)]
            state.batched = lines or None
        if self._filled.has_any:
            state.filled = self._filled.of_row(scanned.key)
        if content and content.summary.substituted:
            state.substituted = True
        return state


def _fate_of(row: RowHistory, decision: Decision) -> str:
    if row.scanned.set_aside:
        return row.scanned.set_aside
    if decision.status == "ok":
        return KEPT if decision.stale and not decision.is_edited else DONE
    if decision.held and decision.status == "waiting":
        return DONE if decision.held.link is row.own or decision.is_edited else KEPT
    return SEND if decision.send else FAILED


# Chooses what the output must hold so that people's decisions on a row outlive the journal.


def text_of_answer(journal: Journal, answer: Content) -> str:
    """As a person is to read it."""
    if answer.text:
        return answer.text
    attempt = journal.attempt(answer.summary.attempt)
    return json_text(attempt.tool_calls) if attempt.tool_calls and not attempt.text else attempt.text or ""


def decisions_to_keep(journal: Journal, row: RowHistory, decision: Decision, rules: Rules) -> KeptDecisions:
    """Its content and draft, the text that it would fall back to, its latest edit, and its latest rejected text."""
    texts = [decision.content, decision.held, last_approved(row, rules, besides=decision.content)]
    texts += [Content(*edit) for edit in edits_of(row)[-1:]]
    if veto := decision.veto or latest_veto(row, row.links):
        texts += [
            Content(link, outcome) for link in row.links for outcome in link.texts if outcome.attempt == veto.attempt
        ]
    by_attempt = {text.summary.attempt: text for text in reversed(texts) if text}
    billed = billed_link(row, decision)
    return KeptDecisions(
        [_kept(journal, by_attempt[attempt], decision, rules) for attempt in sorted(by_attempt)],
        billed.hash if billed and billed is not row.own else None,
        has_veto=decision.veto is not None,
        is_undone=decision.is_undone,
    )


def _kept(journal: Journal, text: Content, decision: Decision, rules: Rules) -> KeptText:
    link, outcome = text.link, text.summary
    attempt = journal.attempt(outcome.attempt)
    kept = KeptText(
        link.hash, link.request_template, finish_reason=attempt.finish_reason, is_edit=outcome.offers == EDIT
    )
    kept.substituted, kept.tool_calls, kept.problem = bool(outcome.substituted), attempt.tool_calls, problem_with(text)
    kept.is_held, kept.source = text is decision.held, attempt.completion_id if kept.is_edit else None
    if word := word_on(link, outcome.attempt):
        kept.says, kept.note, kept.code = word.says, word.message, word.code
    if text is decision.content:
        kept.column = "content"
    elif kept.is_held and decision.status == "waiting" and rules.review == REQUIRED and attempt.text:
        kept.column = "draft"
    elif kept.says != VETOED or kept.is_edit or decision.veto:  # else the model has been told of it
        kept.text = text.text or attempt.text
    return kept
