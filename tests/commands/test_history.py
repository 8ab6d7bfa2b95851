"""`runs`, `status --by` and `undo`."""

import pytest
from nights import kill_at_prompt, run_feed
from provider import MockError
from workspace import product_rows

from bulkgen.errors import BulkgenError, JobError

pytestmark = pytest.mark.usefixtures("numbered")


def test_runs_say_how_each_ended(ws, provider):
    run_feed(ws)
    run_feed(ws, "new", budget=0)
    provider.script = lambda request: MockError(400) if request.prompt == "new 0" else None
    summary = ws.run()
    ws.write("job.toml", 'output = "out.parquet"\nmodle = "x"')
    ws.cli("run", "job.toml", code=2)
    assert ws.cli("status", "out.parquet").stdout.startswith("Last run")
    runs = ws.json("runs", "out.parquet")["runs"]
    assert [(run["exit_code"], run["requests"], run["changed"]) for run in runs] == [
        (0, 2, 2),
        (5, 0, 0),
        (3, 2, 1),
        (2, 0, 0),
    ]
    assert runs[2]["seconds"] == summary.seconds
    assert "modle" in runs[3]["message"] and ws.json("status", "out.parquet")["last_run"] == runs[3]
    assert len(ws.cli("runs", "out.parquet").stdout.splitlines()) == 5


def test_a_check_that_raises_is_recorded(ws):
    ws.write("rules.py", "def check(row, answer):\n    raise KeyError('oops')")
    with pytest.raises(BulkgenError):
        run_feed(ws, rows=1, check="rules.py:check")
    assert [(run.exit_code, run.requests, "oops" in run.message) for run in ws.runs()] == [(1, 1, True)]


def test_spend_adds_up_with_what_a_lost_journal_held(ws):
    run_feed(ws)
    ws.lose_journal()
    ws.retry(ids=["P0"])
    status = ws.json("status", "job.toml", "--by", "month", "--by", "run")
    assert [(line["month"] is None, line["run"], line["requests"]) for line in status["spend"]] == [
        (True, 1, 2),
        (False, 2, 1),
    ]
    assert sum(line["cost_usd"] for line in status["spend"]) == pytest.approx(status["cost_usd"])
    process = ws.cli("status", "job.toml", "--since", "1h")
    assert "cannot be dated" in process.stderr and process.stdout.splitlines()[-1].split()[0] == "1"


def test_undo_goes_back_one_run_at_a_time(ws):
    for name in ("first", "second", "third"):
        run_feed(ws, name)
    assert [(ws.undo().run, ws.column("content")[0]) for _ in range(3)] == [
        (3, "second 0 #1"),
        (2, "first 0 #1"),
        (1, None),
    ]
    assert ws.undo(2).withdrawn == 2 and len(ws.ledger()) == 6
    with pytest.raises(JobError, match="No run"):
        ws.undo()


@pytest.mark.parametrize("rows", [2, 101])
def test_cron_does_not_buy_an_undone_run_again(ws, maybe_lose_journal, rows):
    run_feed(ws, rows=rows)
    run_feed(ws, "bad", rows=rows, on_change="redo")
    ws.undo()
    for _ in range(2):
        maybe_lose_journal()
        summary = ws.run()
        assert (summary.requests, summary.pending) == (0, rows) and "redo" in summary.next_step
    ws.run(on_change="redo", limit=1)
    maybe_lose_journal()
    assert ws.run().requests == rows - 1 and ws.column("content")[0] == "bad 0 #2"


def test_redo_in_the_job_file_does_not_buy_an_undone_run_again(ws):
    ws.job(product_rows(2), id="sku", prompt="{{ name }}", on_change="redo")
    ws.run()
    ws.undo()
    assert ws.run().requests == 0
    assert ws.run(on_change="redo").requests == 2


def test_after_an_undo_the_earlier_feed_costs_nothing(ws):
    run_feed(ws, rows=101)
    run_feed(ws, "bad", rows=101, on_change="redo")
    ws.undo()
    assert run_feed(ws, rows=101).requests == 0 and ws.columns("status", "content")[0] == ("ok", "plant 0 #1")


def test_undo_leaves_what_an_editor_has_decided(ws):
    run_feed(ws, rows=4, review="required")
    ws.decide(P3="approve")
    run_feed(ws, "new", rows=4, review="required")
    ws.decide(P0="approve", P1={"content": "Edited."})
    undone = ws.undo()
    assert (undone.run, undone.withdrawn, undone.kept) == (3, 2, 2)
    assert ws.columns("status", "content") == [
        ("ok", "new 0 #1"),
        ("ok", "Edited."),
        ("pending", None),
        ("pending", "plant 3 #1"),
    ]


def test_undo_leaves_rows_that_had_a_shared_answer_before(ws):
    for rows in (1, 2):
        ws.job(product_rows(rows), id="sku", prompt="same", dedupe=True)
        ws.run()
    ws.undo()
    assert ws.column("content") == ["same #1", None]
    ws.run(on_change="redo")
    assert ws.column("content") == ["same #1", "same #2"]


@pytest.mark.parametrize("action, message", [("prune", "pruned"), ("lose_journal", "lost")])
def test_undo_needs_the_earlier_texts(ws, action, message):
    run_feed(ws)
    run_feed(ws, "new")
    getattr(ws, action)()
    with pytest.raises(JobError, match=message):
        ws.undo()
    assert ws.column("content") == ["new 0 #1", "new 1 #1"]


def test_undo_takes_back_a_run_that_was_killed(ws, provider):
    run_feed(ws, rows=3)
    good = ws.column("content")
    ws.input([{"sku": f"P{n}", "name": f"bad {n}"} for n in range(3)])
    kill_at_prompt(ws, provider, "bad 2")
    undone = ws.undo()
    assert (undone.run, undone.withdrawn, ws.column("content")) == (2, 2, good)
    assert (ws.run(limit=0).pending, ws.column("content")) == (3, good)


def test_after_a_kill_no_answer_is_written_beside_the_input_of_another_row(ws, provider):
    for names in ("ab", "abc"):
        ws.job([{"name": name} for name in names], prompt="{{ name }}")
        ws.run()
    ws.input([{"name": name} for name in "zab"])
    kill_at_prompt(ws, provider, "z")
    ws.undo(2)
    assert ws.columns("name", "content") == [("a", "a #1"), ("b", "b #1"), ("c", None)]


def test_undoing_a_resumed_run_withdraws_a_shared_text_from_all(ws, provider):
    rows = [{"id": name, "prompt": "same"} for name in "ab"] + [{"id": "z", "prompt": "slow"}]
    ws.job(rows, dedupe=True)
    kill_at_prompt(ws, provider, "slow")
    ws.run()
    ws.undo()
    ws.input([{"id": "new", "prompt": "same"}, *rows])
    assert [ws.run().requests for _ in range(2)] == [0, 0]
    assert (ws.run(on_change="redo").requests, ws.column("content")[:3]) == (2, ["same #2"] * 3)


def test_undo_says_what_is_left_to_do_and_never_slips_to_an_earlier_run(ws):
    for name in ("plant", "bad"):
        run_feed(ws, name, review="optional")
    ws.decide(P0="approve", P1="approve")
    for _ in range(2):
        output = " ".join(ws.cli("undo", "job.toml").stdout.split())
        assert "Run 2" in output and "2 kept" in output and "earlier job or input" in output


def test_a_preview_that_fails_is_not_listed_as_killed(ws):
    ws.write("rules.py", "def check(row, answer):\n    raise KeyError('oops')")
    ws.job(product_rows(1), prompt="{{ name }}", check="rules.py:check")
    with pytest.raises(BulkgenError):
        ws.preview()
    assert [(run.exit_code, "oops" in run.message) for run in ws.runs()] == [(1, True)]
