"""Tests what happens when a provider's batch routes refuse a call, or differ from OpenAI's."""

import re
from itertools import count

import pytest
from batches import MockBatchProvider
from provider import MockError, default_answer, json_response
from workspace import prompt_rows

from bulkgen.providers.batch_refusals import BatchRefusal, classify_refusal
from bulkgen.providers.errors import classify_error

only_files = pytest.mark.parametrize("batches", ["openai"], indirect=True)
CREATE = "POST .*batches"
POLL = r"GET .*batch_\d+"
DOWNLOAD = "GET .*(content|results)"
CANCEL = "POST .*cancel"
NOT_FOUND = MockError(404, "not_found")


def refuse(batches, api_call, error, times=float("inf")):
    """Answer the first calls that match with this error."""
    calls = count()
    batches.before = lambda method, path: (
        error if re.fullmatch(api_call, f"{method} {path}") and next(calls) < times else None
    )


def wrap_routes(batches, wrapper):
    """Send each call to `wrapper`, with a function that carries it out and takes another path or query as keywords."""

    def route(method, path, query, data, headers):
        def proceed(path=path, query=query):
            return MockBatchProvider.route(batches, method, path, query, data, headers)

        return wrapper(proceed, f"{method} {path}", query, data)

    batches.route = route


def limit_size(batches, max_bytes, error):
    wrap_routes(batches, lambda proceed, call, query, data: error if len(data) > max_bytes else proceed())


def submit(ws, batches, rows=4, **keys):
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(rows), {"wait": 0}, **keys)
    assert ws.run().stopped == "batch"


def assert_bought_once(ws, batches, rows=4):
    assert ws.column("content") == [default_answer(f"topic {n}") for n in range(rows)]
    assert batches.billed == sorted(f"topic {n}" for n in range(rows))


@pytest.mark.parametrize(
    "code, message, expected",
    [
        ("token_limit_exceeded", "", BatchRefusal.QUEUE_FULL),
        (None, "Failed with token_limit_exceeded.", BatchRefusal.QUEUE_FULL),
        ("maximum_requests_exceeded", "", BatchRefusal.TOO_LARGE),
        (None, "The file size exceeds 100 MB.", BatchRefusal.TOO_LARGE),
        (None, "requests: List should have at most 500 items", BatchRefusal.TOO_LARGE),
        (None, "max_tokens is too large.", None),
        (None, "The total size of your files exceeds the storage quota.", None),
        (None, "Cannot find file file-1.", BatchRefusal.FILE_NOT_READY),
        (None, "The file has not been processed.", BatchRefusal.FILE_NOT_READY),
        (None, "The file is not valid JSONL.", None),
    ],
)
def test_a_refusal_is_recognised_by_its_words(code, message, expected):
    failure = classify_error(400, {"code": code, "message": message}, has_retry_after=False, should_retry=None)
    assert classify_refusal(failure) is expected


@pytest.mark.parametrize("api_call", [POLL, DOWNLOAD])
def test_a_batch_that_is_unknown_for_a_moment_is_neither_a_stop_nor_forgotten(ws, batches, api_call):
    refuse(batches, api_call, NOT_FOUND, 6)
    ws.batch_job(prompt_rows(2))
    assert ws.run().stopped is None
    submit(ws, batches)
    batches.process_batches(ending="completed")
    refuse(batches, api_call, NOT_FOUND, 6)
    assert ws.cancel(forget=True).estimated_requests == 0
    assert_bought_once(ws, batches)


@pytest.mark.parametrize("batches", ["anthropic"], indirect=True)
@pytest.mark.parametrize("api_call", [POLL, DOWNLOAD, "GET .*batches"])
def test_a_lost_batch_that_is_unknown_for_a_moment_is_not_created_again(ws, batches, api_call):
    batches.after = lambda method, path: MockError(502) if method == "POST" else None
    refuse(batches, api_call, NOT_FOUND, 2)
    ws.batch_job(prompt_rows(4))
    ws.run()
    assert batches.sizes == [4]
    assert_bought_once(ws, batches)


@only_files
@pytest.mark.parametrize("error", [NOT_FOUND, MockError(400, None, "There is no such file.")])
def test_an_upload_that_is_unknown_stops_the_run_only_if_it_stays_so(ws, batches, error):
    refuse(batches, CREATE, error)
    ws.batch_job(prompt_rows(4))
    assert ws.run().stopped == "endpoint"
    refuse(batches, CREATE, error, 3)
    assert ws.run().stopped is None and not batches.files
    assert_bought_once(ws, batches)


@only_files
def test_a_batch_that_failed_to_find_its_upload_is_submitted_again_a_few_times(ws, batches):
    problems = [{"code": "invalid_request", "message": "Cannot find file file-1.", "line": None}]
    batches.validate = lambda bodies: problems if len(batches.batches) < 6 else []
    ws.batch_job(prompt_rows(4))
    assert "Cannot find file" in ws.run().stop_message
    assert ws.run().stopped is None
    assert_bought_once(ws, batches)


@only_files
def test_answers_are_collected_when_the_file_of_errors_is_gone(ws, batches):
    submit(ws, batches)
    batches.process_batches(3, "expired")
    del batches.files[next(iter(batches.batches.values())).fields["error_file_id"]]
    batches.keeps_batches_open = False
    ws.run()
    assert_bought_once(ws, batches)


@only_files
def test_a_file_of_answers_that_is_listed_late_is_waited_for(ws, batches):
    polls = count()

    def hide_files(proceed, call, query, data):
        reply = proceed()
        return reply | {"output_file_id": ""} if re.fullmatch(POLL, call) and next(polls) < 8 else reply

    wrap_routes(batches, hide_files)
    ws.batch_job(prompt_rows(4), {"poll": 1})
    ws.run()
    assert_bought_once(ws, batches)


@pytest.mark.parametrize("error", [MockError(413), MockError(400, None, "The file is too big.")])
def test_a_batch_that_is_too_large_is_split_and_its_largest_rows_fail_alone(ws, batches, error):
    limit_size(batches, 3000, error)
    rows = prompt_rows(30)
    rows[5:5] = [{"id": f"long{size}", "prompt": "x" * size} for size in (4000, 9000, 2200)]
    ws.batch_job(rows, {"budget": 1})
    summary = ws.run()
    assert (summary.stopped, summary.ok, summary.errors) == (None, 31, {"invalid_input": 2})
    assert len(batches.billed) == 31 and len(batches.sizes) < 10 and not batches.files


def test_an_endpoint_that_finds_everything_too_large_fails_no_row(ws, batches):
    limit_size(batches, 10, MockError(413))
    ws.batch_job(prompt_rows(4))
    summary = ws.run()
    assert (summary.stopped, summary.pending) == ("endpoint", 4)


@only_files
def test_a_batch_with_too_many_requests_is_split(ws, batches):
    batches.validate = lambda bodies: [{"code": "maximum_requests_exceeded", "line": 4}] * (len(bodies) > 3)
    ws.batch_job(prompt_rows(10))
    assert ws.run().stopped is None
    assert_bought_once(ws, batches, 10)


@pytest.mark.parametrize("status", [400, 403, 409])
@pytest.mark.parametrize("is_feed_broken", [False, True])
def test_a_refused_cancel_is_reported_and_the_other_batches_are_collected(ws, batches, status, is_feed_broken):
    batches.keeps_batches_open = True
    ws.batch_job(prompt_rows(4), {"wait": 0, "batch_rows": 2, "poll": 0.01})
    ws.run()
    batches.process_batches(1)
    refuse(batches, f"POST .*{next(iter(batches.batches))}/cancel", MockError(status, None, "Not on this plan."))
    if is_feed_broken:
        (ws.folder / "in.jsonl").unlink()
    summary = ws.cancel()
    assert (summary.exit_code, summary.ok, len(summary.batches)) == (4, 1, 1)
    assert "Not on this plan." in summary.stop_message and ws.warnings.count("Not on this plan.") == 1


def test_a_batch_that_due_cannot_cancel_is_reported_and_collected_later(ws, batches):
    submit(ws, batches)
    refuse(batches, CANCEL, MockError(400, None, "Not on this plan."))
    summary = ws.run(due=0)
    assert summary.stopped == "batch" and "Not on this plan." in summary.stop_message and summary.seconds < 60
    batches.keeps_batches_open = False
    assert ws.run(due=0).stopped is None and not batches.live


def test_a_cancel_that_comes_too_late_or_fails_once_is_not_reported(ws, batches):
    def end_first(method, path):
        if not path.endswith("cancel"):
            return None
        if next(calls) == 0:
            return MockError(503)
        batches.process_batches(ending="completed")
        return MockError(409)

    calls = count()
    submit(ws, batches)
    batches.before = end_first
    assert ws.cancel().ok == 4 and "did not cancel" not in ws.warnings


@only_files
def test_groq_lists_are_followed_by_their_cursor(ws, batches):
    def page_by_cursor(proceed, call, query, data):
        if call != "GET /batches":
            return proceed()
        page = proceed(query={"after": query.get("cursor")})
        return {"data": page["data"], "paging": {"next_cursor": page["data"][-1]["id"]} if page["has_more"] else {}}

    def lose_reply(method, path):
        if re.fullmatch(CREATE, f"{method} {path}"):
            for _ in range(5):
                batches.add_foreign_batch(1)
            return MockError(502)
        return None

    wrap_routes(batches, page_by_cursor)
    batches.after = lose_reply
    ws.batch_job(prompt_rows(4))
    assert ws.run().ok == 4 and batches.sizes.count(4) == 1


@only_files
def test_the_reason_for_a_failed_batch_is_read_from_a_bare_list_and_beside_an_empty_file(ws, batches):
    def reshape(proceed, call, query, data):
        reply = proceed()
        if re.fullmatch(POLL, call):
            batches.files["empty"] = ("errors.jsonl", b"")
            return reply | {"errors": reply["errors"]["data"], "error_file_id": "empty"}
        return reply

    wrap_routes(batches, reshape)
    batches.validate = lambda bodies: [{"code": "closed", "message": "Not for this model."}]
    ws.batch_job(prompt_rows(4))
    assert "Not for this model." in ws.run().stop_message


@only_files
@pytest.mark.parametrize("shape", [lambda error: {"error": error}, lambda error: {"errors": {"data": [error]}}])
def test_a_full_queue_at_azure_is_waited_for(ws, batches, shape):
    def refuse_when_busy(proceed, call, query, data):
        is_busy = call == "POST /batches" and not all(batch.ending for batch in batches.batches.values())
        return json_response(shape({"code": "token_limit_exceeded"}), status=400) if is_busy else proceed()

    wrap_routes(batches, refuse_when_busy)
    ws.batch_job(prompt_rows(4), {"batch_rows": 2}, provider="azure")
    assert ws.run().stopped is None and not batches.files
    assert_bought_once(ws, batches)


@only_files
@pytest.mark.parametrize("knows_expiry", [True, False])
def test_azure_files_belong_to_the_resource_expire_and_are_imported_first(ws, batches, monkeypatch, knows_expiry):
    statuses = ["processed", "running", "pending"]
    expiries = []

    def resource(proceed, call, query, data):
        assert query["api-version"] == "1"
        if call == "POST /files":
            expiries.append(b"expires_after.seconds" in data)
            if expiries[-1] and not knows_expiry:
                return MockError(400, None, "expires_after is unknown.")
            return proceed() | {"status": statuses.pop()}
        if call == "GET /files/file-1":
            return {"id": "file-1", "status": statuses.pop()}
        return MockError(400) if statuses else proceed()

    monkeypatch.setattr("bulkgen.send.batch.submitter.IMPORT_POLL_S", 0.001)
    wrap_routes(batches, resource)
    ws.batch_job(prompt_rows(4), provider="azure", base_url=f"{batches.url}/deployments/night?api-version=1")
    assert ws.run().ok == 4 and expiries == ([True] if knows_expiry else [True, False])


@only_files
def test_a_deployment_that_takes_only_batches_leaves_live_rows_pending(ws, batches):
    batches.script = lambda request: None if request.path == "batch" else MockError(400, "OperationNotSupported")
    submit(ws, batches, provider="azure")
    batches.process_batches(2)
    summary = ws.run(due=0)
    assert (summary.stopped, summary.ok, summary.pending) == ("model", 2, 2)
    assert "second deployment" in summary.stop_message and ws.preview().stopped == "model"
    batches.keeps_batches_open = False
    ws.run()
    assert_bought_once(ws, batches)


@only_files
def test_rows_that_are_due_go_to_a_second_deployment(ws, batches):
    def refuse_live(request):
        is_refused = request.path != "batch" and request.body["model"] == "night"
        return MockError(400, "OperationNotSupported") if is_refused else None

    batches.script = refuse_live
    submit(ws, batches, provider="azure", endpoints=[{"name": name, "model": name} for name in ("night", "day")])
    batches.process_batches(1)
    assert ws.run(due=0).stopped is None
    assert_bought_once(ws, batches)
