"""The rule that a text does not talk about the task of writing it.

Ordinary copy also says "here is", "let us know" and "as an AI speaker", so each pattern needs a second sign, such as
a word for the text itself, or a writer who speaks in the first person. A pattern sees one sentence of limited length
at a time, which keeps the time linear.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from bulkgen.validation.rules import chatter_phrases as phrases
from bulkgen.validation.rules.base import Finding, Rule, SettingKind, quote_items, select_excerpts

# A sentence ends at a full stop that no letter follows, or after 300 characters.
_SENTENCE = re.compile(r"[^\W_][^\n.!?。！？]{0,300}(?:[.!?]\w[^\n.!?。！？]{0,100}){0,5}[.!?。！？]?")
_TAG = re.compile(r"</?[A-Za-z][^<>]*>")
_CONTROL_TOKEN = re.compile(r"</?think(?:ing)?>|<\|\w{1,30}\|>|\[/?INST\]")
# Brackets that a "(" or "[" follows are a Markdown link.
_BRACKETS = re.compile(r"\[[^\[\]\n]{2,80}\](?![(\[])|(?<!\{)\{\w{1,20} \w[\w ]{0,40}\}")
# Marketplace listings begin their lines with labels such as "[Material]".
_LABEL = re.compile(rf"^\W{{0,6}}\[(?:{phrases.LABELS})\]", re.IGNORECASE | re.MULTILINE)


class _Patterns(NamedTuple):
    assent: re.Pattern[str]
    opening: re.Pattern[str]
    sentence: re.Pattern[str]
    remark: re.Pattern[str]
    placeholder: re.Pattern[str]


class NoChatter(Rule):
    key = "no_chatter"
    setting_kind = SettingKind.BOOLEAN
    editor_may_overrule = True
    applies_to_each_string = True

    def __init__(self, setting: bool) -> None:
        pass

    def check(self, text: str) -> list[Finding]:
        findings = []
        if chatter := _CONTROL_TOKEN.findall(text) + list(_find_chatter(text)):
            message = f"The text talks about the task: {quote_items(chatter)}."
            findings.append(Finding(message, select_excerpts(chatter), "Reply with the finished text alone."))
        if placeholders := list(_find_placeholders(text)):
            message = f"The text has unfilled placeholders: {quote_items(placeholders)}. Fill them in or remove them."
            findings.append(Finding(message, select_excerpts(placeholders)))
        return findings


def _find_chatter(text: str) -> Iterator[str]:
    patterns = _compile_patterns()
    is_opening = True
    for sentence in _SENTENCE.findall(_TAG.sub("\n", text)):
        folded = _fold(sentence)
        if (
            (is_opening and patterns.opening.match(folded))
            or patterns.sentence.match(folded)
            or patterns.remark.search(folded)
        ):
            yield sentence.strip()
        is_opening = is_opening and bool(patterns.assent.fullmatch(folded))


def _find_placeholders(text: str) -> Iterator[str]:
    if "[" in text:
        text = _LABEL.sub("", _TAG.sub("\n", text))
    for bracketed in _BRACKETS.findall(text):
        if _compile_patterns().placeholder.fullmatch(_fold(bracketed[1:-1].replace("_", " "))):
            yield bracketed


def _fold(sentence: str) -> str:
    return " ".join(sentence.lower().replace("’", "'").replace("*", "").replace("\u0307", "").split())


# Compiling takes a moment, which a job without this rule should not spend.
@cache
def _compile_patterns() -> _Patterns:
    # "Sure, here is ..." and "Note: I have ..." are tested from their second part.
    lead = rf"(?:(?:{phrases.ASSENT}|{phrases.NOTE}) ?[,:，、：—–-]? ?)?"
    introductions = []
    sentences = []
    for language in phrases.LANGUAGES:
        here_is = f"(?:{language.here_is})"
        introductions.append(rf"{here_is}.{{0,70}}?(?:{language.text_nouns})(?![a-z-]).*[:：]$")
        introductions.append(rf"{here_is} {phrases.FEW_WORDS}(?:{language.task_nouns})(?![\w-])")
        sentences.append(rf"{here_is}.{{0,70}}?(?:{language.task_nouns})(?![a-z-]).*[:：]$")
        sentences += language.sentences
    return _Patterns(
        assent=re.compile(f"(?:{phrases.ASSENT}) ?[.!。！]"),
        opening=_compile_any(lead, phrases.OPENINGS + introductions),
        sentence=_compile_any(lead, sentences),
        remark=_compile_any("", phrases.REMARKS),
        placeholder=_compile_any("", [language.placeholders for language in phrases.LANGUAGES]),
    )


def _compile_any(prefix: str, patterns: list[str]) -> re.Pattern[str]:
    return re.compile(f"{prefix}(?:{'|'.join(patterns)})")
