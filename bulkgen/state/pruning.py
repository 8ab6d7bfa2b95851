"""Drops texts from the journal, and gives the room back."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import structs

from bulkgen.records import APPROVED, EDIT, NOTHING
from bulkgen.state.journal import Journal
from bulkgen.text import encode_json


class Freed(NamedTuple):
    answers: int
    requests: int


def prune_texts(journal: Journal, needed: Iterable[int], cutoff: float) -> Freed:
    """Free the texts of attempts that are not `needed` and were last used before `cutoff`. Their figures stay.

    A text was last used when it was bought, when it left the output, or when a row that showed it left the input.
    What an editor wrote or approved always stays.
    """
    db = journal.db
    with journal.transaction():
        db.execute("CREATE TEMP TABLE needed (attempt INTEGER PRIMARY KEY)")
        db.executemany("INSERT OR IGNORE INTO needed VALUES (?)", zip(needed))
        db.execute("INSERT OR IGNORE INTO needed SELECT before FROM changes WHERE at > ?", (cutoff,))
        db.execute("INSERT OR IGNORE INTO needed SELECT number FROM attempts WHERE offers = ?", (EDIT,))
        db.execute("INSERT OR IGNORE INTO needed SELECT attempt FROM verdicts WHERE says = ?", (APPROVED,))
        db.execute(
            "INSERT OR IGNORE INTO needed SELECT answer FROM lines JOIN rows ON number = row WHERE left_at > ?",
            (cutoff,),
        )
        answers = _drop_replies(journal, cutoff)
        requests = db.execute(
            """UPDATE requests SET body = NULL WHERE body NOT NULL
            AND number NOT IN (SELECT request FROM attempts WHERE number IN needed)
            AND number NOT IN (SELECT request FROM links JOIN rows ON rows.number = row
                               JOIN requests q ON q.number = request WHERE position AND q.hash = rows.hash)"""
        ).rowcount
        db.execute("UPDATE verdicts SET text = '' WHERE text != '' AND attempt NOT IN needed")
        db.execute("DELETE FROM tool_results WHERE attempt NOT IN needed")
    db.executescript("DROP TABLE needed; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
    return Freed(answers, requests)


def _drop_replies(journal: Journal, cutoff: float) -> int:
    """An attempt that is too young for it joins the needed ones."""
    db, pack = journal.db, journal.compressor("pruned attempts").compress
    page = "SELECT number FROM attempts WHERE number > ? AND number NOT IN needed ORDER BY number LIMIT 2000"
    after = dropped = 0
    while numbers := db.execute(page, (after,)).fetchall():
        for (after,) in numbers:
            attempt = journal.attempt(after)
            if attempt.started_at > cutoff:
                db.execute("INSERT INTO needed VALUES (?)", (after,))
            elif attempt.text or attempt.reasoning or attempt.message or attempt.conversation:
                bare = structs.replace(
                    attempt,
                    text=None,
                    reasoning=None,
                    message=None,
                    conversation=None,
                    logprobs=None,
                    other_choices=None,
                )
                dropping = "UPDATE attempts SET offers = ?, record = ? WHERE number = ?"
                dropped += db.execute(dropping, (NOTHING, pack(encode_json(bare)), after)).rowcount
    return dropped
