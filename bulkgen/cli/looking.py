"""The commands that show what a job has come to."""

from datetime import UTC, datetime
from typing import Any

import click

from bulkgen.cli import options
from bulkgen.cli.console import Console
from bulkgen.results import STATUSES


@click.command(epilog=options.examples("bulkgen status job.toml", "bulkgen status job.toml --by month --by model"))
@options.where
@click.option(
    "--by",
    multiple=True,
    type=click.Choice(("day", "month", "model", "run"), case_sensitive=False),
    help="Add up the spend by this. Repeats.",
)
@options.since
@options.until
@options.as_json
@click.pass_obj
def status(
    console: Console, /, where: str, by: tuple[str, ...], since: str | None, until: str | None, as_json: bool
) -> None:
    """Show counts, spend and errors. Works during a run."""
    from dataclasses import asdict

    from bulkgen.cli.print_history import print_last_run, print_spend
    from bulkgen.cli.print_summary import print_summary
    from bulkgen.commands.period import Period
    from bulkgen.commands.status import status

    with console.watching(as_json=as_json) as view:
        found = status(where, view, by, Period.of(since, until, datetime.now(UTC)))
    if as_json:
        of_one_run = ("stopped", "stop_message", "exit_code", "seconds", "pace")
        fields = {name: value for name, value in asdict(found.summary).items() if name not in of_one_run}
        fields |= {"running": found.running, "last_run": found.last_run}
        console.print_json(fields if found.spend is None else fields | {"spend": found.spend})
        return
    print_last_run(console.out, found.last_run)
    print_summary(console.out, found.summary, found.advice)
    if found.running:
        console.out.field("Running", "A run holds this output now.")
    if found.spend is not None:
        print_spend(console.out, found.spend)


@click.command(epilog=options.examples("bulkgen show job.toml LAV-2L"))
@options.where
@click.argument("row_id", metavar="ID")
@options.as_json
@click.pass_obj
def show(console: Console, where: str, row_id: str, as_json: bool) -> None:
    """Show one row's conversation and every attempt."""
    from bulkgen.cli.print_rows import print_row
    from bulkgen.commands.show import show

    with console.watching(as_json=as_json) as view:
        row = show(where, row_id, view)
    console.print_json(row) if as_json else print_row(console.out, row)


@click.command(
    epilog=options.examples(
        "bulkgen export job.toml new.csv --since 24h --columns sku,content",
        "bulkgen export job.toml ledger.xlsx --attempts",
    )
)
@options.where
@click.argument("file", type=click.Path())
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(STATUSES, case_sensitive=False),
    help="Only rows with this status. Repeats.",
)
@options.since
@options.until
@click.option("--columns", metavar="A,B", help="Only these columns, in this order.")
@click.option("--attempts", is_flag=True, help="Write the ledger: a row for each attempt.")
@click.option(
    "--format", "shape", type=click.Choice(("openai-batch", "messages")), help="JSONL in another program's shape."
)
@options.raw
@options.quiet
@click.pass_obj
def export(console: Console, /, where: str, file: str, quiet: bool, **selection: Any) -> None:
    """Write results as .csv, .xlsx, .jsonl or .parquet; - is stdout."""
    from bulkgen.commands.export import Selection, export
    from bulkgen.text import count_of

    with console.watching(quiet=quiet) as view:
        rows = export(where, file, Selection(**selection), view)
    if not (quiet or file == "-"):
        console.out.say(f"Wrote {count_of(rows, 'attempt' if selection['attempts'] else 'row')} to {file}")


@click.command(epilog=options.examples("bulkgen report job.toml catalogue.html"))
@options.where
@click.argument("file", type=click.Path(), required=False)
@options.quiet
@click.pass_obj
def report(console: Console, where: str, file: str | None, quiet: bool) -> None:
    """Write one HTML page that works offline."""
    from bulkgen.commands.report import write_report
    from bulkgen.output.pages.report import render_page

    with console.watching(quiet=quiet) as view:
        written = write_report(where, file, render_page, view)
    if not quiet:
        console.out.say(f"Wrote {written}")
