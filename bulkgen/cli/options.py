"""The arguments and flags that several commands share, and the layout of `--help`.

The job's flags are generated from its settings.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from bulkgen.config import parsers
from bulkgen.config.settings import SETTINGS, JobConfig

F = TypeVar("F", bound=Callable[..., Any])

# This is the width of the flags' column in every section of the help. A longer flag gets a line of its own.
FLAG_WIDTH = 26
HELP_SECTIONS = {
    "Files": "input output journal id where encoding delimiter sheet",
    "Provider": "provider model base_url api_key_env api_key_file api header stream allow_fallback",
    "Prompt": "prompt system images max_tokens param group samples",
    "Answers": "schema check repairs tools turns tool_timeout allow_truncated review",
    "Money": "budget token_budget budget_per billing_source limit dedupe pack prompt_cache",
    "Batches": "batch wait due poll batch_rows",
    "Reruns": "on_change max_changed max_failed max_input_age",
    "Rate and time": "rpm tpm concurrency attempts timeout patience deadline grace",
    "Ray and S3": "ray workers publish_every lease",
}
DEFAULT_CONFIG = JobConfig()


class JobCommand(click.Command):
    """A command whose help lists its own flags first, and then the job's flags by subject."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        records = {flag.name: record for flag in flags if (record := flag.get_help_record(ctx))}
        job_sections = {
            title: [records.pop(name) for name in names.split() if name in records]
            for title, names in HELP_SECTIONS.items()
        }
        for title, section in {"Options": list(records.values()), **job_sections}.items():
            with formatter.section(title):
                formatter.write_dl([(flag.ljust(FLAG_WIDTH), text) for flag, text in section], FLAG_WIDTH)


def format_examples(*lines: str) -> str:
    """Return the epilog of a command's help. Its first character stops click from rewrapping the lines."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def job_flags(*, exclude: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Return a decorator that adds a flag for each of the job's settings."""
    decorators: list[Callable[[F], F]] = [step, *(setting_flag(name) for name in SETTINGS if name not in exclude)]
    decorators += [
        click.option("--max-tokens", metavar="N", help="Maximum tokens in each answer."),
        click.option(
            "--header",
            multiple=True,
            metavar="NAME=VALUE",
            help="HTTP header to send with each request. Can be repeated.",
        ),
        click.option(
            "--param",
            multiple=True,
            metavar="KEY=VALUE",
            help="Request parameter, such as temperature=0.2. Can be repeated.",
        ),
    ]

    def add_flags(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return add_flags


def setting_flag(name: str) -> Callable[[F], F]:
    """Return a decorator that adds the flag for one setting. The flag's text is parsed when the job is loaded."""
    setting = SETTINGS[name]
    flag = name.replace("_", "-")
    if setting.parse is parsers.parse_boolean:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=setting.help)
    default = DEFAULT_CONFIG.get(name)
    return click.option(
        *(["-o"] if name == "output" else []),
        f"--{flag}",
        metavar=setting.metavar,
        type=click.Path() if setting.parse in (parsers.parse_path, parsers.parse_schema) else None,
        multiple=setting.parse in (parsers.parse_text_list, parsers.parse_function_list),
        help=f"{setting.help} [default: {default}]" if default else setting.help,
    )


def _console_flag(*names: str, help: str) -> Callable[[F], F]:
    """Return a decorator for a flag that only affects printing. It sets the console's attribute of the same name."""

    def set_attribute(ctx: click.Context, param: click.Parameter, value: bool) -> None:
        setattr(ctx.obj, str(param.name), value)

    return click.option(*names, is_flag=True, expose_value=False, callback=set_attribute, help=help)


target = click.argument("target", type=click.Path())
where = click.argument("where", type=click.Path())
file = click.argument("file", type=click.Path())

step = click.option("--step", metavar="NAME", help="In a job with steps, work on this step only.")
raw = click.option("--raw", is_flag=True, help="Do not escape CSV cells that look like spreadsheet formulas.")
since = click.option("--since", metavar="TIME", help="Start at this date, time or age, such as 2026-03-31 or 24h.")
until = click.option("--until", metavar="TIME", help="End at this time or age, or at the end of this date.")

as_json: Callable[[F], F] = _console_flag("--json", "as_json", help="Print the result as one JSON object.")
quiet: Callable[[F], F] = _console_flag("-q", "--quiet", help="Print nothing unless the exit code is not 0.")
verbose: Callable[[F], F] = _console_flag("-v", "--verbose", help="Log each retry with its request id.")
