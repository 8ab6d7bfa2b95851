"""Tests that a comparison gives the same result however the input spells a value, or else fails its row."""

import pytest

from bulkgen.errors import RowError
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.prompts.templates import Template

pytestmark = pytest.mark.parametrize("convert", [convert_cell, convert_value])


def evaluate(expression, convert, **row):
    return Template("where", expression, convert, is_expression=True).evaluate(row)


@pytest.mark.parametrize(
    "text, number",
    [
        ("2400", 2400),
        (" 2400 ", 2400),
        ("2 400", 2400),
        ("2\N{NARROW NO-BREAK SPACE}400,5", 2400.5),
        ("2'400", 2400),
        ("2,400.50", 2400.5),
        ("2.400,50 €", 2400.5),
        ("2,400,000", 2_400_000),
        ("24,00,000", 2_400_000),
        ("$2.400", 2.4),
        ("(24)", -24),
        ("24-", -24),
        ("\N{MINUS SIGN}24", -24),
        ("2.4E+3", 2400),
    ],
)
def test_a_text_is_compared_as_the_number_that_it_spells(convert, text, number):
    for expression in (
        "x == n and n == x and not x != n",
        "n - 1 < x <= n",
        "x in [1, n] and n in [x] and x not in [1]",
        "[row] | selectattr('x', 'equalto', n) | list",
        "x * 2 == n * 2",
    ):
        assert evaluate(expression, convert, x=text, n=number), expression


def test_a_nested_text_is_compared_as_a_number(convert):
    assert evaluate("size.cm == 30 and 9 in sizes", convert, size={"cm": "30"}, sizes=["9"])


@pytest.mark.parametrize("expression", ["x == 2400", "x != 2400", "x > 10", "x in [2400]", "x * 2", "[x, 9] | max"])
def test_an_ambiguous_number_fails_the_row(convert, expression):
    with pytest.raises(RowError, match=r"2,400 could be 2400 or 2\.4\."):
        evaluate(expression, convert, x="2,400")


def test_an_ambiguous_number_is_compared_if_both_readings_agree(convert):
    assert evaluate("x > 0 and x != 7 and share > 0", convert, x="2,400", share="15%")


@pytest.mark.parametrize("expression", ["x == 12", "x > 5", "x * 2"])
def test_a_number_with_a_unit_fails_the_row(convert, expression):
    with pytest.raises(RowError, match='"12 kg" is used as a number'):
        evaluate(expression, convert, x="12 kg")


@pytest.mark.parametrize("text", [" Zoë's pots ", "Zoe\u0308's pots", "Zo\xeb\u2019s\xa0pots"])
def test_texts_that_look_the_same_are_equal(convert, text):
    assert evaluate("x == name and x in [name] and name in x and x != 'Zoe'", convert, x=text, name="Zoë's pots")


def test_two_texts_are_ordered_as_numbers(convert):
    row = {"old": "1,100.00", "new": "95.00", "cost": "100.00"}
    assert evaluate("old > cost > new and [new, cost, old] | max == old and [cost, new] | min == new", convert, **row)


def test_codes_words_and_quoted_numbers_stay_text(convert):
    row = {"code": "007", "word": "n/a", "postcode": "10115", "version": "1.2.10"}
    assert evaluate("code != '7' and word != 0 and postcode < '2' and version < '1.3.10'", convert, **row)
    assert evaluate("'0' * 2 ~ code", convert, **row) == "00007"


@pytest.mark.parametrize("text, value", [("TRUE", True), ("Yes", True), ("0", False), ("FALSCH", False)])
def test_a_text_is_compared_as_the_boolean_that_it_spells(convert, text, value):
    assert evaluate("x == b and x != (not b)", convert, x=text, b=value)


@pytest.mark.parametrize(
    "day", ["45444", 45444, 45444.5, "20240601", "01/06/2024", "1.6.24", "Jun 1, 2024", "2024-6-1"]
)
@pytest.mark.parametrize("expression", ["day > '2024-03-01'", "'2024-06-01' == day", "day in ['2024-06-01']"])
def test_a_date_in_another_form_is_not_compared_with_an_iso_date(convert, day, expression):
    with pytest.raises(RowError, match="YYYY-MM-DD"):
        evaluate(expression, convert, day=day)


def test_dates_are_ordered_only_if_they_start_with_the_year(convert):
    assert evaluate("start < end and end > '2023'", convert, start="2024/01/31", end="2024/06/01")
    with pytest.raises(RowError, match="YYYY-MM-DD"):
        evaluate("start < end", convert, start="31/01/2024", end="01/06/2024")


def test_a_date_at_midnight_is_that_day(convert):
    assert evaluate("day == '2024-06-01' and day > '2024-05'", convert, day="2024-06-01 00:00:00")
    assert not evaluate("day > '2024-06-01' or day == '2024-06-01'", convert, day=None)


@pytest.mark.parametrize(
    "expression, expected",
    [
        ("sizes | sort | join(' ')", "9 9.5 10"),
        ("sizes | sort(true) | join(' ')", "10 9.5 9"),
        ("(sizes + ['XL', 'm']) | sort | join(' ')", "9 9.5 10 m XL"),
        ("(sizes + ['XL']) | min", "9"),
        ("pots | sort(attribute='kind,cm') | map(attribute='cm') | join(' ')", "8 12"),
    ],
)
def test_texts_that_spell_numbers_are_sorted_by_value(convert, expression, expected):
    pots = [{"kind": "clay", "cm": cm} for cm in ("12", "8")]
    assert evaluate(expression, convert, sizes=["10", "9", "9.5"], pots=pots) == expected


@pytest.mark.parametrize("text, expected", [("false", "no"), ("FALSE", "no"), ("true", "yes"), ("fern", "yes")])
@pytest.mark.parametrize(
    "source",
    [
        "{% if x %}yes{% else %}no{% endif %}",
        "{% if 0 %}{% elif x and 1 %}yes{% else %}no{% endif %}",
        "{{ 'no' if not x else 'yes' }}",
        "{{ 'yes' if x or x else 'no' }}",
        "{% for _ in [1] if x %}yes{% else %}no{% endfor %}",
        "{{ 'yes' if [row] | selectattr('x') | list else 'no' }}",
        "{{ 'no' if [x] | reject | list else 'yes' }}",
    ],
)
def test_a_text_that_spells_false_is_false(convert, source, text, expected):
    assert Template("prompt", source, convert).render({"x": text}) == expected


def test_where_leaves_out_a_text_that_spells_false(convert):
    where = Template("where", "1 and x", convert, is_expression=True)
    assert [where.is_true_for({"x": text}) for text in ("False", "true")] == [False, True]
