"""Finding the answer's JSON, and putting a schema to each provider."""

import json

import pytest

from bulkgen.providers.profiles import PROFILES
from bulkgen.providers.request_body import answer_format
from bulkgen.validation.schema import Schema

NAMED = {"type": "object", "properties": {"name": {"type": "string"}, "day": {"format": "date"}}, "required": ["name"]}


@pytest.fixture
def schema(ws):
    return Schema.read(ws.write("schema.json", json.dumps(NAMED)))


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "A "big" firm", "chief": {"name": "B"}}',
        '{name: "A", chief: {"name": "B"}}',
        '{"name": "A", "staff": [{"name": "B"}, {"name": "C',
        '{"name": "A} "x", "chief": {"name": "B"}}',
    ],
)
def test_a_part_of_broken_json_is_not_the_answer(schema, text):
    assert "broken" in schema.find(text).problem


@pytest.mark.parametrize("chatter", ["Here {you go}: ", "See [1. ", 'Not {"name" "x"}, but '])
def test_brackets_in_chatter_do_no_harm(schema, chatter):
    assert schema.find(chatter + '{"name": "A"}') == ('{"name": "A"}', {"name": "A"}, None)


def test_a_raw_line_break_is_read_and_published_as_valid_json(schema):
    assert json.loads(schema.find('{"name": "A\nB"}').text) == {"name": "A\nB"}


def test_formats_are_checked(schema):
    assert "day" in schema.find('{"name": "A", "day": "soon"}').problem


@pytest.mark.parametrize(
    "provider_name, has_tools, in_text, as_format",
    [
        ("openai", True, False, True),
        ("llamacpp", False, True, True),
        ("vllm", True, True, False),
        ("groq", True, True, False),
    ],
)
def test_the_model_always_sees_the_schema_and_can_always_call_tools(
    schema, provider_name, has_tools, in_text, as_format
):
    put = answer_format(schema, PROFILES[provider_name], has_tools)
    assert (put.instruction is not None, put.response_format is not None) == (in_text, as_format)


def test_a_schema_for_a_list_goes_as_text(ws):
    assert (
        answer_format(Schema.read(ws.write("s.json", '{"type": "array"}')), PROFILES["openai"], False).response_format
        is None
    )
