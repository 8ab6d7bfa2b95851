"""Tests packs as the lines of a batch, with both protocols."""

import json
import re
from collections import Counter

import pytest
from judges import give_verdict, is_for_judge, judge_table
from packed import list_row_prompts
from provider import MockAnswer, MockError, default_answer
from workspace import prompt_rows

from bulkgen.errors import JobError
from bulkgen.state.batches import BatchStore

only_files = pytest.mark.parametrize("batches", ["openai"], indirect=True)


def items_of(body):
    content = body["messages"][-1]["content"]
    return json.loads(content)["items"] if str(content).startswith('{"items"') else []


def reply(request, answer=default_answer, omit=()):
    """Answer a row that is alone, or a pack's rows in reverse order."""
    items = items_of(request.body)
    if not items:
        return MockAnswer(answer(request.prompt))
    answers = [{"id": item["id"], "answer": answer(item["prompt"])} for item in items if item["prompt"] not in omit]
    return MockAnswer(json.dumps({"items": answers[::-1]}))


def shapes(batches):
    """Return the number of rows in each line of each batch."""
    return [[len(items_of(body)) or 1 for body in batch.bodies.values()] for batch in batches.batches.values()]


def billed(batches):
    return Counter(prompt for request in batches.requests if request.usage for prompt in list_row_prompts(request))


def is_each_bought_once(ws, batches, rows):
    is_right = all(row["content"] == default_answer(row["prompt"]) for row in ws.rows())
    return is_right and billed(batches) == Counter(f"topic {n}" for n in range(rows))


def job(ws, batches, rows=8, limits=None, **keys):
    batches.script = reply
    ws.batch_job(prompt_rows(rows), limits, **{"pack": 4} | keys)


def submit(ws, batches, rows=8, limits=None, **keys):
    job(ws, batches, rows, {"wait": 0} | (limits or {}), **keys)
    batches.keeps_batches_open = True
    assert ws.run().stopped == "batch"
    batches.keeps_batches_open = False


def test_a_line_has_several_rows_and_the_ledger_adds_up_to_the_bill(ws, batches):
    job(ws, batches, 9)
    summary = ws.run()
    ledger = ws.ledger()
    assert is_each_bought_once(ws, batches, 9) and shapes(batches) == [[4, 4, 1]] and summary.requests == 3
    assert sorted(line["pack_size"] for line in ledger) == [1] + [4] * 8 and all(line["batch_id"] for line in ledger)
    written = sum(each.usage.get("output_tokens") or each.usage["completion_tokens"] for each in batches.requests)
    assert sum(line["completion_tokens"] for line in ledger) == written
    assert sum(line["cost_usd"] for line in ledger) == pytest.approx(summary.cost_usd)


@only_files
@pytest.mark.parametrize("options", [{"pack": 1}, {"pack": 7}, {"batch": False}])
def test_packs_are_collected_whatever_the_settings_are_by_then(ws, batches, maybe_lose_journal, options):
    submit(ws, batches)
    maybe_lose_journal()
    ws.input(prompt_rows(8)[::-1])
    assert ws.plan().in_batches == 8
    assert ws.run(**options).requests == 2 and is_each_bought_once(ws, batches, 8)


@only_files
def test_rows_that_change_or_leave_a_pack_get_their_answers_when_they_return(ws, batches, maybe_lose_journal):
    submit(ws, batches)
    ws.input([prompt_rows(8)[2], {"id": "q1", "prompt": "edited"}])
    batches.keeps_batches_open = True
    ws.run()
    maybe_lose_journal()
    batches.keeps_batches_open = False
    assert ws.run().requests == 3 and ws.column("content") == [default_answer("topic 2"), default_answer("edited")]
    ws.input(prompt_rows(8))
    assert ws.run().requests == 0 and ws.column("content") == [default_answer(f"topic {n}") for n in range(8)]


@only_files
@pytest.mark.parametrize("failure", [MockError(400), MockError(500), MockAnswer("No.")])
def test_a_failed_pack_is_sent_again_without_the_rows_that_have_left(ws, batches, failure):
    submit(ws, batches, 4)
    batches.script = lambda request: failure if request.number == 1 else reply(request)
    ws.input(prompt_rows(4)[1:3])
    assert ws.run(wait="1h").ok == 2
    assert {prompt for request in batches.requests[1:] for prompt in list_row_prompts(request)} == {
        "topic 1",
        "topic 2",
    }


@only_files
def test_a_row_whose_record_is_lost_shifts_no_answer(ws, batches, monkeypatch):
    submit(ws, batches, 4)
    ws.lose_journal()
    add_lines = BatchStore.add_lines
    with monkeypatch.context() as patch:
        patch.setattr(
            BatchStore, "add_lines", lambda self, lines: add_lines(self, [x for x in lines if x.pack_position])
        )
        batches.keeps_batches_open = True
        ws.run(limit=0)
    batches.keeps_batches_open = False
    ws.run()
    assert ws.column("content") == [default_answer(f"topic {n}") for n in range(4)] and shapes(batches) == [[4], [1]]


@only_files
def test_a_refused_run_collects_packs_and_fails_no_row(ws, batches):
    submit(ws, batches)
    batches.script = lambda request: MockError(400) if request.number == 1 else reply(request)
    ws.write("in.jsonl", "")
    with pytest.raises(JobError, match="no usable row"):
        ws.run()
    ws.input(prompt_rows(8))
    assert ws.run().requests == 1 and is_each_bought_once(ws, batches, 8)


@only_files
def test_a_bad_row_is_narrowed_down_from_run_to_run(ws, batches, maybe_lose_journal):
    submit(ws, batches)
    batches.script = lambda request: (
        MockError(400, "context_length_exceeded")
        if "topic 1" in list_row_prompts(request)
        else reply(request, omit=["topic 6"])
    )
    batches.keeps_batches_open = True
    while ws.run().stopped:
        batches.process_batches(ending="completed")
        maybe_lose_journal()
    assert [sorted(shape) for shape in shapes(batches)] == [[4, 4], [1, 2, 2], [1, 1]]
    assert ws.column("status") == ["ok", "failed", *["ok"] * 6] and ws.run().requests == 0


def test_a_server_fault_and_an_expiry_do_not_split_a_pack(ws, batches):
    submit(ws, batches)
    batches.script = lambda request: MockError(500) if request.number == 1 else reply(request)
    batches.process_batches(1, "expired")
    ws.run(wait="1h")
    assert shapes(batches) == [[4, 4], [4, 4]] and is_each_bought_once(ws, batches, 8)


def test_a_cut_off_line_keeps_its_whole_items(ws, batches):
    job(ws, batches, 4)
    batches.script = lambda request: (
        MockAnswer(reply(request).text[:-6], "length") if request.number == 1 else reply(request)
    )
    assert ws.run().ok == 4 and shapes(batches) == [[4], [1]] and batches.requests[1].prompt == "topic 0"


@only_files
def test_a_size_that_fails_in_most_lines_is_reported_once(ws, batches):
    job(ws, batches, 40)
    batches.script = lambda request: MockError(413) if len(list_row_prompts(request)) > 2 else reply(request)
    ws.run()
    assert shapes(batches) == [[4] * 10, [2] * 20] and is_each_bought_once(ws, batches, 40)
    assert ws.warnings.count("Most packs") == 1


@only_files
def test_packs_that_fail_the_validation_of_a_batch_are_split(ws, batches):
    job(ws, batches, 40)
    batches.validate = lambda bodies: [
        {"code": "too_many_tokens", "line": number} for number, body in enumerate(bodies, 1) if len(items_of(body)) > 2
    ]
    assert ws.run().stopped is None and is_each_bought_once(ws, batches, 40)


@only_files
def test_a_pack_whose_format_is_refused_goes_again_without_it(ws, batches):
    job(ws, batches)
    batches.script = lambda request: MockError(400) if "response_format" in request.body else reply(request)
    ws.run()
    assert shapes(batches) == [[4, 4], [4, 4]] and is_each_bought_once(ws, batches, 8)


@only_files
@pytest.mark.parametrize("is_feed_broken", [False, True])
def test_cancel_collects_the_packs_that_were_done(ws, batches, maybe_lose_journal, is_feed_broken):
    submit(ws, batches, limits={"poll": 0.01})
    batches.keeps_batches_open = True
    batches.process_batches(1)
    maybe_lose_journal()
    if is_feed_broken:
        (ws.folder / "in.jsonl").unlink()
    assert ws.cancel().exit_code == 0 and ws.column("status") == ["ok"] * 4 + ["pending"] * 4


@only_files
def test_overdue_rows_go_live_in_packs(ws, batches):
    submit(ws, batches, limits={"due": "2h"})
    batches.keeps_batches_open = True
    batches.process_batches(1)
    ws.run(wait="3h", poll="10m")
    assert [len(list_row_prompts(request)) for request in batches.live] == [4] and is_each_bought_once(ws, batches, 8)


@pytest.mark.parametrize("room", [0, 1])
def test_a_full_queue_splits_at_most_one_pack(ws, batches, room):
    job(ws, batches, 12, {"due": "15m", "poll": 60})
    batches.max_queued_requests = room
    ws.run()
    assert is_each_bought_once(ws, batches, 12) and bool(batches.live) == (not room)
    assert sum(len(list_row_prompts(request)) == 4 for request in batches.requests) >= 2


@only_files
@pytest.mark.parametrize("message", ["Enqueued token limit reached. Limit: 700 enqueued tokens.", "Too many tokens."])
def test_a_pack_that_is_too_large_for_the_queue_is_split(ws, batches, message):
    job(ws, batches, system="Be brief.", prompt="{{ prompt }}" + " and so on" * 80)
    batches.validate = lambda bodies: (
        [{"code": "token_limit_exceeded", "message": message}] if len(json.dumps(bodies)) > 3000 else []
    )
    assert ws.run().ok == 8 and max(billed(batches).values()) == 1


@only_files
def test_a_budget_holds_and_its_rest_buys_smaller_packs(ws, batches, maybe_lose_journal):
    submit(ws, batches, 80, {"budget": 0.005, "budget_per": "day"})
    maybe_lose_journal()
    assert ws.run(wait="1h").stopped == "budget" and 0.004 < ws.status().cost_usd <= 0.005
    assert set(shapes(batches)[0]) == {4} and shapes(batches)[-1][0] < 4
    ws.run(budget=1)
    assert is_each_bought_once(ws, batches, 80)


@only_files
def test_each_answer_is_judged_and_repaired_alone(ws, batches, maybe_lose_journal):
    def script(request):
        if is_for_judge(request):
            return give_verdict(request)
        return reply(request, lambda prompt: "magic" if prompt == "topic 2" and request.number == 1 else prompt)

    prices = {model: {"input": 2, "output": 10} for model in ("Amara S1.2", "Referee")}
    submit(ws, batches, 4, {"budget": 0.2}, judge=judge_table(), prices=prices)
    batches.script = script
    batches.keeps_batches_open = True
    while ws.run().stopped:
        batches.process_batches(ending="completed")
        maybe_lose_journal()
    assert ws.column("status") == ["ok"] * 4 and shapes(batches) == [[4], [1] * 4, [1], [1]]


@only_files
def test_equal_requests_take_one_place_and_samples_never_share_a_line(ws, batches, maybe_lose_journal):
    batches.script = reply
    batches.keeps_batches_open = True
    rows = [{"id": f"q{n}", "prompt": f"topic {n % 3}"} for n in range(6)]
    ws.batch_job(rows, {"wait": 0}, pack=10, dedupe=True, samples=2)
    ws.run()
    maybe_lose_journal()
    batches.keeps_batches_open = False
    assert ws.run().ok == 12 and shapes(batches) == [[3, 3]]
    assert all(row["content"] == default_answer(row["prompt"]) for row in ws.rows())


@only_files
@pytest.mark.parametrize("api_call", ["POST /files", "POST .*batches", "GET .*content", "DELETE .*"])
def test_a_kill_after_any_batch_call_loses_and_repeats_no_pack(ws, batches, api_call):
    def kill(method, path):
        if re.fullmatch(api_call, f"{method} {path}") and process.poll() is None:
            process.kill()
            process.wait()

    job(ws, batches)
    batches.after = kill
    process = ws.start("run", "job.toml")
    assert process.wait(60) == -9
    ws.run(pack=3)
    assert is_each_bought_once(ws, batches, 8) and len(ws.ledger()) == 8 and not batches.files


@only_files
def test_a_pack_is_read_with_the_schema_that_it_was_sent_with(ws, batches, maybe_lose_journal):
    ws.write("s.json", '{"type": "string"}')
    submit(ws, batches, 4, schema="s.json")
    maybe_lose_journal()
    job(ws, batches, 4)
    assert ws.run(wait="1h").ok == 4
    job(ws, batches, 4, schema="s.json")
    assert ws.run().requests == 0
    assert ws.column("content") == [json.dumps(default_answer(f"topic {n}")) for n in range(4)]


@only_files
def test_the_packs_of_a_retry_keep_each_rows_other_prompt_for_the_judge(ws, batches, maybe_lose_journal):
    job(ws, batches, 2, {"wait": 0}, prompt="{{ prompt }}", judge=judge_table())
    batches.script = lambda request: give_verdict(request) if is_for_judge(request) else reply(request, lambda _: "Hm.")
    ws.run(wait="1h")
    batches.keeps_batches_open = True
    ws.retry(ids=["q0", "q1"], prompt="More on {{ prompt }}")
    maybe_lose_journal()
    batches.keeps_batches_open = False
    ws.run(wait="1h")
    shown = [re.findall(r"More on topic \d", request.prompt) for request in batches.requests[-2:]]
    assert sorted(shown) == [["More on topic 0"], ["More on topic 1"]] and shapes(batches) == [[2], [1, 1]] * 2


@only_files
def test_a_row_escalates_only_once_it_has_been_refused_alone(ws, batches):
    def script(request):
        is_refused = request.body["model"] != "Better" and "topic 1" in list_row_prompts(request)
        return MockAnswer("", "content_filter") if is_refused else reply(request)

    job(ws, batches, 4, escalate={"model": "Better"})
    batches.script = script
    summary = ws.run()
    assert (summary.ok, summary.escalated) == (4, 1) and shapes(batches) == [[4], [2, 2], [1, 1], [1]]
