"""Holds each row's rubric for the length of a run, and finds the verdicts that a judge has already given."""

from typing import NamedTuple

import msgspec

from bulkgen.records import ALL_ROWS, JUDGED, Verdict
from bulkgen.state.journal import Journal
from bulkgen.state.writer import VERDICT_FIELDS, decode_verdict
from bulkgen.text import encode_json
from bulkgen.validation.judge import Rubric

_decode_rubric = msgspec.json.Decoder(Rubric).decode


class FoundJudgement(NamedTuple):
    """A stored JUDGED verdict."""

    verdict: Verdict
    # Whether it is in the history of the row that looked for it. If not, the row needs a copy, for its output.
    is_own: bool


class JudgementStore:
    """The rubrics are in a temporary table, which the scan fills. The verdicts are in the journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self._db.execute("CREATE TEMP TABLE IF NOT EXISTS rubrics (position INTEGER PRIMARY KEY, rubric BLOB)")
        self._compress = journal.compressor("rubrics").compress

    def add_rubric(self, position: int, rubric: Rubric) -> None:
        self._db.execute("REPLACE INTO rubrics VALUES (?, ?)", (position, self._compress(encode_json(rubric))))

    def rubric(self, position: int) -> Rubric | None:
        """Return the rubric of a staged row, or None if the row is skipped or could not be rendered."""
        stored = self._journal.scalar("SELECT rubric FROM rubrics WHERE position = ?", position)
        return _decode_rubric(self._journal.decompress(stored)) if stored else None

    def find(self, key: str, row: int, request: int) -> FoundJudgement | None:
        """Return the verdict that was bought under this key, for this row and request or else for any other."""
        is_visible = f"row IN (?2, {ALL_ROWS}) AND request = ?3"
        query = f"""SELECT {is_visible}, {VERDICT_FIELDS} FROM verdicts
            WHERE judge_key = ?1 AND says = '{JUDGED}' {{condition}} LIMIT 1"""
        # Many rows can share a key, so sorting their verdicts would take far longer than asking twice.
        for condition in (f"AND {is_visible}", ""):
            for is_own, *values in self._db.execute(query.format(condition=condition), (key, row, request)).fetchall():
                return FoundJudgement(decode_verdict(values, self._journal.decompress), bool(is_own))
        return None

    def last_verdict(self, row: int, request: int, attempt: int) -> Verdict | None:
        """Return the row's latest verdict on an attempt among those that have a judge's key."""
        query = f"""SELECT {VERDICT_FIELDS} FROM verdicts
            WHERE request = ? AND row IN (?, {ALL_ROWS}) AND attempt = ? AND judge_key != ''
            ORDER BY number DESC LIMIT 1"""
        results = self._db.execute(query, (request, row, attempt)).fetchall()
        return decode_verdict(results[0], self._journal.decompress) if results else None
