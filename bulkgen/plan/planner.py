"""Scans a job's input and decides what to do with each row, changing nothing. Every command that sends starts here."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.column_store import ColumnStore
from bulkgen.output.parquet import optional_columns
from bulkgen.output.tables import JobPaths, OutputSpec
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.history import HistoryLoader, Joined
from bulkgen.plan.prepare import PreparedJob
from bulkgen.plan.scan import Scanner, require_printed_names
from bulkgen.records import ANSWER, REJECTED, BatchLine, InputSummary, LastRun, ScannedRow
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import Decision, decide
from bulkgen.state.dedupe import SharedRequests
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import last_withdrawn, was_undone_alone
from bulkgen.state.journal import Journal
from bulkgen.state.plan_table import PlannedRow, PlanTable
from bulkgen.state.staging import CleanCounts, StagedRow, StagingTable

# How a run would differ from the last: the figures of `plan` and of the guard.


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

    def add_clean(self, settled: CleanCounts) -> None:
        self.kinds.update(unchanged=settled.ok, skipped=settled.skipped)
        self.answered_before += settled.with_content

    def add_row(self, row: Joined, before: Decision | None, today: Decision) -> None:
        self.kinds[_kind(row, before, today)] += 1
        if today.failure and not row.today.scanned.set_aside:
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

    def add_queued(self, staged: StagedRow) -> None:
        self.to_send += 1
        self.bytes_to_send += staged.size
        self.first_to_send = self.first_to_send or staged.scanned.position

    def add_removed(self, before: Decision) -> None:
        self.removed += 1
        if before.answer:
            self.answered_before += 1
            self.dropped += 1


class Plan(NamedTuple):
    prepared: PreparedJob
    staging: StagingTable
    table: PlanTable
    input_columns: ColumnStore
    input_summary: InputSummary
    counts: Counts
    pool: SharedRequests
    filled: FilledCells
    is_reshaped_anew: bool

    def output_spec(self, run: int) -> OutputSpec:
        config, scanned = self.prepared.config, self.input_summary
        return OutputSpec(
            JobPaths(config.files.input, config.files.output, config.files.journal),
            self.input_columns,
            self.prepared.code.validators.schema,
            optional_columns(
                config.validation.review,
                dedupe=config.costs.dedupe,
                has_endpoints=bool(config.connection.endpoints),
                has_logprobs=scanned.asks_logprobs,
            ),
            has_ids=scanned.has_ids,
            has_own_id_column=scanned.id_columns == {"id"} and not scanned.shape.each,
            run=run,
        )


@contextmanager
def build_plan(
    prepared: PreparedJob,
    fingerprint: Fingerprint,
    journal: Journal,
    check_cancelled: Callable[[], None],
    *,
    renders_all: bool = False,
) -> Iterator[Plan]:
    """`renders_all` is for a command that may send or show a settled row."""
    with closing(ColumnStore()) as carry:
        staging, steps, pool = StagingTable(journal), PlanTable(journal), SharedRequests(journal)
        filled = FilledCells(journal)
        with journal.snapshot():
            job_state = journal.state()
            may_skip = fingerprint.has_same_job and fingerprint.tells_all and not (renders_all or prepared.former)
            # With two id columns, which of them a row that is not rendered has used would be unknown.
            last_scan = job_state.input_summary if may_skip and len(job_state.input_summary.id_columns) <= 1 else None
            scanner = Scanner(prepared, fingerprint.job_fingerprint, journal, staging, filled, check_cancelled)
            scanned = scanner.scan(carry, last_scan)
            staging.identities.find_history(has_ids=scanned.has_ids, same_basis=fingerprint.has_same_job)
            if scanner.is_reshaped_anew:
                staging.identities.find_heirs()
            if prepared.config.costs.dedupe:
                pool.fill()
            planner = Planner(prepared, journal, steps, pool, job_state.last_run)
            planner.plan(staging, HistoryLoader(prepared, journal, staging, pool, check_cancelled), check_cancelled)
        if not planner.counts.answered_before:  # later, one night's feed may lack a name that is right
            require_printed_names(scanned, prepared.config.files.input)
        yield Plan(prepared, staging, steps, carry, scanned, planner.counts, pool, filled, scanner.is_reshaped_anew)


def replaces_an_answer(row: Joined, before: Decision | None, today: Decision) -> bool:
    """Whether the row counts toward max_changed. What an earlier run set out to send has its consent."""
    if before and before.is_undone:
        return today.send
    if not (row.before and before and before.answer):
        return False
    was = row.before.scanned
    if before.status in ("pending", "failed") and not was.set_aside and was.hash == row.today.scanned.hash:
        return False
    return today.send or row.was_only_previewed or row.has_joined or today.answer is None


def _differs(row: Joined) -> bool:
    if row.before is None:
        return bool(row.today.scanned.key)
    return bool(row.verdicts or row.has_joined or row.was_only_previewed or row.before.scanned != row.today.scanned)


def _kind(row: Joined, before: Decision | None, today: Decision) -> str:
    if row.today.scanned.set_aside:
        return "skipped" if today.status == "skipped" else "invalid"
    if today.status != "pending" and not (row.has_joined and today.is_answered):
        return "unchanged" if today.is_answered else "failed"
    if row.before and before and (before.answer or row.before.scanned.hash not in ("", row.today.scanned.hash)):
        return "changed"
    return "new"


# Gives each surveyed row its step.


class Planner:
    """Gives a step to every row that is not settled, with numbers for the rows and requests that are new."""

    def __init__(
        self, prepared: PreparedJob, journal: Journal, steps: PlanTable, pool: SharedRequests, last_run: LastRun
    ) -> None:
        self._prepared, self._steps, self._pool, self._last_rules = prepared, steps, pool, last_run.rules
        self._dedupes = prepared.config.costs.dedupe
        self._may_share = self._dedupes or last_run.shares_requests
        self._row_numbers = count(journal.next_number("rows"))
        self._request_numbers = count(pool.next_request())
        self._unseen_ids = set(prepared.retry.ids if prepared.retry else ())
        self._batches = book if (book := BatchStore(journal)).has_lines else None
        self.counts = Counts()

    def plan(self, staging: StagingTable, history: HistoryLoader, check_cancelled: Callable[[], None]) -> None:
        looks_at_settled = bool(self._prepared.config.validation.runs_user_code or self._unseen_ids)
        if not looks_at_settled:
            self.counts.add_clean(staging.clean_counts())
        for number, batch in enumerate(staging.batches(with_clean=looks_at_settled)):
            if number:
                check_cancelled()
            self._steps.add([step for row in history.join(batch) if (step := self._step_for(row))])
        for row in staging.rows_that_left():
            self.counts.add_removed(decide(row, self._last_rules))
        if self._unseen_ids:
            missing, source = min(self._unseen_ids), self._prepared.config.files.input
            raise JobError(f'{source} has no row with the id "{missing}". `bulkgen status` lists failed rows.')

    def _step_for(self, row: Joined) -> PlannedRow | None:
        staged, own = row.staged, row.today.own
        before = decide(row.before, self._last_rules) if row.before else None
        today = decide(row.today, self._prepared.rules)
        self.counts.add_row(row, before, today)
        is_private = (self._may_share or bool(row.inherited)) and self._goes_alone(row, today)
        line = self._line_for(row)
        if line:
            is_private = line.is_private
        is_wanted = self._is_wanted(staged.scanned, today) or line is not None
        shared = own.request if own and self._dedupes and not is_private else 0
        follows = bool(is_wanted and shared and self._pool.is_taken(shared))
        is_queued = is_wanted and not (follows or line) and self._queue(staged, shared)
        if staged.settled and not (is_queued or line or row.verdicts):
            return None
        step = PlannedRow(staged.scanned.position, staged.row or next(self._row_numbers), own.request if own else 0)
        if today.send or is_queued or line:
            step.request = step.request or next(self._request_numbers)
            step.owed = int(today.send and not line)
            step.queued, step.is_private = int(is_queued), int(is_private)
            step.renews = int(today.is_answered)
            step.vetoed = today.veto.attempt if today.veto else 0
            step.last_attempt = own.attempts[-1].attempt if own and own.attempts else 0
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

    def _add_past(self, step: PlannedRow, row: Joined, before: Decision | None, today: Decision) -> None:
        """What the row brings along: a failure, a conversation under way, an answer to replace, and verdicts."""
        if today.failure:
            step.has_failed, step.failure_stands = 1, int(not today.send)
        if today.send and not self._prepared.reworded:  # a retry of a failure that stands is asked afresh
            step.resume, step.repairs_afresh = today.resume, int(today.repairs_afresh)
        if replaces_an_answer(row, before, today):
            step.replaces = 1
            self.counts.add_replaced(row, before)
        for link in row.inherited:
            self._steps.inherit(step.row, link.request, row.staged.donor)
        for request, verdict in row.verdicts:
            self._steps.add_verdict(step.row, request, verdict)

    def _line_for(self, row: Joined) -> BatchLine | None:
        if self._batches is None or row.today.scanned.set_aside or (own := row.today.own) is None:
            return None
        return self._batches.line_for(own.request, row.staged.row)

    def _is_wanted(self, scanned: ScannedRow, decision: Decision) -> bool:
        if scanned.id in self._unseen_ids:
            self._unseen_ids.discard(scanned.id)
            if decision.is_edited:
                self.counts.edited_ids.append(scanned.id)
        if self._prepared.cancel:
            return False
        return self._prepared.retry.wants(scanned, decision) if self._prepared.retry else decision.send

    def _queue(self, staged: StagedRow, shared_request: int) -> bool:
        if (limit := self._prepared.config.costs.limit) is not None and self.counts.to_send >= limit:
            return False
        self.counts.add_queued(staged)
        if shared_request:
            self._pool.take(shared_request)
        return True

    def _goes_alone(self, row: Joined, decision: Decision) -> bool:
        """Whether what the row buys must be kept from others that share its request."""
        own, scanned, prepared = row.today.own, row.today.scanned, self._prepared
        if own is None:
            return False
        if not self._dedupes and (own.shared_with or row.inherited):
            return True
        if any(outcome.private for outcome in own.attempts) or (prepared.retry and scanned.id in prepared.retry.ids):
            return True
        if (
            decision.failure and scanned.max_tokens != prepared.request_template.max_tokens
        ):  # its own limit makes its failure its own
            return True
        if was_undone_alone(own):
            return True
        is_asked_afresh = not (decision.send and decision.resume)
        standing = (outcome for outcome in own.attempts if outcome.attempt > last_withdrawn(own))
        may_serve_others = any(outcome.offers == ANSWER and prepared.rules.allow(outcome) for outcome in standing)
        return is_asked_afresh and may_serve_others and bool(prepared.config.validation.check)
