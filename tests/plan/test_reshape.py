"""Tests `group`, `each` and `samples`, and that changing them does not pay for stored answers again."""

import tomllib
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from provider import MockAnswer, default_answer
from workspace import PRICES, ROOT, product_rows, prompt_rows

VARIANTS = [
    {"sku": "A1", "product": "A", "name": None, "size": 1},
    {"sku": "B1", "product": "B", "name": "Cap", "size": 5},
    {"sku": "A2", "product": "A", "name": "Tee", "size": 10},
]
LANGUAGES = {"lang": ["fr", "de"]}


def ids_with(ws, column="content"):
    return list(zip(ws.column("id"), ws.column(column), strict=True))


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.parquet"])
@pytest.mark.parametrize("group", ["product", "PRODUCT", "sku[0]"])
def test_a_group_is_the_same_in_every_format(ws, name, group):
    ws.write("in.csv", "sku,product,name,size\nA1,A,,1\nB1,B,Cap,5\nA2,A,Tee,10\n")
    pq.write_table(pa.Table.from_pylist(VARIANTS), ws.folder / "in.parquet")
    ws.job(VARIANTS, input=name, group=group, prompt="{{ name }} {{ rows|sum(attribute='Size') }} {{ rows[-1].sku }}")
    ws.run()
    assert ids_with(ws) == [("A", default_answer("Tee 11 A2")), ("B", default_answer("Cap 5 B1"))]
    assert (ws.column("sku"), ws.column("name")) == (["A1", "B1"], ["Tee", "Cap"])


def test_parquet_columns_keep_their_types_and_values(ws):
    columns = {
        "at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "UTC")),
        "price": pa.array([Decimal("1.50")], pa.decimal128(5, 2)),
        "kind": pa.array(["pot"]).dictionary_encode(),
        "facts": pa.array([[("a", 2.1)]], pa.map_(pa.string(), pa.float32())),
        "days": pa.array([[3]], pa.list_(pa.date32())),
    }
    pq.write_table(pa.table(columns), ws.folder / "in.parquet")
    ws.job(input="in.parquet", group="kind", each={"lang": ["fr"]}, prompt="{{ lang }} {{ facts.a }}")
    ws.run()
    output = pq.read_table(ws.folder / "out.parquet", columns=list(columns))
    assert output.equals(pq.read_table(ws.folder / "in.parquet"))
    assert ids_with(ws) == [("pot/fr", default_answer("fr 2.1"))]


def test_a_bad_row_does_not_affect_the_others(ws):
    rows = [{"p": "A", "q": ["x"]}, {"p": " ", "q": ["x"]}, {"p": "B", "q": "x"}, {"p": "C", "q": []}]
    ws.job([*rows, {"p": "D", "q": list(range(10_001))}], group="p", each={"q": "q"}, prompt="{{ q }}")
    ws.run()
    assert ids_with(ws, "status") == [
        ("A/x", "ok"),
        ("line-2/x", "failed"),
        ("B", "failed"),
        ("C", "skipped"),
        ("D", "failed"),
    ]
    assert ws.column("q")[0] == "x"
    assert ws.column("input_q")[0] == '["x"]'


def test_ids_are_unique_and_do_not_depend_on_the_order(ws):
    values = ["a/b", "x" * 41, "s", "s", "s~2", "", {"k": 1}]
    ws.job([{"id": "r", "list": values}], each={"v": "list"}, prompt="- {{ v }}")
    ws.run()
    ids = ws.column("id")
    assert len(set(ids)) == 7
    assert all(len(row_id) <= 12 and row_id.count("/") == 1 for row_id in ids)
    ws.input([{"id": "r", "list": values[::-1]}])
    assert ws.run().requests == 0
    assert set(ws.column("id")) == set(ids)
    assert ws.column("input_id") == ["r"] * 7


def test_rows_without_ids_are_numbered_as_in_the_input(ws):
    ws.job([{"name": "a"}, {"name": "b"}], each=LANGUAGES, prompt="{{ lang }} {{ name }}")
    ws.run()
    ws.input([{"name": "c"}, {"name": "a"}])
    assert ws.run().requests == 2
    assert ids_with(ws) == [
        (f"{n}/{lang}", default_answer(f"{lang} {name}")) for n, name in ((1, "c"), (2, "a")) for lang in ("fr", "de")
    ]


def test_samples_differ_in_seed_and_are_not_shared(ws, provider):
    ws.job(prompt_rows(1), provider="openai", params={"seed": 5}, dedupe=True)
    ws.run()
    assert ws.run(samples=3).requests == 2
    assert ws.column("sample") == [1, 2, 3]
    assert sorted(request.body["seed"] for request in provider.requests) == [5, 6, 7]


SHAPES = {
    "sku": {"id": "sku"},
    "no ids": {},
    "group": {"group": "product"},
    "each": {"id": "sku", "each": {"lang": ["en"]}},
    "group and samples": {"group": "product", "samples": 1},
}
SHAPE_CHANGES = [(old, new) for old in SHAPES for new in SHAPES if old != new and {old, new} != {"sku", "no ids"}]


@pytest.mark.parametrize("old, new", SHAPE_CHANGES)
@pytest.mark.parametrize("has_journal", [True, False])
def test_changing_the_shape_sends_no_request_and_drops_no_answer(ws, provider, monkeypatch, old, new, has_journal):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 0)
    rows = [{"sku": f"S{n}", "product": f"G{n // 2}"} for n in range(6)]
    ws.job(rows, prompt="{{ product }}", prices=PRICES, **SHAPES[old])
    total_cost = ws.run().cost_usd
    if not has_journal:
        ws.lose_journal()
    ws.job(prompt="{{ product }}", prices=PRICES, **SHAPES[new])
    assert [ws.run().requests for _ in range(2)] == [0, 0]
    assert all(row["content"] == default_answer(row["product"]) for row in ws.rows())
    assert sum(filter(None, ws.column("cost_usd"))) <= total_cost * 1.000001


def test_a_row_inherits_an_answer_only_from_its_own_input_rows(ws, provider):
    provider.script = lambda request: MockAnswer(f"take {request.occurrence}")
    ws.job(
        [{"sku": f"S{n}", "product": f"G{n // 2}"} for n in range(4)],
        id="sku",
        prompt="Same",
        limits={"concurrency": 1},
    )
    ws.run()
    ws.job(group="product", prompt="Same")
    ws.run()
    assert ids_with(ws) == [("G0", "take 1"), ("G1", "take 3")]


def test_the_guard_refuses_to_drop_a_language(ws):
    ws.job(product_rows(110), id="sku", each=LANGUAGES, prompt="{{ lang }} {{ name }}")
    ws.run()
    assert "[each]" in ws.refusal(each={"lang": ["fr"]})


def test_retry_show_and_a_chained_job_work_with_reshaped_rows(ws):
    ws.job(VARIANTS, group="product", each=LANGUAGES, prompt="{{ lang }} {{ name }}")
    ws.run()
    assert ws.retry(ids=["A/de"]).requests == 1
    assert len(ws.json("show", "job.toml", "A/de")["attempts"]) == 2
    ws.job(input="out.parquet", output="next.parquet", group="product", prompt="{{ rows|map(attribute='lang')|join }}")
    ws.run()
    assert ws.column("content", "next.parquet") == [default_answer("frde")] * 2


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"id": "sku", "group": "product"}, "Remove id"),
        ({"group": "prodcut"}, '"product"'),
        ({"group": "Product ID"}, "Product ID"),
        ({"each": {"lang": "fr"}}, '"fr"'),
        ({"each": {"lang": []}}, "must be a list"),
        ({"each": {"id": [1]}}, "cannot use"),
        ({"each": {"dedupe": [1]}}, "at the top"),
        ({"each": LANGUAGES, "samples": 5001}, "10,000"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(ws, keys, cause):
    ws.job(VARIANTS, prompt="{{ name }}", **keys)
    assert cause in ws.refusal()


def test_init_and_the_error_for_a_repeated_id_suggest_group(ws):
    assert 'group = "Handle"' in ws.cli("init", ROOT / "sample_data/shop.csv").stdout
    ws.job(VARIANTS, id="product", prompt="{{ sku }}")
    ws.run()
    assert "group" in ws.column("error_message")[2]


def test_init_leaves_frequently_changing_columns_out_of_the_prompt(ws):
    prompt = tomllib.loads(ws.cli("init", ROOT / "sample_data/shop.csv").stdout)["prompt"]
    assert "Title" in prompt
    assert not [word for word in ("Qty", "Price", "SKU", "Value") if word in prompt]


def test_a_repeated_id_is_explained_on_one_line(ws):
    ws.job([{"id": "a", "prompt": "x"}, {"id": "a", "prompt": "y"}])
    ws.run()
    assert ws.column("error_message")[1].startswith("Line 2: its id is also on line 1. If they are variants")
