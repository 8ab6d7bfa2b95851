"""Paying only for what changed, and the guard against paying for everything."""

import pytest
from provider import Refuse, Say, answer_to
from workspace import MODEL, asks, plants

OLD = {"id": "sku", "prompt": "{{ name }}: {{ notes }}"}
NEW = {"id": "sku", "prompt": "New {{ name }}"}
STRICT = "def check(row, answer):\n    return None if 'fine' in answer else 'Say fine.'\n"


@pytest.fixture
def stocked(ws):
    ws.job(plants(120), **OLD, limits={"concurrency": 16})
    ws.run()
    return ws


def test_only_a_changed_request_is_sent_again(stocked):
    ws, before = stocked, {row["id"]: row["changed_at"] for row in stocked.rows()}
    rows = plants(121, stock=0)[::-1]
    rows[5]["notes"] = "tender"
    ws.job(rows, **OLD, stream=True, params={"max_tokens": 9})
    assert ws.run().requests == 2
    assert [row["id"] for row in ws.rows() if row["changed_at"] != before.get(row["id"])] == ["P120", "P115"]
    ws.input(plants(120))
    assert ws.run().requests == 0 and ws.column("stock") == list(range(120))


def test_an_unchanged_rerun_leaves_the_output_as_it_is_and_restores_a_deleted_one(stocked):
    output = stocked.folder / "out.parquet"
    before, rows = output.read_bytes(), stocked.rows()
    assert stocked.run().ok == 120 and output.read_bytes() == before
    output.unlink()
    assert stocked.run().requests == 0 and stocked.rows() == rows


def test_without_ids_equal_prompts_are_separate_samples(ws, provider):
    provider.script = lambda seen: Say(f"{seen.prompt}{seen.nth}")
    ws.job([{"prompt": each} for each in "aba"], limits={"concurrency": 1})
    ws.run()
    ws.input([{"prompt": each} for each in "baaa"])
    assert ws.run().requests == 1
    assert (ws.column("id"), ws.column("content")) == (list("1234"), ["b1", "a1", "a2", "a3"])


def test_a_bad_night_leaves_stale_content(stocked, provider):
    rows = plants(120)
    rows[0]["notes"], rows[1]["name"], rows[1]["notes"] = "tender", None, [1]
    provider.script = lambda seen: Refuse(400)
    stocked.job(rows, **OLD, where="stock != 2")
    assert stocked.run().stale == 2
    first = [(row["status"], row["stale"], row["content"]) for row in stocked.rows()[:3]]
    old = [answer_to(f"plant {n}: hardy") for n in range(3)]
    assert first == [("failed", True, old[0]), ("failed", True, old[1]), ("skipped", False, old[2])]


@pytest.mark.parametrize(
    "rows, keys, hint",
    [
        (plants(120, notes=""), OLD, 'column "notes"'),
        (plants(120), NEW, "job's prompt"),
        (plants(120), OLD | {"params": {"temperature": 1}}, "params.temperature"),
        (plants(10), OLD, "110 rows left the input"),
        (plants(120), OLD | {"check": "strict.py:check"}, "turns down 120"),
    ],
)
def test_the_guard_names_what_changed(stocked, rows, keys, hint):
    before = stocked.rows()
    stocked.write("strict.py", STRICT)
    stocked.job(rows, **keys)
    assert hint in stocked.refusal() and stocked.rows() == before
    assert hint in stocked.json("plan", "job.toml")["guard"]


def test_a_redo_needs_no_second_consent_even_without_the_journal(stocked):
    stocked.job(**NEW)
    stocked.run(on_change="redo", limit=5)
    assert stocked.run(limit=5).requests == 5
    stocked.lose_journal()
    assert stocked.run().requests == 110


@pytest.mark.parametrize("keys", [NEW, OLD | {"check": "strict.py:check"}])
def test_a_preview_never_disarms_the_guard(stocked, provider, keys):
    provider.script = lambda seen: Say("fine")
    stocked.write("strict.py", STRICT)
    stocked.job(**keys)
    stocked.cli("preview", "job.toml", "-n", 30)
    assert "replace 120" in stocked.refusal()
    assert stocked.run(on_change="redo").requests == 90


@pytest.mark.parametrize("ids", ["sku", None])
def test_kept_rows_stay_until_a_redo(ws, provider, ids):
    ws.job(plants(5), **OLD | {"id": ids})
    ws.run()
    rows = plants(6)
    rows[0]["notes"] = "tender"
    ws.job(rows, **NEW | {"id": ids})
    assert ws.run(on_change="keep").requests == 2
    ws.cli("retry", "job.toml", "--row", "P1" if ids else 2)
    ws.lose_journal()
    ws.cli("preview", "job.toml", "-n", 6)
    if ids:
        ws.run(where="stock != 2")
    assert ws.run().ok == 6 and len(provider.seen) == 8
    assert ws.column("stale") == [False, False, True, True, True, False]
    assert ws.run(on_change="redo").requests == 3


def test_a_stricter_check_examines_kept_answers_too(ws, provider):
    provider.script = lambda seen: Say("poor" if seen.prompt == "plant 1: hardy" else "fine")
    ws.job(plants(3), **OLD)
    ws.run()
    ws.write("strict.py", STRICT)
    ws.job(**NEW, check="strict.py:check")
    assert ws.run(on_change="keep").requests == 1 and ws.column("stale") == [True, False, True]


def test_the_output_alone_restores_every_column(ws, provider):
    faults = {"topic 1": Say("Cut", "length"), "topic 2": Refuse(503)}
    provider.script = lambda seen: faults.get(seen.prompt) if seen.nth == 1 else None
    ws.job([*asks(5), {"id": "q0", "prompt": "again"}, {"id": "blank"}])
    ws.run(limit=4)
    before, totals = ws.rows(), ws.json("status", "out.parquet")
    ws.lose_journal()
    assert ws.json("status", "out.parquet") == totals | {"last_run": None}
    ws.run(limit=0)
    private = {"bulkgen_state": None}
    assert [row | private for row in ws.rows()] == [row | private for row in before] and "ledger" in ws.warnings
    assert ws.run().requests == 1


def test_a_retry_s_own_fields_hold_for_its_rows_alone(ws, provider):
    provider.script = lambda seen: (
        Say("Cut", "length") if seen.prompt < "topic 2" and seen.body["max_tokens"] < 50 else None
    )
    ws.input(asks(3))
    flags = ("in.jsonl", "--provider", "syntic", "--base-url", provider.url, "--model")
    ws.cli("run", *flags, MODEL, "--max-tokens", 5, code=3)
    assert "truncated" in ws.cli("retry", *flags, MODEL, "--code", "truncted", code=3).stderr
    ws.cli("retry", *flags, "Amara Quick", "--max-tokens", 99, "--row", "q1", code=3)
    ws.cli("run", *flags, MODEL, "--max-tokens", 5, code=3)
    assert len(provider.seen) == 4
    assert ws.column("model_requested", "in.out.parquet") == [MODEL, "Amara Quick", MODEL]
    assert ws.column("status", "in.out.parquet") == ["failed", "ok", "ok"]


def test_a_fault_during_a_retry_with_other_fields_leaves_the_failure_standing(ws, provider):
    provider.script = lambda seen: Say("Cut", "length") if seen.nth == 1 else Refuse(500)
    ws.job(asks(1), limits={"attempts": 1})
    ws.run()
    ws.cli("retry", "job.toml", "--max-tokens", 99, code=3)
    assert ws.run().requests == 0


def test_a_renewal_replaces_the_answer_or_leaves_it(ws, provider):
    replies = [Say("first"), Refuse(400), Say("third")]
    provider.script = lambda seen: replies[seen.nth - 1]
    ws.job(asks(1))
    ws.run()
    assert "keeps its answer" in ws.cli("retry", "job.toml", "--row", "q0").stderr
    assert (ws.column("status"), ws.column("content")) == (["ok"], ["first"])
    ws.cli("retry", "job.toml", "--row", "q0")
    assert (ws.column("content"), ws.column("attempts")) == (["third"], [3])
    assert '"q9"' in ws.cli("retry", "job.toml", "--row", "q9", code=2).stderr


def test_plan_needs_no_key_leaves_no_file_and_uses_earlier_usage(ws, provider, monkeypatch):
    provider.script = lambda seen: Say(usage={"prompt_tokens": 70, "completion_tokens": 30})
    ws.job(plants(10), **OLD, prices={MODEL: {"input": 1000, "output": 2000}})
    first = ws.json("plan", "job.toml")
    assert sorted(path.name for path in ws.folder.iterdir()) == ["in.jsonl", "job.toml"]
    assert (first["new"], "guess" in first["basis"]) == (10, True)
    ws.run(limit=4)
    monkeypatch.delenv("SYNTIC_API_KEY")
    second = ws.json("plan", "job.toml")
    assert (second["unchanged"], second["to_send"], second["cost_usd"]) == (4, 6, pytest.approx(6 * 0.13))
    assert "4 earlier answers" in second["basis"]
    assert second["first_request"]["messages"] == [{"role": "user", "content": "plant 4: hardy"}]
