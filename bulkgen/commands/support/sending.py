"""What `run`, `retry`, `preview` and `compare` share: loading the credentials, and sending the queued rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bulkgen.commands.support.files import never_run_error, require_job_files
from bulkgen.commands.support.run_records import record_errors
from bulkgen.commands.support.session import Session, open_session
from bulkgen.config.documents import describe_literal_path
from bulkgen.config.job_files import require_variables_to_plan
from bulkgen.config.settings import JobConfig
from bulkgen.config.variables import list_names
from bulkgen.errors import JobError
from bulkgen.io.formats import detect_format
from bulkgen.io.sources import is_local_path
from bulkgen.io.storage import get_storage, is_remote
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import Credentials, find_proxy, load_credentials
from bulkgen.providers.profiles import build_url
from bulkgen.providers.routes import all_endpoint_configs
from bulkgen.records import Run, UsageTotals
from bulkgen.runtime import RunContext
from bulkgen.send.budget import next_period_start
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.stops import SendResult
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal


@contextmanager
def open_session_to_send(
    config: JobConfig, context: RunContext, command: str
) -> Iterator[tuple[Session, list[Credentials]]]:
    """Load the credentials and open the session. An error in either, or in the block, is recorded in the journal."""
    with record_errors(lambda: config, command, context):
        if command == "retry":
            require_job_files(config.files)
        credentials = load_job_credentials(config)
        with open_session(config, context) as session:
            # A preview, or a run that was refused, leaves a journal without starting the job.
            if command == "retry" and session.journal.state().last_run.request_template is None:
                raise never_run_error(config.files)
            yield session, credentials


def load_job_credentials(config: JobConfig) -> list[Credentials]:
    """Return the credentials of the job's endpoints, followed by those of its routes.

    This also raises JobError for an unreadable input or a bad proxy, which can be found before taking the lock.
    """
    require_readable_input(config)
    _reject_literal_remote_output(config.files.literal_output)
    endpoints = all_endpoint_configs(config)
    for endpoint in endpoints:
        find_proxy(build_url(endpoint.profile, ""))
    return [load_credentials(endpoint) for endpoint in endpoints]


def require_readable_input(config: JobConfig) -> None:
    """Raise JobError if the input is local, and is missing or of no known format, or if a variable is missing."""
    require_variables_to_plan(config)
    if is_local_path(config.files.input):
        detect_format(Path(config.files.input))


def create_checkpointer(session: Session, plan: Plan, run: Run) -> Checkpointer:
    spec = plan.output_spec(run.number)
    config = plan.prepared.config
    return Checkpointer(
        config.files, spec, session.storage, session.output_path, session.context, patience_s=config.retries.patience
    )


def send_queued(
    session: Session,
    plan: Plan,
    run: Run,
    credentials: list[Credentials],
    checkpointer: Checkpointer,
    row_count: int,
    earlier: SendResult | None = None,
) -> SendResult:
    """Send the rows that the plan has queued, collect any open batches, and save the run's totals.

    `earlier` is the result so far of a run that sends more than once.
    """
    journal = session.journal
    context = session.context
    result = SendResult(UsageTotals())
    if row_count or (run.command != "preview" and BatchStore(journal).open_batches()):
        from bulkgen.send.scheduler import send_rows  # aiohttp is slow to load

        result = send_rows(plan, journal, run, credentials, context, checkpointer, row_count)
    if earlier:
        result = SendResult(
            earlier.totals.plus(result.totals),
            result.stop,
            result.rate_limits or earlier.rate_limits,
            (earlier.retired or {}) | (result.retired or {}),
        )
    save_send_result(journal, run, result, context.clock.wall(), plan.prepared.config.costs.budget_per)
    return result


def save_send_result(journal: Journal, run: Run, result: SendResult, now: float, budget_per: str) -> None:
    """Save what a run spent and why it stopped. The run stays open until the output has been written."""
    run.ended_at = now
    run.totals = result.totals
    run.retired = dict(result.retired or {})
    run.stopped = result.stop.reason if result.stop else None
    run.stop_message = result.stop.message if result.stop else None
    run.budget_renews_at = next_period_start(budget_per, now) if run.stopped == "budget" else None
    journal.save_run(run)


def _reject_literal_remote_output(url: str) -> None:
    """Raise JobError if version 0.2.0, which expanded nothing, wrote to this URL. Loading has checked local paths."""
    if not (is_remote(url) and list_names(url)):
        return
    try:
        exists = bool(get_storage(url).read_end(1))
    except JobError:
        return  # The text is no valid URL, as when the variable is in the bucket's name.
    if exists:
        raise JobError(describe_literal_path("output", url))
