"""Tests of what `fill` does with markup in an answer, and with a line that it cannot read."""


def test_an_answer_is_escaped_only_in_a_template_with_tags(ws):
    ws.write("in.csv", "sku,name,body,title\nT1,Rake & hoe,<b>old</b>,\n")
    fill = {"body": "<p>{{ content }}</p>{{ row.body }}", "title": "{{ content }}"}
    ws.job(input="in.csv", id="sku", prompt="{{ name }}", fill=fill)
    ws.run()
    ws.fill()
    (line,) = ws.table("shop.csv")
    assert line["body"].endswith("Rake &amp; hoe</p><b>old</b>")
    assert line["title"].endswith("Rake & hoe")
