"""The commands that send: run, retry and preview."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bulkgen.commands.session import Session, writing
from bulkgen.commands.status import summarise
from bulkgen.decide import Retry
from bulkgen.errors import BulkgenError, JobError, LockedError, suggest
from bulkgen.events import InterruptedScanError, Interrupts, Observer
from bulkgen.facts.attempt import Attempt
from bulkgen.inputs.source import format_of
from bulkgen.job.settings import Job
from bulkgen.money.books import Books
from bulkgen.plan.estimate import Estimate, estimate
from bulkgen.plan.guard import objection
from bulkgen.plan.preflight import check_job, read_key
from bulkgen.plan.survey import Survey, surveying
from bulkgen.providers import profile_for
from bulkgen.send import stops
from bulkgen.send.sender import Sending, Sent, deadline_of
from bulkgen.send.upkeep import publish_patiently
from bulkgen.storage.place import is_remote
from bulkgen.summary import EXIT_BY_STOP, Summary
from bulkgen.text import Json


@dataclass
class Previewed:
    id: str
    answer: Attempt | None
    error: str | None
    fields: Any = None


@dataclass
class Preview:
    rows: list[Previewed]
    books: Books
    stop: stops.Stop | None
    left_to_send: int
    estimate: Estimate
    exit_code: int


class Runner:
    def __init__(self, job: Job, observer: Observer, interrupts: Interrupts) -> None:
        self._job, self._observer, self._interrupts = job, observer, interrupts
        self._started, self._deadline_at = time.monotonic(), deadline_of(job.deadline)
        if not is_remote(job.input):
            format_of(Path(job.input))
        self._profile = profile_for(job)
        self._key = read_key(self._profile)
        self._overrides: Json | None = None
        # What runs this job again. A retry's own flags are for the retry alone.
        self.invocation = job.invocation

    def run(self, retry: Retry | None = None) -> Summary:
        with writing(self._job, self._observer, self._interrupts) as session:
            try:
                with self._surveyed(session, retry) as survey:
                    sent = self._carry_out(session, survey, "retry" if retry else "run")
            except InterruptedScanError:
                sent = Sent(Books())
            summary = summarise(session, sent.books)
            if retry:
                self.invocation = session.invocation
        stop = stops.SIGNAL if self._interrupts.count else sent.stop
        too_many = summary.failed > self._job.max_failed.of(summary.rows)
        return replace(
            summary,
            stopped=stop and stop.reason,
            stop_message=stop and stop.message,
            exit_code=EXIT_BY_STOP[stop.reason] if stop else 3 * too_many,
            seconds=round(time.monotonic() - self._started, 3),
            pace=sent.pace,
        )

    def _carry_out(self, session: Session, survey: Survey, command: str) -> Sent:
        if problem := objection(survey, session):
            raise JobError(problem)
        if command == "run":
            session.journal.remember("invocation", survey.job.invocation)
        if _is_up_to_date(session, survey):
            session.place.touch()
            return self._send(session, survey, command, 0)
        journal = session.journal
        with journal.transaction():
            self._register(session, survey, only_sent=False)
            survey.spool.adopt(survey.recipe.name)
            journal.remember("forced", survey.job.forced)
            journal.remember("kept", survey.kept)
        first_attempt = journal.next_attempt()
        try:
            sent = self._send(session, survey, command, survey.counts.to_send)
        except Exception as error:
            # The journal may not outlive this container, so what was paid for is saved before the error ends the run.
            may_upload = is_remote(session.output) and not isinstance(error, LockedError)
            if may_upload and journal.next_attempt() > first_attempt:
                with suppress(BulkgenError):
                    publish_patiently(survey, session.place, self._observer, self._interrupts)
            raise
        publish_patiently(survey, session.place, self._observer, self._interrupts)
        journal.remember("up_to_date", [survey.fingerprint, journal.recall("publication")])
        return sent

    def preview(self, count: int) -> Preview:
        with writing(self._job, self._observer, self._interrupts) as session, self._surveyed(session, None) as survey:
            spool, journal = survey.spool, session.journal
            positions = spool.spread(count)
            with journal.transaction():
                queued = spool.send_only(positions)
                self._register(session, survey, only_sent=True)
            sent = self._send(session, survey, "preview", queued)
            rows = []
            for row_id, number, code, message in map(spool.result_at, positions):
                answer = journal.attempt(number) if number else None
                fields = survey.kit.schema.find(answer.text or "")[1] if answer and survey.kit.schema else None
                rows.append(Previewed(row_id, answer, None if answer or not code else f"{code}: {message}", fields))
            left = max(0, survey.counts.to_send - (0 if sent.stop else queued))
            exit_code = EXIT_BY_STOP[sent.stop.reason] if sent.stop else 3 * any(row.error for row in rows)
            return Preview(rows, sent.books, sent.stop, left, estimate(survey, journal, left), exit_code)

    @contextmanager
    def _surveyed(self, session: Session, retry: Retry | None) -> Iterator[Survey]:
        job = self._job
        if retry:
            # Rows keep the identity that the last run's flags gave them. Ours only shape what is sent.
            last = session.journal.recall("forced")
            self._overrides, job = dict(job.forced), replace(job, forced=job.forced if last is None else last)
        with surveying(job, session.journal, self._interrupts, retry) as survey:
            check_job(survey, self._profile, self._observer, self._overrides or {})
            for code in sorted(retry.codes - survey.counts.codes if retry else ()):
                self._observer.warn(f'No row to send failed as "{code}". {suggest(code, survey.counts.codes)}')
            yield survey

    def _register(self, session: Session, survey: Survey, *, only_sent: bool) -> None:
        session.journal.remember("up_to_date", None)
        session.journal.keep_recipe(survey.recipe.name, survey.recipe)
        survey.spool.register(survey.recipe.name, only_sent=only_sent)

    def _send(self, session: Session, survey: Survey, command: str, rows: int) -> Sent:
        journal = session.journal
        run = journal.start_run(command, self._profile.name, time.time())
        sent = Sent(Books())
        if rows:
            context = (self._profile, self._key, self._observer, self._interrupts, self._deadline_at)
            sent = Sending(survey, journal, session.place, run, *context, rows, self._overrides).send()
        run.ended_at, run.books = time.time(), sent.books
        run.stopped, run.stop_message = sent.stop or (None, None)
        journal.save_run(run)
        return sent


def _is_up_to_date(session: Session, survey: Survey) -> bool:
    """Whether writing the output again would give the same rows."""
    counts, manifest = survey.counts, session.manifest
    if manifest is None or counts.to_send or counts.differing or counts.removed:
        return False
    return bool(session.journal.recall("up_to_date") == [survey.fingerprint, manifest.publication])
