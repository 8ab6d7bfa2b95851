"""A run that changes the records of filled cells, followed by the `fill` of `[publish]`."""

from workspace import product_rows


def test_a_retried_row_reaches_the_import_file_after_its_text_has_been_filled(ws, numbered):
    ws.job(
        product_rows(2),
        id="sku",
        prompt="Describe {{ name }}",
        fill={"notes": "{{ content }}"},
        publish={"fill": "import.csv"},
    )
    ws.run()
    ws.retry(ids=["P1"])
    assert [row["notes"] for row in ws.table("import.csv")] == ["Describe plant 0 #1", "Describe plant 1 #2"]
