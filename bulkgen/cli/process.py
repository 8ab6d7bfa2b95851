"""Runs one command, and ends the process with its exit code."""

import gc
import os
import signal
import sys
import threading
from contextlib import suppress

import click

from bulkgen.cli.commands import bulkgen
from bulkgen.cli.console import Console
from bulkgen.cli.terminal import point_at_nothing
from bulkgen.cli.tuning import tune_process
from bulkgen.errors import BulkgenError

EXIT_WAIT_S = 3


def run_and_exit() -> None:
    tune_process()
    console = Console()
    code = _outcome(console)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # or Python would try again at exit, and change the exit code
            point_at_nothing(stream.fileno())
    # Python waits at exit for threads that a tool left behind, which may be for ever.
    last_resort = threading.Timer(EXIT_WAIT_S, os._exit, [code])
    last_resort.daemon = True
    last_resort.start()
    gc.freeze()  # spares the last collection
    sys.exit(code)


def _outcome(console: Console) -> int:
    try:
        return int(bulkgen.main(prog_name="bulkgen", obj=console, standalone_mode=False) or 0)
    except click.ClickException as error:
        with suppress(OSError):
            error.show()
        return error.exit_code
    except click.Abort:
        return 128 + signal.SIGINT
    except BulkgenError as error:
        return console.fail(str(error), console.signal_code or error.exit_code)
    except OSError as error:
        return console.fail(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.", 1)
