"""Drops old texts from the journal, and shrinks its file."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import structs

from bulkgen.records import APPROVED, EDIT, JUDGE, JUDGEMENT, NO_CONTENT, conversation_purpose
from bulkgen.state.journal import Journal
from bulkgen.state.writer import mark_dirty
from bulkgen.text import encode_json

PAGE_ATTEMPTS = 2000


class PrunedCounts(NamedTuple):
    """The numbers of answers and request bodies that were dropped."""

    answers: int
    requests: int


def prune_texts(journal: Journal, needed: Iterable[int], cutoff: float) -> PrunedCounts:
    """Drop the texts of attempts that are not in `needed` and were last used before `cutoff`. Their usage is kept.

    A text counts as used when it was requested, when it left the output, and when a row that had it was removed from
    the input. A text that an editor wrote or approved is always kept.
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
        db.execute("CREATE TEMP TABLE dropped (attempt INTEGER PRIMARY KEY)")
        dropped_answers = _drop_replies(journal, cutoff)
        if dropped_answers:
            # The output lists the hashes of each row's older texts.
            mark_dirty(journal, requests="SELECT request FROM attempts WHERE number IN dropped")
        dropped_requests = db.execute(
            """UPDATE requests SET body = NULL WHERE body NOT NULL
            AND number NOT IN (SELECT request FROM attempts WHERE number IN needed)
            AND number NOT IN (
                SELECT request FROM links JOIN rows ON rows.number = row JOIN requests linked ON linked.number = request
                WHERE position AND linked.hash = rows.hash
            )"""
        ).rowcount
        db.execute("UPDATE verdicts SET text = '' WHERE text != '' AND attempt NOT IN needed")
        db.execute("DELETE FROM tool_results WHERE attempt NOT IN needed")
    db.executescript("DROP TABLE needed; DROP TABLE dropped; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
    return PrunedCounts(dropped_answers, dropped_requests)


def _drop_replies(journal: Journal, cutoff: float) -> int:
    """Drop the texts of unneeded attempts, and return how many had any.

    Those attempts are added to the table `dropped`, and recent attempts to `needed`.
    """
    db = journal.db
    compress = journal.compressor("pruned attempts").compress
    query = f"""SELECT number FROM attempts WHERE number > ? AND number NOT IN needed
        ORDER BY number LIMIT {PAGE_ATTEMPTS}"""
    last_number = 0
    dropped = 0
    while page := db.execute(query, (last_number,)).fetchall():
        for (number,) in page:
            attempt = journal.attempt(number)
            if attempt.started_at > cutoff:
                db.execute("INSERT INTO needed VALUES (?)", (number,))
            elif attempt.text or attempt.reasoning or attempt.message or attempt.conversation:
                pruned = structs.replace(
                    attempt,
                    text=None,
                    reasoning=None,
                    message=None,
                    conversation=None,
                    other_prompt=None,
                    logprobs=None,
                    other_choices=None,
                    purpose=attempt.purpose or conversation_purpose(attempt.conversation),
                )
                kind = JUDGEMENT if attempt.purpose == JUDGE else NO_CONTENT
                statement = "UPDATE attempts SET offers = ?, record = ? WHERE number = ?"
                dropped += db.execute(statement, (kind, compress(encode_json(pruned)), number)).rowcount
                db.execute("INSERT INTO dropped VALUES (?)", (number,))
        (last_number,) = page[-1]
    return dropped
