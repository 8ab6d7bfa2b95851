"""Reads the tables of a job file, which Python gives as dicts and lists."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from bulkgen.config import parsers
from bulkgen.config.settings import ENDPOINT_SETTINGS, MAX_TOKENS_FIELDS, SETTINGS, Price, Setting
from bulkgen.errors import JobError, suggest
from bulkgen.io.cells import plain
from bulkgen.records import Json
from bulkgen.text import make_json_safe

# These settings are likely names for a variable too. Any other has slipped under the table.
ALSO_VARIABLES = ("model", "prompt", "system", "images", "input", "batch", "due", "review", "api")
ROLES = ("system", "developer", "user", "assistant")
# Templates, or the output, have their own use for these.
TAKEN_NAMES = ("id", "row", "rows", "loop", "self", "bulkgen_state")
# A chat field of the same name exists, so under [params] these are no slip.
ALSO_CHAT_FIELDS = ("tools", "provider")


OUR_HEADERS = ("content-length", "transfer-encoding", "content-type")
MAX_TOKENS = Setting(parsers.whole(1), "", "", is_limit=False)


PRICE = Setting(parsers.amount, "", "", is_limit=False)


def as_table(value: object, name: str) -> Json:
    if not isinstance(value, Mapping):
        raise JobError(f"{name} must be a table, under a line [{name}].")
    return dict(value)


def misplaced(name: str) -> JobError:
    return JobError(
        f'"{name}" belongs {"under [limits]" if SETTINGS[name].is_limit else "at the top, above any [table]"}.'
    )


def read_params(given: object) -> Json:
    params: Json = {}
    for name, value in as_table(given, "params").items():
        if name in SETTINGS and name not in ALSO_CHAT_FIELDS:
            raise misplaced(name)
        if name == "messages":
            raise JobError('"messages" come from the input or from prompt, and cannot be a param.')
        if name == "tools" and not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
            raise JobError('"tools" under [params] must be tool definitions. Functions belong at the top.')
        if name in MAX_TOKENS_FIELDS:
            params["max_tokens"] = MAX_TOKENS.read(name, value)
        else:
            params[name] = make_json_safe(plain(value))
    return params


def read_prices(given: object) -> dict[str, dict[str, float]]:
    """By model, its figures. `batch_factor` may stand alone, for a model that the offline table knows."""
    prices = {}
    for model, entry in as_table(given, "prices").items():
        names = entry.keys() if isinstance(entry, Mapping) else set()
        if names != {"batch_factor"} and not {"input", "output"} <= names <= {*Price._fields, "batch_factor"}:
            raise JobError(
                'prices go under [prices."MODEL"], in quotes, as input, output, cached, cache_write and batch_factor. '
                f'See "{model}".'
            )
        prices[model] = {name: PRICE.read(f'the price "{name}" of {model}', figure) for name, figure in entry.items()}
    return prices


def price_settings(figures: dict[str, dict[str, float]]) -> Json:
    """The two fields of `JobConfig` that `[prices]` fills."""
    factors = {model: each.pop("batch_factor") for model, each in figures.items() if "batch_factor" in each}
    prices = {model: Price(**{"cached": each["input"]} | each) for model, each in figures.items() if each}
    return {"prices": prices, "batch_factors": factors}


def read_messages(given: object) -> tuple[Json, ...]:
    if not isinstance(given, list | tuple):
        raise JobError("each of the messages needs a line [[messages]] of its own, in double brackets.")
    for message in given:
        if not (
            isinstance(message, Mapping)
            and message.keys() == {"role", "content"}
            and isinstance(message["content"], str)
        ):
            raise JobError("each [[messages]] must have a role and a content in quotes, and nothing else.")
        if str(message["role"]).lower() not in ROLES:
            raise JobError(f'[[messages]] has no role "{message["role"]}". {suggest(str(message["role"]), ROLES)}')
    return tuple({"role": each["role"].lower(), "content": plain(make_json_safe(each["content"]))} for each in given)


def read_data(given: object) -> dict[str, str]:
    file = Setting(parsers.path, "", "", is_limit=False)
    return {name: file.read(f"[data] {name}", value) for name, value in _variables(given, "data").items()}


def read_each(given: object) -> Json:
    each = _variables(given, "each")
    for name, value in each.items():
        if not isinstance(value, list | tuple | str) or not value:
            raise JobError(f'[each] {name} must be a list such as ["fr", "de"], or in quotes a column that holds one.')
    return {name: make_json_safe(plain(value)) for name, value in each.items()}


def read_fill(given: object) -> dict[str, str]:
    for heading, template in (fill := as_table(given, "fill")).items():
        if not (heading.strip() and isinstance(template, str)):
            raise JobError(
                f'[fill] "{heading}" must be a heading and a template, such as "Body" = "{{{{ content }}}}".'
            )
    return {heading: plain(make_json_safe(template)) for heading, template in fill.items()}


def read_own_headers(given: object) -> dict[str, str]:
    """No message quotes a value, which may be a secret."""
    for name, value in (headers := as_table(given, "headers")).items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or name.lower() in OUR_HEADERS:
            raise JobError(f"{name!r:.60} cannot be the name of a header.")
        if name in SETTINGS and name not in ALSO_VARIABLES:
            raise misplaced(name)
        if type(value) not in (str, int) or not str(value).isprintable():
            raise JobError(f"The header {name} must be text in quotes, with no line break.")
    return {name: str(value) for name, value in headers.items()}


def read_endpoints(given: object) -> tuple[Json, ...]:
    if not (isinstance(given, list | tuple) and all(isinstance(each, Mapping) for each in given)):
        raise JobError("each endpoint needs a line [[endpoints]] of its own, in double brackets.")
    endpoints = tuple(
        {"name": str(place)} | dict(map(_endpoint_key, each.items())) for place, each in enumerate(given, 1)
    )
    names = [each["name"] for each in endpoints]
    if name := next((name for name in names if names.count(name) > 1), None):
        raise JobError(f'Two endpoints are named "{name}". Rename one.')
    return endpoints


def _endpoint_key(item: tuple[str, Any]) -> tuple[str, Any]:
    name, value = item
    if name == "headers":
        return name, read_own_headers(value)
    if name in ENDPOINT_SETTINGS:
        return name, ENDPOINT_SETTINGS[name].read(f"An endpoint's {name}", value)
    if name in SETTINGS:
        raise misplaced(name)
    raise JobError(f'[[endpoints]] has no key "{name}". {suggest(name, [*ENDPOINT_SETTINGS, "headers"])}')


def _variables(given: object, table: str) -> Json:
    for name in (variables := as_table(given, table)):
        if not name.isidentifier() or name in TAKEN_NAMES:
            raise JobError(f'[{table}] cannot use the name "{name}". Choose another, of letters, digits and _.')
        if name in SETTINGS and name not in ALSO_VARIABLES:
            raise misplaced(name)
    return variables


# Each is a field of `JobConfig` too.
TABLE_READERS: dict[str, Callable[[object], Any]] = {
    "params": read_params,
    "prices": read_prices,
    "messages": read_messages,
    "data": read_data,
    "each": read_each,
    "fill": read_fill,
    "headers": read_own_headers,
    "endpoints": read_endpoints,
}
