"""What the commands that send have in common."""

from pathlib import Path

from bulkgen.config.settings import JobConfig
from bulkgen.io.formats import format_of
from bulkgen.io.sources import is_rereadable
from bulkgen.io.storage import is_remote
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import Credentials, endpoint_configs, load_credentials, proxy_for
from bulkgen.providers.profiles import url_of
from bulkgen.records import Run, UsageTotals
from bulkgen.runtime import RunContext
from bulkgen.send.budget import next_period
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.stops import SendResult
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal


def credentials_for(config: JobConfig) -> list[Credentials]:
    """For each endpoint. Finds the faults that need no lock and no scan to be seen."""
    if is_rereadable(config.files.input) and not is_remote(config.files.input):
        format_of(Path(config.files.input))
    endpoints = endpoint_configs(config)
    for endpoint in endpoints:
        proxy_for(url_of(endpoint.profile, ""))
    return list(map(load_credentials, endpoints))


def send_queued(
    plan: Plan,
    journal: Journal,
    run: Run,
    credentials: list[Credentials],
    context: RunContext,
    checkpointer: Checkpointer,
    rows: int,
) -> SendResult:
    sent = SendResult(UsageTotals())
    if rows or (run.command != "preview" and BatchStore(journal).open()):
        from bulkgen.send.scheduler import send_rows  # aiohttp is slow to load

        sent = send_rows(plan, journal, run, credentials, context, checkpointer, rows)
    if sent.stop and sent.stop.reason == "budget":
        run.budget_renews_at = next_period(plan.prepared.config.costs.budget_per, context.clock.wall())
    return end_run(journal, run, sent, context.clock.wall())


def end_run(journal: Journal, run: Run, sent: SendResult, now: float) -> SendResult:
    run.ended_at, run.totals = now, sent.totals
    run.retired = dict(sent.retired or {})
    run.stopped, run.stop_message = sent.stop or (None, None)
    journal.save_run(run)
    return sent
