"""Tests of the journal's copy beside an output on S3. Each folder of the workspace stands for one machine."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import zstandard
from judges import WriterAndJudge, judge_table
from workspace import PRICES, prompt_rows

from bulkgen import BulkgenError, JobError
from bulkgen.io.s3 import S3Storage
from bulkgen.state.journal_copy import JournalCopy

COPY = "out.parquet.journal.zst"
STEPS = {"long": {"prompt": "{{ prompt }}"}, "short": {"prompt": "Shorten {{ long }}"}}


@pytest.fixture
def machine(ws, bucket):
    """Return a function that opens the job on the named machine, or on a new one."""
    ws.input(prompt_rows(4))

    def open_job(name="new", keys=None, **options):
        shutil.rmtree(ws.folder / "new", ignore_errors=True)
        keys = {"input": ws.at("in.jsonl"), "output": bucket.output, "prices": PRICES} | (keys or {})
        ws.job(name=f"{name}/job.toml", limits={"patience": 0.01}, **keys)
        return ws.open_job(f"{name}/job.toml", **options)

    return open_job


@contextmanager
def failing_uploads(suffix=""):
    upload = S3Storage._upload

    def upload_or_fail(storage, path):
        if path.name.endswith(suffix):
            raise OSError("Unreachable")
        upload(storage, path)

    with mock.patch.object(S3Storage, "_upload", upload_or_fail):
        yield


def run_without_uploads(job):
    """Leave the answers in the local journal alone, as a kill before the first checkpoint does."""
    with failing_uploads(), pytest.raises(BulkgenError):
        job.run()


@pytest.mark.usefixtures("numbered")
def test_the_history_the_ledger_and_undo_outlive_each_container(ws, bucket, machine):
    machine().run()
    machine().retry(row=["q0"])
    assert bucket.column("content")[0] == "topic 0 #2"
    assert len(ws.ledger(bucket.output)) == 5
    machine().undo()
    assert bucket.column("content")[0] == "topic 0 #1"
    assert sorted(run.command for run in ws.open_job(bucket.output).runs()) == ["retry", "run", "undo"]
    assert (ws.warnings, list(ws.folder.glob("*.journal"))) == ("", [])
    with zstandard.ZstdDecompressor().stream_reader(bucket.read(COPY), read_across_frames=True) as reader:
        assert reader.read().startswith(b"SQLite format 3")


def test_a_preview_is_kept_before_there_is_an_output(provider, machine):
    machine(keys={"steps": STEPS}).preview(2)
    assert machine(keys={"steps": STEPS}).status().requests == 4
    assert machine(keys={"steps": STEPS}).run().requests == 4
    assert sorted(run.command for run in machine(keys={"steps": STEPS}).runs()) == ["preview", "run"]


def test_nothing_is_transferred_without_need(machine):
    machine("a").run()
    with mock.patch.object(JournalCopy, "download") as download:
        machine("a").run()
        machine("a").status()
    with mock.patch.object(JournalCopy, "upload") as upload:
        machine().prune()
        machine().status()
        machine().plan()
    assert not download.called and not upload.called


@pytest.mark.usefixtures("numbered")
def test_pruned_texts_leave_the_copy_and_other_machines(machine):
    machine("a").run()
    machine("a").retry(row=["q0"])
    assert machine().prune(keep=0).freed_answers == 1
    assert [machine(name).prune(keep=0).freed_answers for name in ("new", "a")] == [0, 0]


def test_an_output_that_is_newer_than_the_copy_is_used_with_it(ws, provider, machine):
    machine(limit=1).run()
    machine().preview(2)
    with failing_uploads(".zst"):
        assert machine(limit=2).run().exit_code == 0
    assert "was not copied" in ws.warnings
    assert machine().status().requests == len(provider.requests)
    assert machine().run().ok == 4
    assert machine().status().requests == len(provider.requests) == 4
    assert sorted(run.command for run in machine().runs()) == ["preview", "restore", "run", "run"]


@pytest.mark.parametrize("has_common_copy", [False, True])
@pytest.mark.parametrize("keys", [{}, {"dedupe": True}, {"checks": {"forbid": ["zzz"]}}], ids=str)
def test_machines_that_went_on_alone_buy_nothing_that_either_holds(ws, provider, machine, has_common_copy, keys):
    ws.input(prompt_rows(1))
    if has_common_copy:
        machine("a", keys).run()
    ws.input(prompt_rows(3))
    run_without_uploads(machine("a", keys, on_change="redo"))
    ws.input([prompt_rows(6)[n] for n in (3, 4)])
    machine("b", keys, on_change="redo").run()
    ws.input(prompt_rows(5))
    assert machine("a", keys, on_change="redo").plan().to_send == 0
    summary = machine("a", keys, on_change="redo").run()
    assert (summary.ok, summary.requests) == (5, 0)
    assert [machine(name, keys).status().requests for name in ("a", "b", "new")] == [5, 5, 5]


@pytest.mark.usefixtures("numbered")
def test_a_journal_that_missed_an_undo_does_not_bring_the_text_back(bucket, machine):
    machine("a").run()
    with failing_uploads(".zst"):
        machine("a").retry(row=["q0"])
    machine("b").retry(row=["q1"])
    machine("b").undo()
    assert machine("a").run().requests == 0
    assert bucket.column("content")[:2] == ["topic 0 #2", "topic 1 #1"]
    assert machine().status().requests == 6


@pytest.mark.usefixtures("numbered")
@pytest.mark.parametrize("failing", ["", ".parquet"], ids=["no upload", "only the copy"])
def test_an_undo_that_did_not_reach_the_output_holds(ws, bucket, machine, failing):
    machine("a").run()
    machine("a").retry(row=["q0"])
    with failing_uploads(failing), pytest.raises(BulkgenError):
        machine("a").undo()
    if failing:
        with pytest.raises(JobError, match="withdrawn"):
            machine().export("rows.csv")
    else:
        machine("b").run()
    assert machine("new" if failing else "a").run().requests == 0
    assert bucket.column("content")[0] == "topic 0 #1"


@pytest.mark.parametrize("name", ["a", "new"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: b"text", lambda data: data[:-40], lambda data: data[:-40] + bytes(40)],
    ids=["empty", "other file", "cut short", "overwritten"],
)
def test_a_damaged_copy_is_replaced(ws, bucket, machine, name, damage):
    machine("a").run()
    machine("b").run()
    bucket.store.put(COPY, damage(bucket.read(COPY)))
    assert machine(name).run().requests == 0
    assert "is damaged" in ws.warnings
    ws.observer.warnings.clear()
    assert (machine().status().requests, ws.warnings) == (4, "")


def test_an_older_or_foreign_copy_does_not_replace_a_journal(ws, bucket, machine):
    machine("a", limit=1).run()
    older = bucket.read(COPY)
    for _ in range(4):
        machine("b", {"output": bucket.url("other.parquet")}).run()
    machine("a").run()
    for content in (older, bucket.read("other.parquet.journal.zst")):
        bucket.store.put(COPY, content)
        assert machine("a").run().requests == 0
    assert "belongs to another output" in ws.warnings
    assert (len(machine().runs()), machine().status().requests) == (4, 4)


def test_a_job_starts_afresh_only_without_its_output_and_the_copy(ws, bucket, machine):
    machine().run()
    bucket.store.delete("out.parquet")
    assert (machine().run().requests, bucket.column("status")) == (0, ["ok"] * 4)
    assert "To start afresh, delete both" in ws.warnings
    bucket.store.delete(["out.parquet", COPY])
    assert machine().run().requests == 4


@pytest.mark.parametrize("has_output", [True, False])
def test_a_journal_from_before_a_fresh_start_gives_way_to_the_copy(bucket, machine, numbered, has_output):
    for _ in range(3):
        machine("old", limit=1).run()
    bucket.store.delete(["out.parquet", COPY])
    machine().run()
    texts = bucket.column("content")
    if not has_output:
        bucket.store.delete("out.parquet")
    assert (machine("old").run().requests, bucket.column("content")) == (0, texts)
    assert ([run.command for run in machine().runs()], machine().status().requests) == (["run", "run"], 4)


def test_a_run_that_lost_its_lease_leaves_the_copy_alone(provider, bucket, machine):
    machine(limit=1).run()
    before = bucket.read(COPY)
    provider.script = lambda request: bucket.store.put("out.parquet.lease", b'{"holder": "b", "term_s": 9}') and None
    with pytest.raises(BulkgenError, match="lost its lease"):
        machine().run()
    assert bucket.read(COPY) == before


def test_a_glob_does_not_read_the_copy(ws, bucket, machine):
    machine().run()
    with S3Storage(bucket.url("out.*")).fetch() as pattern:
        assert not list(pattern.parent.glob("*.zst"))


@pytest.mark.parametrize("keys", [{}, {"steps": STEPS}], ids=["single", "steps"])
def test_a_refusal_reaches_the_copy_whenever_it_comes(ws, machine, keys):
    ws.input(prompt_rows(120))
    machine(keys=keys).run()
    ws.input([row | {"prompt": f"new {row['id']}"} for row in prompt_rows(120)])
    for mistake in ({}, {"input": ws.at("gone.jsonl")}, {"modle": "m"}):
        with pytest.raises(JobError):
            machine(keys=keys | mistake).run()
    assert sorted(run.exit_code for run in machine(keys=keys).runs()) == [0, 2, 2, 2]


def test_an_output_s_url_is_enough_when_its_journal_was_on_another_machine(ws, bucket, machine, monkeypatch):
    monkeypatch.chdir(ws.folder)
    machine("a").run()
    shutil.rmtree(ws.folder / "a")
    journal = ws.open_job(bucket.output).prune().journal
    assert not (ws.folder / "a").exists() and journal.endswith(".journal")


def test_an_output_s_url_leads_to_a_local_journal_with_an_undo_that_was_not_uploaded(ws, bucket, machine, monkeypatch):
    monkeypatch.chdir(ws.folder)
    machine("a").run()
    with failing_uploads(), pytest.raises(BulkgenError):
        machine("a").undo()
    with pytest.raises(JobError, match="withdrawn"):
        ws.open_job(bucket.output).export("rows.csv")


def test_an_open_batch_is_collected_by_another_container(ws, batches, bucket):
    ws.batch_job(prompt_rows(3), output=bucket.output)
    batches.keeps_batches_open = True
    assert ws.run(wait=0).stopped == "batch"
    ws.lose_journal()
    batches.process_batches(ending="completed")
    assert ws.run().ok == 3
    assert (batches.sizes, len(ws.ledger()), ws.warnings) == ([3], 3, "")


@pytest.mark.parametrize("keys", [{"judge": judge_table()}, {"steps": STEPS}], ids=["judge", "steps"])
def test_verdicts_repairs_and_steps_survive_a_merge(provider, bucket, machine, keys):
    if "judge" in keys:
        WriterAndJudge(provider).boasts = {"topic 2 #1"}
    machine("a", keys, limit=1).run()
    run_without_uploads(machine("a", keys))
    machine("b", keys, limit=0).run()
    assert machine("a", keys).run().ok == 4
    assert machine(keys=keys).status().requests == len(provider.requests) == (10 if "judge" in keys else 8)
    assert "magic" not in str(bucket.column("content" if "judge" in keys else "short"))


@pytest.mark.usefixtures("numbered")
def test_the_replacement_of_a_rejected_text_survives_a_merge(ws, provider, bucket, machine):
    ws.job(output=bucket.output, review="optional", limits={"patience": 0.01})
    ws.run()
    ws.decide(q0="reject")
    run_without_uploads(ws.open_job())
    machine("b", {"review": "optional"}, limit=0).run()
    assert ws.run().requests == 0
    assert bucket.column("content")[0] == "topic 0 #2"


def test_a_copy_that_may_not_be_read_is_not_replaced(ws, bucket, machine):
    machine(limit=1).run()
    before = bucket.read(COPY)
    with mock.patch.object(S3Storage, "read_start", side_effect=JobError("Access is denied.")):
        assert machine().run().requests == 3
    assert "Access is denied" in ws.warnings and bucket.read(COPY) == before
