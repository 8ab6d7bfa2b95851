"""`runs` for a job with steps. One command has the same number in the journal of each step that it reached."""

from collections import defaultdict
from dataclasses import replace

from bulkgen.commands.runs import list_runs
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.config.steps import name_step
from bulkgen.results import EXIT_FAILED_ROWS, RunInfo


def list_step_runs(sessions: StepSessions) -> list[RunInfo]:
    """List the runs of the selected steps, oldest first."""
    parts_by_number: dict[int, dict[str, RunInfo]] = defaultdict(dict)
    for name, session in sessions.selected.items():
        for run in list_runs(session):
            parts_by_number[run.run][name] = run
    return [_combine(parts_by_number[number]) for number in sorted(parts_by_number)]


def _combine(parts: dict[str, RunInfo]) -> RunInfo:
    """Add up one run's parts. It ended as the first of its steps with the most serious ending did."""
    runs = list(parts.values())
    name, ending = min(parts.items(), key=lambda part: _rank_ending(part[1]))
    costs = [run.cost_usd for run in runs if run.cost_usd is not None]
    is_timed = all(run.seconds is not None for run in runs)
    # An error of the whole job is recorded for every step, and one of a step already names it.
    is_shared = all(run.message == ending.message for run in runs)
    return replace(
        ending,
        command=next((run.command for run in runs if run.command != "restore"), "restore"),
        started_at=min(run.started_at for run in runs),
        # The steps of a run are closed together, so the first has lasted as long as the run.
        seconds=max(run.seconds or 0 for run in runs) if is_timed else None,
        message=name_step(name, ending.message) if ending.message and not is_shared else ending.message,
        requests=sum(run.requests for run in runs),
        cost_usd=round(sum(costs), 10) if costs else None,
        unpriced_requests=sum(run.unpriced_requests for run in runs),
        changed=sum(run.changed for run in runs),
        undone=any(run.undone for run in runs),
        steps=parts,
    )


def _rank_ending(run: RunInfo) -> int:
    """Return a lower number for a more serious ending. A run that was killed or is going on has no exit code."""
    if run.command == "restore":
        return 5
    if run.exit_code is None:
        return 0
    if run.stopped == "batch":
        return 2
    return {EXIT_FAILED_ROWS: 3, 0: 4}.get(run.exit_code, 1)
