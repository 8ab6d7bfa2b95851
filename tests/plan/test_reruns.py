"""Tests that a rerun pays only for what changed, and that the guard refuses to pay for everything by accident."""

import pytest
from provider import MockAnswer, MockError, default_answer
from workspace import MODEL, product_rows, prompt_rows

OLD_JOB = {"id": "sku", "prompt": "{{ name }}: {{ notes }}"}
NEW_JOB = {"id": "sku", "prompt": "New {{ name }}"}
STRICT_CHECK = "def check(row, answer):\n    return None if 'fine' in answer else 'Say fine.'\n"


@pytest.fixture
def answered(ws):
    """Return a workspace whose job has answered 120 rows, which is enough for the guard to apply."""
    ws.job(product_rows(120), **OLD_JOB, limits={"concurrency": 16})
    ws.run()
    return ws


def test_only_a_changed_request_is_sent_again(answered):
    ws = answered
    before = {row["id"]: row["changed_at"] for row in ws.rows()}
    rows = product_rows(121, stock=0)[::-1]
    rows[5]["notes"] = "tender"
    ws.job(rows, **OLD_JOB, stream=True, params={"max_tokens": 9})
    assert ws.run().requests == 2
    assert [row["id"] for row in ws.rows() if row["changed_at"] != before.get(row["id"])] == ["P120", "P115"]
    ws.input(product_rows(120))
    assert ws.run().requests == 0
    assert ws.column("stock") == list(range(120))


def test_an_unchanged_rerun_leaves_the_output_as_it_is_and_restores_a_deleted_one(answered):
    output = answered.folder / "out.parquet"
    before = output.read_bytes()
    rows = answered.rows()
    assert answered.run().ok == 120
    assert output.read_bytes() == before
    output.unlink()
    assert answered.run().requests == 0
    assert answered.rows() == rows


def test_without_ids_equal_prompts_are_separate_samples(ws, provider):
    provider.script = lambda request: MockAnswer(f"{request.prompt}{request.occurrence}")
    ws.job([{"prompt": prompt} for prompt in "aba"], limits={"concurrency": 1})
    ws.run()
    ws.input([{"prompt": prompt} for prompt in "baaa"])
    assert ws.run().requests == 1
    assert (ws.column("id"), ws.column("content")) == (list("1234"), ["b1", "a1", "a2", "a3"])


def test_rows_that_fail_or_are_skipped_keep_their_earlier_content(answered, provider):
    rows = product_rows(120)
    rows[0]["notes"] = "tender"
    rows[1]["name"] = None
    rows[1]["notes"] = [1]
    provider.script = lambda request: MockError(400)
    answered.job(rows, **OLD_JOB, where="stock != 2")
    assert answered.run().stale == 2
    first = [(row["status"], row["stale"], row["content"]) for row in answered.rows()[:3]]
    old = [default_answer(f"plant {n}: hardy") for n in range(3)]
    assert first == [("failed", True, old[0]), ("failed", True, old[1]), ("skipped", False, old[2])]


@pytest.mark.parametrize(
    "rows, keys, cause",
    [
        (product_rows(120, notes=""), OLD_JOB, 'column "notes"'),
        (product_rows(120), NEW_JOB, "job's prompt"),
        (product_rows(120), OLD_JOB | {"params": {"temperature": 1}}, "params.temperature"),
        (product_rows(10), OLD_JOB, "110 rows left the input"),
        (product_rows(120), OLD_JOB | {"check": "strict.py:check"}, "reject 120"),
    ],
)
def test_the_guard_names_what_changed(answered, rows, keys, cause):
    before = answered.rows()
    answered.write("strict.py", STRICT_CHECK)
    answered.job(rows, **keys)
    assert cause in answered.refusal()
    assert answered.rows() == before
    assert cause in answered.json("plan", "job.toml")["guard"]


def test_an_unfinished_redo_passes_the_guard_on_later_runs_even_without_the_journal(answered):
    answered.job(**NEW_JOB)
    answered.run(on_change="redo", limit=5)
    assert answered.run(limit=5).requests == 5
    answered.lose_journal()
    assert answered.run().requests == 110


@pytest.mark.parametrize("keys", [NEW_JOB, OLD_JOB | {"check": "strict.py:check"}])
def test_the_guard_still_refuses_a_change_after_a_preview(answered, provider, keys):
    provider.script = lambda request: MockAnswer("fine")
    answered.write("strict.py", STRICT_CHECK)
    answered.job(**keys)
    answered.cli("preview", "job.toml", "-n", 30)
    assert "replace 120" in answered.refusal()
    assert answered.run(on_change="redo").requests == 90


@pytest.mark.parametrize("id_column", ["sku", None])
def test_kept_rows_stay_until_a_redo(ws, provider, id_column):
    ws.job(product_rows(5), **OLD_JOB | {"id": id_column})
    ws.run()
    rows = product_rows(6)
    rows[0]["notes"] = "tender"
    ws.job(rows, **NEW_JOB | {"id": id_column})
    assert ws.run(on_change="keep").requests == 2
    ws.cli("retry", "job.toml", "--row", "P1" if id_column else 2)
    ws.lose_journal()
    ws.cli("preview", "job.toml", "-n", 6)
    if id_column:
        ws.run(where="stock != 2")
    assert ws.run().ok == 6
    assert len(provider.requests) == 8
    assert ws.column("stale") == [False, False, True, True, True, False]
    assert ws.run(on_change="redo").requests == 3


def test_a_stricter_check_validates_kept_answers_too(ws, provider):
    provider.script = lambda request: MockAnswer("poor" if request.prompt == "plant 1: hardy" else "fine")
    ws.job(product_rows(3), **OLD_JOB)
    ws.run()
    ws.write("strict.py", STRICT_CHECK)
    ws.job(**NEW_JOB, check="strict.py:check")
    assert ws.run(on_change="keep").requests == 1
    assert ws.column("stale") == [True, False, True]


def test_the_output_alone_restores_every_column(ws, provider):
    failures = {"topic 1": MockAnswer("Cut", "length"), "topic 2": MockError(503)}
    provider.script = lambda request: failures.get(request.prompt) if request.occurrence == 1 else None
    ws.job([*prompt_rows(5), {"id": "q0", "prompt": "again"}, {"id": "blank"}])
    ws.run(limit=4)
    before = ws.rows()
    totals = ws.json("status", "out.parquet")
    ws.lose_journal()
    assert ws.json("status", "out.parquet") == totals | {"last_run": None}
    ws.run(limit=0)
    without_state = {"bulkgen_state": None}
    assert [row | without_state for row in ws.rows()] == [row | without_state for row in before]
    assert "ledger" in ws.warnings
    assert ws.run().requests == 1


def test_the_flags_of_a_retry_apply_only_to_the_rows_that_it_sends(ws, provider):
    provider.script = lambda request: (
        MockAnswer("Cut", "length") if request.prompt < "topic 2" and request.body["max_tokens"] < 50 else None
    )
    ws.input(prompt_rows(3))
    flags = ("in.jsonl", "--provider", "syntic", "--base-url", provider.url, "--model")
    ws.cli("run", *flags, MODEL, "--max-tokens", 5, code=3)
    assert "truncated" in ws.cli("retry", *flags, MODEL, "--code", "truncted", code=3).stderr
    ws.cli("retry", *flags, "Amara Quick", "--max-tokens", 99, "--row", "q1", code=3)
    ws.cli("run", *flags, MODEL, "--max-tokens", 5, code=3)
    assert len(provider.requests) == 4
    assert ws.column("model_requested", "in.out.parquet") == [MODEL, "Amara Quick", MODEL]
    assert ws.column("status", "in.out.parquet") == ["failed", "ok", "ok"]


def test_a_server_error_during_a_retry_with_other_flags_does_not_make_the_next_run_send_the_row(ws, provider):
    provider.script = lambda request: MockAnswer("Cut", "length") if request.occurrence == 1 else MockError(500)
    ws.job(prompt_rows(1), limits={"attempts": 1})
    ws.run()
    ws.cli("retry", "job.toml", "--max-tokens", 99, code=3)
    assert ws.run().requests == 0


def test_retrying_an_answered_row_replaces_its_answer_only_on_success(ws, provider):
    replies = [MockAnswer("first"), MockError(400), MockAnswer("third")]
    provider.script = lambda request: replies[request.occurrence - 1]
    ws.job(prompt_rows(1))
    ws.run()
    assert "keeps its answer" in ws.cli("retry", "job.toml", "--row", "q0").stderr
    assert (ws.column("status"), ws.column("content")) == (["ok"], ["first"])
    ws.cli("retry", "job.toml", "--row", "q0")
    assert (ws.column("content"), ws.column("attempts")) == (["third"], [3])
    assert '"q9"' in ws.cli("retry", "job.toml", "--row", "q9", code=2).stderr


def test_plan_needs_no_key_leaves_no_file_and_uses_earlier_usage(ws, provider, monkeypatch):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 70, "completion_tokens": 30})
    ws.job(product_rows(10), **OLD_JOB, prices={MODEL: {"input": 1000, "output": 2000}})
    first = ws.json("plan", "job.toml")
    assert sorted(path.name for path in ws.folder.iterdir()) == ["in.jsonl", "job.toml"]
    assert (first["new"], "guess" in first["basis"]) == (10, True)
    ws.run(limit=4)
    monkeypatch.delenv("SYNTIC_API_KEY")
    second = ws.json("plan", "job.toml")
    assert (second["unchanged"], second["to_send"], second["cost_usd"]) == (4, 6, pytest.approx(6 * 0.13))
    assert "4 earlier answers" in second["basis"]
    assert second["first_request"]["messages"] == [{"role": "user", "content": "plant 4: hardy"}]
