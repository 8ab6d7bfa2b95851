"""`compare --pack`, whose candidates each have answers of their own."""

import json

import pytest
from provider import MockAnswer
from workspace import MODEL, PRICES, prompt_rows

import bulkgen


def answer_with_size(request):
    """Answer each row with the number of rows in its request."""
    if not request.prompt.startswith('{"items"'):
        return MockAnswer("1")
    items = json.loads(request.prompt)["items"]
    return MockAnswer(json.dumps({"items": [{"id": item["id"], "answer": str(len(items))} for item in items]}))


@pytest.fixture
def rows(provider):
    provider.script = answer_with_size
    return [row | {"size": 3} for row in prompt_rows(6)]


def compare(ws, *names, **options):
    jobs = [ws.open_job(name) for name in names or ["job.toml"]]
    candidates = bulkgen.compare(jobs, 6, **{"gold": "size"} | options).candidates
    return [(candidate.name, candidate.accuracy, candidate.requests) for candidate in candidates]


@pytest.mark.parametrize("keys", [{}, {"dedupe": True}, {"on_change": "keep"}])
@pytest.mark.parametrize("has_ids", [True, False])
def test_each_size_buys_its_answers_once_and_none_is_published(ws, provider, rows, keys, has_ids):
    ws.job(rows if has_ids else [{"prompt": row["prompt"], "size": 3} for row in rows], pack=6, **keys)
    ws.run()
    output = (ws.folder / "out.parquet").read_bytes()
    assert compare(ws, pack=[1, 3, 6]) == [("pack 1", 0, 6), ("pack 3", 1, 2), ("pack 6", 0, 1)]
    assert compare(ws, pack=[3, 1]) == [("pack 3", 1, 0), ("pack 1", 0, 0)]
    assert (ws.folder / "out.parquet").read_bytes() == output
    for size in (3, 1):
        assert ws.run(pack=size).requests == 0 and ws.column("content") == ["6"] * 6
        ws.lose_journal()
    assert compare(ws, pack=3) == [("job.toml", 1, 2)]
    assert ws.run(pack=3).requests == 0 and ws.column("content") == ["6"] * 6


def test_an_editor_s_text_is_not_counted_for_a_size_and_stays_published(ws, rows):
    ws.job(rows, review="optional")
    ws.run()
    ws.decide(q0={"content": "Ours."})
    assert compare(ws, pack=[3]) == [("job.toml", 1, 2)]
    assert ws.run().requests == 0 and ws.column("content") == ["Ours.", *"11111"]


def test_jobs_that_differ_in_their_size_do_not_share_answers(ws, rows):
    ws.job(rows, "a.toml")
    ws.job(rows, "b.toml", pack=3)
    assert compare(ws, "a.toml", "b.toml") == [("a.toml", 0, 6), ("b.toml", 1, 2)]


def test_models_at_the_job_s_own_size_give_answers_that_a_run_reuses(ws, rows):
    ws.job(rows, pack=3)
    assert compare(ws, model=[MODEL, "Amara Quick"]) == [(MODEL, 1, 2), ("Amara Quick", 1, 2)]
    assert ws.run().requests == 0


def test_the_sizes_of_one_step_are_compared(ws, rows):
    ws.job(rows, steps={"first": {"prompt": "{{ prompt }}"}, "second": {"prompt": "{{ id }} {{ first }}"}})
    ws.run()
    assert compare(ws, step="second", pack=[1, 3]) == [("pack 1", 0, 6), ("pack 3", 1, 2)]
    assert ws.run().requests == 0 and ws.column("second") == ["1"] * 6


def test_the_flag_repeats_with_models_and_says_that_a_run_pays_again(ws, rows):
    ws.job(rows, prices=PRICES)
    result = ws.cli("compare", "job.toml", "--model", MODEL, "--model", "Other", "--pack", 1, "--pack", 10)
    assert all(f"{model}, pack {size}\n" in result.stdout for model in (MODEL, "Other") for size in (1, 10))
    assert "a run pays for new ones" in result.stdout and "A pack of 10 cannot be filled from 6 rows" in result.stderr


@pytest.mark.parametrize("sizes", [[1, 0], [1, 201], [1, "many"], [5, 5]])
def test_bad_sizes_are_refused_before_anything_is_sent(ws, provider, rows, sizes):
    ws.job(rows)
    with pytest.raises(bulkgen.JobError, match="pack"):
        compare(ws, pack=sizes, gold=None)
    assert not provider.requests
