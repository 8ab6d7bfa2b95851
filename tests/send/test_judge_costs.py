"""Tests that a broken judge costs little, and that batches buy each verdict once and leave budget for it."""

import pytest
from judges import JUDGE_MODEL, WriterAndJudge, give_verdict, is_for_judge, judge_table, judged_text
from provider import MockAnswer, MockError, MockProvider
from workspace import PRICES, prompt_rows

PROSE = MockAnswer("It reads well.")
BOTH_PRICES = PRICES | {JUDGE_MODEL: {"input": 2.0, "output": 10.0}}


@pytest.mark.parametrize(("reply", "advice"), [(PROSE, "JSON"), (MockAnswer('{"reason": "', "length"), "max_tokens")])
def test_a_judge_without_a_usable_verdict_stops_every_run_after_a_few(ws, provider, reply, advice, maybe_lose_journal):
    models = WriterAndJudge(provider)
    models.judge = lambda request: reply
    ws.job(prompt_rows(18), judge=judge_table(), limits={"concurrency": 1})
    for _ in range(6):
        models.judged.clear()
        summary = ws.run()
        assert summary.stopped == "all_failing" and len(models.judged) <= 12
        assert "no usable verdict" in summary.stop_message and advice in summary.stop_message
        maybe_lose_journal()
    models.judge = give_verdict
    assert ws.run().ok == 18 == len(models.written)


def test_rows_that_always_get_prose_keep_no_other_row_from_its_verdict(ws, provider):
    models = WriterAndJudge(provider)
    models.judge = lambda request: MockError(400)
    ws.job(prompt_rows(12), judge=judge_table(), limits={"concurrency": 1})
    ws.run()
    models.judge = lambda request: PROSE if int(judged_text(request).split()[1]) < 7 else give_verdict(request)
    ws.input(prompt_rows(13))
    summary = ws.run()
    assert (summary.stopped, summary.ok, summary.errors) == (None, 6, {"judge_error": 7})


def test_after_a_batch_of_unusable_verdicts_only_a_few_are_tried(ws, batches, maybe_lose_journal):
    models = WriterAndJudge(batches)
    models.judge = lambda request: PROSE
    ws.batch_job(prompt_rows(30), judge=judge_table())
    for _ in range(2):
        summary = ws.run()
        assert (summary.stopped, summary.errors) == ("all_failing", {"judge_error": 30})
        maybe_lose_journal()
    models.judge = give_verdict
    assert ws.run().ok == 30 and batches.sizes == [30, 30, 5, 5, 25]


def test_runs_that_do_not_wait_try_no_more_verdicts_while_a_batch_has_some(ws, batches):
    WriterAndJudge(batches).judge = lambda request: PROSE
    ws.batch_job(prompt_rows(12), judge=judge_table())
    ws.run()
    batches.keeps_batches_open = True
    assert [ws.run(wait=0).stopped for _ in range(2)] == ["batch"] * 2 and batches.sizes == [12, 12, 5]


@pytest.mark.parametrize("has_own_address", [False, True])
def test_a_batch_leaves_budget_for_the_verdicts_on_its_answers(ws, batches, has_own_address):
    models = WriterAndJudge(batches)
    batches.script = lambda request: (
        models(request) if is_for_judge(request) else MockAnswer(models(request).text + " leaf" * 30)
    )
    other = MockProvider()
    other.script = models
    table = judge_table(params={"max_tokens": 30}) | ({"base_url": other.url} if has_own_address else {})
    ws.batch_job(prompt_rows(40), {"token_budget": 6000}, judge=table, prices=BOTH_PRICES)
    try:
        summary = ws.run()
    finally:
        other.stop()
    assert summary.stopped == "budget" and 0 < summary.ok == len(models.written)


@pytest.mark.parametrize("failures", [0, 1])
def test_equal_texts_in_a_batch_share_one_verdict(ws, batches, failures):
    asked = []

    def reply(request):
        if not is_for_judge(request):
            return MockAnswer("A fern.")
        asked.append(request)
        return MockError(500) if len(asked) <= failures else give_verdict(request)

    batches.script = reply
    ws.batch_job([{"id": str(n), "prompt": "fern"} for n in range(4)], judge=judge_table())
    assert ws.run().ok == 4 and len(asked) == 1 + failures


def test_a_later_run_shares_the_verdict_in_an_open_batch(ws, batches, maybe_lose_journal):
    batches.script = lambda request: give_verdict(request) if is_for_judge(request) else MockAnswer("A fern.")
    batches.keeps_batches_open = True
    ws.batch_job([{"id": str(n), "prompt": "fern"} for n in range(3)], {"wait": 0}, judge=judge_table())
    for _ in range(2):
        ws.run()
        maybe_lose_journal()
        ws.run()
        batches.process_batches(ending="completed")
    assert ws.run().ok == 3 and batches.sizes == [3, 1]
