"""Find the steps that have left a job since its joined output was last written, by being renamed or removed."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.steps.session import StepSessions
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


def find_former_steps(sessions: StepSessions) -> list[FormerStep]:
    """Return the steps whose outputs the job no longer has, unless the joined output has recorded that they left."""
    joined = read_joined_manifest(sessions.output_path)
    known = [session.files.output for session in sessions.steps.values()]
    known += [resolve_against_output(sessions.files.output, output) for output in joined.former_spend] if joined else []
    former: list[FormerStep] = []
    for name, output in _list_candidates(sessions.files.output, joined, known):
        if not _is_among(output, known):
            known.append(output)
            # A former step's files need not be readable any more.
            with suppress(BulkgenError):
                former += filter(None, [_read_step(sessions, name, output)])
    return former


def find_former_spend(sessions: StepSessions) -> dict[str, UsageTotals]:
    """Return what each step that has ever left the job spent, by its output as the joined output names it."""
    location = sessions.files.output
    joined = read_joined_manifest(sessions.output_path)
    in_use = [session.files.output for session in sessions.steps.values()]
    spend = {
        output: totals
        for output, totals in (joined.former_spend if joined else {}).items()
        if not _is_among(resolve_against_output(location, output), in_use)
    }
    return spend | {relative_to_output(step.output, location): step.totals for step in find_former_steps(sessions)}


def _list_candidates(location: str, joined: JoinedManifest | None, known: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the output of each step that the job may have had."""
    for step in joined.steps if joined else ():
        yield step.name, resolve_against_output(location, step.output)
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
            return FormerStep(name, output, journal.last_request_template(), totals, _count_open(batches.all()))
    if manifest is None:
        return None
    template = manifest.request_templates.get(manifest.last_run.request_template or "")
    return FormerStep(name, output, template, manifest.totals, _count_open(manifest.batches))


def _count_open(batches: list[SentBatch]) -> int:
    return sum(batch.requests for batch in batches if not batch.is_collected)


def _is_among(output: str, others: list[str]) -> bool:
    return any(is_same_location(output, other) for other in others)
