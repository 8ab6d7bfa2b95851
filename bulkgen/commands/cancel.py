"""`cancel`: ends the open batches, and collects what they had done."""

from bulkgen.commands.advice import advise
from bulkgen.commands.conclusion import conclude, recording_errors
from bulkgen.commands.republish import republish
from bulkgen.commands.run import Finished, concluded, run_in
from bulkgen.commands.session import Session, amending
from bulkgen.commands.status import status_of, summarise
from bulkgen.errors import JobError
from bulkgen.events import Supervisor
from bulkgen.job.settings import Job
from bulkgen.journal.amendments import note_amended
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.ledger import close_killed_runs
from bulkgen.money.books import Books
from bulkgen.plan.brief import Cancel
from bulkgen.plan.tally import tally
from bulkgen.send.sent import Sent
from bulkgen.sites import Access, access_to, sites_of


def cancel(job: Job, supervisor: Supervisor, *, forgets: bool) -> Finished:
    with recording_errors(lambda: job, "cancel", supervisor.clock), amending(job, supervisor) as session:
        if not BatchBook(session.journal).open():
            supervisor.observer.warn("No batch is open.")
            found = status_of(session)
            return Finished(found.summary, found.advice)
        access = list(map(access_to, sites_of(job)))
        try:
            return run_in(session, job, access, supervisor, None, Cancel(forgets))
        except JobError as error:
            supervisor.observer.warn(f"{error} Answers that need the schema or the check are left for the next run.")
        return _without_input(session, job, access[0], supervisor, Cancel(forgets))


def _without_input(session: Session, job: Job, access: Access, supervisor: Supervisor, order: Cancel) -> Finished:
    from bulkgen.send.batch.errands import collect_ended  # aiohttp is slow to load

    journal, clock = session.journal, supervisor.clock
    run = journal.start_run("cancel", access.profile.name, clock.wall())
    stop = collect_ended(job, access, journal, run, supervisor, order)
    close_killed_runs(journal)
    run, counted = journal.runs()[-1], tally(journal)
    summary = concluded(summarise(session, run.books or Books(), counted), Sent(Books(), stop), None, supervisor)
    run.stopped = summary.stopped
    conclude(journal, run, summary.exit_code, summary.stop_message, clock.wall())
    if session.manifest:
        note_amended(journal)
        republish(session, supervisor, may_settle=False)
    return Finished(summary, advise(journal, counted, session.invocation, clock.wall()))
