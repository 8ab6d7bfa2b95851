"""The commands that send a job."""

from typing import TYPE_CHECKING, Any

import click

from bulkgen.cli import options
from bulkgen.cli.console import Console
from bulkgen.cli.help import JobCommand
from bulkgen.cli.tuning import do_without_numpy
from bulkgen.runtime import RunContext

if TYPE_CHECKING:
    from bulkgen.plan.prepare import Retry


@click.command(
    cls=JobCommand,
    epilog=options.examples("bulkgen run job.toml", 'bulkgen run prompts.jsonl --provider syntic --model "Amara S1.2"'),
)
@options.target
@options.as_json
@options.quiet
@options.verbose
@options.job_flags
@click.pass_obj
def run(console: Console, /, target: str, **flags: Any) -> int:
    """Send what is missing, and write the output. Also resumes."""
    return _run(console, target, None, **flags)


@click.command(cls=JobCommand, epilog=options.examples("bulkgen retry job.toml --code truncated --max-tokens 800"))
@options.target
@click.option("--code", "codes", multiple=True, metavar="CODE", help="Only rows that failed so. Repeats.")
@click.option("--row", "ids", multiple=True, metavar="ID", help="This row, even if it is ok. Repeats.")
@options.as_json
@options.quiet
@options.verbose
@options.job_flags
@click.pass_obj
def retry(console: Console, /, target: str, codes: tuple[str, ...], ids: tuple[str, ...], **flags: Any) -> int:
    """Send failed rows again."""
    from bulkgen.plan.prepare import Retry

    return _run(console, target, Retry(frozenset(codes), frozenset(ids)), **flags)


def _run(
    console: Console, target: str, retry: "Retry | None", /, as_json: bool, quiet: bool, verbose: bool, **flags: Any
) -> int:
    interrupts = console.interrupts()
    from bulkgen.commands.conclusion import recording_errors
    from bulkgen.config.load import load_paths

    with console.watching(as_json=as_json, quiet=quiet, verbose=verbose) as view:
        with recording_errors(lambda: load_paths(target, flags), "retry" if retry else "run"):
            config = options.job_from(target, flags)
        if not (config.prompts.tools or config.validation.runs_user_code or config.cluster.ray):
            do_without_numpy()
        from bulkgen.cli.print_summary import print_summary
        from bulkgen.commands.run import run_job

        summary, advice = run_job(config, RunContext(view, interrupts, config.stopping.deadline), retry)
    code = summary.exit_code
    if quiet and not as_json and summary.stopped == "batch":  # under cron that is a good night
        return code
    if code:
        view.release()
    if as_json:
        console.print_json(summary)
    elif code or not quiet:
        print_summary(console.out, summary, advice)
    if summary.stopped:
        console.stopped(summary.stopped, summary.stop_message or "")
    return code


@click.command(cls=JobCommand, epilog=options.examples("bulkgen cancel job.toml"))
@options.target
@click.option("--forget", is_flag=True, help="Give up batches that the provider does not know.")
@options.as_json
@options.quiet
@options.job_flags
@click.pass_obj
def cancel(console: Console, /, target: str, forget: bool, as_json: bool, quiet: bool, **flags: Any) -> int:
    """Cancel open batches, and collect what they had done."""
    interrupts = console.interrupts()
    from bulkgen.cli.print_summary import print_summary
    from bulkgen.commands.cancel import cancel

    with console.watching(as_json=as_json, quiet=quiet) as view:
        summary, advice = cancel(options.job_from(target, flags), RunContext(view, interrupts), forgets=forget)
    if as_json:
        console.print_json(summary)
    elif summary.exit_code or not quiet:
        print_summary(console.out, summary, advice)
    if summary.stopped:
        console.stopped(summary.stopped, summary.stop_message or "")
    return summary.exit_code
