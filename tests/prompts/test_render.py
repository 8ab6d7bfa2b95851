"""Tests for missing fields in templates, for rows that are requests, and for reading another job's output."""

import pytest
from provider import MockError
from workspace import product_rows


def products(count, **changes):
    defaults = {"size": {"cm": 30}, "parts": [{"wood": "ash"}], "spares": [], "note": None}
    return [{"id": f"T{index}", "name": f"tool {index}"} | defaults | changes for index in range(count)]


@pytest.mark.parametrize(
    "source, name",
    [
        ("{{ size.mm }}", "size.mm"),
        ("{{ row['Size']['mm'] }}", "Size.mm"),
        ("{% if parts %}{{ parts[-1].metal }}{% endif %}", "parts[-1].metal"),
        ("{% for part in parts %}{{ part.metal }}{% endfor %}", "parts[].metal"),
    ],
)
def test_a_nested_name_that_no_row_has_is_refused(ws, source, name):
    ws.job(products(2), prompt=source)
    assert name in ws.refusal()
    assert name in ws.refusal(prompt="{{ name }}" + source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ size.mm | default('?') }} {{ note or 'none' }}",
        "{% if size.mm %}{{ size.mm }}{% endif %}{% if note %}{{ note }}{% endif %}",
        "{% for spare in spares %}{{ spare.wood }}{% endfor %}",
        "{% for size in parts %}{{ size.wood }}{% endfor %}{{ size.cm }}",
        "{% set size = parts[0] %}{{ size.wood }}",
    ],
)
def test_a_name_that_may_be_missing_gives_no_warning(ws, source):
    ws.job(products(2), prompt="{{ name }}" + source)
    assert (ws.run().ok, ws.warnings) == (2, "")


def test_once_there_are_answers_a_missing_name_is_a_warning(ws):
    ws.job(products(2), prompt="{{ name }} {{ size.cm }} {{ note | upper }}")
    ws.run()
    assert ws.observer.warnings == ["A template prints note, which is blank in every row."]
    ws.input(products(2, size={}))
    assert ws.run(on_change="redo").ok == 2 and "size.cm, and no row has it" in ws.warnings


def test_a_rerun_looks_for_fields_in_the_rows_that_it_does_not_render(ws):
    rows = [*products(3), *products(1, id="rare", size={"mm": 5}, note="sharp")]
    ws.job(rows, prompt="{{ name }} {{ size.mm }} {{ note }}")
    ws.run()
    ws.input([*rows, *products(1, id="new")])
    assert (ws.run().requests, ws.warnings) == (1, "")


def test_rows_with_no_columns_are_still_sent(ws, monkeypatch):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", 2)
    ws.job([{}] * 3, prompt="A proverb")
    assert '"name"' in ws.refusal(prompt="A proverb on {{ name }}")
    ws.run()
    ws.input([{}] * 5)
    assert (ws.run().requests, ws.column("status")) == (2, ["ok"] * 5)


def test_the_model_column_of_an_output_does_not_choose_the_next_model(ws):
    ws.job([{"prompt": "rake"}])
    ws.run()
    ws.run(ws.job(name="next.toml", input="out.parquet", output="next.parquet", model="Amara Quick"))
    assert ws.column("model_requested", "next.parquet") == ["Amara Quick"]


@pytest.mark.parametrize("url", ["/v1/responses", "/v1/embeddings"])
def test_a_batch_line_for_another_api_is_refused_with_its_url(ws, url):
    ws.job([{"custom_id": "a", "url": url, "body": {"input": "rake"}}])
    assert url in ws.refusal()


@pytest.mark.parametrize("id_column", ["sku", None])
def test_a_chained_job_skips_unanswered_rows_and_pays_only_for_changed_ones(ws, provider, id_column):
    provider.script = lambda request: MockError(400) if request.prompt == "plant 1" else None
    ws.job([*product_rows(3), product_rows(1)[0]], id=id_column, prompt="{{ name }}")
    ws.job(name="next.toml", input="out.parquet", output="next.parquet", prompt="{{ content }}")
    ws.run()
    assert ws.run("next.toml").skipped == (2 if id_column else 1)
    ws.input([{"sku": "new", "name": "fern"}, *product_rows(3)])
    ws.run()
    assert ws.run("next.toml").requests == 1
    first = ws.rows("next.parquet")[0]
    assert (first["id"], first["content"], first["input_content"]) == (
        "new" if id_column else "1",
        "About About fern",
        "About fern",
    )
