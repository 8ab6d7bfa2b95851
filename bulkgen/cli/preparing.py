"""The commands for before a run."""

from typing import Any

import click

from bulkgen.cli import options
from bulkgen.cli.console import Console
from bulkgen.cli.help import JobCommand
from bulkgen.runtime import RunContext


@click.command(epilog=options.examples("bulkgen init products.csv > job.toml"))
@click.argument("source", metavar="INPUT", type=click.Path())
@options.setting("encoding")
@options.setting("delimiter")
@options.setting("sheet")
@click.pass_obj
def init(console: Console, /, source: str, **flags: str | None) -> None:
    """Print a job file made from an input's columns."""
    from bulkgen.cli.starter import starter_job
    from bulkgen.commands.init import sample_input
    from bulkgen.config.load import load_config
    from bulkgen.io.chunks import ReadOptions

    config = load_config(source, flags)
    layout = ReadOptions(config.reading.encoding, config.reading.delimiter, config.reading.sheet)
    click.echo(starter_job(config.files.input, sample_input(config.files.input, layout), layout).encode())


@click.command(cls=JobCommand, epilog=options.examples("bulkgen plan job.toml"))
@options.target
@options.as_json
@options.job_flags
@click.pass_obj
def plan(console: Console, /, target: str, as_json: bool, **flags: Any) -> None:
    """Say what a run would send and cost. Sends nothing."""
    from bulkgen.cli.print_rows import print_plan
    from bulkgen.commands.plan import plan_job

    with console.watching(as_json=as_json) as view:
        planned = plan_job(options.job_from(target, flags), view)
    console.print_json(planned) if as_json else print_plan(console.out, planned)


@click.command(cls=JobCommand, epilog=options.examples("bulkgen preview job.toml -n 5"))
@options.target
@click.option("-n", "count", type=click.IntRange(1, 1000), default=3, metavar="N", help="Rows to answer. [3]")
@options.verbose
@options.job_flags
@click.pass_obj
def preview(console: Console, /, target: str, count: int, verbose: bool, **flags: Any) -> int:
    """Answer a few rows, and project the cost of the rest."""
    interrupts = console.interrupts()
    from bulkgen.cli.print_rows import print_preview
    from bulkgen.commands.preview import preview_job

    with console.watching(verbose=verbose) as view:
        config = options.job_from(target, flags)
        previewed = preview_job(config, RunContext(view, interrupts, config.stopping.deadline), count)
    print_preview(console.out, previewed)
    if previewed.stop:
        console.stopped(*previewed.stop)
    return console.signal_code or previewed.exit_code


@click.command(
    cls=JobCommand,
    epilog=options.examples("bulkgen compare short.toml warm.toml", "bulkgen compare job.toml --model A --model B"),
)
@click.argument("targets", metavar="JOB...", nargs=-1, required=True, type=click.Path())
@click.option("-n", "count", type=click.IntRange(1, 1000), default=20, metavar="N", help="Rows to answer. [20]")
@click.option("--model", "models", multiple=True, metavar="NAME", help="A model to try. Repeats.")
@click.option("--page", default="compare.html", type=click.Path(), help="Page to write. [compare.html]")
@options.as_json
@options.job_flags_but("model")
@click.pass_obj
def compare(
    console: Console,
    /,
    targets: tuple[str, ...],
    models: tuple[str, ...],
    count: int,
    page: str,
    as_json: bool,
    **flags: Any,
) -> int:
    """Answer the same rows under several jobs or models."""
    interrupts = console.interrupts()
    from bulkgen.cli.print_comparison import comparison_page, print_comparison
    from bulkgen.commands.compare import compare
    from bulkgen.commands.page_file import write_page

    with console.watching(as_json=as_json) as view:
        configs = options.candidates_from(targets, models, flags)
        deadline = min(
            (config.stopping.deadline for config in configs.values() if config.stopping.deadline is not None),
            default=None,
        )
        comparison = compare(configs, count, page, RunContext(view, interrupts, deadline))
        write_page(page, comparison_page(comparison))
    if as_json:
        console.print_json({"candidates": comparison.candidates, "page": page})
    else:
        print_comparison(console.out, comparison, page)
    for each in comparison.candidates:
        if each.stopped:
            console.stopped(each.stopped, f"{each.name}: {each.stop_message}")
    return console.signal_code or comparison.exit_code
