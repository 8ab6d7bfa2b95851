"""The runs and the periods whose changes the reader of a report can choose."""

import math
from collections.abc import Sequence

from bulkgen.output.pages.report import Period
from bulkgen.records import DAY_S
from bulkgen.results import RunInfo

PERIOD_LENGTHS_S = {"24 hours": DAY_S, "7 days": 7 * DAY_S, "30 days": 30 * DAY_S}
MAX_SINGLE_RUNS = 30
COMMAND_NAMES = {"apply": "editors' decisions"}


def list_periods(runs: Sequence[RunInfo]) -> list[Period]:
    """List the periods, and then the latest runs that changed any text. The first in the list is the default.

    A period ends with the job's last activity, so a report says the same whenever it is written. There are none
    until a run has followed the one that wrote the first texts.
    """
    is_restored = any(run.command == "restore" for run in runs)
    runs = [run for run in runs if run.command not in ("preview", "restore")]
    # Every text is new in a job's first run. A period that began with it would hide each later change among those.
    first_texts_run = 0 if is_restored else next((run.run for run in runs if run.changed), math.inf)
    later_runs = [run for run in runs if run.run > first_texts_run]
    if not later_runs:
        return []
    last = later_runs[-1]
    end = last.started_at.timestamp() + (last.seconds or 0)
    periods: list[Period] = []
    for name, length_s in PERIOD_LENGTHS_S.items():
        first = next((run for run in later_runs if _find_time(run) > end - length_s), last)
        if not periods or first.run < periods[-1].first_run:
            span = f"run {last.run}" if first is last else f"runs {first.run} to {last.run}"
            note = f"This covers {span}, from {_format_start(first)}"
            if first is later_runs[0] and not is_restored:
                note += f". The texts are compared with the job's first ones, from run {first_texts_run}"
            periods.append(Period(f"The last {name} of activity", note, first.run, last.run))
    for run in reversed([run for run in runs if run.changed][-MAX_SINGLE_RUNS:]):
        name = f"Run {run.run}, {run.started_at:%d %b %H:%M}"
        if run.command != "run":
            name += f" ({COMMAND_NAMES.get(run.command, run.command)})"
        note = f"Run {run.run} started at {_format_start(run)}{', and was undone' if run.undone else ''}"
        periods.append(Period(name, note, run.run, run.run))
    return periods


def _find_time(run: RunInfo) -> float:
    """Return the time that a run counts from.

    That is its start, so that the end of yesterday's nightly run is not among today's. A run that waited long for a
    batch counts from half a day before its end.
    """
    return run.started_at.timestamp() + max(0, (run.seconds or 0) - DAY_S / 2)


def _format_start(run: RunInfo) -> str:
    return f"{run.started_at:%Y-%m-%d %H:%M} UTC"
