"""Tests exports to CSV, xlsx, JSONL and Parquet."""

import csv
import io
import json
from datetime import UTC, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import MockAnswer, MockError
from workspace import prompt_rows

from bulkgen import JobError
from bulkgen.commands.support.time_range import TimeRange
from bulkgen.io.cells import escape_formula
from bulkgen.output import exports
from bulkgen.output.exports import format_cell, write_export
from bulkgen.output.parquet import table_from_rows

AWKWARD_TEXTS = ["=1+1", " @cmd", "-5", "007", "<r>x</r>", "http://example.com", "a\x1b[2J\nb"]
# These are the characters that matter to CSV quoting and to the escaping of formulas.
CELL_TEXTS = st.none() | st.text(' \t\r\n\u00a0\u2003\x1c",=+-@1aé', max_size=5)
CSV_ROWS = st.tuples(CELL_TEXTS, st.none() | st.integers(-9, 9), st.none() | st.booleans())


def export_to(ws, name, **selection):
    return ws.open_job().export(name, **selection)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_text_stays_text_in_every_format(ws, provider):
    provider.script = lambda request: MockAnswer(request.prompt)
    ws.job([{"prompt": text} for text in AWKWARD_TEXTS])
    ws.run()
    _, *escaped_rows = read_csv(export_to(ws, "a.csv", columns="content"))
    assert [row[0] for row in escaped_rows] == ["'=1+1", "' @cmd", *AWKWARD_TEXTS[2:]]
    _, *raw_rows = read_csv(export_to(ws, "b.csv", columns="content", raw=True))
    assert [row[0] for row in raw_rows] == AWKWARD_TEXTS
    lines = export_to(ws, "a.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["content"] for line in lines] == AWKWARD_TEXTS
    assert b"bulkgen_state" not in lines[0]
    column = openpyxl.load_workbook(export_to(ws, "a.xlsx", columns="content")).active["A"][1:]
    assert [cell.value for cell in column[:-1]] == AWKWARD_TEXTS[:-1]
    assert {cell.data_type for cell in column} == {"s"}
    assert "\x1b" not in ws.cli("show", "job.toml", 7).stdout


def test_rows_and_columns_can_be_filtered(ws, provider):
    provider.script = lambda request: MockError(400) if request.prompt == "topic 1" else None
    ws.job(prompt_rows(2))
    ws.run()
    since = datetime.now(UTC).isoformat()
    ws.input(prompt_rows(3))
    ws.run()
    assert read_csv(export_to(ws, "a.csv", columns="ID", since=since)) == [["id"], ["q2"]]
    assert read_csv(export_to(ws, "a.csv", columns="id", since="1h")) == [["id"], ["q0"], ["q2"]]
    assert read_csv(export_to(ws, "a.csv", columns="error code,id", status=["failed"])) == [
        ["error_code", "id"],
        ["http_400", "q1"],
    ]
    with pytest.raises(JobError, match='"content"'):
        export_to(ws, "a.csv", columns="contnet")


def test_data_too_large_for_a_sheet_is_refused_and_the_old_file_stays(ws, provider, monkeypatch):
    provider.script = lambda request: MockAnswer("x" * 40_000)
    ws.job(prompt_rows(3))
    ws.run()
    old = ws.write("a.xlsx", "old")
    with pytest.raises(JobError, match='"content" in row 1 has 40,000'):
        export_to(ws, "a.xlsx")
    monkeypatch.setattr(exports, "MAX_SHEET_ROWS", 3)
    with pytest.raises(JobError, match="sheet holds"):
        export_to(ws, "a.xlsx", columns="id")
    assert old.read_text() == "old"


@pytest.mark.parametrize("target", ["job.toml", "out.parquet"])
def test_an_export_never_replaces_the_input_output_or_journal(ws, target):
    ws.job(prompt_rows(1), journal="state/j.csv")
    ws.run()
    for name in ("in.jsonl", "out.parquet", "state/j.csv"):
        with pytest.raises(JobError, match="own input"):
            ws.open_job(target).export(name)


def test_an_exported_parquet_file_is_not_taken_for_an_output(ws):
    ws.job(prompt_rows(1))
    ws.run()
    assert "not overwritten" in ws.refusal(output=export_to(ws, "copy.parquet"))


def test_since_and_until_accept_durations_and_unambiguous_dates():
    now = datetime(2026, 3, 2, tzinfo=UTC)
    for text in ("24h", "1d", "2026-03-01", "2026/03/01", "2026-03-01 01:00+01:00", "2026-03-01t00:00z"):
        assert TimeRange.parse(text, None, now.timestamp()).since == datetime(2026, 3, 1, tzinfo=UTC)
    for text in ("01/03/2026", "2026", "yesterday"):
        with pytest.raises(JobError, match="2026-03-31"):
            TimeRange.parse(text, None, now.timestamp())
    assert TimeRange.parse(None, "2026-03-01", now.timestamp()).until == now, "A date alone includes the whole day."
    assert TimeRange.parse(None, "2026-03-01T06:00", now.timestamp()).until == datetime(2026, 3, 1, 6, tzinfo=UTC)
    with pytest.raises(JobError, match="not before"):
        TimeRange.parse("2026-03-02", "2026-03-01", now.timestamp())


@pytest.mark.parametrize(
    "column, as_json, as_text",
    [
        (pa.array([Decimal(0)], pa.decimal128(12, 9)), "0.000000000", "0.000000000"),
        (pa.array([[Decimal("1e-7")]]), ["0.0000001"], '["0.0000001"]'),
        (pa.array([[("cm", 0.1)]], pa.map_(pa.string(), pa.float32())), {"cm": 0.1}, '{"cm":0.1}'),
        (pa.array([[(True, 1)]], pa.map_(pa.bool_(), pa.int8())), {"true": 1}, '{"true":1}'),
        (pa.array([datetime(1900, 1, 1, 6)]), "1900-01-01T06:00:00", "1900-01-01T06:00:00"),
        (pa.array([datetime.max]), "9999-12-31T23:59:59.999999", "9999-12-31T23:59:59.999999"),
    ],
)
def test_unusual_values_survive_in_every_format(tmp_path, column, as_json, as_text):
    table = pa.table({"value": column})
    for suffix in exports.EXPORT_SUFFIXES:
        exports.write_export(tmp_path / f"a{suffix}", suffix, table.schema, [table], raw=False)
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {"value": as_json}
    assert read_csv(tmp_path / "a.csv")[1] == [as_text]
    in_sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A2"].value
    assert in_sheet == (0 if pa.types.is_decimal(column.type) else as_text)
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == table.to_pylist()


@given(st.lists(CSV_ROWS, max_size=4), st.data())
def test_csv_has_the_same_bytes_as_the_csv_module_writes(tmp_path, rows, data):
    schema = pa.schema([("text", pa.string()), ("=number", pa.int64()), ("flag", pa.bool_())])
    names = schema.names[: data.draw(st.integers(1, 3))]
    raw = data.draw(st.booleans())
    table = table_from_rows(rows, schema).select(names)
    write_export(tmp_path / "out.csv", ".csv", table.schema, [table.slice(0, 1), table.slice(1)], raw=raw)
    expected = io.StringIO()
    for cells in [names, *(row[: len(names)] for row in rows)]:
        formatted = [escape_formula(cell) if isinstance(cell, str) and not raw else format_cell(cell) for cell in cells]
        csv.writer(expected).writerow(formatted)
    assert (tmp_path / "out.csv").read_bytes().decode("utf-8-sig") == expected.getvalue()


@pytest.mark.parametrize("raw, cell", [(True, "+AEC"), (False, "'+AEC")])
def test_bytes_are_escaped_only_for_a_spreadsheet(tmp_path, raw, cell):
    table = pa.table({"data": [b"\xf8\x01\x02"]})
    write_export(tmp_path / "out.csv", ".csv", table.schema, [table], raw=raw)
    assert (tmp_path / "out.csv").read_text().split()[1] == cell
