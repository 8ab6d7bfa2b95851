"""A new file follows the umask, and one that replaces or restores another is open to the same people."""

import os
import stat
import struct
from contextlib import suppress

import pytest
from workspace import prompt_rows

from bulkgen import BulkgenError
from bulkgen.io.permissions import ACL_ATTRIBUTE
from bulkgen.io.storage import replace_atomically

JOURNAL = "out.parquet.journal"


@pytest.fixture(autouse=True)
def group_umask():
    previous = os.umask(0o002)
    yield
    os.umask(previous)


@pytest.fixture
def other_group():
    groups = [2468] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {os.getegid()})
    if not groups:
        pytest.skip("needs a user with two groups")
    return groups[0]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_new_files_follow_the_umask(ws):
    ws.job(prompt_rows(1))
    ws.run()
    ws.open_job().export("rows.csv")
    assert {mode(ws.folder / name) for name in ("out.parquet", JOURNAL, "rows.csv")} == {0o664}


@pytest.mark.parametrize("old_mode", [0o600, 0o640, 0o444, 0o666])
def test_a_replacement_is_private_until_it_takes_the_old_mode(ws, old_mode):
    path = ws.write("texts.csv", "old")
    path.chmod(old_mode)
    ws.write(".texts.csv.tmp", "left by a killed run").chmod(0o666)
    with replace_atomically(path, exclusive=True) as temp_path:
        temp_path.write_text("new")
        assert mode(temp_path) == 0o600
    assert (path.read_text(), mode(path)) == ("new", old_mode)


@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx", "rows.parquet", "rows.jsonl"])
def test_a_replaced_export_keeps_its_owner_and_group(ws, other_group, name):
    ws.job(prompt_rows(1))
    ws.run()
    path = ws.open_job().export(name)
    owner = os.geteuid() or 1357
    os.chown(path, owner, other_group)
    path.chmod(0o640)
    ws.open_job().export(name)
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (owner, other_group, 0o640)


def test_a_group_that_cannot_be_kept_does_not_pass_its_rights_to_another(ws, other_group, monkeypatch):
    path = ws.write("texts.csv", "old")
    os.chown(path, -1, other_group)
    path.chmod(0o660)

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    with replace_atomically(path) as temp_path:
        temp_path.write_text("new")
    assert mode(path) == 0o600


def test_a_replacement_keeps_the_access_control_list(ws):
    # Each entry is a tag, the rights and an id. Besides the owner, only the user 1357 may read.
    entries = [(0x01, 6, -1), (0x02, 4, 1357), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    path = ws.write("texts.csv", "old")
    try:
        os.setxattr(path, ACL_ATTRIBUTE, acl)
    except (AttributeError, OSError):
        pytest.skip("needs a file system with access control lists")
    with replace_atomically(path) as temp_path:
        temp_path.write_text("new")
    assert os.getxattr(path, ACL_ATTRIBUTE) == acl


@pytest.mark.parametrize("output_mode, journal_mode", [(0o600, 0o600), (0o440, 0o640)])
def test_a_restored_journal_takes_the_permissions_of_the_output(ws, provider, other_group, output_mode, journal_mode):
    ws.job(prompt_rows(1))
    ws.run()
    os.chown(ws.folder / "out.parquet", -1, other_group)
    (ws.folder / "out.parquet").chmod(output_mode)
    ws.lose_journal()
    ws.input(prompt_rows(2))
    seen = []
    provider.script = lambda request: seen.extend(
        (mode(path), path.stat().st_gid) for path in ws.folder.glob(f"{JOURNAL}*")
    )
    ws.run()
    assert seen == [(journal_mode, other_group)] * 3


def test_an_output_that_is_written_again_from_a_private_journal_is_private(ws):
    ws.job(prompt_rows(1))
    ws.run()
    (ws.folder / JOURNAL).chmod(0o600)
    (ws.folder / "out.parquet").unlink()
    ws.run()
    assert mode(ws.folder / "out.parquet") == 0o600


def test_the_backup_of_a_damaged_private_output_is_private(ws):
    ws.job(prompt_rows(1))
    ws.run()
    output = ws.folder / "out.parquet"
    output.chmod(0o600)
    data = output.read_bytes()
    output.write_bytes(data[:8] + bytes(50) + data[58:])
    ws.run()
    (backup,) = ws.folder.glob("out.changed-*")
    assert (mode(output), mode(backup)) == (0o600, 0o600)


def test_a_private_journal_that_is_deleted_during_a_run_comes_back_private(ws, provider):
    ws.job(prompt_rows(1))
    ws.run()
    (ws.folder / JOURNAL).chmod(0o600)
    ws.input(prompt_rows(2))
    provider.script = lambda request: ws.lose_journal()
    with suppress(BulkgenError):
        ws.run()
    assert mode(ws.folder / JOURNAL) == 0o600
