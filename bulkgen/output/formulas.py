"""Tells a spreadsheet formula from prose that starts with a sign, such as a list item or "-20% this week".

A shop's importer would publish the quote that disarms a formula, so `fill` adds one only where it is needed. Files that
are meant to be opened in a spreadsheet use the stricter `escape_formula`.
"""

import re

SIGNS = ("=", "+", "-", "@")
# No formula starts like "=== Sale" or "=> New", or with two words in a row.
PROSE_AFTER_EQUALS = re.compile(r"=(?:[=>]|\s*[^\W\d]+ +[^\W\d]{2})")
OPERAND = r"\s*(?:\$?[A-Z]{1,3}\$?)?\d[\d.]*\s*"
# A hyphen is not among the operators, because it is also found in phone numbers and ranges.
ARITHMETIC = re.compile(rf"[-+@]{OPERAND}(?:[+*/^&]{OPERAND})+")
# This matches a link to a program, as in cmd|'/c calc'!A0, or to another file, as in 'file:///x'#$Sheet.A1.
EXTERNAL_LINK = re.compile(r"\|\s*(?:'[^'|]*'\s*!|[^\s|!]+![\w'])|['\]]\w*[!#][\w$']")
NAME_AND_PARENTHESIS = re.compile(r"(?<![\w.])(?P<name>[\w.]++)(?P<space>\s*+)\((?=(?P<arguments>[^)]{0,200}))")
# This matches a string, a nested call or a range of cells.
CODE = re.compile(r'["(]|\b[A-Z]{1,3}\$?\d*:\$?[A-Z]', re.IGNORECASE)
WORDS = re.compile(r"(?:[^\W\d]|[ -])+")
# These functions reach outside the workbook, and are missing from openpyxl's list.
EXTERNAL_FUNCTIONS = re.compile(r"WEBSERVICE|FILTERXML|IMAGE|DDE|CALL|EXEC|IMPORT[A-Z]+")


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet that opens the text in a CSV file would compute it, or call anything for it."""
    text = text.lstrip()
    if not text.startswith(SIGNS):
        return False
    if text.startswith("=") and not PROSE_AFTER_EQUALS.match(text):
        return True
    if ARITHMETIC.fullmatch(text) or EXTERNAL_LINK.search(text):
        return True
    return any(map(_is_function_call, NAME_AND_PARENTHESIS.finditer(text)))


def _is_function_call(match: re.Match[str]) -> bool:
    """Tell a call such as SUM(A1:A9) from a remark such as "cotton (organic)" or "size(s)"."""
    from openpyxl.utils import FORMULAE  # openpyxl is slow to load.

    name = match["name"]
    is_known = name.upper() in FORMULAE or bool(EXTERNAL_FUNCTIONS.fullmatch(name.upper()))
    has_code = bool(CODE.search(match["arguments"]))
    has_only_words = bool(WORDS.fullmatch(match["arguments"]))
    if match["space"]:
        # Many functions are also ordinary words, as in "Large (40 cm)".
        return is_known and (has_code or (name.isupper() and not has_only_words))
    return name.isupper() or has_code or (is_known and not has_only_words)
