"""Write text to a terminal, so that nothing from a row, a model or a provider can move the cursor or change colors."""

import os
import re
import shutil
import textwrap
from collections.abc import Container
from typing import TextIO

# This matches the control characters except tab and newline, the bidirectional overrides, and lone surrogates.
UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
ANSI_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}
MAX_WIDTH = 100
MIN_WIDTH = 20


class Terminal:
    """An output stream. Text is wrapped and colored only on a TTY, so that a log has one line for each message."""

    def __init__(self, stream: TextIO, *, ignore_errors: bool = False) -> None:
        self.stream = stream
        self.is_tty = stream.isatty()
        self._ignore_errors = ignore_errors
        self._uses_color = self.is_tty and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def print(
        self, text: str = "", *, label: str = "", color: str | None = None, indent: int = 0, wrap: bool = True
    ) -> None:
        self.write_line(self.format(text, label=label, color=color, indent=indent, wrap=wrap))

    def print_field(self, name: str, text: str, color: str = "bold", *, wrap: bool = True) -> None:
        """Print a text after a name, which is padded so that the texts of several fields line up."""
        self.print(text, label=f"{name:<9} ", color=color, wrap=wrap)

    def print_table(self, rows: list[list[str]], left_aligned: Container[int]) -> None:
        """Print a table whose first row is its header. Columns are aligned right unless their index is listed."""
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for number, row in enumerate(rows):
            cells = [
                cell.ljust(widths[index]) if index in left_aligned else cell.rjust(widths[index])
                for index, cell in enumerate(row)
            ]
            self.print("  ".join(cells).rstrip(), color=None if number else "bold", wrap=False)

    def format(
        self, text: str, *, label: str = "", color: str | None = None, indent: int = 0, wrap: bool = True
    ) -> str:
        """Escape, wrap and color a text.

        The color applies to the label, or to the text if there is no label. Turn off `wrap` for a command to be copied.
        """
        prefix = " " * indent + escape_controls(label)
        width = min(MAX_WIDTH, shutil.get_terminal_size().columns - 1) - len(prefix)
        lines = []
        for line in escape_controls(text).split("\n"):
            if wrap and self.is_tty and len(line) > width:
                lines += textwrap.wrap(line, max(MIN_WIDTH, width), break_long_words=False, break_on_hyphens=False)
            else:
                lines.append(line)
        body = ("\n" + " " * len(prefix)).join(lines)
        if label:
            return self._colorize(prefix, color) + body
        return prefix + self._colorize(body, color)

    def write_line(self, line: str) -> None:
        """Write a line. A closed pipe or terminal is no error. A full disk is, unless errors are ignored."""
        try:
            print(line, file=self.stream, flush=True)
        except OSError as error:
            redirect_to_devnull(self.stream.fileno())
            if not (self._ignore_errors or self.is_tty or isinstance(error, BrokenPipeError)):
                raise

    def _colorize(self, text: str, color: str | None) -> str:
        return f"\x1b[{ANSI_CODES[color]}m{text}\x1b[0m" if color and self._uses_color else text


def escape_controls(text: str) -> str:
    """Replace each unsafe character with its escape sequence."""
    return UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def redirect_to_devnull(descriptor: int) -> None:
    devnull = os.open(os.devnull, os.O_RDWR)
    if devnull != descriptor:
        os.dup2(devnull, descriptor)
        os.close(devnull)
