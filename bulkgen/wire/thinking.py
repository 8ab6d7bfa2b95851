"""A model's thinking: taken out of the text where local models write it, and joined where it is streamed."""

from typing import Any, NamedTuple

from bulkgen.text import Json
from bulkgen.wire.reply import Reply

TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


class Spoken(NamedTuple):
    thinking: str
    answer: str


def split_thinking(text: str) -> Spoken | None:
    """None if there is none. A block that never closes leaves no answer."""
    for opening, closing in TAGS.items():
        if opening in text:
            if text.lstrip().startswith(opening):
                thinking, _, answer = text.lstrip().removeprefix(opening).partition(closing)
                return Spoken(thinking.strip(), answer.lstrip())
        elif f"{closing}\n" in text:  # some chat templates open the block themselves
            thinking, _, answer = text.partition(closing)
            return Spoken(thinking.strip(), answer.lstrip())
    return None


def add_reasoning_details(details: list[Json], pieces: list[Any]) -> None:
    """A piece of text goes on from the last of its type and index. Anything else, such as sealed data, stands alone."""
    for piece in (piece for piece in pieces if isinstance(piece, dict)):
        last = details[-1] if details else {}
        field = next((name for name in ("text", "summary") if isinstance(last.get(name), str)), None)
        if field and all(last.get(key) == piece.get(key) for key in ("type", "index")):
            text = last[field] + str(piece.get(field) or "")
            last.update({key: value for key, value in piece.items() if value}, **{field: text})
        else:
            details.append(dict(piece))


def put_text(reply: Reply, text: str, reasoning: str) -> None:
    if spoken := split_thinking(text):
        text, reasoning = spoken.answer, reasoning + spoken.thinking
    reply.text, reply.reasoning = text or None, reasoning or None
