"""The rules that compare a text with a list of words or phrases."""

import html
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache

import regex

from bulkgen.validation.rules.base import Finding, InvalidSettingError, Rule, SettingKind, quote_items, select_excerpts
from bulkgen.validation.rules.markup import extract_visible_text

CLOSEST_ENTRIES = 10
# Only this much of a text is compared with the entries to find the closest.
MAX_COMPARED_LENGTH = 300
# Up to this many entries, searching for each is quicker than splitting the text into words.
MAX_UNINDEXED_ENTRIES = 150

# A letter, mark or digit of a script that puts spaces between its words.
_WORD_CHARACTER = (
    r"[[\p{L}\p{M}\p{Nd}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\N{KATAKANA-HIRAGANA PROLONGED SOUND MARK}\p{Variation_Selector}]]"
)
_WORD = regex.compile(f"{_WORD_CHARACTER}+", regex.VERSION1)
_INSIDE_WORD = regex.compile(f"(?<={_WORD_CHARACTER}){_WORD_CHARACTER}", regex.VERSION1)
# Korean joins its particles to the word before them.
_KOREAN_PARTICLE = regex.compile(
    r"(?<=\p{Hangul})(?:[의은는이가을를에와과도만로인]|으로|에서|이다|입니다|예요|이에요)\b"
)
_HANGUL = regex.compile(r"\p{Hangul}")
# An entry with other characters, such as "<h1>" or "example.com", is looked for in the markup too.
_ONLY_WORDS = regex.compile(r"[\p{L}\p{M}\p{N} '-]*")
_FULL_WIDTH = regex.compile("[０-９ａ-ｚ]+")
# `forbid` keeps these apart, because a house style may forbid one kind of dash or quote.
_PLAIN_PUNCTUATION = str.maketrans("–—−“”„″‘", '---""""\'')
_EQUIVALENTS = {
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{NON-BREAKING HYPHEN}": "-",
    "\N{HYPHEN}": "-",
    "\N{SOFT HYPHEN}": "",
    "\N{ZERO WIDTH SPACE}": "",
    "i\N{COMBINING DOT ABOVE}": "i",  # Case folding turns the Turkish capital İ into these two.
}
_QUOTES = "\"'`“”„‘’‚«»‹›「」『』"
_FULL_STOPS = (".", "。", "।")


class Forbid(Rule):
    key = "forbid"
    setting_kind = SettingKind.LIST
    entries_are_independent = True
    applies_to_each_string = True

    def __init__(self, setting: list[str]) -> None:
        self.entries = {folded: entry for entry in setting if (folded := _fold(entry))}
        self.unindexed: list[str] = []
        self.by_word: dict[str, list[str]] = defaultdict(list)
        for folded in self.entries:
            words = _WORD.findall(folded) if len(self.entries) > MAX_UNINDEXED_ENTRIES else []
            if words and not _HANGUL.search(folded):
                self.by_word[max(words, key=len)].append(folded)
            else:
                self.unindexed.append(folded)

    def check(self, text: str) -> list[Finding]:
        found = [
            self.entries[entry]
            for folded, is_markup in _list_forms(text)
            for entry in self._list_candidates(folded)
            if entry in folded
            and not (is_markup and _ONLY_WORDS.fullmatch(entry))
            and _contains_whole_words(folded, entry)
        ]
        if not found:
            return []
        excerpts = select_excerpts(spelling for entry in found for spelling in _find_spellings(text, entry))
        return [Finding(f"The text must not contain {quote_items(found)}.", excerpts)]

    def _list_candidates(self, folded: str) -> Iterable[str]:
        if not self.by_word:
            return self.unindexed
        words = dict.fromkeys(_WORD.findall(folded))
        return self.unindexed + [entry for word in words for entry in self.by_word.get(word, ())]


class Require(Rule):
    key = "require"
    setting_kind = SettingKind.LIST
    entries_are_independent = True

    def __init__(self, setting: list[str]) -> None:
        self.entries = {_fold(entry): entry for entry in setting}

    def check(self, text: str) -> list[Finding]:
        forms = _list_forms(text)
        missing = [spelling for entry, spelling in self.entries.items() if not _has_required(forms, entry)]
        # The entries are not shortened, because the model must copy them.
        quoted = ", ".join(f'"{entry}"' for entry in missing)
        return [Finding(f"The text must contain {quoted}.")] if missing else []


class OneOf(Rule):
    key = "one_of"
    setting_kind = SettingKind.LIST

    def __init__(self, setting: list[str]) -> None:
        if not setting:
            raise InvalidSettingError("the list is empty, so no text could pass")
        self.entries = dict.fromkeys(setting)

    def correct(self, text: str) -> str:
        if text in self.entries:
            return text
        if text.strip() in self.entries:
            return text.strip()
        bare = _strip_punctuation(text)
        if bare in self.entries:
            return bare
        keys = (_fold(text), _fold(bare), _fold(bare).replace(" ", ""))
        return next((self._by_key[key] for key in keys if key in self._by_key), text)

    def check(self, text: str) -> list[Finding]:
        if text in self.entries:
            return []
        is_short = len(self.entries) <= CLOSEST_ENTRIES
        quoted = ", ".join(f'"{entry}"' for entry in (self.entries if is_short else self._find_closest(text)))
        lead = "They are" if is_short else "The closest are"
        return [Finding(f"The text must be exactly one of the allowed values, and nothing else. {lead} {quoted}.")]

    @cached_property
    def _by_key(self) -> dict[str, str]:
        """The entries by their folded spellings. If two share a key, the one that needs less correction has it."""
        by_key: dict[str, str] = {}
        for entry in self.entries:
            by_key.setdefault(_fold(entry), entry)
        for entry in self.entries:
            by_key.setdefault(_fold(_strip_punctuation(entry)).replace(" ", ""), entry)
        by_key.pop("", None)
        return by_key

    def _find_closest(self, text: str) -> list[str]:
        from rapidfuzz import fuzz, process, utils

        matches = process.extract(
            text[:MAX_COMPARED_LENGTH],
            list(self.entries),
            scorer=fuzz.WRatio,
            processor=utils.default_process,
            limit=CLOSEST_ENTRIES,
        )
        return [entry for entry, _, _ in matches]


def _list_forms(text: str) -> list[tuple[str, bool]]:
    """Return the folded forms of a text in which a phrase is looked for, and whether each is its raw markup."""
    visible = extract_visible_text(text) if "<" in text or "&" in text or "**" in text else text
    forms = [(_fold(visible), False)]
    if not visible.isascii() and "I" in visible:
        forms.append((_fold(visible.replace("I", "ı")), False))  # This is its lower case in Turkish.
    if visible != text:
        forms.append((_fold(text), True))
    return forms


def _has_required(forms: list[tuple[str, bool]], entry: str) -> bool:
    texts = [folded for folded, is_markup in forms if not (is_markup and _ONLY_WORDS.fullmatch(entry))]
    if any(entry in text for text in texts):
        return True
    # A shop's export may spell a name with entities.
    plain = (_fold(html.unescape(entry)) or entry).translate(_PLAIN_PUNCTUATION)
    texts = [text.translate(_PLAIN_PUNCTUATION) for text in texts]
    return any(plain in text or _contains_with_other_spaces(text, plain) for text in texts)


# The rules of a job fold the same text one after another.
@lru_cache(maxsize=8)
def _fold(text: str) -> str:
    """Remove the differences of case, white space and typography from a text."""
    folded = text.casefold()
    if not folded.isascii():
        folded = unicodedata.normalize("NFC", folded)
        folded = _FULL_WIDTH.sub(lambda letters: unicodedata.normalize("NFKC", letters[0]), folded)
        for variant, plain in _EQUIVALENTS.items():
            folded = folded.replace(variant, plain)
    # Line breaks and all other white space but the plain space are not printable.
    if folded.isprintable() and "  " not in folded:
        return folded.strip()
    return " ".join(folded.split())


def _is_whole_words(text: str, start: int, end: int) -> bool:
    if _INSIDE_WORD.match(text, start):
        return False
    return not _INSIDE_WORD.match(text, end) or bool(_KOREAN_PARTICLE.match(text, end))


def _contains_whole_words(text: str, phrase: str) -> bool:
    start = text.find(phrase)
    while start >= 0 and not _is_whole_words(text, start, start + len(phrase)):
        start = text.find(phrase, start + 1)
    return start >= 0


def _contains_with_other_spaces(text: str, phrase: str) -> bool:
    """Find "40 cm" in "40cm" and the reverse. Only whole words count, or "tea" would be found in "white and"."""
    unspaced = phrase.replace(" ", "")
    if unspaced not in text.replace(" ", ""):
        return False
    matches = regex.finditer(" ?".join(map(regex.escape, unspaced)), text, overlapped=True)
    return any(_is_whole_words(text, *match.span()) for match in matches)


def _find_spellings(text: str, phrase: str) -> list[str]:
    pattern = r"\s+".join(map(regex.escape, phrase.split())).replace("'", "['’]")
    matches = regex.finditer(pattern, text, regex.IGNORECASE | regex.FULLCASE)
    return [match[0] for match in matches if _is_whole_words(text, *match.span())]


def _strip_punctuation(text: str) -> str:
    """Remove surrounding quotes, and one final full stop inside or outside them."""
    bare = text.strip().strip(_QUOTES).strip()
    if bare.endswith(_FULL_STOPS):
        bare = bare[:-1].rstrip().rstrip(_QUOTES).rstrip()
    return bare
