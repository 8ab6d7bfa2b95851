"""What the commands that send have in common."""

from pathlib import Path

from bulkgen.events import Supervisor
from bulkgen.inputs.given import is_lasting
from bulkgen.inputs.source import format_of
from bulkgen.job.settings import Job
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal, Run
from bulkgen.money.books import Books
from bulkgen.money.budget import next_period
from bulkgen.plan.survey import Survey
from bulkgen.providers import url_of
from bulkgen.send.sent import Sent
from bulkgen.send.upkeep import Upkeep
from bulkgen.sites import Access, access_to, sites_of
from bulkgen.storage.place import is_remote
from bulkgen.wire.proxies import proxy_for


def access_for(job: Job) -> list[Access]:
    """For each endpoint. Finds the faults that need no lock and no scan to be seen."""
    if is_lasting(job.input) and not is_remote(job.input):
        format_of(Path(job.input))
    sites = sites_of(job)
    for site in sites:
        proxy_for(url_of(site.profile, ""))
    return list(map(access_to, sites))


def send_queued(
    survey: Survey, journal: Journal, run: Run, access: list[Access], supervisor: Supervisor, upkeep: Upkeep, rows: int
) -> Sent:
    sent = Sent(Books())
    if rows or (run.command != "preview" and BatchBook(journal).open()):
        from bulkgen.send.sender import Sender  # aiohttp is slow to load

        sent = Sender(survey, journal, run, access, supervisor, upkeep, rows).send()
    if sent.stop and sent.stop.reason == "budget":
        run.budget_renews_at = next_period(survey.brief.job.budget_per, supervisor.clock.wall())
    return end_run(journal, run, sent, supervisor.clock.wall())


def end_run(journal: Journal, run: Run, sent: Sent, now: float) -> Sent:
    run.ended_at, run.books = now, sent.books
    run.retired = dict(sent.retired or {})
    run.stopped, run.stop_message = sent.stop or (None, None)
    journal.save_run(run)
    return sent
