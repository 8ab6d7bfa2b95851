"""The parts of an xlsx file: which sheets it has, and the texts and number formats that their cells refer to.

openpyxl's loader fails on many valid workbooks over parts that hold no data. calamine gives no number formats, and
holds a whole sheet in memory. So the few parts that matter are streamed here, by names without their namespace, which
is all that sets Strict Open XML apart.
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
# The shared texts are held in memory.
MAX_SHARED_TEXT_BYTES = 256 << 20
READ_BYTES = 1 << 16
GENERAL = "General"
# The standard leaves the spelling of these dates and times to Chinese, Japanese and Korean editions.
EAST_ASIAN_DATES = dict.fromkeys((*range(27, 37), *range(50, 59)), "yyyy-mm-dd")


class Sheet(NamedTuple):
    title: str
    part: str
    is_visible: bool


class Relation(NamedTuple):
    kind: str
    part: str


class Workbook:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._entries = {_part_name(entry.filename): entry for entry in archive.infolist()}
        main = _part_of("officeDocument", self._links_of(""), usual="xl/workbook.xml")
        self._links = self._links_of(main)
        self.sheets = list(self._sheets_in(main))
        is_1904 = any(each.get("date1904") in ("1", "true") for each in self.elements(main, "workbookPr"))
        self.epoch = MAC_EPOCH if is_1904 else WINDOWS_EPOCH

    @cached_property
    def shared_texts(self) -> list[str]:
        part = _part_of("sharedStrings", self._links, usual="xl/sharedstrings.xml")
        if part not in self._entries:
            return []
        self._require_size(part, MAX_SHARED_TEXT_BYTES, "text")
        return list(map(text_in, self.elements(part, "si")))

    @cached_property
    def number_formats(self) -> list[str]:
        """By the number of a cell's style."""
        part = _part_of("styles", self._links, usual="xl/styles.xml")
        if part not in self._entries:
            return []
        codes: dict[int, str] = EAST_ASIAN_DATES | BUILTIN_FORMATS
        for table in self.elements(part, "numFmts"):
            codes |= {_format_id(each): each.get("formatCode", GENERAL) for each in table}
        styles = (style for table in self.elements(part, "cellXfs") for style in table.iterfind(".//xf"))
        return [codes.get(_format_id(style), GENERAL) for style in styles]

    def chunks(self, part: str) -> Iterator[bytes]:
        if part not in self._entries:
            raise ValueError(f"it lacks {part}")
        self._require_size(part, MAX_SHEET_BYTES, "sheet")
        with self._archive.open(self._entries[part]) as file:
            while chunk := file.read(READ_BYTES):
                yield chunk

    def elements(self, part: str, name: str) -> Iterator[Element]:
        """Each element of that name, with no namespace in its tags. It is then let go."""
        parser: Any = XMLPullParser(("start", "end"))
        parents: list[Element] = []
        spellings: dict[str, str] = {}
        held_bytes = 0
        for chunk in self.chunks(part):
            if (held_bytes := held_bytes + len(chunk)) > MAX_ROW_BYTES:
                raise ValueError(f"one item in {part} is above {MAX_ROW_BYTES >> 20} MB")
            parser.feed(chunk)
            for event, element in parser.read_events():
                if event == "start":
                    parents.append(element)
                    continue
                parents.pop()
                element.tag = spellings.get(element.tag) or spellings.setdefault(element.tag, _local(element.tag))
                if element.tag == name and parents:
                    yield element
                    del parents[-1][:]
                    held_bytes = 0
        parser.close()

    def _require_size(self, part: str, limit: int, what: str) -> None:
        """zipfile never unpacks more than the size that is stated."""
        if (size := self._entries[part].file_size) > limit:
            raise JobError(
                f"The workbook's {what} unpacks to {size >> 20:,} MB, and the limit is {limit >> 20:,} MB. "
                "Save it as CSV."
            )

    def _links_of(self, part: str) -> dict[str, Relation]:
        folder, name = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        links = {}
        for each in self.elements(listing, "Relationship") if listing in self._entries else ():
            target = posixpath.join(folder, each.get("Target", "").replace("\\", "/"))
            links[each.get("Id", "")] = Relation(posixpath.basename(each.get("Type", "")), _part_name(target))
        return links

    def _sheets_in(self, main: str) -> Iterator[Sheet]:
        for each in self.elements(main, "sheet"):
            attributes = {_local(name): value for name, value in each.items()}
            link = self._links.get(attributes.get("id", ""))
            if link and link.kind == "worksheet":
                yield Sheet(attributes.get("name", ""), link.part, attributes.get("state", "visible") == "visible")


def text_in(item: Element) -> str:
    """Plain or in styled runs. A phonetic guide is no part of it."""
    pieces = [each.text if each.tag == "t" else each.findtext("t") for each in item if each.tag in ("t", "r")]
    return unescaped("".join(filter(None, pieces)))


def unescaped(text: str) -> str:
    return fix_surrogates(unescape(text))


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _part_name(path: str) -> str:
    """Case does not count in a part's name, and some programs write it as a Windows path."""
    return posixpath.normpath(unquote(path).replace("\\", "/")).lstrip("/").lower()


def _part_of(kind: str, links: dict[str, Relation], usual: str) -> str:
    return next((link.part for link in links.values() if link.kind == kind), usual)


def _format_id(element: Element) -> int:
    return int(element.get("numFmtId") or 0)
