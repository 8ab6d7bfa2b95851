"""Tests of what a template escapes when it has HTML tags."""

import pytest

from bulkgen.cancellation import never_cancelled
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.io.columns import RowView
from bulkgen.output.fill import CellTemplate
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.render import RenderContext
from bulkgen.prompts.templates import Template
from bulkgen.records import DataTable, RequestTemplate

ANSWER = {"content": "a<b &\nc", "points": ["<x", "y"]}
SHOP_ROW = {"body": "<i>old</i>", "stock": "3", "note": None}


def compile_cell(source, stored, folder):
    context = RenderContext(convert_value, None, never_cancelled, (), TemplateFiles(stored, folder))
    return CellTemplate("fill", source, context)


@pytest.mark.parametrize(
    "source, cell",
    [
        ("<p>{{ content }}</p>", "<p>a&lt;b &amp;\nc</p>"),
        ('<img alt="{{ points[0] ~ \'"\' }}">', '<img alt="&lt;x&#34;">'),
        ("<p>{{ content | trim | safe }}</p>", "<p>a<b &\nc</p>"),
        ("<p>{{ content | replace('\n', '<br>') | safe }}", "<p>a<b &<br>c"),
        ("<p>{{ content | e | replace('\n', '<br>') }}", "<p>a&lt;b &amp;<br>c"),
        ("{{ content | replace('\n', '<br>') }}", "a&lt;b &amp;<br>c"),
        ("{{ content.replace('<b', '<hr>') }}", "a<hr> &amp;\nc"),
        ("{{ points | join('<br>') }}", "&lt;x<br>y"),
        ("<p>{{ points | join(' & ') | upper }}", "<p>&lt;X &amp; Y"),
        ("<p>{{ points }}", "<p>[&#34;&lt;x&#34;,&#34;y&#34;]"),
        ("{{ '<b>' ~ points[0] ~ '</b>' + row.body }}", "<b>&lt;x</b><i>old</i>"),
        ("{% for point in points %}<li>{{ point }}{% endfor %}", "<li>&lt;x<li>y"),
        ("{% macro item(text) %}<li>{{ text }}{% endmacro %}{{ item(points[0]) }}", "<li>&lt;x"),
        ("{% set text %}<b>{{ points[0] }}{% endset %}{{ text }}", "<b>&lt;x"),
        ("{% filter upper %}<b>{{ points[1] }}{% endfilter %}", "<B>Y"),
        ("<p>{{ row.body | replace('old', 'new') }}{{ row.body | e }}", "<p><i>new</i>&lt;i&gt;old&lt;/i&gt;"),
        ("<p>{{ row.note | default(points[0]) }}{{ row.body if row.stock > 2 else content }}", "<p>&lt;x<i>old</i>"),
        ("<p>{% for line in badges %}{{ line.html }}{% endfor %}", "<p><hr>"),
        ("<p>{% for content in badges %}{% endfor %}{{ content }}", "<p>a&lt;b &amp;\nc"),
        ("{% include 'card.html' %}", "<p>&lt;x</p>"),
        ("<script>{{ points | tojson }}</script>", '<script>["\\u003cx", "y"]</script>'),
        ("{{ content }} <3 {{ points | tojson }}", 'a<b &\nc <3 ["<x", "y"]'),
        ("{{ content | replace('<br>', ' ') if '<p>' not in content }}", "a<b &\nc"),
    ],
)
def test_only_the_answer_is_escaped_and_only_in_html(tmp_path, source, cell):
    stored = RequestTemplate(
        files={"card.html": "<p>{{ points[0] }}</p>"}, data={"badges": DataTable([{"html": "<hr>"}], is_text=False)}
    )
    assert compile_cell(source, stored, tmp_path).render(ANSWER, RowView(SHOP_ROW, convert_cell)) == cell


def test_the_file_that_a_row_chooses_decides_whether_its_answer_is_escaped(tmp_path):
    files = {"card": "<p>{{ points[0] }}</p>", "line": "{{ points[0] }}", "either": "{% include row.inner %}"}
    template = compile_cell("{% include row.layout %} {{ points[0] }}", RequestTemplate(files=files), tmp_path)
    rows = [RowView({"layout": name, "inner": "card"}, convert_cell) for name in ("line", "card", "line", "either")]
    assert [template.render(ANSWER, row) for row in rows] == ["<x <x", "<p>&lt;x</p> &lt;x"] * 2


def test_a_prompt_is_never_escaped():
    assert Template("prompt", "<doc>{{ content | trim }}</doc>", convert_value).render(ANSWER) == "<doc>a<b &\nc</doc>"
