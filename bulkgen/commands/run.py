"""`run` and `retry`: send what is missing or asked for, and write the output."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from bulkgen.commands.sending import access_for, end_run, send_queued
from bulkgen.commands.session import Session, writing
from bulkgen.commands.status import summarise
from bulkgen.errors import BulkgenError, JobError, LockedError, suggest
from bulkgen.events import StoppedEarlyError, Supervisor
from bulkgen.job.invocation import Invocation
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Run
from bulkgen.money.books import Books
from bulkgen.plan.brief import Brief, Retry, briefing
from bulkgen.plan.guard import objection
from bulkgen.plan.preflight import check_job
from bulkgen.plan.shortcuts import Fingerprint
from bulkgen.plan.survey import Survey, surveying
from bulkgen.plan.tally import Tally, tally
from bulkgen.providers import Access
from bulkgen.send import stops
from bulkgen.send.sent import Sent
from bulkgen.send.stops import Stop
from bulkgen.send.upkeep import Upkeep
from bulkgen.storage.place import is_remote
from bulkgen.summary import EXIT_BY_STOP, EXIT_FAILED_ROWS, Summary


class Finished(NamedTuple):
    summary: Summary
    # What runs this job again. A retry's own flags are for the retry alone.
    invocation: Invocation


def run_job(job: Job, supervisor: Supervisor, retry: Retry | None = None) -> Finished:
    access = access_for(job)
    with writing(job, supervisor) as session:
        counted = None
        try:
            with briefing(job, session.journal, supervisor.interrupts.raise_if_any, retry) as brief:
                run = _Run(session, brief, access, supervisor)
                sent, counted = run.carry_out(), run.counted
        except StoppedEarlyError as early:
            sent = Sent(Books(), Stop(early.reason, str(early)))
        summary = summarise(session, sent.books, counted)
        invocation = session.invocation if retry else job.invocation
    stop = stops.SIGNAL if supervisor.interrupts.count else sent.stop
    summary = replace(summary, seconds=round(supervisor.elapsed_s(), 3), pace=sent.pace or {})
    if stop:
        summary = replace(summary, stopped=stop.reason, stop_message=stop.message, exit_code=EXIT_BY_STOP[stop.reason])
    elif summary.failed > job.max_failed.of(summary.rows):
        summary = replace(summary, exit_code=EXIT_FAILED_ROWS)
    return Finished(summary, invocation)


class _Run:
    def __init__(self, session: Session, brief: Brief, access: Access, supervisor: Supervisor) -> None:
        self._session, self._journal, self._brief = session, session.journal, brief
        self._access, self._supervisor = access, supervisor
        self._fingerprint = Fingerprint(brief, session.journal.memory())
        self.counted: Tally | None = None

    def carry_out(self) -> Sent:
        brief, journal, fingerprint = self._brief, self._journal, self._fingerprint
        is_as_published = fingerprint.has_same_source and self._session.is_intact
        if is_as_published and fingerprint.tells_all and not brief.retry:
            check_job(brief, journal.memory().scanned, self._access.profile, self._supervisor.observer)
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
        if not self.counted.owed:
            with journal.remembering() as memory:
                memory.published_source = source
        return sent

    def _vet(self, survey: Survey) -> None:
        observer, retry, codes = self._supervisor.observer, self._brief.retry, survey.counts.codes
        check_job(self._brief, survey.scanned, self._access.profile, observer)
        for code in sorted(retry.codes - codes if retry else ()):
            observer.warn(f'No row to send failed as "{code}". {suggest(code, codes)}')
        if problem := objection(survey, self._journal, self._session.published):
            raise JobError(problem)
        self._supervisor.interrupts.raise_if_any()

    def _start(self) -> Run:
        command, now = "retry" if self._brief.retry else "run", self._supervisor.clock.wall()
        with self._journal.remembering() as memory:
            if not self._brief.retry:
                memory.last_run.invocation = self._brief.job.invocation
            return self._journal.start_run(command, self._access.profile.name, now)

    def _leave_as_it_is(self) -> Sent:
        self._session.place.touch()
        return end_run(self._journal, self._start(), Sent(Books()), self._supervisor.clock.wall())

    def _send_and_publish(self, survey: Survey) -> Sent:
        session, run = self._session, self._adopt(survey)
        upkeep = Upkeep(survey.edition, session.place, session.published, self._supervisor)
        try:
            sent = send_queued(
                survey, self._journal, run, self._access, self._supervisor, upkeep, survey.counts.to_send
            )
        except Exception as error:
            # The journal may not outlive this container, so what was paid for is saved before the error ends the run.
            may_upload = is_remote(session.files.output) and not isinstance(error, LockedError)
            if may_upload and self._journal.next_attempt() > run.first_attempt:
                with suppress(BulkgenError):
                    upkeep.publish_patiently()
            raise
        self._journal.require_in_place()
        upkeep.publish_patiently()
        return sent

    def _adopt(self, survey: Survey) -> Run:
        """In one transaction, the journal takes the surveyed rows and today's rules as its own."""
        brief, journal = self._brief, self._journal
        with journal.transaction():
            run = self._start()
            journal.keep_recipe(brief.recipe.name, brief.recipe)
            survey.steps.adopt(run, brief.recipe.name)
            with journal.remembering() as memory:
                last = memory.last_run
                last.recipe, last.rules = brief.recipe.name, brief.rules
                last.shape = survey.scanned.shape
                last.shares_requests |= brief.job.dedupe or survey.spool.has_joint_heirs()
                if last.shares_requests:
                    survey.steps.share()
                last.forced, last.kept = dict(brief.job.forced), list(brief.former)
                memory.scanned, memory.basis, memory.published_source = survey.scanned, self._fingerprint.basis, None
        return run
