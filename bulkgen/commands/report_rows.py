"""Chooses the rows that a report's table holds, and cuts them to fit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.inputs.arrow import python_rows
from bulkgen.inputs.cells import printed
from bulkgen.output.parquet import COLUMNS, Manifest, read_schema, read_tables
from bulkgen.text import Json

MOST_ROWS = 2000
MOST_FAILED_ROWS = 1000
TABLE_BYTES = 6_000_000
MOST_INPUT_COLUMNS = 12
LONGEST_ANSWER = 3000
LONGEST_INPUT = 600
STANDING = ("status", "stale", "error_code")
OWN = (*STANDING, "id", "content", "tool_calls", "error_message", "request_id", "total_tokens")
# A row's status, whether it is stale, and its error code.
Standing = tuple[str, bool, str | None]


class TableRow(NamedTuple):
    position: int
    id: str
    status: str
    stale: bool
    inputs: list[tuple[str, str]]
    answer: str
    error_code: str
    error_message: str
    request_id: str
    tokens: int | None


@dataclass
class Rows:
    lines: list[TableRow] = field(default_factory=list)
    # Of the whole output.
    statuses: Counter[str] = field(default_factory=Counter)
    columns_left_out: int = 0


def choose_rows(path: Path, manifest: Manifest) -> Rows:
    """Failures first, then the rest. Each kind of row is sampled at even steps, so that a rare one still shows."""
    sizes = Counter(kind for table in read_tables(path, STANDING) for kind in _standings(table))
    shares = _shares({kind: size for kind, size in sizes.items() if kind[2]}, MOST_FAILED_ROWS)
    shares |= _shares({kind: size for kind, size in sizes.items() if not kind[2]}, MOST_ROWS - sum(shares.values()))
    inputs = dict(list(manifest.carried.items())[:MOST_INPUT_COLUMNS])
    others = {*COLUMNS.names, *manifest.optional, *manifest.carried.values()}
    fields = [name for name in read_schema(path).names if name not in others]
    seen: Counter[Standing] = Counter()
    lines: list[TableRow] = []
    for table in read_tables(path, list(dict.fromkeys([*OWN, *fields, *inputs.values()]))):
        places = []
        for place, kind in enumerate(_standings(table)):
            if seen[kind] * shares[kind] % sizes[kind] < shares[kind]:
                places.append(place)
            seen[kind] += 1
        for cells in python_rows(table.take(places)) if places else ():
            lines.append(_line(len(lines), dict(zip(table.column_names, cells, strict=True)), inputs, fields))
    rows = Rows(_fitted(_without_id_column(lines, inputs)), Counter(), len(manifest.carried) - len(inputs))
    for (status, _, _), size in sizes.items():
        rows.statuses[status] += size
    return rows


def _standings(table: Any) -> Iterator[Standing]:
    return zip(*(table[name].to_pylist() for name in STANDING), strict=True)


def _shares(sizes: dict[Standing, int], room: int) -> dict[Standing, int]:
    """Equal shares, where what a small kind cannot use goes to the larger ones."""
    shares = {}
    for place, kind in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[kind] = min(sizes[kind], room // (len(sizes) - place))
        room -= shares[kind]
    return shares


def _line(position: int, row: Json, inputs: dict[str, str], fields: list[str]) -> TableRow:
    typed = "\n".join(f"{name}: {printed(row[name])}" for name in fields if row[name] is not None)
    return TableRow(
        position=position,
        id=_cut(row["id"], 200),
        status=row["status"],
        stale=row["stale"],
        inputs=[
            (_cut(name, 60), _cut(text, LONGEST_INPUT)) for name, own in inputs.items() if (text := printed(row[own]))
        ],
        answer=_cut(typed or row["content"] or row["tool_calls"] or "", LONGEST_ANSWER),
        error_code=row["error_code"] or "",
        error_message=_cut(row["error_message"] or "", LONGEST_INPUT),
        request_id=_cut(row["request_id"] or "", 200),
        tokens=row["total_tokens"],
    )


def _without_id_column(lines: list[TableRow], names: Iterable[str]) -> list[TableRow]:
    repeats_id = next((name for name in names if all((name, line.id) in line.inputs for line in lines)), None)
    return [line._replace(inputs=[cell for cell in line.inputs if cell[0] != repeats_id]) for line in lines]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters)"


def _fitted(lines: list[TableRow]) -> list[TableRow]:
    failed = list(_within_size([line for line in lines if line.error_code], TABLE_BYTES // 2))
    rest = [line for line in lines if not line.error_code]
    room_each, kept = (TABLE_BYTES - sum(map(_size, failed))) / max(1, len(rest)), list[TableRow]()
    for kind in {(line.status, line.stale) for line in rest}:
        alike = [line for line in rest if (line.status, line.stale) == kind]
        kept += _within_size(alike, room_each * len(alike))
    return failed + sorted(kept)


def _size(line: TableRow) -> int:
    """At least what the line takes as HTML."""
    text = "".join([line.id, line.answer, line.error_message, line.request_id, *map("".join, line.inputs)])
    return len(text.encode()) + 4 * sum(map(text.count, "<>&\"'")) + 600 + 25 * len(line.inputs)


def _within_size(lines: list[TableRow], room: float) -> Iterator[TableRow]:
    """Thinned evenly, so that a sample stays spread over the whole."""
    share, spent, earned = room / max(1, len(lines)), 0, 0.0
    for line in lines:
        earned += share
        if spent <= earned:
            spent += _size(line)
            yield line
