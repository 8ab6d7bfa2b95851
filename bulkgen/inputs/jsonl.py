"""JSON Lines: one object a line."""

from collections.abc import Iterator
from pathlib import Path

from bulkgen.errors import JobError
from bulkgen.inputs.batch import TOO_LONG, Batch, Layout, batched
from bulkgen.inputs.lines import ENCODING_ADVICE, read_lines
from bulkgen.text import Json, load_json

MAX_DEPTH = 60


def read_jsonl(path: Path, layout: Layout) -> Iterator[Batch]:
    return batched(_rows(path, layout))


def _rows(path: Path, layout: Layout) -> Iterator[tuple[int, Json, str | None, int]]:
    # Escaping bad bytes, where raising would end the file, lets their row fail alone.
    for number, line in enumerate(read_lines(path, layout.encoding, "surrogateescape"), 1):
        if line is None:
            yield number, {}, TOO_LONG, 0
        elif not line.isspace():
            row, problem = _parse(line)
            if problem and number == 1 and line.strip() == "[":
                raise JobError(f"{path.name} is a JSON array. Make it JSONL, one object a line: jq -c '.[]'")
            yield number, row, problem, len(line)


def _parse(line: str) -> tuple[Json, str | None]:
    try:
        row = load_json(line)
    except UnicodeError:
        return {}, f"it is not in the expected encoding. {ENCODING_ADVICE}"
    except ValueError as error:
        return {}, f"it is not valid JSON ({getattr(error, 'msg', error)}). JSONL has one whole object on each line"
    if not isinstance(row, dict):
        return {}, "it is not a JSON object. JSONL has one {…} on each line"
    if (line.find("{", 1) > 0 or "[" in line) and _too_deep(row):
        return {}, f"it is nested more than {MAX_DEPTH} levels deep"
    return row, None


def _too_deep(row: Json) -> bool:
    level: list[Json | list[object]] = [row]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True
