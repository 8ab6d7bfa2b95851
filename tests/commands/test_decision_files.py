"""Tests the folder of `[publish] decisions` with files that stay, lost outputs and quiet runs."""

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


def hand_in_rejection(ws, line):
    ws.write("inbox/kim.csv", f"id,content,decision,seen\n{line['id']},{line['content']},reject,{line['seen']}\n")


@pytest.mark.parametrize("keys", [DESCRIBE, {"steps": {"describe": DESCRIBE}}], ids=["single", "steps"])
@pytest.mark.parametrize("command", ["run", "retry"])
def test_decisions_are_applied_although_the_output_was_deleted(ws, numbered, provider, keys, command):
    ws.job(product_rows(2), id="sku", publish={"decisions": "inbox"}, **keys)
    ws.run()
    hand_in_rejection(ws, ws.review()[0])
    for path in ws.folder.rglob("*.parquet"):
        path.unlink()
    summary = getattr(ws, command)()
    assert (summary.exit_code, summary.applied[0].rejected) == (0, 1)
    ws.run()
    assert len(provider.requests) == 3


def test_a_quiet_run_warns_of_outdated_decisions(ws, numbered):
    ws.job(product_rows(1), id="sku", publish={"decisions": "inbox"}, **DESCRIBE)
    ws.run()
    (line,) = ws.review()
    ws.retry(ids=["P0"])
    hand_in_rejection(ws, line)
    assert "kim.csv has 1 outdated line" in ws.cli("run", "job.toml", "--quiet").stderr
