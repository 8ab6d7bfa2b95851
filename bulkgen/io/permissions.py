"""Opens a file to the same people as the one that it replaces or was restored from, and to no others."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# The umask is applied to this.
NEW_FILE_MODE = 0o666
OWNER_ONLY_MODE = 0o600
# Linux keeps a file's access control list in this extended attribute.
ACL_ATTRIBUTE = "system.posix_acl_access"


class Permissions(NamedTuple):
    """Who may read and write a file."""

    mode: int
    owner: int
    group: int
    acl: bytes | None

    def writable(self) -> "Permissions":
        """Return these permissions, with the owner allowed to read and write."""
        return self._replace(mode=self.mode | OWNER_ONLY_MODE)


def read_permissions(path: Path) -> Permissions | None:
    """Return a file's permissions, or None if it does not exist."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    acl = None
    if sys.platform == "linux":
        with suppress(OSError):  # Most files have no list.
            acl = os.getxattr(path, ACL_ATTRIBUTE)
    return Permissions(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)


def create_file(path: Path, *, private: bool) -> None:
    """Create an empty file, which follows the umask unless it is private. Raise FileExistsError if there is one.

    Narrowing the permissions later would be too late, because anyone who had opened the file could go on reading it.
    """
    path.touch(OWNER_ONLY_MODE if private else NEW_FILE_MODE, exist_ok=False)


def apply_permissions(path: Path, permissions: Permissions) -> None:
    """Give a file these permissions, as far as this user and the file system allow.

    The file is not opened, because closing it again would release the locks that SQLite holds on it.
    """
    mode = permissions.mode
    has_group = _set_group(path, permissions.group)
    if not has_group:
        # The members of the group that the file has instead get no more than everyone else.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if sys.platform == "linux":
        with suppress(OSError):
            if permissions.acl and has_group:
                os.setxattr(path, ACL_ATTRIBUTE, permissions.acl)
            else:
                os.removexattr(path, ACL_ATTRIBUTE)  # A new file may inherit a list from its folder.
    with suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode)
    if sys.platform != "win32":
        with suppress(OSError):  # Only root may give a file away.
            os.chown(path, permissions.owner, -1)


def _set_group(path: Path, group: int) -> bool:
    """Try to give the file this group, and return whether it has it."""
    if sys.platform != "win32":
        with suppress(OSError):  # The user may not be a member.
            os.chown(path, -1, group)
    return path.stat().st_gid == group
