"""`runs`, `status --by` and `undo`."""

import pytest
from provider import Refuse
from workspace import PRICES, plants

from bulkgen.errors import BulkgenError, JobError

pytestmark = pytest.mark.usefixtures("numbered")


def night(ws, name="plant", rows=2, **options):
    ws.job([{"sku": f"P{n}", "name": f"{name} {n}"} for n in range(rows)], id="sku", prompt="{{ name }}", prices=PRICES)
    return ws.run(**options)


def test_runs_say_how_each_ended(ws, provider):
    night(ws)
    night(ws, "new", budget=0)
    provider.script = lambda seen: Refuse(400) if seen.prompt == "new 0" else None
    ws.run()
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
    assert "modle" in runs[3]["message"] and ws.json("status", "out.parquet")["last_run"] == runs[3]
    assert len(ws.cli("runs", "out.parquet").stdout.splitlines()) == 5


def test_a_check_that_raises_is_recorded(ws):
    ws.write("rules.py", "def check(row, answer):\n    raise KeyError('oops')")
    with pytest.raises(BulkgenError):
        night(ws, rows=1, check="rules.py:check")
    assert [(run.exit_code, run.requests, "oops" in run.message) for run in ws.runs()] == [(1, 1, True)]


def test_spend_adds_up_with_what_a_lost_journal_held(ws):
    night(ws)
    ws.lose_journal()
    ws.retry(ids=["P0"])
    status = ws.json("status", "job.toml", "--by", "month", "--by", "run")
    assert [(line["month"] is None, line["run"], line["requests"]) for line in status["spend"]] == [
        (True, 1, 2),
        (False, 2, 1),
    ]
    assert sum(line["cost_usd"] for line in status["spend"]) == pytest.approx(status["cost_usd"])
    told = ws.cli("status", "job.toml", "--since", "1h")
    assert "cannot be dated" in told.stderr and told.stdout.splitlines()[-1].split()[0] == "1"


def test_undo_goes_back_night_by_night(ws):
    for name in ("first", "second", "third"):
        night(ws, name)
    assert [(ws.undo().run, ws.column("content")[0]) for _ in range(3)] == [
        (3, "second 0 #1"),
        (2, "first 0 #1"),
        (1, None),
    ]
    assert ws.undo(2).withdrawn == 2 and len(ws.ledger()) == 6
    with pytest.raises(JobError, match="No run"):
        ws.undo()


def test_cron_does_not_buy_an_undone_night_again(ws, maybe_lose_journal):
    night(ws, rows=101)
    night(ws, "bad", rows=101, on_change="redo")
    ws.undo()
    maybe_lose_journal()
    assert "an undo withdrew 101" in ws.refusal()
    maybe_lose_journal()
    ws.run(on_change="redo", limit=1)
    maybe_lose_journal()
    assert ws.run().requests == 100 and ws.column("content")[0] == "bad 0 #2"


def test_after_an_undo_the_earlier_feed_costs_nothing(ws):
    night(ws, rows=101)
    night(ws, "bad", rows=101, on_change="redo")
    ws.undo()
    assert night(ws, rows=101).requests == 0 and ws.columns("status", "content")[0] == ("ok", "plant 0 #1")


def test_undo_leaves_what_an_editor_has_decided(ws):
    night(ws, rows=4, review="required")
    ws.decide(P3="approve")
    night(ws, "new", rows=4, review="required")
    ws.decide(P0="approve", P1={"content": "Hers."})
    assert ws.undo()[:3] == (2, 2, 2)
    assert ws.columns("status", "content") == [
        ("ok", "new 0 #1"),
        ("ok", "Hers."),
        ("pending", None),
        ("pending", "plant 3 #1"),
    ]


def test_undo_leaves_rows_that_had_a_shared_answer_before(ws):
    for rows in (1, 2):
        ws.job(plants(rows), id="sku", prompt="same", dedupe=True)
        ws.run()
    ws.undo()
    assert ws.column("content") == ["same #1", None]
    ws.run()
    assert ws.column("content") == ["same #1", "same #2"]


@pytest.mark.parametrize("mishap, cause", [("prune", "pruned"), ("lose_journal", "lost")])
def test_undo_needs_the_earlier_texts(ws, mishap, cause):
    night(ws)
    night(ws, "new")
    getattr(ws, mishap)()
    with pytest.raises(JobError, match=cause):
        ws.undo()
    assert ws.column("content") == ["new 0 #1", "new 1 #1"]
