"""What each version of the formats stored still opens, and nothing in it is paid for again.

The files under tests/formats never change.
"""

import pytest
from stored import FORMATS, lay_out, listing

from bulkgen.journal import file as journal_file
from bulkgen.output import parquet
from bulkgen.prompts.request import Request, request_hash

VERSIONS = sorted(path.name for path in FORMATS.glob("[0-9]*"))


@pytest.fixture(params=VERSIONS)
def stored(request, ws, provider):
    lay_out(ws, request.param)
    provider.script = listing
    return ws


def test_the_current_version_is_stored():
    assert max(journal_file.FORMAT, parquet.FORMAT) == max(map(int, VERSIONS))


def test_the_request_hash_never_changes():
    request = Request("m", [{"role": "user", "content": "Crème\n"}], {"top_p": 0.5, "seed": 1, "stop": ["."]}, 9)
    assert request_hash(request, None) == "70c8b1b155ace9ca5c8c4e0dedeedf4a"


def test_a_journal_keeps_its_ledger(stored):
    ledger = [(row["id"], row["error_code"], row["total_tokens"]) for row in stored.ledger()]
    assert ledger == [
        ("007", None, 110),
        ("refused", "too_many_messages", None),
        ("midway", None, 110),
        ("edited", None, 110),
        ("midway", "http_500", None),
        ("edited", "http_401", None),
    ]


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_run_goes_on_from_it(stored, provider, has_journal):
    before = stored.rows()
    if not has_journal:
        stored.lose_journal()
    stored.run(base_url=provider.url)
    last_said = {seen.prompt.split(",")[0]: seen.messages[-1]["role"] for seen in provider.seen}
    assert (len(provider.seen), last_said) == (2, {"Fern": "tool" if has_journal else "user", "Thyme": "user"})
    private = {"bulkgen_state": None}
    assert [row | private for row in stored.rows()[:3]] == [row | private for row in before[:3]]
    assert stored.column("title") == ["Rose Félicité", None, None, "Fern", "Thyme"]
    assert stored.json("status", "job.toml")["cost_usd"] == pytest.approx(5 * 0.0003)
