"""Tests for the text that templates render, and for their limits on time and memory."""

import json
import tracemalloc

import pytest

from bulkgen import JobError
from bulkgen.errors import RowError
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.prompts import limits
from bulkgen.prompts.templates import Template
from bulkgen.runtime import StoppedEarlyError

NESTED_LOOPS = "{% for a in t %}{% for b in t %}{% for c in t if c == a ~ b %}{% endfor %}{% endfor %}{% endfor %}"
RECURSIVE_MACRO = "{% macro f(n) %}{% if n %}{% set a, b = f(n - 1), f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}"


@pytest.mark.parametrize(
    "expression, expected",
    [
        ("[few, many] | max ~ ' ' ~ [many, few, 50] | min", "12 3"),
        ("[many, few, half] | sort", "[2.5,3,12]"),
        ("[{'n': many}, {'n': few}] | sort(attribute='n') | map(attribute='n') | join(' ')", "3 12"),
        ("{'a': many, 'b': few} | dictsort(by='value') | first | first", "b"),
        ("[few, many, half] | sum", "17.5"),
        ("(many / 7) | round(few)", "1.714"),
        ("half | round(0, 'ceil')", "3"),
        ("[50 // many, 50 % many, 2 ** few, +few, 1 - few]", "[4,2,8,3,-2]"),
        ("'=' * few ~ few * '-'", "===---"),
        ("'%s and %03d' % (few, many) ~ ' %d' % few", "3 and 012 3"),
        ("'{:04}|{:>4}'.format(many, few)", "0012|   3"),
        ("'a' | indent(few, true)", "   a"),
        ("[few is integer, half is float, sold is true, 24 is divisibleby many]", "[true,true,true,true]"),
        ("few | lower + many | lower", "312"),
        ("[few, code, sold] | tojson", '[3, "007", true]'),
    ],
)
def test_cells_and_typed_values_give_the_same_text(expression, expected):
    cells = {"few": "3", "many": "12", "half": "2.5", "sold": "TRUE", "code": "007"}
    values = {"few": 3, "many": 12, "half": 2.5, "sold": True, "code": "007"}
    source = "{{ " + expression + " }}"
    assert Template("prompt", source, convert_cell).render(cells) == expected
    assert Template("prompt", source, convert_value).render(values) == expected


def test_a_whole_row_can_be_printed_as_json():
    text = Template("prompt", "{{ row | tojson }}", convert_cell).render({"n": "4", "tel": "+4420", "note": None})
    assert json.loads(text) == {"n": 4, "tel": "+4420", "note": None}


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'ab' * n }}",
        "{{ n * [0] }}",
        "{{ [t] * 90000 }}",
        "{{ 7 ** n }}",
        "{{ 'ab' * 999999999 }}",
        "{{ '%*s' % (n, 'a') }}",
        "{{ '%.999999999f' | format(1) }}",
        "{{ '{:>{}}'.format('a', n) }}",
        "{{ ('{:>{}}' | safe).format('a', n) }}",
        "{{ t | center(n) }}",
        "{% for a in [1] %}{{ t.ljust(n) }}{% endfor %}",
        "{{ t['zfill'](n) }}",
        "{{ '\t'.expandtabs(n) }}",
        "{{ t | indent(width=n) }}",
        "{{ t | replace('x', t) }}",
        "{{ t.replace('', t) }}",
        "{{ t | join(t) }}",
        "{{ t.join(t) }}",
        "{{ t.join(t | map('upper')) }}",
        "{{ t.translate({120: t}) }}",
        "{{ t | wordwrap(1, wrapstring=t) }}",
        "{{ t | map('center', 99999) | list | length }}",
        "{{ t | batch(n, '-') | first | length }}",
        "{{ [1] | tojson(n) }}",
        "{{ 1.5 | round(n, 'ceil') }}",
        "{% for a in t %}{{ t | upper }}{% endfor %}",
        "{% set all %}{% for a in t %}{% for b in t %}some fixed words{% endfor %}{% endfor %}{% endset %}",
        "{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f(t) }}",
        "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f(t) }}",
        "{% macro f(s) %}{{ f(s * s) }}{% endmacro %}{{ f(n) }}",
    ],
)
@pytest.mark.parametrize("convert, count", [(convert_value, 900_000_000), (convert_cell, "900000000")])
def test_text_cannot_be_multiplied_past_the_row_limit(monkeypatch, source, convert, count):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(RowError, match=r"above the limit|digits"):
            Template("prompt", source, convert).render({"t": "x" * 5000, "n": count})
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("source", [NESTED_LOOPS, RECURSIVE_MACRO])
def test_a_long_render_can_be_cancelled(source):
    def check_cancelled():
        raise StoppedEarlyError("signal", "Stopped.")

    with pytest.raises(StoppedEarlyError):
        Template("prompt", source, convert_value, check_cancelled).render({"t": "x" * 9000})


def test_a_slow_row_fails_alone_and_consecutive_slow_rows_stop_the_job(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_SECONDS", 0)
    monkeypatch.setattr(limits, "MAX_SLOW_ROWS", 2)
    template = Template("prompt", NESTED_LOOPS + "done", convert_value)
    slow_row = {"t": "x" * 9000}
    with pytest.raises(RowError, match="takes more than"):
        template.render(slow_row)
    assert template.render({"t": ""}) == "done"
    with pytest.raises(RowError, match="takes more than"):
        template.render(slow_row)
    with pytest.raises(JobError, match="2 consecutive rows"):
        template.render(slow_row)


def test_loops_support_recursion_else_and_loop_counters():
    source = "{% for x in xs recursive %}{{ loop.revindex }}{{ loop(x) if x is iterable }}{% else %}-{% endfor %}"
    assert Template("prompt", source, convert_value).render({"xs": [[0, 0], [], 0]}) == "3212-1"
