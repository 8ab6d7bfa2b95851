"""Tests the line that shows a run's progress."""

import io

import pytest

from bulkgen.cli.progress import ConsoleObserver
from bulkgen.cli.terminal import Terminal
from bulkgen.runtime import Progress


@pytest.mark.parametrize(
    ("bottleneck", "expected"),
    [
        ("the most in flight", "held back by bulkgen's limit on concurrent requests"),
        ("the budget", "held back by the budget"),
        ("ramping up", "ramping up"),
    ],
)
def test_the_bottleneck_is_named_as_in_the_summary(monkeypatch, bottleneck, expected):
    monkeypatch.setattr("bulkgen.cli.progress.PROGRESS_LINE_INTERVAL_S", 0)
    stream = io.StringIO()
    observer = ConsoleObserver(Terminal(stream), Terminal(stream), quiet=False, verbose=False)
    observer.on_progress(Progress(total=10, in_flight=4, bottleneck=bottleneck))
    assert stream.getvalue().endswith(f"4 in flight, {expected}\n")
