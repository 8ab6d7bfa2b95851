"""The shop's rules for a listing. What `check` returns goes back to the model, so it says what to change."""

import re
from typing import Any

LONGEST_TITLE = 150
BANNED = re.compile(r"\b(cures?|heals?|guaranteed?|miracle|organic|non-toxic|best in the world|pet-safe)\b", re.I)
NUMBER = re.compile(r"\d+(?:\.\d+)?")
FACTS = ("name", "pot_litres", "height_cm", "position", "notes")


def numbers_in(text: str) -> set[float]:
    return {float(number) for number in NUMBER.findall(text)}


def check(row: dict[str, Any], answer: dict[str, Any]) -> str | None:
    text = " ".join([answer["title"], *answer["bullets"], *answer["tags"]])
    if len(answer["title"]) > LONGEST_TITLE:
        return f"The title must have at most {LONGEST_TITLE} characters."
    if claim := BANNED.search(text):
        return f'Leave out the claim "{claim[0]}".'
    if invented := numbers_in(text) - numbers_in(" ".join(str(row[name]) for name in FACTS)):
        return f"The number {min(invented):g} is not among the product's facts. Leave it out."
    return None
