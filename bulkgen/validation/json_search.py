"""Finds the JSON among a model's fences and chatter. A part of broken JSON is never taken for the whole."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bulkgen.text import json_text, load_json, make_json_safe

# Brackets to try as the start of JSON, which bounds the work on an answer full of them.
MAX_STARTS = 50
OPENING_BRACKET = re.compile(r"[{\[]")
BRACKET = re.compile(r"[{}\[\]]")
MEANT_AS_JSON = re.compile(r"""[{\[]\s*(["'{\[]|\w+\s*:)""")
AFTER_A_KEY = re.compile(r"""["']\s*:\s*$""")
FENCED = re.compile(r"```[a-zA-Z]*\s*(.*?)```", re.S)
# Models that write a raw line break inside a string keep the habit, so a repair would not help.
_LENIENT = json.JSONDecoder(strict=False)


class Candidate(NamedTuple):
    text: str
    value: Any


class JsonSearch:
    def __init__(self, text: str) -> None:
        self._text = text
        # Once iterated: what is wrong with the first thing that was meant as JSON and is not.
        self.fault: str | None = None

    def __iter__(self) -> Iterator[Candidate]:
        if whole := _whole(self._text.strip()):
            yield whole
        else:
            yield from filter(None, (_whole(block.strip()) for block in FENCED.findall(self._text)))
            yield from self._among_chatter()

    def _among_chatter(self) -> Iterator[Candidate]:
        text, place = self._text, 0
        for _ in range(MAX_STARTS):
            if (opening := OPENING_BRACKET.search(text, place)) is None:
                return
            start = opening.start()
            try:
                value, place = _LENIENT.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                place = self._past_broken(start, error)
                continue
            if not (self.fault and AFTER_A_KEY.search(text, max(0, start - 20), start)):
                value = make_json_safe(value)
                yield _whole(text[start:place]) or Candidate(json_text(value), value)

    def _past_broken(self, start: int, error: Exception) -> int:
        is_meant = MEANT_AS_JSON.match(self._text, start)
        if is_meant and not self.fault:
            self.fault = str(error) if isinstance(error, ValueError) else "it is nested too deeply"
        depth = 0
        for bracket in BRACKET.finditer(self._text, start):
            depth += 1 if bracket[0] in "{[" else -1
            if not depth:
                return bracket.end()
        return len(self._text) if is_meant else start + 1


def _whole(text: str) -> Candidate | None:
    try:
        return Candidate(text, load_json(text))
    except ValueError:
        return None
