"""Tests that `fill` makes no import file from an input that the guard refuses."""

import pytest

from bulkgen import JobError

pytestmark = pytest.mark.usefixtures("numbered")
JOB = {"input": "in.csv", "id": "code", "prompt": "{{ name }} {{ blurb }}", "fill": {"blurb": "{{ content }}"}}


def export(ws, name="in.csv", blurb="green", stock=1, rows=4):
    ws.write(name, "code,name,blurb,stock\n" + "".join(f"P{n},plant {n},{blurb},{stock}\n" for n in range(rows)))


def start(ws, rows=4):
    export(ws, rows=rows)
    ws.job(**JOB)
    ws.run()


def refuse_run(ws, **options):
    with pytest.raises(JobError, match="redo"):
        ws.run(**options)


def refuse_fill(ws, cause="blank in 4 rows", **options):
    with pytest.raises(JobError, match=f"guard refuses.*{cause}"):
        ws.fill(**options)
    assert not (ws.folder / "shop.csv").exists()


@pytest.mark.parametrize("runs_first", [True, False])
def test_a_broken_export_is_refused_until_it_is_mended(ws, runs_first, maybe_lose_journal):
    start(ws)
    export(ws, blurb="")
    if runs_first:
        refuse_run(ws)
    maybe_lose_journal()
    refuse_fill(ws)
    export(ws, stock=2)
    ws.write("in.csv", ws.fill())
    assert ws.run().requests == 0


def test_an_export_that_has_lost_most_rows_is_refused(ws):
    start(ws, rows=120)
    export(ws)
    refuse_fill(ws, "drop 116")


def test_a_refused_file_of_another_name_is_filled_once_a_run_has_accepted_it(ws):
    start(ws)
    export(ws, "monday.csv", blurb="")
    refuse_run(ws, input="monday.csv")
    refuse_fill(ws, input="monday.csv")
    assert ws.fill(input="monday.csv", on_change="redo")
    ws.run(input="monday.csv", on_change="redo")
    assert "plant 0" in ws.fill(input="monday.csv")


def test_a_refused_edit_of_the_job_does_not_stop_fill(ws):
    start(ws, rows=120)
    ws.job(**JOB | {"prompt": "Sell {{ name }}"})
    refuse_run(ws)
    assert "plant 0 green #1" in ws.fill()
    export(ws, stock=2, rows=120)
    assert "plant 0 green #1" in ws.fill()
