"""Make one budget cover all the steps of a job, although each has its own ledger."""

from bulkgen.commands.steps.support.former import find_former_spend
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.records import UsageTotals
from bulkgen.runtime import OtherSteps
from bulkgen.send.spend_dates import total_with_corrected_days
from bulkgen.state.batches import BatchStore
from bulkgen.state.ledger import usage_by_run


def share_budget(sessions: StepSessions, name: str) -> None:
    """Tell a step that is about to send what the other steps have spent, and what their open batches have reserved."""
    sessions.steps[name].context.other_steps = total_budget_use(sessions, without=name)


def total_budget_use(sessions: StepSessions, without: str | None = None) -> OtherSteps:
    """Return what the steps have spent and reserved. The spend of earlier runs includes steps that have left."""
    assert sessions.config
    now = sessions.context.clock.wall()
    is_per_run = sessions.config.costs.budget_per == "run"
    spent = UsageTotals() if is_per_run else UsageTotals.total(find_former_spend(sessions).totals.values())
    reserved_usd = 0.0
    reserved_tokens = 0
    for name, session in sessions.steps.items():
        if name == without:
            continue
        runs = usage_by_run(session.journal)
        if is_per_run:
            this_run = (totals for run, totals in runs if run.number >= session.journal.min_run_number)
            spent = spent.plus(UsageTotals.total(this_run))
        else:
            spent = spent.plus(total_with_corrected_days(runs, now))
        usd, tokens = BatchStore(session.journal).total_reserved()
        reserved_usd += usd
        reserved_tokens += tokens
    return OtherSteps(spent, reserved_usd, reserved_tokens)
