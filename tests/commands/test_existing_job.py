"""Tests how commands treat a job that has already been run, and one that has not."""

import pytest
from provider import MockError
from workspace import MODEL, PRICES, prompt_rows

from bulkgen.errors import JobError


def connection(ws, provider="syntic"):
    return {"provider": provider, "base_url": ws.provider.url, "model": MODEL}


def file_names(ws):
    return sorted(path.name for path in ws.folder.iterdir())


def test_retry_does_not_take_an_output_for_the_input_of_a_new_job(ws):
    ws.job(prompt_rows(2))
    ws.run()
    before = file_names(ws)
    for options in ({}, connection(ws)):
        with pytest.raises(JobError, match="itself an output"):
            ws.retry("out.parquet", **options)
    assert file_names(ws) == before


def test_retry_needs_an_earlier_run(ws):
    ws.job(prompt_rows(2))
    with pytest.raises(JobError, match="Run the job first"):
        ws.retry()
    assert file_names(ws) == ["in.jsonl", "job.toml"]
    ws.preview(1)
    with pytest.raises(JobError, match="Run the job first"):
        ws.retry(ids=["q0"])
    assert "out.parquet" not in file_names(ws)


@pytest.mark.parametrize("lost", ["out.parquet", "*.journal*"])
def test_retry_works_from_the_journal_or_the_output_alone(ws, provider, lost):
    provider.script = lambda request: MockError(400) if request.number == 1 else None
    ws.job(prompt_rows(2))
    ws.run()
    for path in ws.folder.glob(lost):
        path.unlink()
    assert ws.retry().ok == 2


def test_cancel_does_not_plan_an_output_as_its_own_input(ws, batches):
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(3), {"wait": 0})
    ws.run()
    batches.process_batches(1)
    columns = list(ws.rows()[0])
    ws.open_job("out.parquet", output="out.parquet", poll=0.01, **connection(ws, batches.name)).cancel()
    assert ws.column("status") == ["ok", "pending", "pending"] and list(ws.rows()[0]) == columns


def test_a_run_counts_the_rows_that_it_removed(ws, maybe_lose_journal):
    ws.job(prompt_rows(9))
    assert ws.run().removed == 0
    ws.input(prompt_rows(7))
    maybe_lose_journal()
    assert (ws.plan().removed, ws.run().removed, ws.run().removed) == (2, 2, 0)
    ws.input(prompt_rows(6))
    assert "6: 6 ok; 1 removed" in ws.cli("run", "job.toml").stdout


def test_a_run_with_nothing_to_do_refuses_what_plan_refuses(ws):
    ws.job([{"prompt": "No id."}])
    ws.run()
    ws.job(fill={"prompt": "{{ content }}"})
    with pytest.raises(JobError, match="Set id"):
        ws.plan()
    assert "Set id" in ws.refusal()


def test_a_run_with_nothing_to_do_accepts_what_plan_accepts(ws):
    ws.job([*prompt_rows(1), {"id": "x", "prompt": "x", "model": "Amara Quick"}], prices=PRICES)
    ws.run()
    assert ws.plan(budget=1).to_send == 0 and ws.run(budget=1).exit_code == 0
