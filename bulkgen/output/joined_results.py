"""Sums up the results that the steps of a job have for one row, and counts the joined rows.

A run can be stopped between two steps, so a later step may not have seen an earlier step's new text. `catch_up` gives
a reader the history that the later step's row will have once it has, and `decide` does the rest.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, structs

from bulkgen.records import NO_SOURCE, JoinedCounts, Json, LastRun, RowExample
from bulkgen.state.history import RowHistory
from bulkgen.state.step_sources import StepSources, follow_sources

# A joined row has the first of these that any of its steps has.
STATUS_PRECEDENCE = ("failed", "pending", "waiting", "ok", "skipped")


class StepRow(Struct, array_like=True, gc=False):
    """One step's result for a row."""

    id: str
    status: str
    stale: bool = False
    error_code: str | None = None
    error_message: str | None = None
    cost_usd: float | None = None
    # This is in microseconds since the epoch.
    changed_at: int | None = None
    # This is the published text, or its fields if the step has a schema.
    value: Any = None
    # This is the row's number in the step's own output, from 1.
    position: int = 0
    # Whether the row is skipped only because an earlier step had no text for it.
    awaits_text: bool = False
    # Whether an earlier row has the same id.
    is_repeat: bool = False
    # These two are read only when they are needed. The first has the source that stands for the row's text, followed by
    # those of its older texts that were not withdrawn. It is empty if the row has no text.
    sources: list[str] = []
    history: RowHistory | None = None
    # Whether the step's output has a text or a draft for the row that is left out here, because its source is gone.
    is_withheld: bool = False
    # These are the other columns of the step's output that the reader asked for.
    cells: Json | None = None


encode_step_row = msgspec.msgpack.Encoder().encode
decode_step_row = msgspec.msgpack.Decoder(StepRow).decode


class JoinedResult(NamedTuple):
    """The columns of a joined row that sum up its steps."""

    id: str
    status: str
    stale: bool
    error_step: str | None = None
    error_code: str | None = None
    error_message: str | None = None


def catch_up(row: RowHistory, earlier: Mapping[str, StepRow], last_run: LastRun) -> RowHistory:
    """Return a later step's row with the sources that these earlier steps have now. Nothing is stored.

    The row is returned as it is if nothing has changed, or if it still awaits a text and so has none of its own.
    """
    needed = last_run.needed_steps
    if row.scanned.source in ("", NO_SOURCE) or earlier.keys().isdisjoint(needed):
        return row
    # The last sources of a row are those of the steps that it needs. A step that lacks the row counts as unchanged.
    seen = row.scanned.source.split()[-len(needed) :]
    by_step = [earlier[name].sources if name in earlier else [old] for name, old in zip(needed, seen, strict=False)]
    new = StepSources(NO_SOURCE)
    if all(by_step):
        new = StepSources(
            " ".join(sources[0] for sources in by_step),
            " ".join(source for sources in by_step for source in sources[1:]),
            is_skipped=any(earlier[name].status == "skipped" for name in needed if name in earlier),
        )
    scanned = follow_sources(row.scanned, row.links, new, last_run)
    return row if scanned == row.scanned else structs.replace(row, scanned=scanned)


def join_results(row_id: str, names: Sequence[str], rows: Sequence[StepRow | None]) -> JoinedResult:
    """Sum up the results of a row's steps, which have these names. A step that lacks the row has None."""
    statuses: set[str] = set()
    stale = False
    is_unfinished = False
    for row in rows:
        # A run can be stopped between two steps, before the later one has seen the row or the text that it awaits.
        if row is None or (row.awaits_text and statuses == {"ok"}):
            is_unfinished = True
        else:
            statuses.add(row.status)
            stale = stale or row.stale
    if "failed" in statuses:
        name, failed = next(
            (name, row) for name, row in zip(names, rows, strict=True) if row and row.status == "failed"
        )
        return JoinedResult(row_id, "failed", stale, name, failed.error_code, failed.error_message)
    status = min(statuses, key=STATUS_PRECEDENCE.index)
    return JoinedResult(row_id, "pending" if is_unfinished and status == "ok" else status, stale)


def count_result(counts: JoinedCounts, result: JoinedResult) -> None:
    """Add one row to the counts."""
    counts.statuses[result.status] = counts.statuses.get(result.status, 0) + 1
    counts.stale += result.stale
    if code := result.error_code:
        counts.errors[code] = counts.errors.get(code, 0) + 1
        if code not in counts.examples:
            counts.examples[code] = RowExample(result.id, result.error_message or "", result.error_step or "")


def make_key(row_id: str, *, is_repeat: bool) -> str:
    """Return the key by which a row is joined. The repeat of an id must not get the texts of the first row."""
    return f"-{row_id}" if is_repeat else f"+{row_id}"
