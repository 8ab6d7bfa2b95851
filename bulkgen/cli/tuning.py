"""Settings of the whole process. The command makes them for itself, and never for a host program."""

import gc
import os
import sys


def tune_process() -> None:
    # Rows make no cycles, so frequent collection only costs time.
    gc.set_threshold(100_000, 20, 100)
    # Arrow's own allocator keeps tens of megabytes that it has freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def do_without_numpy() -> None:
    """Arrow loads NumPy and pandas if they are installed, which takes a third of a second and 50 MB for nothing.

    This must come before Arrow is imported, and is not for a process that runs Ray or the job's own code.
    """
    sys.modules.setdefault("numpy", None)  # type: ignore[arg-type]
