"""After any history of a job with steps, each text belongs to its row, and the planning cache changes nothing.

Each seed gives one history, which runs in two folders. Only one of them uses the cache. Set STEP_HISTORY_SEEDS to try
more histories.
"""

import json
import os
import random
import sqlite3
from contextlib import closing, nullcontext, suppress
from unittest import mock

import pytest
from provider import MockAnswer, MockError
from workspace import Workspace

from bulkgen import JobError
from bulkgen.plan.fingerprint import Fingerprint

SEEDS = range(int(os.environ.get("STEP_HISTORY_SEEDS", "1")))
COMMANDS = 6
NAMES = ["fern", "fern sun", "moss sun soil", "ivy soil", "oak shade"]
SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}, "topics": {"type": "array"}}}
STEPS = {
    "facts": {"prompt": "{{ name }}", "schema": "facts.json"},
    "tip": {"prompt": "{{ facts.title }} {{ topic }}", "each": {"topic": "facts.topics"}, "where": "size"},
    "local": {"prompt": "{{ lang }} {{ tip }}", "each": {"lang": ["de", "fr"]}},
}
# A fixed list and no `where` leave the later steps with rows that are cached even without ids.
PLAIN_STEPS = {"facts": STEPS["facts"], "tip": {"prompt": "{{ facts.title }} "}, "local": {"prompt": " {{ tip }}"}}


def reply(request, failing):
    if failing and failing in request.prompt:
        return MockError(500)
    if "response_format" in request.body or len(request.messages) > 1:
        title, *topics = request.prompt.split()
        return MockAnswer(json.dumps({"title": title, "topics": topics}))
    return MockAnswer(f"[{request.prompt.strip()}]")


def without_cache(ws):
    for journal in ws.folder.glob("*.journal"):
        with closing(sqlite3.connect(journal)) as db, db:
            db.execute("UPDATE lines SET settled = ''")
    return mock.patch.multiple(Fingerprint, has_same_job=False, has_same_job_and_input=False)


def observe(ws, command, *, uses_cache):
    """Return what a command sends, and the rows that it leaves in each step."""
    count = len(ws.provider.requests)
    with nullcontext() if uses_cache else without_cache(ws), suppress(JobError):
        command(ws)
    columns = ("id", "status", "stale", "content")
    outputs = [path.name for path in sorted(ws.folder.glob("out.*.parquet"))]
    rows = [[row[name] for name in columns] for output in outputs for row in ws.rows(output)]
    return sorted(request.prompt for request in ws.provider.requests[count:]), rows


def check_finished_rows(ws):
    """Check that every row of the joined output has the texts that its own cells lead to."""
    for row in ws.rows():
        title, *topics = row["name"].split()
        assert row["facts"]["title"] == title
        if "topic" in row and not (topics and row["size"]):
            continue
        tip = f"[{title} {row.get('topic', '')}".strip() + "]"
        assert (row["tip"], row["local"]) == (tip, "[" + f"{row.get('lang', '')} {tip}]".strip())
        assert (row["status"], row["stale"]) == ("ok", False)


@pytest.mark.parametrize("id_column", ["sku", None])
@pytest.mark.parametrize("seed", SEEDS)
def test_each_text_stays_with_its_row_whether_or_not_plans_are_cached(ws, tmp_path_factory, seed, id_column):
    chance = random.Random(f"{seed} {id_column}")
    other = Workspace(tmp_path_factory.mktemp("uncached"), ws.provider)
    steps = PLAIN_STEPS if seed % 2 else STEPS
    names = dict(zip("abcde", chance.choices(NAMES, k=5), strict=True))

    def run_in_both(command, failing=""):
        skus = chance.sample(list(names), chance.choice([4, 5]))
        rows = [{"sku": sku, "name": names[sku], "size": chance.choice([0, 1, 1, 1])} for sku in skus]
        ws.provider.script = lambda request: reply(request, failing)
        for folder in (ws, other):
            folder.write("facts.json", json.dumps(SCHEMA))
            folder.job(rows, id=id_column, steps=steps, limits={"attempts": 1})
        assert observe(ws, command, uses_cache=True) == observe(other, command, uses_cache=False)

    def run_all(folder):
        folder.run(on_change="redo")

    commands = [
        run_all,
        run_all,
        *(lambda folder, step=step: folder.run(step=step, on_change="redo") for step in steps),
        lambda folder: folder.run(limit=1, on_change="redo"),
        lambda folder: (folder.lose_journal(), run_all(folder)),
        lambda folder: folder.undo(),
    ]
    for _ in range(COMMANDS):
        names[chance.choice("abcde")] = chance.choice(NAMES)
        run_in_both(chance.choice(commands), chance.choice(["", "", "moss", "[ivy"]))
    run_in_both(run_all)
    check_finished_rows(ws)
