"""Parsers for the tables of a job file, such as `[params]` and `[[endpoints]]`.

The same parsers handle the dicts and lists that Python callers pass for these tables. They raise JobError.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from bulkgen.config import parsers
from bulkgen.config.settings import (
    CHAT_FIELDS,
    ENDPOINT_SETTINGS,
    MAX_TOKENS_FIELDS,
    ROUTE_SETTINGS,
    ROUTE_TABLES,
    SETTINGS,
    EscalateConfig,
    JudgeConfig,
    Price,
    Setting,
)
from bulkgen.errors import JobError, suggest
from bulkgen.io.cells import normalize_value
from bulkgen.records import Json
from bulkgen.text import make_json_safe

# In TOML, a key that is written below a table's heading belongs to that table. So a setting's name inside a table is
# reported as a mistake, except for these, which are also likely names for a variable or are also chat fields.
SETTINGS_ALLOWED_AS_VARIABLES = ("model", "prompt", "system", "images", "input", "batch", "due", "review", "api")
# These settings take a number. An entry with such a name is a variable if its value is anything else.
NUMBER_SETTINGS_ALLOWED_AS_VARIABLES = ("pack",)
SETTINGS_ALLOWED_AS_PARAMS = ("tools", "provider")

# Templates or the output already use these names.
RESERVED_VARIABLES = ("id", "row", "rows", "loop", "self", "bulkgen_state")
RESERVED_HEADERS = ("content-length", "transfer-encoding", "content-type")
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
ROLES = ("system", "developer", "user", "assistant")

MAX_TOKENS_SETTING = Setting(parsers.integer_parser(1))
PRICE_SETTING = Setting(parsers.parse_non_negative)
PUBLISH_KEYS = ("decisions", "fill", "review", "export", "report")
NOTIFY_KEYS = ("on_success", "on_failure")
DATA_FILE_SETTING = Setting(parsers.parse_path)
TEMPLATE_SETTING = Setting(parsers.parse_text)


def parse_table(value: object, name: str) -> Json:
    if not isinstance(value, Mapping):
        raise JobError(f"{name} must be a table, under a line [{name}].")
    return dict(value)


def misplaced_key_error(name: str, step: str | None = None) -> JobError:
    """Return the error for a setting that is written in the wrong section of a job file, or of this step."""
    if step:
        section = f"under [steps.{step}.limits]" if SETTINGS[name].is_limit else f"directly under [steps.{step}]"
    else:
        section = "under [limits]" if SETTINGS[name].is_limit else "at the top, above any [table]"
    return JobError(f'"{name}" belongs {section}.')


def parse_params(table: object) -> Json:
    """Parse `[params]`. Either spelling of the token limit is returned as `max_tokens`."""
    params: Json = {}
    for name, value in parse_table(table, "params").items():
        if name in SETTINGS and name not in SETTINGS_ALLOWED_AS_PARAMS:
            raise misplaced_key_error(name)
        if name == "messages":
            raise JobError('"messages" come from the input or from prompt, and cannot be a param.')
        if name == "tools" and not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
            raise JobError('"tools" under [params] must be tool definitions. Functions belong at the top.')
        if name in MAX_TOKENS_FIELDS:
            params["max_tokens"] = MAX_TOKENS_SETTING.parse_value(name, value)
        else:
            params[name] = make_json_safe(normalize_value(value))
    return params


def parse_prices(table: object) -> dict[str, dict[str, float]]:
    """Parse `[prices]` into each model's rates.

    An entry may give `batch_factor` alone, for a model whose prices are in the built-in table.
    """
    prices = {}
    for model, entry in parse_table(table, "prices").items():
        names = entry.keys() if isinstance(entry, Mapping) else set()
        is_full_price = {"input", "output"} <= names <= {*Price._fields, "batch_factor"}
        if not is_full_price and names != {"batch_factor"}:
            raise JobError(
                f'The prices of "{model}" are not valid. Write them under [prices."MODEL"], with the name in quotes. '
                "Give input and output, and optionally cached, cache_write, cache_write_1h, web_search and "
                "batch_factor. batch_factor can also be the only key."
            )
        prices[model] = {
            name: PRICE_SETTING.parse_value(f'the price "{name}" of {model}', value) for name, value in entry.items()
        }
    return prices


def split_prices(entries: dict[str, dict[str, float]]) -> Json:
    """Split the result of `parse_prices` into the `prices` and `batch_factors` fields of `CostConfig`."""
    prices = {}
    batch_factors = {}
    for model, entry in entries.items():
        rates = dict(entry)
        if "batch_factor" in rates:
            batch_factors[model] = rates.pop("batch_factor")
        if rates:
            rates.setdefault("cached", rates["input"])
            prices[model] = Price(**rates)
    return {"prices": prices, "batch_factors": batch_factors}


def parse_messages(tables: object) -> tuple[Json, ...]:
    if not isinstance(tables, list | tuple):
        raise JobError("each of the messages needs a line [[messages]] of its own, in double brackets.")
    return tuple(_parse_message(table) for table in tables)


def parse_data(table: object) -> dict[str, str]:
    files = _parse_variables(table, "data")
    return {name: DATA_FILE_SETTING.parse_value(f"[data] {name}", file) for name, file in files.items()}


def parse_each(table: object) -> Json:
    dimensions = _parse_variables(table, "each")
    for name, value in dimensions.items():
        if not isinstance(value, list | tuple | str) or not value:
            raise JobError(f'[each] {name} must be a list such as ["fr", "de"], or in quotes a column that holds one.')
    return {name: make_json_safe(normalize_value(value)) for name, value in dimensions.items()}


def parse_fill(table: object) -> dict[str, str]:
    templates = parse_table(table, "fill")
    for heading, template in templates.items():
        if not (heading.strip() and isinstance(template, str)):
            raise JobError(
                f'[fill] "{heading}" must be a heading and a template, such as "Body" = "{{{{ content }}}}".'
            )
    return {heading: normalize_value(make_json_safe(template)) for heading, template in templates.items()}


def parse_publish(table: object) -> dict[str, str]:
    """Parse `[publish]`. A key whose value is None is unset."""
    paths = {}
    for name, value in parse_table(table, "publish").items():
        if name not in PUBLISH_KEYS:
            if name in SETTINGS:
                raise misplaced_key_error(name)
            raise JobError(f'[publish] has no key "{name}". {suggest(str(name), PUBLISH_KEYS)}')
        if value is not None:
            paths[name] = Setting(parsers.parse_path).parse_value(f"[publish] {name}", value)
    return paths


def parse_notify(table: object) -> dict[str, str]:
    """Parse `[notify]`. A key whose value is None is unset. A URL is a secret, so no error message quotes a value."""
    urls = parse_table(table, "notify")
    for name, url in urls.items():
        if name in SETTINGS:
            raise misplaced_key_error(name)
        if name not in NOTIFY_KEYS:
            key = f'no key "{name}"' if str(name).isidentifier() else "no such key"
            raise JobError(f"[notify] has {key}. {suggest(str(name), NOTIFY_KEYS)}")
        if not isinstance(url, str | None):
            raise JobError(f'[notify] {name} must be one URL, as in {name} = "${{WEBHOOK_URL}}".')
    return {name: url for name, url in urls.items() if url is not None}


def parse_headers(table: object) -> dict[str, str]:
    """Parse `[headers]`. A value may be a secret, so no error message quotes one."""
    headers = parse_table(table, "headers")
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or name.lower() in RESERVED_HEADERS:
            raise JobError(f"{name!r:.60} cannot be the name of a header.")
        if _is_misplaced_setting(name, value):
            raise misplaced_key_error(name)
        if type(value) not in (str, int) or not str(value).isprintable():
            raise JobError(f"The header {name} must be text in quotes, with no line break.")
    return {name: str(value) for name, value in headers.items()}


def parse_endpoints(tables: object) -> tuple[Json, ...]:
    """Parse `[[endpoints]]`. An endpoint without a name is named by its position, counting from 1."""
    if not (isinstance(tables, list | tuple) and all(isinstance(table, Mapping) for table in tables)):
        raise JobError("each endpoint needs a line [[endpoints]] of its own, in double brackets.")
    endpoints = []
    for position, table in enumerate(tables, 1):
        settings = {name: _parse_endpoint_setting(name, value) for name, value in table.items()}
        endpoints.append({"name": str(position)} | settings)
    names = [endpoint["name"] for endpoint in endpoints]
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise JobError(f'Two endpoints are named "{duplicate}". Rename one.')
    return tuple(endpoints)


def parse_checks(table: object) -> Json:
    """Parse `[checks]` into plain values, without those that are None. `validation/checks` knows what they mean."""
    checks: Json = {}
    for name, value in parse_table(table, "checks").items():
        if isinstance(value, Mapping):
            checks[str(name)] = parse_checks(value)
        elif isinstance(value, set | frozenset):
            checks[str(name)] = make_json_safe(normalize_value(sorted(value, key=str)))
        elif isinstance(value, str | list | tuple | float):
            checks[str(name)] = make_json_safe(normalize_value(value))
        elif value is not None:
            checks[str(name)] = value
    return checks


def parse_judge(table: object) -> Json:
    """Parse `[judge]`. `split_routes` turns the result into fields of the config."""
    judge = _parse_route(table, "judge", {"criteria": TEMPLATE_SETTING})
    if not judge.get("criteria", "").strip():
        raise JobError('[judge] needs criteria, such as criteria = "Every claim is supported by the data."')
    if "tools" in judge["params"]:
        raise JobError('The judge cannot call tools. Remove "tools" from [judge.params].')
    return judge


def parse_escalate(table: object) -> Json:
    """Parse `[escalate]`. `split_routes` turns the result into fields of the config."""
    escalate = _parse_route(table, "escalate", {"when": TEMPLATE_SETTING})
    if not escalate.get("model", "").strip():
        raise JobError('[escalate] needs the name of the second model, as in model = "Amara S1.2".')
    if not escalate.get("when", "true").strip():
        raise JobError('[escalate] when is blank. Remove it, or write a condition such as when = "confidence < 0.8".')
    if "tools" in escalate["params"]:
        raise JobError('The second model gets the tools of the first. Remove "tools" from [escalate.params].')
    return escalate


def split_routes(settings: Json) -> Json:
    """Split the parsed `[judge]` and `[escalate]` among these settings into what each model is asked, and its route."""
    routes = {name: dict(settings[name]) for name in ROUTE_TABLES if name in settings}
    fields: Json = {"routes": routes}
    if judge := routes.get("judge"):
        fields["judge"] = JudgeConfig(judge.pop("criteria"), judge.get("model"), judge.pop("params"))
    if escalate := routes.get("escalate"):
        fields["escalate"] = EscalateConfig(escalate["model"], escalate.pop("when", None), escalate.pop("params"))
    return fields


# Each key is also the name of a field in one of the groups of `JobConfig`.
TABLE_PARSERS: dict[str, Callable[[object], Any]] = {
    "params": parse_params,
    "prices": parse_prices,
    "messages": parse_messages,
    "data": parse_data,
    "each": parse_each,
    "fill": parse_fill,
    "publish": parse_publish,
    "notify": parse_notify,
    "headers": parse_headers,
    "endpoints": parse_endpoints,
    "checks": parse_checks,
    "judge": parse_judge,
    "escalate": parse_escalate,
}


def _parse_message(table: object) -> Json:
    if not (isinstance(table, Mapping) and table.keys() == {"role", "content"} and isinstance(table["content"], str)):
        raise JobError("each [[messages]] must have a role and a content in quotes, and nothing else.")
    role = str(table["role"])
    if role.lower() not in ROLES:
        raise JobError(f'[[messages]] has no role "{role}". {suggest(role, ROLES)}')
    return {"role": role.lower(), "content": normalize_value(make_json_safe(table["content"]))}


def _parse_endpoint_setting(name: str, value: object) -> Any:
    if name == "headers":
        return parse_headers(value)
    if name in ENDPOINT_SETTINGS:
        return ENDPOINT_SETTINGS[name].parse_value(f"An endpoint's {name}", value)
    if name in SETTINGS:
        raise misplaced_key_error(name)
    raise JobError(f'[[endpoints]] has no key "{name}". {suggest(name, [*ENDPOINT_SETTINGS, "headers"])}')


def _parse_route(table: object, table_name: str, other_settings: Mapping[str, Setting]) -> Json:
    """Parse a table that names a model, its params and its address. A key whose value is None is unset."""
    settings = {**other_settings, **ROUTE_SETTINGS}
    subtables = {"params": parse_params, "headers": parse_headers}
    route: Json = {"params": {}}
    for name, value in parse_table(table, table_name).items():
        if value is None:
            continue
        if name in settings:
            route[name] = normalize_value(make_json_safe(settings[name].parse_value(f"[{table_name}] {name}", value)))
        elif name in subtables:
            entries = parse_table(value, f"{table_name}.{name}")
            if name == "params" and "model" in entries:
                raise JobError(f'"model" belongs under [{table_name}], and not under [{table_name}.params].')
            try:
                route[name] = subtables[name](entries)
            except JobError as error:
                raise JobError(f"[{table_name}.{name}]: {error}") from None
        elif name in SETTINGS:
            raise JobError(f'[{table_name}] has no key "{name}". {misplaced_key_error(name)}')
        elif name in CHAT_FIELDS:
            raise JobError(f'"{name}" belongs under [{table_name}.params].')
        elif str(name).lower() in ("api_key", "key"):
            raise JobError(f"the key of [{table_name}] cannot be in the job file. Use api_key_env or api_key_file.")
        else:
            raise JobError(f'[{table_name}] has no key "{name}". {suggest(str(name), [*settings, *subtables])}')
    return route


def _parse_variables(table: object, table_name: str) -> Json:
    """Parse a table whose keys become variables in templates."""
    variables = parse_table(table, table_name)
    for name, value in variables.items():
        if not name.isidentifier() or name in RESERVED_VARIABLES:
            raise JobError(f'[{table_name}] cannot use the name "{name}". Choose another, of letters, digits and _.')
        if _is_misplaced_setting(name, value):
            raise misplaced_key_error(name)
    return variables


def _is_misplaced_setting(name: str, value: object) -> bool:
    """Return whether an entry of a table whose keys the user chooses was probably meant as a setting."""
    if name in NUMBER_SETTINGS_ALLOWED_AS_VARIABLES:
        return isinstance(value, int)
    return name in SETTINGS and name not in SETTINGS_ALLOWED_AS_VARIABLES
