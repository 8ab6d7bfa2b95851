"""Tests `run`, `retry` and `cancel` for a job with steps."""

import asyncio
import os
import pty
import shlex
import termios
import time
from itertools import count

import pytest
from provider import MockAnswer, MockError, MockProvider
from workspace import MODEL, PRICES, WorkspaceJob, product_rows, wait_for

import bulkgen
from bulkgen.io.locks import hold_lock
from bulkgen.io.storage import LocalStorage
from bulkgen.runtime import REAL_TIME, Interrupts

only_files = pytest.mark.parametrize("batches", ["openai"], indirect=True)
pytestmark = pytest.mark.usefixtures("numbered")

BLURB = {"prompt": "Blurb {{ name }}"}
DUTCH = {"prompt": "Dutch {{ blurb }}"}
LANGUAGES = {"prompt": "{{ lang }} {{ blurb }}", "each": {"lang": ["nl", "sv"]}}
LABEL = {"prompt": "Label {{ sku }}"}


def write_job(ws, rows=2, *, blurb=BLURB, dutch=DUTCH, label=None, **keys):
    steps = {name: step for name, step in {"blurb": blurb, "dutch": dutch, "label": label}.items() if step}
    ws.job(product_rows(rows) if isinstance(rows, int) else rows, **{"id": "sku", "prices": PRICES} | keys, steps=steps)


def answer_except(provider, replies):
    """Give these replies to the prompts that start with their keys, and numbered answers to the rest."""

    def script(request):
        reply = next((reply for start, reply in replies.items() if request.prompt.startswith(start)), None)
        return reply or MockAnswer(f"{request.prompt} #{request.occurrence}")

    provider.script = script


def requests_by_step(summary):
    return [step.requests for step in summary.steps.values()]


def exit_codes(ws):
    """Return the number and the exit code of each run in the journals of the first two steps, which must agree."""
    first, second = (ws.open_job(f"out.{name}.parquet").runs() for name in ("blurb", "dutch"))
    assert [run.run for run in first] == [run.run for run in second]
    return [(run.run, run.exit_code) for run in first]


def follow(ws, suggestion):
    assert suggestion.startswith("bulkgen ")
    return ws.json(*shlex.split(suggestion)[1:])


# The summary


def test_the_summary_adds_up_the_steps_and_a_rerun_rewrites_nothing(ws):
    write_job(ws, dutch=LANGUAGES)
    summary = ws.run()
    assert (summary.rows, summary.ok, summary.requests, requests_by_step(summary)) == (4, 4, 6, [2, 4])
    assert summary.cost_usd == pytest.approx(sum(ws.column("cost_usd"))) and summary.models == {MODEL: 6}
    inodes = {path: path.stat().st_ino for path in ws.folder.glob("*.parquet")}
    assert (ws.run().ok, len(ws.provider.requests)) == (4, 6)
    assert inodes == {path: path.stat().st_ino for path in ws.folder.glob("*.parquet")}
    assert exit_codes(ws) == [(1, 0), (2, 0)]


def test_the_printed_next_steps_mend_a_truncated_row_in_every_step(ws, provider):
    answer_except(provider, {"Blurb plant 1": MockAnswer("Cut", "length")})
    write_job(ws, blurb=BLURB | {"params": {"max_tokens": 20}})
    printed = ws.cli("run", "job.toml", code=3).stdout
    assert "blurb: 1 ok, 1 failed; 2 requests" in printed and "such as row P1 in blurb" in printed
    answer_except(provider, {})
    retried = follow(ws, printed[printed.index("bulkgen retry") :])
    assert follow(ws, retried["next_step"])["ok"] == 2
    assert "max_tokens" not in provider.requests[-1].body, "the first step's new limit does not cut off the second"


def test_a_terminal_shows_which_step_is_running(ws):
    write_job(ws)
    reader, writer = pty.openpty()
    os.set_blocking(reader, False)
    termios.tcsetwinsize(writer, (24, 100))
    assert ws.start("run", "job.toml", stderr=writer).wait(60) == 0
    shown = os.read(reader, 1 << 16).decode()
    os.close(reader)
    os.close(writer)
    assert "blurb, step 1 of 2" in shown and "dutch, step 2 of 2" in shown


def test_async_code_can_run_steps_over_rows_in_memory(ws, provider):
    options = {"provider": "syntic", "model": MODEL, "base_url": provider.url, "output": ws.at("out.parquet")}
    summary = asyncio.run(bulkgen.arun(product_rows(1), steps={"blurb": BLURB, "dutch": DUTCH}, **options))
    assert (summary.ok, ws.column("dutch")) == (1, ["Dutch Blurb plant 0 #1 #1"])


# Limits and exit codes


@pytest.mark.parametrize("period", ["run", "day"])
def test_one_budget_of_tokens_covers_all_steps(ws, provider, period):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 10, "completion_tokens": 990})
    write_job(ws, 3, label=LABEL, params={"max_tokens": 990}, limits={"token_budget": 4500, "budget_per": period})
    summary = ws.run()
    assert (summary.stopped, summary.exit_code, requests_by_step(summary)) == ("budget", 5, [3, 1, 0])
    assert "4,000 of 4,500" in summary.stop_message and ws.column("status") == ["pending"] * 3
    assert ws.run().requests == (4 if period == "run" else 0)


def test_the_deadline_ends_the_run_and_the_joined_output_has_its_final_rows(ws, provider):
    write_job(ws, 1, dutch=LANGUAGES)
    assert (ws.run(deadline=0).stopped, provider.requests) == ("deadline", [])
    # An hour passes with each request.
    clock = REAL_TIME._replace(monotonic=lambda: time.monotonic() + 3600 * len(provider.requests))
    summary = WorkspaceJob(ws, "job.toml", {"deadline": "10m"}, clock).run()
    assert (summary.stopped, requests_by_step(summary)) == ("deadline", [1, 0])
    assert ws.columns("id", "status") == [("P0/nl", "pending"), ("P0/sv", "pending")]


def test_limit_counts_each_step_separately(ws):
    write_job(ws, 3, dutch=LANGUAGES, label=LABEL | {"limits": {"limit": 1}}, limits={"limit": 2})
    summary = ws.run()
    assert (summary.exit_code, requests_by_step(summary)) == (0, [2, 2, 1])


def test_each_step_has_its_own_max_failed_and_only_a_named_step_counts(ws, provider):
    answer_except(provider, {"Blurb plant 1": MockError(400)})
    write_job(ws)
    assert [ws.run(**options).exit_code for options in ({}, {"step": "dutch"}, {"step": "blurb"})] == [3, 0, 3]
    write_job(ws, blurb=BLURB | {"limits": {"max_failed": 1}})
    assert ws.run().exit_code == 0


def test_a_refused_account_holds_back_only_the_steps_that_use_it(ws, provider):
    other = MockProvider()
    try:
        answer_except(provider, {"Blurb": MockError(402)})
        write_job(
            ws,
            dutch=LABEL,
            label=LABEL | {"provider": "syntic", "base_url": other.url, "api_key_env": "SYNTIC_API_KEY"},
        )
        summary = ws.run()
    finally:
        other.stop()
    assert (summary.stopped, summary.exit_code, requests_by_step(summary)[1:]) == ("credit", 4, [0, 2])
    assert summary.stop_message.startswith("Step blurb: ")


def test_a_model_that_is_not_served_does_not_hold_back_the_other_steps(ws, provider):
    answer_except(provider, {"Blurb": MockError(404, "model_not_found")})
    write_job(ws, label=LABEL)
    assert (ws.run().stopped, ws.column("label")) == ("model", ["Label P0 #1", "Label P1 #1"])


# Refusals


@pytest.mark.parametrize(
    ("dutch", "hint"),
    [
        ({"prompt": "{{ blurb }} {{ colour }}"}, "colour"),
        (DUTCH | {"model": "Unpriced"}, "needs prices"),
        (DUTCH | {"ray": "local"}, "a cluster that is already running"),
        (DUTCH | {"provider": "openai", "api_key_env": "ABSENT_KEY"}, "ABSENT_KEY"),
    ],
)
def test_a_mistake_in_a_later_step_is_found_before_the_first_sends(ws, dutch, hint):
    write_job(ws, dutch=dutch, limits={"budget": 1})
    refusal = ws.refusal()
    assert refusal.startswith("Step dutch: ") and hint in refusal and not list(ws.folder.glob("*.parquet"))


def test_refusals_are_recorded_under_one_number(ws):
    write_job(ws)
    ws.run()
    write_job(ws, dutch={"prompt": "{{ colour }}"})
    ws.refusal()
    write_job(ws, dutch=DUTCH | {"colour": "red"})
    with pytest.raises(bulkgen.JobError):
        ws.open_job().run()
    assert exit_codes(ws) == [(1, 0), (2, 2), (3, 2)]


def test_a_named_step_needs_no_other_key_and_keeps_the_flags_of_the_others(ws):
    write_job(ws, label=LABEL | {"provider": "openai", "api_key_env": "ABSENT_KEY"})
    ws.run(step="blurb", prompt="Short {{ name }}")
    assert requests_by_step(ws.run(step="dutch")) == [0, 2, 0]
    assert ws.columns("stale", "dutch")[0] == (False, "Dutch Short plant 0 #1 #1")


def test_the_guard_of_another_step_stops_a_named_step_only_for_a_broken_input(ws, monkeypatch):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 0)
    write_job(ws)
    ws.run()
    write_job(ws, blurb={"prompt": "New {{ name }}"}, dutch={"prompt": "Flemish {{ blurb }}"}, label=LABEL)
    assert requests_by_step(ws.run(step="label")) == [0, 0, 2]
    assert "Step dutch: This step is left as it was" in ws.warnings and ws.column("status") == ["ok", "ok"]
    write_job(ws, 1, label=LABEL)
    assert ws.refusal(step="label").startswith("Step blurb: ")


def test_the_guard_counts_the_rows_of_a_step_that_starts_to_wait_for_a_new_one(ws, monkeypatch):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 0)
    write_job(ws, blurb=None, dutch=LABEL)
    ws.run()
    write_job(ws)
    assert ws.refusal().startswith("Step dutch: This run would replace 2")


def test_a_lost_output_is_written_again_and_the_guard_still_sees_the_next_step(ws, monkeypatch):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 0)
    write_job(ws)
    ws.run()
    (ws.folder / "out.blurb.parquet").write_bytes(b"PAR1")
    assert (ws.run().ok, len(ws.provider.requests)) == (2, 4)
    (ws.folder / "out.blurb.parquet").unlink()
    write_job(ws, dutch={"prompt": "Flemish {{ blurb }}"})
    assert "max_changed" in ws.refusal()


@pytest.mark.parametrize("name", ["feed/in.jsonl", "feed", "feed/*.jsonl"])
def test_an_input_that_is_replaced_during_the_run_does_not_reach_a_later_step(ws, provider, name):
    ws.input(product_rows(2), "feed/in.jsonl")
    provider.script = lambda request: ws.input(product_rows(1, sku="other"), "feed/in.jsonl")
    write_job(ws, None, input=name)
    assert (ws.run().ok, ws.column("id")) == (2, ["P0", "P1"])


def test_a_single_job_that_holds_the_output_of_a_step_keeps_the_run_out(ws):
    write_job(ws)
    with hold_lock(ws.folder / "out.dutch.parquet"), pytest.raises(bulkgen.LockedError):
        ws.run()
    assert ws.run().ok == 2


def test_a_restored_journal_does_not_reuse_the_number_of_a_run(ws):
    write_job(ws)
    ws.run()
    (ws.folder / "out.dutch.parquet.journal").unlink()
    assert ws.run().requests == 0
    runs = ws.open_job("out.dutch.parquet").runs()
    assert [(run.run, run.command) for run in runs] == [(2, "restore"), (3, "run")]


# Retries


def test_a_retry_takes_only_the_rows_that_it_mends_through_the_later_steps(ws, provider):
    answer_except(provider, {"Blurb plant 1": MockError(400)})
    write_job(ws, dutch=LANGUAGES, label=LABEL)
    ws.run(step="blurb")
    answer_except(provider, {})
    assert requests_by_step(ws.retry()) == [1, 2, 0]
    assert [text is None for text in ws.column("dutch")] == [True, True, False, False]


def test_a_retry_takes_the_ids_of_any_step(ws, provider):
    answer_except(provider, {"Blurb plant 1": MockError(400, "no_way")})
    write_job(ws, dutch=LANGUAGES)
    ws.run()
    answer_except(provider, {})
    assert requests_by_step(ws.retry(ids=["P0/sv"])) == [0, 1]
    assert requests_by_step(ws.retry(ids=["P0"])) == [1, 2]
    assert requests_by_step(ws.retry(ids=["P1/nl"], codes=["no_way"])) == [1, 2] and not ws.warnings
    with pytest.raises(bulkgen.JobError, match='no row with the id "P7"'):
        ws.retry(ids=["P0", "P7"])


def test_a_retry_before_any_run_creates_nothing(ws):
    write_job(ws)
    with pytest.raises(bulkgen.JobError, match="Run the job first"):
        ws.retry()
    assert not list(ws.folder.glob("out*"))


@pytest.mark.parametrize("command", ["retry", "cancel"])
def test_a_command_that_needs_the_job_says_so_when_it_is_given_the_joined_output(ws, command):
    write_job(ws)
    ws.run()
    with pytest.raises(bulkgen.JobError, match="name the job file"):
        getattr(ws.open_job("out.parquet"), command)()


# Batches


def write_batch_job(ws, batches, limits, **steps):
    answer_except(batches, {})
    batches.keeps_batches_open = True
    write_job(ws, **steps, provider=batches.name, params={"max_tokens": 1000}, limits=limits)


@only_files
def test_later_steps_do_what_they_can_while_the_run_waits_for_a_batch(ws, batches):
    def end_batch_after_labels(method, path):
        batches.keeps_batches_open = len(batches.live) < 2

    write_batch_job(ws, batches, {"limit": 2, "wait": "1h"}, rows=3, blurb=BLURB | {"batch": True}, label=LABEL)
    batches.before = end_batch_after_labels
    summary = ws.run()
    assert (summary.exit_code, summary.ok, requests_by_step(summary)) == (0, 2, [2, 2, 2])
    assert exit_codes(ws) == [(1, 0)] and ws.status("out.label.parquet").requests == 2


@only_files
def test_steps_that_wait_for_batches_in_turn_make_one_run_with_one_ledger(ws, batches):
    calls = count(1)

    def end_batches_now_and_then(method, path):
        batches.keeps_batches_open = next(calls) % 7 != 0

    steps = {"blurb": BLURB, "dutch": DUTCH, "label": LABEL}
    write_batch_job(ws, batches, {"budget": 1}, **{name: step | {"batch": True} for name, step in steps.items()})
    batches.before = end_batches_now_and_then
    summary = ws.run()
    assert (summary.ok, summary.requests, batches.sizes, batches.files) == (2, 6, [2, 2, 2], {})
    assert [(run.run, run.requests) for run in ws.runs()] == [(1, 6)] and len(ws.ledger()) == 6
    assert ws.undo().withdrawn == 6


@only_files
def test_an_open_batch_holds_its_part_of_the_budget_against_the_other_steps(ws, batches):
    write_batch_job(ws, batches, {"wait": 0, "token_budget": 2500}, blurb=BLURB | {"batch": True}, label=LABEL)
    summary = ws.run()
    assert (summary.stopped, batches.live) == ("budget", []) and "Open batches" in summary.stop_message
    batches.keeps_batches_open = False
    assert ws.run().ok == 2


@only_files
def test_a_later_batch_that_has_ended_frees_the_budget_before_an_earlier_step_sends(ws, batches):
    limits = {"wait": 0, "token_budget": 2500}
    write_batch_job(ws, batches, limits, dutch=DUTCH | {"batch": True})
    assert ws.run().stopped == "batch"
    batches.keeps_batches_open = False
    ws.input(product_rows(3))
    assert (ws.run().exit_code, ws.column("status")) == (0, ["ok"] * 3)


@only_files
@pytest.mark.parametrize("has_input", [True, False])
def test_cancel_ends_the_batches_of_every_step_and_sends_nothing(ws, batches, has_input):
    write_batch_job(ws, batches, {"wait": 0}, blurb=BLURB | {"batch": True}, label=LABEL | {"batch": True})
    assert [batch["step"] for batch in ws.run().batches] == ["blurb", "label"]
    batches.process_batches(lines=1)
    if not has_input:
        (ws.folder / "in.jsonl").unlink()
    summary = ws.cancel()
    assert (summary.exit_code, summary.batches, batches.live) == (0, [], [])
    assert ws.columns("blurb", "label") == [("Blurb plant 0 #1", "Label P0 #1"), (None, None)]
    assert ws.column("status", "out.dutch.parquet") == ["pending", "skipped"]
    assert ws.cancel().exit_code == 0 and "No batch is open" in ws.warnings


@only_files
def test_a_refused_run_collects_the_batches_that_have_ended(ws, batches):
    write_batch_job(ws, batches, {"wait": 0}, dutch=DUTCH | {"batch": True})
    ws.run()
    batches.keeps_batches_open = False
    with pytest.raises(bulkgen.JobError):
        ws.run(id="absent")
    assert ws.status("out.dutch.parquet").requests == 2 and exit_codes(ws)[-1] == (2, 2)


# Signals and kills


def test_a_signal_in_the_first_step_still_updates_every_output(ws, provider):
    write_job(ws)
    ws.run()
    interrupts = Interrupts()
    provider.script = lambda request: interrupts.add()
    ws.input([product_rows(1, name="fern")[0], product_rows(2)[1]])
    summary = ws.run(interrupts=interrupts)
    assert (summary.stopped, summary.exit_code, requests_by_step(summary)) == ("signal", 130, [1, 0])
    assert ws.columns("status", "stale", "blurb")[0] == ("pending", True, "About Blurb fern")
    assert exit_codes(ws)[-1] == (2, 130)


class Killed(BaseException):
    """No handler for errors catches this, so it leaves the files as a kill would."""


@pytest.mark.parametrize("unwritten", ["out.blurb.parquet", "out.dutch.parquet", "out.parquet"])
def test_the_next_run_mends_a_kill_before_any_write(ws, provider, monkeypatch, unwritten):
    write_job(ws)
    ws.run()
    ws.input(product_rows(3, name="fern"))
    replace = LocalStorage.replace

    def replace_or_die(storage, *arguments, **options):
        if storage._path.name == unwritten:
            raise Killed
        return replace(storage, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(LocalStorage, "replace", replace_or_die)
        ws.run()
    assert ws.open_job("out.blurb.parquet").runs()[-1].exit_code is None, "the whole run counts as killed"
    assert (ws.run().ok, len(provider.requests)) == (3, 4 + 6)
    assert all(dutch.startswith(f"Dutch {blurb}") and "fern" in blurb for blurb, dutch in ws.columns("blurb", "dutch"))


def test_kills_in_every_step_lose_only_the_replies_in_flight(ws, provider):
    provider.script = lambda request: MockAnswer(delay_s=0.002)
    write_job(ws, 40, dutch=LANGUAGES, limits={"concurrency": 3})
    kill_points = (15, 40, 80)
    for kill_at in kill_points:
        run = ws.start("run", "job.toml")
        wait_for(lambda kill_at=kill_at: len(provider.requests) >= kill_at)
        run.kill()
        run.wait()
    assert ws.run().ok == 80
    assert ws.column("dutch") == [f"About {lang} About Blurb plant {n}" for n in range(40) for lang in ("nl", "sv")]
    assert len(provider.requests) <= 120 + 3 * len(kill_points)
