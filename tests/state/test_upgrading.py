"""A journal of format 1 is upgraded whole or not at all."""

import resource
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from stored import lay_out, listing
from workspace import asks

from bulkgen.records import JOURNAL_FORMAT

JOURNAL = "out.parquet.journal"


@pytest.fixture
def old(ws, provider):
    lay_out(ws, "1")
    provider.script = listing
    return ws


def version_of(ws):
    with closing(sqlite3.connect(ws.folder / JOURNAL)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_commands_that_read_leave_it_as_it_is(old, provider):
    before = (old.folder / JOURNAL).read_bytes()
    assert old.json("status", "job.toml")["requests"] == 6
    assert old.json("show", "job.toml", "007")["status"] == "ok"
    assert old.json("plan", "job.toml")["to_send"] == 2
    old.cli("report", "job.toml")
    assert (old.folder / JOURNAL).read_bytes() == before


@pytest.mark.parametrize("moment", ["copying", "writing"])
def test_a_kill_leaves_the_old_journal_whole(old, provider, moment):
    ledger = old.ledger()
    program = f"""
import os, sqlite3
from pathlib import Path
from bulkgen.state import database, migrations

def die(*_):
    os._exit(9)

class Dying(sqlite3.Connection):
    def backup(self, target):
        super().backup(target, pages=2, progress=die)

connect, migrations.BATCH = sqlite3.connect, 2
sqlite3.connect = lambda *given, **named: connect(*given, **named, factory=Dying)
with database.open_to_write(Path({JOURNAL!r}), die if {moment!r} == "copying" else print):
    pass
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=old.folder, capture_output=True).returncode == 9
    assert version_of(old) == 1 and old.ledger() == ledger
    assert old.run(base_url=provider.url).requests == 2 and version_of(old) == JOURNAL_FORMAT


def test_a_full_disk_leaves_the_old_journal_whole(old, provider):
    ledger = old.ledger()

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    failed = old.cli("run", "job.toml", "--base-url", provider.url, code=1, preexec_fn=little_room)
    assert "journal" in failed.stderr and not provider.seen
    assert version_of(old) == 1 and old.ledger() == ledger
    assert old.run(base_url=provider.url).requests == 2


def test_progress_is_told(old, provider, monkeypatch):
    monkeypatch.setattr("bulkgen.state.migrations.BATCH", 2)
    shares = []
    old.listener.upgrading = shares.append
    old.run(base_url=provider.url)
    assert len(shares) > 2 and shares == sorted(shares) and shares[0] > 0 and shares[-1] <= 1


def test_a_newer_journal_is_refused_and_left_alone(ws):
    ws.job(asks(1))
    ws.run()
    with closing(sqlite3.connect(ws.folder / JOURNAL)) as db:
        db.execute(f"PRAGMA user_version = {JOURNAL_FORMAT + 1}")
    assert "newer bulkgen" in ws.refusal() and version_of(ws) == JOURNAL_FORMAT + 1
