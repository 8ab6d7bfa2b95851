"""`undo`: withdraw the answers that a run put into the output."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from msgspec import structs

from bulkgen.commands.status import total_rows
from bulkgen.commands.support.rewrite import write_amendment
from bulkgen.commands.support.session import Session
from bulkgen.errors import JobError, RunError, command_name, option_name
from bulkgen.io.chunks import chunk_by_count
from bulkgen.records import ALL_ROWS, NO_SOURCE, STAYS_PUBLISHED, THIS_ROW_ONLY, UNDONE, Rules, Run
from bulkgen.results import EXIT_FAILED_ROWS, UndoResult
from bulkgen.state.amendments import ReviewWriter
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import count_rows
from bulkgen.state.decide import candidate_texts, decide
from bulkgen.state.history import RowHistory, has_withdrawn_source, is_reviewed_since
from bulkgen.state.journal import Journal
from bulkgen.state.output_rows import Change, changes_for_run, count_changed_rows, has_removed_rows, runs_with_answers
from bulkgen.state.queries import load_history

EXIT_CODES_WITHOUT_OUTPUT = (RunError.exit_code, JobError.exit_code)


def undo_run(session: Session, number: int | None) -> UndoResult:
    """Undo the run with this number, or else the last one that changed any row.

    An answer stays if an editor has decided on it since the run.
    """
    session.require_output()
    undo = Undo(session, find_run([session.journal], number))
    with session.journal.transaction():
        undo.record()
    write_amendment(session, undo.entry)
    return undo.summarize()


class Undo:
    """The undoing of one run in the journal of a job or a step. A step may have had no part in the run."""

    def __init__(self, session: Session, run: Run) -> None:
        self._session = session
        self._run = next((own for own in session.journal.runs() if own.number == run.number), run)
        self._withdrawn = 0
        self._kept = 0
        for row, change in _load_changes(session.journal, self._run):
            if is_reviewed_since(row, change.after):
                self._kept += 1
            else:
                self._withdrawn += 1
        self._was_undone = self._run.is_undone and bool(self._withdrawn or self._kept)
        # This is the history's entry for the undo, which stays open until the output has been written.
        self.entry = _find_unfinished_undo(session.journal.runs())

    def record(self) -> None:
        """Withdraw the run's answers, in the caller's transaction."""
        if self._withdrawn and not self._was_undone:
            self.entry = _withdraw_answers(self._session, self._run)
        elif self.entry and self.entry.undoes == self._run.number:
            self._was_undone = False

    def summarize(self) -> UndoResult:
        """Return the result, once the output has been written."""
        journal = self._session.journal
        counts = count_rows(journal)
        withheld = self._count_withheld() if self._kept and journal.state().last_run.needed_steps else 0
        return UndoResult(
            **total_rows(counts),
            run=self._run.number,
            started_at=datetime.fromtimestamp(int(self._run.started_at), UTC),
            withdrawn=self._withdrawn + withheld,
            kept=self._kept - withheld,
            already_undone=self._was_undone,
            next_step=describe_next_step([journal], pending=counts.undone, kept=self._kept - withheld),
            steps={},
        )

    def _count_withheld(self) -> int:
        """Count the answers that an editor's decision would keep, but that have gone with an earlier step's text."""
        return sum(
            is_reviewed_since(row, change.after) and (not row.scanned.position or _has_lost_source(row, change.after))
            for row, change in _load_changes(self._session.journal, self._run)
        )


def find_run(journals: Sequence[Journal], number: int | None) -> Run:
    """Return the run to undo, as the first journal that has it recorded it. Raise JobError if it cannot be undone.

    There is one journal for each step of the job, and they give a run the same number.
    """
    runs = {run.number: run for journal in reversed(journals) for run in journal.runs()}
    if number is None:
        number = _choose_run(journals)
    elif number not in runs:
        raise JobError(f"There is no run {number}. `{command_name('runs')}` lists them.")
    elif runs[number].is_amendment:
        advice = f"Reject its texts in a sheet from `{command_name('review', all=True)}`."
        if runs[number].undoes:
            advice = f"For new answers, run with {option_name('on_change', 'redo')}."
        raise JobError(f"Run {number} is an {runs[number].command}, which cannot be undone. {advice}")
    last_restore = _find_last_restore(journals)
    if last_restore and number <= last_restore:
        raise JobError("The earlier texts were lost with the journal that had them, so that run cannot be undone.")
    if not any(number in runs_with_answers(journal) for journal in journals):
        subject = f"Run {number} has no" if number else "No run has"
        raise JobError(
            f"{subject} answers to withdraw. A run from a version of bulkgen that did not record the replaced texts "
            "cannot be undone."
        )
    return runs[number]


def _choose_run(journals: Sequence[Journal]) -> int:
    """Return the number of the run that an undo without a number means, or 0 if there is none.

    Raise JobError if a later run may be the one that is meant, since the good run before it would then be withdrawn.
    """
    with_changes = []
    without_answers = []
    for journal in journals:
        changed = count_changed_rows(journal)
        with_answers = runs_with_answers(journal) & changed.keys()
        for run in journal.runs():
            if run.number in with_answers:
                with_changes.append(run)
            elif not run.is_amendment:
                without_answers.append((journal, run, run.number in changed))
    last_change = max((run.number for run in with_changes), default=0)
    unfinished = _find_unfinished_undo([run for journal in journals for run in journal.runs()])
    if unfinished and unfinished.number > last_change:
        return unfinished.undoes
    number = max((run.number for run in with_changes if not run.is_undone), default=0)
    if number <= _find_last_restore(journals):
        return number
    later_runs = (
        run.number
        for journal, run, has_changes in without_answers
        if run.number > last_change and (has_changes or _was_eventful(journal, run))
    )
    later = max(later_runs, default=0)
    if not later:
        return number
    sentences = [f"Run {later} put no new answer into the output, so nothing is undone."]
    if _has_open_batch(journals):
        sentences.append(
            f"A batch is open. To withdraw its answers, end it with `{command_name('cancel')}` and undo again."
        )
    sentences.append(f"To withdraw the answers of run {number}, pass {option_name('run', number)}.")
    raise JobError(" ".join(sentences))


def _has_lost_source(row: RowHistory, attempt: int) -> bool:
    links = (link for link in row.links if any(summary.attempt == attempt for summary in link.texts))
    return row.scanned.source == NO_SOURCE or any(has_withdrawn_source(row, link) for link in links)


def _find_last_restore(journals: Sequence[Journal]) -> int:
    return max((run.number for journal in journals for run in journal.runs() if run.command == "restore"), default=0)


def _has_open_batch(journals: Sequence[Journal]) -> bool:
    return any(BatchStore(journal).open_batches() for journal in journals)


def _find_unfinished_undo(runs: list[Run]) -> Run | None:
    """Return the last undo if it failed or was killed. Whoever repeats the command means the same run again."""
    last = max((run.number for run in runs if run.undoes), default=0)
    return next((run for run in runs if run.number == last and run.undoes and run.exit_code != 0), None)


def _was_eventful(journal: Journal, run: Run) -> bool:
    """Return whether a run sent anything, removed a row, or did not finish."""
    if run.command not in ("run", "retry", "cancel"):
        return False
    if run.is_open or run.exit_code not in (None, 0, EXIT_FAILED_ROWS) or (run.totals and run.totals.requests):
        return True
    return has_removed_rows(journal, run)


def _load_changes(journal: Journal, run: Run) -> Iterator[tuple[RowHistory, Change]]:
    """Yield each change that the run made to the output, with the history of its row."""
    for chunk in chunk_by_count(changes_for_run(journal, run.number)):
        rows = {row.number: row for row in load_history(journal, list({change.row for change in chunk}))}
        yield from ((rows[change.row], change) for change in chunk if change.row in rows)


def _withdraw_answers(session: Session, run: Run) -> Run | None:
    """Withdraw the answers of a run, and return the history's entry for the undo."""
    journal = session.journal
    rules = journal.state().last_run.rules
    _require_earlier_texts(journal, run, rules)
    amendments = ReviewWriter(journal, session.context.clock.wall())
    first_attempt = _find_first_attempt(journal, run)
    for row, change in _load_changes(journal, run):
        session.context.interrupts.raise_if_interrupted()
        if not is_reviewed_since(row, change.after):
            _withdraw_answer(row, change, first_attempt, rules, amendments)
    run.is_undone = True
    journal.save_run(run)
    return amendments.finish("undo", undoes=run.number)


def _require_earlier_texts(journal: Journal, run: Run, rules: Rules) -> None:
    """Raise JobError if a row would go back to a text that has been pruned."""
    for row, change in _load_changes(journal, run):
        answer = decide(row, rules).answer
        is_current = answer is not None and answer.summary.attempt == change.after
        if change.before and is_current and not is_reviewed_since(row, change.after):
            available = (summary.attempt for link in row.links for summary in link.texts if summary.kind)
            if change.before not in available:
                raise JobError(
                    f"The text that row {row.scanned.id} had before run {run.number} was pruned, so nothing is undone."
                )


def _find_first_attempt(journal: Journal, run: Run) -> int:
    """Return the first attempt that counts as this run's.

    That includes the previews and the broken runs just before it, because it was the first to write their answers.
    """
    first_attempt = run.first_attempt
    for earlier in reversed(journal.runs()):
        if earlier.number >= run.number or earlier.is_amendment:
            continue
        wrote_nothing = (
            earlier.is_open or earlier.command == "preview" or earlier.exit_code in EXIT_CODES_WITHOUT_OUTPUT
        )
        if not wrote_nothing:
            break
        first_attempt = earlier.first_attempt
    return first_attempt


def _withdraw_answer(
    row: RowHistory, change: Change, first_attempt: int, rules: Rules, amendments: ReviewWriter
) -> None:
    """Withdraw the run's answer, and any other that would keep the row from going back to its earlier text."""
    texts = list(candidate_texts(row, rules)) if row.links else []
    attempts = [summary.attempt for _, summary in texts]
    if change.after not in attempts:
        return
    start = attempts.index(change.after)
    is_current = start == 0
    end = attempts.index(change.before) if is_current and change.before in attempts else start + 1
    for link, summary in texts[start:end]:
        if summary.attempt >= first_attempt:
            amendments.add_verdict(ALL_ROWS, link.request, summary.attempt, UNDONE)
        else:
            # Other rows may have had this answer before the run, and they keep it.
            amendments.add_verdict(row.number, link.request, summary.attempt, UNDONE, code=THIS_ROW_ONLY)
    if is_current and change.before in attempts:
        link, summary = texts[end]
        verdict = link.validation_verdict(summary.attempt)
        if verdict and link.awaits_judge(summary):
            # The text was published before the job had today's judge, so it returns until a verdict fails it.
            published = structs.replace(verdict, run=amendments.run_number, preview_run=0, code=STAYS_PUBLISHED)
            amendments.record(row.number, link.request, published)


def describe_next_step(journals: Sequence[Journal], pending: int, kept: int) -> str:
    sentences = []
    if _has_open_batch(journals):
        sentences.append(
            "A batch is open, and the next run would publish its answers. To prevent that, use "
            f"`{command_name('cancel')}` and undo again."
        )
    if pending:
        sentences.append(
            "The undone rows stay pending until their request changes, "
            f"or until you run with {option_name('on_change', 'redo')}."
        )
    if pending or kept:
        sentences.append("To get any earlier texts back for free, restore the earlier job or input and run the job.")
    sentences.append("If you have imported the withdrawn texts into a shop, fill and import again to replace them.")
    return " ".join(sentences)
