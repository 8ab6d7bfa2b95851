"""`cancel`: end the open batches, and collect the answers that they have so far."""

from dataclasses import replace

from bulkgen.commands.run import Runner, add_exit_status
from bulkgen.commands.status import summarize, summarize_all_runs
from bulkgen.commands.support.advice import suggest_next_step
from bulkgen.commands.support.files import validate_locations
from bulkgen.commands.support.rewrite import rewrite_output
from bulkgen.commands.support.run_records import close_run
from bulkgen.commands.support.session import Session
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.plan.prepare import CancelOptions
from bulkgen.providers.endpoints import Credentials, endpoint_configs, load_credentials
from bulkgen.records import UsageTotals
from bulkgen.results import Summary
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import count_rows
from bulkgen.state.ledger import close_killed_runs
from bulkgen.state.writer import flag_unwritten_changes

UNVALIDATED_ANSWERS = (
    "Some answers still have to be validated against the schema or the check function. The next run does that."
)


def cancel_batches(session: Session, config: JobConfig, *, forget: bool) -> Summary:
    """Cancel the open batches. With `forget`, give up those that the provider does not know."""
    observer = session.context.observer
    if not BatchStore(session.journal).open_batches():
        observer.warn("No batch is open.")
        return summarize_all_runs(session, count_rows(session.journal))
    credentials = [load_credentials(endpoint) for endpoint in endpoint_configs(config)]
    cancel = CancelOptions(forget)
    try:
        # If the target is the output itself, a plan would read it as the input of a new job.
        validate_locations(config)
        return Runner(session, config, credentials, "cancel").run(cancel=cancel)
    except JobError as error:
        observer.warn(f"{error} {UNVALIDATED_ANSWERS}")
    return cancel_without_plan(session, config, credentials[0], cancel)


def cancel_without_plan(
    session: Session, config: JobConfig, credentials: Credentials, cancel: CancelOptions
) -> Summary:
    """Cancel the batches of a job that cannot be planned, for example because its input is gone."""
    from bulkgen.send.batch.runner import collect_ended_batches  # aiohttp is slow to load

    journal = session.journal
    context = session.context
    run = journal.start_run("cancel", credentials.profile.name, context.clock.wall())
    stop = collect_ended_batches(config, credentials, journal, run, context, cancel)
    # Nothing has saved the run's totals, so they are added up from the ledger as they are after a kill.
    close_killed_runs(journal)
    run = journal.runs()[-1]

    counts = count_rows(journal)
    summary = add_exit_status(summarize(session, run.totals or UsageTotals(), counts), stop, None, context)
    run.stopped = summary.stopped
    run.seconds = summary.seconds
    close_run(journal, run, summary.exit_code, summary.stop_message, context.clock.wall())
    if session.manifest:
        flag_unwritten_changes(journal)
        rewrite_output(session, mark_clean=False)
    if summary.stopped:
        return summary
    return replace(summary, next_step=suggest_next_step(session, counts))
