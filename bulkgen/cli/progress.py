"""A run as it goes, on stderr: a bar on a terminal, else a plain line now and then."""

import time
from typing import Any

from bulkgen.cli.terminal import Screen, escape_controls
from bulkgen.runtime import Observer, Progress
from bulkgen.text import count_of, format_cost, format_rate, format_seconds

PLAIN_EVERY_S = 30
UPGRADE_EVERY_S = 3
BAR = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} [{remaining} left, {rate_noinv_fmt}{postfix}]"


class ProgressView(Observer):
    """When `quiet`, warnings are held back until `release`, which is for a run that ends badly."""

    def __init__(self, screen: Screen, *, quiet: bool = False, verbose: bool = False) -> None:
        self._screen, self._quiet, self._verbose = screen, quiet, verbose
        self._held: list[str] = []
        self._bar: Any = None
        self._note: Any = None
        self._started = self._printed = time.monotonic()

    def warn(self, message: str) -> None:
        line = self._screen.format(message, label="warning: ", colour="yellow")
        if self._quiet:
            self._held.append(line)
        else:
            self._write(line)

    def alert(self, message: str) -> None:
        self._write(self._screen.format(message, label="warning: ", colour="yellow"))

    def retrying(self, message: str) -> None:
        if self._verbose:
            self._write(self._screen.format(message, colour="dim"))

    def upgrading(self, share_done: float) -> None:
        if not self._quiet and (now := time.monotonic()) - self._printed >= UPGRADE_EVERY_S:
            self._printed = now
            self._write(f"Bringing the journal to this version's format: {share_done:.0%}")

    def release(self) -> None:
        while self._held:
            self._write(self._held.pop(0))

    def _write(self, line: str) -> None:
        try:
            if self._bar:
                self._bar.write(line, file=self._screen.stream)
            else:
                self._screen.write(line)
        except OSError:  # whoever was reading has gone, which must not cost the replies in flight
            self._quiet = True

    def progress(self, progress: Progress) -> None:
        if self._quiet:
            return
        if self._screen.is_terminal:
            self._draw(progress)
        elif (now := time.monotonic()) - self._printed >= PLAIN_EVERY_S:
            self._printed, rate = now, progress.done / (now - self._started)
            left = f", {format_seconds((progress.total - progress.done) / rate)} left" if rate else ""
            rows = f"{progress.done:,}/{progress.total:,} rows, {format_rate(rate)}{left}"
            self._write(f"{rows}, {_tally(progress)}; {_pace(progress)}")

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm import tqdm

            shared: dict[str, Any] = {"file": self._screen.stream, "leave": False, "dynamic_ncols": True, "miniters": 0}
            self._bar = tqdm(total=progress.total, unit=" rows", bar_format=BAR, smoothing=0, **shared)
            self._note = tqdm(bar_format="{desc}", position=1, **shared)
        self._bar.total = progress.total
        self._bar.set_postfix_str(_tally(progress), refresh=False)
        self._bar.update(progress.done - self._bar.n)
        self._note.set_description_str(_pace(progress))

    def close(self) -> None:
        if self._bar is not None:
            self._note.close()
            self._bar.close()
            self._bar = None


def _tally(progress: Progress) -> str:
    spend = (
        f"{progress.tokens:,} tokens"
        if progress.cost_usd is None
        else format_cost(progress.cost_usd, progress.unpriced)
    )
    return f"{progress.failed:,} failed, {spend}"


def _pace(progress: Progress) -> str:
    if progress.open_batches and not progress.in_flight:
        return (
            f"{count_of(progress.in_batches, 'request')} in {progress.open_batches:,} open "
            f"{'batch' if progress.open_batches == 1 else 'batches'}"
        )
    if progress.endpoints:
        return "; ".join(f"{escape_controls(name)}: {doing}" for name, doing in progress.endpoints.items())
    found = f", limit about {format_rate(progress.found_per_second)}" if progress.found_per_second else ""
    return f"{progress.in_flight} in flight{found}" + (f", held by {progress.held_by}" if progress.held_by else "")
