"""Finds the files that an output's manifest names."""

import os
from pathlib import Path

from bulkgen.config.documents import default_journal_path
from bulkgen.io.sources import is_local_path
from bulkgen.io.storage import is_remote
from bulkgen.records import Manifest


def resolve_against_output(output: str, name: str) -> str:
    """Resolve a path from an output's manifest, which is relative to the output's folder."""
    if is_remote(output) or not is_local_path(name):
        return name
    return str(Path(output).parent / name)


def find_journal(output: str, manifest: Manifest | None) -> str:
    """Return the journal of an output that is named without its job.

    A remote output names a path on the machine that wrote it. After a kill or a failed upload, only that journal has
    the latest answers and withdrawals, so a command on that machine must find it from any folder.
    """
    default = default_journal_path(output, Path())
    if manifest is None or Path(default).exists():
        return default
    journal = resolve_against_output(output, manifest.journal)
    return default if is_remote(output) and not os.access(journal, os.R_OK) else journal
