"""`run` and `retry`: send what is missing or asked for, and write the output."""

import uuid
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from bulkgen.commands.advice import Advice, advise
from bulkgen.commands.conclusion import conclude, recording_errors
from bulkgen.commands.sending import credentials_for, end_run, send_queued
from bulkgen.commands.session import Session, writing
from bulkgen.commands.status import endpoint_lines, summarise
from bulkgen.config.parsers import Share
from bulkgen.config.settings import JobConfig
from bulkgen.errors import BulkgenError, JobError, LockedError, suggest
from bulkgen.io.storage import is_remote
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.guard import check_guard
from bulkgen.plan.planner import Plan, build_plan
from bulkgen.plan.preflight import check_job, require_bounded_batches
from bulkgen.plan.prepare import Cancel, PreparedJob, Retry, prepare_job
from bulkgen.providers.endpoints import Credentials
from bulkgen.records import Run, UsageTotals
from bulkgen.results import EXIT_FAILED_ROWS, Summary
from bulkgen.runtime import EXIT_BY_STOP, RunContext, Stop, StoppedEarlyError
from bulkgen.send import stops
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.stops import SendResult
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import RowCounts, count_rows
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import close_killed_runs
from bulkgen.text import count_of


class Finished(NamedTuple):
    summary: Summary
    advice: Advice


def run_job(config: JobConfig, context: RunContext, retry: Retry | None = None) -> Finished:
    with recording_errors(lambda: config, "retry" if retry else "run", context.clock):
        credentials = credentials_for(config)
        with writing(config, context) as session:
            try:
                return run_in(session, config, credentials, context, retry)
            except JobError:
                collect_anyway(session.journal, config, credentials, context, "retry" if retry else "run")
                raise


def collect_anyway(
    journal: Journal, config: JobConfig, credentials: list[Credentials], context: RunContext, command: str
) -> None:
    """A provider keeps results only for a while, so a night that is refused still fetches them."""
    if BatchStore(journal).open():
        from bulkgen.send.batch.runner import collect_ended  # aiohttp is slow to load

        close_killed_runs(journal)
        run = journal.start_run(command, credentials[0].profile.name, context.clock.wall())
        collect_ended(config, credentials[0], journal, run, context)


def run_in(
    session: Session,
    config: JobConfig,
    credentials: list[Credentials],
    context: RunContext,
    retry: Retry | None,
    cancel: Cancel | None = None,
) -> Finished:
    journal, clock, counted = session.journal, context.clock, None
    try:
        with prepare_job(config, journal, context.interrupts.raise_if_any, retry, cancel) as prepared:
            run = _Run(session, prepared, credentials, context)
            sent, counted = run.carry_out(), run.counted
    except StoppedEarlyError as early:
        stopped = journal.start_run(_command_of(retry, cancel), None, clock.wall() - context.elapsed_s())
        sent = end_run(journal, stopped, SendResult(UsageTotals(), Stop(early.reason, str(early))), clock.wall())
    counted = counted or count_rows(journal)
    summary = concluded(
        summarise(session, sent.totals, counted), sent, None if cancel else config.reruns.max_failed, context
    )
    summary = replace(
        summary,
        endpoints=endpoint_lines(
            [each["name"] for each in config.connection.endpoints], sent.totals, sent.retired or {}
        ),
    )
    failed = f"{count_of(summary.failed, 'row')} failed." if summary.exit_code == EXIT_FAILED_ROWS else None
    conclude(journal, journal.runs()[-1], summary.exit_code, summary.stop_message or failed, clock.wall())
    # A retry's own flags are for the retry alone.
    return Finished(
        summary, advise(journal, counted, session.invocation if retry or cancel else config.invocation, clock.wall())
    )


def _command_of(retry: Retry | None, cancel: Cancel | None) -> str:
    return "cancel" if cancel else "retry" if retry else "run"


def concluded(summary: Summary, sent: SendResult, max_failed: Share | None, context: RunContext) -> Summary:
    summary = replace(summary, seconds=round(context.elapsed_s(), 3), pace=sent.pace or {})
    if stop := stops.SIGNAL if context.interrupts.count else sent.stop:
        code = context.interrupts.exit_code if stop.reason == "signal" else EXIT_BY_STOP[stop.reason]
        return replace(summary, stopped=stop.reason, stop_message=stop.message, exit_code=code)
    is_too_many = max_failed is not None and summary.failed > max_failed.of(summary.rows)
    return replace(summary, exit_code=EXIT_FAILED_ROWS) if is_too_many else summary


class _Run:
    def __init__(
        self, session: Session, prepared: PreparedJob, credentials: list[Credentials], context: RunContext
    ) -> None:
        self._session, self._journal, self._prepared = session, session.journal, prepared
        self._credentials, self._context = credentials, context
        self._fingerprint = Fingerprint(prepared, session.journal.state())
        self.counted: RowCounts | None = None

    def carry_out(self) -> SendResult:
        prepared, journal, fingerprint = self._prepared, self._journal, self._fingerprint
        is_as_published = fingerprint.has_same_source and self._session.is_intact
        if is_as_published and fingerprint.tells_all and not prepared.retry:
            check_job(prepared, journal.state().input_summary, self._context.observer)
            return self._leave_as_it_is()
        with build_plan(
            prepared, fingerprint, journal, self._context.check_cancelled, renders_all=bool(prepared.retry)
        ) as plan:
            source = fingerprint.source_as_scanned()
            self._vet(plan)
            if is_as_published and source and not (plan.counts.to_send or plan.counts.differing):
                return self._leave_as_it_is()
            sent = self._send_and_publish(plan)
        self.counted = count_rows(journal)
        if not (self.counted.owed or BatchStore(journal).all()):
            with journal.update_state() as job_state:
                job_state.published_source = source
        return sent

    def _vet(self, plan: Plan) -> None:
        observer, retry, codes = self._context.observer, self._prepared.retry, plan.counts.codes
        check_job(self._prepared, plan.input_summary, observer)
        require_bounded_batches(plan)
        for code in sorted(retry.codes - codes if retry else ()):
            observer.warn(f'No row to send failed as "{code}". {suggest(code, codes)}')
        for row_id in plan.counts.edited_ids:
            observer.warn(f"Row {row_id} has an editor's text, which no run replaces. Reject it to have a new one.")
        if problem := check_guard(plan, self._journal, self._session.output_path):
            raise JobError(problem)
        self._context.interrupts.raise_if_any()

    def _start(self) -> Run:
        command, now = _command_of(self._prepared.retry, self._prepared.cancel), self._context.clock.wall()
        with self._journal.update_state() as job_state:
            if command == "run":
                job_state.last_run.invocation = self._prepared.config.invocation
            return self._journal.start_run(command, self._credentials[0].profile.name, now)

    def _leave_as_it_is(self) -> SendResult:
        self._session.storage.touch()
        return end_run(self._journal, self._start(), SendResult(UsageTotals()), self._context.clock.wall())

    def _send_and_publish(self, plan: Plan) -> SendResult:
        session, run = self._session, self._adopt(plan)
        checkpointer = Checkpointer(
            self._prepared.config, plan.output_spec(run.number), session.storage, session.output_path, self._context
        )
        try:
            sent = send_queued(
                plan,
                self._journal,
                run,
                self._credentials,
                self._context,
                checkpointer,
                plan.counts.to_send + plan.counts.in_batches,
            )
        except Exception as error:
            # The journal may not outlive this container, so what was paid for is saved before the error ends the run.
            may_upload = is_remote(session.files.output) and not isinstance(error, LockedError)
            if may_upload and (self._journal.next_attempt() > run.first_attempt or self._prepared.config.batches.batch):
                with suppress(BulkgenError):
                    checkpointer.publish_patiently()
            raise
        self._journal.require_in_place()
        checkpointer.publish_patiently()
        if BatchStore(self._journal).all():
            from bulkgen.send.batch.runner import delete_leftovers  # aiohttp is slow to load

            delete_leftovers(self._prepared.config, self._credentials[0], self._journal, self._context)
        return sent

    def _adopt(self, plan: Plan) -> Run:
        """In one transaction, the journal takes the surveyed rows and today's rules as its own."""
        prepared, journal = self._prepared, self._journal
        with journal.transaction():
            run = self._start()
            journal.save_request_template(prepared.request_template.name, prepared.request_template)
            plan.table.adopt(run, prepared.request_template.name, has_rows_that_left=plan.staging.has_rows_that_left)
            plan.filled.adopt()
            with journal.update_state() as job_state:
                last = job_state.last_run
                if last.request_template is None:
                    last.tag = uuid.uuid4().hex
                last.columns_used, last.has_text_cells = (
                    plan.input_summary.columns_used,
                    plan.input_summary.has_text_cells,
                )
                last.request_template, last.rules = prepared.request_template.name, prepared.rules
                last.endpoints = [each["name"] for each in prepared.config.connection.endpoints]
                last.shape = plan.input_summary.shape
                last.shares_requests |= prepared.config.costs.dedupe or plan.staging.identities.has_joint_heirs()
                if last.shares_requests:
                    plan.table.share()
                last.forced, last.kept = dict(prepared.config.prompts.forced), list(prepared.former)
                job_state.has_unpublished_rows = True
                job_state.input_summary, job_state.job_fingerprint, job_state.published_source = (
                    plan.input_summary,
                    self._fingerprint.job_fingerprint,
                    None,
                )
        return run
