"""The leading quote that keeps a spreadsheet from running a cell of a CSV file as a formula."""

import re

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
PLAIN_NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)?")


def escaped_cell(text: str) -> str:
    return "'" + text if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def unescaped_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text
