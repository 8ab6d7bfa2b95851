"""The stages of `[publish]` share a connection to the journal, and must leave nothing in each other's way."""

import pytest
from workspace import product_rows

DESCRIBE = {"prompt": "Describe {{ name }}", "checks": {"require": "{{ rows[0].name }}"}}


@pytest.mark.parametrize("keys", [DESCRIBE, {"steps": {"describe": DESCRIBE}}], ids=["single", "steps"])
def test_each_file_and_then_the_run_can_read_a_grouped_input(ws, keys):
    ws.job(product_rows(2), group="sku", publish={"decisions": "inbox", "export": "all.csv"}, **keys)
    ws.run()
    for number, line in enumerate(ws.review()):
        ws.write(f"inbox/{number}.csv", f"id,content,decision,seen\n{line['id']},Our plant {number},,{line['seen']}\n")
    summary = ws.run()
    assert summary.exit_code == 0 and [file.edited for file in summary.applied] == [1, 1]
    assert "Our plant 1" in (ws.folder / "all.csv").read_text()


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
