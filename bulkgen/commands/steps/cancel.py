"""`cancel` for a job with steps."""

from bulkgen.commands.cancel import UNVALIDATED_ANSWERS, cancel_without_plan
from bulkgen.commands.status import summarize, summarize_all_runs
from bulkgen.commands.steps.run import StepsRunner
from bulkgen.commands.steps.support.joined import write_joined_output
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.summary import add_ending, combine_summaries
from bulkgen.commands.steps.support.update import update_later_steps
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import JobError
from bulkgen.plan.prepare import CancelOptions
from bulkgen.providers.endpoints import endpoint_configs, load_credentials
from bulkgen.records import UsageTotals
from bulkgen.results import Summary
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import count_rows


def cancel_steps(sessions: StepSessions, *, forget: bool) -> Summary:
    """Cancel the open batches of the selected steps. With `forget`, give up those that the provider does not know."""
    config = sessions.config
    assert config
    observer = sessions.context.observer
    cancel = CancelOptions(forget)
    credentials = {}
    for name, session in sessions.selected.items():
        if BatchStore(session.journal).open_batches():
            with name_step_in_errors(name):
                credentials[name] = [load_credentials(endpoint) for endpoint in endpoint_configs(config.steps[name])]
    if credentials:
        runner = StepsRunner(sessions, credentials, cancel=cancel)
        try:
            return runner.run()
        except JobError as error:
            if runner.has_started:
                runner.clean_up(error)
                raise
            observer.warn(f"{error} {UNVALIDATED_ANSWERS}")
    else:
        observer.warn("No batch is open.")

    cancelled = {}
    for name, step_credentials in credentials.items():
        session = sessions.steps[name]
        with name_step_in_errors(name):
            cancelled[name] = cancel_without_plan(session, config.steps[name], step_credentials[0], cancel)
        session.reload_output()
    update_later_steps(sessions)
    joined_counts = write_joined_output(sessions)
    summaries = {}
    for name, session in sessions.steps.items():
        counts = count_rows(session.journal)
        if credentials:
            summaries[name] = cancelled.get(name) or summarize(session, UsageTotals(), counts)
        else:
            summaries[name] = summarize_all_runs(session, counts)
    summary = combine_summaries(sessions, summaries, joined_counts)
    return add_ending(summary, sessions) if credentials else summary
