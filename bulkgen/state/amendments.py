"""Records editors' decisions and undos between runs, each command as a run of its own in the history."""

from bulkgen.records import ALL_ROWS, APPROVED, EDIT, Attempt, AttemptSummary, Run, Usage, UsageTotals, Verdict
from bulkgen.state.decide import decide
from bulkgen.state.history import RowHistory
from bulkgen.state.importing import fill_in_source
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history_where
from bulkgen.state.writer import JournalWriter, flag_unwritten_decisions, link_row, mark_dirty, share_request


class ReviewWriter:
    """Records editors' decisions and undos between runs. Use it inside one transaction, and call `finish` last."""

    def __init__(self, journal: Journal, now: float) -> None:
        self._journal = journal
        self._now = now
        self._writer = JournalWriter(journal, "edits")
        self.run_number = journal.next_run_number()
        self._request_template = journal.state().last_run.request_template or ""
        self._has_changes = False
        journal.db.execute("CREATE TEMP TABLE changed_requests (request INTEGER PRIMARY KEY)")

    def add_verdict(self, row: int, request: int, attempt: int, kind: str, *, note: str = "", code: str = "") -> None:
        """Record a verdict for one row, or for ALL_ROWS."""
        self.record(row, request, Verdict(attempt, kind, self.run_number, code=code, message=note))

    def record(self, row: int, request: int, verdict: Verdict) -> None:
        """Do the same as `add_verdict`, for a verdict that the caller has built."""
        self._writer.add_verdict(row, request, verdict)
        self._writer.commit()
        self._journal.db.execute("INSERT OR IGNORE INTO changed_requests VALUES (?)", (request,))
        self._has_changes = True

    def link_rows(self, rows: list[RowHistory], request_hash: str) -> dict[int, list[int]]:
        """Make sure that each row links to a request with this hash, and return the row numbers by request.

        The rows that had no such request share a new one.
        """
        rows_by_request: dict[int, list[int]] = {}
        new_request = 0
        for row in rows:
            request = next((link.request for link in row.links if link.hash == request_hash), 0)
            if not request:
                if new_request:
                    share_request(self._journal, row.number, new_request, "", self._request_template, 0)
                else:
                    new_request = link_row(self._journal, row.number, request_hash, self._request_template, 0)
                request = new_request
                if request_hash == row.scanned.hash:
                    fill_in_source(self._journal, row.number, request, row.scanned.source)
            rows_by_request.setdefault(request, []).append(row.number)
        return rows_by_request

    def add_edit(self, rows: list[RowHistory], request_hash: str, text: str, note: str, source: str) -> None:
        """Record an editor's text for these rows, as an approved private attempt.

        `source` is a hash of the line of the review sheet. It is stored in the field that a reply uses for its id.
        """
        for request, row_numbers in self.link_rows(rows, request_hash).items():
            number = self._journal.next_attempt_number()
            attempt = Attempt(number, 0, rows[0].scanned.id, self._now, None, Usage(), text=text, restored_attempts=0)
            attempt.completion_id = source
            self._writer.finish_attempt(request, AttemptSummary(number, EDIT, private=1), attempt)
            for row in row_numbers:
                self._writer.claim_attempt(row, number)
            self.add_verdict(ALL_ROWS, request, number, APPROVED, note=note)

    def finish(self, command: str, *, undoes: int = 0) -> Run | None:
        """If anything has changed, add the command to the history, and record that the output has to be written.

        Return the new run, which stays open until the output has been written.
        """
        journal = self._journal
        run = None
        if self._has_changes:
            run = Run(self.run_number, command, None, self._now, journal.next_attempt_number(), is_open=True)
            run.totals = UsageTotals()
            run.undoes = undoes
            journal.save_run(run)
            self._record_changes()
            mark_dirty(journal, requests="SELECT request FROM changed_requests")
            flag_unwritten_decisions(journal)
        journal.db.execute("DROP TABLE changed_requests")
        return run

    def _record_changes(self) -> None:
        """Credit this run with its changes now, because a later run may be the one that writes them to the output."""
        journal = self._journal
        rules = journal.state().last_run.rules
        query = """SELECT number FROM rows
            WHERE position AND number IN (SELECT row FROM links WHERE request IN changed_requests)"""
        for row in load_history_where(journal, query):
            decision = decide(row, rules)
            before = journal.scalar("SELECT answer FROM lines WHERE row = ?", row.number) or 0
            after = decision.answer.summary.attempt if decision.answer else 0
            content = decision.content.summary.attempt if decision.content else 0
            is_news = self._differ(row, row.content_attempt, content) or self._differ(row, before, after)
            if is_news or before != after:
                change = (self.run_number, row.number, before, after, is_news, self._now)
                journal.db.execute("REPLACE INTO changes VALUES (?, ?, ?, ?, ?, ?)", change)
                journal.db.execute("UPDATE lines SET answer = ? WHERE row = ?", (after, row.number))

    def _differ(self, row: RowHistory, first: int, second: int) -> bool:
        """Return whether two attempts have different texts. The number 0 stands for no text."""
        if first == second or not (first and second):
            return first != second
        texts = {row.corrected_text(number) or self._journal.attempt(number).text for number in (first, second)}
        return len(texts) > 1
