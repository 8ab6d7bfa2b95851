"""The commands that take texts past an editor and into the shop."""

from typing import Any

import click

from bulkgen.cli import options
from bulkgen.cli.console import Console
from bulkgen.cli.help import JobCommand
from bulkgen.results import EXIT_FAILED_ROWS
from bulkgen.runtime import RunContext


@click.command(epilog=options.examples("bulkgen review job.toml sheet.xlsx", "bulkgen review job.toml review.html"))
@options.where
@click.argument("file", type=click.Path())
@click.option("--all", "with_decided", is_flag=True, help="Every row with a text, decided or not.")
@options.quiet
@click.pass_obj
def review(console: Console, /, where: str, file: str, with_decided: bool, quiet: bool) -> None:
    """Write texts for an editor, as .xlsx, .csv or .html."""
    from bulkgen.cli.print_review import review_page
    from bulkgen.commands.review import write_review
    from bulkgen.text import count_of

    with console.watching(quiet=quiet) as view:
        lines = write_review(where, file, review_page, view, with_decided=with_decided)
    if not quiet:
        console.out.say(f"Wrote {count_of(lines, 'text')} to {file}")


@click.command(cls=JobCommand, epilog=options.examples("bulkgen apply job.toml sheet.xlsx"))
@options.target
@click.argument("file", type=click.Path())
@options.as_json
@options.quiet
@options.job_flags
@click.pass_obj
def apply(console: Console, /, target: str, file: str, as_json: bool, quiet: bool, **flags: Any) -> int:
    """Take an editor's decisions from .xlsx or .csv."""
    interrupts = console.interrupts()
    from bulkgen.cli.print_review import print_applied
    from bulkgen.commands.apply import apply

    with console.watching(as_json=as_json, quiet=quiet) as view:
        applied = apply(options.job_from(target, flags), file, RunContext(view, interrupts))
    if as_json:
        counts = {name: value for name, value in vars(applied).items() if name != "summary"}
        console.print_json(counts | applied.summary.row_counts)
    elif applied.problems or not quiet:
        print_applied(console.out, applied)
    return EXIT_FAILED_ROWS if applied.problems else 0


@click.command(cls=JobCommand, epilog=options.examples("bulkgen fill job.toml import.csv --changed --raw"))
@options.target
@click.argument("file", type=click.Path())
@click.option("--changed", is_flag=True, help="Only rows that differ from the input, with their groups.")
@options.raw
@options.quiet
@options.job_flags
@click.pass_obj
def fill(console: Console, /, target: str, file: str, changed: bool, raw: bool, quiet: bool, **flags: Any) -> None:
    """Write the input again, with the answers in its cells."""
    interrupts = console.interrupts()
    from bulkgen.cli.print_review import print_filled
    from bulkgen.commands.fill import fill

    with console.watching(quiet=quiet) as view:
        config = options.job_from(target, flags)
        filled = fill(config, file, RunContext(view, interrupts), only_changed=changed, raw=raw)
    if not quiet:
        print_filled(console.out, filled, file)
