"""`runs`: list how each run ended and what it cost."""

from datetime import UTC, datetime

from bulkgen.commands.support.session import Session
from bulkgen.records import Run, UsageTotals
from bulkgen.results import RunInfo
from bulkgen.runtime import EXIT_CODE_BY_STOP_REASON
from bulkgen.state.ledger import usage_by_run
from bulkgen.state.output_rows import count_changed_rows

KILLED_MESSAGE = "The run was killed, or its machine went down."


def list_runs(session: Session) -> list[RunInfo]:
    """List the runs, oldest first."""
    changed = count_changed_rows(session.journal)
    runs = usage_by_run(session.journal, live=session.is_running)
    active_run = runs[-1][0] if runs and session.is_running else None
    return [_describe_run(run, totals, changed.get(run.number, 0), is_active=run is active_run) for run, totals in runs]


def find_last_run(runs: list[RunInfo]) -> RunInfo | None:
    """Return the last of the runs that were meant to write the output."""
    return next((run for run in reversed(runs) if run.command in ("run", "retry", "cancel")), None)


def _describe_run(run: Run, totals: UsageTotals, changed: int, *, is_active: bool) -> RunInfo:
    was_killed = (run.is_open or run.ended_at is None) and not is_active
    exit_code = run.exit_code
    if exit_code is None and not run.is_open:
        # Format 1 did not store exit codes, but it did store the reason for a stop.
        exit_code = EXIT_CODE_BY_STOP_REASON.get(run.stopped or "")
    return RunInfo(
        run=run.number,
        command=run.command,
        started_at=datetime.fromtimestamp(int(run.started_at), UTC),
        seconds=None if run.ended_at is None else run.seconds or round(run.ended_at - run.started_at, 3),
        exit_code=exit_code,
        stopped=run.stopped,
        message=KILLED_MESSAGE if was_killed else run.stop_message,
        requests=totals.requests,
        cost_usd=totals.rounded_cost,
        unpriced_requests=totals.unpriced,
        changed=changed,
        undone=run.is_undone,
    )
