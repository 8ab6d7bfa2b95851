"""Scans a job's input and decides what to do with each row, changing nothing. Every command that sends starts here."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from bulkgen.facts.scanned import Scanned
from bulkgen.inputs.carry import Carry
from bulkgen.journal.filled import FilledCells
from bulkgen.journal.journal import Journal
from bulkgen.journal.sharing import Pool
from bulkgen.journal.spool import Spool
from bulkgen.journal.steps import Steps
from bulkgen.output.edition import Edition, Places
from bulkgen.output.parquet import optional_columns
from bulkgen.plan.brief import Brief
from bulkgen.plan.counts import Counts
from bulkgen.plan.history import History
from bulkgen.plan.planner import Planner
from bulkgen.plan.scan import Scanner, require_printed_names
from bulkgen.plan.shortcuts import Fingerprint


class Survey(NamedTuple):
    brief: Brief
    spool: Spool
    steps: Steps
    carry: Carry
    scanned: Scanned
    counts: Counts
    pool: Pool
    filled: FilledCells
    is_reshaped_anew: bool

    def edition(self, run: int) -> Edition:
        job, scanned = self.brief.job, self.scanned
        return Edition(
            Places(job.input, job.output, job.journal),
            self.carry,
            self.brief.code.examiner.schema,
            optional_columns(
                job.review, dedupe=job.dedupe, has_endpoints=bool(job.endpoints), has_logprobs=scanned.asks_logprobs
            ),
            has_ids=scanned.has_ids,
            has_own_id_column=scanned.id_columns == {"id"} and not scanned.shape.each,
            run=run,
        )


@contextmanager
def surveying(
    brief: Brief,
    fingerprint: Fingerprint,
    journal: Journal,
    heed_stops: Callable[[], None],
    *,
    renders_all: bool = False,
) -> Iterator[Survey]:
    """`renders_all` is for a command that may send or show a settled row."""
    with closing(Carry()) as carry:
        spool, steps, pool = Spool(journal), Steps(journal), Pool(journal)
        filled = FilledCells(journal)
        with journal.snapshot():
            memory = journal.memory()
            may_skip = fingerprint.has_same_basis and fingerprint.tells_all and not (renders_all or brief.former)
            # With two id columns, which of them a row that is not rendered has used would be unknown.
            last_scan = memory.scanned if may_skip and len(memory.scanned.id_columns) <= 1 else None
            scanner = Scanner(brief, fingerprint.basis, journal, spool, filled, heed_stops)
            scanned = scanner.scan(carry, last_scan)
            spool.identities.find_history(has_ids=scanned.has_ids, same_basis=fingerprint.has_same_basis)
            if scanner.is_reshaped_anew:
                spool.identities.find_heirs()
            if brief.job.dedupe:
                pool.fill()
            planner = Planner(brief, journal, steps, pool, memory.last_run)
            planner.plan(spool, History(brief, journal, spool, pool, heed_stops), heed_stops)
        if not planner.counts.answered_before:  # later, one night's feed may lack a name that is right
            require_printed_names(scanned, brief.job.input)
        yield Survey(brief, spool, steps, carry, scanned, planner.counts, pool, filled, scanner.is_reshaped_anew)
