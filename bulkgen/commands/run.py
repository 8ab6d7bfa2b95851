"""`run` and `retry`: send the requests that have no answer yet, and write the output.

A row takes this path:

1. `load_config` merges the job file and the options.
2. `open_session` takes the lock and opens the journal. The caller has done these two.
3. `build_plan` reads and renders the rows, loads their history, and decides what to do with each.
4. `find_refusal` may refuse the plan. Otherwise `commit_plan` stores it.
5. `send_queued` has the scheduler send the queued rows, and record and validate each reply.
6. The checkpointer writes the output, recomputing the dirty rows and copying the clean ones.
"""

from contextlib import suppress
from dataclasses import replace

from bulkgen.commands.advice import suggest_next_step
from bulkgen.commands.refused_inputs import record_refusal
from bulkgen.commands.run_records import close_run
from bulkgen.commands.sending import create_checkpointer, save_send_result, send_queued
from bulkgen.commands.session import Session
from bulkgen.commands.status import summarize, summarize_endpoints
from bulkgen.config.parsers import CountOrPercent
from bulkgen.config.settings import JobConfig
from bulkgen.errors import BulkgenError, JobError, LockedError, suggest
from bulkgen.io.storage import is_remote
from bulkgen.plan.commit import commit_plan
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.guard import find_refusal
from bulkgen.plan.planner import Plan, build_plan
from bulkgen.plan.preflight import check_job, require_bounded_batches
from bulkgen.plan.prepare import CancelOptions, PreparedJob, RetrySelection, prepare_job
from bulkgen.providers.endpoints import Credentials
from bulkgen.records import Run, UsageTotals
from bulkgen.results import EXIT_FAILED_ROWS, Summary
from bulkgen.runtime import EXIT_CODE_BY_STOP_REASON, RunContext, Stop, StoppedEarlyError
from bulkgen.send import stops
from bulkgen.send.stops import SendResult
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import RowCounts, count_rows
from bulkgen.state.ledger import close_killed_runs
from bulkgen.text import format_count


def run_job(
    session: Session, config: JobConfig, credentials: list[Credentials], retry: RetrySelection | None = None
) -> Summary:
    """Run the job, or with `retry`, send the rows that it selects again."""
    runner = Runner(session, config, credentials, retry=retry)
    try:
        return runner.run()
    except JobError:
        runner.collect_ended_batches()
        raise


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


class Runner:
    """One run of a job. `retry` narrows the rows that it sends, and with `cancel` it only ends the open batches."""

    def __init__(
        self,
        session: Session,
        config: JobConfig,
        credentials: list[Credentials],
        *,
        retry: RetrySelection | None = None,
        cancel: CancelOptions | None = None,
    ) -> None:
        self._session = session
        self._journal = session.journal
        self._context = session.context
        self._config = config
        self._credentials = credentials
        self._retry = retry
        self._cancel = cancel
        self._command = "run"
        if retry:
            self._command = "retry"
        if cancel:
            self._command = "cancel"
        # Counting decides every dirty row, so the counts are kept once they are known.
        self._row_counts: RowCounts | None = None
        self._removed_rows = 0

    def run(self) -> Summary:
        check_cancelled = self._context.interrupts.raise_if_interrupted
        try:
            with prepare_job(self._config, self._journal, check_cancelled, self._retry, self._cancel) as prepared:
                result = self._plan_and_send(prepared)
        except StoppedEarlyError as error:
            result = self._record_early_stop(Stop(error.reason, str(error)))
        return self._finish(result)

    def collect_ended_batches(self) -> None:
        """Collect the batches that have ended. A refused run does this, since providers keep results only briefly."""
        if BatchStore(self._journal).open_batches():
            from bulkgen.send.batch.runner import collect_ended_batches  # aiohttp is slow to load

            close_killed_runs(self._journal)
            credentials = self._credentials[0]
            run = self._journal.start_run(self._command, credentials.profile.name, self._context.clock.wall())
            collect_ended_batches(self._config, credentials, self._journal, run, self._context)

    def _plan_and_send(self, prepared: PreparedJob) -> SendResult:
        journal = self._journal
        fingerprint = Fingerprint(prepared, journal.state())
        is_unchanged = fingerprint.has_same_job_and_input and self._session.is_output_intact
        if is_unchanged and fingerprint.is_complete and not self._retry:
            # The last scan may describe rows that no longer need checking, so only a plan can refuse the job.
            with suppress(JobError):
                check_job(prepared, journal.state().input_summary, self._context.observer)
                return self._keep_output()

        check_cancelled = self._context.check_cancelled
        with build_plan(prepared, fingerprint, journal, check_cancelled, render_all=bool(self._retry)) as plan:
            job_and_input_fingerprint = fingerprint.verified_job_and_input_fingerprint()
            self._validate_plan(plan, fingerprint.input_digest)
            if is_unchanged and job_and_input_fingerprint and not (plan.counts.to_send or plan.counts.journal_changes):
                return self._keep_output()
            with journal.transaction():
                run = self._start_run()
                commit_plan(plan, journal, run, fingerprint)
            self._removed_rows = plan.counts.removed
            result = self._send_and_write_output(plan, run)

        self._row_counts = count_rows(journal)
        if not (self._row_counts.to_send or self._row_counts.undone or BatchStore(journal).all()):
            # Nothing is left to do, so the next run can end at once if its job and its input are the same.
            with journal.update_state() as job_state:
                job_state.job_and_input_fingerprint = job_and_input_fingerprint
        return result

    def _validate_plan(self, plan: Plan, input_digest: str) -> None:
        """Warn of likely mistakes, and raise JobError if the plan must not go ahead."""
        observer = self._context.observer
        check_job(plan.prepared, plan.input_summary, observer)
        require_bounded_batches(plan)
        if self._retry:
            for code in sorted(self._retry.codes - plan.counts.error_codes):
                observer.warn(f'No row to send failed as "{code}". {suggest(code, plan.counts.error_codes)}')
        for row_id in plan.counts.edited_ids:
            observer.warn(f"Row {row_id} has an editor's text, which no run replaces. Reject it to have a new one.")
        if refusal := find_refusal(plan, self._journal, self._session.output_path):
            record_refusal(self._journal, input_digest, refusal)
            raise JobError(refusal)
        self._context.interrupts.raise_if_interrupted()

    def _start_run(self) -> Run:
        with self._journal.update_state() as job_state:
            if self._command == "run":
                job_state.last_run.invocation = self._config.invocation
            return self._journal.start_run(self._command, self._credentials[0].profile.name, self._context.clock.wall())

    def _send_and_write_output(self, plan: Plan, run: Run) -> SendResult:
        checkpointer = create_checkpointer(self._session, plan, run)
        row_count = plan.counts.to_send + plan.counts.in_batches
        try:
            result = send_queued(self._session, plan, run, self._credentials, checkpointer, row_count)
        except Exception as error:
            # The journal of a remote output may vanish with its container, so upload what has been paid for.
            can_upload = is_remote(self._session.files.output) and not isinstance(error, LockedError)
            if can_upload and (self._journal.next_attempt_number() > run.first_attempt or self._config.batches.batch):
                with suppress(BulkgenError):
                    checkpointer.write_with_retries()
            raise
        self._journal.require_file_present()
        checkpointer.write_with_retries()
        if BatchStore(self._journal).all():
            from bulkgen.send.batch.runner import delete_batch_files  # aiohttp is slow to load

            delete_batch_files(self._config, self._credentials[0], self._journal, self._context)
        return result

    def _keep_output(self) -> SendResult:
        """Record a run that has nothing to do, and only update the output's modification time."""
        self._session.storage.touch()
        result = SendResult(UsageTotals())
        save_send_result(self._journal, self._start_run(), result, self._context.clock.wall())
        return result

    def _record_early_stop(self, stop: Stop) -> SendResult:
        now = self._context.clock.wall()
        run = self._journal.start_run(self._command, None, now - self._context.elapsed_s())
        result = SendResult(UsageTotals(), stop)
        save_send_result(self._journal, run, result, now)
        return result

    def _finish(self, result: SendResult) -> Summary:
        """Close the run in the journal, and return its summary."""
        counts = self._row_counts or count_rows(self._journal)
        endpoint_names = [endpoint["name"] for endpoint in self._config.connection.endpoints]
        summary = replace(
            summarize(self._session, result.totals, counts),
            endpoints=summarize_endpoints(endpoint_names, result.totals, result.retired or {}),
            removed=self._removed_rows,
            pace=result.rate_limits or {},
        )
        max_failed = None if self._cancel else self._config.reruns.max_failed
        summary = add_exit_status(summary, result.stop, max_failed, self._context)

        message = summary.stop_message
        if summary.exit_code == EXIT_FAILED_ROWS:
            message = f"{format_count(summary.failed, 'row')} failed."
        close_run(self._journal, self._journal.runs()[-1], summary.exit_code, message, self._context.clock.wall())
        if summary.stopped:
            return summary
        # The flags of a retry or a cancel hold for that command alone, so the suggestion repeats the last run's.
        invocation = self._config.invocation if self._command == "run" else self._session.last_invocation
        return replace(summary, next_step=suggest_next_step(self._session, counts, invocation))
