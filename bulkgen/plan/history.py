"""Joins spooled rows to their history, and gives each as the journal would hold it once a run had adopted it."""

from collections.abc import Callable, Iterator

from msgspec import Struct, structs

from bulkgen.answers.examiner import Examined
from bulkgen.decide import candidates, decide
from bulkgen.errors import RunError
from bulkgen.facts.attempt import Attempt
from bulkgen.facts.editorial import is_approved, last_withdrawn, word_on
from bulkgen.facts.row import PASSED, REJECTED, STANDS, Facts, Link, Outcome, Verdict
from bulkgen.facts.rules import REQUIRED
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import facts_of
from bulkgen.journal.sharing import Pool
from bulkgen.journal.spool import Spool, Spooled
from bulkgen.plan.brief import Brief


class Joined(Struct, gc=False):
    spooled: Spooled
    # As the last run left it, if that had the row.
    before: Facts | None
    today: Facts
    # What today's schema and check say anew, with the request that each is about. They are in `today` already.
    verdicts: list[tuple[int, Verdict]]
    # Its links that come from a donor.
    inherited: list[Link]
    # A preview has bought something for its request that no run has taken up.
    was_only_previewed: bool = False
    # It joins a request that it had no link to.
    has_joined: bool = False


class History:
    def __init__(
        self, brief: Brief, journal: Journal, spool: Spool, pool: Pool, heed_stops: Callable[[], None]
    ) -> None:
        self._pool, self._batches = pool, BatchBook(journal)
        self._brief, self._journal, self._spool, self._heed_stops = brief, journal, spool, heed_stops
        self._examiner, self._recipe = brief.code.examiner, brief.recipe.name
        self._run = journal.next_number("runs")
        review, before = brief.rules.review, journal.memory().last_run.rules.review
        self._turns_review_on = bool(review) and review != before and before != REQUIRED

    def join(self, batch: list[Spooled]) -> Iterator[Joined]:
        numbers = list({number for spooled in batch for number in (spooled.row, spooled.donor) if number})
        known = {row.number: row for row in facts_of(self._journal, numbers)}
        pooled = self._pool.links_for(spooled.entry.hash for spooled in batch) if self._brief.job.dedupe else {}
        for spooled in batch:
            joined = Joined(spooled, None, Facts(spooled.row, spooled.entry, []), [], [])
            if spooled.row or spooled.donor:
                self._add_history(joined, known.get(spooled.row), known.get(spooled.donor))
                self._examine_again(joined)
            if pooled and not spooled.entry.set_aside and (shared := pooled.get(spooled.entry.hash)):
                self._join_shared(joined, shared)
            yield joined

    def _join_shared(self, joined: Joined, shared: Link) -> None:
        """Only a row that is owed an answer joins, and not if anything has been answered for it alone."""
        row, own = joined.today, joined.today.own
        if own and (own.request == shared.request or last_withdrawn(own) or any(each.offers for each in own.outcomes)):
            return
        if own and self._batches.line_for(own.request, row.number):
            return
        if row.links and not decide(row, self._brief.rules).send:
            return
        link = structs.replace(shared, run=self._run, recipe=self._recipe, verdicts=list(shared.verdicts))
        row.links, joined.has_joined = [link, *(each for each in row.links if each is not own)], True
        if link.outcomes:
            self._examine_again(joined)

    def _add_history(self, joined: Joined, own: Facts | None, donor: Facts | None) -> None:
        today = joined.today
        joined.before = next((each for each in (own, donor) if each and each.entry.position), None)
        if donor:
            had = {link.hash for link in own.links} if own else set()
            joined.inherited = [link for link in donor.links if link.hash not in had]
        for link in (*joined.inherited, *(own.links if own else ())):
            link = structs.replace(link, verdicts=list(link.verdicts))
            if link.hash == today.entry.hash and not today.entry.set_aside:
                joined.was_only_previewed = link.has_unadopted_preview
                link.run, link.recipe = self._run, self._recipe
            today.links.append(link)
        today.sort_links()
        if self._turns_review_on and joined.before:
            self._let_stand(joined, joined.before.shown)

    def _let_stand(self, joined: Joined, shown: int) -> None:
        for link in joined.today.links:
            if any(outcome.attempt == shown for outcome in link.outcomes) and not word_on(link, shown):
                link.verdicts.append(verdict := Verdict(shown, STANDS, self._run))
                joined.verdicts.append((link.request, verdict))

    def _examine_again(self, joined: Joined) -> None:
        """Judge the row's texts, best first, until one can be published. A verdict is added only where it is news."""
        row, rules, has_draft = joined.today, self._brief.rules, False
        for link, outcome in candidates(row, rules):
            is_draft = rules.review == REQUIRED and not is_approved(link, outcome)
            if is_draft and has_draft:
                continue
            passed = link.passes(outcome)
            examined = self._examine(row, link, outcome) if self._examiner.has_rules or not passed else None
            if examined and (examined.problem is None) != passed:
                passed = not passed
                verdict = verdict_of(examined, self._journal.attempt(outcome.attempt), self._run)
                link.verdicts.append(verdict)
                joined.verdicts.append((link.request, verdict))
            if passed and not is_draft:
                return
            has_draft |= passed

    def _examine(self, row: Facts, link: Link, outcome: Outcome) -> Examined | None:
        """None if today's rules cannot judge it."""
        attempt, schema = self._journal.attempt(outcome.attempt), self._examiner.schema
        if attempt.tool_calls and not outcome.needs_verdict:
            return None
        if schema and link is not row.own and schema.find(attempt.text or "").problem:
            return None  # it answers an earlier schema
        data = self._spool.data(row.entry.position)
        if self._examiner.check:
            if data is None:
                return None
            self._heed_stops()
        try:
            return self._examiner.examine_now(data, attempt.text or "", self._heed_stops)
        except RunError:
            if row.entry.set_aside:  # a check need not be written for rows that `where` leaves out
                return None
            raise


def verdict_of(examined: Examined, attempt: Attempt, run: int, preview_run: int = 0) -> Verdict:
    if examined.problem is not None:
        return Verdict(attempt.number, REJECTED, run, preview_run, "invalid_output", examined.problem)
    return Verdict(
        attempt.number, PASSED, run, preview_run, text="" if examined.text == attempt.text else examined.text
    )
