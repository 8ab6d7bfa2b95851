"""The files that each version of the formats stored. `python tests/support/stored.py N` adds those of a new version."""

import gzip
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from provider import KEY, Provider, Refuse, Say, call
from workspace import Workspace

FORMATS = Path(__file__).parents[1] / "formats"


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


def lay_out(ws, version):
    shutil.copytree(FORMATS / "job", ws.folder, dirs_exist_ok=True)
    shutil.copy(FORMATS / version / "out.parquet", ws.folder)
    ws.write("out.parquet.journal", gzip.decompress((FORMATS / version / "journal.gz").read_bytes()))


if __name__ == "__main__":
    store(sys.argv[1])
