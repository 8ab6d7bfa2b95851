"""Turns a row's history and the current rules into its status, its text and what to do next.

Every command calls `decide`, so they cannot disagree. It is a pure function, which reads no file and no clock.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec import Struct, structs

from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import (
    ANSWER,
    APPROVED,
    AWAITS_STEP,
    EDIT,
    EDITOR_REJECTED,
    ESCALATION_SEPARATOR,
    GAVE_UP,
    INVALID_OUTPUT,
    JUDGE_ERROR,
    JUDGE_FAILED,
    JUDGED,
    NO_CONTENT,
    NO_SOURCE,
    PASSED,
    REJECTED,
    REVIEW_FLAGGED,
    REVIEW_REQUIRED,
    SKIPPED,
    UNDONE,
    UNJUDGED,
    AttemptSummary,
    Rules,
    Verdict,
)
from bulkgen.state.history import (
    RequestLink,
    RowHistory,
    find_active_edit,
    find_editor_rejection,
    find_escalation_start,
    find_judge_reason,
    find_review_verdict,
    has_withdrawn_source,
    is_approved,
    is_held_by_undo,
    is_reviewed,
    is_up_to_date,
    is_withdrawn,
    last_withdrawn_attempt,
)
from bulkgen.state.next_action import should_escalate

# A text that a row could use, with the link that it belongs to.
Candidate = tuple[RequestLink, AttemptSummary]
# These failures are about the text that the model wrote, so an editor can put them right by writing another.
TEXT_FAILURES = (INVALID_OUTPUT, "refused", TRUNCATED.code)


class Content(Struct, gc=False):
    """A text that has been chosen for a row, from a model or from an editor."""

    link: RequestLink
    summary: AttemptSummary
    # The corrected text. If it is empty, the attempt's text is used.
    text: str = ""


class Failure(Struct, gc=False):
    """The reason why a row failed."""

    code: str
    message: str
    # The result of `Rules.failure_fingerprint` when the row failed. If it is empty, the next run tries the row again.
    rules_fingerprint: str = ""
    # The attempt that failed is the row's last one up to this number.
    attempt: int = 0

    @property
    def second_model(self) -> str:
        """Return `Rules.escalation` as it was, if this is a permanent failure of the second model."""
        return self.rules_fingerprint.rpartition(ESCALATION_SEPARATOR)[0]


class Decision(Struct, gc=False):
    """A row's status and text, and what the next run should do for it."""

    status: str
    content: Content | None = None
    # Whether the content is not an up-to-date answer to the row's current request.
    stale: bool = False
    # Whether the next run should send a request for the row.
    should_send: bool = False
    failure: Failure | None = None
    # The number of an attempt that is already paid for, from which the row's conversation can continue.
    resume_from: int = 0
    # Whether the count of repairs starts again, because that attempt had none left under earlier rules, or needed none.
    resets_repairs: bool = False
    # This is set if that attempt needs only the judge's verdict. It may belong to a request that has been kept.
    unjudged: Content | None = None
    # A text that is waiting for an editor, and so is not the content yet.
    draft: Content | None = None
    # Whether an editor has written the row's text, so nothing is sent for it.
    is_edited: bool = False
    # An editor's rejection that no new answer has followed yet.
    rejection: Verdict | None = None
    # Whether an undo withdrew the row's answer, and nobody has asked for a new one. Such a row is not sent.
    is_undone: bool = False
    # With `review = "flagged"`, this is why the draft is waiting. In any other mode it would be the row's failure.
    flag: Failure | None = None
    # Whether the row has no answer, and is with the second model of `[escalate]`.
    is_escalated: bool = False
    # If the second model has not been asked yet, this is the failure that the row would have without it.
    first_failure: Failure | None = None

    @property
    def failure_or_flag(self) -> Failure | None:
        """Return why the row's request has no usable answer, whether the row has failed or is waiting for an editor."""
        return self.failure or self.flag

    @property
    def answer(self) -> Content | None:
        """Return the row's latest text, which is the draft if there is one."""
        return self.draft or self.content

    @property
    def usable_answer(self) -> Content | None:
        """Return the row's latest text, apart from a draft that has failed validation."""
        return self.content if self.flag else self.answer

    @property
    def is_answered(self) -> bool:
        return self.status in ("ok", "waiting") and not self.flag

    @property
    def is_final(self) -> bool:
        """Return whether the row will stay as it is until its input, the rules or an editor's decision changes."""
        return self.status in ("ok", "skipped")

    @property
    def has_model_answer(self) -> bool:
        return self.status == "ok" and not self.is_edited


def decide(row: RowHistory, rules: Rules) -> Decision:
    """Work out a row's status, its text and whether to send it.

    The first case that applies wins: the row is excluded, edited, waiting for the judge, answered, kept from an earlier
    template, failed or pending. If review is required, an answer that is not approved then becomes a draft. With
    `"flagged"`, an answer that has failed validation does.
    """
    if not row.links:
        return _decide_from_attempts(row, rules, None)
    answer = find_first_valid(row, candidate_texts(row, rules))
    if is_reviewed(row):
        decision = _decide_with_reviews(row, rules, answer)
    else:
        decision = _decide_from_attempts(row, rules, answer)
    if rules.review == REVIEW_REQUIRED and answer and not is_approved(answer.link, answer.summary):
        decision.draft = decision.draft or answer
        decision.content = find_last_approved(row, rules)
        decision.stale = decision.content is not None
        if decision.status == "ok":
            decision.status = "waiting"
    elif rules.review == REVIEW_FLAGGED and decision.failure and decision.failure.code == INVALID_OUTPUT:
        _flag_failed_text(row, decision)
    return decision


def candidate_texts(row: RowHistory, rules: Rules) -> Iterator[Candidate]:
    """Yield the texts that the row could use, best first, whether or not they pass validation now.

    While an earlier job has no text for the row, there are none. Even an editor's text is withheld until it has.
    """
    if row.scanned.source == NO_SOURCE:
        return iter(())
    if not is_reviewed(row):
        return _allowed_texts(row, rules)
    edit = find_active_edit(row)
    others = (text for text in _allowed_texts(row, rules) if text != edit and not is_withdrawn(row, *text))
    return chain([edit] if edit else [], others)


def find_first_valid(row: RowHistory, texts: Iterable[Candidate]) -> Content | None:
    """Return the first of these texts that passes validation."""
    for link, summary in texts:
        if link.passes(summary):
            return Content(link, summary, row.corrected_text(summary.attempt) if link.verdicts else "")
    return None


def find_last_approved(row: RowHistory, rules: Rules, excluding: Content | None = None) -> Content | None:
    """Return the best text that is approved and passes validation, optionally leaving one text out."""
    left_out = excluding.summary if excluding else None
    approved = (
        (link, summary)
        for link, summary in candidate_texts(row, rules)
        if is_approved(link, summary) and summary is not left_out
    )
    return find_first_valid(row, approved)


def find_failed_text(row: RowHistory, decision: Decision) -> Content | None:
    """Return the last reply of a row that failed, or was flagged, for one of TEXT_FAILURES. It may have no text."""
    failure = decision.failure_or_flag
    link = row.current_link
    if not (failure and link) or failure.code not in TEXT_FAILURES or decision.is_edited:
        return None
    kinds = (ANSWER,) if failure.code == INVALID_OUTPUT else (ANSWER, NO_CONTENT)
    withdrawn_through = last_withdrawn_attempt(link)
    for summary in reversed(link.effective_attempts()):
        if withdrawn_through < summary.attempt <= failure.attempt and summary.kind in kinds:
            verdict = link.validation_verdict(summary.attempt)
            return Content(link, summary, verdict.text if verdict else "")
    # Versions before 0.3.0 kept no failed reply in the output, from which the journal may have been restored.
    return Content(link, AttemptSummary(0))


def review_columns(decision: Decision) -> tuple[str | None, str | None]:
    """Return the values of the row's `review` and `review_note` columns."""
    if decision.rejection and not decision.flag:
        return "rejected", decision.rejection.message or None
    answer = decision.draft if decision.status == "waiting" else decision.content
    if answer is None:
        return None, None
    verdict = find_review_verdict(answer.link, answer.summary.attempt)
    if verdict is None or verdict.kind != APPROVED:
        return None, None
    review = "edited" if answer.summary.kind == EDIT else "approved"
    return review, verdict.message or None


def judge_reason(row: RowHistory, decision: Decision) -> str | None:
    """Return the value of the row's `judge_reason` column."""
    answer = decision.answer
    if answer and decision.is_answered:
        return find_judge_reason(answer.link, answer.summary.attempt)
    reason = find_judge_reason(row.current_link) if row.current_link else None
    return find_judge_reason(answer.link, answer.summary.attempt) if answer and reason is None else reason


def billed_link(row: RowHistory, decision: Decision) -> RequestLink | None:
    """Return the request whose usage the row reports: the one that answered it, or otherwise its current one."""
    return decision.answer.link if decision.answer and decision.is_answered else row.current_link


def validation_problem(content: Content) -> str:
    """Return the problem that validation found in a text, or "" if there is none."""
    verdict = content.link.validation_verdict(content.summary.attempt)
    return verdict.describe_for_user() if verdict and verdict.kind == REJECTED else ""


def _flag_failed_text(row: RowHistory, decision: Decision) -> None:
    """Make an answer that has failed validation the row's draft. A row that has no such text stays failed."""
    text = find_failed_text(row, decision)
    if text and text.summary.kind:
        decision.status = "waiting"
        decision.draft = text
        decision.flag = decision.failure
        decision.failure = None


def _allowed_texts(row: RowHistory, rules: Rules) -> Iterator[Candidate]:
    """Yield the answers and edits that the rules allow, newest first.

    Those for the current request come first, unless the row is excluded, in which case it keeps what it had. A reply
    to another request can be used only if it once passed validation.
    """
    current = None if row.scanned.exclusion else row.current_link
    links = row.links
    if current is not None and current is not links[0]:
        links = sorted(links, key=lambda link: link is not current)
    for link in links:
        if link.source and has_withdrawn_source(row, link):
            continue
        for summary in reversed(link.texts):
            is_allowed = summary.kind in (ANSWER, EDIT) and summary.preview_run <= link.run and rules.allows(summary)
            if is_allowed and (link is current or link.ever_passed(summary)):
                yield link, summary


def _decide_from_attempts(
    row: RowHistory, rules: Rules, content: Content | None, *, needs_new_answer: bool = False
) -> Decision:
    """Decide a row without regard to review. `content` is its best text that passes validation."""
    scanned = row.scanned
    current = row.current_link
    stale = content is not None and content.link is not current
    if scanned.exclusion in (SKIPPED, AWAITS_STEP):
        return Decision("skipped", content, stale)
    if scanned.exclusion:
        return Decision("failed", content, content is not None, failure=Failure(scanned.exclusion, scanned.problem))
    if rules.judge and (unjudged := _find_unjudged(row, rules, None if needs_new_answer else content)):
        return _await_judge(row, unjudged, content, stale=stale)
    if content and not needs_new_answer and (not stale or content.link.hash in scanned.kept_hashes):
        return Decision("ok", content, stale)
    decision = Decision("pending", content, stale, should_send=True)
    if current and (current.attempts or current.verdicts):
        _apply_earlier_attempts(decision, current, rules, scanned.max_tokens)
    return decision


def _find_unjudged(row: RowHistory, rules: Rules, content: Content | None) -> Content | None:
    """Return the text for which the row has to buy a verdict: its latest reply, or else its up-to-date content."""
    if current := row.current_link:
        latest = next((reply for reply in reversed(_list_replies(current)) if rules.allows(reply)), None)
        if latest and current.awaits_judge(latest):
            return Content(current, latest)
    if content and is_up_to_date(row, content.link) and content.link.awaits_judge(content.summary):
        return content
    return None


def _await_judge(row: RowHistory, unjudged: Content, content: Content | None, *, stale: bool) -> Decision:
    """Decide a row that needs only a verdict. If the judge has failed to give it, the next run asks again."""
    decision = Decision("pending", content, stale, should_send=True, unjudged=unjudged)
    decision.resume_from = unjudged.summary.attempt
    decision.resets_repairs = _has_ended_repairs(unjudged.link, unjudged.summary)
    for verdict in reversed(row.current_link.effective_verdicts() if row.current_link else []):
        if verdict.kind == GAVE_UP and verdict.code == JUDGE_ERROR:
            decision.status = "failed"
            decision.failure = Failure(verdict.code, verdict.message)
        if verdict.kind in (GAVE_UP, PASSED, UNJUDGED):
            break
    return decision


def _has_ended_repairs(link: RequestLink, reply: AttemptSummary) -> bool:
    """Return whether a reply was once a valid answer, or a run has given up on repairing it."""
    if reply.kind == ANSWER and link.ever_passed(reply):
        return True
    return any(
        verdict.kind == GAVE_UP and verdict.code == INVALID_OUTPUT and verdict.attempt >= reply.attempt
        for verdict in link.effective_verdicts()
    )


def _list_replies(link: RequestLink) -> list[AttemptSummary]:
    """Return the attempts that have content, since the last one that was withdrawn."""
    restart_after = last_withdrawn_attempt(link)
    return [summary for summary in link.effective_attempts() if summary.kind and summary.attempt > restart_after]


def _decide_with_reviews(row: RowHistory, rules: Rules, answer: Content | None) -> Decision:
    """Decide a row that has an edit or a review verdict."""
    if edit := find_active_edit(row):
        return _decide_with_edit(row, rules, Content(*edit), answer)
    current = row.current_link
    rejection = find_editor_rejection(row, [current]) if current else None
    if rejection and answer and answer.link is current and answer.summary.attempt > rejection.attempt:
        rejection = None  # A newer answer has replaced the rejected one.
    decision = _decide_from_attempts(row, rules, answer, needs_new_answer=rejection is not None)
    if decision.status != "ok":
        decision.rejection = rejection or _find_rejection_after(row, answer)
        if decision.should_send and not decision.unjudged and current and is_held_by_undo(current):
            decision.is_undone = True
            decision.should_send = False
    return decision


def _find_rejection_after(row: RowHistory, answer: Content | None) -> Verdict | None:
    """Return an editor's latest rejection under any of the row's requests, if it is of a later text than `answer`."""
    rejection = find_editor_rejection(row, row.links)
    if rejection and (answer is None or answer.summary.attempt < rejection.attempt):
        return rejection
    return None


def _decide_with_edit(row: RowHistory, rules: Rules, edit: Content, answer: Content | None) -> Decision:
    """Decide a row whose text an editor has written. `answer` is its best text that passes validation."""
    if row.scanned.exclusion:
        decision = _decide_from_attempts(row, rules, answer)
    elif edit.link.passes(edit.summary):
        decision = Decision("ok", edit, stale=edit.link is not row.current_link)
    else:
        decision = Decision("waiting", answer, stale=answer is not None, draft=edit)
        if not rules.review:
            # Without review, nobody would notice a waiting row, so it is reported as a failure.
            # The message is stored in the output, so it must not depend on how bulkgen was called.
            problem = (
                f"The check turns down the editor's text, which `bulkgen review` lists. {validation_problem(edit)}"
            )
            decision.status = "failed"
            decision.failure = Failure(INVALID_OUTPUT, problem)
    decision.is_edited = True
    return decision


def _apply_earlier_attempts(decision: Decision, link: RequestLink, rules: Rules, max_tokens: int) -> None:
    """Update a pending decision with what has already happened to a request that has no usable answer.

    This sets whether the request has failed, whether it should be sent again and to which model, and where its
    conversation can resume.
    """
    replies = _list_replies(link)
    gave_up = _find_give_up_verdict(link, replies)
    if start := find_escalation_start(link):
        second_replies = [reply for reply in replies if reply.attempt >= start]
        second_gave_up = gave_up if gave_up and _is_of_second_model(gave_up, start) else None
        # If the second model has left the job before it got anywhere, the first model's outcome stands.
        if rules.escalation or second_replies or second_gave_up:
            replies = second_replies
            gave_up = second_gave_up
        decision.is_escalated = bool(rules.escalation)
    elif restarted_after := max((reply.attempt for reply in replies if reply.escalated), default=0):
        replies = [reply for reply in replies if reply.attempt > restarted_after]
    latest = replies[-1] if replies else None
    was_retried = bool(gave_up and latest and latest.attempt > gave_up.attempt)
    # In format 1 this rule is None, and the verdicts that were stored at the time apply.
    forbids_truncation = rules.allow_truncated is False

    if latest and latest.truncated and forbids_truncation and (was_retried or not gave_up):
        fingerprint = rules.failure_fingerprint(TRUNCATED.code, latest.max_tokens, is_escalated=decision.is_escalated)
        decision.failure = Failure(TRUNCATED.code, TRUNCATED.message, fingerprint, latest.attempt)
    elif gave_up:
        # A retry that was stopped halfway must be finished, so the failure before it is no longer permanent.
        fingerprint = "" if was_retried else gave_up.rules_fingerprint
        decision.failure = Failure(gave_up.code, gave_up.message, fingerprint, gave_up.attempt)
    if failure := decision.failure:
        decision.status = "failed"
        decision.should_send = not _is_permanent(failure, link, rules, max_tokens, latest)

    last_allowed = next((reply for reply in reversed(replies) if rules.allows(reply)), None)
    if rules.escalation and not decision.is_escalated and _needs_second_model(decision, link, rules, last_allowed):
        decision.status = "pending"
        decision.should_send = True
        decision.is_escalated = True
        decision.first_failure = decision.failure
        decision.failure = None
    elif last_allowed:
        ran_out_of_repairs = bool(gave_up and gave_up.code == INVALID_OUTPUT and not was_retried)
        was_valid_answer = last_allowed.kind == ANSWER and link.ever_passed(last_allowed)
        decision.resume_from = last_allowed.attempt
        decision.resets_repairs = ran_out_of_repairs or was_valid_answer


def _is_of_second_model(gave_up: Verdict, escalation_start: int) -> bool:
    """Return whether a failure is the second model's. A permanent one says so itself, since a restore may move it."""
    if gave_up.rules_fingerprint and ESCALATION_SEPARATOR not in gave_up.rules_fingerprint:
        return False
    return gave_up.attempt >= escalation_start


def _needs_second_model(decision: Decision, link: RequestLink, rules: Rules, reply: AttemptSummary | None) -> bool:
    """Return whether the first model is finished with a request, given its last reply that the rules allow."""
    failure = decision.failure
    if failure and failure.second_model:
        return decision.should_send
    if failure and not decision.should_send and should_escalate(rules, failure.code, failure.message):
        return True
    return reply is not None and link.is_escalated_by_when(reply) and (failure is None or decision.should_send)


def _is_permanent(
    failure: Failure, link: RequestLink, rules: Rules, max_tokens: int, latest_reply: AttemptSummary | None
) -> bool:
    """Return whether a failure is bound to recur, because no rule that could have caused it has changed since."""
    if failure.second_model and rules.escalation not in ("", failure.second_model):
        return False
    stored = failure.rules_fingerprint.rpartition(ESCALATION_SEPARATOR)[-1]
    if failure.code == INVALID_OUTPUT and not _has_failed_judge(link):
        # The judge comes last in a fingerprint, and had no part in this failure.
        without_judge = structs.replace(rules, judge="").failure_fingerprint(failure.code, max_tokens)
        return f"{stored} ".startswith(f"{without_judge} ")
    equivalent_rules = [rules]
    if failure.code == TRUNCATED.code and not (latest_reply and latest_reply.truncated and rules.allow_truncated):
        # `allow_truncated` matters only where it gives the row a stored text to use.
        equivalent_rules += [structs.replace(rules, allow_truncated=value) for value in (True, False)]
    fingerprints = (other.failure_fingerprint(failure.code, max_tokens) for other in equivalent_rules)
    return stored in fingerprints


def _has_failed_judge(link: RequestLink) -> bool:
    """Return whether a judge has failed any answer to this request."""
    return any(verdict.kind == JUDGED and verdict.code == JUDGE_FAILED for verdict in link.effective_verdicts())


def _find_give_up_verdict(link: RequestLink, replies: list[AttemptSummary]) -> Verdict | None:
    """Return the latest GAVE_UP verdict on a request, unless the request has had a good answer since."""
    for verdict in reversed(link.effective_verdicts()):
        if verdict.kind in (PASSED, EDITOR_REJECTED, UNDONE):
            return None
        # A judge's error stands only while the row needs a verdict.
        if verdict.kind == GAVE_UP and verdict.code != JUDGE_ERROR:
            later_answers = (reply for reply in replies if reply.attempt > verdict.attempt and reply.kind == ANSWER)
            return verdict if all(reply.needs_verdict or reply.disallowed for reply in later_answers) else None
    return None
