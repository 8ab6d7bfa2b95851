"""Which run an undo withdraws, how long that holds, and that a withdrawn text is published nowhere."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
from nights import kill_at_prompt, run_feed
from provider import MockError

from bulkgen.errors import JobError, RunError

pytestmark = pytest.mark.usefixtures("numbered")

FILL = {"body": "{{ content }}"}


@contextmanager
def full_disk():
    error = OSError(28, "No space left on device")
    with mock.patch("bulkgen.output.writer.write_parquet", side_effect=error), pytest.raises(RunError):
        yield


def write_feed(ws, *names):
    rows = [{"sku": name[0], "name": name} for name in names]
    ws.job(rows, id="sku", prompt="{{ name }}", review="optional", fill=FILL)


def test_an_undone_row_is_sent_when_it_changes_or_is_asked_for(ws):
    run_feed(ws, rows=4)
    run_feed(ws, "bad", rows=4)
    ws.undo()
    ws.decide(P0="reject")
    ws.input([{"sku": f"P{n}", "name": name} for n, name in enumerate(["bad 0", "better", "bad 2", "bad 3"])])
    assert ws.plan().to_send == 2
    ws.run()
    ws.retry(ids=["P2"])
    assert ws.run().requests == 0 and ws.column("status") == ["ok", "ok", "ok", "pending"]


@pytest.mark.parametrize("runs_between", [False, True])
def test_repeating_an_undo_that_failed_finishes_it(ws, runs_between):
    run_feed(ws)
    run_feed(ws, "bad")
    with full_disk():
        ws.undo()
    if runs_between:
        ws.run()
    assert ws.undo().run == 2 and ws.column("content") == ["plant 0 #1", "plant 1 #1"]
    assert [(run.exit_code, run.changed) for run in ws.runs() if run.command == "undo"] == [(0, 2)]
    assert ws.undo().run == 1


@pytest.mark.parametrize("night", [{"name": "bad"}, {"rows": 1}])
def test_undo_does_not_pass_over_a_bad_night_that_gave_no_answer(ws, provider, night):
    run_feed(ws)
    provider.script = lambda request: MockError(400, "bad_row")
    run_feed(ws, **night)
    with pytest.raises(JobError, match="run=1"):
        ws.undo()
    assert ws.column("content")[0] == "plant 0 #1"


def test_the_history_lists_what_apply_and_undo_changed(ws):
    run_feed(ws, review="required")
    ws.decide(P0="approve")
    ws.apply()
    ws.undo()
    assert [(run.command, run.changed) for run in ws.runs()] == [("run", 2), ("apply", 1), ("undo", 1)]
    with pytest.raises(JobError, match="is an apply"):
        ws.undo(2)


def test_a_rejection_reaches_the_output_after_a_killed_run(ws, provider, maybe_lose_journal):
    write_feed(ws, "aster", "birch", "cedar", "daisy")
    ws.run()
    lines = ws.review()
    write_feed(ws, "birch 2", "aster", "zinnia")
    kill_at_prompt(ws, provider, "zinnia")
    assert ws.apply([line | {"decision": "reject"} for line in lines[:3]]).rejected == 3
    assert ws.columns("name", "content") == [("aster", None), ("birch", None), ("cedar", None), ("daisy", "daisy #1")]
    assert "#1" not in ws.fill()
    maybe_lose_journal()
    ws.run()
    assert ws.column("status") == ["ok"] * 3 and ws.column("content")[1] != "aster #1"


def test_an_output_that_lacks_a_rejection_is_not_published(ws):
    write_feed(ws, "aster")
    ws.run()
    ws.job(name="next.toml", input="out.parquet", output="next.parquet", prompt="{{ content }}")
    with full_disk():
        ws.decide(a="reject")
    for publish in (ws.fill, lambda: ws.open_job().export("all.csv"), lambda: ws.run("next.toml")):
        with pytest.raises(JobError, match="withdrawn texts"):
            publish()
    ws.apply()
    assert "aster #1" not in ws.fill()


def test_such_an_output_is_not_shown_or_read_in_any_other_way(ws):
    write_feed(ws, "aster")
    summary = ws.run(output="texts/out.parquet")
    job = ws.open_job(output="texts/out.parquet")
    with full_disk():
        job.undo()
    ws.job(name="next.toml", output="next.parquet", prompt="{{ content }}")
    plans = [partial(ws.plan, "next.toml", input=name) for name in ("texts", "texts/*.parquet")]
    for read in (job.report, summary.to_pandas, summary.to_arrow, summary.to_polars, *plans):
        with pytest.raises(JobError, match="withdrawn texts"):
            read()
    job.undo()
    assert summary.to_arrow()["content"].to_pylist() == [None]
