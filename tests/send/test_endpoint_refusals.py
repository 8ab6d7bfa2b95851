"""What one of several endpoints refuses or leaves empty is tried at the others, and a stored reply keeps its origin."""

import pytest
from provider import MockAnswer, MockError, MockProvider, json_response
from workspace import prompt_rows

REFUSALS = {
    "bad request": MockError(400, "unsupported_value"),
    "too large": MockError(413),
    "filtered": MockAnswer("", "content_filter"),
    "empty": MockAnswer(""),
}
JOB_CODE = """
def stock():
    return 3

def check(row, answer):
    return "Do not shout." if "!" in answer else None
"""


@pytest.fixture
def servers(provider):
    others = [MockProvider(), MockProvider()]
    yield [provider, *others]
    for server in others:
        server.stop()


def write_job(ws, servers, rows, standby=None, **keys):
    endpoints = [{"base_url": server.url, "standby": server is standby} for server in servers]
    ws.job(prompt_rows(rows), endpoints=endpoints, **keys)


def refuse(server, reply, prompt=None):
    server.script = lambda request: reply if prompt in (None, request.prompt) else None


@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
@pytest.mark.parametrize("is_standby", [False, True])
def test_an_endpoint_that_refuses_everything_fails_no_row_and_is_avoided(ws, servers, refusal, is_standby):
    bad, good, _ = servers
    refuse(bad, refusal)
    write_job(ws, [bad, good], 150, standby=good if is_standby else None, limits={"attempts": 1})
    summary = ws.run()
    assert (summary.ok, summary.exit_code, len(good.requests)) == (150, 0, 150)
    assert len(bad.requests) < 50
    assert "Endpoint 1 " in ws.warnings


def test_an_avoided_endpoint_is_used_again_once_it_answers(ws, servers):
    main, spare, _ = servers
    main.script = lambda request: MockError(400) if request.number <= 9 else None
    write_job(ws, [main, spare], 80, standby=spare, limits={"concurrency": 1})
    assert ws.run().ok == 80
    assert set(ws.column("endpoint")[-20:]) == {"1"}
    assert "Endpoint" not in ws.warnings


@pytest.mark.parametrize("refusal", [*REFUSALS.values(), MockError(403)], ids=[*REFUSALS, "ambiguous"])
def test_only_the_refused_row_goes_to_a_standby(ws, servers, refusal):
    main, spare, _ = servers
    refuse(main, refusal, "topic 3")
    write_job(ws, [main, spare], 30, standby=spare)
    assert ws.run().ok == 30
    assert [request.prompt for request in spare.requests] == ["topic 3"]


@pytest.mark.parametrize(
    "reply, requests", [(MockError(400), 3), (REFUSALS["filtered"], 2), (MockAnswer("Cut", "length"), 1)]
)
def test_a_row_that_fails_everywhere_is_billed_at_most_twice_and_is_not_sent_again(ws, servers, reply, requests):
    for server in servers:
        refuse(server, reply, "topic 3")
    write_job(ws, servers, 12)
    assert ws.run().failed == 1
    assert sum(server.requests_by_prompt["topic 3"] for server in servers) == requests
    assert ws.run().requests == 0


@pytest.mark.parametrize("outage", [MockError(402), MockError(503)])
def test_a_refusal_is_not_final_while_another_endpoint_is_unavailable(ws, servers, outage):
    small, large, _ = servers
    refuse(small, MockError(400, "too_long"), "topic 25")
    refuse(large, outage)
    write_job(ws, [small, large], 40, limits={"patience": 20})
    summary = ws.run()
    assert (summary.ok, summary.failed, summary.stopped) == (39, 1, None)
    refuse(large, None)
    assert ws.run().ok == 40


def test_a_job_that_every_endpoint_refuses_stops(ws, servers):
    for server in servers:
        refuse(server, MockError(400))
    write_job(ws, servers, 300)
    assert ws.run().stopped == "all_failing"
    assert sum(len(server.requests) for server in servers) < 150


@pytest.mark.parametrize("is_reordered", [False, True])
def test_a_stored_reply_is_resumed_with_the_profile_of_the_endpoint_that_gave_it(ws, servers, is_reordered):
    first, second, _ = servers
    message = {"role": "assistant", "content": "Loud!", "reasoning_content": "Be brief."}
    thoughtful = json_response({"choices": [{"message": message, "finish_reason": "stop"}]})
    second.script = lambda request: thoughtful if request.number == 1 else None
    ws.write("job_code.py", JOB_CODE)
    endpoints = [
        {"base_url": first.url, "standby": True},
        {"base_url": second.url, "provider": "deepseek", "api_key_env": "SYNTIC_API_KEY"},
    ]
    ws.job(prompt_rows(1), endpoints=endpoints, tools=["job_code.py:stock"])
    ws.run()
    ws.job(endpoints=[endpoints[0], *endpoints] if is_reordered else endpoints, tools=["job_code.py:stock"])
    assert ws.run(check="job_code.py:check").ok == 1
    assert not first.requests
    assert second.requests[1].messages[-2]["reasoning_content"] == "Be brief."
