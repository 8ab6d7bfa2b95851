"""Streams the XML of a worksheet one row at a time, so that it can be changed and written again.

Namespaces are not resolved. Every prefix and declaration therefore stays as it was, which Excel requires of those that
`mc:Ignorable` names.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from xml.etree.ElementTree import Element, SubElement, TreeBuilder, tostring
from xml.parsers import expat
from xml.sax.saxutils import quoteattr

XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
# A workbook stores a control character as an escape such as _x000D_, so text that looks like one is escaped too.
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def rewrite_sheet(xml: Iterable[bytes], change: Callable[[Element], Element | None]) -> Iterator[bytes]:
    """Yield a sheet's XML, after passing each row and each other child of the root through `change`.

    An element is left out if `change` returns None. The XML may also be that of the shared strings.
    """
    output = [XML_DECLARATION]
    builder = TreeBuilder()
    depth = 0  # This is 0 outside the elements that are passed to `change`.

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal builder, depth
        if not depth and tag.rpartition(":")[2] in ("worksheet", "sheetData", "sst"):
            text = "".join(f" {name}={quoteattr(value)}" for name, value in attributes.items())
            output.append(f"<{tag}{text}>")
            return
        if not depth:
            builder = TreeBuilder()
        depth += 1
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        if not depth:
            output.append(f"</{tag}>")
            return
        depth -= 1
        element = builder.end(tag)
        if not depth and (changed := change(element)) is not None:
            # A parser would turn a bare carriage return into a line feed.
            output.append(tostring(changed, encoding="unicode").replace("\r", "&#13;"))

    def add_text(text: str) -> None:
        if depth:
            builder.data(text)

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = add_text
    for data in xml:
        parser.Parse(data)
        yield "".join(output).encode()
        output.clear()
    parser.Parse(b"", True)
    yield "".join(output).encode()


def local_name(element: Element) -> str:
    return element.tag.rpartition(":")[2]


def prefixed(name: str, like: Element) -> str:
    """Return a tag that has the same namespace prefix as an element's."""
    return like.tag.removesuffix(local_name(like)) + name


def find_child(element: Element, name: str) -> Element | None:
    return next((child for child in element if local_name(child) == name), None)


def set_cell_value(cell: Element, value: Any) -> None:
    """Replace a cell's content with a boolean, a number, a text or None, and keep its style."""
    del cell[:]
    for attribute in ("t", "cm", "vm"):  # The last two link to metadata about the old content.
        cell.attrib.pop(attribute, None)
    if isinstance(value, bool):
        cell.set("t", "b")
        SubElement(cell, prefixed("v", cell)).text = str(int(value))
    elif isinstance(value, int | float):
        SubElement(cell, prefixed("v", cell)).text = repr(value)
    elif value:
        cell.set("t", "inlineStr")
        text = SubElement(SubElement(cell, prefixed("is", cell)), prefixed("t", cell), {"xml:space": "preserve"})
        text.text = NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", value)


def has_saved_value(cell: Element) -> bool:
    """Return whether a cell stores a value. A formula has none until a spreadsheet program has computed it."""
    value = find_child(cell, "v")
    if value is None:
        return find_child(cell, "is") is not None
    return bool(value.text) or cell.get("t") == "str"
