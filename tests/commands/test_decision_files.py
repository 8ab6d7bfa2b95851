"""A file that stays in the folder of `[publish] decisions` is applied again by each run."""

import os

import pytest
from workspace import product_rows

DESCRIBE = {"prompt": "{{ name }}", "review": "optional"}


@pytest.mark.parametrize("keys", [DESCRIBE, {"steps": {"describe": DESCRIBE}}], ids=["single", "steps"])
def test_a_file_that_stays_never_overrules_a_newer_one(ws, numbered, maybe_lose_journal, keys):
    def hand_in(name, saved_at, *decisions):
        rows = [
            f"{line['id']},{line['content']},{decision},{line['seen']}\n"
            for line, decision in zip(lines, decisions, strict=True)
        ]
        os.utime(ws.write(f"inbox/{name}", "".join(["id,content,decision,seen\n", *rows])), (saved_at, saved_at))

    ws.job(product_rows(2), id="sku", publish={"decisions": "inbox"}, **keys)
    ws.run()
    lines = ws.review()
    hand_in("old.csv", 1000, "reject", "perhaps")
    hand_in("new.csv", 2000, "approve", "")
    for _ in range(3):
        summary = ws.run()
        assert (summary.exit_code, summary.requests, summary.applied[0].outdated) == (3, 0, 1)
        maybe_lose_journal()
    (ws.folder / "inbox/old.csv").unlink()
    assert ws.run().exit_code == 0
    assert [path.name for path in (ws.folder / "inbox").iterdir()] == ["applied"]
