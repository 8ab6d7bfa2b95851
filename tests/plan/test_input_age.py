"""`max_input_age` refuses a run whose input has stopped arriving."""

import os
import time

import pytest
from workspace import WorkspaceJob, product_rows, prompt_rows

from bulkgen import JobError
from bulkgen.io.sources import fetch_input
from bulkgen.runtime import REAL_TIME

LIMITS = {"max_input_age": "2d"}
STEPS = {"describe": {"prompt": "{{ name }}"}, "shorten": {"prompt": "Shorten {{ describe }}"}}


def set_age(ws, name, days):
    modified_at = time.time() - days * 86_400
    os.utime(ws.folder / name, (modified_at, modified_at))


@pytest.mark.parametrize("keys", [{"prompt": "{{ name }}"}, {"steps": STEPS}])
def test_an_unchanged_input_is_refused_once_it_is_too_old(ws, webhook, keys):
    ws.job(product_rows(2), id="sku", limits=LIMITS, **keys)
    set_age(ws, "in.jsonl", 1)
    ws.run()
    set_age(ws, "in.jsonl", 3)
    message = ws.refusal(notify=webhook.table)
    assert "in.jsonl was last modified 3 days ago, and max_input_age allows 2 days" in message
    assert "too old" in webhook.take("on_failure")["text"]
    assert ws.status().last_run.exit_code == 2 and ws.plan().guard == message
    assert ws.retry(ids=["P0"]).requests and ws.run(max_input_age="4d").ok == 2


@pytest.mark.parametrize("name", ["feed", "feed/*"])
def test_the_newest_file_that_is_read_counts(ws, name):
    for index, row in enumerate(prompt_rows(2)):
        ws.input([row], f"feed/{index}.jsonl")
        set_age(ws, f"feed/{index}.jsonl", 9)
    ws.write("feed/README.md", "This is not part of the input.")
    ws.job(input=name, limits=LIMITS)
    assert "The newest file of" in ws.refusal()
    set_age(ws, "feed/0.jsonl", 1)
    assert ws.run().ok == 2


@pytest.mark.parametrize("key", ["feed/in.jsonl", "feed", "feed/*.jsonl"])
def test_an_object_is_as_old_as_its_upload(ws, bucket, key):
    bucket.store.put("feed/in.jsonl", b'{"prompt": "topic"}\n')
    ws.job(input=bucket.url(key), limits=LIMITS)
    assert ws.run().ok == 1
    later = REAL_TIME._replace(wall=lambda: time.time() + 3 * 86_400)
    with pytest.raises(JobError, match=r"s3://.* was last modified 3 days ago"):
        WorkspaceJob(ws, "job.toml", {}, later).run()


def test_a_download_keeps_the_time_of_the_upload(bucket):
    bucket.store.put("in.jsonl", b'{"prompt": "topic"}\n')
    with fetch_input(bucket.url("in.jsonl")) as path:
        assert path.stat().st_mtime == bucket.store.head("in.jsonl")["last_modified"].timestamp()


def test_a_chained_job_goes_by_the_last_run_of_the_earlier_one(ws):
    ws.job(prompt_rows(1))
    ws.job(name="next.toml", input="out.parquet", output="next.parquet", prompt="{{ content }}", limits=LIMITS)
    ws.run()
    set_age(ws, "out.parquet", 3)
    assert "out.parquet" in ws.refusal("next.toml")
    ws.run()
    assert ws.run("next.toml").ok == 1


def test_rows_from_python_have_no_age(ws):
    ws.job(limits=LIMITS)
    assert ws.run(input=prompt_rows(1)).ok == 1
    assert "max_input_age is ignored" in ws.observer.warnings[0]


@pytest.mark.parametrize("keys", [{"prompt": "{{ name }}"}, {"steps": {"describe": STEPS["describe"]}}])
def test_a_refused_run_still_collects_its_batches(ws, batches, keys):
    batches.keeps_batches_open = True
    ws.batch_job(product_rows(2), LIMITS | {"wait": 0}, id="sku", **keys)
    assert ws.run().stopped == "batch"
    batches.process_batches(ending="completed")
    set_age(ws, "in.jsonl", 3)
    with pytest.raises(JobError, match="max_input_age"):
        ws.run()
    status = ws.status()
    assert status.requests == 2 and status.completion_tokens
