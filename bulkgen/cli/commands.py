"""The commands. Their docstrings are their help.

A command's flags have the names of the arguments of the method that it calls. A command returns its exit code, or None
for 0.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from bulkgen.cli import options
from bulkgen.cli.console import Console
from bulkgen.cli.options import JobCommand, format_examples
from bulkgen.records import STATUSES

if TYPE_CHECKING:
    from bulkgen.results import Summary

ROW_COUNT = click.IntRange(1, 1000)


class JsonlFormat(click.Choice[str]):
    """The choices of `export --format`, which is easily mistaken for the type of the file."""

    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        advice = "To choose the type of file, end its name in .csv, .xlsx, .jsonl or .parquet. The name - prints JSONL."
        return f"{super().get_invalid_choice_message(value, ctx)} {advice}"


@click.command(epilog=format_examples("bulkgen init products.csv > job.toml"))
@click.argument("source", metavar="INPUT", type=click.Path())
@options.setting_flag("encoding")
@options.setting_flag("delimiter")
@options.setting_flag("sheet")
def init(source: str, **flags: str | None) -> None:
    """Print a starter job file, based on the columns of an input file."""
    from bulkgen.cli.starter import create_starter_job

    click.echo(create_starter_job(source, flags).encode())


@click.command(cls=JobCommand, epilog=format_examples("bulkgen plan job.toml"))
@options.target
@options.as_json
@options.job_flags()
@click.pass_obj
def plan(console: Console, /, target: str, **flags: Any) -> None:
    """Show what a run would send and cost, without sending anything."""
    result = console.create_job(target, flags).plan()
    if console.as_json:
        console.print_json(result)
    else:
        console.print_text(result)


@click.command(cls=JobCommand, epilog=format_examples("bulkgen preview job.toml -n 5"))
@options.target
@click.option("-n", type=ROW_COUNT, default=3, metavar="N", help="Number of rows to answer. [default: 3]")
@options.as_json
@options.verbose
@options.job_flags()
@click.pass_obj
def preview(console: Console, /, target: str, n: int, **flags: Any) -> int:
    """Answer a few rows, and estimate the cost of the rest."""
    console.catch_signals()
    result = console.create_job(target, flags).preview(n)
    if console.as_json:
        console.print_json(result)
    else:
        console.print_text(result)
    if result.stopped:
        console.print_stop(result.stopped, result.stop_message)
    return console.signal_exit_code or result.exit_code


@click.command(
    cls=JobCommand,
    epilog=format_examples(
        "bulkgen compare short.toml warm.toml",
        "bulkgen compare job.toml --model A --model B",
        "bulkgen compare job.toml --gold label --pack 1 --pack 25 -n 200",
    ),
)
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True, type=click.Path())
@click.option("-n", type=ROW_COUNT, default=20, metavar="N", help="Number of rows to answer. [default: 20]")
@click.option("--model", multiple=True, metavar="NAME", help="A model to try. Can be repeated.")
@click.option(
    "--pack", multiple=True, type=int, metavar="N", help="A number of rows per request to try. Can be repeated."
)
@click.option("--gold", metavar="[FIELD=]COLUMN", help="Measure accuracy against this column of known answers.")
@click.option("--page", default="compare.html", type=click.Path(), help="HTML page to write. [default: compare.html]")
@options.as_json
@options.job_flags(exclude=("model", "pack"))
@click.pass_obj
def compare(
    console: Console,
    /,
    jobs: tuple[str, ...],
    n: int,
    model: tuple[str, ...],
    pack: tuple[int, ...],
    gold: str | None,
    page: str,
    **flags: Any,
) -> int:
    """Compare the answers of several jobs or models on the same rows."""
    console.catch_signals()
    from bulkgen.api.job import compare as compare_jobs

    distinct_jobs = [console.create_job(target, flags) for target in dict.fromkeys(jobs)]
    for job in distinct_jobs:
        job.avoid_numpy = len(distinct_jobs) == 1  # Otherwise one of the other jobs may need it.
    result = compare_jobs(distinct_jobs, n, page=page, model=model, pack=pack, gold=gold)
    if console.as_json:
        console.print_json(result)
    else:
        console.print_text(result)
    for candidate in result.candidates:
        if candidate.stopped:
            console.print_stop(candidate.stopped, f"{candidate.name}: {candidate.stop_message}")
    return console.signal_exit_code or result.exit_code


@click.command(
    cls=JobCommand,
    epilog=format_examples("bulkgen run job.toml", 'bulkgen run prompts.jsonl --provider syntic --model "Amara S1.2"'),
)
@options.target
@options.as_json
@options.quiet
@options.verbose
@options.job_flags()
@click.pass_obj
def run(console: Console, /, target: str, **flags: Any) -> int:
    """Run or resume a job: send the unanswered rows and write the output."""
    console.catch_signals()
    job = console.create_job(target, flags)
    return _finish_run(console, job.run)


@click.command(cls=JobCommand, epilog=format_examples("bulkgen retry job.toml --code truncated --max-tokens 800"))
@options.target
@click.option(
    "--code",
    multiple=True,
    metavar="CODE",
    help="Send only the rows that failed with this error code. Can be repeated.",
)
@click.option("--row", multiple=True, metavar="ID", help="Send this row again, even if it is ok. Can be repeated.")
@options.as_json
@options.quiet
@options.verbose
@options.job_flags()
@click.pass_obj
def retry(console: Console, /, target: str, code: tuple[str, ...], row: tuple[str, ...], **flags: Any) -> int:
    """Send failed rows again."""
    console.catch_signals()
    job = console.create_job(target, flags)
    return _finish_run(console, lambda: job.retry(code=code, row=row))


@click.command(cls=JobCommand, epilog=format_examples("bulkgen cancel job.toml"))
@options.target
@click.option("--forget", is_flag=True, help="Stop tracking batches that the provider cannot find.")
@options.as_json
@options.quiet
@options.job_flags()
@click.pass_obj
def cancel(console: Console, /, target: str, forget: bool, **flags: Any) -> int:
    """Cancel open batches, and collect the answers they have finished."""
    console.catch_signals()
    summary = console.create_job(target, flags).cancel(forget=forget)
    _print_summary(console, summary)
    return summary.exit_code


@click.command(epilog=format_examples("bulkgen status job.toml", "bulkgen status job.toml --by month --by model"))
@options.where
@click.option(
    "--by",
    multiple=True,
    type=click.Choice(("day", "month", "model", "run"), case_sensitive=False),
    help="Add a table of the spend, grouped in this way. Can be repeated.",
)
@options.since
@options.until
@options.as_json
@options.step
@click.pass_obj
def status(console: Console, /, where: str, **flags: Any) -> None:
    """Show row counts, spend and errors, even while a run is in progress."""
    result = console.create_job(where).status(**flags)
    if console.as_json:
        console.print_json(result)
    else:
        console.print_text(result)


@click.command(epilog=format_examples("bulkgen show job.toml LAV-2L"))
@options.where
@click.argument("id")
@options.as_json
@options.step
@click.pass_obj
def show(console: Console, /, where: str, id: str, step: str | None) -> None:
    """Show one row's conversation and every attempt."""
    row = console.create_job(where).show(id, step=step)
    if console.as_json:
        console.print_json(row)
    else:
        console.print_text(row)


@click.command(epilog=format_examples("bulkgen report job.toml catalogue.html"))
@options.where
@click.argument("file", type=click.Path(), required=False)
@options.quiet
@options.step
@click.pass_obj
def report(console: Console, /, where: str, file: str | None, step: str | None) -> None:
    """Write a report on the job as one self-contained HTML page."""
    console.create_job(where).report(file, step=step)


@click.command(
    epilog=format_examples(
        "bulkgen export job.toml new.csv --since 24h --columns sku,content",
        "bulkgen export job.toml ledger.xlsx --attempts",
    )
)
@options.where
@options.file
@click.option(
    "--status",
    multiple=True,
    type=click.Choice(STATUSES, case_sensitive=False),
    help="Export only the rows with this status. Can be repeated.",
)
@options.since
@options.until
@click.option("--columns", metavar="A,B", help="Export only these columns, in this order.")
@click.option("--attempts", is_flag=True, help="Export the ledger, which has a row for each attempt.")
@click.option(
    "--format",
    type=JsonlFormat(("openai-batch", "messages")),
    help="Write JSONL as OpenAI batch results or as chat messages.",
)
@options.raw
@options.quiet
@options.step
@click.pass_obj
def export(console: Console, /, where: str, file: str, **flags: Any) -> None:
    """Export results to .csv, .xlsx, .jsonl or .parquet, or - for stdout."""
    console.create_job(where).export(file, **flags)


@click.command(
    epilog=format_examples("bulkgen review job.toml sheet.xlsx", "bulkgen review job.toml review.html --sample 20")
)
@click.argument("target", type=click.Path(), metavar="WHERE")
@options.file
@click.option("--all", is_flag=True, help="List every row that has a text, even if it was reviewed.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Add N random texts that nobody has reviewed.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="List at most N rows.")
@click.option("--where", metavar="EXPRESSION", help="List only the rows where this is true.")
@options.quiet
@options.step
@click.pass_obj
def review(console: Console, /, target: str, file: str, **flags: Any) -> None:
    """Write texts for an editor to review, as .xlsx, .csv or .html."""
    console.create_job(target).review(file, **flags)


@click.command(cls=JobCommand, epilog=format_examples("bulkgen apply job.toml sheet.xlsx"))
@options.target
@options.file
@options.as_json
@options.quiet
@options.job_flags()
@click.pass_obj
def apply(console: Console, /, target: str, file: str, **flags: Any) -> int:
    """Apply an editor's decisions from an .xlsx or .csv review sheet."""
    console.catch_signals()
    result = console.create_job(target, flags).apply(file)
    if console.as_json:
        console.print_json(result)
    elif result.exit_code or not console.quiet:
        console.print_text(result)
    return result.exit_code


@click.command(
    cls=JobCommand,
    epilog=format_examples(
        "bulkgen fill job.toml import.csv --changed", "bulkgen fill job.toml copy.xlsx --all-columns"
    ),
)
@options.target
@options.file
@click.option(
    "--changed", is_flag=True, help="Write only the rows that differ from the input or have a withdrawn text."
)
@click.option("--columns", metavar="A,B", multiple=True, help="Also write these columns of the input.")
@click.option("--all-columns", is_flag=True, help="Write a full copy of the input.")
@options.raw
@options.quiet
@options.job_flags()
@click.pass_obj
def fill(
    console: Console,
    /,
    target: str,
    file: str,
    changed: bool,
    columns: tuple[str, ...],
    all_columns: bool,
    raw: bool,
    **flags: Any,
) -> None:
    """Write an import file, with the answers in the input's own columns."""
    console.catch_signals()
    console.create_job(target, flags).fill(file, changed=changed, columns=columns, all_columns=all_columns, raw=raw)


@click.command(epilog=format_examples("bulkgen runs job.toml"))
@options.where
@options.as_json
@options.step
@click.pass_obj
def runs(console: Console, /, where: str, step: str | None) -> None:
    """List the runs, with how each ended and what it cost."""
    history = console.create_job(where).runs(step=step)
    if console.as_json:
        console.print_json({"runs": history})
    else:
        console.print_text(history)


@click.command(epilog=format_examples("bulkgen undo job.toml", "bulkgen undo job.toml --run 12"))
@options.where
@click.option(
    "--run",
    type=click.IntRange(1),
    metavar="N",
    help="Number of the run to undo. [default: the last run that changed a row]",
)
@options.as_json
@options.quiet
@options.step
@click.pass_obj
def undo(console: Console, /, where: str, run: int | None, step: str | None) -> None:
    """Withdraw a run's answers, and restore the earlier texts."""
    console.catch_signals()
    result = console.create_job(where).undo(run=run, step=step)
    if console.as_json:
        console.print_json(result)
    elif not console.quiet:
        console.print_text(result)


@click.command(epilog=format_examples("bulkgen prune job.toml --keep 30d"))
@options.where
@click.option(
    "--keep", default="90d", metavar="TIME", help="Keep texts that were in use within this time. [default: 90d]"
)
@options.quiet
@options.step
@click.pass_obj
def prune(console: Console, /, where: str, keep: str, step: str | None) -> None:
    """Delete old prompts and answers from the journal to save disk space."""
    console.catch_signals()
    result = console.create_job(where).prune(keep=keep, step=step)
    if not console.quiet:
        console.print_text(result)


COMMANDS_BY_TASK = {
    "Prepare": (init, plan, preview, compare),
    "Run": (run, retry, cancel),
    "Inspect": (status, show, report, export),
    "Edit and publish": (review, apply, fill),
    "History": (runs, undo, prune),
}


class TaskGroup(click.Group):
    """A group whose help lists the commands by task."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, commands in COMMANDS_BY_TASK.items():
            rows = [(f"{command.name:<{width}}", command.get_short_help_str(70)) for command in commands]
            with formatter.section(task):
                formatter.write_dl(rows)


@click.group(
    cls=TaskGroup,
    commands=[command for commands in COMMANDS_BY_TASK.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=format_examples("bulkgen init products.csv > job.toml", "bulkgen preview job.toml", "bulkgen run job.toml"),
)
@click.version_option(package_name="bulkgen", message="%(prog)s %(version)s")
def bulkgen() -> None:
    """Send a file of prompts to an LLM, and pay for each answer once.

    TARGET is a job file (.toml), or an input file with flags. WHERE is a job file or an output file.
    """


def _finish_run(console: Console, run_job: Callable[[], "Summary"]) -> int:
    """Do a `run` or a `retry`, print its result, and return its exit code."""
    from bulkgen.results import PublishError

    try:
        summary = run_job()
    except PublishError as error:
        if not console.as_json:
            _print_summary(console, error.summary)
        console.print_error(str(error), error.exit_code, error.summary)
        return error.exit_code
    # Under cron, a run that only waits for its batches has gone well, and must not cause an email.
    is_silent = console.quiet and not console.as_json and summary.stopped == "batch"
    if not is_silent:
        if summary.exit_code:
            console.flush_warnings()
        _print_summary(console, summary)
    return summary.exit_code


def _print_summary(console: Console, summary: "Summary") -> None:
    if console.as_json:
        console.print_json(summary)
    elif summary.exit_code or not console.quiet:
        # Unless the command is quiet, each published file has been announced already.
        console.print_text(summary if console.quiet else replace(summary, published=None))
    if summary.stopped:
        console.print_stop(summary.stopped, summary.stop_message)
