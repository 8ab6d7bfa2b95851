"""Runs, spend and undo, for a person to read."""

from datetime import UTC, datetime
from itertools import takewhile
from typing import TYPE_CHECKING

from bulkgen.cli.print_summary import print_row_counts
from bulkgen.cli.terminal import Screen
from bulkgen.records import Json
from bulkgen.text import count_of, format_cost, format_seconds, shorten

if TYPE_CHECKING:
    from bulkgen.commands.runs import RunLine
    from bulkgen.commands.undo import Undone


def ending_of(run: "RunLine") -> str:
    """Of one that went wrong."""
    endings = {None: "was cut off", 1: "failed", 2: "was refused", 3: "left failed rows"}
    if run.stopped == "batch":
        return "left batches open"
    return endings.get(run.exit_code, "stopped early")


def print_last_run(screen: Screen, run: "RunLine | None") -> None:
    if run and run.went_wrong:
        code = "" if run.exit_code is None else f" (exit {run.exit_code})"
        screen.field("Last run", f"{run.started_at:%Y-%m-%d %H:%M} UTC, {ending_of(run)}{code}: {run.message}", "red")


def print_runs(screen: Screen, runs: list["RunLine"]) -> None:
    lines = [["Run", "Started (UTC)", "Took", "Exit", "Requests", "Cost", "Changed", ""]]
    for run in runs:
        remarks = [
            {"run": "", "restore": "taken over from the output"}.get(run.command, run.command),
            "undone" if run.undone else "",
            shorten(run.message or "", 160),
        ]
        lines.append(
            [
                str(run.run),
                f"{run.started_at:%Y-%m-%d %H:%M}",
                "" if run.seconds is None else format_seconds(run.seconds),
                "" if run.exit_code is None else str(run.exit_code),
                f"{run.requests:,}",
                format_cost(run.cost_usd, run.unpriced_requests) if run.requests else "",
                f"{run.changed:,}",
                "; ".join(filter(None, remarks)),
            ]
        )
    _print_table(screen, lines, text_columns={1, 7})


def print_spend(screen: Screen, spend: list[Json]) -> None:
    screen.say()
    if not spend:
        screen.say("No request was made in that time.")
        return
    keys = list(takewhile(lambda name: name != "requests", spend[0]))
    lines = [[*map(str.title, keys), "Requests", "Tokens in", "Tokens out", "Cost"]]
    for line in spend:
        figures = [f"{line[name]:,}" for name in ("requests", "prompt_tokens", "completion_tokens")]
        names = [shorten(str(line[key] or "unknown"), 60) for key in keys]
        lines.append([*names, *figures, format_cost(line["cost_usd"], line["unpriced_requests"])])
    _print_table(screen, lines, text_columns=set(range(len(keys))))


def print_undone(screen: Screen, undone: "Undone") -> None:
    run = f"Run {undone.run}, of {datetime.fromtimestamp(undone.started_at, UTC):%Y-%m-%d %H:%M} UTC"
    withdrawn = "it was undone before" if undone.is_repeated else f"{count_of(undone.withdrawn, 'answer')} withdrawn"
    kept = f"; {undone.kept:,} stay, since an editor has decided on them" if undone.kept else ""
    screen.field("Undone", f"{run}: {withdrawn}{kept}")
    print_row_counts(screen, undone.summary)
    steps = []
    if undone.summary.batches:
        steps.append("A batch is open, and the next run would publish its answers: `bulkgen cancel`, and undo again.")
    if undone.summary.pending or undone.kept:
        steps.append("Put the earlier job or feed back and run, which brings the earlier texts back for free.")
    if undone.summary.pending:
        steps.append("Else the next run buys the pending rows again, if they are few or max_changed allows.")
    steps.append("A shop keeps what it has imported, until you fill and import again.")
    screen.field("Next", " ".join(steps))


def _print_table(screen: Screen, lines: list[list[str]], text_columns: set[int]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, cells in enumerate(lines):
        padded = (
            cell.ljust(widths[at]) if at in text_columns else cell.rjust(widths[at]) for at, cell in enumerate(cells)
        )
        screen.say("  ".join(padded).rstrip(), colour=None if number else "bold", wrap=False)
