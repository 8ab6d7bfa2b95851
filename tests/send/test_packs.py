"""Tests how live rows are gathered into packs, and what happens to them when a pack fails."""

import threading
from collections import Counter

import pytest
from judges import give_verdict, is_for_judge, judge_table
from packed import list_items, list_row_prompts, with_packs
from provider import MockAnswer, MockError, MockProvider, default_answer
from workspace import PRICES, prompt_rows, wait_for

from bulkgen.state.database import open_to_read

ONE_AT_A_TIME = {"concurrency": 1}


@pytest.fixture(autouse=True)
def _answer_packs(provider):
    provider.script = with_packs()


@pytest.fixture
def other():
    server = MockProvider()
    server.script = with_packs()
    yield server
    server.stop()


def list_sizes(provider):
    return [len(list_row_prompts(request)) for request in provider.requests]


def count_prompts(requests):
    return Counter(prompt for request in requests for prompt in list_row_prompts(request))


def has_right_answers(ws):
    return all(content == default_answer(prompt) for content, prompt in ws.columns("content", "prompt"))


def reply_to(prompt, reply):
    return with_packs(lambda request: reply if request.prompt == prompt else None)


# Making packs


def test_packs_are_full_when_like_rows_are_interleaved(ws, provider):
    ws.job([row | {"system": f"Style {n % 3}"} for n, row in enumerate(prompt_rows(31))], pack=5)
    assert ws.run().requests == 7
    assert sorted(list_sizes(provider)) == [1] + [5] * 6 and has_right_answers(ws)


def test_only_so_many_rows_wait_for_like_rows(ws, provider, monkeypatch):
    monkeypatch.setattr("bulkgen.send.packing.MAX_HELD_ROWS", 8)
    ws.job([row | {"system": f"Style {n % 4}"} for n, row in enumerate(prompt_rows(40))], pack=10)
    ws.run()
    assert 1 < max(list_sizes(provider)) < 10 and has_right_answers(ws)


@pytest.mark.parametrize("has_ids", [True, False])
def test_samples_of_a_row_go_apart_even_if_their_prompts_differ(ws, provider, has_ids):
    rows = [{"name": f"fern{n}"} | ({"id": f"a/{n}"} if has_ids else {}) for n in range(4)]
    ws.job(rows, pack=20, samples=2, each={"lang": ["fr", "de"]}, prompt="{{ name }} {{ lang }} {{ sample }}")
    ws.run()
    samples = [{prompt[-1] for prompt in list_row_prompts(request)} for request in provider.requests]
    assert sorted(map(sorted, samples)) == [["1"], ["2"]]


def test_a_step_keeps_the_samples_of_an_earlier_step_apart(ws, provider):
    steps = {
        "draft": {"prompt": "{{ name }} {{ sample }}", "samples": 2},
        "polish": {"prompt": "{{ lang }} {{ draft }}", "each": {"lang": ["fr", "de"]}},
    }
    ws.job([{"name": f"fern{n}"} for n in range(3)], pack=20, steps=steps)
    assert ws.run().ok == 12 and list_sizes(provider) == [3, 3, 6, 6]
    assert all(len({prompt[-1] for prompt in list_row_prompts(request)}) == 1 for request in provider.requests)


def test_rows_that_share_a_request_take_one_place_and_are_each_checked(ws, provider):
    provider.script = with_packs(lambda request: MockAnswer("Plain") if len(request.messages) > 1 else None)
    rows = [{"id": n, "prompt": f"topic {n % 4}", "banned": "About" if n == 6 else "nothing"} for n in range(12)]
    ws.job(rows, pack=10, dedupe=True, checks={"forbid": ["{{ banned }}"]})
    assert ws.run().ok == 12 and list_sizes(provider) == [4, 1]
    assert [n for n, content in enumerate(ws.column("content")) if content == "Plain"] == [6]


def test_verdicts_go_alone(ws, provider):
    provider.script = with_packs(lambda request: give_verdict(request) if is_for_judge(request) else None)
    ws.job(prompt_rows(6), pack=6, judge=judge_table())
    assert (ws.run().ok, list_sizes(provider)) == (6, [6] + [1] * 6)


def test_only_a_row_that_fails_alone_goes_to_the_second_model(ws, provider):
    def script(request):
        is_refused = request.prompt == "topic 2" and request.body["model"] != "Expert"
        return MockAnswer("", "content_filter") if is_refused else None

    provider.script = with_packs(script)
    ws.job(prompt_rows(8), pack=8, escalate={"model": "Expert", "when": "row.id in ('q5', 'q6')"})
    assert ws.run().ok == 8
    escalations = [list_row_prompts(request) for request in provider.requests if request.body["model"] == "Expert"]
    assert sorted(escalations) == [["topic 2"], ["topic 5"], ["topic 6"]]


def test_a_retry_with_another_prompt_stores_each_rows_own(ws, provider):
    ws.job([{"id": n, "name": f"fern{n}"} for n in range(3)], pack=5, prompt="Describe {{ name }}")
    ws.run()
    ws.retry(ids=["0", "1"], prompt="Praise {{ name }}")
    assert list_row_prompts(provider.requests[-1]) == ["Praise fern0", "Praise fern1"]
    with open_to_read(ws.folder / "out.parquet.journal", print) as journal:
        assert [journal.attempt(number).other_prompt.user for number in (4, 5)] == ["Praise fern0", "Praise fern1"]


# Failures


@pytest.mark.parametrize(
    "reply, code",
    [
        (MockError(400, "bad_row"), "bad_row"),
        (MockError(403, "forbidden_words"), "forbidden_words"),
        (MockError(500, "crashed"), "crashed"),
        (MockAnswer("Half of", "length"), "truncated"),
        (MockAnswer("", "content_filter"), "refused"),
        (MockAnswer(""), "empty"),
    ],
)
def test_a_bad_row_fails_only_after_it_has_gone_alone(ws, provider, reply, code):
    provider.script = reply_to("topic 5", reply)
    ws.job(prompt_rows(12), pack=12, limits={"attempts": 2})
    summary = ws.run()
    assert (summary.ok, summary.errors, summary.stopped) == (11, {code: 1}, None)
    assert ["topic 5"] in map(list_row_prompts, provider.requests) and "pack" not in ws.warnings


def test_a_row_that_ran_out_of_attempts_does_not_hold_up_a_pack_in_the_next_run(ws, provider):
    provider.script = reply_to("topic 0", MockError(500))
    ws.job(prompt_rows(2), pack=5, limits={"attempts": 1})
    ws.run()
    provider.requests.clear()
    ws.input(prompt_rows(6))
    assert ws.run().ok == 5 and sorted(list_sizes(provider)) == [1, 4]


def test_a_bad_row_in_every_pack_is_not_taken_for_an_outage(ws, provider):
    provider.script = with_packs(lambda request: MockError(500) if request.prompt.endswith("7") else None)
    ws.job(prompt_rows(200), pack=10, limits={"attempts": 2})
    summary = ws.run()
    assert (summary.ok, summary.stopped) == (180, None)


def test_a_pack_that_times_out_is_split_and_not_bought_again(ws, provider):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate) if request.number == 1 else with_packs()(request)
    ws.job(prompt_rows(4), pack=4, limits={"timeout": 0.5})
    ws.cli("run", "job.toml")
    gate.set()
    assert has_right_answers(ws) and list_sizes(provider).count(4) == 1


def test_the_run_after_a_refused_key_starts_with_full_packs(ws, provider):
    provider.script = lambda request: MockError(401)
    ws.job(prompt_rows(20), pack=10)
    ws.run()
    provider.script = with_packs()
    assert ws.run().requests == 2 and has_right_answers(ws)


def test_an_outage_does_not_split_packs(ws, provider):
    provider.script = lambda request: MockError(503) if request.number <= 12 else with_packs()(request)
    ws.job(prompt_rows(200), pack=10)
    assert ws.run().ok == 200 and "pack" not in ws.warnings
    assert list_sizes(provider).count(1) <= 12 and len(provider.requests) <= 12 + 20 + 12


@pytest.mark.parametrize(
    "error, reason, max_requests",
    [
        (MockError(401), "auth", 8),
        (MockError(404, None, "No such model."), "model", 8),
        (MockError(403), "auth", 200),
        (MockError(400, "bad_param"), "all_failing", 200),
    ],
)
def test_a_broken_job_still_stops_early(ws, provider, error, reason, max_requests):
    provider.script = lambda request: error
    ws.job(prompt_rows(2000), pack=20)
    summary = ws.run()
    assert summary.stopped == reason and summary.failed < 30 and len(provider.requests) <= max_requests


def test_a_broken_check_stops_the_run_before_whole_packs_are_repaired(ws, provider):
    ws.job(prompt_rows(1000), pack=100, checks={"forbid": ["About"]})
    assert ws.run().stopped == "all_failing" and len(provider.requests) < 100


def test_a_model_that_cannot_answer_packs_soon_gets_rows_alone(ws, provider):
    provider.script = lambda request: MockAnswer("Here you are.") if list_items(request) else None
    ws.job(prompt_rows(300), pack=8, limits=ONE_AT_A_TIME)
    ws.run()
    assert has_right_answers(ws) and ws.warnings.count("Most packs") == 1 and len(provider.requests) < 330


def test_the_size_recovers_after_a_bad_stretch_of_the_input(ws, provider):
    provider.script = with_packs(lambda request: MockError(400, "bad") if request.prompt.startswith("bad") else None)
    stretch = [{"id": f"s{n}", "prompt": f"{'good' if n % 2 else 'bad'} {n}"} for n in range(40)]
    ws.job(stretch + prompt_rows(400), pack=4, limits=ONE_AT_A_TIME)
    assert ws.run().failed == 20 and "Most packs" in ws.warnings
    assert Counter(list_sizes(provider)[-30:]).most_common(1)[0][0] == 4


def test_a_provider_that_refuses_the_packs_schema_is_told_it_as_text(ws, provider):
    refusal = MockError(400, message="Unknown field: response_format")
    provider.script = lambda request: refusal if "response_format" in request.body else with_packs()(request)
    ws.job(prompt_rows(20), provider="openai", pack=5, limits=ONE_AT_A_TIME)
    assert ws.run().ok == 20 and set(list_sizes(provider)) == {5}


def test_a_pack_is_split_until_it_fits_tpm(ws, provider):
    ws.job([{"prompt": f"{n} " + "long " * 8000} for n in range(2)], pack=2, limits={"tpm": 15_000, "deadline": 5})
    assert ws.run().failed == 0 and set(list_sizes(provider)) == {1}


@pytest.mark.parametrize("error", [MockError(402), MockError(403), MockError(413), MockError(503)])
def test_a_pack_moves_whole_to_another_endpoint(ws, provider, other, error):
    provider.script = lambda request: error
    ws.job(prompt_rows(100), pack=10, endpoints=[{"name": "a"}, {"name": "b", "base_url": other.url}])
    summary = ws.run()
    assert has_right_answers(ws) and list_sizes(other) == [10] * 10
    assert [endpoint["requests"] for endpoint in summary.endpoints] == [len(provider.requests), 10]


def test_a_pack_from_a_fallback_model_is_kept_but_not_used(ws, provider):
    provider.script = with_packs(lambda request: MockAnswer(headers={"x-syntic-model-downgraded": "1"}))
    ws.job(prompt_rows(4), pack=4)
    assert (ws.run().stopped, ws.column("content")) == ("model", [None] * 4)
    assert ws.run(allow_fallback=True).requests == 0 and has_right_answers(ws)


def test_failed_packs_do_not_count_toward_giving_up_on_a_billed_row(ws, provider):
    provider.script = lambda request: (
        MockAnswer("") if "topic 0" in list_row_prompts(request) else with_packs()(request)
    )
    ws.job(prompt_rows(16), pack=16, limits={"attempts": 1})
    ws.run()
    assert [ws.run().requests for _ in range(3)] == [1, 1, 0]


# Money and counts


@pytest.mark.parametrize("usage", [{}, {"cost": 0.007}])
def test_every_total_counts_calls_and_adds_up(ws, provider, usage):
    provider.script = with_packs(lambda request: MockAnswer(usage=usage))
    ws.job(prompt_rows(15), pack=7, prices=PRICES)
    summary = ws.run()
    ledger = ws.ledger()
    assert sorted(line["pack_size"] for line in ledger) == [1] + [7] * 14
    assert summary.requests == 3
    assert sum(line["cost_usd"] for line in ledger) == pytest.approx(summary.cost_usd)
    assert sum(ws.column("prompt_tokens")) == summary.prompt_tokens
    (spend,) = ws.open_job().status(by=["run"]).spend
    assert (spend["requests"], spend["cost_usd"]) == (3, pytest.approx(summary.cost_usd))
    assert "3 answered" in ws.open_job().report().read_text()
    ws.lose_journal()
    assert (ws.run().requests, ws.status().requests) == (0, 3)


def test_a_budget_that_cannot_cover_a_whole_pack_buys_smaller_ones(ws, provider):
    ws.job(prompt_rows(200), pack=100, params={"max_tokens": 20}, limits={"token_budget": 3000})
    summary = ws.run()
    assert summary.stopped == "budget" and 20 < summary.ok < 200 and summary.failed == 0
    assert sum(request.usage["total_tokens"] for request in provider.requests) <= 3000


def test_a_row_that_no_budget_covers_does_not_keep_back_its_pack(ws, provider):
    rows = [{"id": "large", "prompt": "x" * 30_000}, *prompt_rows(7)]
    ws.job(rows, pack=8, params={"max_tokens": 10}, limits={"token_budget": 9000})
    assert ws.run().ok == 7 and ws.column("status")[0] == "pending"


def test_a_pack_that_the_budget_cut_off_keeps_its_whole_items(ws, provider):
    def script(request):
        cut = MockAnswer("", "length", usage={"completion_tokens": request.body["max_tokens"]})
        return cut if request.prompt == "topic 3" else None

    provider.script = with_packs(script)
    ws.job(prompt_rows(6), pack=6, limits={"token_budget": 5000})
    summary = ws.run()
    assert (summary.ok, summary.failed, summary.stopped) == (3, 0, "budget")


def test_each_step_counts_rows_toward_its_limit(ws, provider):
    steps = {"draft": {"prompt": "{{ name }}"}, "polish": {"prompt": "{{ draft }}"}}
    ws.job([{"name": f"fern{n}"} for n in range(12)], pack=5, steps=steps)
    summary = ws.run(limit=7)
    assert (summary.ok, sorted(list_sizes(provider))) == (7, [2, 2, 5, 5])


# Kills


@pytest.mark.parametrize("first_reply", [None, MockError(400, "bad_row"), MockAnswer("Not a list.")])
def test_a_kill_loses_only_the_pack_in_flight_and_fails_no_row(ws, provider, first_reply):
    gate = threading.Event()

    def script(request):
        if request.number == 1 and first_reply:
            return first_reply
        return with_packs(lambda alone: MockAnswer(gate=gate if request.number == 3 else None))(request)

    provider.script = script
    ws.job(prompt_rows(24), provider="synaps", pack=6, prices=PRICES, limits={"concurrency": 1, "attempts": 1})
    process = ws.start("run", "job.toml")
    wait_for(lambda: len(provider.requests) == 3)
    process.kill()
    process.wait()
    gate.set()
    assert ws.status().requests == 3

    assert ws.run().ok == 24 and has_right_answers(ws)
    lost = provider.requests[2]
    used = [request for request in provider.requests[bool(first_reply) :] if request is not lost]
    assert set(count_prompts(used).values()) == {1}
    interrupted = [line for line in ws.ledger() if line["error_code"] == "interrupted"]
    assert len(interrupted) == len(list_items(lost)) and all(line["cost_usd"] for line in interrupted)


def test_rows_of_a_failed_pack_stay_pending_if_the_run_stops(ws, provider, maybe_lose_journal):
    provider.script = lambda request: MockAnswer("", "content_filter") if request.number == 1 else MockError(402)
    ws.job(prompt_rows(8), pack=8)
    assert ws.run().pending == 8
    maybe_lose_journal()
    provider.script = with_packs()
    assert ws.run().ok == 8 and has_right_answers(ws)
