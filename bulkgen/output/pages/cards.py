"""Rows as a page's viewer takes them, and packed so that a whole catalogue can be mailed."""

import math
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct

from bulkgen.io.cells import printed
from bulkgen.records import Json
from bulkgen.text import encode_json, load_json

LONGEST_TEXT = 20_000
# A browser must hold the rows unpacked, however well they pack.
MAX_UNPACKED_PER_BYTE = 12
GZIP = 16 + zlib.MAX_WBITS


class Panel(Struct, omit_defaults=True):
    """One text of a row, such as its answer or what that replaced."""

    title: str = ""
    text: str = ""
    # In place of the text, for a schema. A list of strings stays a list.
    fields: list[tuple[str, str | list[str]]] = []
    error: str = ""
    note: str = ""


class Card(Struct, omit_defaults=True):
    position: int
    id: str
    inputs: list[tuple[str, str]]
    panels: list[Panel]
    # Words that the page shows beside the id, and filters by.
    tags: list[str] = []
    note: str = ""
    # For a page that needs more of a row.
    more: Json = {}


def cut(text: str, most: int = LONGEST_TEXT) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters)"


def inputs_of(row: Json, most: int = LONGEST_TEXT) -> list[tuple[str, str]]:
    return [(cut(name, 60), cut(text, most)) for name, value in row.items() if (text := printed(value))]


def panel_of(title: str, text: str | None, *, has_fields: bool, most: int = LONGEST_TEXT) -> Panel:
    with suppress(ValueError):
        if has_fields and isinstance(found := load_json(text or ""), dict):
            return Panel(
                title, fields=[(name, _shown(value, most)) for name, value in found.items() if value is not None]
            )
    return Panel(title, cut(text or "", most))


def _shown(value: Any, most: int) -> str | list[str]:
    if isinstance(value, list) and sum(len(printed(item)) + 1 for item in value) <= most:
        return list(map(printed, value))
    return cut(printed(value), most)


class PageData(NamedTuple):
    """Gzipped JSON, a card on each line."""

    data: bytes
    cards: int
    is_whole: bool


def compress_cards(cards: Iterable[Card], most_bytes: float = math.inf) -> PageData:
    """It stops once it has passed `most_bytes`, which it may do by a little."""
    packer, data, count, unpacked, is_whole = zlib.compressobj(wbits=GZIP), bytearray(), 0, 0, True
    for card in cards:
        if len(data) > most_bytes or unpacked > most_bytes * MAX_UNPACKED_PER_BYTE:
            is_whole = False
            break
        data += packer.compress(line := encode_json(card) + b"\n")
        count, unpacked = count + 1, unpacked + len(line)
    return PageData(bytes(data) + packer.flush(), count, is_whole)
