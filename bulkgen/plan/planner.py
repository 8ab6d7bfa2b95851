"""Builds the plan, which says what a run will do with each row. Every command that sends requests starts here.

Planning writes only to temporary tables, so a plan can be shown or refused without changing the journal.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from bulkgen.io.arrow import is_text_type
from bulkgen.io.chunks import ReadNotes
from bulkgen.io.column_store import ColumnStore
from bulkgen.output.parquet import select_optional_columns
from bulkgen.output.writer import JobPaths, OutputSpec
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.history import HistoryLoader, LoadedRow, describe_when_error
from bulkgen.plan.prepare import PreparedJob
from bulkgen.plan.reader import InputReader
from bulkgen.plan.scan import Scanner, require_template_names
from bulkgen.records import (
    ANSWER,
    AWAITS_STEP,
    ESCALATED,
    GAVE_UP,
    JUDGE,
    NO_SOURCE,
    REJECTED,
    REVIEW_REQUIRED,
    BatchLine,
    InputSummary,
    LastRun,
    ScannedRow,
    Shape,
    UsedStep,
)
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import Decision, decide
from bulkgen.state.dedupe import SharedRequests
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import RequestLink, is_approved, last_withdrawn_attempt, was_undone_for_row_only
from bulkgen.state.journal import Journal
from bulkgen.state.plan_table import PlannedRow, PlanTable, QueueTotals
from bulkgen.state.staging import CleanCounts, StagedRow, StagingTable

if TYPE_CHECKING:
    from bulkgen.plan.earlier_steps import EarlierChanges


@dataclass
class PlanCounts:
    """How a run would differ from the last one. The `plan` command prints these figures, and the guard checks them."""

    # Each row is counted as one of new, changed, unchanged, failed, skipped and invalid.
    kinds: Counter[str] = field(default_factory=Counter)
    # The error codes of the failed rows.
    error_codes: set[str] = field(default_factory=set)
    # Rows that have left the input.
    removed: int = 0
    # Rows that had an answer after the last run.
    answered_before: int = 0
    # Answered rows whose answer would be replaced.
    replaced: int = 0
    # Answered rows that have left the input.
    dropped: int = 0
    # Rows without ids that an earlier job has no text for. Each may be the new form of a row that seems to have left.
    unmatched_withdrawals: int = 0
    # Replaced rows whose answer the validators now reject.
    rejected: int = 0
    # Those of them that failed before the judge, and so would be replaced under `on_change = "keep"` too.
    rejected_despite_keep: int = 0
    # Replaced rows that need only the judge's verdict, and keep their answer if it passes.
    unjudged: int = 0
    # Replaced rows whose answer `when` sends to the second model.
    escalated: int = 0
    # The warning about the first stored answer for which `when` cannot be evaluated.
    when_error: str = ""
    # The rows that escalate because `when` cannot be evaluated for their stored answers, by the error.
    when_errors: Counter[str] = field(default_factory=Counter)
    # Whether `when` can be evaluated for some stored answer.
    has_working_when: bool = False
    # Replaced rows that an undo left pending.
    undone: int = 0
    # Rows that the last run left with an answer which needs an editor's approval, now or once it has its verdict.
    drafts: int = 0
    # The ids that a retry names and whose text was written by an editor.
    edited_ids: list[str] = field(default_factory=list)
    # The ids that a retry names and that no row has.
    unknown_ids: set[str] = field(default_factory=set)
    # Rows whose record or verdicts in the journal would change.
    journal_changes: int = 0
    to_send: int = 0
    # Those of the rows to send that need only the judge's verdict.
    to_judge: int = 0
    # Those of them that go straight to the second model.
    to_escalate: int = 0
    # Rows that are waiting for a batch that is already open.
    in_batches: int = 0
    # Rows that need no request, because they share an equal one.
    deduplicated: int = 0
    bytes_to_send: int = 0
    # The position of the first row to send.
    first_to_send: int | None = None

    def add_clean(self, clean: CleanCounts) -> None:
        self.kinds.update(unchanged=clean.ok, skipped=clean.skipped)
        self.answered_before += clean.with_content

    def add_new_rows(self, totals: QueueTotals) -> None:
        """Count the queued rows that have no history. Call this before any other row is queued."""
        self.kinds["new"] += totals.rows
        self.journal_changes += totals.rows
        self.to_send, self.bytes_to_send, self.first_to_send = totals

    def add_row(self, row: LoadedRow, previous: Decision | None, decision: Decision) -> None:
        """Count a row, given the last run's decision for it and this run's."""
        self.kinds[classify_row(row, previous, decision)] += 1
        if (failure := decision.failure_or_flag or decision.first_failure) and not row.current.scanned.exclusion:
            self.error_codes.add(failure.code)
        if previous and (previous.usable_answer or previous.is_undone):
            self.answered_before += 1
        if row.joins_shared_request and not (decision.should_send or decision.is_undone):
            self.deduplicated += 1
        scanned = row.current.scanned
        if scanned.source == NO_SOURCE and scanned.key != scanned.id:
            self.unmatched_withdrawals += 1
        if decision.is_escalated:
            self._add_escalated(row)
        if _changes_journal(row):
            self.journal_changes += 1

    def _add_escalated(self, row: LoadedRow) -> None:
        """Note what `when` says of the first model's last answer, if that is why the row escalates."""
        link = row.current.current_link
        assert link
        first = next((summary for summary in reversed(link.attempts) if summary.kind and not summary.escalated), None)
        verdict = link.validation_verdict(first.attempt) if first else None
        if verdict is None or verdict.kind != ESCALATED:
            return
        if not verdict.message:
            self.has_working_when = True
            return
        self.when_errors[verdict.message] += 1
        if not self.when_error and (link.request, verdict) in row.new_verdicts:
            self.when_error = describe_when_error(row.current.scanned.id, verdict)

    def add_replaced(self, row: LoadedRow, previous: Decision | None, decision: Decision) -> None:
        self.replaced += 1
        if decision.unjudged:
            self.unjudged += 1
        if previous and previous.is_undone:
            self.undone += 1
        self.escalated += any(verdict.kind == ESCALATED for _, verdict in row.new_verdicts)
        if rejections := [verdict for _, verdict in row.new_verdicts if verdict.kind == REJECTED]:
            self.rejected += 1
            self.rejected_despite_keep += not rejections[0].judge_key

    def add_queued(self, staged: StagedRow) -> None:
        self.to_send += 1
        self.bytes_to_send += staged.size
        position = staged.scanned.position
        self.first_to_send = min(self.first_to_send or position, position)

    def add_removed(self, previous: Decision, *, follows_earlier_step: bool) -> None:
        self.removed += 1
        if previous.usable_answer:
            self.answered_before += 1
            if follows_earlier_step:
                return
            if self.unmatched_withdrawals:
                self.unmatched_withdrawals -= 1
            else:
                self.dropped += 1


class Plan(NamedTuple):
    """What a run will do with each row. The rows are in temporary tables, and only totals are held in memory."""

    prepared: PreparedJob
    staging: StagingTable
    table: PlanTable
    # The input's columns, which are copied into the output.
    input_columns: ColumnStore
    input_summary: InputSummary
    counts: PlanCounts
    shared_requests: SharedRequests
    filled: FilledCells
    # Whether `group`, `each` or `samples` has changed since the last run.
    has_new_shape: bool
    read_notes: ReadNotes
    # Whether a template can read any column, and not only those that it names.
    reads_any_column: bool
    rows_are_requests: bool
    # For a step, this lists all the steps before it.
    earlier_steps: list[UsedStep]

    @property
    def needed_steps(self) -> list[str]:
        """The earlier steps whose texts a row waits for."""
        return [step.name for step in self.earlier_steps if step.is_needed]

    def is_step_column(self, name: str) -> bool:
        """Return whether one of `input_columns` holds an earlier step's texts, and so is not from the input."""
        return any(step.name == name for step in self.earlier_steps)

    def output_spec(self, run: int) -> OutputSpec:
        """Describe the output that the run with this number will write."""
        config = self.prepared.config
        summary = self.input_summary
        has_text_ids = summary.id_columns == {"id"} and is_text_type(self.input_columns.schema.field("id").type)
        return OutputSpec(
            JobPaths(config.files.input, config.files.output, config.files.journal),
            self.input_columns,
            self.prepared.code.validators.schema,
            select_optional_columns(
                config.validation.review,
                dedupe=config.costs.dedupe,
                has_endpoints=bool(config.connection.endpoints),
                has_logprobs=summary.asks_logprobs,
                has_judge=bool(self.prepared.judge),
            ),
            has_ids=summary.has_ids,
            ids_from_id_column=has_text_ids and not summary.shape.each,
            run=run,
        )


@contextmanager
def build_plan(
    prepared: PreparedJob,
    fingerprint: Fingerprint,
    journal: Journal,
    check_cancelled: Callable[[], None],
    *,
    render_all: bool = False,
) -> Iterator[Plan]:
    """Scan the input and decide what to do with each row. The plan is valid until the `with` block ends.

    Clean rows are normally not rendered. A command that may send or show one must pass `render_all`.
    """
    with closing(ColumnStore()) as input_columns:
        staging = StagingTable(journal)
        table = PlanTable(journal)
        shared_requests = SharedRequests(journal)
        filled = FilledCells(journal)
        with journal.snapshot():
            job_state = journal.state()
            can_use_cache = (
                fingerprint.has_same_job
                and fingerprint.is_complete
                and not render_all
                and not prepared.kept_templates
                # With two id columns, there is no way to know which one a row used without rendering it.
                and len(job_state.input_summary.id_columns) <= 1
            )
            scanner = Scanner(prepared, fingerprint.job_fingerprint, journal, staging, filled, check_cancelled)
            input_summary = scanner.scan(input_columns, job_state.input_summary if can_use_cache else None)
            validation_templates = scanner.reader.validation_templates
            # A file that a row names may have changed, and a check that reads it leaves no trace in the request.
            may_have_new_rules = any(template.has_dynamic_includes for template in validation_templates)
            staging.matcher.find_history(
                has_ids=input_summary.has_ids,
                has_same_job=fingerprint.has_same_job and not may_have_new_rules,
                compares_cells=bool(validation_templates),
            )
            if not input_summary.has_ids and staging.has_dirty_cache_hits():
                scanner.render_dirty_cache_hits(InputReader(prepared, journal, filled, check_cancelled))
            if scanner.has_new_shape or (input_summary.has_ids and _had_no_ids(job_state.last_run)):
                staging.matcher.match_reshaped_rows()
            if prepared.config.costs.dedupe:
                shared_requests.choose_requests()
            earlier_changes = _find_earlier_changes(prepared, scanner.reader, journal, job_state.last_run)
            planner = Planner(prepared, journal, table, shared_requests, job_state.last_run, earlier_changes)
            loader = HistoryLoader(prepared, journal, staging, shared_requests, check_cancelled)
            planner.plan_rows(staging, loader, check_cancelled)
        # Once a job has answers, a missing name is more likely to be a gap in one input than a typo in a template.
        if not planner.counts.answered_before:
            require_template_names(input_summary, prepared.config.files.input)
        yield Plan(
            prepared,
            staging,
            table,
            input_columns,
            input_summary,
            planner.counts,
            shared_requests,
            filled,
            scanner.has_new_shape,
            scanner.reader.notes,
            scanner.reader.reads_any_column,
            scanner.reader.renderer.rows_are_requests,
            scanner.reader.earlier_steps,
        )


class Planner:
    """Adds a `PlannedRow` to the plan table for every dirty row, and numbers the rows and requests that are new."""

    def __init__(
        self,
        prepared: PreparedJob,
        journal: Journal,
        table: PlanTable,
        shared_requests: SharedRequests,
        last_run: LastRun,
        earlier_changes: "EarlierChanges | None",
    ) -> None:
        self._earlier_changes = earlier_changes
        # If the job has changed to name another step, the guard must count the rows now, while they wait for its texts.
        needs_another_step = earlier_changes is not None and earlier_changes.needs_another_step
        self._counts_waiting_rows = needs_another_step and not prepared.kept_templates
        self._prepared = prepared
        self._table = table
        self._shared_requests = shared_requests
        self._previous_rules = last_run.rules
        self._dedupe = prepared.config.costs.dedupe
        self._may_share_requests = self._dedupe or last_run.shares_requests
        self._continued_run = journal.continued_run_number
        self._next_row = journal.next_number("rows")
        self._next_request = shared_requests.next_request_number()
        self._unmatched_retry_ids = set(prepared.retry.ids if prepared.retry else ())
        batches = BatchStore(journal)
        self._batches = batches if batches.has_lines else None
        self.counts = PlanCounts()

    def plan_rows(self, staging: StagingTable, loader: HistoryLoader, check_cancelled: Callable[[], None]) -> None:
        """Plan the staged rows, and count those that have left the input."""
        # The user's code may now reject a clean row's answer, and a retry may name a clean row.
        include_clean = bool(self._prepared.config.validation.runs_user_code or self._unmatched_retry_ids)
        if not include_clean:
            self.counts.add_clean(staging.clean_counts())
        if not (self._dedupe or self._prepared.retry or self._prepared.cancel):
            self._queue_new_rows()
        for index, chunk in enumerate(staging.unplanned_chunks(with_clean=include_clean)):
            if index:
                check_cancelled()
            self._table.add([planned for row in loader.load(chunk) if (planned := self._plan_row(row))])
        self._apply_limit()
        if self._prepared.judge:
            self.counts.to_judge = self._table.count_queued_for_verdict()
        if self._prepared.rules.escalation:
            self.counts.to_escalate = self._table.count_queued_for_second_model()
        if self._prepared.code.validators.when and not self.counts.has_working_when:
            self.counts.has_working_when = self._table.has_row_settled_by_when()
        if self._counts_waiting_rows:
            self.counts.unmatched_withdrawals = 0
        for history in staging.removed_rows():
            previous = decide(history, self._previous_rules)
            self.counts.add_removed(previous, follows_earlier_step=self._has_left_with_earlier_text(previous))
        self.counts.unknown_ids = self._unmatched_retry_ids

    def _queue_new_rows(self) -> None:
        """Queue the rows that have no history all at once. `decide` would find each of them pending."""
        totals = self._table.queue_new_rows(self._next_row, self._next_request)
        self._next_row += totals.rows
        self._next_request += totals.rows
        self.counts.add_new_rows(totals)

    def _take_row_number(self) -> int:
        self._next_row += 1
        return self._next_row - 1

    def _take_request_number(self) -> int:
        self._next_request += 1
        return self._next_request - 1

    def _plan_row(self, row: LoadedRow) -> PlannedRow | None:
        """Decide what to do with one row, and count it. Return None for a clean row that needs nothing."""
        staged = row.staged
        link = row.current.current_link
        previous = decide(row.previous, self._previous_rules) if row.previous else None
        decision = decide(row.current, self._prepared.rules)
        self.counts.add_row(row, previous, decision)
        if previous and self._previous_rules.review == REVIEW_REQUIRED and _has_unapproved_answer(previous):
            self.counts.drafts += 1

        is_selected = self._select(staged.scanned, decision)
        if self._continued_run and _has_used_up_retries(link, decision, self._continued_run):
            is_selected = False
        batch_line = self._find_batch_line(row)
        if batch_line and batch_line.purpose == JUDGE and not (decision.should_send or is_selected):
            batch_line = None  # The verdict will be stored, but the row no longer depends on it.
        if batch_line:
            is_private = batch_line.is_private
        elif self._may_share_requests or row.inherited_links:
            is_private = self._needs_private_attempts(row, decision)
        else:
            is_private = False
        is_selected = is_selected or batch_line is not None
        shared_request = link.request if link and self._dedupe and not is_private else 0
        is_duplicate = bool(is_selected and shared_request and self._shared_requests.is_queued(shared_request))
        is_queued = is_selected and not is_duplicate and not batch_line
        if is_queued:
            self.counts.add_queued(staged)
            if shared_request:
                self._shared_requests.mark_queued(shared_request)
        if staged.is_clean and not (is_queued or batch_line or row.new_verdicts):
            return None

        row_number = staged.row or self._take_row_number()
        planned = PlannedRow(staged.scanned.position, row_number, link.request if link else 0)
        if decision.is_undone and not (batch_line or row.joins_shared_request):
            planned.request = 0  # Committing the request would record that this run wanted it answered.
        if decision.should_send or is_queued or batch_line:
            planned.request = planned.request or self._take_request_number()
            planned.needs_request = int(decision.should_send and not batch_line)
            planned.is_queued = int(is_queued)
            planned.is_private = int(is_private)
            planned.has_answer = int(decision.is_answered)
            planned.rejected_attempt = decision.rejection.attempt if decision.rejection else 0
            planned.last_attempt = link.attempts[-1].attempt if link and link.attempts else 0
            planned.turn = _find_turn(link, decision) if link else 0
        if is_duplicate:
            planned.is_follower = 1
            self.counts.deduplicated += 1
        elif batch_line:
            planned.is_in_batch = 1
            self.counts.in_batches += 1
            if shared_request:
                self._shared_requests.mark_queued(shared_request)
        self._apply_history(planned, row, previous, decision)
        return planned

    def _apply_history(
        self, planned: PlannedRow, row: LoadedRow, previous: Decision | None, decision: Decision
    ) -> None:
        """Add the row's failure, unfinished conversation, replaced answer, inherited links and verdicts to the plan."""
        if decision.failure_or_flag:
            planned.has_failed = 1
            planned.is_failure_permanent = int(not decision.should_send)
        # A retry starts a new conversation if it has another prompt, or if `run` would not have sent the row.
        # Another prompt or model is a new try for the first model, so it takes a row back from the second.
        is_taken_back = decision.is_escalated and self._prepared.retries_with_other_request
        planned.is_escalated = int(decision.is_escalated and not is_taken_back)
        starts_again = self._prepared.retry_template or is_taken_back or self._renews_unjudged_text(row, decision)
        if decision.should_send and not starts_again:
            planned.resume_from = decision.resume_from
            planned.resets_repairs = int(decision.resets_repairs)
            planned.unjudged_request = decision.unjudged.link.request if decision.unjudged else 0
        if self._counts_for_guard(row, previous, decision):
            planned.replaces_answer = 1
            self.counts.add_replaced(row, previous, decision)
        for link in row.inherited_links:
            self._table.add_inherited_link(planned.row, link.request, row.staged.predecessor)
        if row.joins_shared_request and (shared_link := row.current.current_link):
            for edit in shared_link.edits:
                self._table.add_claim(planned.row, edit.attempt)
        for request, verdict in row.new_verdicts:
            self._table.add_verdict(planned.row, request, verdict)
        if row.new_verdicts and row.previous:
            shown = row.previous.content_attempt
            if row.current.corrected_text(shown) != row.previous.corrected_text(shown):
                self._table.add_corrected_row(planned.row)

    def _counts_for_guard(self, row: LoadedRow, previous: Decision | None, decision: Decision) -> bool:
        if self._counts_waiting_rows and row.current.scanned.exclusion == AWAITS_STEP:
            return bool(previous and previous.usable_answer)
        return _replaces_answer(row, previous, decision) and not self._follows_earlier_step(row, previous)

    def _follows_earlier_step(self, row: LoadedRow, previous: Decision | None) -> bool:
        """Return whether an earlier step's text has changed since the row's answer, or its undone one, was made."""
        if not (self._earlier_changes and row.previous and previous):
            return False
        link = previous.usable_answer.link if previous.usable_answer else row.previous.current_link
        return link is not None and self._earlier_changes.has_new_text(link.source, row.current.scanned.source)

    def _has_left_with_earlier_text(self, previous: Decision) -> bool:
        answer = previous.usable_answer
        return bool(self._earlier_changes and answer and self._earlier_changes.has_lost_text(answer.link.source))

    def _renews_unjudged_text(self, row: LoadedRow, decision: Decision) -> bool:
        """Return whether a retry names a row whose published text waits for the judge, and so wants a new answer."""
        retry = self._prepared.retry
        if not (retry and decision.unjudged and decision.content and decision.status == "pending"):
            return False
        return decision.unjudged.summary is decision.content.summary and row.current.scanned.id in retry.ids

    def _find_batch_line(self, row: LoadedRow) -> BatchLine | None:
        """Return the line of an open batch that holds the row's request, if there is one."""
        if self._batches is None or row.current.scanned.exclusion:
            return None
        link = row.current.current_link
        return self._batches.find_line(row.staged.row, link.request) if link else None

    def _select(self, scanned: ScannedRow, decision: Decision) -> bool:
        """Return whether this command should send the row. If a retry names the row's id, record that it was found."""
        if scanned.id in self._unmatched_retry_ids:
            self._unmatched_retry_ids.discard(scanned.id)
            if decision.is_edited:
                self.counts.edited_ids.append(scanned.id)
        if self._prepared.cancel:
            return False
        return self._prepared.retry.selects(scanned, decision) if self._prepared.retry else decision.should_send

    def _apply_limit(self) -> None:
        """Take the rows beyond the job's `limit` out of the queue and out of the counts."""
        limit = self._prepared.config.costs.limit
        counts = self.counts
        if limit is None or counts.to_send <= limit:
            return
        counts.to_send, counts.bytes_to_send, counts.first_to_send = self._table.apply_limit(limit)
        counts.deduplicated -= self._table.count_followers_over_limit()

    def _needs_private_attempts(self, row: LoadedRow, decision: Decision) -> bool:
        """Return whether the row's new attempts must be hidden from the other rows that share its request."""
        link = row.current.current_link
        if decision.unjudged and decision.unjudged.link is not link:
            return True  # The others may have kept different answers.
        if link is None:
            return False
        scanned = row.current.scanned
        prepared = self._prepared
        if not self._dedupe and (link.shared_with or row.inherited_links):
            return True
        if any(summary.private for summary in link.attempts) or was_undone_for_row_only(link):
            return True
        if prepared.retry and scanned.id in prepared.retry.ids:
            return True
        # A row that sets max_tokens for itself may fail where the others do not.
        has_failed = decision.failure_or_flag or decision.first_failure
        if has_failed and scanned.max_tokens != prepared.request_template.max_tokens:
            return True
        if decision.should_send and decision.resume_from:
            return False
        when = prepared.code.validators.when
        if when and when.needs_row and any(map(link.is_escalated_by_when, link.attempts)):
            return True
        has_failed_own_criteria = decision.first_failure and prepared.judge and prepared.judge.is_row_specific
        if not (prepared.code.validators.is_row_specific or has_failed_own_criteria):
            return False
        # A check sees the row, so an answer that it rejects for this row may still be in use by the others.
        withdrawn_through = last_withdrawn_attempt(link)
        return any(
            summary.attempt > withdrawn_through and summary.kind == ANSWER and prepared.rules.allows(summary)
            for summary in link.attempts
        )


def _find_earlier_changes(
    prepared: PreparedJob, reader: InputReader, journal: Journal, last_run: LastRun
) -> "EarlierChanges | None":
    if prepared.earlier is None:
        return None
    from bulkgen.plan.earlier_steps import EarlierChanges  # Only a job with steps loads this.

    needed_steps = [step.name for step in reader.earlier_steps if step.is_needed]
    return EarlierChanges(prepared.earlier, needed_steps, last_run, journal)


def _find_turn(link: RequestLink, decision: Decision) -> int:
    """Return a row's rank under `limit`: 0 unless its last try failed, and otherwise higher the later that try was.

    Rows that never succeed therefore go after the untried rows, and take turns among themselves.
    """
    last_attempt = link.attempts[-1] if link.attempts else None
    if not (decision.failure_or_flag or (last_attempt and not last_attempt.kind)):
        return 0
    # A row can fail without an attempt of its own. Its verdict then names the latest attempt of any row.
    numbers = [verdict.attempt for verdict in link.verdicts if verdict.kind == GAVE_UP]
    return 1 + max([*numbers, last_attempt.attempt if last_attempt else 0])


def _has_used_up_retries(link: RequestLink | None, decision: Decision, run: int) -> bool:
    """Return whether the run with this number has given up on a row after transient failures."""
    if decision.unjudged:
        link = decision.unjudged.link
    return link is not None and any(
        verdict.kind == GAVE_UP and verdict.run == run and not verdict.rules_fingerprint for verdict in link.verdicts
    )


def _had_no_ids(last_run: LastRun) -> bool:
    """Return whether the job has run before, and its rows may then have been known by their requests alone."""
    shape = last_run.shape or Shape()
    return bool(last_run.request_template) and not (shape.id or shape.group)


def _has_unapproved_answer(decision: Decision) -> bool:
    """Return whether a row that requires review has a draft, or an answer that a verdict would make one."""
    if decision.draft:
        return not decision.is_edited
    unjudged = decision.unjudged
    return unjudged is not None and not is_approved(unjudged.link, unjudged.summary)


def classify_row(row: LoadedRow, previous: Decision | None, decision: Decision) -> str:
    """Return the key of `PlanCounts.kinds` under which the row is counted."""
    scanned = row.current.scanned
    if scanned.exclusion:
        return "skipped" if decision.status == "skipped" else "invalid"
    if decision.flag:
        return "changed" if decision.should_send else "unchanged"
    if decision.first_failure and previous and previous.failure:
        return "failed"
    gets_shared_answer = row.joins_shared_request and decision.is_answered
    if decision.status != "pending" and not gets_shared_answer:
        return "unchanged" if decision.is_answered else "failed"
    if row.previous and previous and (previous.answer or row.previous.scanned.hash not in ("", scanned.hash)):
        return "changed"
    return "new"


def _replaces_answer(row: LoadedRow, previous: Decision | None, decision: Decision) -> bool:
    """Return whether the row counts toward `max_changed`."""
    if decision.is_undone:
        return False
    if row.current.scanned.source and decision.status == "skipped":
        return False  # If the guard refused, a text made from one that an earlier job withdrew would stay published.
    if previous and previous.is_undone:
        return decision.should_send
    if not (row.previous and previous and previous.usable_answer):
        return False
    last_scanned = row.previous.scanned
    has_same_request = not last_scanned.exclusion and last_scanned.hash == row.current.scanned.hash
    if has_same_request and (previous.status in ("pending", "failed") or previous.flag):
        return False  # An earlier run already passed the guard with this request.
    return decision.should_send or row.was_only_previewed or row.joins_shared_request or decision.usable_answer is None


def _changes_journal(row: LoadedRow) -> bool:
    """Return whether committing the plan would change what the journal holds for the row."""
    if row.previous is None:
        return bool(row.current.scanned.key)
    if row.new_verdicts or row.joins_shared_request or row.was_only_previewed:
        return True
    return row.previous.scanned != row.current.scanned
