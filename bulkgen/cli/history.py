"""The commands about past runs."""

import click

from bulkgen.cli import options
from bulkgen.cli.console import Console
from bulkgen.runtime import RunContext


@click.command(epilog=options.examples("bulkgen runs job.toml"))
@options.where
@options.as_json
@click.pass_obj
def runs(console: Console, where: str, as_json: bool) -> None:
    """List the runs, with how each ended and what it cost."""
    from bulkgen.cli.print_history import print_runs
    from bulkgen.commands.runs import list_runs

    with console.watching(as_json=as_json) as view:
        lines = list_runs(where, view)
    console.print_json({"runs": lines}) if as_json else print_runs(console.out, lines)


@click.command(epilog=options.examples("bulkgen undo job.toml", "bulkgen undo job.toml --run 12"))
@options.where
@click.option("--run", "number", type=click.IntRange(1), metavar="N", help="The run. [the last that changed any row]")
@options.as_json
@options.quiet
@click.pass_obj
def undo(console: Console, /, where: str, number: int | None, as_json: bool, quiet: bool) -> None:
    """Withdraw a run's answers, and go back to the texts before."""
    interrupts = console.interrupts()
    from bulkgen.cli.print_history import print_undone
    from bulkgen.commands.undo import undo

    with console.watching(as_json=as_json, quiet=quiet) as view:
        undone = undo(where, number, RunContext(view, interrupts))
    if as_json:
        counts = {"run": undone.run, "withdrawn": undone.withdrawn, "kept": undone.kept}
        console.print_json(counts | undone.summary.row_counts)
    elif not quiet:
        print_undone(console.out, undone)


@click.command(epilog=options.examples("bulkgen prune job.toml --keep 30d"))
@options.where
@click.option("--keep", default="90d", metavar="TIME", help="Keep texts that were in use within this time. [90d]")
@options.quiet
@click.pass_obj
def prune(console: Console, where: str, keep: str, quiet: bool) -> None:
    """Free old texts in the journal, and shrink it."""
    interrupts = console.interrupts()
    from bulkgen.cli.print_summary import print_pruned
    from bulkgen.commands.prune import prune

    keep_s = options.DURATION.read("--keep", keep)
    with console.watching(quiet=quiet) as view:
        pruned = prune(where, keep_s, RunContext(view, interrupts))
    if not quiet:
        print_pruned(console.out, pruned)
