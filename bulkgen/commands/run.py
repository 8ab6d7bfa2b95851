"""`run` and `retry`: send the requests that have no answer yet, and write the output.

A row takes this path:

1. `load_config` merges the job file and the options.
2. `open_session` takes the lock and opens the journal. The caller has done these two.
3. `build_plan` reads and renders the rows, loads their history, and decides what to do with each.
4. `find_refusal` may refuse the plan. Otherwise `commit_plan` stores it.
5. `send_queued` has the scheduler send the queued rows, and record and validate each reply.
6. The checkpointer writes the output, recomputing the dirty rows and copying the clean ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.commands.status import summarize, summarize_endpoints
from bulkgen.commands.support.advice import describe_wasted_first_model, suggest_next_step
from bulkgen.commands.support.fixed_input import KeepInput
from bulkgen.commands.support.refused_inputs import record_refusal
from bulkgen.commands.support.run_records import close_run
from bulkgen.commands.support.sending import create_checkpointer, save_send_result, send_queued
from bulkgen.commands.support.session import Session
from bulkgen.config.parsers import CountOrPercent
from bulkgen.config.settings import JobConfig
from bulkgen.errors import BulkgenError, GuardError, JobError, LockedError, command_name, suggest
from bulkgen.io.storage import is_remote
from bulkgen.plan.commit import commit_plan
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.guard import find_refusal
from bulkgen.plan.input_age import require_recent_input
from bulkgen.plan.planner import Plan, PlanCounts, build_plan
from bulkgen.plan.preflight import check_job, require_bounded_batches, require_working_when
from bulkgen.plan.prepare import CancelOptions, PreparedJob, RetrySelection, prepare_job
from bulkgen.providers.endpoints import Credentials
from bulkgen.records import Run, UsageTotals
from bulkgen.results import EXIT_FAILED_ROWS, Summary
from bulkgen.runtime import EXIT_CODE_BY_STOP_REASON, Observer, RunContext, Stop, StoppedEarlyError
from bulkgen.send import stops
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.stops import SendResult
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import RowCounts, count_failed_outside_batches, count_rows
from bulkgen.state.ledger import close_killed_runs
from bulkgen.text import format_count


def run_job(
    session: Session,
    config: JobConfig,
    credentials: list[Credentials],
    retry: RetrySelection | None = None,
    keep_input: KeepInput | None = None,
) -> Summary:
    """Run the job, or with `retry`, send the rows that it selects again."""
    runner = Runner(session, config, credentials, "retry" if retry else "run")
    try:
        return runner.run(retry=retry, keep_input=keep_input)
    except JobError:
        runner.collect_ended_batches()
        raise


def check_retry(retry: RetrySelection, counts: Sequence[PlanCounts], input_name: str, observer: Observer) -> None:
    """Raise JobError for an id that none of these plans has, and warn of an error code that none has."""
    if unknown_ids := set(retry.ids).intersection(*(count.unknown_ids for count in counts)):
        raise JobError(
            f'{input_name} has no row with the id "{min(unknown_ids)}". `{command_name("status")}` lists failed rows.'
        )
    error_codes = {code for count in counts for code in count.error_codes}
    for code in sorted(retry.codes - error_codes):
        observer.warn(f'No row to send failed as "{code}". {suggest(code, error_codes)}')


def add_exit_status(
    summary: Summary, stop: Stop | None, max_failed: CountOrPercent | None, context: RunContext
) -> Summary:
    """Return the summary with its duration, its exit code and its reason for stopping."""
    summary = replace(summary, seconds=round(context.elapsed_s(), 3))
    if context.interrupts.count:
        stop = stops.SIGNAL
    if stop:
        exit_code = context.interrupts.exit_code if stop.reason == "signal" else EXIT_CODE_BY_STOP_REASON[stop.reason]
        return replace(summary, stopped=stop.reason, stop_message=stop.message, exit_code=exit_code)
    if max_failed is not None and summary.failed > max_failed.resolve(summary.rows):
        return replace(summary, exit_code=EXIT_FAILED_ROWS)
    return summary


def _require_ids_to_publish(plan: Plan) -> None:
    """Raise JobError now if a file of `[publish]` could not be written after the answers have been paid for."""
    keys = plan.prepared.config.publishing.publish.keys() & {"fill", "review"}
    if keys and not plan.input_summary.has_ids:
        raise JobError(
            f"[publish] {min(keys)} needs rows that have ids, to recognise them from one run to the next. Set id "
            "or group."
        )


class RunPlan(NamedTuple):
    """A job that has been planned, and may still be refused."""

    fingerprint: Fingerprint
    # This is None if the fingerprints alone show that there is nothing to do.
    plan: Plan | None = None
    # This is None if the input was modified while it was being read.
    verified_fingerprint: str | None = None
    # Whether the output stays as it is.
    is_up_to_date: bool = True


class Runner:
    """One run of a job or of a step. `run` is a whole run, and a job with steps calls its parts for each step.

    A runner without credentials sends nothing. It still commits its plan and writes the output.
    """

    def __init__(self, session: Session, config: JobConfig, credentials: list[Credentials], command: str) -> None:
        self._session = session
        self._journal = session.journal
        self._context = session.context
        self._config = config
        self._credentials = credentials
        self._command = command
        self._run: Run | None = None
        self.result = SendResult(UsageTotals())
        # Counting decides every dirty row, so the counts are kept once they are known.
        self._row_counts: RowCounts | None = None
        self._removed_rows = 0

    @property
    def has_started(self) -> bool:
        """Whether the journal has a record of this run."""
        return self._run is not None

    def run(
        self,
        *,
        retry: RetrySelection | None = None,
        cancel: CancelOptions | None = None,
        keep_input: KeepInput | None = None,
    ) -> Summary:
        """Plan, send and write. `retry` narrows the rows that are sent, and with `cancel` only the batches end."""
        context = self._context
        check_interrupted = context.interrupts.raise_if_interrupted
        try:
            with prepare_job(self._config, self._journal, check_interrupted, retry, cancel) as job:
                if self._command == "run":
                    require_recent_input(self._config.files, job.input_path, context)
                with self.plan(job, context.check_cancelled) as planned:
                    if retry and planned.plan:
                        check_retry(retry, [planned.plan.counts], self._config.files.input, context.observer)
                    self.check(planned)
                    if refusal := self.find_refusal(planned):
                        raise GuardError(refusal)
                    if keep_input:
                        keep_input(job.input_path, planned.fingerprint.input_digest)
                    self.execute(planned)
        except StoppedEarlyError as error:
            self.record_stop(Stop(error.reason, str(error)))
        return self.finish(None if cancel else self._config.reruns.max_failed)

    @contextmanager
    def plan(self, prepared: PreparedJob, check_cancelled: CancelCheck) -> Iterator[RunPlan]:
        """Plan the job, which changes nothing. The plan is valid until the `with` block ends."""
        journal = self._journal
        fingerprint = Fingerprint(prepared, journal.state())
        is_unchanged = fingerprint.has_same_job_and_input and self._session.is_output_intact
        if is_unchanged and fingerprint.is_complete and not prepared.retry and self._passes_on_last_scan(prepared):
            yield RunPlan(fingerprint)
            return
        with build_plan(prepared, fingerprint, journal, check_cancelled, render_all=bool(prepared.retry)) as plan:
            verified = fingerprint.verified_job_and_input_fingerprint()
            has_work = plan.counts.to_send or plan.counts.journal_changes
            yield RunPlan(fingerprint, plan, verified, is_up_to_date=bool(is_unchanged and verified and not has_work))

    def check(self, planned: RunPlan) -> None:
        """Warn of likely mistakes, and raise JobError if the plan's requests cannot be sent."""
        plan = planned.plan
        if plan is None or not self._credentials:
            return
        observer = self._context.observer
        check_job(plan.prepared, plan.input_summary, observer)
        require_bounded_batches(plan)
        require_working_when(plan)
        if self._command in ("run", "retry"):
            _require_ids_to_publish(plan)
        if plan.counts.when_error:
            observer.warn(plan.counts.when_error)
        for row_id in plan.counts.edited_ids:
            observer.warn(
                f"Row {row_id} has an editor's text, which no run replaces. To get a new answer, reject the text in a "
                "review sheet."
            )

    def find_refusal(self, planned: RunPlan) -> str | None:
        """Return the guard's reason to refuse the plan, if it has one, and remember the input that it refused."""
        refusal = planned.plan and find_refusal(planned.plan, self._journal, self._session.output_path)
        if refusal:
            record_refusal(self._journal, planned.fingerprint.input_digest, refusal)
        return refusal or None

    def execute(self, planned: RunPlan, *, held_by: Stop | None = None, may_send: bool = True) -> None:
        """Commit the plan, send its rows and write the output.

        The rows stay pending if a stop holds them back, or without `may_send`. Calling this again with a new plan
        continues the same run.
        """
        self._context.interrupts.raise_if_interrupted()
        journal = self._journal
        plan = planned.plan
        if plan is None or planned.is_up_to_date:
            # Only the output's modification time changes.
            self._session.storage.touch()
            self._save_result(self._start_run())
            return
        with journal.transaction():
            run = self._start_run()
            commit_plan(plan, journal, run, planned.fingerprint)
        self._removed_rows += plan.counts.removed
        self._row_counts = None
        self._send_and_write_output(plan, run, held_by, may_send=may_send)

        self._row_counts = count_rows(journal)
        if not (self._row_counts.to_send or self._row_counts.undone or BatchStore(journal).all()):
            # Nothing is left to do, so the next run can end at once if its job and its input are the same.
            with journal.update_state() as job_state:
                job_state.job_and_input_fingerprint = planned.verified_fingerprint

    def record_stop(self, stop: Stop | None) -> None:
        """Record that the run ends with this stop, which came while nothing was being sent."""
        if self._run is None:
            started_at = self._context.clock.wall() - self._context.elapsed_s()
            self._run = self._journal.start_run(self._command, None, started_at)
        self.result = self.result._replace(stop=stop)
        self._row_counts = None
        self._save_result(self._run)

    def finish(self, max_failed: CountOrPercent | None) -> Summary:
        """Close the run in the journal, and return its summary."""
        assert self._run
        result = self.result
        counts = self._row_counts or count_rows(self._journal)
        endpoint_names = [endpoint["name"] for endpoint in self._config.connection.endpoints]
        summary = replace(
            summarize(self._session, result.totals, counts),
            endpoints=summarize_endpoints(endpoint_names, result.totals, result.retired or {}),
            removed=self._removed_rows,
            pace=result.rate_limits or {},
        )
        summary = add_exit_status(summary, result.stop, max_failed, self._context)
        if summary.stopped == "batch" and summary.failed and max_failed is not None:
            failed = count_failed_outside_batches(self._journal)
            summary = replace(summary, also_exceeds_max_failed=failed > max_failed.resolve(summary.rows))
        if summary.requests and (warning := describe_wasted_first_model(counts)):
            self._context.observer.warn(warning)

        message = summary.stop_message
        if summary.exit_code == EXIT_FAILED_ROWS:
            message = f"{format_count(summary.failed, 'row')} failed."
        self._run.seconds = summary.seconds
        close_run(self._journal, self._run, summary.exit_code, message, self._context.clock.wall())
        if summary.stopped:
            return summary
        return replace(summary, next_step=suggest_next_step(self._session, counts))

    def collect_ended_batches(self) -> None:
        """Collect the batches that have ended. A refused run does this, since providers keep results only briefly."""
        if self._credentials and BatchStore(self._journal).open_batches():
            from bulkgen.send.batch.runner import collect_ended_batches  # aiohttp is slow to load

            close_killed_runs(self._journal)
            credentials = self._credentials[0]
            run = self._journal.start_run(self._command, credentials.profile.name, self._context.clock.wall())
            collect_ended_batches(self._config, credentials, self._journal, run, self._context)

    @property
    def _sets_flags(self) -> bool:
        """Whether later commands take this one's flags for the job's."""
        return self._command == "run" and bool(self._credentials)

    def _passes_on_last_scan(self, prepared: PreparedJob) -> bool:
        # The last scan may describe rows that no longer need checking, so only a plan can refuse the job.
        try:
            if self._credentials:
                check_job(prepared, self._journal.state().input_summary, self._context.observer)
        except JobError:
            return False
        return True

    def _start_run(self) -> Run:
        """Record the start of the run, or that it goes on."""
        if self._run:
            # After a kill, the totals must be added up from the ledger.
            self._run.totals = None
            self._run.ended_at = None
            self._run.stopped = None
            self._journal.save_run(self._run)
            return self._run
        with self._journal.update_state() as job_state:
            if self._sets_flags:
                job_state.last_run.invocation = self._config.invocation
            provider = self._credentials[0].profile.name if self._credentials else None
            self._run = self._journal.start_run(self._command, provider, self._context.clock.wall())
        return self._run

    def _save_result(self, run: Run) -> None:
        save_send_result(self._journal, run, self.result, self._context.clock.wall(), self._config.costs.budget_per)

    def _send_and_write_output(self, plan: Plan, run: Run, held_by: Stop | None, *, may_send: bool) -> None:
        checkpointer = create_checkpointer(self._session, plan, run)
        row_count = plan.counts.to_send + plan.counts.in_batches
        sends = may_send and bool(self._credentials) and held_by is None
        if sends:
            self._send(plan, run, checkpointer, row_count)
        else:
            # Another step's stop is reported for this one only if it has kept rows from being sent.
            is_affected = row_count or held_by == self.result.stop
            self.result = self.result._replace(stop=held_by if is_affected else None)
            self._save_result(run)
        self._journal.require_file_present()
        checkpointer.write_with_retries()
        if sends and BatchStore(self._journal).all():
            from bulkgen.send.batch.runner import delete_batch_files  # aiohttp is slow to load

            delete_batch_files(self._config, self._credentials[0], self._journal, self._context)

    def _send(self, plan: Plan, run: Run, checkpointer: Checkpointer, row_count: int) -> None:
        try:
            self.result = send_queued(
                self._session, plan, run, self._credentials, checkpointer, row_count, earlier=self.result
            )
        except Exception as error:
            # The journal of a remote output may vanish with its container, so upload what has been paid for.
            can_upload = is_remote(self._session.files.output) and not isinstance(error, LockedError)
            if can_upload and (self._journal.next_attempt_number() > run.first_attempt or self._config.batches.batch):
                with suppress(BulkgenError):
                    checkpointer.write_with_retries()
            raise
