"""What each version of the formats stored still opens, and nothing in it is paid for again.

The files under tests/formats never change. `python tests/test_formats.py N` adds those of a new version.
"""

import gzip
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from provider import KEY, Provider, Refuse, Say, call
from workspace import Workspace

from bulkgen.journal import journal
from bulkgen.output import parquet
from bulkgen.prompts.request import Request, request_hash

FORMATS = Path(__file__).with_name("formats")
VERSIONS = sorted(path.name for path in FORMATS.glob("[0-9]*"))
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def listing(seen):
    return Say(json.dumps({"title": seen.prompt.split(",")[0]}), usage=USAGE)


def troubled(seen):
    if seen.prompt.startswith("Fern"):
        asking = Say(calls=[call("c", "stock", '{"sku": "midway"}')], usage=USAGE)
        return asking if seen.nth == 1 else Refuse(500)
    if seen.prompt.startswith("Yew"):
        return Refuse(400, "too_many_messages")
    return Refuse(401) if "Full sun" in seen.prompt else listing(seen)


def store(version):
    """Leave a row in each state: answered, refused, skipped, between two turns, and stale."""
    os.environ["SYNTIC_API_KEY"] = KEY
    with tempfile.TemporaryDirectory() as folder:
        ws = Workspace(Path(folder), Provider())
        shutil.copytree(FORMATS / "job", folder, dirs_exist_ok=True)
        ws.provider.script = troubled
        feed = (ws.folder / "plants.csv").read_bytes()
        for each in (feed.replace(b"Full sun", b"Sun"), feed):
            ws.write("plants.csv", each)
            ws.run(base_url=ws.provider.url, attempts=1)
        (FORMATS / version).mkdir()
        shutil.copy(ws.folder / "out.parquet", FORMATS / version)
        stored = (ws.folder / "out.parquet.journal").read_bytes()
        (FORMATS / version / "journal.gz").write_bytes(gzip.compress(stored, mtime=0))


@pytest.fixture(params=VERSIONS)
def stored(request, ws, provider):
    shutil.copytree(FORMATS / "job", ws.folder, dirs_exist_ok=True)
    shutil.copy(FORMATS / request.param / "out.parquet", ws.folder)
    ws.write("out.parquet.journal", gzip.decompress((FORMATS / request.param / "journal.gz").read_bytes()))
    provider.script = listing
    return ws


def test_the_current_version_is_stored():
    assert max(journal.FORMAT, parquet.FORMAT) == max(map(int, VERSIONS))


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
    assert stored.rows()[:3] == before[:3]
    assert stored.column("title") == ["Rose Félicité", None, None, "Fern", "Thyme"]
    assert stored.json("status", "job.toml")["cost_usd"] == pytest.approx(5 * 0.0003)


if __name__ == "__main__":
    store(sys.argv[1])
