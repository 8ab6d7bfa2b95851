"""`[publish]`: a run applies the editors' files, sends, and writes the job's files."""

import csv
import os
import re
from pathlib import Path

import pytest
from provider import MockAnswer
from workspace import product_rows

import bulkgen
from bulkgen.commands.unattended import publish
from bulkgen.io.locks import hold_lock
from bulkgen.runtime import Interrupts

pytestmark = pytest.mark.usefixtures("numbered")

FILES = {"fill": "shop.csv", "review": "drafts.csv", "export": "all.csv", "report": "page.html"}


def write_single_job(ws, count=3, **keys):
    defaults = {"prompt": "{{ name }}", "review": "optional", "fill": {"text": "{{ content }}"}}
    ws.job(
        product_rows(count),
        id="sku",
        publish={"decisions": "inbox"} | FILES | keys.pop("publish", {}),
        **defaults | keys,
    )


def write_steps_job(ws, count=3, **keys):
    steps = {"first": {"prompt": "{{ name }}", "review": "optional"}, "second": {"prompt": "French {{ first }}"}}
    write_single_job(
        ws, count, **{"prompt": None, "review": None, "steps": steps, "fill": {"text": "{{ first }}"}} | keys
    )


@pytest.fixture(params=[write_single_job, write_steps_job])
def write_job(request, ws):
    return lambda count=3, **keys: request.param(ws, count, **keys)


def hand_in(ws, name, saved_at=None, **edits):
    """Save the published sheet under `name` in the inbox. Each keyword is an id, with a decision or new cells."""
    cells = {row_id: {"decision": edit} if isinstance(edit, str) else edit for row_id, edit in edits.items()}
    lines = [line | cells.get(line["id"], {}) for line in ws.table("drafts.csv")]
    path = ws.folder / "inbox" / name
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([lines[0].keys(), *(line.values() for line in lines)])
    if saved_at:
        os.utime(path, (saved_at, saved_at))
    return path


def imported(ws):
    return [line["text"] for line in ws.table("shop.csv")]


def list_files(ws, folder="inbox"):
    return sorted(path.name for path in (ws.folder / folder).iterdir() if path.is_file())


def test_one_run_applies_several_files_replaces_a_rejected_text_and_writes_all_files(ws, write_job, maybe_lose_journal):
    write_job()
    assert ws.run().published == {key: ws.at(name) for key, name in FILES.items()}
    hand_in(ws, "a.csv", P0="reject")
    hand_in(ws, "b.csv", P1={"content": "By hand."})
    ws.write("inbox/applied/a.csv", "An earlier file.")
    ws.write("inbox/Thumbs.db", "")
    maybe_lose_journal()
    summary = ws.run()
    assert imported(ws) == ["plant 0 #2", "By hand.", "plant 2 #1"]
    assert [(Path(file.moved_to).name, file.rejected, file.edited) for file in summary.applied] == [
        ("a-2.csv", 1, 0),
        ("b.csv", 0, 1),
    ]
    assert summary.exit_code == 0
    assert ws.open_job().runs()[-1].seconds == summary.seconds
    assert summary.to_arrow().num_rows == 3
    assert "By hand." in (ws.folder / "all.csv").read_text()
    assert [run.command for run in ws.runs()][-3:] == ["apply", "apply", "run"]
    assert ws.run().requests == 0


@pytest.mark.parametrize(
    ("older", "newer", "expected"),
    [
        ({"content": "Old."}, {"content": "New."}, "New."),
        ("reject", "approve", "plant 0 #1"),
        ({"content": "Old."}, "reject", "plant 0 #2"),
    ],
)
def test_the_newest_decision_on_a_text_wins(ws, older, newer, expected):
    write_single_job(ws, 1)
    ws.run()
    hand_in(ws, "z.csv", saved_at=1000, P0=older)
    hand_in(ws, "a.csv", saved_at=2000, P0=newer)
    assert ws.run().exit_code == 0
    assert imported(ws) == [expected]
    assert "z.csv has 1 outdated line" in ws.warnings


def test_a_file_with_a_mistake_stays_and_shows_in_the_status(ws, write_job):
    write_job()
    ws.run()
    hand_in(ws, "a.csv", P0="perhaps", P1={"content": "By hand."})
    ws.write("inbox/notes.pdf", "")
    assert ws.run().exit_code == 3
    assert list_files(ws) == ["a.csv", "notes.pdf"]
    assert imported(ws)[1] == "By hand."
    last_run = ws.status().last_run
    assert last_run.exit_code == 3
    assert "notes.pdf" in last_run.message


def test_an_edit_that_fails_the_checks_is_not_published(ws, write_job):
    write_job(checks={"max_length": 40})
    ws.run()
    hand_in(ws, "a.csv", P0={"content": "Far too long. " * 9})
    assert ws.run().applied[0].invalid == 1
    assert imported(ws)[0] == "plant 0 #1"


def test_a_copy_that_goes_on_after_the_move_loses_no_decision(ws):
    write_single_job(ws)
    ws.run()
    path = hand_in(ws, "a.csv", P2={"content": "By hand."})
    *start, last_line = path.read_bytes().splitlines(keepends=True)
    with path.open("wb", buffering=0) as file:
        file.write(b"".join(start))
        ws.run()
        file.write(last_line)
    ws.run()
    assert imported(ws)[2] == "By hand."
    assert list_files(ws, "inbox/applied") == ["a.csv"]


def test_a_file_that_is_replaced_while_it_is_applied_stays(ws, monkeypatch):
    write_single_job(ws)
    ws.run()
    hand_in(ws, "a.csv", P0="approve")
    apply_sheet = publish.apply_sheet

    def apply_and_replace(*arguments):
        result = apply_sheet(*arguments)
        hand_in(ws, "a.csv", P0="approve", P1="reject")
        return result

    with monkeypatch.context() as patch:
        patch.setattr(publish, "apply_sheet", apply_and_replace)
        ws.run()
    assert list_files(ws) == ["a.csv"]
    ws.run()
    assert imported(ws)[1] == "plant 1 #2"


def test_a_kill_before_the_move_buys_nothing_twice(ws, write_job):
    write_job()
    ws.run()
    hand_in(ws, "a.csv", P0="reject")
    ws.run()
    (ws.folder / "inbox/applied/a.csv").rename(ws.folder / "inbox/a.csv")
    summary = ws.run()
    assert (summary.requests, summary.exit_code, list_files(ws)) == (0, 0, [])


def test_the_import_file_is_made_from_the_input_that_the_run_planned(ws, write_job):
    def replace_feed(request):
        ws.input([{"sku": "broken"}])
        return MockAnswer("Fine.")

    write_job()
    ws.provider.script = replace_feed
    ws.run()
    assert imported(ws) == ["Fine."] * 3


def test_a_refusal_writes_only_the_report_and_warns_of_the_old_import_file(ws, write_job):
    write_job()
    ws.run()
    hand_in(ws, "a.csv", P0="reject")
    ws.write("in.jsonl", "")
    for name in FILES.values():
        (ws.folder / name).unlink()
    ws.refusal()
    assert [name for name in FILES.values() if (ws.folder / name).exists()] == ["page.html"]
    assert "Do not import it" in ws.warnings


def test_a_withdrawn_text_is_taken_out_of_a_shop_whose_input_is_a_feed(ws, write_job, maybe_lose_journal):
    write_job()
    ws.input(product_rows(3, text="green"))
    ws.run()
    hand_in(ws, "a.csv", P0="reject")
    for _ in range(2):
        maybe_lose_journal()
        assert ws.run(limit=0).outdated_in_shop is None
        assert imported(ws) == ["green", "plant 1 #1", "plant 2 #1"]


def test_a_text_that_fails_a_new_rule_is_taken_out_of_the_shop(ws, write_job):
    write_job()
    ws.run()
    write_job(checks={"forbid": ["plant 1"]}, limits={"repairs": 0})
    ws.run()
    assert imported(ws) == ["plant 0 #1", "", "plant 2 #1"]


def test_refused_nights_name_a_withdrawn_text_until_a_file_takes_it_out(ws, write_job, webhook, maybe_lose_journal):
    write_job(notify=webhook.table)
    ws.run()
    webhook.take("on_success")
    hand_in(ws, "a.csv", P0="reject")
    ws.write("in.jsonl", "")
    for night in (1, 2):
        ws.refusal()
        assert ws.warnings.count("corrected text for 1 row (P0)") == night
        assert "corrected text for 1 row" in webhook.take("on_failure")["text"]
        maybe_lose_journal()
    ws.input(product_rows(3))
    assert ws.run(limit=0).outdated_in_shop is None
    assert imported(ws) == ["", "plant 1 #1", "plant 2 #1"]


def test_a_withdrawn_text_whose_row_has_left_the_input_is_named(ws, write_job, webhook):
    write_job(notify=webhook.table)
    ws.run()
    webhook.take("on_success")
    hand_in(ws, "a.csv", P0="reject", P2="reject")
    ws.input(product_rows(3)[2:])
    assert ws.run().outdated_in_shop == ["P0"]
    assert "corrected text for 1 row (P0)" in ws.warnings
    assert "corrected text for 1 row" in webhook.take("on_success")["text"]


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_missing_input_is_reported_unless_another_run_holds_the_lock(ws, write_job, is_locked):
    write_job()
    ws.run()
    (ws.folder / "in.jsonl").unlink()
    (ws.folder / "page.html").unlink()
    with hold_lock(ws.folder / ("out.parquet" if is_locked else "other.parquet")):
        ws.refusal()
    assert (ws.folder / "page.html").exists() != is_locked


def test_a_mistake_in_the_job_file_reaches_the_report(ws, write_job):
    write_job()
    ws.run()
    write_job(tempreture=1)
    with pytest.raises(bulkgen.JobError):
        ws.open_job().run()
    assert "tempreture" in (ws.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"export": "shop.csv"}, "twice"),
        ({"export": "-"}, "standard output"),
        ({"export": "in.jsonl"}, "own input"),
        ({"report": "page.csv"}, "web page"),
        ({"decisions": "."}, "folder of its own"),
        ({"review": "inbox/drafts.csv"}, "folder of its own"),
        ({"decisions": "s3://bucket/inbox"}, "on this machine"),
        ({"reprot": "page.html"}, 'Did you mean "report"'),
    ],
)
def test_a_bad_name_is_refused_before_anything_is_sent(ws, names, expected):
    write_single_job(ws, publish=names)
    assert expected in ws.refusal()


def test_a_csv_sheet_for_two_steps_is_refused_before_anything_is_sent(ws):
    write_steps_job(ws, review="optional")
    assert ".xlsx" in ws.refusal()


def test_a_file_that_cannot_be_written_fails_the_run_after_the_others(ws, write_job):
    write_job(publish={"fill": "blocked/shop.csv"})
    ws.write("blocked", "")
    with pytest.raises(bulkgen.BulkgenError, match=r"Cannot write .*blocked") as raised:
        ws.run()
    assert (raised.value.summary.exit_code, list(raised.value.summary.published)) == (1, ["review", "export", "report"])
    assert [run.exit_code for run in ws.runs()] == [1]
    assert "Cannot write" in (ws.folder / "page.html").read_text()


def test_a_signal_leaves_the_files_out(ws, write_job):
    interrupts = Interrupts()
    ws.provider.script = lambda request: interrupts.add() or MockAnswer()
    write_job()
    summary = ws.run(interrupts=interrupts)
    assert (summary.stopped, summary.published) == ("signal", {})


def test_retry_and_one_step_publish_the_whole_job(ws):
    write_steps_job(ws, fill={"text": "{{ second }}"})
    ws.run(step="first")
    assert imported(ws) == []
    ws.run()
    ws.retry(ids=["P0"], step="second")
    assert imported(ws)[0] == "French plant 0 #1 #2"


def test_python_takes_the_table_as_a_keyword_and_rows_as_the_input(ws):
    ws.job(id="sku", prompt="{{ name }}", fill={"text": "{{ content }}"})
    ws.run(input=product_rows(1), publish={"fill": Path("shop.csv"), "report": None})
    assert imported(ws) == ["plant 0 #1"]


def test_the_output_and_the_files_can_be_in_a_bucket(ws, write_job, bucket):
    write_job(output=bucket.output, publish={key: bucket.url(FILES[key]) for key in ("fill", "export", "report")})
    ws.run()
    hand_in(ws, "a.csv", P0="reject")
    hand_in(ws, "b.csv", P1={"content": "By hand."})
    ws.run()
    for name in ("shop.csv", "all.csv"):
        assert b"plant 0 #2" in bucket.read(name)
        assert b"By hand." in bucket.read(name)
    assert ws.run().requests == 0


def test_json_holds_only_the_summary_even_if_a_file_fails(ws):
    write_single_job(ws, publish={"export": "blocked/all.csv"})
    ws.write("blocked", "")
    summary = ws.json("run", "job.toml", code=1)
    assert (summary["ok"], summary["applied"], list(summary["published"])) == (3, [], ["fill", "review", "report"])
    assert "blocked" in summary["error"]


def test_rows_without_ids_are_refused_before_anything_is_sent(ws):
    ws.job([{"prompt": "fern"}], publish={"review": "drafts.csv"})
    assert "Set id" in ws.refusal()
    assert ws.plan().to_send == 1


def test_a_notice_tells_a_bad_file_of_decisions_from_an_unwritten_file(ws, webhook):
    write_single_job(ws, notify=webhook.table)
    ws.write("inbox/notes.pdf", "")
    ws.run()
    assert "decisions" in webhook.take("on_failure")["text"]
    write_single_job(ws, notify=webhook.table, publish={"fill": "in.jsonl/shop.csv"})
    with pytest.raises(bulkgen.BulkgenError):
        ws.run()
    notice = webhook.take("on_failure")
    assert (notice["exit_code"], notice["ok"]) == (1, 3)


def test_the_answers_of_a_batch_are_published(ws, batches):
    ws.batch_job(product_rows(2), id="sku", prompt="{{ name }}", fill={"text": "{{ content }}"}, publish=FILES)
    assert len(ws.run().published) == 4
    assert len(imported(ws)) == 2


def test_the_report_after_a_mistake_in_the_job_still_counts_the_rows_of_a_step_with_lists(ws):
    steps = {
        "first": {"prompt": "{{ name }}"},
        "second": {"prompt": "{{ to }} {{ first }}", "each": {"to": ["fr", "de"]}},
    }
    write_steps_job(ws, steps=steps, publish={"review": "drafts.xlsx"})
    ws.run()
    write_steps_job(ws, steps=steps, publish={"review": "drafts.xlsx"}, tempreture=1)
    with pytest.raises(bulkgen.JobError):
        ws.open_job().run()
    expected = ws.open_job("out.parquet").report("expected.html").read_text()
    assert re.findall(r">\d+<", (ws.folder / "page.html").read_text()) == re.findall(r">\d+<", expected)


def test_a_variable_in_a_name_is_needed_only_to_run(ws, write_job, monkeypatch):
    write_job(publish={"export": "${EXPORT_FOLDER}/all.csv"})
    assert ws.plan().to_send
    assert "EXPORT_FOLDER" in ws.refusal()
    monkeypatch.setenv("EXPORT_FOLDER", "exports")
    ws.run()
    assert len(ws.table("exports/all.csv")) == 3


def test_the_next_step_points_to_the_published_sheet(ws):
    write_single_job(ws, review="required")
    assert ws.at("drafts.csv") in ws.run().next_step


def test_a_sheet_that_was_edited_in_place_is_kept_with_a_warning_even_in_a_quiet_run(ws):
    write_single_job(ws)
    ws.run()
    line = ws.table("drafts.csv")[0]
    sheet = ws.write("drafts.csv", f"id,content,decision,seen\n{line['id']},Our own text,,{line['seen']}\n")
    assert "drafts.csv" in ws.cli("run", "job.toml", "--quiet").stderr and "Our own text" in sheet.read_text()
