"""The commands, by task. Each imports what it needs only when it runs, which keeps `--help` quick."""

import click

from bulkgen.cli import history, looking, options, preparing, publishing, running

BY_TASK = {
    "Prepare": (preparing.init, preparing.plan, preparing.preview, preparing.compare),
    "Run": (running.run, running.retry, running.cancel),
    "Look": (looking.status, looking.show, looking.report, looking.export),
    "Edit and publish": (publishing.review, publishing.apply, publishing.fill),
    "History": (history.runs, history.undo, history.prune),
}


class ByTask(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, commands in BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(f"{each.name:<{width}}", each.get_short_help_str(70)) for each in commands])


@click.group(
    cls=ByTask,
    commands=[command for commands in BY_TASK.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=options.examples("bulkgen init products.csv > job.toml", "bulkgen preview job.toml", "bulkgen run job.toml"),
)
@click.version_option(package_name="bulkgen", message="%(prog)s %(version)s")
def bulkgen() -> None:
    """Send a file of prompts to an LLM, and pay for each answer once.

    TARGET is a job file (.toml), or an input file with flags. WHERE is a job file or an output file.
    """
