"""Finds the JSON in an answer that wraps it in code fences or prose."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bulkgen.text import load_json, make_json_safe, to_json_text

# Only this many brackets are tried as the start of JSON, which bounds the work for an answer that is full of them.
MAX_START_POSITIONS = 50
# This many characters before a value are searched for its key.
KEY_LOOKBEHIND = 20

OPENING_BRACKET = re.compile(r"[{\[]")
BRACKET = re.compile(r"[{}\[\]]")
LOOKS_LIKE_JSON = re.compile(r"""[{\[]\s*(["'{\[]|\w+\s*:)""")
ENDS_WITH_KEY = re.compile(r"""["']\s*:\s*$""")
CODE_FENCE = re.compile(r"```[a-zA-Z]*\s*(.*?)```", re.S)

# This accepts a raw line break inside a string. A model that writes one keeps doing so, and a repair would not help.
_LENIENT_DECODER = json.JSONDecoder(strict=False)


class JsonCandidate(NamedTuple):
    """A piece of valid JSON, and its parsed value."""

    text: str
    value: Any


class JsonSearch:
    """Iterates over the JSON values in a text. A valid fragment inside broken JSON is never yielded."""

    def __init__(self, text: str) -> None:
        self._text = text
        # After iteration, this is the error in the first piece that looks like JSON but does not parse.
        self.syntax_error: str | None = None

    def __iter__(self) -> Iterator[JsonCandidate]:
        if candidate := _try_parse(self._text.strip()):
            yield candidate
            return
        for block in CODE_FENCE.findall(self._text):
            if candidate := _try_parse(block.strip()):
                yield candidate
        yield from self._scan_brackets()

    def _scan_brackets(self) -> Iterator[JsonCandidate]:
        """Try each opening bracket in turn as the start of a JSON value."""
        text = self._text
        end = 0
        for _ in range(MAX_START_POSITIONS):
            opening = OPENING_BRACKET.search(text, end)
            if opening is None:
                return
            start = opening.start()
            try:
                value, end = _LENIENT_DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                end = self._skip_invalid(start, error)
                continue
            is_fragment = self.syntax_error and ENDS_WITH_KEY.search(text, max(0, start - KEY_LOOKBEHIND), start)
            if not is_fragment:
                value = make_json_safe(value)
                # Text that only the lenient decoder accepts is encoded again, so that it is valid JSON.
                yield _try_parse(text[start:end]) or JsonCandidate(to_json_text(value), value)

    def _skip_invalid(self, start: int, error: Exception) -> int:
        """Record the error of the invalid JSON at `start`, and return the position at which to resume the search."""
        looks_like_json = LOOKS_LIKE_JSON.match(self._text, start)
        if looks_like_json and not self.syntax_error:
            self.syntax_error = str(error) if isinstance(error, ValueError) else "it is nested too deeply"
        depth = 0
        for bracket in BRACKET.finditer(self._text, start):
            depth += 1 if bracket[0] in "{[" else -1
            if not depth:
                return bracket.end()
        return len(self._text) if looks_like_json else start + 1


def _try_parse(text: str) -> JsonCandidate | None:
    try:
        return JsonCandidate(text, load_json(text))
    except ValueError:
        return None
