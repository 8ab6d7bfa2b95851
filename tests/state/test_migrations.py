"""A journal of an older format is upgraded completely or not at all."""

import resource
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from stored import JOURNAL, answer_with_listing, unpack_small_job
from workspace import prompt_rows

from bulkgen.records import JOURNAL_FORMAT
from bulkgen.state.migrations import MIGRATIONS


@pytest.fixture
def old_job(ws, provider):
    """Return a workspace that holds a job of format 1."""
    unpack_small_job(ws, "1")
    provider.script = answer_with_listing
    return ws


def read_format(ws):
    with closing(sqlite3.connect(ws.folder / JOURNAL)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_every_earlier_format_has_a_migration():
    assert sorted(MIGRATIONS) == list(range(1, JOURNAL_FORMAT))


def test_read_only_commands_do_not_change_an_old_journal(old_job):
    before = (old_job.folder / JOURNAL).read_bytes()
    assert old_job.json("status", "job.toml")["requests"] == 6
    assert old_job.json("show", "job.toml", "007")["status"] == "ok"
    assert old_job.json("plan", "job.toml")["to_send"] == 2
    old_job.cli("report", "job.toml")
    assert (old_job.folder / JOURNAL).read_bytes() == before


@pytest.mark.parametrize("phase", ["copying", "writing"])
def test_a_kill_leaves_the_old_journal_intact(old_job, provider, phase):
    ledger = old_job.ledger()
    program = f"""
import os, sqlite3
from pathlib import Path
from bulkgen.state import database, migrations

def die(*_):
    os._exit(9)

class DyingConnection(sqlite3.Connection):
    def backup(self, target):
        super().backup(target, pages=2, progress=die)

migrations.CHUNK_SIZE = 2
connect = sqlite3.connect
sqlite3.connect = lambda *args, **kwargs: connect(*args, **kwargs, factory=DyingConnection)
with database.open_to_write(Path({JOURNAL!r}), die if {phase!r} == "copying" else print):
    pass
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=old_job.folder, capture_output=True).returncode == 9
    assert read_format(old_job) == 1
    assert old_job.ledger() == ledger
    assert old_job.run(base_url=provider.url).requests == 2
    assert read_format(old_job) == JOURNAL_FORMAT


def test_a_full_disk_leaves_the_old_journal_intact(old_job, provider):
    ledger = old_job.ledger()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    failed = old_job.cli("run", "job.toml", "--base-url", provider.url, code=1, preexec_fn=limit_file_size)
    assert "journal" in failed.stderr
    assert not provider.requests
    assert read_format(old_job) == 1
    assert old_job.ledger() == ledger
    assert old_job.run(base_url=provider.url).requests == 2


def test_an_upgrade_reports_its_progress(old_job, provider, monkeypatch):
    monkeypatch.setattr("bulkgen.state.migrations.CHUNK_SIZE", 2)
    fractions = []
    old_job.observer.on_migration = fractions.append
    old_job.run(base_url=provider.url)
    assert len(fractions) > 2
    assert fractions == sorted(fractions)
    assert fractions[0] > 0
    assert fractions[-1] <= 1


def test_a_newer_journal_is_refused_and_not_changed(ws):
    ws.job(prompt_rows(1))
    ws.run()
    with closing(sqlite3.connect(ws.folder / JOURNAL)) as db:
        db.execute(f"PRAGMA user_version = {JOURNAL_FORMAT + 1}")
    assert "newer bulkgen" in ws.refusal()
    assert read_format(ws) == JOURNAL_FORMAT + 1
