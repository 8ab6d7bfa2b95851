"""Tests filling answers into the shop's file, and recognising the generated text in the shop's next export."""

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bulkgen.errors import JobError

pytestmark = pytest.mark.usefixtures("numbered")
FEED = "sku,name,body\nA,tee,cotton\nB,cap,wool\n"


def run_feed_job(ws, feed=FEED, prompt="{{ name }}", fill=None, **keys):
    ws.write("in.csv", feed)
    ws.job(**{"input": "in.csv", "id": "sku", "prompt": prompt, "fill": fill or {"body": "{{ content }}"}} | keys)
    ws.run()


def test_other_cells_and_headings_are_unchanged(ws):
    run_feed_job(
        ws,
        'Export\n;sku;Name ;x;x;Body\n0;007;"a;b";=1;1,50;\n1;007;c;;;old\n2;;d;;;\n',
        fill={"body": "={{ content }}", "New": "n"},
    )
    expected_lines = [
        ";sku;Name ;x;x;Body;New\n",
        '0;007;"a;b";=1;1,50;"\'=a;b #1";n\n',
        "1;007;c;;;old;\n",
        "2;;d;;;;\n",
    ]
    assert ws.fill() == "".join(expected_lines)
    assert "raw=True" in ws.warnings
    assert '"=a;b #1"' in ws.fill(raw=True)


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


def test_generated_text_is_recognised_after_later_fills_were_not_imported(ws, provider, maybe_lose_journal):
    run_feed_job(ws, prompt="{{ body }}", fill={"body": "<p>{{ content }}</p>\n{{ row.body }}"})
    imported = ws.fill().replace("</p>\n", "</p> ")
    for _ in range(2):
        ws.retry(ids=["A"])
        ws.fill()
        maybe_lose_journal()
    ws.write("in.csv", imported)
    assert ws.run().requests == 0
    assert ws.column("body")[0].startswith("<p>")
    maybe_lose_journal()
    assert ws.fill(only_changed=True) == 'sku,name,body\nA,tee,"<p>cotton #3</p>\ncotton"\n'


def test_an_edit_made_in_the_shop_stays_until_the_content_changes(ws, maybe_lose_journal):
    run_feed_job(ws)
    ws.write("in.csv", ws.fill())
    ws.run()
    maybe_lose_journal()
    ws.write("in.csv", "sku,name,body\nA,tee,Manual\nB,cap,wool\n")
    for _ in range(2):
        assert ws.fill(only_changed=True) == "sku,name,body\n"
        maybe_lose_journal()
        ws.run()
    ws.retry(ids=["A"])
    for _ in range(2):
        assert ws.fill(only_changed=True) == "sku,name,body\nA,tee,tee #2\n"
    ws.write("in.csv", ws.fill())
    ws.decide(A="reject")
    assert ws.fill(only_changed=True) == "sku,name,body\nA,tee,Manual\n"


def test_a_feed_that_never_imports_generated_text_is_always_filled(ws):
    run_feed_job(ws)
    ws.fill()
    run_feed_job(ws, FEED.replace("cotton", "linen"))
    assert ws.fill(only_changed=True) == "sku,name,body\nA,tee,tee #1\nB,cap,cap #1\n"


def test_the_rows_of_a_group_can_be_reordered_and_added_to(ws, maybe_lose_journal):
    keys = {"id": None, "group": "h", "prompt": "{{ lang }} {{ body }}", "each": {"lang": ["en", "fr"]}}
    fill = {"{{ 'body' if lang == 'en' else lang }}": "{{ content }}"}
    run_feed_job(ws, "h,size,body\nt,S,cotton\nc,M,wool\nt,L,\n", fill=fill, **keys)
    header, small, cap, large = ws.fill().splitlines(keepends=True)
    assert (header, large) == ("h,size,body,fr\n", "t,L,en cotton #1,fr cotton #1\n")
    maybe_lose_journal()
    ws.write("in.csv", header + large + cap + small + small.replace("S", "XS") + "t,XL,,\n")
    assert ws.run().requests == 0
    assert [line[:4] for line in ws.fill(only_changed=True).splitlines()] == ["h,si", "t,L,", "t,S,", "t,XS", "t,XL"]


def test_a_chained_job_can_fill_the_input_of_the_first_job(ws):
    run_feed_job(ws, output="first.parquet")
    ws.job(input="first.parquet", id="sku", prompt="French: {{ content }}", fill={"fr": "{{ content }}"})
    ws.run()
    assert ws.fill(input="in.csv").splitlines()[1] == "A,tee,cotton,French: tee #1 #1"
    for name in ("in.csv", "first.parquet", "out.parquet"):
        with pytest.raises(JobError, match=r"own input|read by the job"):
            ws.fill(name, input="in.csv")


def test_drafts_and_answers_that_do_not_fit_the_schema_are_not_filled(ws, provider):
    run_feed_job(ws, review="required")
    ws.decide(B="approve")
    assert ws.fill() == FEED.replace("wool", "cap #1")
    ws.write("s.json", '{"type": "object", "properties": {"title": {"type": "string"}}}')
    run_feed_job(ws, fill={"body": "<p>{{ title }}</p>"}, schema="s.json", review="required")
    assert ws.fill() == FEED


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"each": {"lang": ["fr", "de"]}}, "A/fr and A/de both"),
        ({"fill": {"body": "{{ contnet }}"}}, 'Did you mean "content"'),
        ({"fill": {"body": "{{ row.nmae }}"}}, 'Did you mean "name"'),
        ({"fill": {"SKU": "{{ content }}"}}, "matched by it"),
        ({"fill": {"body": "{{ content + 1 }}"}}, "Row A"),
    ],
)
def test_an_invalid_fill_table_writes_nothing(ws, keys, message):
    run_feed_job(ws, **keys)
    with pytest.raises(JobError, match=message):
        ws.fill()
    assert not (ws.folder / "shop.csv").exists()


def test_original_values_survive_an_export_with_blank_cells(ws, maybe_lose_journal):
    run_feed_job(ws, prompt="{{ name }} of {{ body }}")
    imported = ws.fill()
    ws.write("in.csv", imported)
    ws.run()
    ws.write("in.csv", "sku,name,body\nA,tee,\nB,cap,\n")
    ws.fill(on_change="redo")
    maybe_lose_journal()
    ws.write("in.csv", imported)
    assert (ws.run().requests, ws.column("content")) == (0, ["tee of cotton #1", "cap of wool #1"])


def test_generated_text_is_recognised_if_the_shop_decodes_its_entities(ws):
    run_feed_job(ws, prompt="{{ name }}'s {{ body }}", fill={"body": "{{ content|e }}"})
    filled = ws.fill()
    assert "&#39;" in filled
    ws.write("in.csv", filled.replace("&#39;", "'"))
    assert (ws.run().requests, ws.fill(only_changed=True)) == (0, "sku,name,body\n")


def test_an_editor_sees_the_source_for_every_language(ws):
    heading = "{{ 'body' if lang == 'en' else 'body ' ~ lang }}"
    run_feed_job(ws, prompt="{{ lang }} {{ body }}", fill={heading: "{{ content }}"}, each={"lang": ["en", "de"]})
    filled = ws.fill()
    ws.write("in.csv", filled)
    ws.run()
    assert filled.startswith("sku,name,body,body de\n")
    assert [line["body"] for line in ws.review()] == ["cotton", "cotton", "wool", "wool"]


def test_a_heading_that_only_a_later_file_has_is_kept(ws):
    ws.write("feed/a.csv", "sku,name\nA,tee\n")
    ws.write("feed/b.csv", "sku,name,Price\nB,cap,9.50\n")
    run_feed_job(ws, input="feed/*.csv")
    assert ws.fill(raw=True) == "sku,name,Price,body\nA,tee,,tee #1\nB,cap,9.50,cap #1\n"


def test_status_and_fill_mention_texts_that_await_review(ws):
    run_feed_job(ws, review="required")
    assert "bulkgen review job.toml sheet.xlsx" in ws.cli("status", "job.toml").stdout
    assert "Left out 2 texts" in ws.cli("fill", "job.toml", "shop.csv").stdout
