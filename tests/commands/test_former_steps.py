"""What a job remembers of the steps that have been renamed or removed."""

import shutil

import pytest
from provider import MockAnswer
from workspace import product_rows

from bulkgen.errors import JobError

BLURB = {"prompt": "Blurb {{ name }}"}
DUTCH = {"prompt": "Dutch {{ blurb }}"}
LABEL = {"prompt": "Label {{ sku }}"}


@pytest.fixture(autouse=True)
def _strict_guard(monkeypatch):
    monkeypatch.setattr("bulkgen.commands.steps.support.renames.ALWAYS_ALLOWED_CHANGES", 1)


def write_job(ws, keys=None, **steps):
    ws.job(product_rows(2), id="sku", steps=steps, **keys or {})


def write_job_with_budget(ws, **steps):
    """Write a job whose daily budget covers five requests."""
    ws.provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 10, "completion_tokens": 990})
    write_job(ws, {"params": {"max_tokens": 990}, "limits": {"token_budget": 5500, "budget_per": "day"}}, **steps)


def delete(ws, pattern):
    for path in ws.folder.glob(pattern):
        path.unlink()


@pytest.mark.parametrize(
    ("lost_before", "lost_after"),
    [("none", "out.dutch.*"), ("*.journal", "*.journal"), ("out.parquet", "out.parquet")],
)
def test_a_daily_budget_still_counts_what_a_removed_step_has_spent(ws, lost_before, lost_after):
    write_job_with_budget(ws, blurb=BLURB, dutch=DUTCH)
    assert ws.run().requests == 4
    delete(ws, lost_before)
    write_job_with_budget(ws, blurb=BLURB)
    ws.run()
    delete(ws, lost_after)
    write_job_with_budget(ws, blurb=BLURB, label=LABEL)
    assert "1,500 of 5,500" in ws.plan().budget
    summary = ws.run()
    assert (summary.requests, summary.stopped) == (1, "budget")


def test_a_step_that_returns_is_counted_once(ws):
    for steps in ({"dutch": DUTCH}, {}):
        write_job_with_budget(ws, blurb=BLURB, **steps)
        ws.run()
    write_job_with_budget(ws, blurb=BLURB, dutch=DUTCH, label=LABEL)
    assert ws.run().requests == 1


def test_steps_that_are_renamed_together_are_all_refused(ws):
    write_job(ws, blurb=BLURB, dutch=DUTCH)
    ws.run()
    renamed = {"prompt": "Dutch {{ text }}"}
    write_job(ws, text=BLURB, nl=renamed)
    assert "out.blurb.parquet" in ws.refusal() and "out.dutch.parquet" in ws.refusal()
    text = BLURB | {"output": "out.blurb.parquet"}
    write_job(ws, text=text, nl=renamed)
    assert "dutch is gone, and nl is new" in ws.refusal()
    write_job(ws, text=text, nl=renamed | {"output": "out.dutch.parquet"})
    assert ws.run().requests == 0


def test_a_removed_step_is_not_taken_for_the_one_that_was_renamed(ws):
    write_job(ws, label=LABEL, blurb=BLURB)
    ws.run()
    write_job(ws, text=BLURB)
    ws.run(on_change="redo")
    assert "blurb is gone" in ws.warnings and "label" not in ws.warnings


def test_a_step_that_has_only_a_journal_is_not_renamed_unnoticed(ws):
    write_job(ws, blurb=BLURB)
    ws.run()
    delete(ws, "*.parquet")
    write_job(ws, text=BLURB)
    assert "out.blurb.parquet" in ws.refusal()
    write_job(ws, text=BLURB | {"output": "out.blurb.parquet"})
    assert ws.run().requests == 0


@pytest.mark.parametrize("batches", ["openai"], indirect=True)
def test_the_open_batches_of_a_renamed_or_removed_step_are_noticed(ws, batches, maybe_lose_journal):
    batches.keeps_batches_open = True
    keys = {"provider": batches.name, "limits": {"wait": 0}}
    write_job(ws, keys, blurb=BLURB | {"batch": True}, label=LABEL)
    assert ws.run().stopped == "batch"
    maybe_lose_journal()
    write_job(ws, keys, text=BLURB | {"batch": True}, label=LABEL)
    assert "blurb is gone, and text is new" in ws.refusal()
    write_job(ws, keys, label=LABEL)
    assert ws.run().exit_code == 0 and "2 requests in open batches" in ws.warnings
    assert batches.sizes == [2]


def reject_first_text(ws, step):
    (ws.folder / "sheet.csv").unlink(missing_ok=True)
    ws.open_job().review("sheet.csv", step=step, all=True)
    return ws.apply([ws.table("sheet.csv")[0] | {"decision": "reject"}])


def run_two_steps(ws):
    write_job(ws, blurb=BLURB, dutch=DUTCH)
    ws.run()


def chain_two_jobs(ws):
    ws.job(product_rows(2), id="sku", output="out.blurb.parquet", **BLURB)
    ws.run()
    ws.job(input="out.blurb.parquet", output="out.dutch.parquet", prompt="Dutch {{ content }}")
    ws.run()


@pytest.mark.parametrize("start", [run_two_steps, chain_two_jobs])
def test_no_text_is_withdrawn_before_the_later_steps_know_its_step(ws, start):
    start(ws)
    write_job(ws, text=BLURB | {"output": "out.blurb.parquet"}, dutch={"prompt": "Dutch {{ text }}"})
    with pytest.raises(JobError, match="changed since dutch was last run"):
        reject_first_text(ws, "text")
    with pytest.raises(JobError, match="changed since dutch was last run"):
        ws.open_job().undo(step="text")
    assert ws.run(limit=0).ok == 2
    assert reject_first_text(ws, "text").rejected == 1
    assert [bool(text) for text in ws.column("dutch")] == [False, True]


def test_a_withdrawn_text_does_not_return_when_its_step_is_no_longer_needed(ws, maybe_lose_journal):
    write_job(ws, blurb=BLURB, dutch=DUTCH)
    ws.run()
    reject_first_text(ws, "blurb")
    maybe_lose_journal()
    write_job(ws, dutch={"prompt": "Dutch {{ name }}"})
    ws.run(limit=0)
    assert ws.columns("status", "dutch")[0] == ("pending", None)


def test_a_sheet_that_is_applied_to_one_output_says_how_to_reach_the_other_steps(ws):
    run_two_steps(ws)
    ws.job(id="sku", output="out.blurb.parquet", **BLURB)
    reject_first_text(ws, None)
    assert "is a step of" in ws.warnings and all(ws.column("dutch"))
    write_job(ws, blurb=BLURB, dutch=DUTCH)
    ws.open_job().apply("sheet.csv")
    assert [bool(text) for text in ws.column("dutch")] == [False, True]


def test_a_daily_budget_counts_a_step_whose_files_are_deleted_with_it(ws):
    write_job_with_budget(ws, blurb=BLURB, dutch=DUTCH)
    ws.run()
    delete(ws, "out.dutch.*")
    write_job_with_budget(ws, blurb=BLURB, label=LABEL)
    assert ws.run().requests == 1


def test_a_daily_budget_counts_a_step_with_an_output_of_its_own_that_the_joined_output_lacks(ws):
    write_job_with_budget(ws, blurb=BLURB, dutch=DUTCH | {"output": "nl/texts.parquet"})
    ws.run()
    delete(ws, "out.parquet")
    write_job_with_budget(ws, blurb=BLURB, label=LABEL)
    assert "1,500 of 5,500" in ws.plan().budget and ws.run().requests == 1


def test_a_daily_budget_counts_what_another_machine_spent_on_a_removed_step(ws):
    write_job_with_budget(ws, blurb=BLURB, dutch=DUTCH)
    ws.run(limit=1)
    journal = (ws.folder / "out.dutch.parquet.journal").read_bytes()
    ws.run()
    delete(ws, "out.dutch.parquet.journal*")
    ws.write("out.dutch.parquet.journal", journal)
    write_job_with_budget(ws, blurb=BLURB, label=LABEL)
    assert ws.run().requests == 1


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copy])
def test_a_step_that_is_renamed_together_with_its_file_is_counted_once(ws, transfer):
    write_job_with_budget(ws, blurb=BLURB, dutch=DUTCH)
    ws.run()
    transfer(ws.folder / "out.dutch.parquet", ws.folder / "out.nl.parquet")
    write_job_with_budget(ws, blurb=BLURB, nl=DUTCH, label=LABEL)
    assert ws.run().requests == 1
