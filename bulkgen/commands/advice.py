"""The commands that would mend what is left, and what must come before them."""

import shlex
from datetime import UTC, datetime
from typing import NamedTuple

from bulkgen.config.invocation import shell_command
from bulkgen.plan.guard import ALWAYS_ALLOWED
from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import DUPLICATE, INVALID, Invocation, Run
from bulkgen.state.counts import RowCounts
from bulkgen.state.journal import Journal

MAX_CODES = 20
# Only what is written is paid for, so the room that is suggested for cut-off answers is generous.
MORE_ROOM, LEAST_ROOM = 4, 1000


class Mend(NamedTuple):
    first: str
    invocation: Invocation
    verb: str
    flags: tuple[str, ...] = ()

    def command(self, typed_in: str | None = None) -> str:
        return shell_command(self.invocation, self.verb, *self.flags, typed_in=typed_in)


class Advice(NamedTuple):
    # For the commonest error codes.
    by_code: dict[str, Mend]
    for_pending: Mend


def advise(journal: Journal, counted: RowCounts, invocation: Invocation, now: float) -> Advice:
    last = next((run for run in reversed(journal.runs()) if run.command in ("run", "retry")), None)
    first, by_code = _before_any(last, now) if last else "", {}
    for code, _ in counted.errors.most_common(MAX_CODES):
        if code in (INVALID, DUPLICATE):
            by_code[code] = Mend("Mend those rows of the input, then: ", invocation, "run")
        else:
            room = [f"--max-tokens {_room_for_cut_off(journal, counted)}"] if code == TRUNCATED.code else []
            by_code[code] = Mend(first, invocation, "retry", (f"--code {shlex.quote(code)}", *room))
    if counted.undone and not first:
        first = "An undo left rows pending. Mend what was wrong, then: "
    return Advice(
        by_code, Mend(first, invocation, "run", ("--on-change redo",) if counted.undone > ALWAYS_ALLOWED else ())
    )


def _before_any(last: Run, now: float) -> str:
    if last.budget_renews_at:
        renewal = datetime.fromtimestamp(last.budget_renews_at, UTC)
        return f"From {renewal:%Y-%m-%d %H:%M} UTC, or with a higher budget: " if last.budget_renews_at > now else ""
    if last.stopped == "budget" and not (last.totals and last.totals.requests):
        return "With a higher budget: "
    if last.stopped == "batch":
        return "When the batches have ended: "
    if last.stopped in ("quota", "outage"):
        return "When the provider takes requests again: "
    return "When what stopped the last run is mended: " if last.exit_code in (1, 2, 4) else ""


def _room_for_cut_off(journal: Journal, counted: RowCounts) -> int:
    written = journal.attempt(counted.cut_attempt).usage.completion_tokens if counted.cut_attempt else 0
    return max(LEAST_ROOM, MORE_ROOM * max(counted.cut_at_tokens, written or 0))
