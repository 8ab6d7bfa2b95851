"""The commands that only read: status, plan and show."""

from bulkgen.commands.session import Session, reading
from bulkgen.events import Observer
from bulkgen.job.invocation import Invocation
from bulkgen.journal import listing
from bulkgen.money.books import Books
from bulkgen.summary import Summary


def summarise(session: Session, books: Books) -> Summary:
    tally = listing.tally(session.journal)
    return Summary(
        rows=tally.statuses.total(),
        ok=tally.statuses["ok"],
        failed=tally.statuses["failed"],
        pending=tally.statuses["pending"],
        skipped=tally.statuses["skipped"],
        stale=tally.stale,
        errors=tally.errors,
        error_examples={code: {"id": row_id, "message": message} for code, (row_id, message) in tally.examples.items()},
        output=session.output,
        requests=books.requests,
        prompt_tokens=books.prompt_tokens,
        completion_tokens=books.completion_tokens,
        cost_usd=books.cost_usd and round(books.cost_usd, 10),
        estimated_requests=books.estimated,
        billing_sources=books.billing_sources,
        models=books.models,
    )


def status(where: str, observer: Observer) -> tuple[Summary, Invocation, bool]:
    """The summary of all runs, how the last was started, and whether one is going on."""
    with reading(where, observer) as session:
        return summarise(session, session.journal.books(live=session.running)), session.invocation, session.running
