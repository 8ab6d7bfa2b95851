"""A command's ties to the process: its streams and its signals."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from bulkgen.cli.terminal import Screen, point_at_nothing

if TYPE_CHECKING:
    from bulkgen.cli.progress import ProgressView
    from bulkgen.runtime import Interrupts


class Console:
    def __init__(self) -> None:
        for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
            if getattr(sys, name) is None:  # left closed, its number would go to the journal, and prints with it
                point_at_nothing(descriptor)
                setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        self.out, self.err = Screen(sys.stdout), Screen(sys.stderr, is_dispensable=True)
        self.as_json = False
        self.signal_code = 0
        self._view: ProgressView | None = None

    @contextmanager
    def watching(
        self, *, as_json: bool = False, quiet: bool = False, verbose: bool = False
    ) -> Iterator["ProgressView"]:
        from bulkgen.cli.progress import ProgressView

        self.as_json, self._view = as_json, ProgressView(self.err, quiet=quiet, verbose=verbose)
        try:
            with redirect_stdout(sys.stderr):  # what a tool prints must not land in the summary
                yield self._view
        finally:
            self._view.close()

    def interrupts(self) -> "Interrupts":
        from bulkgen.runtime import Interrupts

        interrupts = Interrupts()

        def on_signal(number: int, _: object) -> None:
            self.signal_code = interrupts.exit_code = self.signal_code or 128 + number
            interrupts.add()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        return interrupts

    def print_json(self, value: object) -> None:
        import json

        import msgspec

        self.out.write(json.dumps(msgspec.to_builtins(value)))

    def stopped(self, reason: str, message: str) -> None:
        self.err.say(message, label=f"stopped ({reason}): ", colour="red")

    def fail(self, message: str, code: int) -> int:
        if self._view:
            self._view.release()
        self.err.say(message, label="error: ", colour="red")
        if self.as_json:
            self.print_json({"error": message, "exit_code": code, "stopped": "signal" if self.signal_code else None})
        return code
