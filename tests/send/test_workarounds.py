"""A request that is refused for the form that bulkgen gave it is sent again in another form."""

import json

import pytest
from provider import MockAnswer, MockError, MockProvider
from workspace import prompt_rows

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
VALID = '{"n": 1}'
ONE_AT_A_TIME = {"concurrency": 1}


@pytest.fixture(autouse=True)
def schema_file(ws):
    ws.write("schema.json", json.dumps(SCHEMA))


def enforces_schema(request):
    return "response_format" in request.body or "output_config" in request.body


def refuse_schema(error):
    return lambda request: error if enforces_schema(request) else MockAnswer(VALID)


@pytest.mark.parametrize(
    "error",
    [
        MockError(400, message="Too many states."),
        MockError(400, message="Invalid schema: In context=(), lookaround is not supported."),
        MockError(404, message="No endpoint of this model supports structured outputs."),
        MockError(500, message="Failed to parse the grammar."),
    ],
)
@pytest.mark.parametrize("limits", [{}, {"token_budget": 50_000}])
def test_a_refused_schema_goes_in_the_system_message_for_the_rest_of_the_run(ws, provider, error, limits):
    provider.script = refuse_schema(error)
    ws.job(prompt_rows(6), provider="openai", schema="schema.json", limits=ONE_AT_A_TIME | {"attempts": 1} | limits)
    assert ws.run().ok == 6
    # The second row is encoded before the first has its answer.
    assert sum(map(enforces_schema, provider.requests)) <= 2
    assert all('"integer"' in request.messages[0]["content"] for request in provider.requests if request.usage)
    assert ws.warnings.count("refused to enforce the schema") == 1


def test_a_row_that_is_refused_in_any_form_fails_and_changes_nothing_for_others(ws, provider):
    provider.script = lambda request: MockAnswer(VALID) if request.prompt == "topic 1" else MockError(400)
    ws.job(prompt_rows(3), provider="openai", schema="schema.json", limits=ONE_AT_A_TIME)
    ws.run()
    assert ws.column("status") == ["failed", "ok", "failed"]
    assert provider.requests_by_prompt == {"topic 0": 2, "topic 1": 1, "topic 2": 1}
    assert [request.prompt for request in provider.requests if not enforces_schema(request)] == ["topic 0"]
    assert not ws.warnings


def test_only_the_endpoint_that_refuses_a_schema_goes_without_it(ws, provider):
    other = MockProvider()
    other.script = lambda request: MockAnswer(VALID)
    provider.script = refuse_schema(MockError(400))
    endpoints = [{"name": "old", "base_url": provider.url}, {"name": "new", "base_url": other.url}]
    ws.job(prompt_rows(20), provider="vllm", schema="schema.json", base_url=None, endpoints=endpoints)
    try:
        assert ws.run().ok == 20
    finally:
        other.stop()
    assert other.requests
    assert all(map(enforces_schema, other.requests))


def test_a_row_that_is_refused_in_a_batch_is_sent_once_more_even_across_runs(ws, batches):
    def script(request):
        return MockError(400) if enforces_schema(request) or request.prompt == "topic 0" else MockAnswer(VALID)

    batches.script = script
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(3), schema="schema.json", limits={"wait": 0})
    for _ in range(4):
        ws.run()
        batches.process_batches(ending="completed")
    assert ws.column("status") == ["failed", "ok", "ok"]
    assert batches.sizes == [3, 3]


@pytest.mark.parametrize(("change", "sizes"), [(None, [1]), ("journal", [1]), ("schema", [3, 3]), ("time", [1, 1])])
def test_later_batches_start_with_a_workaround_that_an_earlier_run_proved(ws, batches, monkeypatch, change, sizes):
    def run_until_answered(rows):
        ws.batch_job(prompt_rows(rows), schema="schema.json", limits={"wait": 0})
        while ws.run().stopped == "batch":
            batches.process_batches(ending="completed")
        assert ws.column("status") == ["ok"] * rows

    batches.script = refuse_schema(MockError(400))
    batches.keeps_batches_open = True
    run_until_answered(2)
    assert ws.warnings.count("refused to enforce the schema") == 1
    if change == "journal":
        ws.lose_journal()
    elif change == "schema":
        ws.write("schema.json", json.dumps(SCHEMA | {"title": "Count"}))
    elif change == "time":
        monkeypatch.setattr("bulkgen.send.workarounds.WORKAROUND_LIFETIME_S", -60)
    run_until_answered(3)
    assert batches.sizes == [2, 2, *sizes]


@pytest.mark.parametrize(
    ("field", "keys"),
    [
        ("stream_options", {"provider": "vllm", "stream": True}),
        ("prompt_cache_options", {"provider": "openai", "model": "gpt-7"}),
    ],
)
def test_a_field_that_bulkgen_added_is_left_out_once_it_is_refused(ws, provider, field, keys):
    provider.script = lambda request: MockError(400, message=f"Unknown: {field}") if field in request.body else None
    ws.job(prompt_rows(6), limits=ONE_AT_A_TIME, **keys)
    assert ws.run().ok == 6
    assert len(provider.requests) <= 8


@pytest.mark.parametrize(("params", "efforts"), [({}, [None, "none"]), ({"reasoning_effort": "low"}, ["low"])])
def test_a_deployment_that_refuses_tools_with_reasoning_gets_none_unless_the_job_sets_it(ws, provider, params, efforts):
    refusal = MockError(400, message="Tools are not supported with reasoning_effort.")
    provider.script = lambda request: None if request.body.get("reasoning_effort") == "none" else refusal
    tools = [{"type": "function", "function": {"name": "report"}}]
    ws.job(prompt_rows(1), provider="azure", params=params | {"tools": tools})
    ws.run()
    assert [request.body.get("reasoning_effort") for request in provider.requests] == efforts


@pytest.mark.parametrize("batches", ["openai"], indirect=True)
def test_a_batch_gets_one_workaround_after_another_and_the_next_run_keeps_both(ws, batches):
    def script(request):
        if "prompt_cache_options" in request.body:
            return MockError(400, message="Unknown: prompt_cache_options")
        return MockError(400) if enforces_schema(request) else MockAnswer(VALID)

    batches.script = script
    for rows in (2, 3):
        ws.batch_job(prompt_rows(rows), model="gpt-7", schema="schema.json")
        assert ws.run().ok == rows
    assert batches.sizes == [2, 2, 2, 1]


@pytest.mark.parametrize("batches", ["openai"], indirect=True)
def test_a_batch_deployment_that_refuses_tools_with_reasoning_gets_none(ws, batches):
    refusal = MockError(400, message="Tools are not supported with reasoning_effort.")
    batches.script = lambda request: None if request.body.get("reasoning_effort") == "none" else refusal
    ws.batch_job(prompt_rows(2), provider="azure", params={"tools": [{"type": "function", "function": {"name": "a"}}]})
    assert ws.run().ok == 2
    assert batches.sizes == [2, 2]


@pytest.mark.parametrize("batches", ["openai"], indirect=True)
@pytest.mark.parametrize("names_lines", [True, False])
@pytest.mark.parametrize("is_schema_the_cause", [True, False])
@pytest.mark.parametrize("limits", [{}, {"wait": 0}])
def test_a_batch_that_fails_validation_as_a_whole_is_sent_once_more(
    ws, batches, names_lines, is_schema_the_cause, limits
):
    def validate(bodies):
        if is_schema_the_cause and "response_format" not in bodies[0]:
            return []
        lines = range(1, len(bodies) + 1) if names_lines else [None]
        return [{"code": "invalid_request", "message": "Invalid schema.", "line": line} for line in lines]

    batches.validate = validate
    batches.script = lambda request: MockAnswer(VALID)
    ws.batch_job(prompt_rows(10), limits, schema="schema.json")
    for _ in range(4):
        if (summary := ws.run()).stopped != "batch":
            break
    expected = (None, 10, 0) if is_schema_the_cause else ("endpoint", 0, 10)
    assert (summary.stopped, summary.ok, summary.pending) == expected
    assert len(batches.batches) == 2
