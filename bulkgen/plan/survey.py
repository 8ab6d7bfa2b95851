"""Scans a job's input and decides every row's fate, changing nothing. Plan, preview, run and retry all start here."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from bulkgen.answers.kit import Kit
from bulkgen.decide import (
    DONE,
    FAILED,
    KEPT,
    SEND,
    SKIPPED,
    Facts,
    Retry,
    Rules,
    decide,
    is_as_before,
    replaces_an_answer,
)
from bulkgen.errors import JobError
from bulkgen.events import Interrupts
from bulkgen.inputs.carry import Carry
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Journal
from bulkgen.journal.spool import Spool
from bulkgen.plan.scan import Scanned, Scanner, recipe_of
from bulkgen.prompts.request import Recipe, digest
from bulkgen.storage.place import is_remote, place_of

BATCH_ROWS = 5000


@dataclass
class Counts:
    # new, changed, unchanged, failed, skipped and invalid: each row is one of them.
    kinds: Counter[str] = field(default_factory=Counter)
    # The error codes that failed rows have.
    codes: set[str] = field(default_factory=set)
    removed: int = 0
    answered_before: int = 0
    replaced: int = 0
    rejected: int = 0
    dropped: int = 0
    differing: int = 0
    to_send: int = 0
    bytes_to_send: int = 0
    first_to_send: int | None = None


@dataclass
class Survey:
    job: Job
    kit: Kit
    recipe: Recipe
    rules: Rules
    spool: Spool
    carry: Carry
    scanned: Scanned
    counts: Counts
    # The earlier recipes whose answers stay, until a redo.
    kept: list[str]

    @property
    def fingerprint(self) -> str:
        """All that shapes the output, apart from the rows' fates."""
        job = self.job
        return digest((self.carry.digest, self.recipe.name, job.id, job.where, job.input, job.journal, self.kept))


@contextmanager
def surveying(job: Job, journal: Journal, interrupts: Interrupts, retry: Retry | None = None) -> Iterator[Survey]:
    with ExitStack() as stack:
        source = Path(job.input)
        folder = None if is_remote(job.input) else source if source.is_dir() else source.parent
        kit = stack.enter_context(closing(Kit(job, folder)))
        carry = stack.enter_context(closing(Carry()))
        spool, recipe = Spool(journal), recipe_of(job, kit)
        with journal.snapshot():
            names = spool.recipes_in_use() if job.on_change == "keep" else journal.recall("kept") or []
            names = [] if job.on_change == "redo" else names
            former = {name: each for name, each in journal.recipes().items() if name in names and name != recipe.name}
            with place_of(job.input).fetched(interrupts.raise_if_any) as path:
                if is_remote(job.input) and not path.exists():
                    raise JobError(f"The input {job.input} does not exist. Check the bucket and the key.")
                scanned = Scanner(job, kit, path, recipe, former).scan(spool, carry, interrupts)
            if former:
                spool.find_keepable(has_ids=scanned.has_ids)
            survey = Survey(
                job, kit, recipe, Rules.of(job, kit.check_digest), spool, carry, scanned, Counts(), list(former)
            )
            fates = _fates(survey, journal, retry)
            while batch := list(islice(fates, BATCH_ROWS)):
                interrupts.raise_if_any()
                spool.add_fates(batch)
        yield survey


def _fates(survey: Survey, journal: Journal, retry: Retry | None) -> Iterator[tuple[Any, ...]]:
    job, counts, rules = survey.job, survey.counts, survey.rules
    counts.removed, counts.answered_before = survey.spool.rows_before()
    counts.dropped = counts.answered_before
    room = survey.scanned.rows if job.limit is None else job.limit
    unseen, settled = set(retry.ids if retry else ()), 0
    for row in survey.spool.facts():
        if job.check and not row.set_aside:
            row.rejected = _turned_down(survey, journal, row)
        fate = decide(row, rules)
        if unseen:
            unseen.discard(row.id)
        elif fate == DONE and row.fate_before == DONE and row.request == row.request_before and not row.only_previewed:
            # Nearly every row of a rerun, for which the rest comes to this.
            settled += 1
            yield row.position, fate, 0, row.request, 0, 0, 0
            continue
        replaces = replaces_an_answer(row, fate)
        counts.differing += not is_as_before(row, fate)
        send = (retry.wants(row, fate) if retry else fate == SEND) and counts.to_send < room
        counts.kinds["unchanged" if fate == DONE else _kind(row, fate)] += 1
        if row.code and row.state == "failed":
            counts.codes.add(row.code)
        counts.removed -= row.fate_before is not None
        counts.dropped -= row.content_before is not None
        if replaces:
            counts.replaced += 1
            counts.rejected += row.rejected
        if send:
            counts.to_send += 1
            counts.bytes_to_send += row.size
            counts.first_to_send = counts.first_to_send or row.position
        earlier = 0 if fate == DONE else _earlier(row, fate) or 0
        yield row.position, fate, +send, row.request or 0, earlier, +replaces, +row.rejected
    counts.kinds["unchanged"] += settled
    counts.removed -= settled
    counts.dropped -= settled
    if unseen:
        raise JobError(f'{job.input} has no row with the id "{min(unseen)}". `bulkgen status` lists failed rows.')


def _turned_down(survey: Survey, journal: Journal, row: Facts) -> bool:
    """Whether the check rejects the row's answer. One kept from before the schema is beyond what it can judge."""
    if (number := row.answer or (row.content_before if row.keepable else None)) is None:
        return False
    stored, schema = journal.attempt(number), survey.kit.schema
    if stored.tool_calls or (not row.answer and schema and schema.find(stored.text or "")[2]):
        return False
    return survey.kit.examine_now(survey.spool.data(row.position), stored.text or "").problem is not None


def _earlier(row: Facts, fate: str) -> int | None:
    """What the row shows while it has no good answer of its own."""
    own = None if row.only_previewed else row.answer
    return own or row.content_before if fate == SKIPPED else row.content_before or own


def _kind(row: Facts, fate: str) -> str:
    if row.set_aside:
        return "skipped" if fate == SKIPPED else "invalid"
    if fate == KEPT:
        return "unchanged"
    if fate == FAILED or row.state == "failed":
        return "failed"
    return "changed" if row.content_before or row.request_before not in (None, row.request) else "new"
