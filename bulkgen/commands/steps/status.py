"""`status` for a job with steps. The joined rows are counted from the journals, so this works during a run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, takewhile

from bulkgen.commands.runs import find_last_run
from bulkgen.commands.status import overview_fields, summarize_all_runs, to_status, total_spend
from bulkgen.commands.steps.runs import list_step_runs
from bulkgen.commands.steps.support.joined import to_row_counts
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.summary import combine_summaries
from bulkgen.commands.support.session import Session
from bulkgen.commands.support.time_range import TimeRange
from bulkgen.output.joined_results import (
    StepRow,
    count_result,
    decode_step_row,
    encode_step_row,
    join_results,
    make_key,
)
from bulkgen.records import JoinedCounts, Shape
from bulkgen.results import Status, Summary
from bulkgen.state.counts import RowCounts, count_rows
from bulkgen.state.database import open_temporary
from bulkgen.state.journal import Journal
from bulkgen.state.step_results import list_row_statuses
from bulkgen.state.temp_tables import KeyedRecords


def load_steps_status(sessions: StepSessions, by: Sequence[str], time_range: TimeRange) -> Status:
    """Return the status of the selected steps, with that of each one."""
    summary = summarize_steps(sessions, count_joined_rows(sessions))
    steps = {
        name: to_status(session, summary.steps[name], by, time_range) for name, session in sessions.selected.items()
    }
    if sessions.selected_step:
        summary = replace(summary, output=steps[sessions.selected_step].output)
    return Status(
        **overview_fields(summary),
        running=sessions.is_running or any(step.running for step in steps.values()),
        last_run=find_last_run(list_step_runs(sessions)),
        spend=total_spend(sessions.selected.values(), by, time_range),
        steps=steps,
    )


def summarize_steps(sessions: StepSessions, counts: RowCounts) -> Summary:
    """Return a summary of these joined rows, with the totals of all runs of the selected steps."""
    steps = {
        name: summarize_all_runs(session, count_rows(session.journal)) for name, session in sessions.selected.items()
    }
    return combine_summaries(sessions, add_awaiting_rows(sessions, steps), counts)


def add_awaiting_rows(sessions: StepSessions, steps: Mapping[str, Summary]) -> dict[str, Summary]:
    """Return the steps' summaries, each with the number of its skipped rows that wait for an earlier step."""
    return {
        name: replace(step, awaiting=_count_awaiting_rows(sessions, name)) if step.skipped else step
        for name, step in steps.items()
    }


def count_joined_rows(sessions: StepSessions) -> RowCounts:
    """Count the joined rows of the selected steps, from the status that each step's journal has for them.

    A step's row counts as it is until the step has seen an earlier step's new text. Using `catch_up` would mean reading
    every text of the job.
    """
    names = list(sessions.selected)
    last = find_last_session(sessions)
    counts = JoinedCounts()
    stale_by_status: Counter[str] = Counter()
    with open_temporary() as scratch, scratch.transaction():
        finders = [None if step is last else _StatusFinder(step, last, scratch) for step in sessions.selected.values()]
        for row in _read_rows(last):
            result = join_results(row.id, names, [finder.find(row) if finder else row for finder in finders])
            count_result(counts, result)
            stale_by_status[result.status] += result.stale
    row_counts = to_row_counts(counts)
    row_counts.stale_by_status = stale_by_status
    return row_counts


def _count_awaiting_rows(sessions: StepSessions, name: str) -> int:
    """Count the rows that a step skips only until an earlier step has a text, and not those that it skips for good."""
    session = sessions.steps[name]
    rows = (row for row in _read_rows(session) if row.awaits_text)
    first = next(rows, None)
    if first is None:
        return 0
    earlier = list(takewhile(lambda other: other != name, sessions.steps))
    count = 0
    with open_temporary() as scratch, scratch.transaction():
        finders = [_StatusFinder(sessions.steps[other], session, scratch) for other in earlier]
        for row in chain([first], rows):
            result = join_results(row.id, [*earlier, name], [*(finder.find(row) for finder in finders), row])
            if result.status not in ("ok", "skipped"):
                count += 1
    return count


def find_last_session(sessions: StepSessions) -> Session:
    """Return the last selected step that has been run, or else the first."""
    steps = list(sessions.selected.values())
    return next((step for step in reversed(steps) if step.journal.state().last_run.request_template), steps[0])


def has_ids(session: Session) -> bool:
    """Return whether a step's rows have ids. A journal that was restored from the output has seen no input."""
    scanned = session.journal.state().input_summary
    return session.manifest.has_ids if session.manifest and not scanned.rows else scanned.has_ids


def list_earlier_ids(row_id: str, added_suffixes: int, *, is_expanded: bool) -> list[str]:
    """Return the ids that a row may have in an earlier step, whose rows have this many suffixes fewer.

    A row that `[each]` could not expand has fewer suffixes than the others, and a journal does not say how many.
    """
    counts = [added_suffixes] if is_expanded else range(added_suffixes + 1)
    return [row_id.rsplit("/", count)[0] for count in counts]


def count_added_suffixes(earlier: Session, later: Session) -> int:
    """Return how many more values of `[each]` and `samples` the ids of a later step have."""
    before, after = ((step.journal.state().last_run.shape or Shape()).each for step in (earlier, later))
    return max(0, len(after) - len(before))


class _StatusFinder:
    """Finds one step's status for each row of the last step that has been run."""

    def __init__(self, session: Session, last: Session, scratch: Journal) -> None:
        self._added_suffixes = count_added_suffixes(session, last)
        records = ((make_key(row.id, is_repeat=row.is_repeat), encode_step_row(row)) for row in _read_rows(session))
        self._records = KeyedRecords(scratch, records)

    def find(self, row: StepRow) -> StepRow | None:
        is_expanded = row.status not in ("failed", "skipped")
        for row_id in list_earlier_ids(row.id, self._added_suffixes, is_expanded=is_expanded):
            if record := self._records.find(make_key(row_id, is_repeat=row.is_repeat)):
                return decode_step_row(record)
        return None


def _read_rows(session: Session) -> Iterator[StepRow]:
    may_repeat = has_ids(session)
    for row_id, has_key, awaits_text, decision in list_row_statuses(session.journal):
        row = StepRow(
            row_id, decision.status, decision.stale, awaits_text=awaits_text, is_repeat=may_repeat and not has_key
        )
        if failure := decision.failure:
            row.error_code = failure.code
            row.error_message = failure.message
        yield row
