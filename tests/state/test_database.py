"""Opening the journal's file."""

from workspace import prompt_rows


def test_an_old_sqlite_is_named_before_anything_is_sent(ws, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr("sqlite3.sqlite_version", "3.34.1")
    ws.job(prompt_rows(1))
    assert "needs SQLite 3.35 or later, and this Python has 3.34.1" in ws.refusal()
