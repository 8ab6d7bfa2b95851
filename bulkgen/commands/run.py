"""`run` and `retry`: send what is missing or asked for, and write the output."""

import uuid
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from bulkgen.commands.advice import Advice, advise
from bulkgen.commands.conclusion import conclude, recording_errors
from bulkgen.commands.sending import access_for, end_run, send_queued
from bulkgen.commands.session import Session, writing
from bulkgen.commands.status import endpoint_lines, summarise
from bulkgen.errors import BulkgenError, JobError, LockedError, suggest
from bulkgen.events import StoppedEarlyError, Supervisor
from bulkgen.job.settings import Job
from bulkgen.job.values import Share
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.ledger import close_killed_runs
from bulkgen.money.books import Books
from bulkgen.plan.brief import Brief, Cancel, Retry, briefing
from bulkgen.plan.guard import objection
from bulkgen.plan.preflight import check_job, require_bounded_batches
from bulkgen.plan.shortcuts import Fingerprint
from bulkgen.plan.survey import Survey, surveying
from bulkgen.plan.tally import Tally, tally
from bulkgen.send import stops
from bulkgen.send.sent import Sent
from bulkgen.send.upkeep import Upkeep
from bulkgen.sites import Access
from bulkgen.storage.place import is_remote
from bulkgen.summary import EXIT_BY_STOP, EXIT_FAILED_ROWS, Stop, Summary
from bulkgen.text import count_of


class Finished(NamedTuple):
    summary: Summary
    advice: Advice


def run_job(job: Job, supervisor: Supervisor, retry: Retry | None = None) -> Finished:
    with recording_errors(lambda: job, "retry" if retry else "run", supervisor.clock):
        access = access_for(job)
        with writing(job, supervisor) as session:
            try:
                return run_in(session, job, access, supervisor, retry)
            except JobError:
                collect_anyway(session.journal, job, access, supervisor, "retry" if retry else "run")
                raise


def collect_anyway(journal: Journal, job: Job, access: list[Access], supervisor: Supervisor, command: str) -> None:
    """A provider keeps results only for a while, so a night that is refused still fetches them."""
    if BatchBook(journal).open():
        from bulkgen.send.batch.errands import collect_ended  # aiohttp is slow to load

        close_killed_runs(journal)
        run = journal.start_run(command, access[0].profile.name, supervisor.clock.wall())
        collect_ended(job, access[0], journal, run, supervisor)


def run_in(
    session: Session,
    job: Job,
    access: list[Access],
    supervisor: Supervisor,
    retry: Retry | None,
    cancel: Cancel | None = None,
) -> Finished:
    journal, clock, counted = session.journal, supervisor.clock, None
    try:
        with briefing(job, journal, supervisor.interrupts.raise_if_any, retry, cancel) as brief:
            run = _Run(session, brief, access, supervisor)
            sent, counted = run.carry_out(), run.counted
    except StoppedEarlyError as early:
        stopped = journal.start_run(_command_of(retry, cancel), None, clock.wall() - supervisor.elapsed_s())
        sent = end_run(journal, stopped, Sent(Books(), Stop(early.reason, str(early))), clock.wall())
    counted = counted or tally(journal)
    summary = concluded(summarise(session, sent.books, counted), sent, None if cancel else job.max_failed, supervisor)
    summary = replace(
        summary, endpoints=endpoint_lines([each["name"] for each in job.endpoints], sent.books, sent.retired or {})
    )
    failed = f"{count_of(summary.failed, 'row')} failed." if summary.exit_code == EXIT_FAILED_ROWS else None
    conclude(journal, journal.runs()[-1], summary.exit_code, summary.stop_message or failed, clock.wall())
    # A retry's own flags are for the retry alone.
    return Finished(
        summary, advise(journal, counted, session.invocation if retry or cancel else job.invocation, clock.wall())
    )


def _command_of(retry: Retry | None, cancel: Cancel | None) -> str:
    return "cancel" if cancel else "retry" if retry else "run"


def concluded(summary: Summary, sent: Sent, max_failed: Share | None, supervisor: Supervisor) -> Summary:
    summary = replace(summary, seconds=round(supervisor.elapsed_s(), 3), pace=sent.pace or {})
    if stop := stops.SIGNAL if supervisor.interrupts.count else sent.stop:
        code = supervisor.interrupts.exit_code if stop.reason == "signal" else EXIT_BY_STOP[stop.reason]
        return replace(summary, stopped=stop.reason, stop_message=stop.message, exit_code=code)
    is_too_many = max_failed is not None and summary.failed > max_failed.of(summary.rows)
    return replace(summary, exit_code=EXIT_FAILED_ROWS) if is_too_many else summary


class _Run:
    def __init__(self, session: Session, brief: Brief, access: list[Access], supervisor: Supervisor) -> None:
        self._session, self._journal, self._brief = session, session.journal, brief
        self._access, self._supervisor = access, supervisor
        self._fingerprint = Fingerprint(brief, session.journal.memory())
        self.counted: Tally | None = None

    def carry_out(self) -> Sent:
        brief, journal, fingerprint = self._brief, self._journal, self._fingerprint
        is_as_published = fingerprint.has_same_source and self._session.is_intact
        if is_as_published and fingerprint.tells_all and not brief.retry:
            check_job(brief, journal.memory().scanned, self._supervisor.observer)
            return self._leave_as_it_is()
        with surveying(
            brief, fingerprint, journal, self._supervisor.heed_stops, renders_all=bool(brief.retry)
        ) as survey:
            source = fingerprint.source_as_scanned()
            self._vet(survey)
            if is_as_published and source and not (survey.counts.to_send or survey.counts.differing):
                return self._leave_as_it_is()
            sent = self._send_and_publish(survey)
        self.counted = tally(journal)
        if not (self.counted.owed or BatchBook(journal).all()):
            with journal.remembering() as memory:
                memory.published_source = source
        return sent

    def _vet(self, survey: Survey) -> None:
        observer, retry, codes = self._supervisor.observer, self._brief.retry, survey.counts.codes
        check_job(self._brief, survey.scanned, observer)
        require_bounded_batches(survey)
        for code in sorted(retry.codes - codes if retry else ()):
            observer.warn(f'No row to send failed as "{code}". {suggest(code, codes)}')
        for row_id in survey.counts.edited_ids:
            observer.warn(f"Row {row_id} has an editor's text, which no run replaces. Reject it to have a new one.")
        if problem := objection(survey, self._journal, self._session.published):
            raise JobError(problem)
        self._supervisor.interrupts.raise_if_any()

    def _start(self) -> Run:
        command, now = _command_of(self._brief.retry, self._brief.cancel), self._supervisor.clock.wall()
        with self._journal.remembering() as memory:
            if command == "run":
                memory.last_run.invocation = self._brief.job.invocation
            return self._journal.start_run(command, self._access[0].profile.name, now)

    def _leave_as_it_is(self) -> Sent:
        self._session.place.touch()
        return end_run(self._journal, self._start(), Sent(Books()), self._supervisor.clock.wall())

    def _send_and_publish(self, survey: Survey) -> Sent:
        session, run = self._session, self._adopt(survey)
        upkeep = Upkeep(self._brief.job, survey.edition(run.number), session.place, session.published, self._supervisor)
        try:
            sent = send_queued(
                survey,
                self._journal,
                run,
                self._access,
                self._supervisor,
                upkeep,
                survey.counts.to_send + survey.counts.in_batches,
            )
        except Exception as error:
            # The journal may not outlive this container, so what was paid for is saved before the error ends the run.
            may_upload = is_remote(session.files.output) and not isinstance(error, LockedError)
            if may_upload and (self._journal.next_attempt() > run.first_attempt or self._brief.job.batch):
                with suppress(BulkgenError):
                    upkeep.publish_patiently()
            raise
        self._journal.require_in_place()
        upkeep.publish_patiently()
        if BatchBook(self._journal).all():
            from bulkgen.send.batch.errands import delete_leftovers  # aiohttp is slow to load

            delete_leftovers(self._brief.job, self._access[0], self._journal, self._supervisor)
        return sent

    def _adopt(self, survey: Survey) -> Run:
        """In one transaction, the journal takes the surveyed rows and today's rules as its own."""
        brief, journal = self._brief, self._journal
        with journal.transaction():
            run = self._start()
            journal.keep_recipe(brief.recipe.name, brief.recipe)
            survey.steps.adopt(run, brief.recipe.name, has_rows_that_left=survey.spool.has_rows_that_left)
            survey.filled.adopt()
            with journal.remembering() as memory:
                last = memory.last_run
                if last.recipe is None:
                    last.tag = uuid.uuid4().hex
                last.columns_used, last.has_text_cells = survey.scanned.columns_used, survey.scanned.has_text_cells
                last.recipe, last.rules = brief.recipe.name, brief.rules
                last.endpoints = [each["name"] for each in brief.job.endpoints]
                last.shape = survey.scanned.shape
                last.shares_requests |= brief.job.dedupe or survey.spool.identities.has_joint_heirs()
                if last.shares_requests:
                    survey.steps.share()
                last.forced, last.kept = dict(brief.job.forced), list(brief.former)
                memory.has_unpublished_rows = True
                memory.scanned, memory.basis, memory.published_source = survey.scanned, self._fingerprint.basis, None
        return run
