"""The rules that count characters or words."""

from typing import ClassVar

import regex

from bulkgen.validation.rules.base import Finding, Rule, SettingKind

# Chinese and Japanese have no spaces, so each of their characters counts as a word, as in a word processor.
_WORD_CHARACTERS = r"\p{Han}\p{Hiragana}\p{Katakana}"
_CHARACTER_WORD = regex.compile(rf"[{_WORD_CHARACTERS}][^\s\p{{L}}\p{{N}}]*")


class _Bound(Rule):
    setting_kind = SettingKind.COUNT
    unit: ClassVar[str]
    is_minimum: ClassVar[bool]

    def __init__(self, setting: int) -> None:
        self.bound = setting

    def check(self, text: str) -> list[Finding]:
        count = _count_words(text) if self.unit == "word" else len(text)
        if count >= self.bound if self.is_minimum else count <= self.bound:
            return []
        demand = "must have at least" if self.is_minimum else "may have at most"
        unit = self.unit if count == 1 else f"{self.unit}s"
        return [Finding(f"The text has {count} {unit}, and {demand} {self.bound}.")]


class MinLength(_Bound):
    key = "min_length"
    unit = "character"
    is_minimum = True


class MaxLength(_Bound):
    key = "max_length"
    unit = "character"
    is_minimum = False


class MinWords(_Bound):
    key = "min_words"
    unit = "word"
    is_minimum = True


class MaxWords(_Bound):
    key = "max_words"
    unit = "word"
    is_minimum = False


def _count_words(text: str) -> int:
    if text.isascii():
        return len(text.split())
    rest, character_words = _CHARACTER_WORD.subn(" ", text)
    return character_words + len(rest.split())
