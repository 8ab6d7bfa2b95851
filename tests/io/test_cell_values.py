"""Tests that a template sees the same values whatever format they came from."""

from datetime import datetime
from decimal import Decimal

import pytest
from workspace import ROOT

from bulkgen import JobError
from bulkgen.errors import RowError
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.prompts.templates import Template


def test_the_sample_catalogue_gives_the_same_requests_as_csv_and_as_parquet(ws):
    prompt = "{{ name }}|{{ pot_litres }}|{{ height_cm }}|{{ price_gbp }}|{{ notes }}|{{ added }}"
    ws.job(id="sku", prompt=prompt, limits={"concurrency": 16})
    assert ws.run(input=ROOT / "sample_data" / "products.csv").requests == 200
    assert ws.run(input=ROOT / "sample_data" / "products.parquet").requests == 0


@pytest.mark.parametrize(
    "source, cell, value, expected",
    [
        ("{{ v }}", "2.0", 2.0, "2"),
        (
            "{{ v }}|{{ v | upper }}|{{ v | default('none') }}|{{ v > 1 }}|{{ v is none }}",
            None,
            float("nan"),
            "||none|false|true",
        ),
        (
            "{{ v > 9 }} {{ v * 2 }} {{ '%.2f' | format(v) }} {{ '{:.1f}'.format(v) }}",
            "10,5",
            10.5,
            "true 21 10.50 10.5",
        ),
        ("{{ v | float }}", "0,750", 0.75, "0.75"),
        ("{{ v in [5, 7] }} {{ {5: 'five'}[v] }} {{ v is number }}", "05", 5, "true five true"),
        ("{{ v }} {{ 'yes' if v else 'no' }}", "FALSE", False, "false no"),
        ("{{ v }}", "2026-03-01", datetime(2026, 3, 1), "2026-03-01"),
        ("{{ v }}", "a\r\nb", "a\rb", "a\nb"),
        ("{{ v }}", "12.5", Decimal("12.50"), "12.5"),
        ("{{ row['V'] }}", "{{ 6 * 7 }}", "{{ 6 * 7 }}", "{{ 6 * 7 }}"),
    ],
)
def test_a_template_sees_a_text_cell_as_it_sees_a_typed_value(source, cell, value, expected):
    assert Template("prompt", source, convert_cell).render({"v": cell}) == expected
    assert Template("prompt", source, convert_value).render({"v": value}) == expected


def test_a_template_prints_nested_values_as_it_prints_plain_ones():
    template = Template("prompt", "{{ order.items | join(', ') }}{{ '/' ~ order.note }}", convert_value)
    assert template.render({"order": {"items": ["x", None, True], "note": None}}) == "x, , true/"


def test_a_template_refuses_an_ambiguous_number():
    with pytest.raises(RowError, match="1,250"):
        Template("where", "v | float > 1", convert_cell, is_expression=True).evaluate({"v": "1,250"})


def test_a_template_refuses_an_ambiguous_column_name():
    with pytest.raises(JobError, match="exact name"):
        Template("prompt", "{{ pot_size }}", convert_value).render({"Pot size": 1, "pot-size": 2})
