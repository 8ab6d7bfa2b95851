"""Writing back into the shop's own file, and knowing our text when it returns."""

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bulkgen.errors import JobError

pytestmark = pytest.mark.usefixtures("numbered")
FEED = "sku,name,body\nA,tee,cotton\nB,cap,wool\n"


def start(ws, feed=FEED, prompt="{{ name }}", fill=None, **keys):
    ws.write("in.csv", feed)
    ws.job(**{"input": "in.csv", "id": "sku", "prompt": prompt, "fill": fill or {"body": "{{ content }}"}} | keys)
    ws.run()


def test_the_input_s_own_cells_and_headings_stay(ws):
    start(
        ws,
        'Export\n;sku;Name ;x;x;Body\n0;007;"a;b";=1;1,50;\n1;007;c;;;old\n2;;d;;;\n',
        fill={"body": "-{{ content }}", "New": "n"},
    )
    assert (
        ws.fill()
        == ';sku;Name ;x;x;Body;New\n0;007;"a;b";=1;1,50;\'-a;b #1;n\n'.replace("'-a;b #1", '"\'-a;b #1"')
        + "1;007;c;;;old;\n2;;d;;;;\n"
    )
    assert "--raw" in ws.warnings and '"-a;b #1"' in ws.fill(raw=True)


def test_other_formats_keep_their_types(ws):
    table = pa.table({"sku": [1, 2], "at": pa.array([1, 2], pa.timestamp("ns")), "body": [5, 6], "tags": [["a"], []]})
    pq.write_table(table, ws.folder / "in.parquet")
    ws.job(input="in.parquet", id="sku", prompt="{{ sku }}", where="sku == 1", fill={"body": "{{ content }}"})
    ws.run()
    for name in ("shop.parquet", "shop.xlsx"):
        ws.fill(name)
    assert pq.read_table(ws.folder / "shop.parquet") == table.set_column(2, "body", pa.array(["1 #1", "6"]))
    assert [cell.value for cell in openpyxl.load_workbook(ws.folder / "shop.xlsx").active["C"]] == ["body", "1 #1", 6]
    ws.job([{"sku": 1, "x": 1.5}, {"sku": 2, "x": {"a": 1}}], id="sku", prompt="{{ sku }}", fill={"t": "{{ row.x }}"})
    assert ws.fill("shop.jsonl") == '{"sku":1,"x":1.5,"t":"1.5"}\n{"sku":2,"x":{"a":1},"t":null}\n'


def test_our_text_comes_back_after_missed_nights(ws, provider, maybe_lose_journal):
    start(ws, prompt="{{ body }}", fill={"body": "<p>{{ content }}</p>\n{{ row.body }}"})
    imported = ws.fill().replace("</p>\n", "</p> ")
    for _ in range(2):
        ws.retry(ids=["A"])
        ws.fill()
        maybe_lose_journal()
    ws.write("in.csv", imported)
    assert ws.run().requests == 0 and ws.column("body")[0].startswith("<p>")
    maybe_lose_journal()
    assert ws.fill(only_changed=True) == 'sku,name,body\nA,tee,"<p>cotton #3</p>\ncotton"\n'


def test_the_shop_s_own_edit_stays_until_the_content_changes(ws, maybe_lose_journal):
    start(ws)
    ws.write("in.csv", ws.fill())
    ws.run()
    maybe_lose_journal()
    ws.write("in.csv", "sku,name,body\nA,tee,Ours\nB,cap,wool\n")
    for _ in range(2):
        assert ws.fill(only_changed=True) == "sku,name,body\n"
        maybe_lose_journal()
        ws.run()
    ws.retry(ids=["A"])
    for _ in range(2):
        assert ws.fill(only_changed=True) == "sku,name,body\nA,tee,tee #2\n"
    ws.write("in.csv", ws.fill())
    ws.decide(A="reject")
    assert ws.fill(only_changed=True) == "sku,name,body\nA,tee,Ours\n"


def test_a_feed_that_never_gets_our_text_is_always_filled(ws):
    start(ws)
    ws.fill()
    start(ws, FEED.replace("cotton", "linen"))
    assert ws.fill(only_changed=True) == "sku,name,body\nA,tee,tee #1\nB,cap,cap #1\n"


def test_a_group_s_rows_may_move_and_grow(ws, maybe_lose_journal):
    keys = {"id": None, "group": "h", "prompt": "{{ lang }} {{ body }}", "each": {"lang": ["en", "fr"]}}
    fill = {"{{ 'body' if lang == 'en' else lang }}": "{{ content }}"}
    start(ws, "h,size,body\nt,S,cotton\nc,M,wool\nt,L,\n", fill=fill, **keys)
    header, small, cap, large = ws.fill().splitlines(keepends=True)
    assert (header, large) == ("h,size,body,fr\n", "t,L,en cotton #1,fr cotton #1\n")
    maybe_lose_journal()
    ws.write("in.csv", header + large + cap + small + small.replace("S", "XS") + "t,XL,,\n")
    assert ws.run().requests == 0
    assert [line[:4] for line in ws.fill(only_changed=True).splitlines()] == ["h,si", "t,L,", "t,S,", "t,XS", "t,XL"]


def test_the_first_feed_of_a_chain(ws):
    start(ws, output="first.parquet")
    ws.job(input="first.parquet", id="sku", prompt="French: {{ content }}", fill={"fr": "{{ content }}"})
    ws.run()
    assert ws.fill(input="in.csv").splitlines()[1] == "A,tee,cotton,French: tee #1 #1"
    for name in ("in.csv", "first.parquet", "out.parquet"):
        with pytest.raises(JobError, match="own input"):
            ws.fill(name, input="in.csv")


def test_drafts_and_text_that_fits_no_field_stay_out(ws, provider):
    start(ws, review="required")
    ws.decide(B="approve")
    assert ws.fill() == FEED.replace("wool", "cap #1")
    ws.write("s.json", '{"type": "object", "properties": {"title": {"type": "string"}}}')
    start(ws, fill={"body": "<p>{{ title }}</p>"}, schema="s.json", review="required")
    assert ws.fill() == FEED


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"each": {"lang": ["fr", "de"]}}, "A/fr and A/de both"),
        ({"fill": {"body": "{{ contnet }}"}}, 'Did you mean "content"'),
        ({"fill": {"body": "{{ row.nmae }}"}}, 'Did you mean "name"'),
        ({"fill": {"SKU": "{{ content }}"}}, "matched by it"),
        ({"fill": {"body": "{{ content + 1 }}"}}, "Row A"),
    ],
)
def test_a_wrong_table_writes_nothing(ws, keys, cause):
    start(ws, **keys)
    with pytest.raises(JobError, match=cause):
        ws.fill()
    assert not (ws.folder / "shop.csv").exists()


def test_a_broken_export_does_not_cost_the_facts_that_our_text_replaced(ws, maybe_lose_journal):
    start(ws, prompt="{{ name }} of {{ body }}")
    ws.write("in.csv", imported := ws.fill())
    ws.run()
    ws.write("in.csv", "sku,name,body\nA,tee,\nB,cap,\n")
    ws.fill()
    maybe_lose_journal()
    ws.write("in.csv", imported)
    assert (ws.run().requests, ws.column("content")) == (0, ["tee of cotton #1", "cap of wool #1"])


def test_our_text_is_known_however_the_shop_spells_its_entities(ws):
    start(ws, prompt="{{ name }}'s {{ body }}", fill={"body": "{{ content|e }}"})
    filled = ws.fill()
    assert "&#39;" in filled
    ws.write("in.csv", filled.replace("&#39;", "'"))
    assert (ws.run().requests, ws.fill(only_changed=True)) == (0, "sku,name,body\n")


def test_an_editor_sees_the_source_for_every_language(ws):
    heading = "{{ 'body' if lang == 'en' else 'body ' ~ lang }}"
    start(ws, prompt="{{ lang }} {{ body }}", fill={heading: "{{ content }}"}, each={"lang": ["en", "de"]})
    ws.write("in.csv", filled := ws.fill())
    ws.run()
    assert filled.startswith("sku,name,body,body de\n")
    assert [line["body"] for line in ws.review()] == ["cotton", "cotton", "wool", "wool"]


def test_a_heading_that_only_a_later_file_has(ws):
    ws.write("feed/a.csv", "sku,name\nA,tee\n")
    ws.write("feed/b.csv", "sku,name,Price\nB,cap,9.50\n")
    start(ws, input="feed/*.csv")
    assert ws.fill(raw=True) == "sku,name,Price,body\nA,tee,,tee #1\nB,cap,9.50,cap #1\n"


def test_what_is_left_out_is_named(ws):
    start(ws, review="required")
    assert "bulkgen review out.parquet" in ws.cli("status", "job.toml").stdout
    assert "Left out 2 texts" in ws.cli("fill", "job.toml", "shop.csv").stdout
