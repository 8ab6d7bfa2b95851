"""Flags made from the job's settings."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

from bulkgen.config import parsers
from bulkgen.config.settings import SETTINGS, JobConfig, Setting
from bulkgen.errors import JobError

Function = TypeVar("Function", bound=Callable[..., Any])

DURATION = Setting(parsers.duration, "", "", is_limit=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Print nothing unless the exit code is not 0.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Log each retry with its request id.")


def setting(name: str) -> Callable[[Function], Function]:
    each, flag, default = SETTINGS[name], "--" + name.replace("_", "-"), JobConfig().get(name)
    if each.parse is parsers.boolean:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=each.help)
    short = ["-o"] if name == "output" else []
    kind = click.Path() if each.parse in (parsers.path, parsers.schema) else None
    told = f"{each.help} [{default}]" if default else each.help
    return click.option(
        *short,
        flag,
        metavar=each.metavar,
        type=kind,
        multiple=each.parse in (parsers.texts, parsers.functions),
        help=told,
    )


def job_flags_but(*left_out: str) -> Callable[[Function], Function]:
    def add_flags(function: Function) -> Function:
        function = click.option("--param", multiple=True, metavar="KEY=VALUE", help="A chat field. Repeats.")(function)
        function = click.option(
            "--header", multiple=True, metavar="NAME=VALUE", help="Sent with each request. Repeats."
        )(function)
        function = click.option("--max-tokens", metavar="N", help="Longest answer.")(function)
        for name in reversed(SETTINGS):
            if name not in left_out:
                function = setting(name)(function)
        return function

    return add_flags


def job_flags(function: Function) -> Function:
    add_flags: Callable[[Function], Function] = job_flags_but()
    return add_flags(function)


def candidates_from(targets: tuple[str, ...], models: tuple[str, ...], flags: dict[str, Any]) -> dict[str, JobConfig]:
    """Each job with each model, by a name that tells it from the others."""
    configs = {}
    for target in targets:
        for model in models or [None]:
            parts = [target] if len(targets) > 1 else []
            name = ", ".join([*parts, model] if model and len(models) > 1 else parts)
            configs[name] = job_from(target, flags | {"model": model})
    if len(configs) < 2:
        raise JobError("There is only one candidate. Name two job files, or repeat --model.")
    return configs


def job_from(target: str, flags: dict[str, Any]) -> JobConfig:
    from bulkgen.config.load import load_config

    params = dict(map(_param, flags.pop("param")))
    tables = {"params": params, "headers": dict(map(_header, flags.pop("header"))) or None}
    return load_config(target, {name: value for name, value in flags.items() if value != ()} | tables)


def _header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise JobError("--header takes NAME=VALUE, such as X-Team=catalogue.")
    return name.strip(), value


def _param(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise JobError(f'--param takes KEY=VALUE, such as temperature=0.2, not "{text}".')
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


target = click.argument("target", type=click.Path())
where = click.argument("where", type=click.Path())


def examples(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


raw = click.option("--raw", is_flag=True, help="Leave CSV cells unescaped, for a program.")
since = click.option("--since", metavar="TIME", help="From a date, a time or an age such as 24h.")
until = click.option("--until", metavar="TIME", help="Up to a time, or to the end of a date.")
