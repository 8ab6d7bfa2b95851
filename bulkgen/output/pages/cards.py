"""The cards that a page's row viewer shows. They are compressed, so that a page with every row fits in an email."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct

from bulkgen.io.cells import format_value
from bulkgen.records import Json
from bulkgen.text import encode_json, load_json

MAX_TEXT_LENGTH = 20_000
MAX_NAME_LENGTH = 60
LABEL_SEPARATOR = " \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} "
# A browser has to hold the cards uncompressed, however well they compress.
MAX_COMPRESSION_RATIO = 12
GZIP_WBITS = 16 + zlib.MAX_WBITS


class Panel(Struct, omit_defaults=True):
    """One text of a row, such as its answer or the answer that this replaced."""

    title: str = ""
    text: str = ""
    # If the job has a schema, these are shown instead of the text. A field that is a list stays a list.
    fields: list[tuple[str, str | list[str]]] = []
    error: str = ""
    note: str = ""
    # On the review page, these say why the text is not published. Each has a rule, a description and excerpts.
    problems: list[tuple[str, str, tuple[str, ...]]] = []
    # On the review page, this says that the row publishes an earlier text, which the editor can withdraw.
    can_withdraw: bool = False
    # In a comparison with known answers, this is "right" or "wrong".
    mark: str = ""
    # In the report of a job with steps, this is the step that the text belongs to.
    step: str = ""


class Card(Struct, omit_defaults=True):
    """One row, as viewer.js receives it."""

    position: int
    id: str
    inputs: list[tuple[str, str]]
    panels: list[Panel]
    # The page shows these beside the id, and can filter by them.
    tags: list[str] = []
    note: str = ""
    # On the review page, this identifies the text that the editor was shown.
    token: str = ""
    # A search also finds the row by these, which are the values that tell the rows of its group apart.
    names: list[str] = []


class PageData(NamedTuple):
    """Some cards as gzipped JSON, with one card on each line."""

    compressed: bytes
    card_count: int
    # Whether all the cards fit.
    is_complete: bool


def compress_cards(cards: Iterable[Card], max_bytes: float = math.inf) -> PageData:
    """Compress cards until the result passes `max_bytes`, which it may exceed by a little."""
    compressor = zlib.compressobj(wbits=GZIP_WBITS)
    compressed = bytearray()
    card_count = 0
    uncompressed_bytes = 0
    is_complete = True
    for card in cards:
        if len(compressed) > max_bytes or uncompressed_bytes > max_bytes * MAX_COMPRESSION_RATIO:
            is_complete = False
            break
        line = encode_json(card) + b"\n"
        compressed += compressor.compress(line)
        card_count += 1
        uncompressed_bytes += len(line)
    return PageData(bytes(compressed) + compressor.flush(), card_count, is_complete)


def build_panel(title: str, text: str | None, max_length: int = MAX_TEXT_LENGTH, *, has_fields: bool) -> Panel:
    """Return a panel for a text. With `has_fields`, a text that is a JSON object is shown field by field."""
    with suppress(ValueError):
        if has_fields and isinstance(answer := load_json(text or ""), dict):
            fields = [field for name, value in answer.items() for field in _format_field(name, value, max_length)]
            return Panel(title, fields=fields)
    return Panel(title, truncate(text or "", max_length))


def format_inputs(row: Json, max_length: int = MAX_TEXT_LENGTH) -> list[tuple[str, str]]:
    """Return the name and the text of each cell that is not blank."""
    texts = ((name, _format_lines(value)) for name, value in row.items())
    return [(truncate(name, MAX_NAME_LENGTH), truncate(text, max_length)) for name, text in texts if text]


def truncate(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    """Cut a long text short, and say how long it was."""
    return text if len(text) <= max_length else f"{text[:max_length]}… ({len(text):,} characters)"


def _format_field(name: str, value: Any, max_length: int) -> list[tuple[str, str | list[str]]]:
    """Return a field's labelled parts, or one truncated text if they are too long together."""
    parts = list(_flatten(name, value))
    if sum(len(text if isinstance(text, str) else "\n".join(text)) for _, text in parts) <= max_length:
        return parts
    return [(name, truncate(_format_lines(value), max_length))]


def _format_lines(value: Any) -> str:
    """Return a value as text, with a line for each item of a list or an object."""
    if not isinstance(value, list | dict):
        return format_value(value)
    lines = []
    for label, part in _flatten("", value):
        items = [part] if isinstance(part, str) else part
        lines += [f"{label}: {', '.join(items)}"] if label else items
    return "\n".join(lines)


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str | list[str]]]:
    """Yield each plain value, or list of them, with a label that names the fields and items that lead to it."""
    stack = [(name, value)]
    while stack:
        label, part = stack.pop()
        if isinstance(part, dict):
            prefix = label + LABEL_SEPARATOR if label else ""
            stack += reversed([(f"{prefix}{key}", item) for key, item in part.items()])
        elif isinstance(part, list) and any(isinstance(item, list | dict) for item in part):
            stack += reversed([(f"{label} {number}".lstrip(), item) for number, item in enumerate(part, 1)])
        elif isinstance(part, list):
            yield label, [format_value(item) for item in part]
        elif part is not None:
            yield label, format_value(part)
