"""Tests of the `tojson` filter in prompts."""

import json

import pytest

from bulkgen.io.cells import convert_value
from bulkgen.prompts.templates import Template

NAME = "Érable <rouge> & l'été 🍁"


def sent_prompts(ws):
    return [request.prompt for request in ws.provider.requests]


def test_a_group_prints_with_its_rows_and_its_characters(ws):
    ws.job([{"p": "A", "name": NAME}, {"p": "A", "name": None}], group="p", prompt="{{ row | tojson }}")
    ws.run()
    (prompt,) = sent_prompts(ws)
    assert NAME in prompt
    assert json.loads(prompt) == {"p": "A", "name": NAME, "rows": [{"p": "A", "name": NAME}, {"p": "A", "name": None}]}


@pytest.mark.parametrize("expression, text", [("size.cm", "null"), ("row.values()", '[{"mm": 1}]')])
def test_a_missing_field_and_a_view_are_json(expression, text):
    assert Template("prompt", f"{{{{ {expression} | tojson }}}}", convert_value).render({"size": {"mm": 1}}) == text


def test_an_answer_to_a_prompt_with_escapes_is_not_bought_again(ws):
    escaped = r'"\u00c9rable \u003crouge\u003e \u0026 l\u0027\u00e9t\u00e9 \ud83c\udf41"'
    ws.job([{"id": "a", "name": NAME}], prompt=f"Décris {escaped}")
    ws.run()
    ws.job(prompt="Décris {{ name | tojson }}")
    ws.run()
    assert len(ws.provider.requests) == 1
    assert ws.columns("status", "stale") == [("ok", False)]


def test_a_change_that_escapes_would_have_pushed_out_of_the_prompt_is_sent(ws):
    for name in ("éééé rouge", "éééé jaune"):
        ws.job([{"id": "a", "name": name}], prompt="{{ (name | tojson)[:15] }}")
        ws.run()
    assert sent_prompts(ws) == ['"éééé rouge"', '"éééé jaune"']
