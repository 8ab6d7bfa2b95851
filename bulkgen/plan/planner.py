"""Gives each surveyed row its step."""

from collections.abc import Callable
from itertools import count

from bulkgen.decide import Decision, decide
from bulkgen.errors import JobError
from bulkgen.facts.batch import BatchLine
from bulkgen.facts.editorial import last_withdrawn, was_undone_alone
from bulkgen.facts.row import ANSWER, Entry
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal
from bulkgen.journal.memory import LastRun
from bulkgen.journal.sharing import Pool
from bulkgen.journal.spool import Spool, Spooled
from bulkgen.journal.steps import Step, Steps
from bulkgen.plan.brief import Brief
from bulkgen.plan.counts import Counts, replaces_an_answer
from bulkgen.plan.history import History, Joined


class Planner:
    """Gives a step to every row that is not settled, with numbers for the rows and requests that are new."""

    def __init__(self, brief: Brief, journal: Journal, steps: Steps, pool: Pool, last_run: LastRun) -> None:
        self._brief, self._steps, self._pool, self._last_rules = brief, steps, pool, last_run.rules
        self._dedupes = brief.job.dedupe
        self._may_share = self._dedupes or last_run.shares_requests
        self._row_numbers = count(journal.next_number("rows"))
        self._request_numbers = count(pool.next_request())
        self._unseen_ids = set(brief.retry.ids if brief.retry else ())
        self._batches = book if (book := BatchBook(journal)).has_lines else None
        self.counts = Counts()

    def plan(self, spool: Spool, history: History, heed_stops: Callable[[], None]) -> None:
        looks_at_settled = bool(self._brief.job.judges_by_code or self._unseen_ids)
        if not looks_at_settled:
            self.counts.add_settled(spool.settled_counts())
        for number, batch in enumerate(spool.batches(with_settled=looks_at_settled)):
            if number:
                heed_stops()
            self._steps.add([step for row in history.join(batch) if (step := self._step_for(row))])
        for row in spool.rows_that_left():
            self.counts.add_removed(decide(row, self._last_rules))
        if self._unseen_ids:
            missing, source = min(self._unseen_ids), self._brief.job.input
            raise JobError(f'{source} has no row with the id "{missing}". `bulkgen status` lists failed rows.')

    def _step_for(self, row: Joined) -> Step | None:
        spooled, own = row.spooled, row.today.own
        before = decide(row.before, self._last_rules) if row.before else None
        today = decide(row.today, self._brief.rules)
        self.counts.add_row(row, before, today)
        is_private = (self._may_share or bool(row.inherited)) and self._goes_alone(row, today)
        line = self._line_for(row)
        if line:
            is_private = line.is_private
        is_wanted = self._is_wanted(spooled.entry, today) or line is not None
        shared = own.request if own and self._dedupes and not is_private else 0
        follows = bool(is_wanted and shared and self._pool.is_taken(shared))
        is_queued = is_wanted and not (follows or line) and self._queue(spooled, shared)
        if spooled.settled and not (is_queued or line or row.verdicts):
            return None
        step = Step(spooled.entry.position, spooled.row or next(self._row_numbers), own.request if own else 0)
        if today.send or is_queued or line:
            step.request = step.request or next(self._request_numbers)
            step.owed = int(today.send and not line)
            step.queued, step.is_private = int(is_queued), int(is_private)
            step.renews = int(today.is_answered)
            step.vetoed = today.veto.attempt if today.veto else 0
            step.last_attempt = own.outcomes[-1].attempt if own and own.outcomes else 0
        if follows:
            step.follows = 1
            self.counts.repeats += 1
        elif line:
            step.batched = 1
            self.counts.in_batches += 1
            if shared:
                self._pool.take(shared)
        self._add_past(step, row, before, today)
        return step

    def _add_past(self, step: Step, row: Joined, before: Decision | None, today: Decision) -> None:
        """What the row brings along: a failure, a conversation under way, an answer to replace, and verdicts."""
        if today.failure:
            step.has_failed, step.failure_stands = 1, int(not today.send)
        if today.send and not self._brief.reworded:  # a retry of a failure that stands is asked afresh
            step.resume, step.repairs_afresh = today.resume, int(today.repairs_afresh)
        if replaces_an_answer(row, before, today):
            step.replaces = 1
            self.counts.add_replaced(row, before)
        for link in row.inherited:
            self._steps.inherit(step.row, link.request, row.spooled.donor)
        for request, verdict in row.verdicts:
            self._steps.add_verdict(step.row, request, verdict)

    def _line_for(self, row: Joined) -> BatchLine | None:
        if self._batches is None or row.today.entry.set_aside or (own := row.today.own) is None:
            return None
        return self._batches.line_for(own.request, row.spooled.row)

    def _is_wanted(self, entry: Entry, decision: Decision) -> bool:
        if entry.id in self._unseen_ids:
            self._unseen_ids.discard(entry.id)
            if decision.is_edited:
                self.counts.edited_ids.append(entry.id)
        if self._brief.cancel:
            return False
        return self._brief.retry.wants(entry, decision) if self._brief.retry else decision.send

    def _queue(self, spooled: Spooled, shared_request: int) -> bool:
        if (limit := self._brief.job.limit) is not None and self.counts.to_send >= limit:
            return False
        self.counts.add_queued(spooled)
        if shared_request:
            self._pool.take(shared_request)
        return True

    def _goes_alone(self, row: Joined, decision: Decision) -> bool:
        """Whether what the row buys must be kept from others that share its request."""
        own, entry, brief = row.today.own, row.today.entry, self._brief
        if own is None:
            return False
        if not self._dedupes and (own.shared_with or row.inherited):
            return True
        if any(outcome.private for outcome in own.outcomes) or (brief.retry and entry.id in brief.retry.ids):
            return True
        if decision.failure and entry.max_tokens != brief.recipe.max_tokens:  # its own limit makes its failure its own
            return True
        if was_undone_alone(own):
            return True
        is_asked_afresh = not (decision.send and decision.resume)
        standing = (outcome for outcome in own.outcomes if outcome.attempt > last_withdrawn(own))
        may_serve_others = any(outcome.offers == ANSWER and brief.rules.allow(outcome) for outcome in standing)
        return is_asked_afresh and may_serve_others and bool(brief.job.check)
