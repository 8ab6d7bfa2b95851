"""Tests of the guard against a broken input, in catalogues that are too small for `max_changed` to protect."""

import pytest
from workspace import product_rows

PROMPT = "{{ name }}: {{ notes }}"
VARIANTS = "size,product,name\nS,rake,Leaf rake\nL,rake,\nS,hoe,Dutch hoe\n"


@pytest.mark.parametrize(
    "blank, keys",
    [
        ("", {}),
        (None, {"id": None}),
        ("#N/A", {"prompt": "{{ name }}{% if notes %}, {{ notes }}{% endif %}"}),
        (" ", {"prompt": "{{ row | tojson }}"}),
        ("", {"id": None, "group": "sku", "each": {"lang": ["fr", "de"]}}),
    ],
)
def test_a_column_that_arrives_blank_is_refused_until_it_is_confirmed(ws, blank, keys):
    ws.job(product_rows(4), **{"id": "sku", "prompt": PROMPT} | keys)
    ws.run()
    request_count = len(ws.provider.requests)
    ws.input(product_rows(4, notes=blank))
    assert 'its column "notes" is blank in' in ws.refusal()
    assert "notes" in ws.plan().guard
    ws.run(on_change="redo")
    assert len(ws.provider.requests) == 2 * request_count


def test_a_blank_column_is_refused_without_the_last_output(ws):
    ws.job(product_rows(4), id="sku", prompt=PROMPT)
    ws.run()
    (ws.folder / "out.parquet").unlink()
    ws.input(product_rows(4, notes=""))
    assert "notes" in ws.refusal()


def test_a_sparse_column_may_empty_only_if_the_template_expects_that(ws):
    rows = product_rows(20, notes="")
    ws.job([*product_rows(3), *rows[3:]], id="sku", prompt=PROMPT)
    ws.run()
    ws.input(rows)
    assert "blank in 3 rows" in ws.refusal()
    ws.job(id="sku", prompt="{{ name }}: {{ notes | default('') }}")
    assert ws.run().requests == 3


def test_ordinary_edits_pass(ws):
    ws.job(product_rows(8), id="sku", prompt=PROMPT)
    ws.run()
    ws.input([*product_rows(1, notes=""), *product_rows(4, notes="tender", stock=None)[1:]])
    assert ws.run().requests == 4


@pytest.mark.parametrize("ending", ["ash han", ""])
@pytest.mark.parametrize("id_column", ["sku", None])
def test_a_file_that_is_cut_off_in_its_last_cell_is_refused(ws, ending, id_column):
    start = "sku,name,notes\nT1,rake,steel\nT3,fork,oak\nT2,hoe,"
    ws.write("in.csv", f"{start}ash handle")
    ws.job(input="in.csv", id=id_column, prompt=PROMPT)
    ws.run()
    ws.write("in.csv", start + ending)
    assert 'stops short of "ash handle"' in ws.refusal()
    ws.write("in.csv", f"{start}{ending}\n")
    assert ws.run().requests == 1


def test_a_group_with_a_bad_line_fails_and_keeps_its_text(ws):
    ws.write("in.csv", VARIANTS)
    ws.job(input="in.csv", group="product", prompt="{{ name }} {{ rows | length }}")
    ws.run()
    texts = ws.column("content")
    ws.write("in.csv", VARIANTS.replace("L,rake,", "L,rake,wide, long").replace("Dutch", "Draw"))
    assert ws.run().requests == 1
    assert ws.columns("id", "status", "content")[0] == ("rake", "failed", texts[0])
    assert ws.column("error_message")[0].startswith("Line 3: it has 4 cells")


@pytest.mark.parametrize("line", ["S, slim,rake,Leaf rake", "S,,Leaf rake"])
def test_a_bad_line_whose_group_is_unknown_stops_groups_from_being_replaced(ws, line):
    ws.write("in.csv", VARIANTS)
    ws.job(input="in.csv", group="product", prompt="Describe {{ name }}")
    ws.run()
    broken = VARIANTS.replace("S,rake,Leaf rake", line)
    ws.write("in.csv", broken)
    assert "its line 2 cannot be read" in ws.refusal()
    ws.run(on_change="redo")
    ws.write("in.csv", broken.replace("Dutch", "Draw"))
    assert ws.run().requests == 1
