"""Works out a row's line of the output from its facts."""

from msgspec import Struct

from bulkgen.decide import Decision, billed_link, review_of
from bulkgen.facts.attempt import Attempt
from bulkgen.facts.editorial import is_reviewed
from bulkgen.facts.row import Facts, Link
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.filled import FilledCells
from bulkgen.journal.journal import Journal
from bulkgen.journal.ledger import open_attempts
from bulkgen.journal.memory import LastRun
from bulkgen.money.books import total_usage
from bulkgen.output.decisions import decisions_to_keep, text_of_answer
from bulkgen.output.stored import DONE, FAILED, KEPT, SEND, RowState
from bulkgen.text import encode_json, json_text
from bulkgen.wire.reply import Usage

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
        self._batches = book if (book := BatchBook(journal)).has_lines else None

    def line_of(self, row: Facts, decision: Decision) -> Line:
        content = decision.content
        link = billed_link(row, decision)
        attempts = self._attempts_at(link)
        last = attempts[-1] if attempts else NO_ATTEMPT
        if link and link.shared_with:
            own = {outcome.attempt for outcome in link.outcomes if outcome.private}
            attempts = [attempt for attempt in attempts if attempt.number in own]
        answer = NO_ATTEMPT
        if content:
            answer = last if last.number == content.outcome.attempt else self._journal.attempt(content.outcome.attempt)
        text = content.text if content and content.text else answer.text
        served = answer if decision.shows_the_model_s_answer else last
        if len(attempts) == 1 and last.was_sent:
            usage, is_estimated, count = last.usage, last.usage_estimated, 1
        else:
            usage, is_estimated = total_usage(attempts), any(each.usage_estimated for each in attempts)
            count = sum(each.sendings for each in attempts)
        line = Line(
            id=row.entry.id,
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

    def _attempts_at(self, link: Link | None) -> list[Attempt]:
        """From the last restored record on, since that sums those before it."""
        attempts: list[Attempt] = []
        for outcome in link.outcomes if link else ():
            record = outcome.record
            attempt = self._journal.attempt_in(record) if record else self._journal.attempt(outcome.attempt)
            if attempt.sums_earlier:
                attempts.clear()
            attempts.append(attempt)
        if link and link.request in self._in_flight:
            attempts += self._in_flight[link.request]
        return attempts

    def _changed_at(self, row: Facts, answer: Attempt, text: str | None) -> int | None:
        """Another attempt that says the same is no change."""
        if answer.number == row.shown:
            return row.changed_at or None
        if row.shown:
            before = self._journal.attempt(row.shown)
            if (row.tidied_text(row.shown) or before.text, before.tool_calls) == (text, answer.tool_calls):
                return row.changed_at or None
        return self._now_us

    def _state_of(self, row: Facts, decision: Decision) -> RowState:
        entry, own, content = row.entry, row.own, decision.content
        state = RowState(_fate_of(row, decision))
        if entry.hash:
            state.hash, state.recipe = entry.hash, own.recipe if own else self._last_run.recipe
        if entry.key != entry.id:
            state.key = entry.key
        if decision.failure:
            state.rules = decision.failure.rules
        if (answer := decision.answer) and state.fate != DONE:
            state.content_hash, state.content_recipe = answer.link.hash, answer.link.recipe
        if decision.held or is_reviewed(row):
            state.decisions = decisions_to_keep(self._journal, row, decision, self._last_run.rules)
        if book := self._batches:
            lines = [(link.hash, line) for link in row.links for line in book.lines_of(row.number, link.request)]
            state.batched = lines or None
        if self._filled.has_any:
            state.filled = self._filled.of_row(entry.key)
        if content and content.outcome.substituted:
            state.substituted = True
        return state


def _fate_of(row: Facts, decision: Decision) -> str:
    if row.entry.set_aside:
        return row.entry.set_aside
    if decision.status == "ok":
        return KEPT if decision.stale and not decision.is_edited else DONE
    if decision.held and decision.status == "waiting":
        return DONE if decision.held.link is row.own or decision.is_edited else KEPT
    return SEND if decision.send else FAILED
