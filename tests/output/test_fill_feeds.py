"""Tests of what `fill` does with markup in an answer, and with a line that it cannot read."""

import pytest

from bulkgen import JobError


def test_an_answer_is_escaped_only_in_a_template_with_tags(ws):
    ws.write("in.csv", "sku,name,body,title\nT1,Rake & hoe,<b>old</b>,\n")
    fill = {"body": "<p>{{ content }}</p>{{ row.body }}", "title": "{{ content }}"}
    ws.job(input="in.csv", id="sku", prompt="{{ name }}", fill=fill)
    ws.run()
    ws.fill()
    (line,) = ws.table("shop.csv")
    assert line["body"].endswith("Rake &amp; hoe</p><b>old</b>")
    assert line["title"].endswith("Rake & hoe")


@pytest.mark.parametrize("last_line", ["T2,hoe,ash, oiled\n", "T2,ho"])
def test_no_file_is_written_without_a_line_that_cannot_be_read(ws, last_line):
    ws.write("in.csv", f"sku,name,body\nT1,rake,steel\n{last_line}")
    ws.job(input="in.csv", id="sku", prompt="{{ name }}", fill={"body": "{{ content }}"})
    ws.run()
    with pytest.raises(JobError, match=r"Line 3 of .*in.csv cannot be read"):
        ws.fill()
    assert not (ws.folder / "shop.csv").exists()
