"""Find the steps that have left a job since its joined output was last written, by being renamed or removed."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.errors import BulkgenError
from bulkgen.io.storage import get_storage, is_remote, is_same_location
from bulkgen.output.locations import find_journal, resolve_against_output
from bulkgen.output.parquet import read_joined_manifest, read_manifest
from bulkgen.output.writer import relative_to_output
from bulkgen.records import DAY_S, JoinedManifest, RequestTemplate, SentBatch, UsageTotals
from bulkgen.send.spend_dates import total_with_corrected_days
from bulkgen.state.batches import BatchStore
from bulkgen.state.database import has_journal, open_to_read
from bulkgen.state.ledger import usage_by_run


class FormerStep(NamedTuple):
    name: str
    output: str
    template: RequestTemplate | None
    # The amounts for each day include what the open batches have reserved, since no run will learn their cost.
    totals: UsageTotals
    # The number of requests in open batches.
    in_batches: int
    output_id: str | None


class FormerSpend(NamedTuple):
    """What the steps that have left a job had spent. The keys are their outputs, as the joined output names them."""

    totals: dict[str, UsageTotals]
    output_ids: dict[str, str]


def find_former_steps(sessions: StepSessions) -> list[FormerStep]:
    """Return the steps whose outputs the job no longer has, unless the joined output has recorded that they left."""
    joined = read_joined_manifest(sessions.output_path)
    known = [session.files.output for session in sessions.steps.values()]
    known += [resolve_against_output(sessions.files.output, output) for output in joined.former_spend] if joined else []
    former: list[FormerStep] = []
    for name, output in _list_candidates(sessions, joined, known):
        if not _is_among(output, known):
            known.append(output)
            # A former step's files need not be readable any more.
            with suppress(BulkgenError):
                former += filter(None, [_read_step(sessions, name, output)])
    return former


def find_former_spend(sessions: StepSessions) -> FormerSpend:
    """Return what each step that has ever left the job spent, unless a current step has taken its output over."""
    location = sessions.files.output
    joined = read_joined_manifest(sessions.output_path)
    in_use = [session.files.output for session in sessions.steps.values()]
    recorded = joined.step_spend | joined.former_spend if joined else {}
    output_ids = dict(joined.output_ids) if joined else {}
    for step in find_former_steps(sessions):
        output = relative_to_output(step.output, location)
        recorded[output] = step.totals
        if step.output_id:
            output_ids[output] = step.output_id
    ids_in_use = {journal.state().last_run.output_id for journal in sessions.journals.values()} - {None}
    spend = {
        output: totals
        for output, totals in recorded.items()
        if not (_is_among(resolve_against_output(location, output), in_use) or output_ids.get(output) in ids_in_use)
    }
    return FormerSpend(spend, {output: output_ids[output] for output in spend if output in output_ids})


def _list_candidates(
    sessions: StepSessions, joined: JoinedManifest | None, known: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield the name and the output of each step that the job may have had."""
    location = sessions.files.output
    for step in joined.steps if joined else ():
        yield step.name, resolve_against_output(location, step.output)
    for session in sessions.steps.values():
        job_state = session.journal.state()
        if job_state.joined_output == relative_to_output(location, session.files.output):
            yield from (
                (name, resolve_against_output(location, other)) for other, name in job_state.known_steps.items()
            )
    if is_remote(location):
        return
    # A step that was killed in its first run has only a journal.
    path = Path(location)
    for journal_path in sorted(path.parent.glob(f"{glob.escape(path.stem)}.*.journal")):
        output = str(journal_path.with_suffix(""))
        if _is_among(output, known):
            continue
        names = []
        with suppress(BulkgenError), open_to_read(journal_path, lambda _: None) as journal:
            job_state = journal.state()
            if job_state.joined_output == path.name:
                names = [name for name, other in job_state.step_outputs.items() if other == Path(output).name]
        yield from ((name, output) for name in names)


def _read_step(sessions: StepSessions, name: str, output: str) -> FormerStep | None:
    """Read a step from its journal, or else from its output. Return None if it has neither."""
    with get_storage(output).fetch(sessions.context.interrupts.raise_if_interrupted) as path:
        manifest = read_manifest(path)
    journal_path = Path(find_journal(output, manifest))
    if has_journal(journal_path):
        now = sessions.context.clock.wall()
        today = int(now // DAY_S)
        with open_to_read(journal_path, lambda _: None) as journal:
            batches = BatchStore(journal)
            usd, tokens = batches.total_reserved()
            reserved = UsageTotals(usd_by_day={today: usd}, tokens_by_day={today: tokens})
            totals = total_with_corrected_days(usage_by_run(journal), now).plus(reserved)
            job_state = journal.state()
            if manifest and manifest.version not in job_state.output_versions.names:
                # Another machine has run the step since.
                totals = totals.plus(manifest.totals.minus(job_state.output_versions.current_totals))
            template = journal.last_request_template()
            return FormerStep(name, output, template, totals, _count_open(batches.all()), job_state.last_run.output_id)
    if manifest is None:
        return None
    template = manifest.last_request_template
    return FormerStep(
        name, output, template, manifest.totals, _count_open(manifest.batches), manifest.last_run.output_id
    )


def _count_open(batches: list[SentBatch]) -> int:
    return sum(batch.requests for batch in batches if not batch.is_collected)


def _is_among(output: str, others: list[str]) -> bool:
    return any(is_same_location(output, other) for other in others)
