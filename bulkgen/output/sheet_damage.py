"""Recognises what a spreadsheet program or a wrong sort has done to a review sheet, which must not pass for edits."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

# Excel, LibreOffice and Google Sheets show these for a formula that fails, and they translate the names.
ERROR_VALUE = re.compile(r"#[¡¿]?[^\W\d][\w/ ]{1,14}[?!]|#[^\W\d]/[^\W\d]|#N[VB]|Err:\d{3}|#{4,}")
LOST_CHARACTER = "?"
# An editor may well put a question mark in place of one of these.
SENTENCE_ENDINGS = "…！？。"  # noqa: RUF001
# The characters on each side of a question mark that must match the original for it to stand for a lost character.
CONTEXT_LENGTH = 3
# Nobody types question marks like these: several that follow no word, or some inside a word that is no URL.
STRAY_QUESTION_MARKS = re.compile(r"(?<![\w?!])\?{2,}|(?<!\S)[^\W\d]+\?+[a-z]+(?![\w=])")
# Spreadsheet programs open UTF-8 in one of these when they guess its encoding wrongly.
LEGACY_ENCODINGS = ("cp1252", "latin-1", "cp1250", "cp1251", "mac-roman")


class ChangedLine(NamedTuple):
    """A line whose cells came back changed. Both lists are normalised."""

    number: int
    shown: list[str]
    returned: list[str]
    # Whether the page has marked the changes as an editor's own.
    is_typed: bool = False


def is_error_value(cell: str) -> bool:
    return bool(ERROR_VALUE.fullmatch(cell)) and cell == (cell.upper() if cell.startswith("#") else cell)


def find_encoding_damage(shown: str, returned: str, *, is_typed: bool = False) -> str | None:
    """Return what a wrong encoding has done to a cell, or None if there is no sign of one.

    If an editor is known to have typed in the cell, question marks and replacement characters count only where they
    replace a letter. A feed may have such characters, and an editor may copy from it.
    """
    marks = returned.replace("\ufffd", LOST_CHARACTER)
    if (not is_typed and returned.count("\ufffd") > shown.count("\ufffd")) or (
        marks.count(LOST_CHARACTER) > shown.count(LOST_CHARACTER) and _has_lost_characters(shown, marks, is_typed)
    ):
        return "has question marks in place of letters"
    for character in set(shown):
        for garbled in _garble(character):
            if garbled in returned and garbled not in shown:
                return f'has "{garbled}" in place of "{character}"'
    return None


def find_moved_text(lines: Sequence[ChangedLine], untouched: set[int]) -> tuple[int, int] | None:
    """Return the numbers of a line that has another line's text and of the line that lost it, or None.

    `untouched` has the hashes of the cells on all other lines. A single word, or a text that several lines had, may be
    a label, which an editor could well give to one row and take from another.
    """
    counts = Counter(cell for line in lines for cell in enumerate(line.shown))
    lost_by = {
        (column, shown): line.number
        for line in lines
        for column, (shown, returned) in enumerate(zip(line.shown, line.returned, strict=True))
        if shown != returned and counts[column, shown] == 1 and _is_prose(shown) and hash(shown) not in untouched
    }
    for line in lines:
        for cell in enumerate(line.returned):
            if cell in lost_by and not line.is_typed:
                return line.number, lost_by[cell]
    return None


def _is_prose(cell: str) -> bool:
    # Some scripts put no spaces between words.
    return len(cell.split()) > 1 or (len(cell) > 8 and not cell.isascii())


def _has_lost_characters(shown: str, returned: str, is_typed: bool) -> bool:
    if not is_typed and len(STRAY_QUESTION_MARKS.findall(returned)) > len(STRAY_QUESTION_MARKS.findall(shown)):
        return True
    lost = {character for character in shown if not character.isascii()} - set(returned) - set(SENTENCE_ENDINGS)
    if not lost:
        return False
    # One character may become several question marks, so each series of them counts as one.
    expected = re.sub(f"[?{''.join(lost)}]+", LOST_CHARACTER, shown)
    returned = re.sub(r"\?+", LOST_CHARACTER, returned)
    for mark in re.finditer(r"\?", expected):
        context = expected[max(0, mark.start() - CONTEXT_LENGTH) : mark.end() + CONTEXT_LENGTH]
        if context in returned and (context not in shown or context == expected):
            return True
    return False


def _garble(character: str) -> Iterator[str]:
    """Yield what a character outside ASCII becomes when its UTF-8 is read in other encodings."""
    if not character.isascii():
        for encoding in LEGACY_ENCODINGS:
            with suppress(UnicodeError):
                yield character.encode().decode(encoding)
