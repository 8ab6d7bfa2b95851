"""Tests for extracting and validating the JSON in an answer, and for sending a schema to each provider."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from provider import MockAnswer, make_tool_call
from workspace import prompt_rows

from bulkgen.providers.answer_format import choose_answer_format
from bulkgen.providers.profiles import PROFILES
from bulkgen.validation.schema import ParsedAnswer, Schema

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "day": {"format": "date"}}, "required": ["name"]}


@pytest.fixture
def schema(ws):
    return Schema.from_file(ws.write("schema.json", json.dumps(SCHEMA)))


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "A "big" firm", "chief": {"name": "B"}}',
        '{name: "A", chief: {"name": "B"}}',
        '{"name": "A", "staff": [{"name": "B"}, {"name": "C',
        '{"name": "A} "x", "chief": {"name": "B"}}',
    ],
)
def test_a_fragment_of_broken_json_is_not_taken_as_the_answer(schema, text):
    assert "broken" in schema.parse_answer(text).problem


@pytest.mark.parametrize("prose", ["Here {you go}: ", "See [1. ", 'Not {"name" "x"}, but '])
def test_brackets_in_the_surrounding_prose_are_ignored(schema, prose):
    assert schema.parse_answer(prose + '{"name": "A"}') == ParsedAnswer('{"name": "A"}', {"name": "A"}, None)


def test_a_raw_line_break_in_a_string_is_accepted_and_escaped(schema):
    assert json.loads(schema.parse_answer('{"name": "A\nB"}').text) == {"name": "A\nB"}


def test_formats_are_validated(schema):
    assert "day" in schema.parse_answer('{"name": "A", "day": "soon"}').problem


@pytest.mark.parametrize(
    "provider_name, has_tools, has_instruction, has_response_format",
    [
        ("openai", True, False, True),
        ("llamacpp", False, True, True),
        ("vllm", True, True, False),
        ("groq", True, True, False),
    ],
)
def test_the_model_always_sees_the_schema_and_can_always_call_tools(
    schema, provider_name, has_tools, has_instruction, has_response_format
):
    result = choose_answer_format(schema, PROFILES[provider_name], has_tools)
    assert (result.instruction is not None, result.response_format is not None) == (
        has_instruction,
        has_response_format,
    )


def test_an_array_schema_is_sent_only_as_text(ws):
    schema = Schema.from_file(ws.write("s.json", '{"type": "array"}'))
    assert choose_answer_format(schema, PROFILES["openai"], False).response_format is None


@pytest.mark.parametrize("change, strict", [({}, True), ({"required": []}, None), ({"minProperties": 1}, None)])
def test_strict_mode_is_requested_only_for_a_schema_that_qualifies(ws, change, strict):
    closed = {
        "type": "object",
        "properties": {"a": {"type": "string"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    schema = Schema.from_file(ws.write("s.json", json.dumps(closed | change)))
    assert (
        choose_answer_format(schema, PROFILES["openai"], False).response_format["json_schema"].get("strict") is strict
    )


def test_the_fields_of_a_schema_become_typed_columns(ws, provider):
    size = {"type": "object", "properties": {"cm": {"type": "integer"}}}
    fields = {
        "status": {"enum": ["new", None]},
        "price": {"type": ["number", "null"]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}},
        "note": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "extra": {"type": ["string", "object"]},
        "prompt": {"type": "string"},
    }
    answer = {"status": "new", "price": 2, "sizes": [{"cm": 3.0}], "note": None, "extra": {"a": 1}, "prompt": "mine"}
    provider.script = lambda request: MockAnswer(f"Like {{}}. Here:\n```json\n{json.dumps(answer)}\n```\nEnjoy [1]!")
    ws.write("s.json", json.dumps({"type": "object", "properties": fields, "$defs": {"size": size}}))
    ws.job(prompt_rows(1), schema="s.json")
    assert "sizes: " in ws.cli("preview", "job.toml").stdout
    ws.run()
    (row,) = ws.rows()
    schema = pq.read_schema(ws.folder / "out.parquet")
    assert json.loads(row["content"]) == answer and len(provider.requests) == 1
    values = [row[name] for name in ("output_status", "price", "sizes", "note", "extra", "prompt", "input_prompt")]
    assert values == ["new", 2.0, [{"cm": 3}], None, '{"a":1}', "mine", "topic 0"]
    assert [schema.field(name).type for name in ("price", "note")] == [pa.float64(), pa.bool_()]
    assert (
        "response_format" not in provider.requests[0].body and '"sizes"' in provider.requests[0].messages[0]["content"]
    )


def test_an_unexpected_tool_call_is_not_an_answer_to_a_schema(ws, provider):
    provider.script = lambda request: MockAnswer(tool_calls=[make_tool_call("c", "stock", '{"sku": "A"}')])
    ws.write("s.json", '{"type": "object"}')
    ws.job(prompt_rows(1), schema="s.json")
    assert ws.run().errors == {"bad_response": 1} and ws.column("content") == [None]
