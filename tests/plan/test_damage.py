"""Tests of the guard against a broken input, in catalogues that are too small for `max_changed` to protect."""

from contextlib import suppress

import pytest
from workspace import product_rows

from bulkgen import JobError

PROMPT = "{{ name }}: {{ notes }}"
VARIANTS = "size,product,name\nS,rake,Leaf rake\nL,rake,\nS,hoe,Dutch hoe\n"


@pytest.mark.parametrize(
    "blank, keys",
    [
        ("", {}),
        ("N/A", {}),
        ("<p>&nbsp;</p>", {}),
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


SIZES = ["rake,S", "rake,L", "hoe,S", "hoe,M", "hoe,L", "fork,S", "fork,L"]


def write_sizes(ws, lines):
    ws.write("in.csv", "".join(f"{line}\n" for line in ["product,size", *lines]))


def run_sizes(ws, lines, **keys):
    write_sizes(ws, lines)
    prompt = "{{ product }} {{ rows | map(attribute='size') | join }}"
    ws.job(**{"input": "in.csv", "group": "product", "prompt": prompt} | keys)
    ws.run()


@pytest.mark.parametrize(
    "lines, kept_count, cause",
    [
        (SIZES, 6, "1 of the 2 lines that group fork had"),
        (SIZES, 4, "2 of the 3 lines that group hoe had"),
        (sorted(SIZES, key=lambda line: line[-1]), 4, "1 of the 2 lines that group rake had"),
    ],
)
def test_a_file_that_is_cut_off_between_the_lines_of_a_group_is_refused(
    ws, maybe_lose_journal, lines, kept_count, cause
):
    run_sizes(ws, lines, each={"lang": ["fr", "de"]})
    maybe_lose_journal()
    write_sizes(ws, lines[:kept_count])
    assert cause in ws.refusal()
    assert ws.run(on_change="redo").requests


@pytest.mark.parametrize(
    "lines, request_count",
    [
        (SIZES[:5], 0),
        (SIZES[1:], 1),
        ([*SIZES[:5], "fork,L"], 1),
        ([*SIZES[:6], "spade,S"], 2),
        ([*SIZES[:4], "hoe,XL"], 1),
    ],
)
def test_a_group_may_lose_lines_in_other_ways(ws, lines, request_count):
    run_sizes(ws, SIZES)
    write_sizes(ws, lines)
    assert ws.run().requests == request_count


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("columns", [("sku", "name", "notes"), ("sku", "notes", "name")])
def test_a_file_that_is_cut_off_at_a_line_break_inside_a_cell_replaces_nothing(ws, separator, columns):
    rows = [
        dict(zip(columns, columns, strict=True)),
        *product_rows(1),
        {"sku": "P9", "name": "hoe", "notes": '"ash\noak"'},
    ]
    text = "".join(separator.join(row[name] for name in columns) + "\n" for row in rows)
    ws.write("in.csv", text)
    ws.job(input="in.csv", id="sku", prompt=PROMPT)
    ws.run()
    texts = ws.column("content")
    ws.write("in.csv", text[: text.index("oak")])
    with suppress(JobError):
        ws.run()
    assert len(ws.provider.requests) == 2
    assert ws.column("content") == texts


@pytest.mark.parametrize(
    "table, cause",
    [
        ("", "it ends after 0 of the 6 rows"),
        ("word,french\n", "it ends after 0 of the 6 rows"),
        ("word,french\nw0,f0\nw1,f\n", "it ends after 2 of the 6 rows"),
        ("word,french\n" + "".join(f"w{n},\n" for n in range(6)), 'its column "french" is blank'),
    ],
)
def test_a_broken_data_table_replaces_nothing(ws, table, cause):
    lines = ["word,french\n", *(f"w{n},f{n}\n" for n in range(6))]
    ws.write("terms.csv", "".join(lines))
    prompt = "{{ name }} {{ terms | map(attribute='french') | join }}"
    ws.job(product_rows(2), id="sku", prompt=prompt, data={"terms": "terms.csv"})
    ws.run()
    ws.write("terms.csv", table)
    assert f"terms.csv looks broken, and this run would replace good answers: {cause}" in ws.refusal()
    ws.write("terms.csv", "".join(lines[:-1]))
    assert ws.run().requests == 2


def test_a_blank_column_is_refused_under_a_respelled_heading_and_beside_new_rows(ws):
    ws.job(product_rows(4), id="sku", prompt=PROMPT)
    ws.run()
    rows = [*product_rows(4, notes=""), *product_rows(9)[4:]]
    ws.input([{name.upper(): value for name, value in row.items()} for row in rows])
    assert 'its column "NOTES" is blank in 4 rows' in ws.refusal()


@pytest.mark.parametrize("size", [{"cm": None, "pot": 2}, {"pot": 2}, None])
def test_a_blank_nested_field_is_refused(ws, size):
    ws.job(product_rows(4, size={"cm": 30, "pot": 2}), id="sku", prompt="{{ name }} {{ size.cm }}")
    ws.run()
    ws.input(product_rows(4, size=size))
    assert 'its column "size.cm" is blank' in ws.refusal()
    ws.input([*product_rows(3, size={"cm": 40}), product_rows(4, size="large")[3]])
    assert ws.run().requests == 4


@pytest.mark.parametrize("line", ["T2,hoe\n", "T2,hoe,ash\nhandle,6\n", "T2,hoe,ash h<br />\nFatal error\n"])
def test_a_line_that_stops_before_cells_that_it_had_is_refused(ws, line):
    start = "sku,name,notes,price\nT1,rake,steel,4\nT3,fork\n"
    ws.write("in.csv", f"{start}T2,hoe,ash handle,6\n")
    ws.job(input="in.csv", id="sku", prompt=PROMPT)
    ws.run()
    ws.write("in.csv", start + line)
    assert "the line of row T2 stops before" in ws.refusal()
    ws.write("in.csv", start.replace("fork", "long fork") + "T2,hoe,,\n")
    assert ws.run().requests == 2


def test_a_file_that_is_cut_off_in_the_last_cell_of_a_group_is_refused(ws):
    run_sizes(ws, [*SIZES, "fork,XL"])
    ws.write("in.csv", "\n".join(["product,size", *SIZES, "fork,X"]))
    assert "without a line break, in a line of group fork" in ws.refusal()


def write_terms(ws, header, line):
    ws.write("terms.csv", "".join([f"{header}\n", *(f"{line(n)}\n" for n in range(6))]))


@pytest.mark.parametrize("lookup", ["term.french", "term[language]", "term | tojson"])
@pytest.mark.parametrize(
    "header, line, cause",
    [
        ("word", lambda n: f"w{n}", "is missing"),
        ("word,fr", lambda n: f"w{n},f{n}", "is missing"),
        ("word,French", lambda n: f"w{n},", "is blank in every row"),
        ("word,french", lambda n: f"w{n}," + "f" * (n == 0), "is blank in 5 rows"),
    ],
)
def test_a_data_table_that_has_lost_a_column_replaces_nothing(ws, lookup, header, line, cause):
    write_terms(ws, "word,french", lambda n: f"w{n},f{n}")
    prompt = "{{ name }} {% for term in terms %}{{ term.word }} {{ " + lookup + " }}{% endfor %}"
    ws.job(product_rows(2, language="french"), id="sku", prompt=prompt, data={"terms": "terms.csv"})
    ws.run()
    write_terms(ws, header, line)
    assert f'its column "french" {cause}' in ws.refusal()
    assert ws.run(on_change="redo").requests == 2


def test_a_data_table_may_respell_a_heading_and_lose_a_column_that_is_not_used(ws):
    write_terms(ws, "word,french,source", lambda n: f"w{n},f{n},book")
    prompt = "{{ name }} {% for term in terms %}{{ term.french }}{% endfor %}"
    ws.job(product_rows(2), id="sku", prompt=prompt, data={"terms": "terms.csv"})
    ws.run()
    write_terms(ws, "word,French", lambda n: f"w{n},g{n}")
    assert ws.run().requests == 2


STOCK = "sku,name,notes,stock\nT10,rake,steel,31\nT11,hoe,ash,42\nT12,fork,oak,53\n"


@pytest.mark.parametrize("id_column", ["sku", None])
@pytest.mark.parametrize("ending", ["T1", "T11,ho", 'T11,"ho', "T11,hoe,ash,", "T11,hoe,ash,4"])
def test_a_file_that_is_cut_off_within_a_line_drops_no_rows(ws, ending, id_column):
    ws.write("in.csv", STOCK)
    ws.job(input="in.csv", id=id_column, prompt=PROMPT)
    ws.run()
    ws.write("in.csv", STOCK[: STOCK.index("T11")] + ending)
    assert "in.csv looks broken" in ws.refusal()
    assert ws.run(on_change="redo").removed


def test_a_jsonl_file_that_is_cut_off_within_a_line_drops_no_rows(ws):
    ws.job(product_rows(3), id="sku", prompt="{{ name }}")
    ws.run()
    text = (ws.folder / "in.jsonl").read_text()
    ws.write("in.jsonl", text[: text.index("P1")])
    assert "it ends in the middle of line 2" in ws.refusal()


@pytest.mark.parametrize("old_end, new_end", [("53", "5"), ("53\nT99,sie", "53\nT99,sie")])
def test_a_row_may_leave_a_file_that_never_ends_with_a_line_break(ws, old_end, new_end):
    ws.write("in.csv", STOCK.replace("53\n", old_end))
    ws.job(input="in.csv", id="sku", prompt=PROMPT)
    ws.run()
    ws.write("in.csv", STOCK.replace("53\n", new_end).replace("T11,hoe,ash,42\n", ""))
    assert ws.run().removed == 1
