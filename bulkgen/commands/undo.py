"""`undo`: withdraws the answers that a run put into the output."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from bulkgen.commands.republish import republish
from bulkgen.commands.session import amending
from bulkgen.commands.status import summarise
from bulkgen.errors import JobError, RunError
from bulkgen.io.chunks import batched
from bulkgen.records import ALL_ROWS, ALONE, UNDONE, Rules, Run, UsageTotals
from bulkgen.results import Summary
from bulkgen.runtime import RunContext
from bulkgen.state.counts import count_rows
from bulkgen.state.decide import candidates, decide
from bulkgen.state.history import RowHistory, is_decided_since
from bulkgen.state.journal import Journal
from bulkgen.state.output_rows import Change, changed_rows, changes_by, runs_with_answers
from bulkgen.state.queries import load_history
from bulkgen.state.writer import Amendments

WROTE_NOTHING = (RunError.exit_code, JobError.exit_code)


class Undone(NamedTuple):
    run: int
    withdrawn: int
    # Rows that an editor has decided on since.
    kept: int
    summary: Summary
    started_at: float
    # It had been undone before.
    is_repeated: bool


def undo(where: str, number: int | None, context: RunContext) -> Undone:
    with amending(where, context) as session:
        session.require_output()
        journal = session.journal
        run, rules = _run_to_undo(journal, number), journal.state().last_run.rules
        counts = Counter(is_decided_since(row, change.after) for row, change in _changed(journal, run))
        is_repeated = run.is_undone
        if counts[False] and not is_repeated:
            _require_earlier_texts(journal, run, rules)
            with journal.transaction():
                amendments, first = Amendments(journal, context.clock.wall()), _first_attempt_of(journal, run)
                for row, change in _changed(journal, run):
                    context.interrupts.raise_if_any()
                    if not is_decided_since(row, change.after):
                        _withdraw(row, change, first, rules, amendments)
                amendments.finish()
                run.is_undone = True
                journal.save_run(run)
        republish(session, context)
        summary = summarise(session, UsageTotals(), count_rows(journal))
        return Undone(run.number, counts[False], counts[True], summary, run.started_at, is_repeated)


def _first_attempt_of(journal: Journal, run: Run) -> int:
    """With those of the previews and broken runs just before it, whose answers it was the first to publish."""
    first = run.first_attempt
    for earlier in reversed([each for each in journal.runs() if each.number < run.number]):
        if not (earlier.is_open or earlier.command == "preview" or earlier.exit_code in WROTE_NOTHING):
            break
        first = earlier.first_attempt
    return first


def _run_to_undo(journal: Journal, number: int | None) -> Run:
    runs, answering = {run.number: run for run in journal.runs()}, runs_with_answers(journal)
    restored_in = max((run.number for run in runs.values() if run.command == "restore"), default=0)
    if number is None:
        number = max((each for each in answering & changed_rows(journal).keys() if not runs[each].is_undone), default=0)
    elif number not in runs:
        raise JobError(f"There is no run {number}. `bulkgen runs` lists them.")
    if restored_in and number <= restored_in:
        raise JobError("The earlier texts were lost with the journal that had them, so that run cannot be undone.")
    if number not in answering:
        subject = f"Run {number} has no" if number else "No run has"
        raise JobError(f"{subject} answers to withdraw, or is from before bulkgen kept what each replaced.")
    return runs[number]


def _changed(journal: Journal, run: Run) -> Iterator[tuple[RowHistory, Change]]:
    for batch in batched(changes_by(journal, run.number)):
        rows = {row.number: row for row in load_history(journal, list({change.row for change in batch}))}
        yield from ((rows[change.row], change) for change in batch if change.row in rows)


def _require_earlier_texts(journal: Journal, run: Run, rules: Rules) -> None:
    for row, change in _changed(journal, run):
        answer = decide(row, rules).answer
        is_shown = answer is not None and answer.summary.attempt == change.after
        if change.before and is_shown and not is_decided_since(row, change.after):
            kept = (each.attempt for link in row.links for each in link.texts if each.offers)
            if change.before not in kept:
                raise JobError(
                    f"The text that row {row.scanned.id} had before run {run.number} was pruned, so nothing is undone."
                )


def _withdraw(row: RowHistory, change: Change, first_attempt: int, rules: Rules, amendments: Amendments) -> None:
    """With the run's answer go any that would stand between the row and the text that it had."""
    texts = list(candidates(row, rules)) if row.links else []
    attempts = [outcome.attempt for _, outcome in texts]
    if change.after not in attempts:
        return
    start = attempts.index(change.after)
    is_shown = start == 0
    end = attempts.index(change.before) if is_shown and change.before in attempts else start + 1
    for link, outcome in texts[start:end]:
        if outcome.attempt >= first_attempt:
            amendments.say(ALL_ROWS, link.request, outcome.attempt, UNDONE)
        else:  # other rows may have had it before that run
            amendments.say(row.number, link.request, outcome.attempt, UNDONE, code=ALONE)
