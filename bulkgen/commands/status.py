"""`status`, and the summary that every run ends with."""

from bulkgen.commands.session import Session, reading
from bulkgen.events import Observer
from bulkgen.job.invocation import Invocation
from bulkgen.journal.ledger import total_books
from bulkgen.money.books import Books
from bulkgen.plan.tally import Tally, tally
from bulkgen.summary import Summary


def summarise(session: Session, books: Books, counted: Tally | None = None) -> Summary:
    """`counted` is for a caller that has just made the tally."""
    counted = counted or tally(session.journal)
    return Summary(
        rows=counted.statuses.total(),
        ok=counted.statuses["ok"],
        failed=counted.statuses["failed"],
        pending=counted.statuses["pending"],
        skipped=counted.statuses["skipped"],
        stale=counted.stale,
        errors=dict(counted.errors.most_common()),
        error_examples=counted.examples,
        output=session.files.output,
        requests=books.requests,
        prompt_tokens=books.prompt_tokens,
        completion_tokens=books.completion_tokens,
        cost_usd=books.cost_usd and round(books.cost_usd, 10),
        estimated_requests=books.estimated,
        unpriced_requests=books.unpriced,
        billing_sources=books.billing_sources,
        models=books.models,
    )


def status(where: str, observer: Observer) -> tuple[Summary, Invocation, bool]:
    """The summary of all runs, how the last was started, and whether one is going on."""
    with reading(where, observer) as session:
        return (
            summarise(session, total_books(session.journal, live=session.running)),
            session.invocation,
            session.running,
        )
