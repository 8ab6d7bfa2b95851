"""Keeps `fill` from using an input that the guard refuses.

A broken export would give an import file with missing variants, and its blanks would be recorded as the facts behind
the generated texts.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bulkgen.cancellation import never_cancelled
from bulkgen.commands.support.session import Session
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, RunError
from bulkgen.io.sources import is_rereadable
from bulkgen.io.storage import get_storage
from bulkgen.output.chain import ChainedOutput
from bulkgen.output.locations import find_journal
from bulkgen.plan.fingerprint import Fingerprint, digest_input
from bulkgen.plan.guard import find_refusal
from bulkgen.plan.planner import build_plan
from bulkgen.plan.prepare import prepare_job
from bulkgen.records import JobState
from bulkgen.state.database import has_journal, open_second_connection, open_to_read
from bulkgen.state.journal import Journal
from bulkgen.state.journal_copy import DamagedCopyError, JournalCopy, peek_at_copy

MAX_REFUSED_INPUTS = 20


def record_refusal(journal: Journal, input_digest: str, refusal: str) -> None:
    """Remember why the guard refused an input, unless the last run accepted it and only the job has changed."""
    with journal.update_state() as job_state:
        if input_digest != job_state.last_run.input_digest:
            refusals = job_state.refused_inputs | {input_digest: refusal}
            job_state.refused_inputs = dict(list(refusals.items())[-MAX_REFUSED_INPUTS:])


def require_accepted_input(
    session: Session, config: JobConfig, source: Path, earlier_outputs: Iterable[ChainedOutput], *, is_other_input: bool
) -> None:
    """Raise JobError if this job or an earlier one has refused the input, or if this job's next run would."""
    input_digest = digest_input(source)
    for output in earlier_outputs:
        if _was_refused(output, input_digest):
            raise JobError(
                f"Nothing was written, because the guard refused {config.files.input} in the job that writes "
                f"{output.name}. Run that job first."
            )
    job_state = session.journal.state()
    if config.reruns.on_change == "redo" or input_digest == job_state.last_run.input_digest:
        return
    refusal = job_state.refused_inputs.get(input_digest)
    # Another file may be another shop's export, which says nothing about the job's next run.
    if not (refusal or is_other_input):
        refusal = _predict_refusal(session, config)
    if refusal:
        raise JobError(f"Nothing was written, because the guard refuses a run on this input. {refusal}")


def _was_refused(output: ChainedOutput, input_digest: str) -> bool:
    journal_path = Path(find_journal(output.name, output.manifest))
    job_state = JobState()
    if has_journal(journal_path):
        with suppress(RunError), open_to_read(journal_path, lambda _: None) as journal:
            job_state = journal.state()
    header = peek_at_copy(output.name)
    if header and header.generation > job_state.shared_copy.generation:
        copy = JournalCopy(output.name, get_storage(output.name))
        with suppress(DamagedCopyError), copy.download(never_cancelled) as journal:
            job_state = journal.state()
    return input_digest in job_state.refused_inputs


def _predict_refusal(session: Session, config: JobConfig) -> str | None:
    """Plan the input with the last run's prompts, so that an edit of the job is not blamed on the input."""
    if not is_rereadable(config.files.input):
        return None
    check_cancelled = session.context.interrupts.raise_if_interrupted
    with (
        # `fill` needs none of the job's code, and has its own messages for an input that cannot be read.
        suppress(JobError),
        # The plan's temporary tables last as long as their connection.
        open_second_connection(Path(session.files.journal)) as journal,
        prepare_job(config, journal, check_cancelled) as current,
    ):
        prepared = current._replace(request_template=journal.last_request_template() or current.request_template)
        with build_plan(prepared, Fingerprint(prepared, journal.state()), journal, check_cancelled) as plan:
            return find_refusal(plan, journal, session.output_path)
    return None
