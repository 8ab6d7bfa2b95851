"""Tests of S3 storage and its lease, against a moto server on the loopback interface."""

import io
import json
import os
import signal
import threading
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from judges import WriterAndJudge, give_verdict, judge_table, judged_text
from provider import MockAnswer, default_answer
from relay import LOSE_REPLY, REFUSE, FlakyProxy
from workspace import PRICES, product_rows, prompt_rows, wait_for

from bulkgen import BulkgenError, LockedError
from bulkgen.io.s3 import PART_BYTES, S3Storage


@pytest.fixture
def relay(bucket, endpoint, monkeypatch):
    server = FlakyProxy(endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    yield server
    server.stop()


def is_output_upload(method, path):
    return method == "PUT" and path.endswith("out.parquet")


def container_job(ws, name, bucket, **limits):
    """Write a job file in a separate folder, to imitate a container that starts with an empty disk."""
    keys = {"input": bucket.url("in.jsonl"), "output": bucket.output, "prices": PRICES}
    return ws.job(name=f"{name}/job.toml", limits={"lease": 6} | limits, **keys)


def upload_input(bucket, rows):
    bucket.store.put("in.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def test_input_output_status_export_and_report_may_be_remote(ws, bucket):
    upload_input(bucket, prompt_rows(5))
    job = container_job(ws, "a", bucket)
    assert ws.run(job).ok == 5
    assert bucket.column("content") == [default_answer(f"topic {n}") for n in range(5)]
    status = ws.json("status", bucket.output)
    assert (status["ok"], status["requests"]) == (5, 5)
    ws.cli("export", bucket.output, bucket.url("rows.csv"), "--columns", "id", "--raw")
    ws.cli("report", job, bucket.url("report.html"))
    assert bucket.read("rows.csv").split() == [b"id", b"q0", b"q1", b"q2", b"q3", b"q4"]
    assert b"Complete: 5 rows" in bucket.read("report.html")
    for output_url in (bucket.output, f"{bucket.output}/"):
        assert "job's own" in ws.cli("export", job, output_url, code=2).stderr
    assert ws.cli("export", job, "ledger.csv", "--attempts").stderr == ""


def test_a_remote_folder_of_parquet_is_one_input(ws, bucket):
    for part in "ab":
        data = io.BytesIO()
        pq.write_table(pa.table({"prompt": [part]}), data)
        bucket.store.put(f"feed/{part}.parquet", data.getvalue())
    ws.job(input=bucket.url("feed/"))
    ws.run()
    assert ws.column("content") == [default_answer("a"), default_answer("b")]
    assert "read as input" in ws.refusal(output=bucket.url("feed/out.parquet"))
    assert "read as input" in ws.cli("export", "job.toml", bucket.url("feed/rows.parquet"), code=2).stderr


def test_two_runs_that_race_have_one_winner(ws, provider, bucket):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate)
    upload_input(bucket, prompt_rows(20))
    runs = [ws.start("run", container_job(ws, name, bucket, lease=12)) for name in "ab"]
    wait_for(lambda: any(run.poll() is not None for run in runs))
    gate.set()
    assert sorted(run.wait(60) for run in runs) == [0, 6]
    assert set(provider.requests_by_prompt.values()) == {1}
    assert bucket.column("status") == ["ok"] * 20


def test_a_killed_container_is_resumed_by_one_with_an_empty_disk(ws, provider, bucket):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate if request.number > 30 else None)
    upload_input(bucket, prompt_rows(50))
    first = ws.start("run", container_job(ws, "a", bucket, concurrency=4, publish_every=0.3))
    wait_for(lambda: bucket.column("status").count("ok") == 30 and sum(bucket.column("attempts")) == 34)
    live = ws.json("status", "a/job.toml")
    assert (live["running"], live["estimated_requests"]) == (True, 0)
    first.kill()
    gate.set()
    second = container_job(ws, "b", bucket)
    assert ws.run(second).requests == 20
    assert "ledger may lack" in ws.cli("export", second, "ledger.csv", "--attempts").stderr
    assert bucket.column("content") == [default_answer(f"topic {n}") for n in range(50)]
    status = ws.json("status", bucket.output)
    assert (status["requests"], status["estimated_requests"], status["running"]) == (len(provider.requests), 4, False)


def test_containers_that_take_turns_share_answers_and_a_daily_budget(ws, provider, bucket):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 100, "completion_tokens": 400})
    upload_input(bucket, prompt_rows(30))
    for name in "abab":
        summary = ws.run(container_job(ws, name, bucket, token_budget=7000, budget_per="day", limit=4), max_tokens=400)
    assert (summary.stopped, summary.ok, set(provider.requests_by_prompt.values())) == ("budget", 13, {1})
    assert ws.json("status", bucket.output)["requests"] == 13


def test_containers_with_empty_disks_share_the_steps_of_a_job_and_its_daily_budget(ws, provider, bucket):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 100, "completion_tokens": 400})
    upload_input(bucket, [{"id": f"q{n}", "topic": f"moss {n}"} for n in range(3)])
    keys = {"input": bucket.url("in.jsonl"), "output": bucket.output, "params": {"max_tokens": 400}}
    keys["steps"] = {"long": {"prompt": "{{ topic }}"}, "short": {"prompt": "{{ long }}"}}
    outcomes = []
    for name, token_budget in (("a", 2400), ("b", 2400), ("c", 9000)):
        summary = ws.run(
            ws.job(name=f"{name}/job.toml", limits={"budget_per": "day"}, **keys), token_budget=token_budget
        )
        outcomes.append((summary.stopped, summary.requests, bucket.column("status").count("ok")))
    assert outcomes == [("budget", 4, 1), ("budget", 0, 1), (None, 2, 3)]
    upload_input(bucket, [{"id": f"q{n}", "topic": f"moss {n}"} for n in range(4)])
    job = ws.job(name="d/job.toml", **keys)
    assert (ws.plan(job).to_send, ws.preview(4, job).requests, ws.plan(job).to_send) == (2, 2, 0)
    assert bucket.column("short") == [default_answer(default_answer(f"moss {n}")) for n in range(3)]


@pytest.mark.usefixtures("numbered")
def test_a_rejection_in_an_empty_container_reaches_every_step(ws, bucket):
    steps = {
        "long": {"prompt": "{{ topic }}", "review": "optional"},
        "short": {"prompt": "{{ long }}"},
        "title": {"prompt": "{{ short }}"},
    }
    ws.job([{"id": f"q{n}", "topic": f"moss {n}"} for n in range(2)], output=bucket.output, steps=steps)
    ws.run()
    ws.lose_journal()
    assert ws.decide(q0="reject").pending == 1
    assert [bool(title) for title in bucket.column("title")] == [False, True]
    ws.lose_journal()
    assert ws.run().requests == 3


def test_containers_with_empty_disks_buy_each_answer_and_verdict_once(ws, provider, bucket):
    models = WriterAndJudge(provider)
    models.boasts = {"topic 1 #1"}
    models.judge = lambda request: MockAnswer("Fine.") if "topic 2" in judged_text(request) else give_verdict(request)
    upload_input(bucket, prompt_rows(3))

    def run_in_new_container(banned="magic"):
        ws.lose_journal()
        keys = {"input": bucket.url("in.jsonl"), "output": bucket.output, "limits": {"lease": 6, "attempts": 1}}
        ws.job(judge=judge_table(banned), **keys)
        return ws.run()

    assert run_in_new_container().errors == {"judge_error": 1} and models.counts == (4, 4)
    assert bucket.column("content") == ["topic 0 #1", "topic 1 #2", None]
    models.judge = give_verdict
    assert [run_in_new_container(banned).requests for banned in ("magic", "spell", "magic")] == [1, 3, 0]
    assert bucket.column("content")[2] == "topic 2 #1" and bucket.column("judge_reason") == ["No magic."] * 3


def test_flagged_rows_are_reviewed_from_containers_with_empty_disks(ws, provider, bucket):
    models = WriterAndJudge(provider)
    models.boasts = {"topic 1 #1"}
    upload_input(bucket, prompt_rows(3))
    keys = {"input": bucket.url("in.jsonl"), "output": bucket.output, "id": "id", "review": "flagged"}
    ws.job(checks={"forbid": ["topic 2"]}, judge=judge_table(), limits={"lease": 6, "repairs": 0}, **keys)
    assert ws.run().waiting == 2
    ws.lose_journal()
    assert [line["problems"].partition(":")[0] for line in ws.review()] == ["judge", "forbid"]
    ws.lose_journal()
    ws.decide(q1="approve", q2={"content": "By the editor"})
    ws.lose_journal()
    assert (ws.run().ok, models.counts) == (3, (3, 2))
    assert bucket.column("content") == ["topic 0 #1", "topic 1 #1 magic", "By the editor"]


def test_a_run_that_lost_its_lease_stops_and_does_not_write_the_output(ws, provider, bucket):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer("late", gate=gate) if request.number == 1 else None
    upload_input(bucket, prompt_rows(10))
    frozen = ws.start("run", container_job(ws, "a", bucket, concurrency=1))
    wait_for(lambda: provider.requests)
    frozen.send_signal(signal.SIGSTOP)
    ws.run(container_job(ws, "b", bucket))
    output = bucket.read("out.parquet")
    gate.set()
    frozen.send_signal(signal.SIGCONT)
    assert frozen.wait(60) == 6
    assert "lost its lease" in frozen.stderr.read()
    assert bucket.read("out.parquet") == output
    assert len(provider.requests) == 11


def test_what_was_paid_for_is_uploaded_before_an_error_ends_the_run(ws, provider, bucket):
    upload_input(bucket, prompt_rows(10))
    ws.write("rules.py", "def check(row, answer):\n    assert row['id'] != 'q5'\n")
    with pytest.raises(BulkgenError, match="AssertionError"):
        ws.run(container_job(ws, "a", bucket, concurrency=1), check=f"{ws.folder}/rules.py:check")
    assert bucket.column("status").count("ok") >= 5
    assert ws.json("status", bucket.output)["requests"] == len(provider.requests)


def test_the_last_upload_is_retried_after_a_failure(ws, bucket, relay):
    upload_input(bucket, prompt_rows(3))
    relay.script = lambda *request: REFUSE if is_output_upload(*request) and "Trying again" not in ws.warnings else None
    assert ws.run(container_job(ws, "a", bucket)).exit_code == 0
    assert bucket.column("status") == ["ok"] * 3


def test_a_run_waits_while_its_lease_cannot_be_renewed_and_then_continues(ws, provider, bucket, relay):
    gate = threading.Event()
    renewals = []

    def refuse_renewal(method, path):
        renewals.append((method, path))
        return REFUSE

    provider.script = lambda request: MockAnswer(gate=gate)
    upload_input(bucket, prompt_rows(5))
    run = ws.start("run", container_job(ws, "a", bucket, concurrency=1, lease=2))
    wait_for(lambda: provider.requests)
    relay.script = refuse_renewal
    # A renewal is three tries, and six renewals take at least a term.
    wait_for(lambda: len(renewals) >= 18)
    gate.set()
    wait_for(lambda: len(renewals) >= 24)
    assert len(provider.requests) == 1
    relay.script = lambda *request: None
    assert run.wait(60) == 0
    assert bucket.column("status") == ["ok"] * 5


def test_an_upload_whose_reply_was_lost_is_counted_once(ws, provider, bucket, relay):
    upload_input(bucket, prompt_rows(20))
    relay.script = lambda *request: LOSE_REPLY if is_output_upload(*request) else None
    with pytest.raises(BulkgenError, match="keep it, and run again"):
        ws.run(container_job(ws, "a", bucket), limit=10, patience=0.1)
    relay.script = lambda *request: None
    for name in "ba":
        ws.run(container_job(ws, name, bucket))
    assert ws.json("status", bucket.output)["requests"] == len(provider.requests) == 20


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_signals_end_a_stalled_transfer(ws, bucket, relay, method):
    stalled = threading.Event()

    def stall(request_method, path):
        if request_method == method and path.endswith("out.parquet"):
            stalled.set()
            run.wait()

    upload_input(bucket, prompt_rows(1))
    relay.script = stall
    run = ws.start("run", container_job(ws, "a", bucket))
    wait_for(stalled.is_set)
    run.send_signal(signal.SIGINT)
    run.send_signal(signal.SIGTERM)
    assert run.wait(50) in (130, 143)
    assert "Traceback" not in run.stderr.read()


def test_a_signal_leaves_a_copy_of_the_journal_and_a_kill_during_its_upload_loses_no_answer(
    ws, provider, bucket, relay
):
    def kill_during_upload(method, path):
        if method == "PUT" and path.endswith(".journal.zst"):
            run.kill()
            return REFUSE
        return None

    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate)
    upload_input(bucket, prompt_rows(200))
    run = ws.start("run", container_job(ws, "a", bucket, concurrency=1))
    wait_for(lambda: provider.requests)
    run.send_signal(signal.SIGTERM)
    gate.set()
    assert run.wait(60) == 143
    relay.script = kill_during_upload
    run = ws.start("run", container_job(ws, "b", bucket, lease=2))
    assert run.wait(60) == -9
    relay.script = lambda *request: None
    job = ws.open_job(container_job(ws, "c", bucket))
    assert job.run().requests == 0
    assert {run.command for run in job.runs() if run.exit_code == 143} == {"run"}
    assert job.status().requests == len(provider.requests) == 200


@pytest.mark.parametrize(
    "name, mistype",
    [
        ("ENDPOINT_URL", lambda value: f"{value} "),
        ("ENDPOINT_URL", lambda value: value.removeprefix("http://")),
        ("ACCESS_KEY_ID", lambda value: f"{value}\n"),
    ],
    ids=["trailing space", "no scheme", "trailing newline"],
)
def test_a_mistyped_variable_is_named_in_the_error(ws, bucket, monkeypatch, name, mistype):
    monkeypatch.setenv(f"AWS_{name}", mistype(os.environ[f"AWS_{name}"]))
    assert f"AWS_{name}" in ws.refusal(container_job(ws, "a", bucket))


@pytest.mark.parametrize("size", [10, 2 * PART_BYTES + 1])
def test_an_upload_that_cannot_finish_leaves_the_old_object(bucket, size):
    storage = S3Storage(bucket.output)
    data = os.urandom(size)
    with storage.lock(30, lambda: None):
        with storage.replace() as temp_path:
            temp_path.write_bytes(data)
        bucket.store.put("out.parquet.lease", b'{"holder": "another", "term_s": 30}')
        with pytest.raises(LockedError), storage.replace() as temp_path:
            temp_path.write_bytes(bytes(size))
    assert bucket.read("out.parquet") == data


def test_each_mistake_in_the_setup_is_named_in_the_error(ws, bucket, monkeypatch):
    ws.job(input=bucket.url("gone.jsonl"))
    assert "gone.jsonl does not exist" in ws.refusal()
    ws.job(prompt_rows(1), output="s3://no-such-bucket/out.parquet")
    assert "no-such-bucket" in ws.refusal()
    bucket.store.put("out.parquet", b"precious")
    ws.job(output=bucket.output)
    assert "not overwritten" in ws.refusal()
    assert bucket.read("out.parquet") == b"precious"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "AWS_ACCESS_KEY_ID" in ws.refusal()


def test_a_round_of_review_works_when_each_command_has_a_fresh_container(ws, provider, bucket, numbered):
    upload_input(bucket, prompt_rows(2))
    keys = {"input": bucket.url("in.jsonl"), "output": bucket.output, "fill": {"prompt": "{{ content }}"}}
    ws.job(review="required", **keys)
    for command in (ws.run, lambda: ws.decide(q0={"content": "Edited."}, q1="reject"), lambda: ws.fill("shop.jsonl")):
        command()
        ws.lose_journal()
    bucket.store.put("in.jsonl", (ws.folder / "shop.jsonl").read_bytes())
    assert ws.run().requests == 1
    assert bucket.column("content") + bucket.column("draft") == ["Edited.", None, None, "topic 1 #2"]
    assert bucket.column("stale") == [False, False]


def test_every_step_knows_a_filled_text_when_each_command_has_a_fresh_container(ws, provider, bucket, numbered):
    upload_input(bucket, [{"id": "q0", "topic": "moss"}])
    steps = {"long": {"prompt": "{{ topic }}"}, "short": {"prompt": "{{ long }} {{ topic }}"}}
    ws.job(input=bucket.url("in.jsonl"), output=bucket.output, steps=steps, fill={"topic": "{{ short }}"})
    for command in (ws.run, lambda: ws.open_job().fill(bucket.url("in2.jsonl"))):
        command()
        ws.lose_journal()
    assert json.loads(bucket.read("in2.jsonl")) == {"id": "q0", "topic": "moss #1 moss #1"}
    bucket.store.put("in.jsonl", bucket.read("in2.jsonl"))
    assert ws.run().requests == 0


def test_a_batch_outlives_a_container_that_is_killed_as_it_is_created(ws, batches, bucket):
    def kill(method, path):
        if method == "POST" and path.endswith("batches"):
            process.kill()

    batches.after = kill
    ws.batch_job(prompt_rows(3), {"lease": 1}, output=bucket.output)
    process = ws.start("run", "job.toml")
    assert process.wait(60) == -9
    ws.lose_journal()
    assert ws.run(lease=6).ok == 3
    assert batches.sizes == [3]
    assert not batches.files


def test_a_glob_selects_the_objects_to_read(ws, bucket):
    for key, row in zip(
        ["feed/b.jsonl", "feed/a.jsonl", "feed/old/c.jsonl", "feed/d.bak"], prompt_rows(4), strict=True
    ):
        bucket.store.put(key, json.dumps(row).encode())
    ws.job(input=bucket.url("feed/*.jsonl"))
    ws.run()
    assert ws.column("id") == ["q1", "q0"]
    assert "does not exist" in ws.refusal(input=bucket.url("feed/*.csv"))


def test_credentials_can_come_from_a_profile(ws, bucket, monkeypatch):
    ws.write("home/.aws/credentials", "[shop]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    ws.write("home/.aws/config", "[profile shop]\nregion = us-east-1\n")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "SHARED_CREDENTIALS_FILE", "CONFIG_FILE"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("HOME", ws.at("home"))
    monkeypatch.setenv("AWS_PROFILE", "absent")
    ws.job(prompt_rows(1), output=bucket.output)
    assert "AWS_PROFILE" in ws.refusal()
    monkeypatch.setenv("AWS_PROFILE", "shop")
    assert ws.run().ok == 1
    assert bucket.column("status") == ["ok"]


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_run_puts_back_its_deleted_lease_before_another_can_start(ws, provider, bucket, has_rival):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate)
    upload_input(bucket, prompt_rows(3))
    # A rival waits for the holder's next renewal, so a long lease would make that case slow.
    first = ws.start("run", container_job(ws, "a", bucket, lease=60 if has_rival else 600))
    wait_for(lambda: provider.requests)
    bucket.store.delete("out.parquet.lease")
    if has_rival:
        ws.cli("run", container_job(ws, "b", bucket), code=6)
    gate.set()
    assert first.wait(60) == 0
    assert (len(provider.requests), bucket.column("status")) == (3, ["ok"] * 3)


@pytest.mark.usefixtures("numbered")
@pytest.mark.parametrize("source", ["texts/out.parquet", "texts", "texts/*.parquet"])
def test_an_undo_reaches_every_job_of_a_chain_in_a_bucket(ws, bucket, source):
    ws.job(prompt_rows(1), output=bucket.url("texts/out.parquet"))
    ws.job(name="2.toml", input=bucket.url(source), output=bucket.url("2.parquet"), prompt="2 {{ content }}")
    ws.job(name="3.toml", input=bucket.url("2.parquet"), output=bucket.output, prompt="3 {{ content }}")
    ws.run()
    ws.input(prompt_rows(2))
    for name in ("job.toml", "2.toml", "3.toml"):
        ws.run(name)
    with mock.patch.object(S3Storage, "_upload", side_effect=OSError("Unreachable")), pytest.raises(BulkgenError):
        ws.undo()
    for name in ("2.toml", "3.toml"):
        assert "may hold withdrawn texts" in ws.refusal(name)
    ws.undo()
    assert ws.run("3.toml").requests == 0
    assert bucket.column("content") == ["3 2 topic 0 #1 #1 #1", None]
    assert ws.run("2.toml").to_arrow()["content"].to_pylist() == ["2 topic 0 #1 #1", None]


def test_a_remote_joined_output_leads_to_its_steps(ws, bucket):
    upload_input(bucket, product_rows(2))
    steps = {"long": {"prompt": "{{ name }}"}, "short": {"prompt": "{{ long }}"}}
    ws.job(name="a/job.toml", input=bucket.url("in.jsonl"), output=bucket.output, id="sku", steps=steps)
    assert ws.run("a/job.toml").to_arrow()["short"].to_pylist() == bucket.column("short")
    job = ws.open_job(bucket.output)
    assert (job.status().ok, job.status(step="long").requests, list(job.show("P1").steps)) == (2, 2, list(steps))
    assert len(job.export("rows.jsonl").read_text().splitlines()) == 2
    ws.job(name="b/job.toml", input=bucket.output, prompt="Post {{ short }}")
    assert ws.run("b/job.toml").ok == 2


@pytest.mark.parametrize(("command", "name"), [("export", "a.csv"), ("report", "a.html"), ("review", "a.csv")])
def test_a_remote_step_s_own_output_is_not_read_while_it_lacks_a_withdrawal(ws, bucket, command, name):
    steps = {"long": {"prompt": "{{ name }}", "review": "optional"}, "short": {"prompt": "{{ long }}"}}
    ws.job(product_rows(2), output=bucket.output, id="sku", steps=steps)
    ws.run()
    before = bucket.read("out.short.parquet")
    ws.decide(P0="reject")
    bucket.store.put("out.short.parquet", before)
    ws.lose_journal()
    read = getattr(ws.open_job(bucket.url("out.short.parquet")), command)
    with pytest.raises(BulkgenError, match="made from withdrawn"):
        read(name)
    ws.run(limit=0)
    read(name)
    assert (ws.folder / name).exists()
