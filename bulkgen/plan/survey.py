"""Scans a job's input and decides what to do with each row, changing nothing. Every command that sends starts here."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import NamedTuple

from bulkgen.decide import Decision, decide
from bulkgen.errors import JobError
from bulkgen.facts.rules import Rules
from bulkgen.facts.scanned import Scanned
from bulkgen.inputs.carry import Carry
from bulkgen.journal.journal import Journal
from bulkgen.journal.spool import Spool, Spooled
from bulkgen.journal.steps import Step, Steps
from bulkgen.output.edition import Edition
from bulkgen.plan.brief import Brief
from bulkgen.plan.counts import Counts, replaces_an_answer
from bulkgen.plan.history import History, Joined
from bulkgen.plan.scan import Scanner, require_printed_names
from bulkgen.plan.shortcuts import Fingerprint


class Survey(NamedTuple):
    brief: Brief
    spool: Spool
    steps: Steps
    carry: Carry
    scanned: Scanned
    counts: Counts

    @property
    def edition(self) -> Edition:
        return Edition(self.brief.job, self.carry, self.scanned, self.brief.code.examiner.schema)


@contextmanager
def surveying(
    brief: Brief,
    fingerprint: Fingerprint,
    journal: Journal,
    heed_stops: Callable[[], None],
    *,
    renders_all: bool = False,
) -> Iterator[Survey]:
    """`renders_all` is for a command that may send or show a settled row."""
    with closing(Carry()) as carry:
        spool, steps = Spool(journal), Steps(journal)
        with journal.snapshot():
            memory = journal.memory()
            may_skip = fingerprint.has_same_basis and fingerprint.tells_all and not (renders_all or brief.former)
            # With two id columns, which of them a row that is not rendered has used would be unknown.
            last_scan = memory.scanned if may_skip and len(memory.scanned.id_columns) <= 1 else None
            scanned = Scanner(brief, fingerprint.basis, journal, spool, heed_stops).scan(carry, last_scan)
            spool.find_history(has_ids=scanned.has_ids, same_basis=fingerprint.has_same_basis)
            planner = _Planner(brief, journal, steps, memory.last_run.rules)
            planner.plan(spool, History(brief, journal, spool, heed_stops), heed_stops)
        if not planner.counts.answered_before:  # later, one night's feed may lack a name that is right
            require_printed_names(scanned, brief.job.input)
        yield Survey(brief, spool, steps, carry, scanned, planner.counts)


class _Planner:
    """Gives a step to every row that is not settled, with numbers for the rows and requests that are new."""

    def __init__(self, brief: Brief, journal: Journal, steps: Steps, last_rules: Rules) -> None:
        self._brief, self._steps, self._last_rules = brief, steps, last_rules
        self._row_numbers = count(journal.next_number("rows"))
        self._request_numbers = count(journal.next_number("requests"))
        self._unseen_ids = set(brief.retry.ids if brief.retry else ())
        self.counts = Counts()

    def plan(self, spool: Spool, history: History, heed_stops: Callable[[], None]) -> None:
        looks_at_settled = bool(self._brief.job.check or self._unseen_ids)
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
        is_queued = self._queues(spooled, today)
        if spooled.settled and not (is_queued or row.verdicts):
            return None
        step = Step(spooled.entry.position, spooled.row or next(self._row_numbers), own.request if own else 0)
        if today.send or is_queued:
            step.request = step.request or next(self._request_numbers)
            step.owed, step.queued = int(today.send), int(is_queued)
            step.renews = int(today.status == "ok")
            step.last_attempt = own.outcomes[-1].attempt if own and own.outcomes else 0
        if today.failure:
            step.has_failed, step.failure_stands = 1, int(not today.send)
        if today.send and not self._brief.reworded:  # a retry of a failure that stands is asked afresh
            step.resume, step.repairs_afresh = today.resume, int(today.repairs_afresh)
        if replaces_an_answer(row, before, today):
            step.replaces = 1
            self.counts.add_replaced(row)
        for link in row.inherited:
            self._steps.inherit(step.row, link.request, link.recipe, spooled.donor)
        for request, verdict in row.verdicts:
            self._steps.add_verdict(step.row, request, verdict)
        return step

    def _queues(self, spooled: Spooled, decision: Decision) -> bool:
        retry, limit = self._brief.retry, self._brief.job.limit
        if self._unseen_ids:
            self._unseen_ids.discard(spooled.entry.id)
        is_wanted = retry.wants(spooled.entry, decision) if retry else decision.send
        if not is_wanted or (limit is not None and self.counts.to_send >= limit):
            return False
        self.counts.add_queued(spooled)
        return True
