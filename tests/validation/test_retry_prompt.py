"""Tests that an answer to the prompt of a `retry` is always validated and judged against that prompt."""

from judges import WriterAndJudge, give_verdict, judge_table
from provider import MockAnswer, MockError

ROWS = [{"id": "a"}]
OTHER_PROMPT = "A wheel with 36 spokes"


def test_a_rule_that_is_added_later_uses_the_retrys_prompt(ws, provider, maybe_lose_journal):
    ws.job([*ROWS, {"id": "b"}], prompt="A wheel with 20 spokes", limits={"repairs": 0})
    provider.script = lambda request: MockAnswer("No figure.")
    ws.run()
    for row_id, spokes in (("a", 36), ("b", 20)):
        provider.script = lambda request, spokes=spokes: MockAnswer(f"It has {spokes} spokes and 2 rims.")
        ws.retry(ids=[row_id], prompt=OTHER_PROMPT, system="All have 2 rims.")
    ws.prune()
    maybe_lose_journal()
    ws.run(checks={"numbers": True})
    assert ws.column("content") == ["It has 36 spokes and 2 rims.", None]


def test_a_batch_that_a_later_run_collects_keeps_its_prompt(ws, batches, maybe_lose_journal):
    ws.batch_job(ROWS, {"repairs": 0}, prompt="A wheel", checks={"numbers": True})
    ws.run()
    batches.keeps_batches_open = True
    ws.retry(ids=["a"], prompt=OTHER_PROMPT, wait=0)
    maybe_lose_journal()
    batches.process_batches(ending="completed")
    ws.run()
    assert ws.column("content") == [f"About {OTHER_PROMPT}"]


def test_a_retry_that_collects_an_ordinary_batch_tests_it_against_the_jobs_prompt(ws, batches, maybe_lose_journal):
    ws.batch_job(ROWS, {"repairs": 0}, prompt="A wheel with 20 spokes", checks={"numbers": True})
    batches.keeps_batches_open = True
    ws.run(wait=0)
    maybe_lose_journal()
    batches.process_batches(ending="completed")
    ws.retry(prompt=OTHER_PROMPT)
    assert ws.column("content") == ["About A wheel with 20 spokes"]


def test_the_judge_sees_the_retrys_prompt_in_later_runs(ws, provider, maybe_lose_journal):
    models = WriterAndJudge(provider)
    ws.job(ROWS, prompt="A wheel", judge=judge_table())
    ws.run()
    models.judge = lambda request: MockError(400)
    ws.retry(ids=["a"], prompt=OTHER_PROMPT)
    models.judge = give_verdict
    for banned in ("magic", "spell"):
        maybe_lose_journal()
        assert ws.run(judge=judge_table(banned)).requests == 1
        assert f"<prompt>\n{OTHER_PROMPT}\n" in provider.requests[-1].prompt
