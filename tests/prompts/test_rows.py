"""What a job makes of the names in its templates, and of rows that are requests."""

import pytest


def tools(count, **changes):
    usual = {"size": {"cm": 30}, "parts": [{"wood": "ash"}], "spares": [], "note": None}
    return [{"id": f"T{n}", "name": f"tool {n}"} | usual | changes for n in range(count)]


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
    ws.job(tools(2), prompt=source)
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
def test_a_name_that_may_be_missing_passes_in_silence(ws, source):
    ws.job(tools(2), prompt="{{ name }}" + source)
    assert (ws.run().ok, ws.warnings) == (2, "")


def test_once_there_are_answers_a_missing_name_is_a_warning(ws):
    ws.job(tools(2), prompt="{{ name }} {{ size.cm }} {{ note | upper }}")
    ws.run()
    assert ws.listener.warnings == ["A template prints note, which is blank in every row."]
    ws.input(tools(2, size={}))
    assert ws.run().ok == 2 and "size.cm, and no row has it" in ws.warnings


def test_a_rerun_counts_the_rows_that_it_does_not_render(ws):
    rows = [*tools(3), *tools(1, id="rare", size={"mm": 5}, note="sharp")]
    ws.job(rows, prompt="{{ name }} {{ size.mm }} {{ note }}")
    ws.run()
    ws.input([*rows, *tools(1, id="new")])
    assert (ws.run().requests, ws.warnings) == (1, "")


def test_rows_with_no_columns_are_rows(ws, monkeypatch):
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
def test_batch_lines_for_another_api_are_named(ws, url):
    ws.job([{"custom_id": "a", "url": url, "body": {"input": "rake"}}])
    assert url in ws.refusal()
