"""Tests where the second model's requests go, what they cost, and what a run does when that model fails."""

import json
import threading

import pytest
from judges import JUDGE_MODEL, give_verdict, is_for_judge, judge_table
from provider import MockAnswer, MockError, MockProvider, make_tool_call
from workspace import MODEL, PRICES, prompt_rows, wait_for

from bulkgen import JobError

EXPERT = "Expert"
ALL_PRICES = PRICES | {EXPERT: {"input": 20.0, "output": 100.0}, JUDGE_MODEL: {"input": 1.0, "output": 1.0}}
CUT_OFF = MockAnswer("So far", finish_reason="length")
REFUSAL = MockAnswer("", finish_reason="content_filter")
UNSURE = MockAnswer("unsure")
TOO_LONG = MockError(400, "context_length_exceeded", "Too many tokens.")
TOOL = 'def stock() -> int:\n    "How many."\n    return 3\n'
NO_MAGIC = {"forbid": ["magic"]}


class TwoModels:
    """A provider's script. An answer names its model, unless `first` or `second` returns another reply."""

    def __init__(self, provider, first=lambda request: None, second=lambda request: None):
        provider.script = self
        self.first = first
        self.second = second
        self.asked = []
        self.escalated = []

    def __call__(self, request):
        if is_for_judge(request):
            return give_verdict(request)
        if request.body["model"] == EXPERT:
            self.escalated.append(request)
            return self.second(request) or MockAnswer("second")
        self.asked.append(request)
        return self.first(request) or MockAnswer("first")

    @property
    def counts(self):
        return len(self.asked), len(self.escalated)


def for_odd_rows(reply):
    return lambda request: reply if int(topic(request)) % 2 else None


def topic(request):
    return json.dumps(request.messages).split("topic ")[1].split('"')[0]


def escalate(**keys):
    return {"model": EXPERT} | keys


def purposes(ws):
    return [line["purpose"] for line in ws.ledger()]


@pytest.fixture
def other():
    server = MockProvider()
    yield server
    server.stop()


@pytest.mark.parametrize("reply", [CUT_OFF, REFUSAL, TOO_LONG, MockAnswer("magic"), UNSURE])
def test_a_hard_row_goes_to_the_second_model_once(ws, provider, reply):
    models = TwoModels(provider, for_odd_rows(reply))
    ws.job(prompt_rows(4), escalate=escalate(when="content == 'unsure'"), checks=NO_MAGIC, limits={"repairs": 0})
    assert ws.run().escalated == 2
    assert ws.columns("content", "model") == [("first", MODEL), ("second", EXPERT)] * 2
    assert [attempt["met_when"] for attempt in ws.open_job().show("q1").attempts] == [reply == UNSURE, False]
    ws.lose_journal()
    assert (ws.run().escalated, ws.status().escalated, models.counts) == (2, 2, (4, 2))


def test_the_second_model_has_its_own_tool_turns_and_repairs(ws, provider):
    call = MockAnswer(tool_calls=[make_tool_call("c1", "stock", "{}")])
    replies = iter([call, MockAnswer("magic"), MockAnswer("plain")])
    models = TwoModels(provider, lambda request: call, lambda request: next(replies))
    ws.write("shop.py", TOOL)
    table = escalate(params={"max_tokens": 90})
    keys = {"tools": ["shop.py:stock"], "checks": NO_MAGIC, "params": {"max_tokens": 9, "seed": 4}}
    ws.job(prompt_rows(1), provider="openrouter", escalate=table, limits={"turns": 2, "repairs": 1}, **keys)
    assert ws.run().ok == 1
    assert purposes(ws) == ["answer", "tool_turn", "escalation", "tool_turn", "repair"]
    assert models.escalated[0].messages == models.asked[0].messages
    assert {(request.body["max_tokens"], request.body["seed"]) for request in models.escalated} == {(90, 4)}
    assert [attempt["escalated"] for attempt in ws.open_job().show("q0").attempts] == [False] * 2 + [True] * 3


def test_a_second_model_elsewhere_gets_only_its_own_key(ws, provider, other, monkeypatch):
    monkeypatch.setenv("EXPERT_KEY", "expert-0123456789")
    TwoModels(provider, for_odd_rows(CUT_OFF))
    table = escalate(base_url=other.url, api_key_env="EXPERT_KEY")
    ws.job(prompt_rows(2), escalate=table, headers={"X-Shop": "north"})
    assert ws.run().ok == 2
    (request,) = other.requests
    assert request.headers["authorization"] == "Bearer expert-0123456789" and "x-shop" not in request.headers


def test_the_judge_reads_the_second_answer_and_the_second_model_repairs_it(ws, provider):
    replies = iter([MockAnswer("magic too"), MockAnswer("plain")])
    models = TwoModels(provider, lambda request: MockAnswer("magic"), lambda request: next(replies))
    ws.job(prompt_rows(1), escalate=escalate(), judge=judge_table(), limits={"repairs": 1})
    assert ws.run().escalated == 1
    assert (ws.columns("content", "model"), models.counts) == ([("plain", EXPERT)], (2, 2))


def test_a_prompt_that_is_too_long_for_the_judge_does_not_escalate(ws, provider):
    provider.script = lambda request: TOO_LONG if is_for_judge(request) else None
    ws.job(prompt_rows(1), escalate=escalate(), judge=judge_table())
    summary = ws.run()
    assert (summary.errors, summary.requests) == ({"judge_error": 1}, 2)


@pytest.mark.parametrize(
    ("error", "reason"), [(MockError(404, "model_not_found"), "model"), (MockError(400, "bad_param"), "all_failing")]
)
def test_a_broken_second_model_stops_the_run_and_loses_nothing(ws, provider, error, reason):
    models = TwoModels(provider, for_odd_rows(CUT_OFF), lambda request: error)
    ws.job(prompt_rows(130), escalate=escalate())
    summary = ws.run()
    assert summary.stopped == reason and summary.stop_message.startswith("[escalate]: ")
    models.second = lambda request: None
    assert (ws.run().ok, len(models.asked)) == (130, 130)


@pytest.mark.parametrize("reply", [REFUSAL, TOO_LONG])
def test_rows_that_are_too_hard_for_both_models_do_not_stop_the_others(ws, provider, reply):
    TwoModels(provider, for_odd_rows(reply), lambda request: reply)
    ws.job(prompt_rows(110), escalate=escalate())
    summary = ws.run()
    assert (summary.stopped, summary.ok, summary.failed, summary.escalated) == (None, 55, 55, 55)


def test_a_job_that_both_models_always_fail_stops_early(ws, provider):
    models = TwoModels(provider, lambda request: CUT_OFF, lambda request: CUT_OFF)
    ws.job(prompt_rows(300), escalate=escalate())
    assert ws.run().stopped == "all_failing" and len(models.asked) < 100


def test_a_job_whose_rows_all_escalate_finishes_with_a_warning(ws, provider):
    TwoModels(provider, lambda request: TOO_LONG)
    ws.job(prompt_rows(60), escalate=escalate())
    assert ws.run().ok == 60 and "60 of 60 rows went to the second model" in ws.warnings


def test_the_max_tokens_of_a_retry_reaches_the_second_model(ws, provider):
    TwoModels(provider, lambda request: CUT_OFF, lambda request: CUT_OFF if request.body["max_tokens"] < 99 else None)
    ws.job(prompt_rows(1), escalate=escalate(params={"max_tokens": 50}))
    assert ws.run().errors == {"truncated": 1}
    assert ws.retry(max_tokens=500).ok == 1


@pytest.mark.parametrize("reply", [CUT_OFF, UNSURE])
def test_rows_that_share_a_request_share_its_escalation(ws, provider, reply):
    models = TwoModels(provider, lambda request: reply)
    rows = [{"id": name, "prompt": "topic 1"} for name in "abc"]
    ws.job(rows, escalate=escalate(when="content == 'unsure'"), dedupe=True)
    assert (ws.run().escalated, ws.column("content"), models.counts) == (3, ["second"] * 3, (1, 1))


def test_a_budget_needs_the_second_model_s_price_and_covers_it(ws, provider):
    models = TwoModels(provider, lambda request: CUT_OFF)
    ws.job(prompt_rows(30), provider="openai", escalate=escalate(), prices=PRICES, params={"max_tokens": 10})
    assert f'[prices."{EXPERT}"]' in ws.refusal(budget=1)
    ws.job(provider="openai", escalate=escalate(), prices=ALL_PRICES, params={"max_tokens": 10})
    summary = ws.run(budget=0.015)
    assert summary.stopped == "budget" and summary.cost_usd <= 0.015 and summary.ok and not summary.failed
    assert (ws.run().ok, models.counts) == (30, (30, 30))


def test_batches_escalate_in_the_next_round_and_repair_there(ws, batches):
    def second(request):
        return MockAnswer("magic") if len(request.messages) == 1 else None

    TwoModels(batches, for_odd_rows(CUT_OFF), second)
    ws.batch_job(prompt_rows(4), escalate=escalate(), checks=NO_MAGIC)
    assert ws.run().escalated == 2 and ws.column("content") == ["first", "second"] * 2
    assert [len(batch.bodies) for batch in batches.batches.values()] == [4, 2, 2]
    assert purposes(ws) == ["answer"] * 4 + ["escalation"] * 2 + ["repair"] * 2


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_batch_job_asks_a_second_model_with_its_own_address_live(ws, batches, other, is_added_later):
    models = TwoModels(batches, for_odd_rows(CUT_OFF))
    if is_added_later:
        ws.batch_job(prompt_rows(4))
        assert ws.run().failed == 2
    ws.batch_job(prompt_rows(4), escalate=escalate(base_url=other.url))
    assert (ws.run().ok, models.counts, len(other.requests)) == (4, (4, 0), 2)


def test_batches_leave_the_budget_to_live_escalations(ws, batches, other):
    TwoModels(batches, lambda request: CUT_OFF)
    table = escalate(base_url=other.url)
    ws.batch_job(prompt_rows(12), escalate=table, params={"max_tokens": 1000})
    assert ws.run(token_budget=4000).ok == 12


def test_plan_names_the_worst_case_until_it_knows_how_many_rows_escalate(ws, provider):
    TwoModels(provider, for_odd_rows(CUT_OFF), lambda request: CUT_OFF if topic(request) == "1" else None)
    keys = {"provider": "openai", "prices": ALL_PRICES, "params": {"max_tokens": 10}}
    ws.job(prompt_rows(20), **keys)
    alone = ws.plan()
    ws.job(escalate=escalate(), **keys)
    assert ws.plan().cost_usd == alone.cost_usd and "if all did, that would add $" in ws.plan().basis
    ws.run(limit=10)
    plan = ws.plan()
    assert "included for 5 rows" in plan.basis and "50% of 10 earlier rows" in plan.basis
    assert plan.cost_usd == pytest.approx(ws.run().cost_usd, rel=0.1)


def test_plan_prices_rows_that_have_failed_at_the_second_model_alone(ws, provider):
    TwoModels(provider, for_odd_rows(CUT_OFF))
    ws.job(prompt_rows(4), provider="openai", prices=PRICES)
    ws.run()
    ws.job(provider="openai", prices=PRICES, escalate=escalate())
    plan = ws.plan()
    assert (plan.to_send, plan.cost_usd) == (2, None)
    assert "included for 2 rows" in plan.basis and f'[prices."{EXPERT}"]' in plan.basis


def test_steps_count_their_escalated_rows(ws, provider):
    TwoModels(provider, lambda request: CUT_OFF if request.prompt == "topic 1" else None)
    steps = {"draft": {"prompt": "{{ prompt }}", "escalate": escalate()}, "short": {"prompt": "Cut {{ draft }}"}}
    ws.job(prompt_rows(2), steps=steps)
    summary = ws.run()
    assert (summary.ok, summary.escalated, summary.steps["short"].escalated, ws.status().escalated) == (2, 1, 0, 1)


def submit_escalations(ws, batches, **keys):
    """Leave a batch open that has the second model's requests for the odd ones of four rows."""
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(4), {"wait": 0}, escalate=escalate(), **keys)
    ws.run()
    batches.process_batches(ending="completed")
    assert ws.run().stopped == "batch" and batches.sizes == [4, 2]
    batches.keeps_batches_open = False


@pytest.mark.parametrize("table", [escalate(), escalate(model="Other"), None])
def test_escalations_in_an_open_batch_are_collected_whatever_the_table_says(ws, batches, table):
    models = TwoModels(batches, for_odd_rows(CUT_OFF))
    submit_escalations(ws, batches)
    ws.lose_journal()
    ws.batch_job(escalate=table)
    assert (ws.run().ok, ws.column("content"), models.counts) == (4, ["first", "second"] * 2, (4, 2))


@pytest.mark.parametrize("reply", [MockError(500), MockAnswer("magic")])
def test_nothing_more_is_sent_to_a_second_model_that_has_left_the_job(ws, batches, reply):
    models = TwoModels(batches, for_odd_rows(CUT_OFF), lambda request: reply)
    submit_escalations(ws, batches, checks=NO_MAGIC)
    models.first = lambda request: None
    ws.batch_job(checks=NO_MAGIC)
    assert (ws.run().ok, models.counts) == (4, (6, 2)) and len(models.asked[-1].messages) == 1


def test_a_new_second_model_is_asked_about_rows_that_the_old_one_fails_in_a_batch(ws, batches):
    models = TwoModels(batches, for_odd_rows(CUT_OFF), lambda request: CUT_OFF)
    submit_escalations(ws, batches)
    models.first = lambda request: None
    ws.batch_job(escalate=escalate(model="Other"))
    ws.run()
    assert ws.run().ok == 4 and ws.column("model") == [MODEL, "Other"] * 2


def test_a_refused_run_stores_the_second_model_s_failures_as_its_own(ws, batches):
    models = TwoModels(batches, for_odd_rows(CUT_OFF), lambda request: REFUSAL if topic(request) == "1" else CUT_OFF)
    submit_escalations(ws, batches)
    ws.input([])
    with pytest.raises(JobError):
        ws.run()
    ws.input(prompt_rows(4))
    assert (ws.run().failed, models.counts) == (2, (4, 2))


@pytest.mark.parametrize("live_route", [None, "judge", "escalate"])
def test_the_judge_and_the_second_model_take_turns_in_batches(ws, batches, other, live_route):
    def second(request):
        return MockAnswer("magic too") if len(request.messages) == 1 else None

    other.script = TwoModels(batches, for_odd_rows(CUT_OFF), second)
    tables = {"judge": judge_table(), "escalate": escalate()}
    if live_route:
        tables[live_route]["base_url"] = other.url
    ws.batch_job(prompt_rows(4), prices=ALL_PRICES, **tables)
    assert (ws.run(budget=1).requests, ws.column("content")) == (14, ["first", "second"] * 2)
    assert (len(batches.live), len(other.requests)) == (0, {None: 0, "judge": 6, "escalate": 4}[live_route])


def test_an_endpoint_s_own_model_does_not_replace_the_second_in_a_batch(ws, batches):
    models = TwoModels(batches, lambda request: CUT_OFF)
    endpoints = [{"provider": batches.name, "base_url": batches.url, "model": "deployment"}]
    ws.batch_job(prompt_rows(1), endpoints=endpoints, escalate=escalate(provider=batches.name))
    assert (ws.run().ok, models.counts, batches.sizes) == (1, (1, 1), [1, 1])


def test_a_repair_by_the_second_model_continues_after_a_kill(ws, provider):
    gate = threading.Event()

    def second(request):
        return MockAnswer("magic") if len(request.messages) == 1 else MockAnswer("second", gate=gate)

    models = TwoModels(provider, lambda request: CUT_OFF, second)
    ws.job(prompt_rows(1), escalate=escalate(), checks=NO_MAGIC)
    process = ws.start("run", "job.toml")
    wait_for(lambda: models.counts == (1, 2))
    process.kill()
    process.wait()
    gate.set()
    assert (ws.run().escalated, models.counts, len(models.escalated[-1].messages)) == (1, (1, 3), 3)


def test_a_pack_that_is_too_long_is_split_and_only_its_hard_row_escalates(ws, provider):
    def first(request):
        if "topic 3" in request.prompt:
            return TOO_LONG
        if not request.prompt.startswith("{"):
            return None
        items = [{"id": item["id"], "answer": "first"} for item in json.loads(request.prompt)["items"]]
        return MockAnswer(json.dumps({"items": items}))

    models = TwoModels(provider, first)
    ws.job(prompt_rows(8), escalate=escalate(), pack=8)
    assert ws.run().ok == 8 and [request.prompt for request in models.escalated] == ["topic 3"]


def test_a_slow_second_model_does_not_use_up_the_first_one_s_rows(ws, provider, monkeypatch):
    monkeypatch.setattr("bulkgen.send.routes.MAX_BACKLOG_ROWS", 5)
    models = TwoModels(provider, lambda request: CUT_OFF)
    ws.job(prompt_rows(200), escalate=escalate(rpm=1))
    assert ws.run(deadline="3m").stopped == "deadline" and len(models.asked) < 100
