"""An editor's round, in the terminal and as a page."""

from typing import TYPE_CHECKING

from bulkgen.cli.print_summary import print_row_counts
from bulkgen.cli.terminal import Screen
from bulkgen.text import count_of, shorten

if TYPE_CHECKING:
    from bulkgen.commands.apply import Applied
    from bulkgen.commands.fill import Filled
    from bulkgen.commands.review import ReviewPage


def review_page(page: "ReviewPage") -> str:
    from bulkgen.output.pages.layout import render  # Jinja is slow to load

    return render("review.html", [page.pack], page=page)


def print_applied(screen: Screen, applied: "Applied") -> None:
    kinds = ("approved", "edited", "rejected", "outdated", "invalid")
    counts = [f"{getattr(applied, kind):,} {kind}" for kind in kinds if getattr(applied, kind)]
    screen.field("Decisions", ", ".join(counts) or "none that is new", "yellow" if applied.problems else "green")
    for problem in applied.problems:
        where = f"{shorten(problem.id, 60)}, line {problem.line}".lstrip(", ")
        screen.field(problem.kind.title(), f"{where}: {shorten(problem.reason, 400)}", "red")
    print_row_counts(screen, applied.summary)
    if applied.rejected:
        screen.field("Next", "The next run buys a new answer for each rejected text.")


def print_filled(screen: Screen, filled: "Filled", file: str) -> None:
    screen.say(f"Wrote {count_of(filled.rows, 'row')} to {file}, of which {filled.changed_rows:,} changed")
    if filled.left_alone:
        example = shorten(filled.first_left_alone, 120)
        screen.say(f"Left the shop's own edit in {count_of(filled.left_alone, 'cell')}, such as {example}")
    if filled.waiting:
        screen.say(f"Left out {count_of(filled.waiting, 'text')} that no editor has approved yet")
