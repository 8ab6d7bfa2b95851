"""The joined output of a job with steps, and the commands that read such a job."""

import base64
import gzip
import json
import re
import threading

import pandas as pd
import pyarrow.parquet as pq
import pytest
from provider import MockAnswer, MockError
from workspace import PRICES, product_rows, wait_for

from bulkgen import JobError

WRITE = {"prompt": "Write {{ name }}"}
LOCALISE = {"prompt": "{{ lang }} {{ write }}", "each": {"lang": ["fr", "de"]}}
STEPS = {"write": WRITE, "localise": LOCALISE}

pytestmark = pytest.mark.usefixtures("numbered")


def write_job(ws, rows=None, steps=STEPS, **keys):
    ws.job(rows, **{"id": "sku", "prices": PRICES, "steps": steps} | keys)


def fail_on(ws, prompt):
    answer = ws.provider.script
    ws.provider.script = lambda request: (
        MockError(400, "nope") if request.prompt.startswith(prompt) else answer(request)
    )


def exported(ws, where="job.toml", **options):
    path = ws.open_job(where).export("rows.jsonl", **options)
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_cards(path):
    groups = re.findall(r"H4sI[\w+/=]+", path.read_text())
    return [json.loads(line) for group in groups for line in gzip.decompress(base64.b64decode(group)).splitlines()]


def run_first_step_alone(ws, **keys):
    """Leave the files as a run does that is killed once it has written the output of its first step."""
    ws.job(name="first.toml", output="out.write.parquet", **{"id": "sku", "prices": PRICES} | WRITE | keys)
    ws.run("first.toml", max_failed="100%")


def test_lists_from_an_answer_multiply_rows_and_the_costs_add_up(ws):
    schema = {"type": "object", "properties": {"status": {"type": "string"}, "items": {"type": "array"}}}
    ws.write("list.json", json.dumps(schema))
    lists = {"plant 0": ["a", "b"], "plant 1": []}
    ws.provider.script = lambda request: MockAnswer(
        json.dumps({"status": "new", "items": lists[request.prompt]}) if request.prompt in lists else request.prompt
    )
    steps = {
        "listing": {"prompt": "{{ name }}", "schema": "list.json"},
        "expand": {"prompt": "More {{ item }}", "each": {"item": "listing['items']"}},
        "localise": {"prompt": "{{ lang }} {{ expand }}", "each": {"lang": ["fr", "de"]}},
    }
    # The second id looks like one that the first could have been multiplied into.
    write_job(ws, [{"sku": "P", "name": "plant 0", "stale": 1}, {"sku": "P/c", "name": "plant 1", "stale": 2}], steps)
    summary = ws.run()
    assert ws.columns("id", "status", "expand", "localise", "item", "input_stale") == [
        *(
            (f"P/{item}/{lang}", "ok", f"More {item}", f"{lang} More {item}", item, 1)
            for item in "ab"
            for lang in ("fr", "de")
        ),
        ("P/c", "ok", None, None, None, 2),
    ]
    assert [listing["status"] for listing in ws.column("listing")] == ["new"] * 5
    assert json.loads(ws.column("listing")[4]["items"]) == []
    assert sum(ws.column("cost_usd")) == pytest.approx(summary.cost_usd)
    assert ws.status().row_counts == summary.row_counts


def test_a_repeated_id_does_not_get_the_first_row_s_texts(ws):
    write_job(ws, product_rows(2, sku="P"))
    summary = ws.run()
    assert ws.columns("status", "error_step", "write") == [
        *[("ok", None, "Write plant 0 #1")] * 2,
        *[("failed", "write", None)] * 2,
    ]
    assert ws.status().row_counts == summary.row_counts


def test_the_joined_output_is_written_only_when_it_differs_and_can_be_lost(ws):
    write_job(ws, product_rows(2))
    ws.run()
    path = ws.folder / "out.parquet"
    rows = ws.rows()
    inode = path.stat().st_ino
    assert ws.run().ok == 4
    assert path.stat().st_ino == inode

    path.unlink()
    assert exported(ws) == exported(ws, "out.parquet") == rows
    ws.run()
    pq.write_table(pq.read_table(path).slice(1), path)
    ws.run()
    path.write_bytes(path.read_bytes()[:100])
    ws.run()
    assert ws.rows() == rows
    assert len(list(ws.folder.glob("out.changed-*"))) == 2
    assert len(ws.provider.requests) == 6


def test_the_joined_output_and_other_files_never_replace_each_other(ws):
    write_job(ws, product_rows(1))
    ws.write("out.parquet", "my notes")
    assert "not a joined output" in ws.refusal()
    (ws.folder / "out.parquet").unlink()
    ws.run()
    ws.job(name="single.toml", **WRITE)
    assert "out.write.parquet" in ws.refusal("single.toml")
    for name in ("out.parquet", "out.write.parquet"):
        with pytest.raises(JobError, match="another name"):
            ws.open_job().export(name)


def test_steps_can_be_added_moved_and_removed(ws):
    tag = {"prompt": "Tag {{ sku }}"}
    write_job(ws, product_rows(1), {"write": WRITE})
    ws.run()
    for steps in ({"write": WRITE, "tag": tag}, {"tag": tag, "write": WRITE}, {"tag": tag}):
        write_job(ws, steps=steps)
        ws.run()
        assert list(ws.rows()[0])[7:] == [*steps, "sku", "name", "notes", "stock"]
    assert len(ws.provider.requests) == 2


@pytest.mark.parametrize("where", ["job.toml", "out.parquet"])
def test_status_and_runs_cover_all_steps_or_one(ws, where):
    write_job(ws, product_rows(3))
    fail_on(ws, "Write plant 1")
    summary = ws.run()
    job = ws.open_job(where)
    status = job.status(by=["run"])
    assert status.row_counts == summary.row_counts
    assert (status.failed, status.requests, status.cost_usd) == (2, 7, summary.cost_usd)
    assert status.error_examples["nope"]["step"] == "write"
    assert [(line["run"], line["requests"]) for line in status.spend] == [(1, 7)]
    assert {name: step.rows for name, step in status.steps.items()} == {"write": 3, "localise": 6}
    assert [(run.run, run.exit_code, run.requests, list(run.steps)) for run in job.runs()] == [(1, 3, 7, list(STEPS))]
    assert job.runs()[0].seconds == summary.seconds

    narrowed = job.status(step="localise")
    assert (narrowed.failed, narrowed.skipped, narrowed.requests, list(narrowed.steps)) == (0, 2, 4, ["localise"])
    assert [run.requests for run in job.runs(step="write")] == [3]
    with pytest.raises(JobError, match='no step "localize"'):
        job.status(step="localize")


def test_a_single_job_s_output_has_no_step_to_name(ws):
    ws.job(product_rows(1), **WRITE)
    ws.run()
    with pytest.raises(JobError, match="has no steps"):
        ws.open_job("out.parquet").status(step="write")


def test_export_selects_joined_rows_one_step_or_one_ledger(ws):
    write_job(ws, product_rows(2, changed_at="never"))
    fail_on(ws, "de Write plant 1")
    ws.run()
    assert exported(ws, "out.parquet") == ws.rows()
    assert exported(ws, status=["failed"], columns="id,write") == [{"id": "P1/de", "write": "Write plant 1 #1"}]
    assert (len(exported(ws, since="1h")), exported(ws, until="1h")) == (4, [])
    assert [row["content"] for row in exported(ws, step="write")] == ["Write plant 0 #1", "Write plant 1 #1"]
    assert len(exported(ws, format="messages", step="localise")) == 3
    with pytest.raises(JobError, match="one step"):
        exported(ws, format="messages")

    ws.input(product_rows(3, changed_at="never"))
    ws.run()
    steps = ["write"] * 2 + ["localise"] * 4 + ["write"] + ["localise"] * 2
    assert [line["step"] for line in exported(ws, attempts=True)] == steps
    assert len(exported(ws, attempts=True, step="write")) == 3


def test_show_and_the_report_have_each_row_s_steps_in_order(ws):
    write_job(ws, product_rows(2))
    fail_on(ws, "Write plant 1")
    ws.run()
    job = ws.open_job("out.parquet")
    row = job.show("P0/de")
    texts = ["Write plant 0 #1", "de Write plant 0 #1 #1"]
    assert [(step.id, step.content) for step in row.steps.values()] == list(zip(["P0", "P0/de"], texts, strict=True))
    assert [attempt["step"] for attempt in row.attempts] == list(STEPS)
    assert (job.show("P1/fr").status, job.show("P1/fr").error_code) == ("failed", "nope")
    assert (job.show("P0").status, list(job.show("P0").steps)) == ("ok", ["write"])
    assert job.show("P0/de", step="write").content == texts[0]
    with pytest.raises(JobError, match="P0/de"):
        job.show("P0/dd")

    cards = {card["id"]: card for card in read_cards(job.report())}
    assert [(panel["title"], panel["text"]) for panel in cards["P0/de"]["panels"]] == list(
        zip(STEPS, texts, strict=True)
    )
    assert [panel["title"] for panel in cards["P1/de"]["panels"]] == ["write (failed)", "localise (skipped)"]
    assert job.report(step="write").name == "out.write.html"

    ws.input([*product_rows(1, name="fern"), *product_rows(3)[1:]])
    ws.run()
    cards = read_cards(job.report())
    assert [card["tags"] for card in cards[::2]] == [["failed: nope"], ["ok"], ["ok"]]
    assert [card["panels"][0]["changes"][-1] for card in cards[2::2]] == [[2, 1, 0], [2, None, 0]]


def test_the_commands_that_read_need_no_journal(ws):
    write_job(ws, [*product_rows(3), *product_rows(1)])
    fail_on(ws, "Write plant 1")
    summary = ws.run()
    ws.lose_journal()
    job = ws.open_job("out.parquet")
    assert (job.status().row_counts, job.status().cost_usd) == (summary.row_counts, summary.cost_usd)
    assert job.show("P2/fr").content == "fr Write plant 2 #1 #1"
    assert [(run.command, run.requests) for run in job.runs()] == [("restore", 7)]
    assert len(read_cards(job.report())) == 8
    assert not list(ws.folder.glob("*.journal"))


def test_no_command_shows_a_text_whose_source_a_killed_run_has_withdrawn(ws):
    write_job(ws, product_rows(3))
    summary = ws.run()
    rows = product_rows(3)
    rows[2]["name"] = "fern"
    ws.input(rows)
    ws.provider.script = lambda request: MockAnswer(request.prompt)
    run_first_step_alone(ws, checks={"forbid": ["plant 1"]})

    assert [(row["status"], row["stale"], row["localise"]) for row in exported(ws)[::2]] == [
        ("ok", False, "fr Write plant 0 #1 #1"),
        ("failed", False, None),
        ("pending", True, "fr Write plant 2 #1 #1"),
    ]
    job = ws.open_job()
    assert job.show("P1/fr").content is None
    assert "fr Write plant 1" not in str(read_cards(job.report()))
    assert summary.to_arrow()["localise"].null_count == 2
    for read in (
        lambda: exported(ws, step="localise"),
        lambda: exported(ws, "out.localise.parquet"),
        summary.steps["localise"].to_arrow,
    ):
        with pytest.raises(JobError, match="withdrawn"):
            read()


def test_show_and_the_joined_rows_agree_with_a_step_that_has_yet_to_catch_up(ws):
    steps = {"write": WRITE, "localise": LOCALISE | {"review": "optional"}, "shorten": {"prompt": "S {{ localise }}"}}
    write_job(ws, product_rows(6), steps)
    fail_on(ws, "fr Write plant 4")
    ws.run()
    job = ws.open_job()
    job.review("sheet.csv", all=True)
    ws.apply([line | {"content": "Corrigé"} for line in ws.table("sheet.csv") if line["id"] == "P5/fr"])

    # The first text stays, the second is withdrawn, the third is withdrawn for another, and the rest are replaced.
    rows = product_rows(6)
    ws.input([*rows[:2], *(row | {"name": f"fern {row['sku']}"} for row in rows[2:])])
    ws.provider.script = lambda request: MockAnswer(request.prompt)
    checks = {"forbid": ["plant 1", "plant 2"]}
    run_first_step_alone(ws, checks=checks)

    def read():
        joined = [(row["status"], row["stale"], row["localise"], row["shorten"]) for row in exported(ws)[::2]]
        shown = [job.show(f"P{number}/fr") for number in range(6)]
        assert joined == [(row.status, row.stale, row.steps["localise"].content, row.content) for row in shown]
        return joined

    expected = [
        ("ok", False, "fr Write plant 0 #1 #1", "S fr Write plant 0 #1 #1 #1"),
        ("failed", False, None, None),
        ("pending", False, None, None),
        ("pending", True, "fr Write plant 3 #1 #1", "S fr Write plant 3 #1 #1 #1"),
        ("pending", False, None, None),
        ("pending", True, "Corrigé", "S fr Write plant 5 #1 #1 #1"),
    ]
    assert read() == expected
    write_job(ws, steps=steps | {"write": WRITE | {"checks": checks}})
    ws.run(limit=0)
    assert read() == expected


def test_without_ids_rows_of_different_inputs_are_matched_by_their_cells(ws):
    write_job(ws, product_rows(2), id=None)
    ws.run()
    ws.input(product_rows(3)[::-1])
    run_first_step_alone(ws, id=None)
    assert [(row["name"], row["write"], row["localise"]) for row in exported(ws)[::2]] == [
        (f"plant {n}", f"Write plant {n} #1", f"fr Write plant {n} #1 #1") for n in range(2)
    ]


def test_status_counts_joined_rows_during_a_run(ws):
    write_job(ws, product_rows(1))
    gate = threading.Event()
    ws.provider.script = lambda request: MockAnswer("Text.", gate=gate if request.prompt.startswith("de") else None)
    ws.start("run", "job.toml")
    wait_for(lambda: len(ws.provider.requests) == 3)
    wait_for(lambda: ws.status().ok == 1)
    status = ws.status("out.parquet")
    assert (status.running, status.rows, status.pending, status.last_run.went_wrong) == (True, 2, 1, False)
    assert [(row["id"], row["status"], row["write"]) for row in exported(ws)] == [("P0", "pending", "Text.")]
    gate.set()


def test_result_tables_line_up_with_a_pandas_input(ws):
    write_job(ws)
    frame = pd.DataFrame(product_rows(2), index=["x", "y"])
    summary = ws.run(input=frame)
    joined = summary.to_pandas()
    assert list(joined.index) == ["x", "x", "y", "y"]
    assert list(joined.columns) == list(ws.rows()[0]) == summary.to_polars().columns
    assert list(summary.steps["write"].to_pandas().index) == ["x", "y"]
    assert list(summary.steps["localise"].to_pandas()["content"]) == list(joined["localise"])
    ws.run(input=frame.iloc[::-1])
    with pytest.raises(JobError, match="different rows"):
        summary.to_pandas()


def test_a_renamed_step_does_not_buy_its_answers_again_unnoticed(ws, monkeypatch):
    monkeypatch.setattr("bulkgen.commands.steps.support.renames.ALWAYS_ALLOWED_CHANGES", 1)
    write_job(ws, product_rows(2))
    ws.run()
    localise = LOCALISE | {"prompt": "{{ lang }} {{ draft_text }}"}
    write_job(ws, steps={"draft_text": WRITE, "localise": localise})
    assert "out.write.parquet" in ws.refusal()
    assert ws.plan().guard == ws.refusal()
    write_job(ws, steps={"draft_text": WRITE | {"output": "out.write.parquet"}, "localise": localise})
    assert (ws.run().requests, list(ws.rows()[0])[7:10]) == (0, ["draft_text", "localise", "lang"])
    assert not ws.warnings

    write_job(ws, steps={"tag": {"prompt": "Tag {{ sku }}"}})
    assert ws.run().requests == 2
    assert "is gone, and tag is new" in ws.warnings


def test_an_undo_that_names_a_step_s_own_output_reaches_the_joined_output(ws):
    write_job(ws, product_rows(1))
    ws.run()
    ws.input(product_rows(1, name="fern"))
    ws.run()
    assert ws.open_job("out.write.parquet").undo().withdrawn == 1
    assert ws.columns("write", "localise")[0] == ("Write plant 0 #1", "fr Write plant 0 #1 #1")
