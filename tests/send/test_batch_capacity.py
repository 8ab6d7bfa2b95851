"""Tests a batch queue that limits tokens, where a full queue and an oversized row get the same refusal."""

import json

import pytest
from provider import MockError
from workspace import prompt_rows

from bulkgen.providers.batch_refusals import find_token_limit
from bulkgen.providers.reply import CallFailure, FailureKind

only_files = pytest.mark.parametrize("batches", ["openai"], indirect=True)
CODE = "token_limit_exceeded"
STATED = "Enqueued token limit reached. Limit: 1,000 enqueued tokens."
UNSTATED = "Enqueued token limit reached."


def limit_tokens(batches, message, max_tokens=1000):
    refusal = [{"code": CODE, "message": message}]
    batches.validate = lambda bodies: refusal if len(json.dumps(bodies)) // 4 > max_tokens else []


def rows_with_large(count, *positions):
    rows = prompt_rows(count)
    for position in positions:
        rows[position]["prompt"] += " word" * (1000 + position)
    return rows


def statuses(count, *failed):
    return ["failed" if position in failed else "ok" for position in range(count)]


@pytest.mark.parametrize(
    ("code", "message", "expected"),
    [
        (CODE, "Limit reached for gpt-4o. Limit: 1,350,000 enqueued tokens.", 1_350_000),
        (CODE, "The enqueued tokens have surpassed the configured limit of 50K.", 50_000),
        (CODE, UNSTATED, None),
        ("rate_limit_exceeded", "Limit: 2,000 batches an hour.", None),
    ],
)
def test_the_limit_is_read_from_the_refusal(code, message, expected):
    assert find_token_limit(CallFailure(FailureKind.ROW_FAILURE, code, message)) == expected


@only_files
@pytest.mark.parametrize("message", [STATED, UNSTATED])
@pytest.mark.parametrize("large", [(0,), (5,), (1, 3)])
def test_a_row_above_the_limit_fails_alone_until_the_limit_is_raised(ws, batches, message, large):
    limit_tokens(batches, message)
    ws.batch_job(rows_with_large(6, *large))
    assert ws.run().stopped is None
    assert ws.column("status") == statuses(6, *large)
    assert "batch queue holds" in ws.column("error_message")[large[0]]

    batches_before = len(batches.sizes)
    ws.batch_job(rows_with_large(8, *large))
    assert ws.run().stopped is None
    assert batches.sizes[batches_before] == 2

    limit_tokens(batches, message, 10_000)
    assert ws.run().ok == 8 == len(batches.billed)


@only_files
@pytest.mark.parametrize("message", [STATED, UNSTATED])
def test_runs_that_do_not_wait_get_past_the_row_too(ws, batches, message):
    limit_tokens(batches, message)
    batches.keeps_batches_open = True
    ws.batch_job(rows_with_large(4, 0), {"wait": 0})
    for _ in range(5):
        if ws.run().stopped is None:
            break
        batches.process_batches(ending="completed")
    assert ws.column("status") == statuses(4, 0)


@only_files
def test_a_refusal_of_the_create_call_counts_too_and_due_sends_the_row_live(ws, batches):
    def refuse_large_upload(method, path):
        if (method, path) != ("POST", "/batches"):
            return None
        _, content = list(batches.files.values())[-1]
        return MockError(400, CODE, STATED) if len(content) > 4000 else None

    batches.before = refuse_large_upload
    ws.batch_job(rows_with_large(4, 0), {"due": "6h"})
    assert ws.run().ok == 4
    assert [request.prompt[:7] for request in batches.live] == ["topic 0"]


@only_files
@pytest.mark.parametrize("message", ["Limit: 900,000 enqueued tokens.", UNSTATED])
def test_a_queue_that_others_have_filled_fails_no_large_row(ws, batches, message):
    limit_tokens(batches, message, 0)
    ws.batch_job(rows_with_large(3, 0, 1, 2), {"patience": 10})
    summary = ws.run()
    assert (summary.stopped, summary.pending) == ("quota", 3)
    limit_tokens(batches, message, 10_000)
    assert ws.run().ok == 3
