"""Answers that an earlier release stored are read as this release would read them, and are not paid for again."""

import sqlite3
from contextlib import closing

import pytest
from provider import MockAnswer
from workspace import prompt_rows

REPLIES = {
    "topic 0": MockAnswer("<think>Keep it short.</think>\nA palm."),
    "topic 1": MockAnswer("A cactus."),
    "topic 2": MockAnswer("A poisonous", "SAFETY"),
    "topic 3": MockAnswer("<think>Where was I?"),
}


@pytest.fixture
def old_job(ws, provider, monkeypatch):
    """Return a workspace whose journal and output have format 2, and hold every reply as it arrived."""
    provider.script = lambda request: REPLIES[request.prompt]
    ws.job(prompt_rows(4))
    with monkeypatch.context() as patch:
        patch.setattr("bulkgen.providers.parsing.REASONING_TAGS", {})
        patch.setattr("bulkgen.providers.chat.classify_answer", lambda *arguments: None)
        patch.setattr("bulkgen.output.writer.OUTPUT_FORMAT", 2)
        assert ws.run().ok == 4
    with closing(sqlite3.connect(ws.folder / "out.parquet.journal")) as db:
        db.execute("PRAGMA user_version = 2")
    provider.script = lambda request: None
    return ws


def test_stored_reasoning_and_filtered_texts_leave_the_content(old_job, maybe_lose_journal):
    before = old_job.column("changed_at")
    maybe_lose_journal()
    # Only the row that has never had an answer is sent.
    assert old_job.run().requests == 1
    assert old_job.columns("content", "error_code") == [
        ("A palm.", None),
        ("A cactus.", None),
        (None, "refused"),
        ("About topic 3", None),
    ]
    assert old_job.column("reasoning")[0] == "Keep it short."
    after = old_job.column("changed_at")
    assert after[0] != before[0]
    assert after[1] == before[1]
    assert old_job.run().requests == 0


def test_an_export_is_corrected_before_any_run(old_job, maybe_lose_journal):
    maybe_lose_journal()
    output = (old_job.folder / "out.parquet").read_bytes()
    job = old_job.open_job("out.parquet")
    job.export("all.csv")
    assert [line["content"] for line in old_job.table("all.csv")] == ["A palm.", "A cactus.", "", ""]
    assert job.report().is_file()
    assert (old_job.folder / "out.parquet").read_bytes() == output


def test_fill_writes_the_corrected_texts(old_job, maybe_lose_journal):
    maybe_lose_journal()
    filled = old_job.fill(fill={"body": "{{ content }}"})
    assert "A palm." in filled and "think" not in filled and "poisonous" not in filled


def test_a_chained_job_waits_for_the_correction(old_job, maybe_lose_journal):
    maybe_lose_journal()
    old_job.job(name="next.toml", input="out.parquet", output="next.parquet", prompt="{{ content }}")
    assert "Run its job first" in old_job.refusal("next.toml")
    old_job.run()
    assert old_job.run("next.toml").ok == 3
