"""Tests batches, with both the file-based protocol and the inline one."""

import json
import re
from collections import Counter
from itertools import count

import pytest
from provider import MockAnswer, MockError, RawResponse, default_answer, make_tool_call
from workspace import MODEL, PRICES, prompt_rows

from bulkgen.errors import JobError, RunError
from bulkgen.send.batch.builder import BatchFile
from bulkgen.send.batch.collector import JournalCollector

only_files = pytest.mark.parametrize("batches", ["openai"], indirect=True)
only_inline = pytest.mark.parametrize("batches", ["anthropic"], indirect=True)
TOOL = 'def stock(sku: str) -> int:\n    "How many."\n    return 3\n'
CHECK = "def check(row, answer):\n    return None if answer == '3' or row['id'] == 'q0' else 'A number.'\n"


def topics(rows):
    return sorted(f"topic {n}" for n in range(rows))


def all_answered(ws, rows):
    return ws.column("content") == [default_answer(f"topic {n}") for n in range(rows)]


def submit(ws, batches, rows=6, **limits):
    """Run a job that submits one batch and leaves it open."""
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(rows), {"wait": 0} | limits)
    assert ws.run().stopped == "batch"


def is_create(method, path):
    return method == "POST" and path.endswith("batches")


def test_results_are_handled_like_live_replies_at_half_the_price(ws, batches):
    failures = {
        "topic 1": MockError(400),
        "topic 2": MockAnswer("Cut", "length"),
        "topic 3": MockError(500),
        "topic 4": MockError(404),
    }
    batches.script = lambda request: failures.get(request.prompt)
    ws.batch_job([*prompt_rows(8), {"id": "x", "prompt": "x", "model": "other"}], {"batch_rows": 5, "attempts": 2})
    summary = ws.run()
    assert ws.column("status") == ["ok", *["failed"] * 4, *["ok"] * 4] and batches.sizes == [5, 3, 1, 1]
    billed = [attempt for attempt in ws.ledger() if attempt["cost_usd"]]
    assert summary.cost_usd == pytest.approx(
        sum(attempt["prompt_tokens"] + 5 * attempt["completion_tokens"] for attempt in billed) / 1e6
    )
    assert not batches.files and not batches.live and summary.batches == []
    assert ws.run().requests == 2, "only the transient failure goes again"


def test_many_bad_lines_among_answers_are_not_blamed_on_the_account(ws, batches):
    batches.script = lambda request: MockError(400) if request.number <= 60 else None
    ws.batch_job(prompt_rows(62))
    assert (ws.run().stopped, ws.run().requests) == (None, 0)


def test_lines_that_fail_for_credit_stay_pending(ws, batches):
    batches.script = lambda request: (
        MockError(400, None, "Your credit balance is too low.") if 2 < request.number <= 5 else None
    )
    ws.batch_job(prompt_rows(5))
    assert (ws.run().stopped, ws.column("status").count("pending"), ws.run().ok) == ("credit", 3, 5)


def test_nothing_else_sends_a_request_that_is_in_a_batch(ws, batches, maybe_lose_journal):
    submit(ws, batches)
    for command in (lambda: ws.run(batch=False), lambda: ws.retry(ids=["q0"]), ws.preview, lambda: ws.run(dedupe=True)):
        maybe_lose_journal()
        command()
    assert (ws.plan().to_send, ws.plan().in_batches, ws.status().batches[0]["requests"]) == (0, 6, 6)
    assert ws.cli("run", "job.toml", "--quiet", code=5).stderr == ""
    batches.keeps_batches_open = False
    assert ws.run(batch=False).requests == 6 and all_answered(ws, 6) and batches.sizes == [6] and not batches.live


def test_rows_that_change_or_leave_get_their_answers_when_they_return(ws, batches, maybe_lose_journal):
    submit(ws, batches, 3)
    ws.input([{"id": "q0", "prompt": "edited"}])
    ws.run()
    maybe_lose_journal()
    batches.keeps_batches_open = False
    assert ws.run().requests == 4 and ws.column("content") == [default_answer("edited")]
    ws.input(prompt_rows(3))
    assert ws.run().requests == 0 and all_answered(ws, 3)


def test_a_refused_run_still_collects_ended_batches(ws, batches):
    submit(ws, batches)
    batches.keeps_batches_open = False
    (ws.folder / "in.jsonl").write_text("")
    with pytest.raises(JobError, match="no usable row"):
        ws.run()
    assert [(run.exit_code, run.requests) for run in ws.runs()] == [(5, 0), (2, 6)]
    assert batches.is_inline or batches.files, "they are not in the output yet"
    ws.input(prompt_rows(6))
    assert ws.run().requests == 0 and all_answered(ws, 6) and not batches.files


def test_due_runs_from_the_first_submission_and_the_rest_goes_live(ws, batches):
    submit(ws, batches, due="2h")
    batches.process_batches(2, "expired")
    ws.run()
    batches.process_batches(1)
    summary = ws.run(wait="3h", poll="10m")
    assert batches.sizes == [6, 4] and len(batches.live) == 3 and batches.billed == topics(6)
    assert all_answered(ws, 6) and 7000 < summary.seconds < 8000


def test_a_cancel_that_never_ends_is_given_fifteen_minutes(ws, batches):
    submit(ws, batches, due=60, poll=60)
    batches.before = lambda method, path: {} if path.endswith("cancel") else None
    summary = ws.run(due=0)
    assert summary.stopped == "batch" and 900 <= summary.seconds < 1000 and not batches.live


@pytest.mark.parametrize("is_feed_broken", [False, True])
def test_cancel_collects_what_was_done(ws, batches, maybe_lose_journal, is_feed_broken):
    submit(ws, batches, poll=0.01)
    batches.process_batches(2)
    maybe_lose_journal()
    if is_feed_broken:
        (ws.folder / "in.jsonl").unlink()
    assert ws.cancel().exit_code == 0 and ws.column("status") == ["ok"] * 2 + ["pending"] * 4
    assert batches.sizes == [6] and ws.cancel().batches == [] and "No batch is open" in ws.warnings


def test_a_batch_that_the_provider_does_not_know_stops_the_run_until_it_is_forgotten(ws, batches):
    submit(ws, batches)
    batches.batches.clear()
    assert "cancel(forget=True)" in ws.run().stop_message and ws.cancel().exit_code == 4
    assert ws.cancel(forget=True).estimated_requests == 6 and ws.status().cost_usd > 0
    batches.keeps_batches_open = False
    assert ws.run().ok == 6


@pytest.mark.parametrize("room", [1, 3])
def test_a_full_queue_fails_no_row(ws, batches, room):
    batches.max_queued_requests = room
    ws.batch_job(prompt_rows(10))
    assert ws.run().requests == 10 and all_answered(ws, 10) and not batches.files


def test_rows_that_never_get_into_the_queue_are_due_too(ws, batches):
    batches.max_queued_requests = 0
    ws.batch_job(prompt_rows(4), {"patience": 100, "poll": 20})
    assert ws.run().stopped == "quota"
    assert ws.run(due="10m").ok == 4 and len(batches.live) == 4


@only_files
def test_an_invalid_batch_stops_the_run_unless_the_provider_names_the_bad_lines(ws, batches):
    batches.validate = lambda bodies: [{"code": "invalid_request", "message": "Bad file.", "line": None}]
    ws.batch_job(prompt_rows(4))
    summary = ws.run()
    assert (summary.stopped, summary.pending, "Bad file." in summary.stop_message) == ("endpoint", 4, True)
    batches.validate = lambda bodies: [{"code": "invalid_request", "line": 2}] if len(bodies) == 4 else []
    ws.run()
    assert ws.column("status") == ["ok", "failed", "ok", "ok"] and not batches.files


def test_broken_calls_lose_nothing(ws, batches):
    calls = Counter()

    def break_first_reply(method, path):
        calls[method, path] += 1
        return RawResponse([b'{"id": ', None]) if calls[method, path] == 1 else None

    batches.after = break_first_reply
    for _ in range(3):
        batches.add_foreign_batch(1)
    ws.batch_job(prompt_rows(5))
    ws.run()
    assert all_answered(ws, 5) and batches.billed == topics(5) and batches.sizes == [1, 1, 1, 5] and not batches.files


def test_a_failed_create_is_repeated_once_no_batch_is_found(ws, batches):
    creates = count()
    batches.before = lambda method, path: MockError(502) if is_create(method, path) and not next(creates) else None
    ws.batch_job(prompt_rows(3))
    assert ws.run().ok == 3 and batches.sizes == [3]


@only_inline
def test_a_batch_that_may_belong_to_someone_else_is_never_changed(ws, batches):
    stranger = batches.add_foreign_batch(6)
    creates = count()
    batches.before = lambda method, path: MockError(502) if is_create(method, path) and not next(creates) else None
    submit(ws, batches)
    assert ws.cancel().exit_code == 5 and ws.run(due=0).stopped == "batch" and not batches.live
    batches.keeps_batches_open = False
    ws.run()
    assert all_answered(ws, 6) and stranger.ending == "completed" and stranger.fields == {}


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize(
    "api_call", ["POST /files", "POST .*batches", r"GET .*batch_\d+", "GET .*(content|results)", "DELETE .*"]
)
def test_a_kill_around_any_batch_call_loses_and_repeats_nothing(ws, batches, api_call, moment):
    if batches.is_inline and api_call == "POST /files":
        pytest.skip("it has no upload")

    def kill(method, path):
        if re.fullmatch(api_call, f"{method} {path}") and process.poll() is None:
            process.kill()
            process.wait()
            return MockError(500)
        return None

    ws.batch_job(prompt_rows(4))
    setattr(batches, moment, kill)
    process = ws.start("run", "job.toml")
    assert process.wait(60) == -9
    ws.run()
    assert all_answered(ws, 4) and batches.billed == topics(4) and len(ws.ledger()) == 4 and not batches.files


@pytest.mark.parametrize(
    "step", ["submitter.BatchSubmitter._upload", "tracker.BatchTracker.save_status", "tracker.BatchTracker._collect"]
)
def test_a_batch_is_paid_for_once_after_a_crash_and_the_loss_of_the_journal(ws, batches, monkeypatch, step):
    ws.batch_job(prompt_rows(4))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(f"bulkgen.send.batch.{step}", lambda *_: 1 / 0)
        ws.run()
    ws.lose_journal()
    ws.run()
    assert all_answered(ws, 4) and batches.sizes == [4] and batches.billed == topics(4)


@pytest.mark.parametrize("owner, failing_call", [(BatchFile, 1), (JournalCollector, 5)])
def test_a_crash_halfway_through_writing_or_collecting_loses_and_repeats_nothing(
    ws, batches, monkeypatch, owner, failing_call
):
    real_flush = owner.flush
    calls = count()

    def failing_flush(self, *arguments, **options):
        if next(calls) == failing_call:
            raise RunError("Broken.")
        return real_flush(self, *arguments, **options)

    ws.batch_job(prompt_rows(12))
    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr("bulkgen.io.chunks.CHUNK_ROWS", 2)
        patch.setattr(owner, "flush", failing_flush)
        patch.setattr("bulkgen.state.batches.BatchStore.drop_lines", lambda self, batch: None)  # A kill skips this.
        ws.run()
    ws.run()
    assert all_answered(ws, 12) and batches.billed == topics(12) and len(ws.ledger()) == 12


def test_a_budget_holds_across_runs_and_frees_as_batches_end(ws, batches, maybe_lose_journal):
    submit(ws, batches, 40, budget=0.002, budget_per="day")
    maybe_lose_journal()
    ws.run()
    assert len(batches.sizes) == 1
    batches.keeps_batches_open = False
    assert ws.run(wait="1h").stopped == "budget" and len(batches.sizes) > 1 and 0.001 < ws.status().cost_usd <= 0.002
    ws.batch_job(params=None)
    assert "needs max_tokens" in ws.refusal(budget=1)


def test_tool_calls_repairs_and_shared_requests_continue_from_run_to_run(ws, batches, maybe_lose_journal):
    def script(request):
        if len(request.messages) == 1:
            return MockAnswer(tool_calls=[make_tool_call("c", "stock", '{"sku": "a"}')])
        return MockAnswer("3" if len(request.messages) > 3 else "Some")

    batches.script = script
    batches.keeps_batches_open = True
    ws.write("code.py", TOOL + CHECK)
    ws.batch_job(
        [row | {"prompt": "same"} for row in prompt_rows(3)],
        {"wait": 0},
        tools=["code.py:stock"],
        check="code.py:check",
        dedupe=True,
    )
    while ws.run().stopped:
        batches.process_batches(ending="completed")
        maybe_lose_journal()
    assert ws.column("content") == ["Some", "3", "3"] and batches.sizes == [1, 1, 2]


def test_a_rejection_and_a_renewal_go_by_batch(ws, batches, maybe_lose_journal):
    batches.script = lambda request: MockAnswer(json.dumps({"take": request.occurrence}))
    ws.write("s.json", '{"type": "object", "properties": {"take": {"type": "integer"}}}')
    ws.batch_job(prompt_rows(2), {"wait": 0}, schema="s.json", review="optional")
    ws.run()
    ws.decide(q0={"decision": "reject", "note": "Dull."})
    batches.keeps_batches_open = True
    ws.run()
    ws.retry(ids=["q1"])
    maybe_lose_journal()
    batches.keeps_batches_open = False
    ws.run()
    assert ws.column("take") == [2, 2] and "Dull." in str(batches.requests[2].messages) and batches.sizes == [2, 1, 1]


@only_files
def test_plan_shows_the_batch_price(ws, batches):
    ws.batch_job(prompt_rows(4))
    live = ws.plan(batch=False)
    assert ws.plan().cost_usd == pytest.approx(live.cost_usd / 2) == live.batch_saving_usd
    assert ws.plan(prices={MODEL: PRICES[MODEL] | {"batch_factor": 0.25}}).cost_usd == pytest.approx(live.cost_usd / 4)
    ws.batch_job(provider=None)
    assert ws.plan().cost_usd == pytest.approx(live.cost_usd, rel=0.02)
    assert "does not work with syntic" in ws.refusal(provider="syntic", base_url=ws.provider.url)


@pytest.mark.parametrize("change", [{"each": {"language": ["fr"]}}, {"dedupe": False}])
def test_rows_that_share_a_submitted_request_are_not_submitted_again(ws, batches, change, maybe_lose_journal):
    batches.keeps_batches_open = True
    rows = [{"id": name, "prompt": "same"} for name in "abc"]
    ws.batch_job(rows, {"wait": 0}, dedupe=True)
    ws.run()
    ws.batch_job(rows, {"wait": 0}, **{"dedupe": True} | change)
    ws.run()
    maybe_lose_journal()
    ws.run()
    batches.keeps_batches_open = False
    assert (ws.run().ok, batches.sizes) == (3, [1])


def test_the_lines_of_a_streaming_job_have_no_stream_options(ws, batches):
    ws.batch_job(prompt_rows(1), stream=True)
    assert ws.run().ok == 1 and "stream_options" not in batches.requests[0].body
