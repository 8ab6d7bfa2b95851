"""Applies `decide` to the journal's dirty rows, to count the rows by status."""

from collections import Counter
from dataclasses import dataclass, field

from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import ANSWER, PYTHON_CHECK_RULE, SCHEMA_RULE, Problem, RowExample
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import Decision, decide
from bulkgen.state.history import RowHistory, last_withdrawn_attempt
from bulkgen.state.journal import Journal
from bulkgen.state.queries import count_clean_rows, load_dirty_rows


@dataclass
class RowCounts:
    """Counts over the rows of the current input."""

    statuses: Counter[str]
    stale: int
    # The number of failed rows for each error code, and the first of them.
    errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, RowExample] = field(default_factory=dict)
    # The number of rows that have failed because the text that an editor wrote does not pass validation.
    failed_edits: int = 0
    # For each rule of `[checks]`, and for the judge, the number of rows whose latest answer fails it, and the first.
    failed_checks: Counter[str] = field(default_factory=Counter)
    check_examples: dict[str, RowExample] = field(default_factory=dict)
    # The number of rows whose answer is the second model's, or that have no answer although it was asked.
    escalated: int = 0
    # The number of rows that the next run would send if nothing changed, and the number that an undo holds back.
    to_send: int = 0
    undone: int = 0
    # The number of rows that are both stale and dirty, by status.
    stale_by_status: Counter[str] = field(default_factory=Counter)
    # The highest max_tokens of a truncated row, and the number of the last truncated attempt.
    truncated_max_tokens: int = 0
    last_truncated_attempt: int = 0

    @property
    def finished(self) -> int:
        return sum(self.statuses[status] for status in ("ok", "waiting", "failed"))

    def examples_as_json(self) -> dict[str, dict[str, str]]:
        """Return the value of a summary's `error_examples`."""
        return {
            code: {"id": example.id, **({"step": example.step} if example.step else {}), "message": example.message}
            for code, example in self.examples.items()
        }


def count_rows(journal: Journal) -> RowCounts:
    """Count the current rows under the rules of the last run."""
    ok, skipped, stale = count_clean_rows(journal)
    counts = RowCounts(Counter(ok=ok, skipped=skipped), stale)
    rules = journal.state().last_run.rules
    if rules.escalation:
        counts.escalated = _count_clean_escalated_rows(journal)
    for row in load_dirty_rows(journal):
        decision = decide(row, rules)
        counts.statuses[decision.status] += 1
        if decision.stale:
            counts.stale += 1
            counts.stale_by_status[decision.status] += 1
        if decision.should_send:
            counts.to_send += 1
        if decision.is_undone:
            counts.undone += 1
        if rules.escalation and not row.scanned.exclusion and _is_escalated(row, decision):
            counts.escalated += 1
        if not (decision.is_final or row.scanned.exclusion):
            for rule, message in _find_failed_rules(row, decision).items():
                counts.failed_checks[rule] += 1
                counts.check_examples.setdefault(rule, RowExample(row.scanned.id, message))
        if failure := decision.failure:
            counts.errors[failure.code] += 1
            example = RowExample(row.scanned.id, failure.message, is_permanent=bool(failure.rules_fingerprint))
            counts.examples.setdefault(failure.code, example)
            if decision.is_edited and not row.scanned.exclusion:
                counts.failed_edits += 1
            link = row.current_link if failure.code == TRUNCATED.code else None
            if link and link.attempts:
                counts.truncated_max_tokens = max(counts.truncated_max_tokens, row.scanned.max_tokens)
                counts.last_truncated_attempt = max(counts.last_truncated_attempt, link.attempts[-1].attempt)
    return counts


def count_failed_outside_batches(journal: Journal) -> int:
    """Count the failed rows, apart from those that an open batch is trying again."""
    store = BatchStore(journal)
    rules = journal.state().last_run.rules
    failed = (row for row in load_dirty_rows(journal) if decide(row, rules).status == "failed")
    return sum(not (row.current_link and store.find_line(row.number, row.current_link.request)) for row in failed)


def _count_clean_escalated_rows(journal: Journal) -> int:
    query = "SELECT count(*) FROM lines JOIN attempts ON number = answer WHERE settled = 'ok' AND escalated"
    return int(journal.scalar(query))


def _is_escalated(row: RowHistory, decision: Decision) -> bool:
    if decision.answer and decision.is_answered:
        return bool(decision.answer.summary.escalated)
    link = row.current_link
    attempts = link.effective_attempts() if link else []
    return bool(link and attempts and attempts[-1].escalated and attempts[-1].attempt > last_withdrawn_attempt(link))


def _find_failed_rules(row: RowHistory, decision: Decision) -> dict[str, str]:
    """Return a problem for each rule of `[checks]`, or the judge, that the row fails."""
    problems = _find_problems(row, decision)
    return {
        problem.rule: problem.message for problem in problems if problem.rule not in (SCHEMA_RULE, PYTHON_CHECK_RULE)
    }


def _find_problems(row: RowHistory, decision: Decision) -> tuple[Problem, ...]:
    """Return the problems of the row's draft, or else those of the last answer to its current request."""
    if decision.draft:
        link = decision.draft.link
        attempt = decision.draft.summary.attempt
    elif current := row.current_link:
        link = current
        attempt = max((reply.attempt for reply in link.effective_attempts() if reply.kind == ANSWER), default=0)
        if attempt <= last_withdrawn_attempt(link):
            return ()
    else:
        return ()
    verdict = link.validation_verdict(attempt)
    return verdict.problems if verdict else ()
