"""Files that are changed, damaged or taken away, and streams that nobody reads."""

import os
import resource
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from provider import MockAnswer, default_answer
from stored import answer_with_listing, unpack_small_job
from workspace import product_rows, prompt_rows


@pytest.fixture
def finished(ws):
    """Return a workspace whose job has been run."""
    ws.job(prompt_rows(20))
    ws.run()
    return ws


def edit_a_cell(path):
    table = pq.read_table(path)
    pq.write_table(table.set_column(2, "content", pa.array(["Mine"] * 20)), path, compression="zstd")


CHANGES = {
    "a cell": edit_a_cell,
    "no metadata": lambda path: pq.write_table(pq.read_table(path).replace_schema_metadata(), path),
    "zeros": lambda path: path.write_bytes(b"PAR1" + bytes(300) + path.read_bytes()[304:]),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "emptied": lambda path: path.write_bytes(b""),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_output_is_backed_up_and_written_again(finished, change):
    rows = finished.rows()
    path = finished.folder / "out.parquet"
    CHANGES[change](path)
    changed = path.read_bytes()
    assert finished.run().requests == 0 and finished.rows() == rows
    finished.run()
    (backup,) = finished.folder.glob("out.changed-*")
    assert backup.read_bytes() == changed and backup.name in finished.warnings


@pytest.mark.parametrize("change", CHANGES)
def test_without_a_journal_a_changed_output_is_restored_from_or_left_alone(finished, change):
    path = finished.folder / "out.parquet"
    CHANGES[change](path)
    changed = path.read_bytes()
    finished.lose_journal()
    if change == "a cell":
        assert finished.run().requests == 0 and len(list(finished.folder.glob("out.changed-*"))) == 1
    else:
        for _ in range(2):
            assert "move it away" in finished.refusal() and path.read_bytes() == changed


@pytest.mark.parametrize("command", [["export", "job.toml", "rows.csv"], ["report", "job.toml"]])
def test_reading_a_damaged_output_says_that_it_is_damaged(finished, command):
    CHANGES["zeros"](finished.folder / "out.parquet")
    assert "damaged" in finished.cli(*command, code=2).stderr


def test_an_output_that_is_put_back_or_is_of_format_1_is_not_taken_for_changed(ws, provider):
    unpack_small_job(ws, "1")
    provider.script = answer_with_listing
    ws.run(base_url=provider.url, limit=1)
    earlier = (ws.folder / "out.parquet").read_bytes()
    ws.run(base_url=provider.url)
    ws.write("out.parquet", earlier)
    assert ws.run(base_url=provider.url).requests == 0 and not list(ws.folder.glob("out.changed-*"))


@pytest.mark.parametrize("pattern", ["*.journal*", "*.journal-wal"])
def test_a_journal_that_is_deleted_during_a_run_loses_nothing(ws, provider, pattern):
    def script(request):
        for path in ws.folder.glob(pattern) if request.number == 10 else ():
            path.unlink()

    provider.script = script
    ws.job(prompt_rows(40), limits={"concurrency": 2})
    assert "deleted" in ws.cli("run", "job.toml", code=1).stderr
    assert ws.run().ok == 40 == len(provider.requests) == len(ws.ledger())


def test_a_damaged_record_is_named(finished):
    with closing(sqlite3.connect(finished.folder / "out.parquet.journal")) as db, db:
        db.execute("UPDATE attempts SET record = CAST(replace(record, 'topic', 'tonic') AS BLOB)")
    assert "damaged record" in finished.cli("show", "job.toml", "q1", code=1).stderr


def test_a_journal_that_may_not_be_written_is_still_read(finished, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert len(finished.ledger()) == 20 and not finished.warnings and not list(finished.folder.glob("*-wal"))


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("flags, code", [([], 0), (["--json"], 0), (["--token-budget", 1], 5), (["--rpm", "x"], 2)])
def test_a_reader_that_has_gone_changes_no_exit_code(ws, stream, flags, code):
    ws.job(prompt_rows(2))
    reader, writer = os.pipe()
    os.close(reader)
    assert ws.start("run", "job.toml", *flags, **{stream: writer}).wait(60) == code
    os.close(writer)


def test_a_run_needs_none_of_its_streams(ws):
    ws.job(prompt_rows(2))
    assert ws.start("run", "job.toml", preexec_fn=lambda: os.closerange(0, 3)).wait(60) == 0


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_a_full_disk_ends_an_export_cleanly(finished, suffix):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    finished.lose_journal()
    finished.cli("export", "job.toml", f"rows.{suffix}", code=1, preexec_fn=limit_file_size)
    assert not list(finished.folder.glob("*rows*"))


@pytest.mark.parametrize("key", ["prompt", "system"])
def test_wording_given_to_retry_holds_for_its_rows_alone(ws, provider, key):
    ws.job(product_rows(3), id="sku", prompt="{{ name }}")
    ws.run()
    provider.script = lambda request: MockAnswer(request.messages[0]["content"])
    assert ws.retry(ids=["P1"], **{key: "Briefly: {{ name }}"}).requests == 1
    ws.lose_journal()
    assert ws.run().requests == 0 and ws.column("stale") == [False] * 3
    assert ws.column("content") == [default_answer("plant 0"), "Briefly: plant 1", default_answer("plant 2")]
