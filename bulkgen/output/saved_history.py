"""Trims a row's history to the records that the output stores in its private column, in case the journal is lost.

`restore.py` inserts those records into a journal, and `decide` must then give the same result. Records are copied
whole, so a new field or a new kind of verdict needs no code here. What is left out is what `decide` no longer uses, and
the texts that public columns hold.

The journal's numbers are replaced, so that equal histories are stored alike. Attempts count from 1 in each row, and
runs count back from 0, which stands for the run that restores them.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator

from msgspec import structs

from bulkgen.records import (
    ANSWER,
    EDIT,
    EDITOR_REJECTED,
    FIRST_ANSWER,
    GAVE_UP,
    JUDGE,
    JUDGE_ERROR,
    JUDGEMENT,
    NO_CONTENT,
    PASSED,
    REJECTED,
    REPAIR,
    STAYS_PUBLISHED,
    SUPERSEDED,
    TOOL_TURN,
    UNDONE,
    Attempt,
    AttemptSummary,
    Rules,
    SavedAttempt,
    SavedLink,
    Usage,
    Verdict,
)
from bulkgen.state.decide import Decision, billed_link, find_failed_text, find_last_approved
from bulkgen.state.history import (
    EDITOR_KINDS,
    VALIDATION_KINDS,
    RequestLink,
    RowHistory,
    find_editor_rejection,
    find_escalation_start,
    is_held_by_undo,
    is_reviewed,
    last_withdrawn_attempt,
    list_editor_verdicts,
    list_edits,
)
from bulkgen.state.journal import Journal

# Nothing but the ledger tells attempts with these purposes apart.
ORDINARY_PURPOSES = ("", FIRST_ANSWER, REPAIR, TOOL_TURN)


def is_told_by_columns(history: RowHistory, decision: Decision, last: Attempt) -> bool:
    """Return whether the public columns say all that matters about a row, so that no records need to be stored.

    That is so if its last attempt is an ordinary answer to its current request, or if it has had no reply yet. This
    runs for every dirty row.
    """
    link = history.current_link
    if content := decision.content:
        summary = content.summary
        if summary.truncated or summary.used_fallback or summary.private or not _is_ordinary(last):
            return False
        if not (decision.is_final and content.link is link and summary.attempt == last.number):
            return False
        for verdict in content.link.verdicts:
            if verdict.kind != REJECTED and (verdict.kind != PASSED or verdict.code or verdict.judge_key):
                return False
    elif decision.draft or (link and (link.verdicts or any(summary.kind for summary in link.attempts))):
        return False
    return not is_reviewed(history)


class HistoryTrimmer:
    """Selects and copies the records of one row.

    `last` is the attempt whose details the public columns report. `columns` names the public column that holds an
    attempt's text, by the attempt's number. `in_batches` are the attempts that an open batch asks the judge about.
    """

    def __init__(
        self,
        journal: Journal,
        history: RowHistory,
        decision: Decision,
        rules: Rules,
        last: Attempt | None,
        columns: dict[int, str],
        in_batches: Iterable[int] = (),
    ) -> None:
        self._journal = journal
        self._history = history
        self._decision = decision
        self._last = last
        self._columns = columns
        self._billed_link = billed_link(history, decision) if last else None
        # These are stored with their texts. An unfinished one keeps its conversation too, so that it can continue.
        self._unfinished = {*self._list_unfinished(), *in_batches}
        self._with_texts = {*self._list_usable(rules), *self._list_for_equal_rows(), *self._unfinished}
        # These are stored without their texts, because a verdict or the row's usage refers to them.
        lasting = list(self._list_lasting_verdicts())
        referenced = {verdict.attempt for verdict in lasting}
        if history.current_link and not decision.is_answered:  # This tells the two models' failures apart.
            referenced.add(find_escalation_start(history.current_link))
        # An undo holds the row even if it is of a text that only another row of the request could see.
        self._lasting_undos = [verdict for verdict in lasting if verdict.kind == UNDONE]
        visible = {summary.attempt for link in history.links for summary in link.texts}
        kept = (self._with_texts | referenced) & visible
        self._kept = sorted(kept | {last.number} if last else kept)
        self._editor_runs = sorted({verdict.run for verdict in list_editor_verdicts(history) if self._is_kept(verdict)})

    def trim(self) -> list[SavedLink]:
        """Return the links that matter, the least recently wanted first."""
        links = ((link, self._save_link(link)) for link in reversed(self._history.links))
        return [
            saved
            for link, saved in links
            if saved.attempts
            or link is self._history.current_link
            or any(verdict.kind == SUPERSEDED for verdict in saved.verdicts)
        ]

    def renumber(self, attempt: int) -> int:
        """Return the stored number of an attempt, or of the latest one before it that is stored."""
        return bisect_right(self._kept, attempt)

    def _list_usable(self, rules: Rules) -> Iterator[int]:
        """Yield the row's content, its draft, and the texts that an editor's next decision could depend on."""
        decision = self._decision
        texts = [decision.content, decision.draft]
        if is_reviewed(self._history):
            texts.append(find_last_approved(self._history, rules, excluding=decision.content))
            yield from (edit.attempt for _, edit in list_edits(self._history)[-1:])
        yield from (text.summary.attempt for text in texts if text)
        if decision.rejection:  # The text is sent back to the model with the editor's note.
            yield decision.rejection.attempt

    def _list_for_equal_rows(self) -> Iterator[int]:
        """Yield the answers that a later row with an equal request depends on, if this row has parted from the others.

        That row starts from the shared answer. This row's own answer shows that its edit is not of the shared one.
        """
        link = self._history.current_link
        answers = [summary for summary in link.attempts if summary.kind == ANSWER] if link else []
        if link and answers and answers[-1].private:
            yield from [summary.attempt for summary in answers if not summary.private][-1:]
            if link.edits:
                yield answers[-1].attempt

    def _list_unfinished(self) -> Iterator[int]:
        """Yield the replies that are paid for, and that a later run, a changed rule or an editor may still use."""
        decision = self._decision
        if decision.resume_from:
            yield decision.resume_from
        if failed := find_failed_text(self._history, decision):
            yield failed.summary.attempt
        if link := self._history.current_link:
            latest = max((summary.attempt for summary in link.effective_attempts() if summary.kind), default=0)
            if latest > max(last_withdrawn_attempt(link), decision.answer.summary.attempt if decision.answer else 0):
                yield latest
            if not decision.is_answered:  # Without `when`, this would be the row's answer.
                yield from [summary.attempt for summary in link.attempts if link.is_escalated_by_when(summary)][-1:]

    def _list_lasting_verdicts(self) -> Iterator[Verdict]:
        """Yield the verdicts that affect the row even when the text that they are about is gone."""
        history = self._history
        yield from list_editor_verdicts(history)[-1:]
        if rejection := find_editor_rejection(history, history.links):
            yield rejection
        for link in history.links:
            for kind in (EDITOR_REJECTED, UNDONE) if link is history.current_link else (UNDONE,):
                verdicts = [verdict for verdict in link.verdicts if verdict.kind == kind]
                if verdicts:
                    yield max(verdicts, key=lambda verdict: (verdict.run, verdict.attempt))

    def _is_kept(self, verdict: Verdict) -> bool:
        return not verdict.attempt or verdict.attempt in self._kept

    def _save_link(self, link: RequestLink) -> SavedLink:
        history = self._history
        scanned = history.scanned
        texts = (self._decision.content, self._decision.draft)
        is_wanted = link is history.current_link and not scanned.exclusion
        run = 0 if is_wanted or any(text and text.link is link for text in texts) else -1
        summaries = [summary for summary in link.texts if summary.attempt in self._kept]
        attempts = [self._save_attempt(link, summary) for summary in summaries]
        last = self._last
        if last and link is self._billed_link and not any(attempt.has_usage for attempt in attempts):
            # The attempt is still in flight, or the judge's are the only ones.
            is_private = int(any(summary.private for summary in link.attempts))
            summary = AttemptSummary(last.number, private=is_private, escalated=int(last.is_escalated))
            attempts.append(self._save_attempt(link, summary))
        verdicts = [self._save_verdict(link, run, verdict) for verdict in self._select_verdicts(link)]
        source = None if link.source == scanned.source else link.source
        return SavedLink(link.hash, link.request_template, attempts, verdicts, run, source)

    def _save_attempt(self, link: RequestLink, summary: AttemptSummary) -> SavedAttempt:
        number = summary.attempt
        is_last = self._last is not None and self._last.number == number
        attempt = self._last if self._last and is_last else self._journal.attempt(number)
        saved = SavedAttempt(
            structs.replace(summary, attempt=self.renumber(number), preview_run=0, record=None),
            column=self._columns.get(number, ""),
            has_usage=is_last,
        )
        is_unfinished = number in self._unfinished
        is_ordinary = _is_ordinary(attempt) and summary.kind != EDIT
        if saved.column == "content" and is_ordinary and not is_unfinished:
            return saved

        record = _strip_ledger_fields(attempt)
        saved.record = record
        if summary.kind == EDIT:
            record.completion_id = attempt.completion_id  # This identifies the line of the review sheet.
        if is_unfinished:
            saved.tool_results = self._journal.tool_results(number) if attempt.tool_calls else {}
        else:
            record.conversation = None
        has_text = number in self._with_texts or summary.kind == EDIT
        if not has_text:
            kind = JUDGEMENT if attempt.purpose == JUDGE else NO_CONTENT
            saved.summary = AttemptSummary(
                saved.summary.attempt, kind, private=summary.private, escalated=summary.escalated
            )
            record.message = None
        if saved.column or not has_text:
            record.text = None
        elif (verdict := link.validation_verdict(number)) and verdict.text:
            # Like `content`, a restored text is always the one that the validators left.
            record.text = verdict.text
        return saved

    def _select_verdicts(self, link: RequestLink) -> list[Verdict]:
        """Return the latest verdict in each role, of those on the stored attempts and on the request as a whole."""
        decision = self._decision
        selected = []
        filled_roles: set[Hashable] = set()
        # A failure no longer counts once the request has been answered or has started again.
        has_moved_on = decision.status == "pending" and not (decision.unjudged or decision.is_escalated)
        for verdict in reversed(link.effective_verdicts()):
            if verdict.kind != GAVE_UP:
                is_needed = self._is_kept(verdict) or verdict in self._lasting_undos
            elif verdict.code == JUDGE_ERROR:
                is_needed = decision.failure is not None and decision.failure.code == JUDGE_ERROR
            else:
                is_needed = not has_moved_on
            roles = _list_roles(verdict)
            if is_needed and not filled_roles.issuperset(roles):
                selected.append(verdict)
                filled_roles.update(roles)
            if verdict.kind in (PASSED, EDITOR_REJECTED, UNDONE):
                has_moved_on = True
        return selected[::-1]

    def _save_verdict(self, link: RequestLink, link_run: int, verdict: Verdict) -> Verdict:
        if verdict.kind == UNDONE:
            run = link_run if is_held_by_undo(link) else link_run - 1
        elif verdict.kind in EDITOR_KINDS:
            run = self._editor_runs.index(verdict.run) - len(self._editor_runs)
        else:
            run = -1
        attempt = self.renumber(verdict.attempt) if verdict.kind == GAVE_UP or self._is_kept(verdict) else 0
        return structs.replace(verdict, attempt=attempt, run=run, preview_run=0, text="")


def _list_roles(verdict: Verdict) -> list[Hashable]:
    """Return the questions that a verdict answers. It is not needed if later verdicts answer them all."""
    if verdict.kind == GAVE_UP:
        return [(GAVE_UP, verdict.code == JUDGE_ERROR)]
    if verdict.kind == SUPERSEDED:
        return [(SUPERSEDED, verdict.code)]
    if verdict.kind not in VALIDATION_KINDS:
        return [(verdict.kind, verdict.attempt, verdict.judge_key)]
    roles: list[Hashable] = [("outcome", verdict.attempt)]
    if verdict.kind == PASSED or verdict.code == STAYS_PUBLISHED:
        roles.append(("has ever passed", verdict.attempt))
    if verdict.judge_key:
        roles.append(("was judged", verdict.attempt, verdict.judge_key))
    return roles


def _is_ordinary(attempt: Attempt) -> bool:
    """Return whether the attempt can be rebuilt from the public columns and the row's request."""
    return attempt.purpose in ORDINARY_PURPOSES and not (attempt.has_other_prompt or attempt.is_escalated)


def _strip_ledger_fields(attempt: Attempt) -> Attempt:
    """Copy an attempt without what only the ledger needs, and without what is large and only shown for `content`."""
    return structs.replace(
        attempt,
        number=0,
        run=0,
        row_id="",
        started_at=0.0,
        usage=Usage(),
        error_code=None,
        error_message=None,
        usage_estimated=False,
        cost_source=None,
        reserved_usd=0.0,
        reserved_tokens=0,
        latency_ms=None,
        request_id=None,
        completion_id=None,
        billing_source=None,
        restored_attempts=0,
        batch_id=None,
        first_batched_at=None,
        provider=None,
        reasoning=None,
        logprobs=None,
        other_choices=None,
        call=0,
        pack_size=1,
    )
