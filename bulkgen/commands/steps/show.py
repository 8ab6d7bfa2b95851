"""`show` for a job with steps: describe one row in each step that has it, in order."""

from dataclasses import replace

from bulkgen.commands.show import describe_row, load_answer, unknown_id_error
from bulkgen.commands.steps.status import count_added_suffixes, find_last_session, has_ids, list_earlier_ids
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.support.session import Session
from bulkgen.output.chain import hash_source, hash_text
from bulkgen.output.joined_results import StepRow, catch_up, join_results
from bulkgen.output.rows import hash_replaced_texts
from bulkgen.records import AWAITS_STEP
from bulkgen.results import RowDetails
from bulkgen.state.decide import decide
from bulkgen.state.history import RowHistory
from bulkgen.state.queries import find_row
from bulkgen.state.step_results import find_multiplied_ids
from bulkgen.text import shorten, to_json_text

MAX_LISTED_IDS = 5


def show_steps(sessions: StepSessions, row_id: str) -> RowDetails:
    """Describe the row that has this id in any step. The result is that of its last step, with the joined status."""
    rows = _catch_up_all(sessions, _find_rows(sessions, row_id))
    steps = {
        name: describe_row(sessions.steps[name].journal, row) for name, row in rows.items() if name in sessions.selected
    }
    if not steps:
        raise unknown_id_error(find_last_session(sessions).journal, row_id)

    results: dict[str, StepRow | None] = {}
    for name, session in sessions.selected.items():
        if step := steps.get(name):
            awaits_text = rows[name].scanned.exclusion == AWAITS_STEP
            results[name] = StepRow(step.id, step.status, step.stale, awaits_text=awaits_text)
        elif ids := find_multiplied_ids(session.journal, row_id, MAX_LISTED_IDS + 1):
            listed = ", ".join(shorten(other, 60) for other in ids[:MAX_LISTED_IDS])
            more = " and more" if len(ids) > MAX_LISTED_IDS else ""
            sessions.context.observer.info(f"In the step {name}, this row has become {listed}{more}.")
        else:
            results[name] = None
    joined = join_results(row_id, list(results), list(results.values()))
    last = steps[next(reversed(steps))]
    failed = steps[joined.error_step] if joined.error_step else last
    return replace(
        last,
        status=joined.status,
        stale=joined.stale,
        error_code=failed.error_code,
        error_message=failed.error_message,
        attempts=[attempt | {"step": name} for name, step in steps.items() for attempt in step.attempts],
        steps=steps,
    )


def _find_rows(sessions: StepSessions, row_id: str) -> dict[str, RowHistory]:
    """Find the id in the last step that has it, and the rows that it came from in the steps before that one."""
    rows: dict[str, RowHistory] = {}
    last: tuple[Session, RowHistory] | None = None
    for name, session in reversed(sessions.steps.items()):
        ids = [row_id] if last is None else _list_ids(session, *last)
        if row := next(filter(None, (find_row(session.journal, candidate) for candidate in ids)), None):
            rows[name] = row
            last = last or (session, row)
    return dict(reversed(rows.items()))


def _list_ids(earlier: Session, later: Session, row: RowHistory) -> list[str]:
    """Return the ids that a later step's row may have in an earlier step."""
    has_same_input = earlier.journal.state().last_run.input_digest == later.journal.state().last_run.input_digest
    if not (has_ids(earlier) or has_same_input):
        return []  # A row's number means nothing between two inputs.
    added_suffixes = count_added_suffixes(earlier, later)
    return list_earlier_ids(row.scanned.id, added_suffixes, is_expanded=not row.scanned.exclusion)


def _catch_up_all(sessions: StepSessions, rows: dict[str, RowHistory]) -> dict[str, RowHistory]:
    """Return each step's row as it will be once the step has seen the earlier steps' texts."""
    caught_up = {}
    earlier: dict[str, StepRow] = {}
    for name, row in rows.items():
        session = sessions.steps[name]
        caught_up[name] = catch_up(row, earlier, session.journal.state().last_run)
        earlier[name] = _read_result(session, caught_up[name])
    return caught_up


def _read_result(session: Session, row: RowHistory) -> StepRow:
    """Return the row's status and sources, as the step's output would have them."""
    journal = session.journal
    rules = journal.state().last_run.rules
    decision = decide(row, rules)
    result = StepRow(row.scanned.id, decision.status)
    if decision.content and (answer := load_answer(journal, decision.content)):
        hashes = [hash_text(answer.text, answer.tool_calls and to_json_text(answer.tool_calls))]
        hashes += hash_replaced_texts(journal, row, decision.content, answer, rules)
        result.sources = [hash_source(result.id if has_ids(session) else "", text_hash) for text_hash in hashes]
    return result
