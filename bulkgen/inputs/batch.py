"""What every reader yields, and what it is told."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bulkgen.text import Json

MAX_ROW_BYTES = 32 << 20
TOO_LONG = f"it is above the limit of {MAX_ROW_BYTES >> 20} MB for one row"
BATCH_ROWS = 2000
BATCH_BYTES = 2 << 20


class Layout(NamedTuple):
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    # Column names that the job uses, which help to tell a header from a title.
    expected: tuple[str, ...] = ()


@dataclass
class Batch:
    lines: list[int] = field(default_factory=list)
    rows: list[Json] = field(default_factory=list)
    # Why a row cannot be used, by its line.
    problems: dict[int, str] = field(default_factory=dict)
    # The same rows as Arrow, from a format that has its own types.
    table: Any = None


def batched(rows: Iterable[tuple[int, Json, str | None, int]]) -> Iterator[Batch]:
    """Group (line, row, problem, size) so that a batch is small in rows and in bytes."""
    batch, held = Batch(), 0
    for line, row, problem, size in rows:
        batch.lines.append(line)
        batch.rows.append(row)
        if problem:
            batch.problems[line] = problem
        if (held := held + size) > BATCH_BYTES or len(batch.rows) >= BATCH_ROWS:
            yield batch
            batch, held = Batch(), 0
    if batch.rows:
        yield batch
