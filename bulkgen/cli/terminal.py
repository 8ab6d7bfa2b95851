"""Text for a terminal. What came from a row, a model or a provider cannot move the cursor or change colours."""

import os
import re
import shutil
import textwrap
from typing import TextIO

# Control characters but tab and newline, marks that reverse the direction of text, and lone surrogates.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
COLOURS = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}
WIDEST = 100
NARROWEST = 20


def escape_controls(text: str) -> str:
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def point_at_nothing(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    if nothing != descriptor:
        os.dup2(nothing, descriptor)
        os.close(nothing)


class Screen:
    """Wraps and colours only on a terminal, so that logs keep one line for each message."""

    def __init__(self, stream: TextIO, *, is_dispensable: bool = False) -> None:
        self.stream, self._is_dispensable = stream, is_dispensable
        self.is_terminal = stream.isatty()
        self._coloured = self.is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def format(
        self, text: str, *, label: str = "", colour: str | None = None, indent: int = 0, wrap: bool = True
    ) -> str:
        """`colour` is for the label, or for the text where there is none. A command to copy must not `wrap`."""
        lead, width = " " * indent + escape_controls(label), min(WIDEST, shutil.get_terminal_size().columns - 1)
        lines = []
        for line in escape_controls(text).split("\n"):
            fits = not (wrap and self.is_terminal) or len(lead) + len(line) <= width
            room = max(NARROWEST, width - len(lead))
            lines += [line] if fits else textwrap.wrap(line, room, break_long_words=False, break_on_hyphens=False)
        body = ("\n" + " " * len(lead)).join(lines)
        return self._painted(lead, colour) + body if label else lead + self._painted(body, colour)

    def _painted(self, text: str, colour: str | None) -> str:
        return f"\x1b[{COLOURS[colour]}m{text}\x1b[0m" if colour and self._coloured else text

    def say(
        self, text: str = "", *, label: str = "", colour: str | None = None, indent: int = 0, wrap: bool = True
    ) -> None:
        self.write(self.format(text, label=label, colour=colour, indent=indent, wrap=wrap))

    def write(self, line: str) -> None:
        """A reader that has gone changes nothing. A full disk is an error, unless the stream is dispensable."""
        try:
            print(line, file=self.stream, flush=True)
        except OSError as error:
            point_at_nothing(self.stream.fileno())
            if not (self._is_dispensable or isinstance(error, BrokenPipeError)):
                raise

    def field(self, name: str, text: str, colour: str = "bold", *, wrap: bool = True) -> None:
        self.say(text, label=f"{name:<9} ", colour=colour, wrap=wrap)
