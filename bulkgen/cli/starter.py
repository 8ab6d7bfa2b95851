"""The job file that `init` prints."""

import json
import keyword
import re
from pathlib import Path

from bulkgen.cli.terminal import UNSAFE, escape_controls
from bulkgen.commands.init import InputStart
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.columns import normalize_name
from bulkgen.text import shorten

MAX_COLUMNS = 12
NOT_NAMES = {"row", "self", "loop", "true", "false", "none"}


def starter_job(name: str, sample: InputStart, layout: ReadOptions) -> str:
    stem = Path(name).name.split(".")[0]
    output = f"{stem}.next.out.parquet" if sample.is_output else f"{stem}.out.parquet"
    lines = [
        "# Paths are relative to this file. Next: bulkgen plan, then preview, then run.",
        f"input = {_quoted(name)}",
        f"output = {_quoted(output)}",
        *(f"{key} = {_quoted(value)}" for key, value in layout._asdict().items() if isinstance(value, str)),
        _identity(sample),
        "",
        'provider = "syntic"  # reads the key from SYNTIC_API_KEY',
        'model = "Amara S1.2"',
        '# system = "You write product descriptions for a shop."',
        "",
    ]
    if sample.holds_requests:
        lines.append("# Each row holds its own prompt or messages, so no template is needed.")
    else:
        unwanted = {sample.id, sample.group, *sample.left_out}
        columns = ["content"] if sample.is_output else [name for name in sample.columns if name not in unwanted]
        columns = columns or list(sample.columns)
        lines.append("# Say what you want, and keep only the columns that it needs:")
        lines.append("# a row is paid for again when one of them changes.")
        lines += [f"#   {_comment(name)}: {_comment(sample.columns[name])}" for name in columns[:MAX_COLUMNS]]
        if left_out := [_comment(name) for name in sample.columns if name in sample.left_out and name not in columns]:
            lines.append(f"# Left out, as changing often or from variant to variant: {', '.join(left_out)}")
        facts = [f"{_label(name)}: {{{{ {_reference(name, sample)} }}}}" for name in columns[:MAX_COLUMNS]]
        lines += ['prompt = """', "Write a short description of this item.", *map(_escaped, facts), '"""']
    lines += ["", "[params]", "max_tokens = 500", "", "[limits]", "# token_budget = 1_000_000", '# deadline = "2h"']
    return "\n".join(lines)


def _identity(sample: InputStart) -> str:
    if sample.group:
        return f"group = {_quoted(sample.group)}  # rows with the same value share one answer"
    return (
        f"id = {_quoted(sample.id)}"
        if sample.id
        else '# id = "sku"  # with no id column, an edited row counts as a new one'
    )


def _quoted(text: str) -> str:
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text, ensure_ascii=False))


def _escaped(line: str) -> str:
    return _quoted(line)[1:-1]


def _comment(text: str) -> str:
    return escape_controls(shorten(text, 50))


def _label(column: str) -> str:
    return re.sub(r"[{}\s]+", " ", column).strip()


def _reference(column: str, sample: InputStart) -> str:
    name = column if column.isidentifier() else re.sub(r"[\s-]+", "_", column.lower())
    rivals = sum(normalize_name(other) == normalize_name(name) for other in sample.columns)
    usable = name.isidentifier() and not keyword.iskeyword(name) and name.lower() not in NOT_NAMES
    return name if usable and (name == column or rivals == 1) else f"row[{column!r}]"
