"""How a run would differ from the last: the figures of `plan` and of the guard."""

from collections import Counter
from dataclasses import dataclass, field

from bulkgen.decide import Decision
from bulkgen.facts.row import REJECTED
from bulkgen.journal.spool import SettledCounts, Spooled
from bulkgen.plan.history import Joined


@dataclass
class Counts:
    # new, changed, unchanged, failed, skipped and invalid: each row is one of them.
    kinds: Counter[str] = field(default_factory=Counter)
    # The error codes that failed rows have.
    codes: set[str] = field(default_factory=set)
    removed: int = 0
    # Rows that had content after the last run, and those of them that would have it replaced, or would leave.
    answered_before: int = 0
    replaced: int = 0
    dropped: int = 0
    # Of the replaced, those that the check now turns down.
    rejected: int = 0
    # Of the replaced, those that an undo left pending.
    undone: int = 0
    # Rows whose answer waited for an editor after the last run.
    drafts: int = 0
    # Ids that a retry names, and whose text is an editor's.
    edited_ids: list[str] = field(default_factory=list)
    # Rows that the journal would list or judge otherwise than it does.
    differing: int = 0
    to_send: int = 0
    # Rows that wait for a batch which is already open.
    in_batches: int = 0
    # Rows that need no request, since an equal one is bought.
    repeats: int = 0
    bytes_to_send: int = 0
    first_to_send: int | None = None

    def add_settled(self, settled: SettledCounts) -> None:
        self.kinds.update(unchanged=settled.ok, skipped=settled.skipped)
        self.answered_before += settled.with_content

    def add_row(self, row: Joined, before: Decision | None, today: Decision) -> None:
        self.kinds[_kind(row, before, today)] += 1
        if today.failure and not row.today.entry.set_aside:
            self.codes.add(today.failure.code)
        if before and (before.answer or before.is_undone):
            self.answered_before += 1
        if before and before.status == "waiting" and not before.is_edited:
            self.drafts += 1
        if row.has_joined and not today.send:
            self.repeats += 1
        if _differs(row):
            self.differing += 1

    def add_replaced(self, row: Joined, before: Decision | None) -> None:
        self.replaced += 1
        if before and before.is_undone:
            self.undone += 1
        if any(verdict.says == REJECTED for _, verdict in row.verdicts):
            self.rejected += 1

    def add_queued(self, spooled: Spooled) -> None:
        self.to_send += 1
        self.bytes_to_send += spooled.size
        self.first_to_send = self.first_to_send or spooled.entry.position

    def add_removed(self, before: Decision) -> None:
        self.removed += 1
        if before.answer:
            self.answered_before += 1
            self.dropped += 1


def replaces_an_answer(row: Joined, before: Decision | None, today: Decision) -> bool:
    """Whether the row counts toward max_changed. What an earlier run set out to send has its consent."""
    if before and before.is_undone:
        return today.send
    if not (row.before and before and before.answer):
        return False
    was = row.before.entry
    if before.status in ("pending", "failed") and not was.set_aside and was.hash == row.today.entry.hash:
        return False
    return today.send or row.was_only_previewed or row.has_joined or today.answer is None


def _differs(row: Joined) -> bool:
    if row.before is None:
        return bool(row.today.entry.key)
    return bool(row.verdicts or row.has_joined or row.was_only_previewed or row.before.entry != row.today.entry)


def _kind(row: Joined, before: Decision | None, today: Decision) -> str:
    if row.today.entry.set_aside:
        return "skipped" if today.status == "skipped" else "invalid"
    if today.status != "pending" and not (row.has_joined and today.is_answered):
        return "unchanged" if today.is_answered else "failed"
    if row.before and before and (before.answer or row.before.entry.hash not in ("", row.today.entry.hash)):
        return "changed"
    return "new"
