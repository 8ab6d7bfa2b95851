"""`prune` frees old texts, and nothing that is still needed."""

import random

import pytest
from provider import MockAnswer, MockError, default_answer, make_tool_call
from workspace import PRICES, product_rows, prompt_rows

from bulkgen.records import STATE_COLUMN


@pytest.fixture
def rerun(ws, provider):
    """Return a workspace in which every row has had two requests, with long answers.

    The concurrency is fixed, because the adaptive limiter's waits would put the stepped clock ahead of real time.
    """
    provider.script = lambda request: MockAnswer(
        f"{request.prompt} {random.Random(request.number).randbytes(3000).hex()}"
    )
    for prefix in ("old", "new"):
        ws.job(product_rows(40), id="sku", prompt=prefix + " {{ name }}", prices=PRICES, limits={"concurrency": 8})
        ws.run()
    return ws


def test_old_texts_go_and_answers_and_figures_stay(rerun):
    public_columns = [name for name in rerun.rows()[0] if name != STATE_COLUMN]
    values = rerun.columns(*public_columns)
    ledger = rerun.ledger()
    pruned = rerun.prune()
    assert (pruned.freed_answers, pruned.freed_prompts) == (40, 40)
    # Each old answer holds 3,000 random bytes, and the file shrinks by whole pages.
    assert pruned.bytes_before - pruned.bytes_after > 100_000
    assert rerun.ledger() == ledger
    assert rerun.run().requests == 0 and rerun.columns(*public_columns) == values
    rows = rerun.rows()
    (rerun.folder / "out.parquet").unlink()
    assert rerun.run().requests == 0 and rerun.rows() == rows


def test_a_pruned_answer_is_bought_again_and_a_recent_one_is_not(rerun):
    pruned = rerun.prune(keep_s=3600)
    assert (pruned.freed_answers, pruned.freed_prompts) == (0, 0)
    assert rerun.run(prompt="old {{ name }}").requests == 0
    rerun.prune()
    assert rerun.run().requests == 40


def test_stale_text_and_an_unfinished_conversation_stay(ws, provider):
    ws.write("tools.py", "def stock() -> int:\n    return 3\n")
    ws.job(prompt_rows(1))
    ws.run()
    provider.script = lambda request: (
        MockAnswer(tool_calls=[make_tool_call("c", "stock", "{}")]) if len(request.messages) == 1 else MockError(500)
    )
    ws.job(prompt_rows(1), tools=["tools.py:stock"], limits={"attempts": 1})
    ws.run()
    assert ws.prune().freed_answers == 0 and ws.column("content") == [default_answer("topic 0")]
    provider.script = lambda request: None
    assert ws.run().requests == 1 and provider.requests[-1].messages[-1]["role"] == "tool"


def test_the_command_says_what_it_freed_and_refuses_a_bad_duration(rerun):
    assert "40 answers" in rerun.cli("prune", "job.toml", "--keep", "0").stdout
    assert "--keep must be" in rerun.cli("prune", "job.toml", "--keep", "soon", code=2).stderr
