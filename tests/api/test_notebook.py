"""Jobs that are given tables, Pydantic models and functions, as they are in a notebook."""

import json
import re
import typing
from typing import Literal

import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from provider import MockAnswer, make_tool_call
from workspace import PRICES, ROOT, product_rows, prompt_rows

import bulkgen
from bulkgen.api.options import Options
from bulkgen.config.pydantic_models import normalize_schema
from bulkgen.config.settings import SETTINGS
from bulkgen.config.tables import TABLE_PARSERS


class Verdict(pydantic.BaseModel):
    label: Literal["good", "bad"]
    why: str = "unsaid"

    @pydantic.field_validator("why")
    @classmethod
    def is_quiet(cls, why):
        if why.isupper():
            raise ValueError("do not shout")
        return why


class Place(pydantic.BaseModel):
    town: str


def read_manual_examples():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.S)


@pytest.fixture
def run(ws, provider):
    """Return `bulkgen.run`, aimed at the mock provider."""
    defaults = {"output": ws.folder / "out.parquet", "provider": "openai", "base_url": provider.url, "model": "m"}
    return lambda rows, **options: bulkgen.run(rows, **defaults | options)


def test_every_setting_is_a_typed_keyword():
    assert typing.get_type_hints(Options).keys() == {*SETTINGS, *TABLE_PARSERS, "max_tokens", "steps", "step"}


def test_every_kind_of_table_makes_the_same_requests(run):
    rows = [{"id": "a", "size": 1, "tags": ["x"]}, {"id": "b", "size": None, "tags": []}]
    tables = [rows, pd.DataFrame(rows), pl.DataFrame(rows), pa.Table.from_pylist(rows)]
    assert [run(table, prompt="{{ id }} {{ size }} {{ tags }}").requests for table in tables] == [2, 0, 0, 0]


def test_results_come_back_as_tables_with_the_index_of_the_input(run):
    frame = pd.DataFrame({"text": ["x", "y"], "mixed": [1, "one"]}, index=[70, 3])
    result = run(frame, prompt="{{ text }}")
    assert frame.join(result.to_pandas()[["content"]]).loc[3, "content"] == "About y"
    assert result.to_polars()["content"].to_list() == ["About x", "About y"]
    assert "bulkgen_state" not in result.to_arrow().column_names
    assert list(run(frame, prompt="{{ text }}", samples=2).to_pandas().index) == list(frame.index.repeat(2))


@pytest.mark.parametrize(
    "rows, options, message",
    [
        (prompt_rows(1), {"output": None}, "output"),
        (["just text"], {}, "Row 1 is not a dict"),
        ([{"prompt": object()}], {}, "Row 1"),
        ({"prompt": "a"}, {}, "list of dicts"),
        (prompt_rows(1), {"schema": int}, "Pydantic"),
        (prompt_rows(1), {"tools": [lambda: 1]}, "def"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(run, provider, rows, options, message):
    with pytest.raises(bulkgen.JobError, match=message):
        run(rows, **options)
    assert not provider.requests


def test_a_model_is_sent_strict_and_its_validators_drive_repairs(run, provider):
    provider.script = lambda request: MockAnswer(
        json.dumps({"label": "good", "why": "YES" if request.occurrence == 1 else "yes"})
    )
    result = run(
        prompt_rows(1), schema=Verdict, check=lambda row, answer: None if answer.why == answer["why"] else "No."
    )
    assert result.to_arrow().select(["label", "why"]).to_pylist() == [{"label": "good", "why": "yes"}]
    assert provider.requests[0].body["response_format"]["json_schema"]["strict"]
    assert "do not shout" in provider.requests[1].messages[-1]["content"]


def test_a_job_file_can_name_a_model(ws, provider):
    provider.script = lambda request: MockAnswer('{"town": "Leeds"}')
    ws.write("models.py", "import pydantic\nclass Place(pydantic.BaseModel):\n    town: str\n")
    ws.job(prompt_rows(1), schema="models.py:Place")
    assert (ws.run().ok, ws.column("town"), ws.run().requests) == (1, ["Leeds"], 0)


def test_the_same_schema_from_another_pydantic_version_sends_nothing(run, provider, monkeypatch):
    provider.script = lambda request: MockAnswer('{"label": "bad"}')
    run(prompt_rows(1), schema=Verdict)
    respelled = Verdict.model_json_schema() | {"title": "Other", "additionalProperties": True}
    del respelled["properties"]["label"]["type"]
    monkeypatch.setattr(Verdict, "model_json_schema", lambda: respelled)
    assert run(prompt_rows(1), schema=Verdict).requests == 0


def test_a_field_named_like_a_keyword_is_part_of_the_identity_of_a_model():
    def identity(**fields):
        return normalize_schema(pydantic.create_model("Listing", **fields).model_json_schema())

    assert identity(title=(str, ...)) != identity(title=(int, ...))


def test_a_tool_takes_and_returns_models(run, provider):
    def move(place: Place) -> Place:
        """Go north."""
        return Place(town=f"north of {place.town}")

    arguments = {1: '{"place": {}}', 2: '{"place": {"town": "Leeds"}}'}
    provider.script = lambda request: (
        MockAnswer(tool_calls=[make_tool_call("c", "move", arguments[request.occurrence])])
        if request.occurrence < 3
        else None
    )
    assert run(prompt_rows(1), tools=[move]).ok == 1
    refused, result = (message["content"] for message in provider.requests[2].messages if message["role"] == "tool")
    assert "error" in refused and json.loads(result) == {"town": "north of Leeds"}


def test_the_data_frame_example_in_the_manual_works_and_is_free_to_repeat(ws, provider, monkeypatch):
    provider.script = lambda request: MockAnswer('{"label": "bad", "why": "It leaks."}')
    example = read_manual_examples()[1]
    monkeypatch.chdir(ws.folder)
    names = {"__name__": "notebook"}
    for _ in range(2):
        exec(example.replace('provider="openai"', f'provider="openai", base_url="{provider.url}"'), names)
    assert (list(names["reviews"]["label"]), len(provider.requests)) == (["bad", "bad"], 2)


def test_the_job_example_in_the_manual_works(ws, provider, monkeypatch):
    provider.script = lambda request: MockAnswer("Cut", "length") if request.body["max_tokens"] < 800 else None
    ws.job(product_rows(6), "shop.toml", id="sku", prompt="{{ name }}", params={"max_tokens": 50}, prices=PRICES)
    example = read_manual_examples()[0]
    monkeypatch.chdir(ws.folder)
    exec(example, {})
    assert ws.column("status") == ["ok"] * 6
    assert (ws.folder / "sheet.xlsx").exists()
