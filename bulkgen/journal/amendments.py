"""Adds what people decide to the journal, between runs. Each row that this touches is no longer settled."""

from bulkgen.facts.attempt import Attempt
from bulkgen.facts.row import ALL_ROWS, APPROVED, EDIT, Facts, Outcome, Verdict
from bulkgen.journal.filing import link_row, share_request
from bulkgen.journal.journal import Journal
from bulkgen.journal.recorder import Recorder
from bulkgen.wire.reply import Usage


class Amendments:
    """For use within one transaction."""

    def __init__(self, journal: Journal, now: float) -> None:
        self._journal, self._now = journal, now
        self._recorder = Recorder(journal, "edits")
        self._latest_run = journal.next_number("runs") - 1
        self._recipe = journal.memory().last_run.recipe or ""
        self._has_any = False
        journal.db.execute("CREATE TEMP TABLE amended (request INTEGER PRIMARY KEY)")

    def say(self, row: int, request: int, attempt: int, says: str, *, note: str = "", code: str = "") -> None:
        """`row` may be ALL_ROWS."""
        self._recorder.judged(row, request, Verdict(attempt, says, self._latest_run, code=code, message=note))
        self._recorder.commit()
        self._journal.db.execute("INSERT OR IGNORE INTO amended VALUES (?)", (request,))
        self._has_any = True

    def link(self, rows: list[Facts], request_hash: str) -> dict[int, list[int]]:
        """The rows' numbers, by their request with that hash. Those that had none share a new one."""
        by_request: dict[int, list[int]] = {}
        new = 0
        for row in rows:
            request = next((link.request for link in row.links if link.hash == request_hash), 0)
            if not request and new:
                share_request(self._journal, row.number, new, "", self._recipe, 0)
            elif not request:
                new = link_row(self._journal, row.number, request_hash, self._recipe, 0)
            by_request.setdefault(request or new, []).append(row.number)
        return by_request

    def edit(self, rows: list[Facts], request_hash: str, text: str, note: str, source: str) -> None:
        """`source` marks the sheet's line, and is kept where a reply has its completion id."""
        for request, numbers in self.link(rows, request_hash).items():
            number = self._journal.next_attempt()
            attempt = Attempt(number, 0, rows[0].entry.id, self._now, None, Usage(), text=text, restored=0)
            attempt.completion_id = source
            self._recorder.closed(request, Outcome(number, EDIT, private=1), attempt)
            for row in numbers:
                self._recorder.claimed(row, number)
            self.say(ALL_ROWS, request, number, APPROVED, note=note)

    def finish(self) -> None:
        if self._has_any:
            self._journal.db.execute(
                "UPDATE lines SET settled = '' WHERE row IN (SELECT row FROM links WHERE request IN amended)"
            )
            note_amended(self._journal)
        self._journal.db.execute("DROP TABLE amended")


def note_amended(journal: Journal) -> None:
    with journal.remembering() as memory:
        memory.is_amended, memory.published_source = True, None
