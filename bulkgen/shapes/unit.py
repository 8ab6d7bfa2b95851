"""What passes between the stages: one input row, or one group of them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from bulkgen.inputs.arrow import storable_values
from bulkgen.inputs.batch import Batch
from bulkgen.inputs.cells import plain
from bulkgen.prompts.row_view import RowView
from bulkgen.text import Json


class Member(Struct, gc=False):
    # As prompts see it, and as it goes into the output. The two are one object unless they differ.
    seen: Json
    carried: Json


class Unit(Struct, gc=False):
    line: int
    # Of its first row among the input's, from 1.
    number: int
    members: list[Member]
    problem: str = ""
    group: str | None = None


class GroupRows(NamedTuple):
    """The raw value of `rows` in a template."""

    rows: list[Json]


def units_of(batch: Batch, first_number: int) -> Iterator[Unit]:
    carried = batch.rows
    if batch.table is not None:
        cells = zip(*map(storable_values, batch.table.columns), strict=True)
        carried = [dict(zip(batch.names, each, strict=True)) for each in cells] or carried
    for number, (line, seen, kept) in enumerate(zip(batch.lines, batch.rows, carried, strict=True), first_number):
        yield Unit(line, number, [Member(seen, kept)], batch.problems.get(line, ""))


def folded(members: list[Member]) -> Member:
    """Each column takes its first value that is not blank."""
    if len(members) == 1:
        return members[0]
    seen: Json = {}
    carried: Json = {}
    filled: set[str] = set()
    for member in members:
        for name, value in member.seen.items():
            if name not in filled and ((is_filled := _is_filled(value)) or name not in seen):
                seen[name], carried[name] = value, member.carried.get(name)
                if is_filled:
                    filled.add(name)
    return Member(seen, carried)


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else plain(value) not in (None, [], {})


def seeing_groups(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`convert`, for rows that have `rows`."""

    def converted(value: Any) -> Any:
        return [RowView(row, convert) for row in value.rows] if type(value) is GroupRows else convert(value)

    return converted
