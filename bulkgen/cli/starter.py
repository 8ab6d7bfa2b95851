"""Write the job file that `init` prints."""

import json
import keyword
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from bulkgen.cli.terminal import UNSAFE_CHARACTER, escape_controls
from bulkgen.commands.init import InputSample, sample_input
from bulkgen.config.load import load_config
from bulkgen.config.variables import escape
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.columns import normalize_name
from bulkgen.text import shorten

MAX_COLUMNS = 12
# In a template, these names never mean a column.
RESERVED_NAMES = {"row", "self", "loop", "true", "false", "none"}


def create_starter_job(source: str, flags: Mapping[str, str | None]) -> str:
    """Inspect an input, and return the text of a job file for it."""
    config = load_config(source, flags)
    read_options = ReadOptions(config.reading.encoding, config.reading.delimiter, config.reading.sheet)
    sample = sample_input(config.files.input, read_options)
    stem = Path(config.files.input).name.split(".")[0]
    output = f"{stem}.next.out.parquet" if sample.is_output else f"{stem}.out.parquet"
    lines = [
        "# Paths are relative to this file. Next: bulkgen plan, then preview, then run.",
        f"input = {_quote(escape(config.files.input))}",
        f"output = {_quote(escape(output))}",
        *(f"{key} = {_quote(value)}" for key, value in read_options._asdict().items() if isinstance(value, str)),
        _format_id_line(sample),
        "",
        'provider = "syntic"  # reads the key from SYNTIC_API_KEY',
        'model = "Amara S1.2"',
        '# system = "You write product descriptions for a shop."',
        "",
        *_format_prompt_lines(sample),
        "",
        "[params]",
        "max_tokens = 500",
        "",
        "[checks]",
        "numbers = true  # every number in an answer must be in its prompt, so remove this if the model calculates",
        'no_chatter = true  # no "Sure! Here is ..."',
        '# forbid = ["best", "guaranteed"]',
        "# max_length = 600",
        "",
        "[limits]",
        "# token_budget = 1_000_000",
        '# deadline = "2h"',
    ]
    return "\n".join(lines)


def _format_id_line(sample: InputSample) -> str:
    if sample.group:
        return f"group = {_quote(sample.group)}  # rows with the same value share one answer"
    if sample.id:
        return f"id = {_quote(sample.id)}"
    return '# id = "sku"  # with no id column, an edited row counts as a new one'


def _format_prompt_lines(sample: InputSample) -> list[str]:
    if sample.has_requests:
        return ["# Each row holds its own prompt or messages, so no template is needed."]
    unwanted = {sample.id, sample.group, *sample.excluded}
    columns = ["content"] if sample.is_output else [name for name in sample.columns if name not in unwanted]
    columns = columns or list(sample.columns)
    excluded = [name for name in sample.columns if name in sample.excluded and name not in columns]

    lines = [
        "# Say what you want, and keep only the columns that it needs:",
        "# a row is paid for again when one of them changes.",
    ]
    lines += [f"#   {_to_comment(name)}: {_to_comment(sample.columns[name])}" for name in columns[:MAX_COLUMNS]]
    if excluded:
        names = ", ".join(map(_to_comment, excluded))
        lines.append(f"# Left out, as changing often or from variant to variant: {names}")
    lines += ['prompt = """', "Write a short description of this item."]
    for name in columns[:MAX_COLUMNS]:
        label = re.sub(r"[{}\s]+", " ", name).strip()
        lines.append(_escape(f"{label}: {{{{ {_to_expression(name, sample.columns)} }}}}"))
    lines.append('"""')
    return lines


def _to_expression(column: str, all_columns: Iterable[str]) -> str:
    """Return the template expression for a column: a plain name if that is unambiguous, and otherwise `row[...]`."""
    name = column if column.isidentifier() else re.sub(r"[\s-]+", "_", column.lower())
    is_valid = name.isidentifier() and not keyword.iskeyword(name) and name.lower() not in RESERVED_NAMES
    matches = sum(normalize_name(other) == normalize_name(name) for other in all_columns)
    if is_valid and (name == column or matches == 1):
        return name
    return f"row[{column!r}]"


def _quote(text: str) -> str:
    """Return a text as a TOML string."""
    return UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))


def _escape(line: str) -> str:
    return _quote(line)[1:-1]


def _to_comment(text: str) -> str:
    return escape_controls(shorten(text, 50))
