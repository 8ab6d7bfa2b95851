"""`prune` frees old texts, and nothing that is still needed."""

import random

import pytest
from provider import Refuse, Say, answer_to, call
from workspace import PRICES, asks, plants


@pytest.fixture
def renamed(ws, provider):
    """Every row has had two requests, with long answers. They are unpaced, or the stepped clock would run ahead."""
    provider.script = lambda seen: Say(f"{seen.prompt} {random.Random(seen.number).randbytes(3000).hex()}")
    for word in ("old", "new"):
        ws.job(plants(40), id="sku", prompt=word + " {{ name }}", prices=PRICES, limits={"concurrency": 8})
        ws.run()
    return ws


def test_old_texts_go_and_answers_and_figures_stay(renamed):
    rows, ledger = renamed.rows(), renamed.ledger()
    pruned = renamed.prune()
    assert pruned.freed == (40, 40) and pruned.bytes_after < 0.8 * pruned.bytes_before
    assert renamed.ledger() == ledger
    (renamed.folder / "out.parquet").unlink()
    assert renamed.run().requests == 0 and renamed.rows() == rows


def test_a_pruned_answer_is_bought_again_and_a_recent_one_is_not(renamed):
    assert renamed.prune(keep_s=3600).freed == (0, 0)
    assert renamed.run(prompt="old {{ name }}").requests == 0
    renamed.prune()
    assert renamed.run().requests == 40


def test_stale_text_and_an_unfinished_conversation_stay(ws, provider):
    ws.write("tools.py", "def stock() -> int:\n    return 3\n")
    ws.job(asks(1))
    ws.run()
    provider.script = lambda seen: Say(calls=[call("c", "stock", "{}")]) if len(seen.messages) == 1 else Refuse(500)
    ws.job(asks(1), tools=["tools.py:stock"], limits={"attempts": 1})
    ws.run()
    assert ws.prune().freed.answers == 0 and ws.column("content") == [answer_to("topic 0")]
    provider.script = lambda seen: None
    assert ws.run().requests == 1 and provider.seen[-1].messages[-1]["role"] == "tool"


def test_the_command_says_what_it_freed_and_refuses_nonsense(renamed):
    assert "40 answers" in renamed.cli("prune", "job.toml", "--keep", "0").stdout
    assert "--keep must be" in renamed.cli("prune", "job.toml", "--keep", "soon", code=2).stderr
