"""Run one command, and end the process with its exit code.

The settings here affect the whole process, so the Python interface never applies them to a host program.
"""

import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import click

from bulkgen.cli.commands import bulkgen
from bulkgen.cli.console import Console
from bulkgen.cli.terminal import redirect_to_devnull
from bulkgen.errors import BulkgenError, JobError, uses_flags

EXIT_TIMEOUT_S = 3


def run_and_exit() -> None:
    # Arrow's own allocator holds on to tens of megabytes that it has freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    uses_flags.set(True)

    exit_code = _run_command(Console())

    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Otherwise Python would flush again at exit, fail, and change the exit code.
            redirect_to_devnull(stream.fileno())
    # At exit, Python waits for any threads that a tool has left behind, and they may never end.
    forced_exit = threading.Timer(EXIT_TIMEOUT_S, os._exit, [exit_code])
    forced_exit.daemon = True
    forced_exit.start()
    # This skips the final garbage collection.
    gc.freeze()
    sys.exit(exit_code)


def _run_command(console: Console) -> int:
    try:
        return int(bulkgen.main(prog_name="bulkgen", obj=console, standalone_mode=False) or 0)
    except click.ClickException as error:
        with suppress(OSError):
            error.show()
        _notify_of_usage_error(console, sys.argv[1:])
        return error.exit_code
    except click.Abort:
        return 128 + signal.SIGINT
    except BulkgenError as error:
        message = str(error)
        exit_code = console.signal_exit_code or error.exit_code
    except OSError as error:
        filename = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror or error}{filename}."
        exit_code = 1
    console.print_error(message, exit_code)
    return exit_code


def _notify_of_usage_error(console: Console, arguments: list[str]) -> None:
    """Send the notice of a `run` or `retry` whose flags could not be parsed, if they name a job file."""
    if arguments[:1] not in (["run"], ["retry"]):
        return

    from bulkgen.commands.unattended.notify import notify_of_error
    from bulkgen.config.notify import load_webhook_urls

    for argument in arguments[1:]:
        if urls := load_webhook_urls(argument, {}, Path()):
            with console.open_context() as context:
                notify_of_error(JobError(), urls, argument, context)
            return
