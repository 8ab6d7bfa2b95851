"""Applies this release's reading of a reply to the answers that an earlier release stored.

Version 0.1.0 left a model's reasoning in the answer, and accepted some replies that the provider had filtered or given
up on. Version 0.2.0 copied those answers as they were. They are corrected once, when a journal is upgraded or is
restored from an older output.
"""

from collections.abc import Callable

from msgspec import structs

from bulkgen.providers.errors import TRUNCATED, classify_answer
from bulkgen.providers.parsing import set_reply_text
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import (
    ALL_ROWS,
    ANSWER,
    APPROVED,
    EDITOR_REJECTED,
    GAVE_UP,
    NO_CONTENT,
    UNDONE,
    Attempt,
    Verdict,
)
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter, flag_unwritten_changes, mark_dirty
from bulkgen.text import encode_json

PAGE_ATTEMPTS = 2000


def reread_answers(
    journal: Journal, now: float, *, first_attempt: int = 1, on_page: Callable[[], None] = lambda: None
) -> None:
    """Correct or withdraw each stored answer that would be read differently today. Call this inside a transaction."""
    db = journal.db
    db.execute("CREATE TEMP TABLE reread (attempt INTEGER PRIMARY KEY, request INTEGER)")
    compress = journal.compressor("attempts").compress
    query = f"""SELECT number, request, record FROM attempts WHERE number >= ? AND offers = {ANSWER}
        ORDER BY number LIMIT {PAGE_ATTEMPTS}"""
    while page := db.execute(query, (first_attempt,)).fetchall():
        for number, request, record in page:
            stored = journal.decode_record(record)
            attempt, failure = _reread(stored)
            if failure and attempt.text and _is_approved(journal, request, number):
                failure = None
            if failure is None and attempt.text == stored.text:
                continue
            statement = "UPDATE attempts SET offers = ?, record = ? WHERE number = ?"
            db.execute(statement, (NO_CONTENT if failure else ANSWER, compress(encode_json(attempt)), number))
            db.execute("INSERT INTO reread VALUES (?, ?)", (number, request))
            if failure and failure.kind is FailureKind.ROW_FAILURE:
                _give_up(journal, request, attempt, failure)
        first_attempt = page[-1][0] + 1
        on_page()
    if journal.scalar("SELECT 1 FROM reread"):
        db.execute("UPDATE lines SET changed_at = ? WHERE shown IN (SELECT attempt FROM reread)", (int(now * 1e6),))
        mark_dirty(journal, requests="SELECT request FROM reread")
        flag_unwritten_changes(journal)
    db.execute("DROP TABLE reread")


def is_misread(text: str, finish_reason: str | None) -> bool:
    """Return whether `reread_answers` would correct or withdraw a stored answer with this text."""
    reply, failure = _read_reply(text, "", finish_reason, has_tool_calls=False)
    return failure is not None or reply.text != text


def _reread(attempt: Attempt) -> tuple[Attempt, CallFailure | None]:
    """Return the attempt with its text as it is read today, and the failure if that leaves it without an answer."""
    reply, failure = _read_reply(
        attempt.text or "", attempt.reasoning or "", attempt.finish_reason, has_tool_calls=bool(attempt.message)
    )
    if (reply.text or "") != (attempt.text or ""):
        attempt = structs.replace(attempt, text=reply.text, reasoning=reply.reasoning)
    return attempt, failure


def _read_reply(
    text: str, reasoning: str, finish_reason: str | None, *, has_tool_calls: bool
) -> tuple[Reply, CallFailure | None]:
    reply = Reply()
    set_reply_text(reply, text, reasoning)
    has_answer = has_tool_calls or bool((reply.text or "").strip())
    failure = classify_answer(finish_reason, None, has_answer)
    # The job's rules decide about a truncated text.
    return reply, None if failure is TRUNCATED and has_answer else failure


def _is_approved(journal: Journal, request: int, attempt: int) -> bool:
    query = "SELECT 1 FROM verdicts WHERE request = ? AND attempt = ? AND says = ?"
    return bool(journal.scalar(query, request, attempt, APPROVED))


def _give_up(journal: Journal, request: int, attempt: Attempt, failure: CallFailure) -> None:
    """Fail the request as a run would have, so that it is not paid for again, unless more has happened to it since."""
    has_later_attempt = journal.scalar(
        "SELECT 1 FROM attempts WHERE request = ? AND number > ?", request, attempt.number
    )
    query = "SELECT 1 FROM verdicts WHERE request = ? AND says IN (?, ?, ?)"
    if has_later_attempt or journal.scalar(query, request, GAVE_UP, EDITOR_REJECTED, UNDONE):
        return
    max_tokens = journal.scalar("SELECT max_tokens FROM links JOIN rows ON number = row WHERE request = ?", request)
    verdict = Verdict(attempt.number, GAVE_UP, attempt.run, code=failure.code, message=failure.message)
    verdict.rules_fingerprint = journal.state().last_run.rules.failure_fingerprint(failure.code, max_tokens)
    writer = JournalWriter(journal)
    writer.add_verdict(ALL_ROWS, request, verdict)
    writer.commit()
