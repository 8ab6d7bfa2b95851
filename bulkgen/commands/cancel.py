"""`cancel`: ends the open batches, and collects what they had done."""

from bulkgen.commands.advice import advise
from bulkgen.commands.conclusion import conclude, recording_errors
from bulkgen.commands.republish import republish
from bulkgen.commands.run import Finished, concluded, run_in
from bulkgen.commands.session import Session, amending
from bulkgen.commands.status import status_of, summarise
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.plan.prepare import Cancel
from bulkgen.providers.endpoints import Credentials, endpoint_configs, load_credentials
from bulkgen.records import UsageTotals
from bulkgen.runtime import RunContext
from bulkgen.send.stops import SendResult
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import count_rows
from bulkgen.state.ledger import close_killed_runs
from bulkgen.state.writer import note_amended


def cancel(config: JobConfig, context: RunContext, *, forgets: bool) -> Finished:
    with recording_errors(lambda: config, "cancel", context.clock), amending(config, context) as session:
        if not BatchStore(session.journal).open():
            context.observer.warn("No batch is open.")
            found = status_of(session)
            return Finished(found.summary, found.advice)
        credentials = list(map(load_credentials, endpoint_configs(config)))
        try:
            return run_in(session, config, credentials, context, None, Cancel(forgets))
        except JobError as error:
            context.observer.warn(f"{error} Answers that need the schema or the check are left for the next run.")
        return _without_input(session, config, credentials[0], context, Cancel(forgets))


def _without_input(
    session: Session, config: JobConfig, credentials: Credentials, context: RunContext, order: Cancel
) -> Finished:
    from bulkgen.send.batch.runner import collect_ended  # aiohttp is slow to load

    journal, clock = session.journal, context.clock
    run = journal.start_run("cancel", credentials.profile.name, clock.wall())
    stop = collect_ended(config, credentials, journal, run, context, order)
    close_killed_runs(journal)
    run, counted = journal.runs()[-1], count_rows(journal)
    summary = concluded(
        summarise(session, run.totals or UsageTotals(), counted), SendResult(UsageTotals(), stop), None, context
    )
    run.stopped = summary.stopped
    conclude(journal, run, summary.exit_code, summary.stop_message, clock.wall())
    if session.manifest:
        note_amended(journal)
        republish(session, context, may_settle=False)
    return Finished(summary, advise(journal, counted, session.invocation, clock.wall()))
