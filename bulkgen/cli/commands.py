"""The commands. Each imports what it needs only when it runs, which keeps `--help` quick."""

from typing import TYPE_CHECKING, Any

import click

from bulkgen.cli import options
from bulkgen.cli.console import Console
from bulkgen.events import Supervisor
from bulkgen.summary import STATUSES

if TYPE_CHECKING:
    from bulkgen.plan.brief import Retry

target = click.argument("target", type=click.Path())
where = click.argument("where", type=click.Path())


def _examples(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


class InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=InOrder,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_examples("bulkgen init products.csv > job.toml", "bulkgen preview job.toml", "bulkgen run job.toml"),
)
@click.version_option(package_name="bulkgen", message="%(prog)s %(version)s")
def bulkgen() -> None:
    """Send a file of prompts to an LLM, and pay for each answer once.

    TARGET is a job file (.toml), or an input file with flags. WHERE is a job file or an output file.
    """


@bulkgen.command(epilog=_examples("bulkgen init products.csv > job.toml"))
@click.argument("source", metavar="INPUT", type=click.Path())
@options.setting("encoding")
@options.setting("delimiter")
@options.setting("sheet")
@click.pass_obj
def init(console: Console, /, source: str, **flags: str | None) -> None:
    """Print a job file made from an input's columns."""
    from bulkgen.commands.init import sample_input
    from bulkgen.inputs.batch import Layout
    from bulkgen.job.load import load_job
    from bulkgen.views.starter import starter_job

    job = load_job(source, flags)
    layout = Layout(job.encoding, job.delimiter, job.sheet)
    click.echo(starter_job(job.input, sample_input(job.input, layout), layout).encode())


@bulkgen.command(epilog=_examples("bulkgen plan job.toml"))
@target
@options.as_json
@options.job_flags
@click.pass_obj
def plan(console: Console, /, target: str, as_json: bool, **flags: Any) -> None:
    """Say what a run would send and cost. Sends nothing."""
    from bulkgen.commands.plan import plan
    from bulkgen.views.rows import print_plan

    with console.watching(as_json=as_json) as view:
        planned = plan(options.job_from(target, flags), view)
    console.print_json(planned) if as_json else print_plan(console.out, planned)


@bulkgen.command(epilog=_examples("bulkgen preview job.toml -n 5"))
@target
@click.option("-n", "count", type=click.IntRange(1, 1000), default=3, metavar="N", help="Rows to answer. [3]")
@options.verbose
@options.job_flags
@click.pass_obj
def preview(console: Console, /, target: str, count: int, verbose: bool, **flags: Any) -> int:
    """Answer a few rows, and project the cost of the rest."""
    interrupts = console.interrupts()
    from bulkgen.commands.preview import preview_job
    from bulkgen.views.rows import print_preview

    with console.watching(verbose=verbose) as view:
        job = options.job_from(target, flags)
        previewed = preview_job(job, Supervisor(view, interrupts, job.deadline), count)
    print_preview(console.out, previewed)
    if previewed.stop:
        console.stopped(*previewed.stop)
    return console.signal_code or previewed.exit_code


@bulkgen.command(
    epilog=_examples("bulkgen compare short.toml warm.toml", "bulkgen compare job.toml --model A --model B")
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
    from bulkgen.commands.compare import compare
    from bulkgen.commands.page_file import write_page
    from bulkgen.views.comparison import comparison_page, print_comparison

    with console.watching(as_json=as_json) as view:
        jobs = options.candidates_from(targets, models, flags)
        deadline = min((job.deadline for job in jobs.values() if job.deadline is not None), default=None)
        comparison = compare(jobs, count, page, Supervisor(view, interrupts, deadline))
        write_page(page, comparison_page(comparison))
    if as_json:
        console.print_json({"candidates": comparison.candidates, "page": page})
    else:
        print_comparison(console.out, comparison, page)
    for each in comparison.candidates:
        if each.stopped:
            console.stopped(each.stopped, f"{each.name}: {each.stop_message}")
    return console.signal_code or comparison.exit_code


@bulkgen.command(
    epilog=_examples("bulkgen run job.toml", 'bulkgen run prompts.jsonl --provider syntic --model "Amara S1.2"')
)
@target
@options.as_json
@options.quiet
@options.verbose
@options.job_flags
@click.pass_obj
def run(console: Console, /, target: str, **flags: Any) -> int:
    """Send what is missing, and write the output. Also resumes."""
    return _run(console, target, None, **flags)


@bulkgen.command(epilog=_examples("bulkgen retry job.toml --code truncated --max-tokens 800"))
@target
@click.option("--code", "codes", multiple=True, metavar="CODE", help="Only rows that failed so. Repeats.")
@click.option("--row", "ids", multiple=True, metavar="ID", help="This row, even if it is ok. Repeats.")
@options.as_json
@options.quiet
@options.verbose
@options.job_flags
@click.pass_obj
def retry(console: Console, /, target: str, codes: tuple[str, ...], ids: tuple[str, ...], **flags: Any) -> int:
    """Send failed rows again."""
    from bulkgen.plan.brief import Retry

    return _run(console, target, Retry(frozenset(codes), frozenset(ids)), **flags)


def _run(
    console: Console, target: str, retry: "Retry | None", /, as_json: bool, quiet: bool, verbose: bool, **flags: Any
) -> int:
    interrupts = console.interrupts()
    from dataclasses import replace

    from bulkgen.commands.run import run_job
    from bulkgen.views.summary import print_summary

    with console.watching(as_json=as_json, quiet=quiet, verbose=verbose) as view:
        job = options.job_from(target, flags)
        summary, invocation = run_job(job, Supervisor(view, interrupts, job.deadline), retry)
    code = console.signal_code if summary.stopped == "signal" else summary.exit_code
    if code:
        view.release()
    if as_json:
        console.print_json(replace(summary, exit_code=code))
    elif code or not quiet:
        print_summary(console.out, summary, invocation)
    if summary.stopped:
        console.stopped(summary.stopped, summary.stop_message or "")
    return code


@bulkgen.command(epilog=_examples("bulkgen status job.toml"))
@where
@options.as_json
@click.pass_obj
def status(console: Console, where: str, as_json: bool) -> None:
    """Show counts, spend and errors. Works during a run."""
    from dataclasses import asdict

    from bulkgen.commands.status import status
    from bulkgen.views.summary import print_summary

    with console.watching(as_json=as_json) as view:
        summary, invocation, running = status(where, view)
    if as_json:
        of_one_run = ("stopped", "stop_message", "exit_code", "seconds", "pace")
        console.print_json({k: v for k, v in asdict(summary).items() if k not in of_one_run} | {"running": running})
        return
    print_summary(console.out, summary, invocation)
    if running:
        console.out.field("Running", "A run holds this output now.")


@bulkgen.command(epilog=_examples("bulkgen show job.toml LAV-2L"))
@where
@click.argument("row_id", metavar="ID")
@options.as_json
@click.pass_obj
def show(console: Console, where: str, row_id: str, as_json: bool) -> None:
    """Show one row's conversation and every attempt."""
    from bulkgen.commands.show import show
    from bulkgen.views.rows import print_row

    with console.watching(as_json=as_json) as view:
        row = show(where, row_id, view)
    console.print_json(row) if as_json else print_row(console.out, row)


@bulkgen.command(
    epilog=_examples(
        "bulkgen export job.toml new.csv --since 24h --columns sku,content",
        "bulkgen export job.toml ledger.xlsx --attempts",
    )
)
@where
@click.argument("file", type=click.Path())
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(STATUSES, case_sensitive=False),
    help="Only rows with this status. Repeats.",
)
@click.option("--since", metavar="TIME", help="Only rows changed since a date, a time or an age such as 24h.")
@click.option("--columns", metavar="A,B", help="Only these columns, in this order.")
@click.option("--attempts", is_flag=True, help="Write the ledger: a row for each attempt.")
@click.option("--raw", is_flag=True, help="Leave CSV cells unescaped, for a program.")
@options.quiet
@click.pass_obj
def export(console: Console, /, where: str, file: str, quiet: bool, **selection: Any) -> None:
    """Write results as .csv, .xlsx, .jsonl or .parquet."""
    from bulkgen.commands.export import Selection, export
    from bulkgen.text import count_of

    with console.watching(quiet=quiet) as view:
        rows = export(where, file, Selection(**selection), view)
    if not quiet:
        console.out.say(f"Wrote {count_of(rows, 'attempt' if selection['attempts'] else 'row')} to {file}")


@bulkgen.command(epilog=_examples("bulkgen report job.toml catalogue.html"))
@where
@click.argument("file", type=click.Path(), required=False)
@options.quiet
@click.pass_obj
def report(console: Console, where: str, file: str | None, quiet: bool) -> None:
    """Write one HTML page that works offline."""
    from bulkgen.commands.report import write_report
    from bulkgen.views.pages.report import render_page

    with console.watching(quiet=quiet) as view:
        written = write_report(where, file, render_page, view)
    if not quiet:
        console.out.say(f"Wrote {written}")


@bulkgen.command(epilog=_examples("bulkgen prune job.toml --keep 30d"))
@where
@click.option("--keep", default="90d", metavar="TIME", help="Keep texts that were in use within this time. [90d]")
@options.quiet
@click.pass_obj
def prune(console: Console, where: str, keep: str, quiet: bool) -> None:
    """Free old texts in the journal, and shrink it."""
    interrupts = console.interrupts()
    from bulkgen.commands.prune import prune
    from bulkgen.views.summary import print_pruned

    keep_s = options.DURATION.read("--keep", keep)
    with console.watching(quiet=quiet) as view:
        pruned = prune(where, keep_s, Supervisor(view, interrupts))
    if not quiet:
        print_pruned(console.out, pruned)
