"""What a Python program hears of a run: log records, and a bar in a notebook or on a terminal."""

import logging
import sys
import warnings
from typing import Any

from bulkgen.runtime import Observer, Progress
from bulkgen.text import format_cost


class Logged(Observer):
    def __init__(self) -> None:
        self._is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._latest: Progress | None = None
        self._bar: Any = None

    def warn(self, message: str) -> None:
        logging.getLogger("bulkgen").warning("%s", message)

    def retrying(self, message: str) -> None:
        logging.getLogger("bulkgen").info("%s", message)

    def progress(self, progress: Progress) -> None:
        self._latest = progress

    def draw(self) -> None:
        """On the caller's thread, since a notebook shows what other threads print under whichever cell runs next."""
        if not (self._is_watched and (progress := self._latest)):
            return
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # without ipywidgets it falls back to text, and says so
                from tqdm.auto import tqdm

                self._bar = tqdm(total=progress.total, unit=" rows")
        self._bar.total = progress.total
        self._bar.set_postfix_str(
            f"{progress.failed:,} failed, {format_cost(progress.cost_usd, progress.unpriced)}", refresh=False
        )
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        self.draw()
        if self._bar is not None:
            self._bar.close()
