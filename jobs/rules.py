"""Checks a listing against the shop's rules. A returned message goes to the model, so it says what to change."""

import re
from typing import Any

MAX_TITLE_LENGTH = 150
BANNED_CLAIM = re.compile(r"\b(cures?|heals?|guaranteed?|miracle|organic|non-toxic|best in the world|pet-safe)\b", re.I)
NUMBER = re.compile(r"\d+(?:\.\d+)?")
FACT_COLUMNS = ("name", "pot_litres", "height_cm", "position", "notes")


def find_numbers(text: str) -> set[float]:
    return {float(number) for number in NUMBER.findall(text)}


def check(row: dict[str, Any], answer: dict[str, Any]) -> str | None:
    text = " ".join([answer["title"], *answer["bullets"], *answer["tags"]])
    if len(answer["title"]) > MAX_TITLE_LENGTH:
        return f"The title must have at most {MAX_TITLE_LENGTH} characters."
    if claim := BANNED_CLAIM.search(text):
        return f'Leave out the claim "{claim[0]}".'
    if invented := find_numbers(text) - find_numbers(" ".join(str(row[name]) for name in FACT_COLUMNS)):
        return f"The number {min(invented):g} is not among the product's facts. Leave it out."
    return None
