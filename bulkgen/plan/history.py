"""Joins spooled rows to their history, and gives each as the journal would hold it once a run had adopted it."""

from collections.abc import Callable, Iterator

from msgspec import Struct, structs

from bulkgen.errors import RunError
from bulkgen.plan.prepare import PreparedJob
from bulkgen.records import PASSED, REJECTED, REQUIRED, STANDS, Attempt, AttemptSummary, Verdict
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import candidates, decide
from bulkgen.state.dedupe import SharedRequests
from bulkgen.state.history import RequestLink, RowHistory, is_approved, last_withdrawn, word_on
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history
from bulkgen.state.staging import StagedRow, StagingTable
from bulkgen.validation.pipeline import ValidationResult


class Joined(Struct, gc=False):
    staged: StagedRow
    # As the last run left it, if that had the row.
    before: RowHistory | None
    today: RowHistory
    # What today's schema and check say anew, with the request that each is about. They are in `today` already.
    verdicts: list[tuple[int, Verdict]]
    # Its links that come from a donor.
    inherited: list[RequestLink]
    # A preview has bought something for its request that no run has taken up.
    was_only_previewed: bool = False
    # It joins a request that it had no link to.
    has_joined: bool = False


class HistoryLoader:
    def __init__(
        self,
        prepared: PreparedJob,
        journal: Journal,
        staging: StagingTable,
        pool: SharedRequests,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._pool, self._batches = pool, BatchStore(journal)
        self._prepared, self._journal, self._staging, self._check_cancelled = (
            prepared,
            journal,
            staging,
            check_cancelled,
        )
        self._validators, self._request_template = prepared.code.validators, prepared.request_template.name
        self._run = journal.next_number("runs")
        review, before = prepared.rules.review, journal.state().last_run.rules.review
        self._turns_review_on = bool(review) and review != before and before != REQUIRED

    def join(self, batch: list[StagedRow]) -> Iterator[Joined]:
        numbers = list({number for staged in batch for number in (staged.row, staged.donor) if number})
        known = {row.number: row for row in load_history(self._journal, numbers)}
        pooled = (
            self._pool.links_for(staged.scanned.hash for staged in batch) if self._prepared.config.costs.dedupe else {}
        )
        for staged in batch:
            joined = Joined(staged, None, RowHistory(staged.row, staged.scanned, []), [], [])
            if staged.row or staged.donor:
                self._add_history(joined, known.get(staged.row), known.get(staged.donor))
                self._examine_again(joined)
            if pooled and not staged.scanned.set_aside and (shared := pooled.get(staged.scanned.hash)):
                self._join_shared(joined, shared)
            yield joined

    def _join_shared(self, joined: Joined, shared: RequestLink) -> None:
        """Only a row that is owed an answer joins, and not if anything has been answered for it alone."""
        row, own = joined.today, joined.today.own
        if own and (own.request == shared.request or last_withdrawn(own) or any(each.offers for each in own.attempts)):
            return
        if own and self._batches.line_for(own.request, row.number):
            return
        if row.links and not decide(row, self._prepared.rules).send:
            return
        link = structs.replace(
            shared, run=self._run, request_template=self._request_template, verdicts=list(shared.verdicts)
        )
        row.links, joined.has_joined = [link, *(each for each in row.links if each is not own)], True
        if link.attempts:
            self._examine_again(joined)

    def _add_history(self, joined: Joined, own: RowHistory | None, donor: RowHistory | None) -> None:
        today = joined.today
        joined.before = next((each for each in (own, donor) if each and each.scanned.position), None)
        if donor:
            had = {link.hash for link in own.links} if own else set()
            joined.inherited = [link for link in donor.links if link.hash not in had]
        for link in (*joined.inherited, *(own.links if own else ())):
            link = structs.replace(link, verdicts=list(link.verdicts))
            if link.hash == today.scanned.hash and not today.scanned.set_aside:
                joined.was_only_previewed = link.has_unadopted_preview
                link.run, link.request_template = self._run, self._request_template
            today.links.append(link)
        today.sort_links()
        if self._turns_review_on and joined.before:
            self._let_stand(joined, joined.before.shown)

    def _let_stand(self, joined: Joined, shown: int) -> None:
        for link in joined.today.links:
            if any(outcome.attempt == shown for outcome in link.attempts) and not word_on(link, shown):
                link.verdicts.append(verdict := Verdict(shown, STANDS, self._run))
                joined.verdicts.append((link.request, verdict))

    def _examine_again(self, joined: Joined) -> None:
        """Judge the row's texts, best first, until one can be published. A verdict is added only where it is news."""
        row, rules, has_draft = joined.today, self._prepared.rules, False
        for link, outcome in candidates(row, rules):
            is_draft = rules.review == REQUIRED and not is_approved(link, outcome)
            if is_draft and has_draft:
                continue
            passed = link.passes(outcome)
            examined = self._examine(row, link, outcome) if self._validators.has_rules or not passed else None
            if examined and (examined.problem is None) != passed:
                passed = not passed
                verdict = verdict_of(examined, self._journal.attempt(outcome.attempt), self._run)
                link.verdicts.append(verdict)
                joined.verdicts.append((link.request, verdict))
            if passed and not is_draft:
                return
            has_draft |= passed

    def _examine(self, row: RowHistory, link: RequestLink, outcome: AttemptSummary) -> ValidationResult | None:
        """None if today's rules cannot judge it."""
        attempt, schema = self._journal.attempt(outcome.attempt), self._validators.schema
        if attempt.tool_calls and not outcome.needs_verdict:
            return None
        if schema and link is not row.own and schema.find(attempt.text or "").problem:
            return None  # it answers an earlier schema
        data = self._staging.data(row.scanned.position)
        if self._validators.check:
            if data is None:
                return None
            self._check_cancelled()
        try:
            return self._validators.validate_blocking(data, attempt.text or "", self._check_cancelled)
        except RunError:
            if row.scanned.set_aside:  # a check need not be written for rows that `where` leaves out
                return None
            raise


def verdict_of(examined: ValidationResult, attempt: Attempt, run: int, preview_run: int = 0) -> Verdict:
    if examined.problem is not None:
        return Verdict(attempt.number, REJECTED, run, preview_run, "invalid_output", examined.problem)
    return Verdict(
        attempt.number, PASSED, run, preview_run, text="" if examined.text == attempt.text else examined.text
    )
