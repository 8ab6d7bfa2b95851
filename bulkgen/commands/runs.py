"""`runs`: how each run went."""

from dataclasses import dataclass
from datetime import UTC, datetime

from bulkgen.commands.session import Session, reading
from bulkgen.runtime import EXIT_BY_STOP, Observer
from bulkgen.state.ledger import spending
from bulkgen.state.output_rows import changed_rows

CUT_OFF = "It was killed, or its machine went down."


@dataclass
class RunLine:
    run: int
    # run, retry, cancel, preview, or restore for what was taken over from an output.
    command: str
    started_at: datetime
    seconds: float | None
    exit_code: int | None
    stopped: str | None
    message: str | None
    requests: int
    cost_usd: float | None
    unpriced_requests: int
    changed: int
    undone: bool

    @property
    def went_wrong(self) -> bool:
        return bool(self.exit_code or self.message)


def list_runs(where: str, observer: Observer) -> list[RunLine]:
    with reading(where, observer) as session:
        return run_lines(session)


def run_lines(session: Session) -> list[RunLine]:
    """Oldest first."""
    changed, runs = changed_rows(session.journal), spending(session.journal, live=session.running)
    lines = []
    for run, totals in runs:
        is_going = session.running and run is runs[-1][0]
        is_cut_off = (run.is_open or run.ended_at is None) and not is_going
        lines.append(
            RunLine(
                run=run.number,
                command=run.command,
                started_at=datetime.fromtimestamp(int(run.started_at), UTC),
                seconds=None if run.ended_at is None else round(run.ended_at - run.started_at, 3),
                exit_code=EXIT_BY_STOP.get(run.stopped or "")
                if run.exit_code is None and not run.is_open
                else run.exit_code,
                stopped=run.stopped,
                message=CUT_OFF if is_cut_off else run.stop_message,
                requests=totals.requests,
                cost_usd=totals.rounded_cost,
                unpriced_requests=totals.unpriced,
                changed=changed.get(run.number, 0),
                undone=run.is_undone,
            )
        )
    return lines


def last_of(lines: list[RunLine]) -> RunLine | None:
    """The last that was meant to write the output."""
    return next((line for line in reversed(lines) if line.command in ("run", "retry", "cancel")), None)
