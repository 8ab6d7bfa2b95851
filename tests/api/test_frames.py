"""Data frames as input: their column types, their index, and what `to_pandas` gives back."""

import logging
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from provider import MockError
from workspace import MODEL, prompt_rows

import bulkgen

PLANTS = ["fern", "moss"]


@pytest.fixture
def run(ws, provider):
    options = {"output": ws.at("out.parquet"), "provider": "syntic", "base_url": provider.url, "model": MODEL}
    return lambda rows, prompt="{{ name }}", **more: bulkgen.run(rows, prompt=prompt, **options | more)


def sent(provider):
    return sorted(request.prompt for request in provider.requests)


def varied_frame():
    columns = {
        "name": PLANTS,
        "barcode": pd.array([2**61 + 3, None], "Int64"),
        "hardy": pd.array([None, False], "boolean"),
        "price": [Decimal("3.20"), None],
        "pot": pd.Categorical(["big", "small"], ["small", "medium", "big"], ordered=True),
        "height": pd.cut([3, 40], [0, 10, 50]),
        "sown": pd.PeriodIndex(["2025Q2", None], freq="Q"),
        "code": [7, "seven"],
        "huge": [10**30, 1],
        "tags": [["green"], []],
        "extras": [{}, {}],
        "photo": [b"\xfe", None],
        "status": pd.to_datetime(["2025-05-01 08:30", None]).tz_localize("Asia/Tokyo"),
    }
    return pd.DataFrame(columns).set_axis([30, 20])


@pytest.mark.parametrize("shape", [{}, {"samples": 2}, {"each": {"lang": ["fr", "de"]}, "id": "name"}])
def test_a_frame_comes_back_as_it_was_given(run, shape):
    frame = varied_frame()
    back = run(frame, **shape).to_pandas()
    inputs = back.drop(columns="status").rename(columns={"input_status": "status"})[list(frame)]
    pd.testing.assert_frame_equal(inputs, frame.loc[frame.index.repeat(2 if shape else 1)])


def test_grouped_rows_keep_their_types(run):
    frame = varied_frame()
    back = run(frame, group="name").to_pandas()
    for name in ("barcode", "hardy", "pot", "height", "sown"):
        assert back[name].equals(frame[name].reset_index(drop=True)), name


def test_rows_that_each_made_find_their_input_row_past_empty_lists_and_repeated_ids(run):
    frame = pd.DataFrame({"id": ["a/b", "a", "a", "c"], "name": "fern", "langs": [[], ["b", "x"], ["b"], ["x"]]})
    assert list(run(frame, each={"lang": "langs"}).to_pandas().index) == [0, 1, 1, 2, 3]


def test_an_old_summary_does_not_put_its_own_inputs_beside_newer_answers(run):
    summary = run(pd.DataFrame({"name": PLANTS, "stock": [1, 2]}))
    run(pd.DataFrame({"name": PLANTS, "stock": [3, 4]}))
    assert list(summary.to_pandas()["stock"]) == [3, 4]


def test_values_of_pandas_print_as_what_they_stand_for(run, provider):
    run(varied_frame(), "{{ sown }}|{{ height }}|{{ code * 2 }}|{{ huge }}|{{ extras }}")
    assert sent(provider) == [f"2025Q2|(0, 10]|14|{10**30}|{{}}", "|(10, 50]|sevenseven|1|{}"]


def test_an_arrow_table_may_hold_values_of_pandas(run, provider):
    run(pa.table(varied_frame()[["sown", "height"]]), "{{ sown }}|{{ height }}")
    assert sent(provider) == ["2025Q2|(0, 10]", "|(10, 50]"]


def test_a_period_in_a_parquet_file_prints_as_a_period(ws, provider):
    frequencies = ["Y", "Y-JUN", "Q", "Q-MAR", "M", "3M", "W", "W-WED", "D", "h", "min", "s"]
    periods = [pd.Period("2025-04-17 08:30:05", frequency) for frequency in frequencies]
    pd.DataFrame([periods], columns=frequencies).to_parquet(ws.at("in.parquet"))
    ws.job(input="in.parquet", prompt="{{ row.values() | join(' ') }}")
    ws.cli("run", "job.toml")
    assert sent(provider) == [" ".join(map(str, periods))]


def test_dicts_beside_a_mixed_column_print_with_their_own_keys(run, provider):
    run(pd.DataFrame({"code": [1, "x"], "care": [{"sun": 1}, {"rain": 2}]}), "{{ care }}")
    assert sent(provider) == ['{"rain":2}', '{"sun":1}']


def test_a_list_of_dicts_may_hold_values_of_pandas_and_numpy(run, provider):
    row = {"a": pd.NaT, "b": [pd.NA, pd.NaT], "c": pd.Period("2025", "Y"), "d": np.datetime64("2025-01-02T03:04", "ns")}
    run([row], "{{ a }}|{{ b }}|{{ c }}|{{ d }}")
    assert sent(provider) == ["|[null,null]|2025|2025-01-02T03:04:00"]


@pytest.mark.parametrize("shape", [{}, {"samples": 2}])
def test_encoded_arrow_columns_are_carried(run, ws, shape):
    columns = {"shade": pc.dictionary_encode([None, "deep"], "encode"), "zone": pc.run_end_encode([5, 5])}
    run(pa.table({"name": PLANTS, "extras": [[{}], []], **columns}), **shape)
    assert set(ws.columns("shade", "zone", "extras")) == {(None, 5, "[{}]"), ("deep", 5, "[]")}


@pytest.mark.parametrize(
    "table",
    [
        lambda: duckdb.sql("select 'fern' as name, interval 2 month as odd"),
        lambda: duckdb.sql("select 'fern' as name, union_value(size := 2) as odd"),
        lambda: pd.DataFrame({"name": ["fern"], "odd": [object()]}),
        lambda: pd.DataFrame([["fern", 1, 2]], columns=["name", "odd", "odd"]),
        lambda: pa.table([["fern"], [1], [2]], names=["name", "odd", "odd"]),
        lambda: [{"name": "fern", "odd": object()}],
    ],
)
def test_a_column_that_cannot_be_carried_is_refused_by_name_before_paying(run, provider, table):
    with pytest.raises(bulkgen.JobError, match="odd"):
        run(table())
    assert not provider.requests


@pytest.mark.parametrize("library", [pd, pl])
def test_a_series_is_a_table_if_it_has_a_name(run, library):
    assert list(run(library.Series(PLANTS).rename("name")).to_pandas()["name"]) == PLANTS
    with pytest.raises(bulkgen.JobError, match="to_frame"):
        run(library.Series(PLANTS))


def test_other_tables_keep_large_integers_and_the_order_of_categories(run):
    pots = pa.DictionaryArray.from_arrays([1, 0], ["small", "big"], ordered=True)
    back = run(pa.table({"name": PLANTS, "barcode": [2**61 + 3, None], "pot": pots})).to_pandas()
    assert (back["barcode"][0], back["pot"].max()) == (2**61 + 3, "big")


@pytest.mark.parametrize("method", ["run", "preview"])
@pytest.mark.parametrize(
    ("reply", "expected"), [(None, ""), (MockError(400, "odd_row"), "2 of 2 rows failed"), (MockError(401), "Stopped")]
)
def test_failures_and_early_stops_are_logged(ws, provider, caplog, method, reply, expected):
    provider.script = lambda request: reply
    getattr(bulkgen.Job(ws.job(prompt_rows(2))), method)()
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert expected in " ".join(warnings)
    assert bool(warnings) == bool(expected)


def test_a_named_index_is_a_column_and_a_typed_id_is_kept(run, ws):
    run(pd.DataFrame({"name": PLANTS}, index=pd.RangeIndex(5, 7, name="id")))
    assert ws.columns("id", "input_id") == [("5", 5), ("6", 6)]


def test_a_job_that_gains_ids_keeps_its_answers(run):
    run(pd.DataFrame({"name": PLANTS}))
    assert run(pd.DataFrame({"name": PLANTS}, index=pd.RangeIndex(5, 7, name="id"))).requests == 0


@pytest.mark.parametrize("shape", [{}, {"samples": 2}, {"where": "name == 'moss'"}])
def test_a_preview_has_the_types_and_the_index_of_its_rows(ws, shape):
    frame = varied_frame()
    ws.job(prompt="{{ name }}", **shape)
    back = ws.preview(4, input=frame).to_pandas()
    inputs = back.drop(columns="status").rename(columns={"input_status": "status"})[list(frame)]
    labels = [30, 30, 20, 20] if "samples" in shape else [20] if shape else [30, 20]
    pd.testing.assert_frame_equal(inputs, frame.loc[labels])


def test_an_enum_of_polars_comes_back_as_one(ws):
    frame = pl.DataFrame({"name": PLANTS, "pot": pl.Series(["big", None], dtype=pl.Enum(["small", "big"]))})
    ws.job(prompt="{{ name }}")
    for result in (ws.preview(input=frame), ws.run(input=frame)):
        assert result.to_polars()["pot"].equals(frame["pot"], check_dtypes=True)


@pytest.mark.parametrize("dtype", [pl.Object, pl.Int128])
def test_a_type_of_polars_that_arrow_lacks_is_refused_by_name(ws, dtype):
    ws.job(prompt="{{ name }}")
    assert '"code"' in ws.refusal(input=pl.DataFrame({"name": PLANTS, "code": pl.Series([1, 2], dtype=dtype)}))


def test_a_decimal_that_is_too_long_for_polars_becomes_text(run):
    table = pa.table({"name": ["fern"], "mass": pa.array([10**45], pa.decimal256(50, 0))})
    assert run(table).to_polars()["mass"].to_list() == [str(10**45)]
