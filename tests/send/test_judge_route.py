"""Tests where the judge's requests go, what they cost, and what a run does when the judge fails."""

import json
from itertools import pairwise

import pytest
from provider import API_KEY, MockAnswer, MockError, MockProvider, make_tool_call
from workspace import MODEL, PRICES, prompt_rows

import bulkgen
from bulkgen.send import routes

READER = "Amara Quick"
BOTH_PRICES = PRICES | {READER: {"input": 1.0, "output": 4.0}}
TOOL = 'def stock() -> int:\n    "How many."\n    return 3\n'


@pytest.fixture
def other():
    server = MockProvider()
    server.script = give_verdict
    yield server
    server.stop()


def judge(**keys):
    return {"criteria": "It is sober.", "model": READER} | keys


def is_verdict(request):
    return "It is sober." in json.dumps(request.body)


def give_verdict(request):
    return MockAnswer(json.dumps({"reason": "Read.", "pass": "magic" not in request.prompt}))


def write_and_judge(judge_script=give_verdict, boastful=()):
    """Return a script for a server with both models. The first answer to a boastful prompt fails the judge."""

    def script(request):
        if is_verdict(request):
            return judge_script(request)
        return MockAnswer("It is magic.") if request.prompt in boastful and request.occurrence == 1 else None

    return script


def verdicts(server):
    return [request for request in server.requests if is_verdict(request)]


def answers(server):
    return [request for request in server.requests if not is_verdict(request)]


def test_the_judge_gets_its_own_params_and_none_of_the_job_s(ws, provider):
    provider.script = lambda request: give_verdict(request) if is_verdict(request) else MockAnswer('{"n": 1}')
    ws.write("schema.json", '{"type": "object", "required": ["n"]}')
    ws.write("shop.py", TOOL)
    keys = {"schema": "schema.json", "tools": ["shop.py:stock"], "params": {"seed": 3, "max_tokens": 9}}
    ws.job(prompt_rows(1), provider="openai", judge=judge(params={"temperature": 0}), **keys)
    assert ws.run().ok == 1
    (request,) = verdicts(provider)
    assert request.body.keys() == {"model", "messages", "stream", "temperature", "response_format"}
    assert request.body["response_format"]["json_schema"]["schema"]["required"] == ["reason", "pass"]


def test_a_judge_at_another_server_is_priced_and_recorded_as_its_own(ws, provider, other, monkeypatch):
    monkeypatch.setenv("READER_KEY", "reader-0123456789")
    table = judge(base_url=other.url, api_key_env="READER_KEY")
    ws.job(prompt_rows(3), judge=table, prices=BOTH_PRICES, headers={"X-Team": "shop"})
    summary = ws.run()
    assert (summary.ok, summary.requests, len(provider.requests), set(ws.column("model"))) == (3, 6, 3, {MODEL})
    assert {(each.headers["authorization"], each.headers.get("x-team")) for each in other.requests} == {
        ("Bearer reader-0123456789", None)
    }
    lines = [line for line in ws.ledger() if line["purpose"] == "judge"]
    assert [(line["provider"], line["model"]) for line in lines] == [("custom", READER)] * 3
    assert all(
        line["cost_usd"] == pytest.approx((line["prompt_tokens"] + 4 * line["completion_tokens"]) / 1e6)
        for line in lines
    )


def test_a_missing_key_or_price_is_found_before_anything_is_bought(ws, other):
    ws.job(prompt_rows(1), judge=judge(base_url=other.url, api_key_env="READER_KEY"))
    assert ws.refusal().startswith("[judge]: READER_KEY is not set")
    ws.job(prompt_rows(1), provider="vllm", judge=judge(), prices=PRICES)
    assert f'[prices."{READER}"]' in ws.refusal(budget=1)


def test_the_ledger_keeps_each_purpose_after_a_prune(ws, provider):
    def script(request):
        if is_verdict(request):
            return give_verdict(request)
        replies = {1: MockAnswer(tool_calls=[make_tool_call("c", "stock", "{}")]), 2: MockAnswer("It is magic.")}
        return replies.get(request.occurrence)

    provider.script = script
    ws.write("shop.py", TOOL)
    ws.job(prompt_rows(1), tools=["shop.py:stock"], judge=judge())
    ws.run()
    ws.prune()
    assert [line["purpose"] for line in ws.ledger()] == ["answer", "tool_turn", "judge", "repair", "judge"]
    assert ws.run().requests == 0


@pytest.mark.parametrize("has_own_address", [False, True])
@pytest.mark.parametrize(
    "fault, reason",
    [
        (MockError(401), "auth"),
        (MockError(402), "credit"),
        (MockError(404, None, "No such model."), "model"),
        (MockError(429, headers={"Retry-After": "9999"}), "quota"),
        (MockError(503), "outage"),
        (MockError(400, "bad_param", "This temperature is too high."), "all_failing"),
        (MockAnswer("Fine by me."), "all_failing"),
    ],
)
def test_a_broken_judge_stops_the_run_early_and_loses_no_answer(ws, provider, other, has_own_address, fault, reason):
    provider.script = write_and_judge(lambda request: fault)
    other.script = lambda request: fault
    table = judge(base_url=other.url) if has_own_address else judge()
    ws.job(prompt_rows(70), judge=table, limits={"patience": 5, "attempts": 2})
    summary = ws.run()
    assert (summary.stopped, summary.ok) == (reason, 0) and summary.stop_message.startswith("[judge]: ")
    assert len(answers(provider)) <= 55

    provider.script = write_and_judge()
    other.script = give_verdict
    assert ws.run().ok == 70 == len(answers(provider))


def test_rows_that_the_judge_always_refuses_do_not_stop_later_runs(ws, provider):
    def refuse_first_rows(request):
        is_early = any(f"topic {n}\n" in request.prompt for n in range(25))
        return MockError(400, "content_filter") if is_early else give_verdict(request)

    provider.script = write_and_judge(refuse_first_rows)
    ws.job(prompt_rows(40), judge=judge(), limits={"concurrency": 1})
    ws.run()
    summary = ws.run()
    assert (summary.stopped, summary.ok, summary.failed, len(answers(provider))) == (None, 15, 25, 40)


def test_answers_do_not_run_far_ahead_of_a_slow_judge(ws, provider, monkeypatch):
    monkeypatch.setattr(routes, "MAX_BACKLOG_ROWS", 5)
    monkeypatch.setattr(routes, "MAX_FAILURES_BEFORE_FIRST_ANSWER", 5)
    provider.script = write_and_judge()
    ws.job(prompt_rows(30), judge=judge(rpm=60), limits={"concurrency": 2})
    assert ws.run().ok == 30
    judged = verdicts(provider)
    assert all(request.number - 2 * count <= 10 for count, request in enumerate(judged, 1))
    assert judged[-1].at - judged[0].at > 27


def test_the_job_s_limits_cover_answers_and_verdicts_together(ws, provider):
    provider.script = write_and_judge()
    ws.job(prompt_rows(10), judge=judge(), limits={"rpm": 60, "concurrency": 1})
    assert ws.run().ok == 10 and provider.peak_in_flight == 1
    assert min(later.at - earlier.at for earlier, later in pairwise(provider.requests)) > 0.5


def test_the_rest_of_a_budget_goes_to_verdicts(ws, provider):
    provider.script = write_and_judge()
    keys = {"prices": BOTH_PRICES, "params": {"max_tokens": 500}, "limits": {"budget": 0.012}}
    ws.job(prompt_rows(60), provider="vllm", judge=judge(params={"max_tokens": 20}), **keys)
    summary = ws.run()
    assert summary.stopped == "budget" and summary.cost_usd <= 0.012
    assert 0 < summary.ok == len(answers(provider))


def test_new_rows_do_not_overtake_a_verdict_that_waits_for_the_budget(ws, provider):
    provider.script = lambda request: give_verdict(request) if is_verdict(request) else MockAnswer(delay_s=0.01)
    keys = {"prices": BOTH_PRICES, "params": {"max_tokens": 100}, "limits": {"token_budget": 4000}}
    ws.job(prompt_rows(60), provider="vllm", judge=judge(), **keys)
    summary = ws.run()
    assert summary.stopped == "budget"
    assert 0 < summary.ok >= len(answers(provider)) - 6


def test_a_verdict_without_max_tokens_reserves_little_of_the_budget(ws, provider):
    provider.script = write_and_judge()
    ws.job(prompt_rows(20), provider="vllm", params={"max_tokens": 100}, limits={"token_budget": 30_000}, judge=judge())
    assert ws.run().ok == 20
    assert max(request.body["max_tokens"] for request in verdicts(provider)[1:]) < 2000


def test_a_workaround_for_the_verdict_s_schema_leaves_the_job_s_schema_alone(ws, provider):
    def script(request):
        if not is_verdict(request):
            return MockAnswer('{"n": 1}')
        return MockError(400, message="Bad schema.") if "response_format" in request.body else give_verdict(request)

    provider.script = script
    ws.write("schema.json", '{"type": "object", "required": ["n"]}')
    ws.job(prompt_rows(30), provider="vllm", schema="schema.json", judge=judge(model=MODEL))
    assert ws.run().ok == 30 and "[judge]: " in ws.warnings
    assert all("response_format" in request.body for request in answers(provider))


def test_a_judge_that_shares_several_endpoints_fails_over_by_itself(ws, provider, other):
    provider.script = write_and_judge(lambda request: MockError(404, None, "No such model."))
    other.script = write_and_judge()
    endpoints = [{"name": "a"}, {"name": "b", "base_url": other.url, "standby": True}]
    ws.job(prompt_rows(30), judge=judge(), endpoints=endpoints)
    summary = ws.run()
    assert (summary.ok, len(answers(provider)), len(verdicts(other))) == (30, 30, 30)
    assert set(ws.column("endpoint")) == {"a"} and "[judge]: Endpoint a" in ws.warnings
    assert [endpoint["retired"] for endpoint in summary.endpoints] == [None, None]


def test_a_failed_line_of_verdicts_goes_in_the_next_batch_until_it_is_out_of_attempts(ws, batches):
    def judge_script(request):
        if "topic 0" in request.prompt or ("topic 1" in request.prompt and request.occurrence == 1):
            return MockError(500)
        return give_verdict(request)

    batches.script = write_and_judge(judge_script)
    ws.batch_job(prompt_rows(3), {"attempts": 3, "budget": 1}, judge=judge(), prices=BOTH_PRICES)
    ws.run()
    assert ws.columns("status", "error_code") == [("failed", "judge_error"), ("ok", None), ("ok", None)]
    assert batches.sizes == [3, 3, 2, 1] and not batches.live
    assert {each.body.get("max_tokens") or each.body["max_completion_tokens"] for each in verdicts(batches)} == {2048}


def test_a_workaround_for_verdicts_in_a_batch_is_remembered(ws, batches):
    def judge_script(request):
        has_schema = request.body.keys() & {"response_format", "output_config"}
        return MockError(400, message="Bad schema.") if has_schema else give_verdict(request)

    batches.script = write_and_judge(judge_script)
    ws.batch_job(prompt_rows(2), judge=judge(model="gpt-5.6"))
    assert ws.run().ok == 2
    ws.input(prompt_rows(3))
    assert ws.run().ok == 3 and batches.sizes == [2, 2, 2, 1, 1]


def test_overdue_verdicts_are_sent_live(ws, batches):
    batches.script = write_and_judge()
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(2), {"due": 60}, judge=judge())
    assert ws.run().ok == 2 and len(verdicts(batches)) == 2 == len(answers(batches))


def test_a_later_run_goes_on_from_a_batch_of_verdicts(ws, batches, maybe_lose_journal):
    batches.script = write_and_judge(boastful={"topic 1"})
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(3), {"wait": 0}, judge=judge())
    for _ in range(4):
        assert ws.run().stopped == "batch"
        maybe_lose_journal()
        batches.process_batches(ending="completed")
    assert ws.run().ok == 3 and batches.sizes == [3, 3, 1, 1]


def test_a_judge_with_its_own_address_is_asked_live_and_repairs_go_in_a_batch(ws, batches, other):
    batches.script = write_and_judge(boastful={"topic 1"})
    ws.batch_job(prompt_rows(3), judge=judge(base_url=other.url))
    assert ws.run().ok == 3
    assert (batches.sizes, len(other.requests)) == ([3, 1], 4) and not batches.live
    assert not any(API_KEY in json.dumps(request.headers) for request in other.requests)


def test_a_cancel_keeps_the_answers_and_needs_no_key_of_the_judge(ws, batches, other, monkeypatch):
    monkeypatch.setenv("READER_KEY", API_KEY)
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(3), {"wait": 0}, judge=judge(base_url=other.url, api_key_env="READER_KEY"))
    ws.run()
    batches.process_batches(ending="completed")
    monkeypatch.delenv("READER_KEY")
    ws.cancel()
    assert not other.requests
    monkeypatch.setenv("READER_KEY", API_KEY)
    assert ws.run().ok == 3 and batches.sizes == [3]


def test_plan_estimates_the_verdicts_apart_from_the_answers(ws, provider):
    provider.script = write_and_judge()
    keys = {"provider": "vllm", "prices": BOTH_PRICES, "limits": {"rpm": 60}}
    ws.job(prompt_rows(10), **keys)
    alone = ws.plan()
    ws.job(judge=judge(), **keys)
    judged = ws.plan()
    assert judged.completion_tokens == alone.completion_tokens + 800 and judged.seconds == 2 * alone.seconds
    assert "verdicts on 10 rows" in judged.basis

    first = ws.run(limit=5)
    rest = ws.plan()
    assert rest.cost_usd == pytest.approx(first.cost_usd, rel=0.02)
    ws.run()

    ws.job(judge=judge(criteria="It is sober. Yes."), **keys)
    again = ws.plan()
    assert again.to_send == 10 and again.cost_usd == pytest.approx(ws.run().cost_usd, rel=0.05)


def test_plan_does_not_leave_an_unpriced_judge_out_of_the_cost(ws):
    ws.job(prompt_rows(2), provider="vllm", prices=PRICES, judge=judge())
    plan = ws.plan()
    assert plan.cost_usd is None and f'add [prices."{READER}"]' in plan.basis


def test_a_comparison_includes_the_judge_in_each_cost(ws, provider):
    provider.script = write_and_judge()
    ws.job(prompt_rows(2), provider="vllm", prices=BOTH_PRICES, judge=judge())
    (candidate, _) = bulkgen.compare(ws.open_job(), 2, page=ws.at("page.html"), model=[MODEL, READER]).candidates
    spent = sum(line["cost_usd"] for line in ws.ledger() if line["run"] == 1)
    assert [candidate.cost_usd, candidate.projected_cost_usd] == pytest.approx([spent, spent])
