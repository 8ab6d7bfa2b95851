"""Tests which rows and columns an import file has, how it is encoded, and which of its cells are escaped."""

import codecs
import json

import openpyxl
import pyarrow.parquet as pq
import pytest

from bulkgen.errors import JobError
from bulkgen.output.formulas import is_formula

pytestmark = pytest.mark.usefixtures("numbered")
PLANTS = "code,name,stock,blurb\nf,fern,3,\nm,moss,8,old\n"
SHOPIFY_ROWS = (
    "fern,Fern,,Pot,9 cm,F9,4.00,a.jpg\nfern,,,,12 cm,F12,6.00,\nfern,,,,,,,b.jpg\nivy,Ivy,,Pot,9 cm,I9,3.00,\n"
)
OLD_SHOPIFY = "Handle,Title,Body (HTML),Option1 Name,Option1 Value,Variant SKU,Variant Price,Image Src"
NEW_SHOPIFY = "URL handle,Title,Description,Option1 name,Option1 value,SKU,Price,Product image URL"


def run_job(ws, feed=PLANTS, **keys):
    ws.write("in.csv", feed)
    defaults = {"input": "in.csv", "id": "code", "prompt": "{{ name }}", "fill": {"blurb": "{{ content }}"}}
    ws.job(**defaults | keys)
    ws.run()


def import_lines(ws, **options):
    return ws.fill(all_columns=False, **options).splitlines()


def test_only_the_id_and_the_filled_cells_are_written_in_every_format(ws):
    run_job(ws, where="name == 'fern'")
    expected = [{"code": "f", "blurb": "fern #1"}]
    assert import_lines(ws) == ["code,blurb", "f,fern #1"]
    ws.fill("shop.xlsx", all_columns=False)
    assert list(openpyxl.load_workbook(ws.folder / "shop.xlsx").active.values) == [("code", "blurb"), ("f", "fern #1")]
    assert [json.loads(ws.fill("shop.jsonl", all_columns=False))] == expected
    ws.fill("shop.parquet", all_columns=False)
    assert pq.read_table(ws.folder / "shop.parquet").to_pylist() == expected


def test_an_imported_row_is_filled_but_not_changed_and_an_edited_row_is_neither(ws):
    run_job(ws)
    ws.write("in.csv", ws.fill().replace("moss #1", "Ours"))
    assert import_lines(ws) == ["code,blurb", "f,fern #1"]
    assert import_lines(ws, only_changed=True) == ["code,blurb"]


def test_further_columns_can_be_named(ws):
    run_job(ws)
    for flags in (["--columns", "Stock,name"], ["--columns", "stock", "--columns", "name"], ["--all-columns"]):
        ws.cli("fill", "job.toml", "shop.csv", *flags)
        assert list(ws.table("shop.csv")[0]) == ["code", "name", "stock", "blurb"]
    with pytest.raises(JobError, match='Did you mean "stock"'):
        ws.fill(columns=["stok"])


@pytest.mark.parametrize("header", [OLD_SHOPIFY, NEW_SHOPIFY])
@pytest.mark.parametrize("is_grouped", [True, False])
def test_shopify_gets_every_variant_and_no_image_row(ws, header, is_grouped):
    handle, _, body, _, _, sku, *_ = header.split(",")
    keys = {"id": None, "group": handle} if is_grouped else {"id": handle}
    fill = {body: "{{ content if row.Title else '' }}"}
    ws.write("in.csv", f"{header}\n{SHOPIFY_ROWS}")
    ws.job(input="in.csv", prompt="{{ Title }}", where="Title == 'Fern'", fill=fill, **keys)
    ws.run()
    expected = [header.partition(f",{sku}")[0], "fern,Fern,Fern #1,Pot,9 cm", "fern,,,,12 cm"]
    assert import_lines(ws) == import_lines(ws, only_changed=True) == expected


def test_shopify_gets_the_image_that_an_alt_text_belongs_to(ws):
    fill = {"Image Alt Text": "{{ content if row['Image Src'] else '' }}"}
    run_job(ws, f"{OLD_SHOPIFY}\n{SHOPIFY_ROWS}", id=None, group="Handle", prompt="{{ Title }}", fill=fill)
    assert import_lines(ws)[1:] == ["fern,Fern,Pot,9 cm,a.jpg,Fern #1", "fern,,,12 cm,,", "fern,,,,b.jpg,Fern #1"]


@pytest.mark.parametrize("first, second", [("ID", "SKU"), ("sku", "store_view_code")])
def test_woocommerce_and_magento_get_the_columns_that_find_a_product(ws, first, second):
    run_job(ws, f"{first},{second},name,price\n1,x,fern,4\n", id="name")
    assert import_lines(ws) == [f"{first},{second},name,blurb", "1,x,fern,fern #1"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_has_the_encoding_of_the_job(ws, encoding):
    run_job(ws, "code,name\nh,héllébore\n".encode(encoding), encoding=encoding)
    for name in ("shop.csv", "shop.jsonl"):
        ws.fill(name)
    assert (ws.folder / "shop.csv").read_text(encoding).splitlines()[1] == "h,héllébore,héllébore #1"
    assert json.loads((ws.folder / "shop.jsonl").read_text(encoding))["blurb"] == "héllébore #1"


def test_a_character_that_the_encoding_lacks_is_refused_with_its_row(ws):
    run_job(ws, encoding="cp1252", fill={"blurb": "{{ content }} ☀"})
    with pytest.raises(JobError, match=r'"f,fern.*"☀".*cp1252'):
        ws.fill()
    assert not (ws.folder / "shop.csv").exists()


def test_an_input_in_utf16_gives_a_file_that_excel_can_read(ws):
    run_job(ws, PLANTS.encode("utf-16"))
    ws.fill()
    assert (ws.folder / "shop.csv").read_bytes().startswith(codecs.BOM_UTF8)


@pytest.mark.parametrize(
    "text",
    [
        "Plain (mostly) SUM(A1)",
        "- Hardy (to -10 °C)\n- Large (40 cm)",
        "- Fits pot(s) of size (A4)",
        '- Height (12")',
        "- Sun | shade! Try it",
        "+44 20 7946 0000",
        "-15% on ferns!",
        "-5",
        "@garden",
        "=== Sale ===",
        "= the best fern",
    ],
)
def test_prose_is_no_formula(text):
    assert not is_formula(text)


@pytest.mark.parametrize(
    "text",
    [
        "=B2",
        " \t=1+2",
        "-2*B2",
        "@sum(1,2)",
        "+NOW()",
        '- see hyperlink ("http://shop.test")',
        '-ссылка("x")',
        "= a fern & WEBSERVICE(B2)",
        "+app|' /x'!A0",
        "-'file:///x'#$Sheet.A1",
    ],
)
def test_a_computation_or_a_call_is_a_formula(text):
    assert is_formula(text)


def test_only_a_formula_is_escaped_even_after_it_was_imported(ws):
    run_job(ws, "code,name,blurb\nf,- fern,\nm,+NOW(),\n")
    expected = ["code,blurb", "f,- fern #1", "m,'+NOW() #1"]
    assert import_lines(ws) == expected
    ws.write("in.csv", ws.fill(raw=True).replace(",- fern #1", ",'- fern #1"))
    assert import_lines(ws) == expected


def test_a_description_for_every_row_of_a_shopify_product_is_imported_once(ws):
    export = "Handle,Title,Body (HTML),Option1 Value,Image Src\nf,fern,{},S,a.jpg\nf,,,M,\nf,,,,b.jpg\n"
    ws.write("in.csv", export.format("green"))
    ws.job(input="in.csv", group="Handle", prompt="{{ Title }}", fill={"Body (HTML)": "{{ content }}"})
    ws.run()
    assert ws.fill(only_changed=True, all_columns=False).splitlines()[1:] == ["f,fern,fern #1,S", "f,,fern #1,M"]
    ws.write("in.csv", export.format("fern #1"))
    assert ws.fill(only_changed=True, all_columns=False).splitlines()[1:] == []


@pytest.mark.parametrize("views", [("de", "fr", "it"), ("it", "fr"), ("fr",)])
def test_an_edit_stays_when_its_row_moves_within_the_product(ws, views, maybe_lose_journal):
    def export(*rows):
        ws.write("in.csv", "sku,store_view_code,name,blurb\nf,,fern,\n" + "".join(f"f,{v},,{t}\n" for v, t in rows))

    export(("es", ""), ("it", ""), ("nl", ""), ("fr", ""))
    template = "{% if row.store_view_code in ('fr', 'it') %}{{ row.store_view_code }} {{ content }}{% endif %}"
    ws.job(input="in.csv", group="sku", prompt="{{ name }}", fill={"blurb": template})
    ws.run()
    ws.write("in.csv", ws.fill())
    ws.run()
    maybe_lose_journal()
    texts = {"de": "Farn", "fr": "Mes mots", "it": "it fern #1"}
    export(*((view, texts[view]) for view in views))
    assert ws.run().requests == 0
    assert ws.fill(only_changed=True, all_columns=False).splitlines()[1:] == []


def test_a_file_without_rows_is_reported_as_such(ws):
    run_job(ws, review="required")
    messages = []
    ws.observer.info = messages.append
    assert import_lines(ws)[1:] == []
    assert messages[0].endswith("shop.csv with no rows, because there is nothing to import")
