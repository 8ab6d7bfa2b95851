"""Suggest the commands that would fix the failed and pending rows, and say what has to happen first."""

import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.session import Session
from bulkgen.config.invocation import has_path_flags, shell_command
from bulkgen.config.load import is_job_file
from bulkgen.errors import command_name, format_flag, uses_flags
from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import DUPLICATE, INVALID, Invocation
from bulkgen.state.counts import RowCounts
from bulkgen.state.journal import Journal

# Only the tokens that a model writes are billed, so the limit that is suggested for truncated answers is generous.
MAX_TOKENS_FACTOR = 4
MIN_SUGGESTED_MAX_TOKENS = 1000
# The first model is of little use once this fraction of the rows need the second, if there are enough rows to tell.
HIGH_ESCALATED_FRACTION = 0.8
MIN_ESCALATED_ROWS = 20


class Fix(NamedTuple):
    """A command that would fix some rows."""

    # This is empty, or says what has to happen first and ends in a colon and a space.
    precondition: str
    command: str
    options: Mapping[str, object]

    def format_for_shell(self, invocation: Invocation, working_folder: str | None = None) -> str:
        """Return the command line for the job that `invocation` ran. Without `working_folder`, it works anywhere."""
        flags = [format_flag(name, value) for name, value in self.options.items()]
        return shell_command(invocation, self.command, *flags, cwd=working_folder)

    def describe(self, invocation: Invocation) -> str:
        """Return the precondition and the command, as the caller would type it."""
        if uses_flags.get():
            return self.precondition + self.format_for_shell(invocation, str(Path.cwd()))
        return self.precondition + command_name(self.command, **self.options)


def suggest_next_step(session: Session, counts: RowCounts, invocation: Invocation) -> str | None:
    """Suggest a command for the most common error, or else for the rows that were undone or await an editor."""
    if counts.errors or counts.undone:
        if counts.errors:
            code, _ = counts.errors.most_common(1)[0]
            fix = suggest_fix_for_error(session, counts, code)
        else:
            fix = suggest_fix_for_pending(session, counts)
        return fix.describe(invocation)
    return suggest_review(session.files.output, invocation) if counts.statuses["waiting"] else None


def describe_wasted_first_model(counts: RowCounts) -> str | None:
    """Return a warning if so many rows have gone to the second model that it would probably cost less alone."""
    finished = sum(counts.statuses[status] for status in ("ok", "waiting", "failed"))
    if counts.escalated < max(MIN_ESCALATED_ROWS, HIGH_ESCALATED_FRACTION * finished):
        return None
    return (
        f"{counts.escalated:,} of {max(finished, counts.escalated):,} rows went to the second model of [escalate], "
        "after the first was paid for. For new rows, the second model alone would probably cost less."
    )


def suggest_review(output: str, invocation: Invocation) -> str:
    if not uses_flags.get():
        return 'job.review("sheet.xlsx")'
    # `apply` comes next, and needs the job's checks, so the job file is the better name.
    if is_job_file(invocation.target) and not has_path_flags(invocation):
        return shell_command(invocation._replace(flags=()), "review", "sheet.xlsx", cwd=str(Path.cwd()))
    return f"bulkgen review {shlex.quote(output)} sheet.xlsx"


def suggest_fix_for_error(session: Session, counts: RowCounts, code: str) -> Fix:
    if code in (INVALID, DUPLICATE):
        return Fix("Fix those rows of the input, then: ", "run", {})
    options: dict[str, object] = {"code": [code]}
    if code == TRUNCATED.code:
        options["max_tokens"] = _suggest_max_tokens(session.journal, counts)
    return Fix(_describe_precondition(session), "retry", options)


def suggest_fix_for_pending(session: Session, counts: RowCounts) -> Fix:
    precondition = _describe_precondition(session)
    if counts.undone and not precondition:
        precondition = "An undo left rows pending. Fix what was wrong, then: "
    return Fix(precondition, "run", {"on_change": "redo"} if counts.undone else {})


def _describe_precondition(session: Session) -> str:
    """Say what has to happen before any request can succeed, given how the last run ended."""
    last = next((run for run in reversed(session.journal.runs()) if run.command in ("run", "retry")), None)
    if last is None:
        return ""
    if last.budget_renews_at:
        if last.budget_renews_at <= session.context.clock.wall():
            return ""
        renewal = datetime.fromtimestamp(last.budget_renews_at, UTC)
        return f"From {renewal:%Y-%m-%d %H:%M} UTC, or with a higher budget: "
    if last.stopped == "budget" and not (last.totals and last.totals.requests):
        return "With a higher budget: "
    if last.stopped == "batch":
        return "When the batches have ended: "
    if last.stopped in ("quota", "outage"):
        return "When the provider takes requests again: "
    # These are the exit codes for a failure, a refusal and a stop that needs a person.
    if last.exit_code in (1, 2, 4):
        return "When what stopped the last run is fixed: "
    return ""


def _suggest_max_tokens(journal: Journal, counts: RowCounts) -> int:
    tokens_written = (
        journal.attempt(counts.last_truncated_attempt).usage.completion_tokens if counts.last_truncated_attempt else 0
    )
    return max(MIN_SUGGESTED_MAX_TOKENS, MAX_TOKENS_FACTOR * max(counts.truncated_max_tokens, tokens_written or 0))
