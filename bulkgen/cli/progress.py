"""Show a running command on stderr, with a progress bar on a terminal and an occasional line anywhere else."""

import time
from typing import Any

from bulkgen.cli.terminal import Terminal, escape_controls
from bulkgen.runtime import Observer, Progress
from bulkgen.text import format_cost, format_count, format_rate, format_seconds

PROGRESS_LINE_INTERVAL_S = 30
MIGRATION_LINE_INTERVAL_S = 3
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} [{remaining} left, {rate_noinv_fmt}{postfix}]"
# These values of `held_by` are too short to be understood in a sentence.
BOTTLENECK_NAMES = {
    "the first reply": "the wait for the first reply",
    "the most in flight": "bulkgen's limit on concurrent requests",
    "the provider's cap in flight": "the provider's limit on concurrent requests",
    "concurrency": "the concurrency setting",
}


class ConsoleObserver(Observer):
    """The command line's observer. If it is `quiet`, it holds warnings back in case the command ends badly."""

    def __init__(self, stdout: Terminal, stderr: Terminal, *, quiet: bool, verbose: bool) -> None:
        self._stdout = stdout
        self._stderr = stderr
        self._quiet = quiet
        self._verbose = verbose
        self._held_warnings: list[str] = []
        self._bar: Any = None
        self._status_line: Any = None
        self._started_at = time.monotonic()
        self._last_line_at = self._started_at
        self._step = ""

    def info(self, message: str) -> None:
        if not self._quiet:
            self._stdout.print(message)

    def warn(self, message: str) -> None:
        if self._quiet:
            self._held_warnings.append(message)
        else:
            self.alert(message)

    def alert(self, message: str) -> None:
        self._write_line(self._stderr.format(message, label="warning: ", color="yellow"))

    def on_retry(self, message: str) -> None:
        if self._verbose:
            self._write_line(self._stderr.format(message, color="dim"))

    def on_progress(self, progress: Progress) -> None:
        if self._quiet:
            return
        if progress.step != self._step:
            # Each step has its own rows and its own rate.
            self.close()
            self._step = progress.step
            self._started_at = time.monotonic()
        if self._stderr.is_tty:
            self._draw_bar(progress)
        elif self._is_line_due(PROGRESS_LINE_INTERVAL_S):
            rate = progress.done and progress.done / (time.monotonic() - self._started_at)
            remaining = f", {format_seconds((progress.total - progress.done) / rate)} left" if rate else ""
            rows = f"{progress.done:,}/{progress.total:,} rows, {format_rate(rate)}{remaining}"
            self._write_line(
                f"{_format_step(progress)}{rows}, {_format_totals(progress)}; {_format_activity(progress)}"
            )

    def on_migration(self, fraction_done: float) -> None:
        if not self._quiet and self._is_line_due(MIGRATION_LINE_INTERVAL_S):
            self._write_line(f"Upgrading the journal to this version's format: {fraction_done:.0%}")

    def flush_warnings(self) -> None:
        while self._held_warnings:
            self.alert(self._held_warnings.pop(0))

    def close(self) -> None:
        if self._bar is not None:
            self._status_line.close()
            self._bar.close()
            self._bar = None

    def _is_line_due(self, interval_s: float) -> bool:
        """Return whether this long has passed since the last progress line. If it has, a new interval starts."""
        now = time.monotonic()
        if now - self._last_line_at < interval_s:
            return False
        self._last_line_at = now
        return True

    def _write_line(self, line: str) -> None:
        try:
            if self._bar:
                self._bar.write(line, file=self._stderr.stream)
            else:
                self._stderr.write_line(line)
        except OSError:
            # The reader has gone away, and that must not cost the replies in flight.
            self._quiet = True

    def _draw_bar(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm import tqdm

            common: dict[str, Any] = {"file": self._stderr.stream, "leave": False, "dynamic_ncols": True, "miniters": 0}
            self._bar = tqdm(total=progress.total, unit=" rows", bar_format=BAR_FORMAT, smoothing=0, **common)
            self._status_line = tqdm(bar_format="{desc}", position=1, **common)
        self._bar.total = progress.total
        self._bar.set_postfix_str(_format_totals(progress), refresh=False)
        self._bar.update(progress.done - self._bar.n)
        self._status_line.set_description_str(_format_step(progress) + _format_activity(progress))


def describe_bottleneck(held_by: str) -> str:
    return BOTTLENECK_NAMES.get(held_by, held_by)


def _format_step(progress: Progress) -> str:
    return f"{progress.step}: " if progress.step else ""


def _format_totals(progress: Progress) -> str:
    if progress.cost_usd is None:
        return f"{progress.failed:,} failed, {progress.tokens:,} tokens"
    return f"{progress.failed:,} failed, {format_cost(progress.cost_usd, progress.unpriced_requests)}"


def _format_activity(progress: Progress) -> str:
    if progress.open_batches and not progress.in_flight:
        batches = "batch" if progress.open_batches == 1 else "batches"
        return f"{format_count(progress.in_batches, 'request')} in {progress.open_batches:,} open {batches}"
    if progress.endpoints:
        return "; ".join(f"{escape_controls(name)}: {activity}" for name, activity in progress.endpoints.items())
    parts = [f"{progress.in_flight} in flight"]
    if progress.learned_per_second:
        parts.append(f"limit about {format_rate(progress.learned_per_second)}")
    if progress.bottleneck == "ramping up":
        parts.append(progress.bottleneck)
    elif progress.bottleneck:
        parts.append(f"held back by {describe_bottleneck(progress.bottleneck)}")
    return ", ".join(parts)
