"""An example of a Python check. It compares the fields of a listing with each other and with the product's data.

Return None to accept the answer, or a message that says what is wrong. The model sees the message and tries again. If
the answer still fails, the editor sees the message too.
"""

from typing import Any


def check(row: dict[str, Any], answer: dict[str, Any]) -> str | None:
    bullets = [bullet.casefold().rstrip(".") for bullet in answer["bullets"]]
    if len(set(bullets)) < len(bullets):
        return "Two of the bullets are the same."
    if answer["care"] and not row["position"]:
        return "This product is not a plant, so care must be null."
    return None
