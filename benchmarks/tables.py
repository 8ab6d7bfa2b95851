"""The tables of results. A benchmark yields rows of these types, and their field names become the headings."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Speed(NamedTuple):
    benchmark: str
    job: str
    rows_a_second: str
    compared_with: str
    its_rows_a_second: str
    ratio: str


class Usage(NamedTuple):
    benchmark: str
    command: str
    rows: str
    time: str
    peak_memory: str
    journal: str


class Pacing(NamedTuple):
    benchmark: str
    limit: str
    share_used: str
    tenth_percentile: str
    lowest: str
    throttles_a_row: str
    highest: str


class Bill(NamedTuple):
    flags: str
    bill: str
    reported_cost: str


class PackBill(NamedTuple):
    pack: str
    requests: str
    tokens_in: str
    tokens_out: str
    bill: str


Row = Speed | Usage | Pacing | Bill | PackBill


def compare_speeds(benchmark: str, job: str, speed: float, baseline: str, baseline_speed: float) -> Speed:
    ratio = speed / baseline_speed
    return Speed(f"`{benchmark}`", job, f"{speed:,.0f}", baseline, f"{baseline_speed:,.0f}", f"{ratio:.2f}")


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_tables(rows: list[Row]) -> str:
    """Return a Markdown table for each type of row."""
    tables = []
    for row_type in (Speed, Usage, Pacing, Bill, PackBill):
        if lines := [format_row(row) for row in rows if isinstance(row, row_type)]:
            headings = [name.replace("_", " ").capitalize() for name in row_type._fields]
            tables.append("\n".join([format_row(headings), "|---" * len(headings) + "|", *lines]))
    return "\n\n".join(tables)


def replace_rows(page: str, benchmark: str, rows: list[Row]) -> str:
    """Return a Markdown page with these rows in place of the benchmark's earlier ones. Bills are left out."""
    lines = "".join(f"{format_row(row)}\n" for row in rows if not isinstance(row, Bill | PackBill))
    return re.sub(rf"(?m)(^\| `{benchmark}` \|.*\n)+", lambda _: lines, page)
