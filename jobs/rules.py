"""Checks what `[checks]` cannot: how the fields of a listing relate to each other and to the product's data.

A returned message goes to the model, and to the editor if the repairs fail, so it says what is wrong.
"""

from typing import Any


def check(row: dict[str, Any], answer: dict[str, Any]) -> str | None:
    bullets = [bullet.casefold().rstrip(".") for bullet in answer["bullets"]]
    if len(set(bullets)) < len(bullets):
        return "Two of the bullets are the same."
    if answer["care"] and not row["position"]:
        return "This product is not a plant, so care must be null."
    return None
