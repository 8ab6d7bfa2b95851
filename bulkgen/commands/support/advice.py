"""Suggest the commands that would fix the failed, pending and waiting rows, and say what has to happen first.

The report lists every fix for a failure. A summary and `status` give the first fix for the most common one.
"""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.support.session import Session
from bulkgen.config.invocation import (
    describe_missing_parts,
    has_flag,
    has_path_flags,
    needs_python,
    shell_command,
)
from bulkgen.config.load import is_job_file
from bulkgen.errors import format_flag, python_call, uses_flags
from bulkgen.providers.errors import TRUNCATED, is_prompt_too_long
from bulkgen.records import DUPLICATE, INVALID, INVALID_OUTPUT, JUDGE_ERROR, Invocation
from bulkgen.state.counts import RowCounts
from bulkgen.state.decide import TEXT_FAILURES
from bulkgen.state.journal import Journal

# Only what is used is billed, so the limits that are suggested for tokens, turns and time are generous.
LIMIT_FACTOR = 4
MIN_SUGGESTED_MAX_TOKENS = 1000
TIMEOUT_IN_MESSAGE = re.compile(r"within (\d+(?:\.\d+)?) s\.")
SHEET_NAME = "sheet.xlsx"
# The first model is of little use once this fraction of the rows need the second, if there are enough rows to tell.
HIGH_ESCALATED_FRACTION = 0.8
MIN_ESCALATED_ROWS = 20


class Fix(NamedTuple):
    """A command that would fix some rows."""

    # This is empty, or says what has to happen first and ends in a colon and a space.
    precondition: str
    command: str
    options: Mapping[str, object]
    # The command names the job as this one did.
    invocation: Invocation
    # This is the file that the command writes, if it takes one.
    file: str = ""

    def format_for_shell(self, working_folder: str | None = None) -> tuple[str, str]:
        """Return the precondition and the command line. Without `working_folder`, the command works anywhere."""
        if needs_python(self.invocation):
            return f"{self.precondition}In the Python code that runs this job: ", self._format_call()
        flags = [format_flag(name, value) for name, value in self.options.items()]
        command = shell_command(self.invocation, self.command, *self._arguments, *flags, cwd=working_folder)
        return describe_missing_parts(self.invocation) + self.precondition, command

    def describe(self) -> str:
        """Return the precondition and the command, as the caller would type it."""
        if uses_flags.get():
            return "".join(self.format_for_shell(str(Path.cwd())))
        return self.precondition + self._format_call()

    def for_step(self, name: str) -> "Fix":
        return self._replace(options={"step": name, **self.options})

    @property
    def _arguments(self) -> list[str]:
        return [self.file] if self.file else []

    def _format_call(self) -> str:
        return python_call(self.command, self.options, self._arguments)


def suggest_next_step(session: Session, counts: RowCounts) -> str | None:
    """Suggest a command for the most common error, or else for the rows that were undone or await an editor."""
    if counts.errors:
        code, _ = counts.errors.most_common(1)[0]
        return suggest_fixes_for_error(session, counts, code)[0].describe()
    if counts.undone:
        return suggest_fix_for_pending(session, counts).describe()
    return suggest_review(session).describe() if counts.statuses["waiting"] else None


def describe_wasted_first_model(counts: RowCounts) -> str | None:
    """Return a warning if so many rows have gone to the second model that it would probably cost less alone."""
    finished = counts.finished
    if counts.escalated < max(MIN_ESCALATED_ROWS, HIGH_ESCALATED_FRACTION * finished):
        return None
    return (
        f"{counts.escalated:,} of {max(finished, counts.escalated):,} rows went to the second model of [escalate], "
        "after the first was paid for. For new rows, the second model alone would probably cost less."
    )


def suggest_review(session: Session, precondition: str = "") -> Fix:
    invocation = session.last_invocation._replace(flags=())
    # `apply` comes next, and needs the job's checks, so the job file is the better name.
    if not is_job_file(invocation.target) or has_path_flags(session.last_invocation):
        invocation = Invocation(session.job_output, (), str(Path.cwd()))
    return Fix(precondition, "review", {}, invocation, SHEET_NAME)


def suggest_fixes_for_error(session: Session, counts: RowCounts, code: str) -> list[Fix]:
    """Return the ways to fix the rows that have this error code, with the likeliest first."""
    invocation = session.last_invocation
    wait = _describe_precondition(session)
    example = counts.examples[code]

    def retry(precondition: str = "", **options: object) -> Fix:
        return Fix(wait or precondition, "retry", {"code": [code], **options}, invocation)

    # A row whose request has changed is no longer a failed one, so `retry` would not send it.
    def run_after(change: str) -> Fix:
        return Fix(f"{change}, then: ", "run", {}, invocation)

    # Without `--step`, a sheet leaves out a step that does not set `review`, if another step does.
    def review(precondition: str) -> Fix:
        fix = suggest_review(session, precondition)
        return fix.for_step(step) if (step := session.step_name) else fix

    if code in (INVALID, DUPLICATE):
        return [run_after("Fix those rows of the input")]
    if code == INVALID_OUTPUT and counts.failed_edits:
        # Nothing is ever sent for a row that an editor has written.
        correct = review("Have an editor correct the edited texts, and apply the sheet: ")
        return [correct] if counts.failed_edits == counts.errors[code] else [retry(), correct]
    if is_prompt_too_long(code, example.message):
        return [run_after("Shorten those rows of the input")]

    if code == TRUNCATED.code:
        fix = retry(max_tokens=_suggest_max_tokens(session.journal, counts))
        # The limit must not hold for the other steps, whose answers may be longer.
        fixes = [fix.for_step(step) if (step := session.step_name) else fix]
    elif code == "refused":
        fixes = [run_after("Reword those rows of the input")]
    elif code == "too_many_turns":
        fixes = [retry(turns=LIMIT_FACTOR * max(1, session.journal.state().last_run.rules.turns))]
    elif code == "timeout" and (timeout := TIMEOUT_IN_MESSAGE.search(example.message)):
        fixes = [retry(timeout=math.ceil(LIMIT_FACTOR * float(timeout[1])))]
    elif code == JUDGE_ERROR and f"({TRUNCATED.code})" in example.message:
        fixes = [retry("Raise max_tokens in [judge.params], then: ")]
    elif code == INVALID_OUTPUT:
        fixes = [retry(), run_after("If a rule is too strict, change it")]
    elif example.is_permanent:
        # The same request would fail in the same way, unless something has changed at the provider.
        fixes = [
            retry("If the cause was at the provider: "),
            run_after("If the cause is in those rows or in the job, correct it"),
        ]
    else:
        fixes = [retry()]
    if code in TEXT_FAILURES:
        fixes.append(review("Or have an editor write the texts, and apply the sheet: "))
    return fixes


def suggest_fix_for_pending(session: Session, counts: RowCounts) -> Fix:
    precondition = _describe_precondition(session)
    if counts.undone and not precondition:
        precondition = "An undo left rows pending. Fix what was wrong, then: "
    return Fix(precondition, "run", {"on_change": "redo"} if counts.undone else {}, session.last_invocation)


def _describe_precondition(session: Session) -> str:
    """Say what has to happen before any request can succeed, given how the last run ended."""
    last = next((run for run in reversed(session.journal.runs()) if run.command in ("run", "retry")), None)
    if session.is_running:
        return "When the current run has ended: "
    if last is None:
        return ""
    # A budget in the command line overrules the job's, so raising the job's would not help.
    flags = [f"--{flag}" for flag in ("budget", "token-budget") if has_flag(session.last_invocation, flag)]
    higher_budget = f"a higher amount after {' and '.join(flags)}" if flags else "a higher budget"
    if last.budget_renews_at:
        if last.budget_renews_at <= session.context.clock.wall():
            return ""
        renewal = datetime.fromtimestamp(last.budget_renews_at, UTC)
        return f"From {renewal:%Y-%m-%d %H:%M} UTC, or with {higher_budget}: "
    if last.stopped == "budget" and not (last.totals and last.totals.requests):
        return f"With {higher_budget}: "
    if last.stopped == "batch":
        return "When the batches have ended: "
    if last.stopped in ("quota", "outage"):
        return "When the provider takes requests again: "
    # These are the exit codes for a failure, a refusal and a stop that needs a person.
    if last.exit_code in (1, 2, 4):
        return "Fix the problem that stopped the last run, then: "
    return ""


def _suggest_max_tokens(journal: Journal, counts: RowCounts) -> int:
    tokens_written = (
        journal.attempt(counts.last_truncated_attempt).usage.completion_tokens if counts.last_truncated_attempt else 0
    )
    return max(MIN_SUGGESTED_MAX_TOKENS, LIMIT_FACTOR * max(counts.truncated_max_tokens, tokens_written or 0))
