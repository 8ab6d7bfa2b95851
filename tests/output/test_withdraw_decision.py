"""Tests what an editor can do about a published text whose row has a newer one on its line of the sheet."""

import pytest
from browser import visit
from workspace import product_rows


def run_job(ws, prompt, rows=1, **keys):
    keys = {"id": "sku", "checks": {"forbid": ["weed"]}, "limits": {"repairs": 0}} | keys
    ws.job(product_rows(rows, name="fern"), prompt=f"{prompt} {{{{ name }}}}", **keys)
    return ws.run()


@pytest.mark.parametrize(("review", "prompt"), [(None, "A weed"), ("flagged", "A weed"), ("required", "Third")])
def test_withdraw_takes_every_earlier_text_out_and_buys_one_answer(ws, review, prompt, maybe_lose_journal):
    for earlier in ("First", "Second"):
        run_job(ws, earlier, rows=2, review=review, dedupe=True)
        ws.decide(P0="approve")
    run_job(ws, prompt, rows=2, review=review, dedupe=True)
    maybe_lose_journal()
    (line,) = ws.review("line.csv")
    assert line["replaces"] == "About Second fern" and ("withdraw" in line.get("remark", "")) is (prompt == "A weed")
    assert ws.apply([line | {"decision": "Withdraw", "note": "Wrong plant."}]).rejected == 1
    assert ws.column("content") == [None, None] and ws.apply().rejected == 0
    maybe_lose_journal()
    assert ws.run(checks={"max_length": 999}).requests == 1
    assert "Wrong plant." in ws.provider.requests[-1].messages[-1]["content"]
    assert ws.apply().rejected == 0 and all(ws.column("draft" if review == "required" else "content"))


def test_a_rejection_says_that_the_earlier_text_stays_and_can_become_a_withdrawal(ws):
    run_job(ws, "First")
    run_job(ws, "A weed")
    (line,) = ws.review()
    ws.apply([line | {"decision": "reject"}])
    assert ws.column("content") == ["About First fern"] and "P0 still publishes" in ws.warnings
    assert ws.apply([line | {"decision": "withdraw"}]).rejected == 1 and ws.column("content") == [None]


def test_the_page_offers_to_withdraw_only_where_an_earlier_text_is_published(ws, page):
    run_job(ws, "First")
    run_job(ws, "A weed", rows=2)
    visit(page, ws.review("review.html"))
    page.get_by_role("button", name="Withdraw").click()
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(ws.folder / "sheet.csv")
    assert ws.apply().rejected == 1 and ws.column("content") == [None, None]
