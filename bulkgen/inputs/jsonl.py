"""JSON Lines: one object a line."""

from collections.abc import Iterator
from pathlib import Path

from bulkgen.errors import JobError, RowError
from bulkgen.inputs.batch import MAX_COLUMNS, TOO_LONG, TOO_WIDE, Batch, Layout, RowBatch
from bulkgen.inputs.lines import ENCODING_ADVICE, line_groups, read_lines
from bulkgen.text import Json, load_json

MAX_DEPTH = 60


def read_jsonl(path: Path, layout: Layout) -> Iterator[Batch]:
    first_line = 1
    # Escaping bad bytes, where raising would end the file, lets their row fail alone.
    for group in line_groups(read_lines(path, layout.encoding, "surrogateescape")):
        if first_line == 1 and (group[0] or "").strip() == "[":
            raise JobError(f"{path.name} is a JSON array. Name it .json, or make it one object a line: jq -c '.[]'")
        if batch := _batch_of(group, first_line):
            yield batch
        first_line += len(group)


def _batch_of(group: list[str | None], first_line: int) -> Batch:
    lines: list[int] = []
    rows: list[Json] = []
    problems: dict[int, str] = {}
    for line, text in enumerate(group, first_line):
        if text is not None and text.isspace():
            continue
        lines.append(line)
        try:
            rows.append(_parse(text))
        except RowError as error:
            rows.append({})
            problems[line] = str(error)
    return RowBatch(lines, rows, problems)


def _parse(text: str | None) -> Json:
    if text is None:
        raise RowError(TOO_LONG)
    try:
        row = load_json(text)
    except UnicodeError:
        raise RowError(f"it is not in the expected encoding. {ENCODING_ADVICE}") from None
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise RowError(f"it is not valid JSON ({cause}). JSONL has one whole object on each line") from None
    if not isinstance(row, dict):
        raise RowError("it is not a JSON object. JSONL has one {…} on each line")
    return within_limits(row, text)


def within_limits(row: Json, text: str) -> Json:
    """`text` is its JSON. Raises RowError."""
    if len(row) > MAX_COLUMNS:
        raise RowError(TOO_WIDE)
    # Each level takes a bracket, so the text rules out nearly every row more cheaply than a walk.
    is_nested = "[" in text or text.rfind("{") > 0
    if is_nested and text.count("{") + text.count("[") > MAX_DEPTH and _too_deep(row):
        raise RowError(f"it is nested more than {MAX_DEPTH} levels deep")
    return row


def _too_deep(row: Json) -> bool:
    level: list[Json | list[object]] = [row]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True
