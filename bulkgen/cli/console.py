"""The streams and the signals of the process, and the flags that decide what is printed.

The modules for jobs, results and progress are imported where they are used, to keep `--help` quick.
"""

import io
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, cast

import msgspec

from bulkgen.cli.terminal import Terminal, redirect_to_devnull
from bulkgen.runtime import Interrupts, RunContext

if TYPE_CHECKING:
    from bulkgen.cli.job import CliJob
    from bulkgen.cli.progress import ConsoleObserver
    from bulkgen.results import Summary


class Console:
    """The object that click passes to every command."""

    def __init__(self) -> None:
        _prepare_standard_streams()
        self.stdout = Terminal(sys.stdout)
        self.stderr = Terminal(sys.stderr, ignore_errors=True)
        # The flags `--json`, `--quiet` and `--verbose` set these.
        self.as_json = False
        self.quiet = False
        self.verbose = False
        # This is 128 plus the number of the first signal that was caught, or 0.
        self.signal_exit_code = 0
        self._interrupts = Interrupts()
        self._observer: ConsoleObserver | None = None

    def create_job(self, target: str, flags: dict[str, Any] | None = None) -> "CliJob":
        from bulkgen.cli.job import CliJob

        return CliJob(self, target, flags or {})

    def catch_signals(self) -> None:
        """Turn SIGINT, SIGTERM and SIGHUP into interrupts, so that a command which writes can stop safely."""

        def on_signal(number: int, _: object) -> None:
            self.signal_exit_code = self.signal_exit_code or 128 + number
            self._interrupts.exit_code = self.signal_exit_code
            self._interrupts.add()

        def on_hangup(number: int, frame: object) -> None:
            # Closing a terminal can send several signals, and nobody means them as a request to give up the replies.
            if not self._interrupts.count:
                on_signal(number, frame)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        # Under nohup the signal is ignored, and the run is meant to go on.
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, on_hangup)

    @contextmanager
    def open_context(self) -> Iterator[RunContext]:
        """Yield the context for a command, and remove its progress bar afterwards."""
        from bulkgen.cli.progress import ConsoleObserver

        # With `--json`, standard output holds nothing but the result.
        messages = self.stderr if self.as_json else self.stdout
        self._observer = ConsoleObserver(messages, self.stderr, quiet=self.quiet, verbose=self.verbose)
        try:
            # Whatever the job's tools print must not get mixed into the result.
            with redirect_stdout(sys.stderr):
                yield RunContext(self._observer, self._interrupts)
        finally:
            self._observer.close()

    def flush_warnings(self) -> None:
        """Print the warnings that `--quiet` has held back."""
        if self._observer:
            self._observer.flush_warnings()

    def print_text(self, result: object) -> None:
        from bulkgen.cli.printing import print_result

        print_result(self.stdout, result)

    def print_json(self, value: object) -> None:
        from bulkgen.results import to_json_fields

        self.stdout.write_line(json.dumps(msgspec.to_builtins(to_json_fields(value))))

    def print_stop(self, reason: str, message: str | None) -> None:
        self.stderr.print(message or "", label=f"stopped ({reason}): ", color="red")

    def print_error(self, message: str, exit_code: int, summary: "Summary | None" = None) -> None:
        from bulkgen.results import to_json_fields

        self.flush_warnings()
        self.stderr.print(message, label="error: ", color="red")
        if self.as_json:
            stopped = "signal" if self.signal_exit_code else None
            fields = cast(dict[str, object], to_json_fields(summary)) if summary else {}
            self.print_json({"error": message, "exit_code": exit_code, "stopped": stopped} | fields)


def _prepare_standard_streams() -> None:
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        # If a stream stayed closed, the journal could get its descriptor, and printing would then corrupt the journal.
        if getattr(sys, name) is None:
            redirect_to_devnull(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
