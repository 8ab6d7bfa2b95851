"""Adds to one journal of a job what only another has paid for, after two machines have each gone on alone.

The answers are added as a preview's are. They therefore change no row until a run has planned it, and then cost
nothing. An answer is added only where it continues the row's history, so it never competes with a later decision.
"""

from itertools import count

from msgspec import structs

from bulkgen.records import ALL_ROWS, APPROVED, EDITOR_REJECTED, JUDGED, UNDONE, Run, UsageTotals, Verdict
from bulkgen.state.history import VALIDATION_KINDS, RequestLink, RowHistory, last_withdrawn_attempt
from bulkgen.state.importing import fill_in_source, get_or_create_row
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import usage_by_run
from bulkgen.state.queries import load_history, load_history_where
from bulkgen.state.writer import JournalWriter, flag_unwritten_decisions, link_row, mark_dirty

WITHDRAWALS = (EDITOR_REJECTED, UNDONE)


def merge_journals(target: Journal, source: Journal, now: float) -> None:
    """Add the answers and the spend of the runs that only `source` has, as one run. `target` must have the output's."""
    known = {(run.number, run.started_at) for run in target.runs()}
    usage = usage_by_run(source)
    own_runs = [run for run, _ in usage if (run.number, run.started_at) not in known]
    if not own_runs:
        return
    shared = UsageTotals.total(totals for run, totals in usage if (run.number, run.started_at) in known)
    counted = shared.at_least(_find_totals_from_outputs(target, source))
    spend = UsageTotals.total(totals for _, totals in usage).minus(counted)
    if not (spend.requests or source.state().has_unwritten_decisions):
        return
    with target.transaction():
        run = target.start_run("restore", None, now)
        run.ended_at = now
        run.totals = spend
        target.save_run(run)
        for name, template in source.request_templates().items():
            target.save_request_template(name, template)
        merger = _Merger(target, source, run, own_runs[0].first_attempt)
        for row in load_history_where(source, "SELECT number FROM rows WHERE key NOT NULL"):
            merger.merge_row(row)
        mark_dirty(target, rows="SELECT row FROM lines")


def _find_totals_from_outputs(target: Journal, source: Journal) -> UsageTotals:
    """Return the part of the source's spend that has reached the target through an output."""
    versions = source.state().output_versions
    target_state = target.state()
    known = {*target_state.output_versions.names, *(target_state.last_run.restored_from or ())}
    received = [totals for name, totals in versions.unconfirmed.items() if name in known]
    return received[-1] if received else versions.current_totals


class _Merger:
    """Copies the records of one row at a time. `first_attempt` is the source's first that the target may lack."""

    def __init__(self, target: Journal, source: Journal, run: Run, first_attempt: int) -> None:
        self._target = target
        self._source = source
        self._run = run
        self._first_attempt = first_attempt
        self._writer = JournalWriter(target)
        self._numbers = count(run.first_attempt)
        self._has_unwritten_decisions = source.state().has_unwritten_decisions

    def merge_row(self, row: RowHistory) -> None:
        for link in row.links:
            is_new = any(summary.attempt >= self._first_attempt for summary in link.paid_attempts)
            if (is_new and not link.shared_with) or (self._has_unwritten_decisions and link.verdicts):
                self._merge_link(row, link)
                self._writer.commit()

    def _merge_link(self, row: RowHistory, link: RequestLink) -> None:
        number = get_or_create_row(self._target, row.scanned.key, self._run.started_at)
        (history,) = load_history(self._target, [number])
        existing = next((other for other in history.links if other.hash == link.hash), None)
        numbers = self._match_texts(row, link, existing) if existing else {}
        if numbers is None:
            return
        verdicts = existing.verdicts if existing else []
        if existing and self._has_unwritten_decisions:
            self._copy_withdrawals(number, link, existing, numbers)
        skipped_through = max(self._first_attempt - 1, last_withdrawn_attempt(link), *numbers)
        summaries = [summary for summary in link.paid_attempts if summary.attempt > skipped_through]
        judge_keys = {verdict.judge_key for verdict in verdicts if verdict.kind == JUDGED}
        judgements = [item for item in link.verdicts if item.kind == JUDGED and item.judge_key not in judge_keys]
        if not (judgements or any(summary.kind and summary in link.attempts for summary in summaries)):
            return
        request = link_row(self._target, number, link.hash, link.request_template, 0)
        fill_in_source(self._target, number, request, link.source)
        for summary in summaries:
            attempt = self._source.attempt(summary.attempt)
            attempt.number = next(self._numbers)
            attempt.run = self._run.number
            copied = structs.replace(summary, attempt=attempt.number, preview_run=self._run.number)
            self._writer.finish_attempt(request, copied, attempt)
            if summary.private:
                self._writer.claim_attempt(number, attempt.number)
            for index, result in self._source.tool_results(summary.attempt).items():
                self._writer.add_tool_result(attempt.number, index, result)
            for verdict in link.verdicts:
                if verdict.attempt == summary.attempt and verdict.kind in VALIDATION_KINDS:
                    self._writer.add_verdict(ALL_ROWS, request, self._as_preview(verdict, attempt.number))
        for verdict in judgements:
            self._writer.add_verdict(ALL_ROWS, request, self._as_preview(verdict, 0))

    def _match_texts(self, row: RowHistory, link: RequestLink, existing: RequestLink) -> dict[int, int] | None:
        """Map the source's attempts to the target's with the same text. Return None if the target has another text."""
        by_text: dict[str | None, int] = {}
        for summary in link.attempts:
            if summary.kind:
                text = self._source.attempt(summary.attempt).text
                by_text[text] = summary.attempt
                by_text[row.corrected_text(summary.attempt) or text] = summary.attempt
        # A withdrawn text may have been pruned, and then matches nothing.
        withdrawn = {verdict.attempt for verdict in existing.verdicts if verdict.kind in WITHDRAWALS}
        numbers = {}
        for summary in existing.texts:
            if summary.kind or summary.attempt in withdrawn:
                match = by_text.get(self._target.attempt(summary.attempt).text)
                if match is None:
                    return None
                numbers[match] = summary.attempt
        return numbers

    def _copy_withdrawals(self, row: int, link: RequestLink, existing: RequestLink, numbers: dict[int, int]) -> None:
        """Copy the withdrawals that never reached the output, unless the target has a decision on the same text."""
        decided = {verdict.attempt for verdict in existing.verdicts if verdict.kind in (APPROVED, *WITHDRAWALS)}
        latest = {verdict.attempt: verdict for verdict in link.verdicts if verdict.kind in (APPROVED, *WITHDRAWALS)}
        for attempt, number in numbers.items():
            verdict = latest.get(attempt)
            if verdict and verdict.kind in WITHDRAWALS and number not in decided:
                copied = structs.replace(verdict, attempt=number, run=self._run.number)
                self._writer.add_verdict(row, existing.request, copied)
                flag_unwritten_decisions(self._target)

    def _as_preview(self, verdict: Verdict, attempt: int) -> Verdict:
        return structs.replace(verdict, attempt=attempt, run=self._run.number, preview_run=self._run.number)
