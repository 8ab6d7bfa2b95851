"""A row's history: the requests that it has had, their attempts, and the verdicts on those attempts.

The functions after the two classes interpret the review verdicts in a history: an editor's approvals, edits and
rejections, and undos.

A history is built for every row of a run, so the types are lean. As in the journal, 0 and "" stand for a missing value.
"""

from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from bulkgen.records import (
    APPROVED,
    AUTO_APPROVED,
    EDIT,
    EDITOR_REJECTED,
    ESCALATED,
    INVALID_OUTPUT,
    JUDGED,
    JUDGEMENT,
    NOTED,
    PASSED,
    REJECTED,
    STAYS_PUBLISHED,
    SUPERSEDED,
    THIS_ROW_ONLY,
    UNDONE,
    UNJUDGED,
    AttemptSummary,
    ScannedRow,
    Verdict,
    digest,
)

# These are the kinds of review verdict. An editor's decision overrides an undo, whichever came first.
REVIEW_PRIORITY = {AUTO_APPROVED: 0, UNDONE: 1, APPROVED: 2, EDITOR_REJECTED: 2}
REVIEW_KINDS = {*REVIEW_PRIORITY, NOTED, SUPERSEDED}
EDITOR_KINDS = (APPROVED, EDITOR_REJECTED, NOTED)
VALIDATION_KINDS = (PASSED, REJECTED, UNJUDGED, ESCALATED)
# A review sheet holds this much of a request's hash.
HASH_PREFIX_LENGTH = 10


class RequestLink(Struct, gc=False):
    """One request that a row has had, with the attempts and verdicts that the row can see, oldest first."""

    request: int
    hash: str
    # The last run that wanted this request answered for the row. The results of a later preview do not count yet.
    run: int
    request_template: str
    attempts: list[AttemptSummary]
    verdicts: list[Verdict]
    # The id of another row that shares the request and reports its cost.
    shared_with: str = ""
    # In a chained job, this is the row's source when it last had the request.
    source: str = ""
    edits: tuple[AttemptSummary, ...] = ()
    # The attempts that asked a judge about the row's answers. Only their usage matters to the row.
    judgements: tuple[AttemptSummary, ...] = ()

    def add(self, summary: AttemptSummary) -> None:
        """Append the next attempt or edit. Once a row has a private attempt, it ignores later shared ones."""
        if summary.kind == EDIT:
            self.edits += (summary,)
        elif summary.kind == JUDGEMENT:
            self.judgements += (summary,)
        elif summary.private or not (self.attempts and self.attempts[-1].private):
            self.attempts.append(summary)

    @property
    def texts(self) -> list[AttemptSummary]:
        """Return the attempts and the edits together, oldest first."""
        return sorted((*self.attempts, *self.edits), key=attrgetter("attempt")) if self.edits else self.attempts

    @property
    def paid_attempts(self) -> list[AttemptSummary]:
        """Return the attempts and the judgements together, oldest first."""
        if not self.judgements:
            return self.attempts
        return sorted((*self.attempts, *self.judgements), key=attrgetter("attempt"))

    @property
    def has_pending_preview(self) -> bool:
        """Return whether a preview has made an attempt since the last run that wanted the request."""
        return any(summary.preview_run > self.run for summary in self.attempts)

    def effective_attempts(self) -> list[AttemptSummary]:
        """Return the attempts, without those of previews that no run has followed yet."""
        return [summary for summary in self.attempts if summary.preview_run <= self.run]

    def effective_verdicts(self) -> list[Verdict]:
        """Return the verdicts, without those of previews that no run has followed yet."""
        return [verdict for verdict in self.verdicts if verdict.preview_run <= self.run]

    def validation_verdict(self, attempt: int) -> Verdict | None:
        """Return the latest verdict that the validators gave on an attempt."""
        for verdict in reversed(self.verdicts):
            if verdict.attempt == attempt and verdict.kind in VALIDATION_KINDS and verdict.preview_run <= self.run:
                return verdict
        return None

    def passes(self, summary: AttemptSummary) -> bool:
        """Return whether an attempt passed its latest validation, never needed one, or is published until judged."""
        verdict = self.validation_verdict(summary.attempt) if self.verdicts else None
        if verdict is None:
            return not summary.needs_verdict
        return verdict.kind == PASSED or verdict.code == STAYS_PUBLISHED

    def awaits_judge(self, summary: AttemptSummary) -> bool:
        """Return whether an attempt has passed the validators, and needs a verdict that has not been bought yet."""
        verdict = self.validation_verdict(summary.attempt)
        return verdict is not None and verdict.kind == UNJUDGED and not is_editors_text(self, summary)

    def is_escalated_by_when(self, summary: AttemptSummary) -> bool:
        """Return whether an attempt has passed the validators, and `when` sends its row to the second model."""
        verdict = self.validation_verdict(summary.attempt)
        return verdict is not None and verdict.kind == ESCALATED

    def ever_passed(self, summary: AttemptSummary) -> bool:
        if not summary.needs_verdict:
            return True
        verdicts = self.effective_verdicts()
        return any(
            verdict.attempt == summary.attempt and (verdict.kind == PASSED or verdict.code == STAYS_PUBLISHED)
            for verdict in verdicts
        )


class RowHistory(Struct, gc=False):
    """Everything that the journal knows about one row."""

    # The journal's number for the row, which is the same in every run.
    number: int
    # Its position is 0 if the last run's input did not have the row.
    scanned: ScannedRow
    # The most recently wanted request comes first.
    links: list[RequestLink]
    # The attempt whose text is in the output, and the time in microseconds when that text last changed.
    content_attempt: int = 0
    changed_at: int = 0

    @property
    def current_link(self) -> RequestLink | None:
        """Return the link to the request that the row currently renders to."""
        for link in self.links:
            if link.hash == self.scanned.hash:
                return link
        return None

    def sort_links(self) -> None:
        if len(self.links) > 1:
            self.links.sort(key=lambda link: (link.run, link.request), reverse=True)

    def corrected_text(self, attempt: int) -> str:
        """Return the corrected text that validation produced for an attempt, or "" if it changed nothing."""
        for link in self.links:
            for verdict in reversed(link.verdicts):
                if verdict.attempt == attempt and verdict.kind in (PASSED, UNJUDGED):
                    return verdict.text
        return ""


def format_1_rejection(attempt: int) -> Verdict:
    """Return the verdict for a text that a check rejected in format 1, which did not store the reason."""
    return Verdict(attempt, REJECTED, run=0, code=INVALID_OUTPUT, message="The check turned it down.")


def has_passed_validators(link: RequestLink, summary: AttemptSummary) -> bool:
    """Return whether a text passed everything that comes before the judge, when it was last validated."""
    verdict = link.validation_verdict(summary.attempt)
    if verdict is None:
        return not summary.needs_verdict
    return verdict.kind not in (REJECTED, ESCALATED) or bool(verdict.judge_key)


def find_judge_reason(link: RequestLink, attempt: int = 0) -> str | None:
    """Return the reason of the judge's verdict on an attempt, or else that of its latest verdict under this request."""
    reasons = {verdict.judge_key: verdict.message for verdict in link.verdicts if verdict.kind == JUDGED}
    judged = [verdict for verdict in link.effective_verdicts() if verdict.judge_key in reasons]
    on_attempt = [verdict for verdict in judged if attempt and verdict.attempt == attempt]
    return reasons[(on_attempt or judged)[-1].judge_key] if judged else None


def is_reviewed(row: RowHistory) -> bool:
    """Return whether the row has any edit, note or review verdict."""
    for link in row.links:
        if link.edits or (link.verdicts and any(verdict.kind in REVIEW_KINDS for verdict in link.verdicts)):
            return True
    return False


def find_review_verdict(link: RequestLink, attempt: int) -> Verdict | None:
    """Return the review verdict that applies to an attempt: the latest of those with the highest priority."""
    verdicts = [
        verdict
        for verdict in link.effective_verdicts()
        if verdict.attempt == attempt and verdict.kind in REVIEW_PRIORITY
    ]
    return max(reversed(verdicts), key=lambda verdict: REVIEW_PRIORITY[verdict.kind], default=None)


def is_approved(link: RequestLink, summary: AttemptSummary) -> bool:
    verdict = find_review_verdict(link, summary.attempt)
    return verdict is not None and verdict.kind in (APPROVED, AUTO_APPROVED)


def is_editors_text(link: RequestLink, summary: AttemptSummary) -> bool:
    """Return whether an editor wrote or approved a text, which overrules the validators that can be wrong."""
    verdict = find_review_verdict(link, summary.attempt) if link.verdicts else None
    return verdict is not None and verdict.kind == APPROVED


def list_edits(row: RowHistory) -> list[tuple[RequestLink, AttemptSummary]]:
    """Return the row's edits with their links, oldest first."""
    edits = [(link, edit) for link in row.links for edit in link.edits]
    return sorted(edits, key=lambda pair: pair[1].attempt)


def find_active_edit(row: RowHistory) -> tuple[RequestLink, AttemptSummary] | None:
    """Return the row's latest edit, unless it has been rejected. No run replaces this text."""
    edits = list_edits(row)
    while edits and row.scanned.source and _has_gone_back_before(row, *edits[-1]):
        edits.pop()
    return edits[-1] if edits and is_approved(*edits[-1]) else None


def _has_gone_back_before(row: RowHistory, link: RequestLink, edit: AttemptSummary) -> bool:
    """Return whether an edit's source was withdrawn in favour of an older one. The edit then waits for a new source."""
    current = row.current_link
    has_older_text = current is not None and any(summary.attempt < edit.attempt for summary in current.texts)
    return has_older_text and has_withdrawn_source(row, link)


def find_editor_rejection(
    row: RowHistory, links: Iterable[RequestLink], *, of_usable_text: bool = False
) -> Verdict | None:
    """Return the latest rejection by an editor among these links, ignoring texts that only other rows can see.

    With `of_usable_text`, it also ignores the texts that had failed before the editor rejected them.
    """
    rejections = [verdict for link in links for verdict in link.verdicts if verdict.kind == EDITOR_REJECTED]
    if of_usable_text:
        rejections = [verdict for verdict in rejections if not verdict.problems]
    if not rejections:
        return None
    visible_attempts = {summary.attempt for link in row.links for summary in link.texts}
    visible = (verdict for verdict in rejections if verdict.attempt in visible_attempts)
    return max(visible, key=lambda verdict: (verdict.run, verdict.attempt), default=None)


def list_editor_verdicts(row: RowHistory) -> list[Verdict]:
    """Return the editors' decisions and notes on the row's texts, oldest first."""
    verdicts = [verdict for link in row.links for verdict in link.verdicts if verdict.kind in EDITOR_KINDS]
    return sorted(verdicts, key=attrgetter("run"))


def find_open_note(row: RowHistory) -> str:
    """Return an editor's note that no decision has followed, or "". It stays with the row if the text is replaced."""
    verdicts = list_editor_verdicts(row)
    return verdicts[-1].message if verdicts and verdicts[-1].kind == NOTED else ""


def list_superseded_lines(row: RowHistory) -> set[str]:
    """Return the ids of the lines in editors' files that later decisions on the row have replaced."""
    verdicts = (verdict for link in row.links for verdict in link.verdicts if verdict.kind == SUPERSEDED)
    return {line_id for verdict in verdicts for line_id in verdict.code.split()}


def is_withdrawn(row: RowHistory, link: RequestLink, summary: AttemptSummary) -> bool:
    """Return whether an editor's rejection or an undo has withdrawn a text.

    A rejection also withdraws the earlier texts that nobody has approved. Otherwise one of them would become the
    content in place of the rejected one. A text that had failed was never the content, so its rejection leaves the
    texts of other requests alone.
    """
    if verdict := find_review_verdict(link, summary.attempt):
        return verdict.kind in (EDITOR_REJECTED, UNDONE)
    link_rejection = find_editor_rejection(row, [link])
    if link_rejection and summary.attempt < link_rejection.attempt:
        return True
    if link is row.current_link and not row.scanned.exclusion:
        return False
    row_rejection = find_editor_rejection(row, row.links, of_usable_text=True)
    return row_rejection is not None and link.run <= row_rejection.run


def is_up_to_date(row: RowHistory, link: RequestLink) -> bool:
    """Return whether the row renders to this request now, under the job's template or a kept one."""
    return link.hash == row.scanned.hash or link.hash in row.scanned.kept_hashes


def unrendered_hash(source: str) -> str:
    """Return what stands for a row's request from when an earlier step changes its source until a run renders it."""
    return digest(source)[:HASH_PREFIX_LENGTH]


def is_rendered(request_hash: str) -> bool:
    return len(request_hash) > HASH_PREFIX_LENGTH


def has_withdrawn_source(row: RowHistory, link: RequestLink) -> bool:
    """Return whether a chained job made this request from a text that the earlier job has since withdrawn."""
    if is_up_to_date(row, link):
        return False
    usable = f"{row.scanned.source} {row.scanned.replaced_sources}".split()
    return any(source not in usable for source in link.source.split())


def last_withdrawn_attempt(link: RequestLink) -> int:
    """Return the last attempt that was rejected by an editor or undone, or 0. The request starts again after it."""
    return max((verdict.attempt for verdict in link.verdicts if verdict.kind in (EDITOR_REJECTED, UNDONE)), default=0)


def find_escalation_start(link: RequestLink) -> int:
    """Return the attempt since which the second model has had the request, or 0 if the first model has it.

    The request starts again with the first model after an undo. A text that an editor has rejected goes back to the
    model that wrote it.
    """
    start = 0
    for summary in reversed(link.effective_attempts()):
        if not summary.escalated:
            break
        kinds = {verdict.kind for verdict in link.verdicts if verdict.attempt == summary.attempt}
        if EDITOR_REJECTED in kinds:
            return summary.attempt
        if UNDONE in kinds:
            break
        start = summary.attempt
    return start


def is_held_by_undo(link: RequestLink) -> bool:
    """Return whether an answer was undone, and neither a run nor an editor has asked for a new one since.

    A run that respects the undo leaves `link.run` as it is.
    """
    for verdict in reversed(link.verdicts):
        if verdict.kind in (UNDONE, EDITOR_REJECTED):
            return verdict.kind == UNDONE and verdict.run >= link.run
    return False


def was_undone_for_row_only(link: RequestLink) -> bool:
    """Return whether an answer was undone for this row only, and not for others that share the request."""
    return any(verdict.kind == UNDONE and verdict.code == THIS_ROW_ONLY for verdict in link.verdicts)


def is_reviewed_since(row: RowHistory, attempt: int) -> bool:
    """Return whether an editor has approved or rejected this attempt, or has written a later text."""
    if any(edit.attempt >= attempt for _, edit in list_edits(row)):
        return True
    verdicts = (find_review_verdict(link, attempt) for link in row.links)
    return any(verdict and verdict.kind in (APPROVED, EDITOR_REJECTED) for verdict in verdicts)
