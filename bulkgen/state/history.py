"""All that is known of one row: how the input lists it, the requests that it has had, and what came of them.

These are made for every row of a run, so they are lean: 0 and "" stand for none, as they do in the journal.
"""

from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from bulkgen.records import (
    ALONE,
    APPROVED,
    EDIT,
    PASSED,
    REJECTED,
    STANDS,
    UNDONE,
    VETOED,
    AttemptSummary,
    ScannedRow,
    Verdict,
)


class RequestLink(Struct, gc=False):
    """A row's tie to one request. Outcomes and verdicts are oldest first."""

    request: int
    hash: str
    # The last run that wanted this request answered for the row. What a later preview bought does not count yet.
    run: int
    request_template: str
    attempts: list[AttemptSummary]
    verdicts: list[Verdict]
    # The id of another row, which carries the cost of what the two share.
    shared_with: str = ""
    edits: tuple[AttemptSummary, ...] = ()

    def add(self, outcome: AttemptSummary) -> None:
        """Oldest first. Once a row has gone its own way, what is bought for the others is nothing to it."""
        if outcome.offers == EDIT:
            self.edits += (outcome,)
        elif outcome.private or not (self.attempts and self.attempts[-1].private):
            self.attempts.append(outcome)

    @property
    def texts(self) -> list[AttemptSummary]:
        """Replies and edits together, oldest first."""
        return sorted((*self.attempts, *self.edits), key=attrgetter("attempt")) if self.edits else self.attempts

    def counted_verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.preview_run <= self.run]

    def counted_attempts(self) -> list[AttemptSummary]:
        return [outcome for outcome in self.attempts if outcome.preview_run <= self.run]

    def verdict_on(self, attempt: int) -> Verdict | None:
        """The latest that the schema and the check gave on its text."""
        for verdict in reversed(self.verdicts):
            if verdict.attempt == attempt and verdict.says in (PASSED, REJECTED) and verdict.preview_run <= self.run:
                return verdict
        return None

    def passes(self, outcome: AttemptSummary) -> bool:
        verdict = self.verdict_on(outcome.attempt) if self.verdicts else None
        return verdict.says == PASSED if verdict else not outcome.needs_verdict

    def ever_passed(self, outcome: AttemptSummary) -> bool:
        if not outcome.needs_verdict:
            return True
        return any(each.attempt == outcome.attempt and each.says == PASSED for each in self.counted_verdicts())

    @property
    def has_unadopted_preview(self) -> bool:
        return any(outcome.preview_run > self.run for outcome in self.attempts)


class RowHistory(Struct, gc=False):
    # The journal's number for the row, which is the same in every run.
    number: int
    # Its position is 0 if the last run's input did not have the row.
    scanned: ScannedRow
    # The most recently wanted first.
    links: list[RequestLink]
    # The attempt whose text the output holds, and since when, in microseconds.
    shown: int = 0
    changed_at: int = 0

    @property
    def own(self) -> RequestLink | None:
        """The link to the request that the entry has."""
        for link in self.links:
            if link.hash == self.scanned.hash:
                return link
        return None

    def sort_links(self) -> None:
        if len(self.links) > 1:
            self.links.sort(key=lambda link: (link.run, link.request), reverse=True)

    def tidied_text(self, attempt: int) -> str:
        """The text that was published in place of the attempt's own, if any."""
        verdicts = (verdict for link in self.links for verdict in reversed(link.verdicts))
        return next((each.text for each in verdicts if each.attempt == attempt and each.says == PASSED), "")


def turned_down(attempt: int) -> Verdict:
    """For a text of which format 1 tells only that a check rejected it."""
    return Verdict(attempt, REJECTED, run=0, code="invalid_output", message="The check turned it down.")


# Reads what people have said of a row's texts: an editor's approvals, edits and rejections, and `undo`.


# An editor's word outranks an undo, whichever came first.
RANKS = {STANDS: 0, UNDONE: 1, APPROVED: 2, VETOED: 2}


def is_reviewed(row: RowHistory) -> bool:
    for link in row.links:
        if link.edits or (link.verdicts and any(verdict.says in RANKS for verdict in link.verdicts)):
            return True
    return False


def word_on(link: RequestLink, attempt: int) -> Verdict | None:
    said = [verdict for verdict in link.counted_verdicts() if verdict.attempt == attempt and verdict.says in RANKS]
    return max(reversed(said), key=lambda verdict: RANKS[verdict.says], default=None)


def is_approved(link: RequestLink, outcome: AttemptSummary) -> bool:
    word = word_on(link, outcome.attempt)
    return word is not None and word.says in (APPROVED, STANDS)


def edits_of(row: RowHistory) -> list[tuple[RequestLink, AttemptSummary]]:
    """Oldest first."""
    return sorted(((link, edit) for link in row.links for edit in link.edits), key=lambda each: each[1].attempt)


def standing_edit(row: RowHistory) -> tuple[RequestLink, AttemptSummary] | None:
    """The latest, unless it was rejected. No run replaces it."""
    return next((latest for latest in edits_of(row)[-1:] if is_approved(*latest)), None)


def latest_veto(row: RowHistory, links: Iterable[RequestLink]) -> Verdict | None:
    """Among those links. One on a text that only other rows were given is nothing to this row."""
    vetoes = [verdict for link in links for verdict in link.verdicts if verdict.says == VETOED]
    if not vetoes:
        return None
    seen = {outcome.attempt for link in row.links for outcome in link.texts}
    ours = (veto for veto in vetoes if veto.attempt in seen)
    return max(ours, key=lambda veto: (veto.run, veto.attempt), default=None)


def is_withdrawn(row: RowHistory, link: RequestLink, outcome: AttemptSummary) -> bool:
    """A rejection takes with it the texts that nobody had approved by then, or one of those would take its place."""
    if word := word_on(link, outcome.attempt):
        return word.says in (VETOED, UNDONE)
    if (veto := latest_veto(row, [link])) and outcome.attempt < veto.attempt:
        return True
    is_wanted = link is row.own and not row.scanned.set_aside
    return not is_wanted and (veto := latest_veto(row, row.links)) is not None and link.run <= veto.run


def last_withdrawn(link: RequestLink) -> int:
    """The attempt after which its request starts afresh, or 0."""
    return max((verdict.attempt for verdict in link.verdicts if verdict.says in (VETOED, UNDONE)), default=0)


def is_freshly_undone(link: RequestLink) -> bool:
    """No run has set out to answer it since."""
    return any(verdict.says == UNDONE and verdict.run >= link.run for verdict in link.verdicts)


def is_decided_since(row: RowHistory, attempt: int) -> bool:
    """Whether an editor has approved or rejected that text, or written a later one."""
    if any(edit.attempt >= attempt for _, edit in edits_of(row)):
        return True
    words = (word_on(link, attempt) for link in row.links)
    return any(word and word.says in (APPROVED, VETOED) for word in words)


def was_undone_alone(link: RequestLink) -> bool:
    return any(verdict.says == UNDONE and verdict.code == ALONE for verdict in link.verdicts)
