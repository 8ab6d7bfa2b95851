"""Make one budget cover all the steps of a job, although each has its own ledger."""

from bulkgen.commands.steps.session import StepSessions
from bulkgen.records import UsageTotals
from bulkgen.runtime import OtherSteps
from bulkgen.send.spend_dates import total_with_corrected_days
from bulkgen.state.batches import BatchStore
from bulkgen.state.ledger import usage_by_run


def share_budget(sessions: StepSessions, name: str) -> None:
    """Tell a step that is about to send what the other steps have spent, and what their open batches have reserved."""
    assert sessions.config
    now = sessions.context.clock.wall()
    spent = UsageTotals()
    reserved_usd = 0.0
    reserved_tokens = 0
    for other_name, session in sessions.steps.items():
        if other_name == name:
            continue
        runs = usage_by_run(session.journal)
        if sessions.config.costs.budget_per == "run":
            this_run = (totals for run, totals in runs if run.number >= session.journal.min_run_number)
            spent = spent.plus(UsageTotals.total(this_run))
        else:
            spent = spent.plus(total_with_corrected_days(runs, now))
        usd, tokens = BatchStore(session.journal).total_reserved()
        reserved_usd += usd
        reserved_tokens += tokens
    sessions.steps[name].context.other_steps = OtherSteps(spent, reserved_usd, reserved_tokens)
