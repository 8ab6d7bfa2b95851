"""The structure of an xlsx file: its sheets, and the shared strings and number formats that their cells refer to.

An xlsx file is a zip archive of XML files, which the standard calls parts. The loader of openpyxl fails on many valid
workbooks because of parts that hold no data. calamine gives no number formats, and holds a whole sheet in memory. So
this module streams the few parts that matter. It ignores XML namespaces, which are all that sets Strict Open XML apart.
"""

import posixpath
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, XMLPullParser
from zipfile import ZipFile

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH
from openpyxl.utils.escape import unescape

from bulkgen.errors import JobError
from bulkgen.io.chunks import MAX_ROW_BYTES
from bulkgen.text import fix_surrogates

MAX_SHEET_BYTES = 1024 << 20
# This limit is lower because the shared strings are held in memory.
MAX_SHARED_STRINGS_BYTES = 256 << 20
READ_BYTES = 1 << 16
GENERAL_FORMAT = "General"
# The standard leaves these built-in date and time formats to the Chinese, Japanese and Korean versions of Excel.
EAST_ASIAN_DATE_FORMATS = dict.fromkeys((*range(27, 37), *range(50, 59)), "yyyy-mm-dd")


class Sheet(NamedTuple):
    title: str
    part: str
    is_visible: bool


class Relationship(NamedTuple):
    """A link from one part to another. `kind` is the last word of its type, such as "worksheet"."""

    kind: str
    part: str


class Workbook:
    """An open xlsx file, whose parts are parsed when they are needed."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self.zip_entries = {_normalize_part_name(entry.filename): entry for entry in archive.infolist()}
        main_part = _find_part("officeDocument", self._read_relationships(""), default="xl/workbook.xml")
        self._relationships = self._read_relationships(main_part)
        self.shared_strings_part = _find_part("sharedStrings", self._relationships, default="xl/sharedstrings.xml")
        self.sheets = list(self._read_sheets(main_part))
        properties = self.iter_elements(main_part, "workbookPr")
        counts_from_1904 = any(element.get("date1904") in ("1", "true") for element in properties)
        self.epoch = MAC_EPOCH if counts_from_1904 else WINDOWS_EPOCH
        # A library that cannot calculate formulas sets this. A spreadsheet removes it when it saves the results.
        calculation = self.iter_elements(main_part, "calcPr")
        self.needs_calculation = any(element.get("fullCalcOnLoad") in ("1", "true") for element in calculation)

    @cached_property
    def shared_strings(self) -> list[str]:
        part = self.shared_strings_part
        if part not in self.zip_entries:
            return []
        self._check_size(part, MAX_SHARED_STRINGS_BYTES, "text")
        return list(map(extract_text, self.iter_elements(part, "si")))

    @cached_property
    def number_formats(self) -> list[str]:
        """Return the format code of each cell style, in the order of the styles' indexes."""
        part = _find_part("styles", self._relationships, default="xl/styles.xml")
        if part not in self.zip_entries:
            return []
        codes: dict[int, str] = EAST_ASIAN_DATE_FORMATS | BUILTIN_FORMATS
        for custom_formats in self.iter_elements(part, "numFmts"):
            codes |= {_format_id(element): element.get("formatCode", GENERAL_FORMAT) for element in custom_formats}
        styles = (style for table in self.iter_elements(part, "cellXfs") for style in table.iterfind(".//xf"))
        return [codes.get(_format_id(style), GENERAL_FORMAT) for style in styles]

    def iter_bytes(self, part: str) -> Iterator[bytes]:
        """Yield the content of a part, a little at a time."""
        if part not in self.zip_entries:
            raise ValueError(f"it lacks {part}")
        self._check_size(part, MAX_SHEET_BYTES, "sheet")
        with self._archive.open(self.zip_entries[part]) as file:
            while data := file.read(READ_BYTES):
                yield data

    def iter_elements(self, part: str, tag: str) -> Iterator[Element]:
        """Yield each element that has this tag, with namespaces removed from its tags, and then free its memory."""
        parser: Any = XMLPullParser(("start", "end"))
        parents: list[Element] = []
        local_names: dict[str, str] = {}  # This cache saves a call for each element.
        buffered_bytes = 0
        for data in self.iter_bytes(part):
            buffered_bytes += len(data)
            if buffered_bytes > MAX_ROW_BYTES:
                raise ValueError(f"one item in {part} is above {MAX_ROW_BYTES >> 20} MB")
            parser.feed(data)
            for event, element in parser.read_events():
                if event == "start":
                    parents.append(element)
                    continue
                parents.pop()
                local_name = local_names.get(element.tag)
                if local_name is None:
                    local_name = _strip_namespace(element.tag)
                    local_names[element.tag] = local_name
                element.tag = local_name
                if local_name == tag and parents:
                    yield element
                    del parents[-1][:]
                    buffered_bytes = 0
        parser.close()

    def _check_size(self, part: str, max_bytes: int, description: str) -> None:
        # The stated size can be trusted, because zipfile never unpacks more than that.
        size = self.zip_entries[part].file_size
        if size > max_bytes:
            raise JobError(
                f"The workbook's {description} unpacks to {size >> 20:,} MB, and the limit is {max_bytes >> 20:,} MB. "
                "Save it as CSV."
            )

    def _read_relationships(self, part: str) -> dict[str, Relationship]:
        """Return the relationships of a part by their ids. The part "" stands for the archive itself."""
        folder = posixpath.dirname(part)
        listing = relationships_part(part)
        if listing not in self.zip_entries:
            return {}
        relationships = {}
        for element in self.iter_elements(listing, "Relationship"):
            kind = posixpath.basename(element.get("Type", ""))
            target = posixpath.join(folder, element.get("Target", "").replace("\\", "/"))
            relationships[element.get("Id", "")] = Relationship(kind, _normalize_part_name(target))
        return relationships

    def _read_sheets(self, main_part: str) -> Iterator[Sheet]:
        for element in self.iter_elements(main_part, "sheet"):
            attributes = {_strip_namespace(name): value for name, value in element.items()}
            relationship = self._relationships.get(attributes.get("id", ""))
            if relationship and relationship.kind == "worksheet":
                is_visible = attributes.get("state", "visible") == "visible"
                yield Sheet(attributes.get("name", ""), relationship.part, is_visible)


def relationships_part(part: str) -> str:
    """Return the name of the part that lists this part's links to others."""
    folder, name = posixpath.split(part)
    return posixpath.join(folder, "_rels", f"{name}.rels")


def extract_text(string_item: Element) -> str:
    """Return the text of a string item, which is either plain or split into styled runs, without phonetic guides."""
    runs = [child.text if child.tag == "t" else child.findtext("t") for child in string_item if child.tag in ("t", "r")]
    return unescape_text("".join(filter(None, runs)))


def unescape_text(text: str) -> str:
    """Decode escapes such as _x000A_, with which a workbook stores control characters."""
    return fix_surrogates(unescape(text))


def _strip_namespace(name: str) -> str:
    return name.rpartition("}")[2]


def _normalize_part_name(path: str) -> str:
    """Return a part's name in one form. Names are case-insensitive, and some programs write them as Windows paths."""
    return posixpath.normpath(unquote(path).replace("\\", "/")).lstrip("/").lower()


def _find_part(kind: str, relationships: dict[str, Relationship], default: str) -> str:
    return next((relationship.part for relationship in relationships.values() if relationship.kind == kind), default)


def _format_id(element: Element) -> int:
    return int(element.get("numFmtId") or 0)
