"""The rule that every number of a text occurs in its sources.

The language of a text is not known, so a spelling such as "1.500" has several readings, and it passes if any of them
is in a source. A value is held as a string in one standard spelling, which is exact and cheap at any length.
"""

import html
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property, lru_cache

from bulkgen.validation.rules.base import Finding, Rule, SettingKind, quote_items, select_excerpts

# The values that must all be in a source for a spelling to pass. "1 500" has the readings (1500,) and (1, 500).
_Reading = tuple[str, ...]

_FRACTION_SIGNS = "¼-¾⅐-⅞"
# Spaces, apostrophes, and the Arabic and Chinese commas. They only ever separate thousands, or two numbers.
_GROUP_MARKS = " \u00a0\u2009\u202f'\u2019\u066c\uff0c"
# The full stop and comma, and their Arabic and full-width forms as a decimal point.
_POINTS = ".,\u066b\uff0e"
_SCALE_SIGNS = {"千": 3, "천": 3, "万": 4, "萬": 4, "만": 4, "亿": 8, "億": 8, "억": 8}
_SCALE_WORDS = {
    word: exponent
    for exponent, words in {
        3: "thousand tausend tsd mille mil mila duizend tusen tys тыс тысяч тысячи",
        6: "million millions millionen mio millón millones milione milioni milhão milhões miljoen miljoner millioner "
        "milyon mln млн миллион миллиона миллионов",
        9: "billion milliard milliards milliarde milliarden mrd miliardi miljard mld млрд",
    }.items()
    for word in words.split()
}
_SCALES = {"k": 3} | _SCALE_SIGNS | _SCALE_WORDS
# Chinese, Japanese and Korean write 12,000 as "1万2000" or "1万2千".
_COMPOUND = re.compile(r"(?:\d{1,4}[万萬만亿億억] ?){1,2}\d{1,4}(?![.,]?\d)[千천]?[万萬만]?")
_COMPOUND_PART = re.compile(r"(\d+)([^\d ]*)")
# French puts the unit in place of the decimal point, as in "19€99" and "1m85".
_UNIT_AS_POINT = re.compile(r"(\d{1,4})[€m](\d\d)(?![.,]?\d)")
_NUMBER = re.compile(
    rf"""
    (?:
        (?:\d{{1,4}}[ ]?)?[{_FRACTION_SIGNS}]
      | (?:\d{{1,4}}[ -])?\d\d?[/\u2044](?:16|32|64|[2-8])(?![{_POINTS}]?\d)
      | {_COMPOUND.pattern.replace(" ", "[ ]")}
      | {_UNIT_AS_POINT.pattern}
      | (?:
            \d{{1,3}}(?:[{_GROUP_MARKS}]\d{{3}}(?!\d))+(?:[{_POINTS}]\d+)*
          | \d+(?:[{_POINTS}]\d+)*(?:e[-+]\d\d?(?!\d))?
          | (?<![^\s(/$<>=~-])\.\d+
        )
        (?:[kK]\b|[ \u00a0](?=[BbDdMmTtМмТт])(?i:{"|".join(_SCALE_WORDS)})\b|[{"".join(_SCALE_SIGNS)}])?
    )
    """,
    re.VERBOSE,
)
_DIGIT = re.compile(rf"[\d{_FRACTION_SIGNS}]")
_SCALED = re.compile(rf"(.*\d) ?({'|'.join(_SCALES)}|e[-+]\d+)")
_FRACTION = re.compile(r"(?:(\d+)[ -])?(\d+)/(\d+)")
_DECIMAL = re.compile(r"(\d*)[.,](\d+)")
# The groups before the last have two digits in India.
_GROUPED = re.compile(r"([1-9]\d{0,2}([., ])(?:(?:\d{3}\2)*|(?:\d\d,)+)\d{3})(?:(?!\2)[.,](\d+))?")
_STANDARD_MARKS = str.maketrans(dict.fromkeys(_GROUP_MARKS, " ") | {"\u066b": ".", "\uff0e": ".", "\u2044": "/"})

_TAG = re.compile(r"<su[pb]>\d{1,2}</su[pb]>|</?[A-Za-z][\w:-]*(?:\s[^<>]*)?/?>|<!--[^<>]*-->")
_TAG_NAME = re.compile(r"</?[A-Za-z][\w:-]*(?=[\s/>])")
_ENTITY = re.compile(r"&#?\w+;")
_JSON_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")
_MARKER_END = r"(?:[.)](?=[*_]{0,2}\s+\S|[^\x00-\x7f\d])|[、\uff09\uff0e](?!\d))"
_LINE_MARKER = re.compile(rf"^[ \t>#*_•-]{{0,12}}[(\uff08]?(\d\d?)(?:\.\d\d?(?=\.))?{_MARKER_END}", re.MULTILINE)
_INLINE_MARKER = re.compile(rf"(?<![^\s(*#。\uff1a\uff1b])(\d\d?)(?:{_MARKER_END}|:(?!\d)|[ ][-\u2013][ ](?!\d))")
# What precedes or follows digits that are no quantity: "m2", the minutes of "9:00", and an emoji of a key.
_NOT_A_QUANTITY = re.compile(
    r"(?:(?<=[\d /]m)|(?<=[\d /][cdkm]m)|(?<=[\d /]ft))[23](?![\w.,]?\d)|(?<=\d:)00(?!\d)|\d\ufe0f?\u20e3"
)
_SMALL_DIGITS = re.compile("[⁰¹²³⁴-⁹]+|[₀-₉]+|[①-⑳]")
_LETTERS = re.compile("[a-z]+")

_CARDINALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
_ORDINALS = (
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_MONTHS = "january february march april may june july august september october november december"
_MULTIPLES = {"dual": 2, "double": 2, "pair": 2, "triple": 3, "quad": 4, "octa": 8, "dozen": 12}
_WORD_VALUES = {word: str(value) for value, word in enumerate(_CARDINALS.split())}
_WORD_VALUES |= {word: str(value) for word, value in _MULTIPLES.items()}
_ORDINAL_VALUES = {word: str(value) for value, word in enumerate(_ORDINALS.split())}
_MONTH_VALUES = {word: str(value) for value, name in enumerate(_MONTHS.split(), 1) for word in (name, name[:3])}
_ORDINAL_SUFFIXES = ("st", "nd", "rd", "th")
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d? ?[月월]")
MAX_DATE_LENGTH = len("2000-01-01")
# A binary floating-point number that is printed in full, such as 0.30000000000000004, has at least this many digits.
FLOAT_DIGITS = 15


class Numbers(Rule):
    key = "numbers"
    setting_kind = SettingKind.SOURCE
    editor_may_overrule = True
    applies_to_each_string = True

    def __init__(self, setting: list[str]) -> None:
        self.sources = setting

    def check(self, text: str) -> list[Finding]:
        prose = _blank_html(text)
        # Most texts pass as they are, which saves the search for list markers.
        if all(map(self._is_supported, _find_numbers(prose))):
            return []
        numbers = _find_numbers(_blank_list_markers(prose))
        return _report([match[0] for match in numbers if not self._is_supported(match)])

    def check_number(self, number: int | float) -> list[Finding]:
        whole, _, decimals = f"{Decimal(repr(number)):f}".lstrip("-").partition(".")
        value = _format_value(whole, decimals)
        is_supported = value in self._values or self._has_word(value, _WORD_VALUES)
        return [] if is_supported else _report([repr(number)])

    def _is_supported(self, match: re.Match[str]) -> bool:
        readings = _read_number(match[0])
        for reading in readings:
            if self._values.issuperset(reading):
                return True
        text = match.string
        if _NOT_A_QUANTITY.match(text, match.start()):
            return True
        words = _WORD_VALUES
        if text.startswith(_ORDINAL_SUFFIXES, match.end()):
            words = words | _ORDINAL_VALUES
        elif _is_in_date(match):
            words = words | _MONTH_VALUES
        return any(
            all(value in self._values or self._has_word(value, words) for value in reading) for reading in readings
        )

    def _has_word(self, value: str, words: dict[str, str]) -> bool:
        return any(words.get(word) == value for word in self._number_words)

    @cached_property
    def _values(self) -> frozenset[str]:
        return frozenset().union(*map(_find_values, self.sources))

    @cached_property
    def _number_words(self) -> set[str]:
        words = {word for source in self.sources for word in _LETTERS.findall(_unescape(source).lower())}
        return words.intersection(_WORD_VALUES | _ORDINAL_VALUES | _MONTH_VALUES)


def _report(spellings: list[str]) -> list[Finding]:
    if not spellings:
        return []
    message = f"The text has numbers that are not in the given data: {quote_items(spellings)}."
    advice = "Use only the given numbers, and do not convert, round or calculate."
    return [Finding(message, select_excerpts(spellings), advice)]


def _find_numbers(text: str) -> Iterator[re.Match[str]]:
    """Yield the matches of `_NUMBER`. Searching for a digit first is several times quicker than `finditer`."""
    position = 0
    while digit := _DIGIT.search(text, position):
        start = digit.start()
        has_point = start > position and text[start - 1] == "."
        match = (has_point and _NUMBER.match(text, start - 1)) or _NUMBER.match(text, start)
        assert match
        position = match.end()
        yield match


def _is_in_date(match: re.Match[str]) -> bool:
    dates = _DATE.finditer(match.string, max(0, match.start() - MAX_DATE_LENGTH), match.end() + MAX_DATE_LENGTH)
    return any(date.start() <= match.start() < date.end() for date in dates)


def _blank_html(text: str) -> str:
    # A tag becomes a line break, because a list marker may follow it.
    if "<" in text:
        text = _TAG.sub("\n", text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: space if (space := html.unescape(entity[0])).isspace() else ";", text)
    return text


def _blank_list_markers(text: str) -> str:
    """Remove the markers that begin lines, or those of a list that runs on, such as "Step 1: ... Step 2: ..."."""
    without_markers, count = _LINE_MARKER.subn("", text)
    if count < 2 and ("2" in text or not text.isascii()):
        return _LINE_MARKER.sub("", _blank_sequences(text, _INLINE_MARKER))
    return without_markers


def _blank_sequences(text: str, marker: re.Pattern[str]) -> str:
    """Remove the markers that count up from 1. Any other may be an ordinal, as in "3. Generation"."""
    sequences: list[list[re.Match[str]]] = []
    for match in marker.finditer(text):
        if int(match[1]) == 1:
            sequences.append([match])
        elif sequences and int(match[1]) == len(sequences[-1]) + 1:
            sequences[-1].append(match)
    kept = []
    position = 0
    for match in (match for sequence in sequences if len(sequence) > 1 for match in sequence):
        kept.append(text[position : match.start()])
        position = match.end()
    return ";".join([*kept, text[position:]])


def _unescape(source: str) -> str:
    """Decode the escapes of JSON and HTML, whose digits would otherwise count or join a number that follows."""
    if "\\" in source:
        source = _JSON_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "\n", source)
    # Attributes stay, because an XML feed keeps its data in them.
    if "<" in source:
        source = _TAG_NAME.sub(";", source)
    return _ENTITY.sub(lambda entity: html.unescape(entity[0][:40]), source) if "&" in source else source


# The system text is the same for every row.
@lru_cache(maxsize=16)
def _find_values(source: str) -> frozenset[str]:
    """Return every value that a number in a source could mean."""
    source = _unescape(source)
    if "\n" in source:
        source = _blank_sequences(source, _LINE_MARKER)
    values: set[str] = set()
    for match in _find_numbers(source):
        if match[0].isdecimal() and match[0].isascii():
            values.add(_format_value(match[0]))
            continue
        values.update(_list_source_values(match[0]))
        # In compact JSON or CSV, "10,20" is two numbers.
        if "," in match[0] and _is_in_list(match):
            values.update(*map(_list_source_values, filter(None, match[0].split(","))))
    if not source.isascii():
        values.update(unicodedata.normalize("NFKC", digits) for digits in _SMALL_DIGITS.findall(source))
    return frozenset(values)


def _is_in_list(match: re.Match[str]) -> bool:
    before = match.string[match.start() - 1 : match.start()]
    after = match.string[match.end() : match.end() + 2]
    return before in ("[", ",") or after.startswith("]") or (after.startswith(",") and bool(after[1:].strip()))


@lru_cache(maxsize=4096)
def _list_source_values(spelling: str) -> frozenset[str]:
    values = {value for reading in _read_number(spelling) for value in reading}
    # A database pads decimals, as in "2.000", though a writer would mean two thousand.
    if spelling.endswith(".000") and spelling[:-4].isdecimal():
        values.add(_read_number(spelling[:-4])[0][0])
    # "Version 4.4.2" supports "version 4.4".
    if spelling.count(".") > 1 and not _GROUPED.fullmatch(spelling):
        values.update(_read_number(".".join(spelling.split(".")[:2]))[0])
    values.update([f"{float(value):.12g}" for value in values if "." in value and len(value) > FLOAT_DIGITS])
    return frozenset(values)


@lru_cache(maxsize=4096)
def _read_number(spelling: str) -> tuple[_Reading, ...]:
    """Return the possible readings of a match of `_NUMBER`."""
    if not spelling.isascii():
        spelling = "".join(str(unicodedata.decimal(character, character)) for character in spelling)
    spelling = spelling.translate(_STANDARD_MARKS).lower()
    if _COMPOUND.fullmatch(spelling):
        return _read_compound(spelling)
    if price := _UNIT_AS_POINT.fullmatch(spelling):
        return (_format_value(price[1], price[2]),), (_format_value(price[1]), _format_value(price[2]))
    if scaled := _SCALED.fullmatch(spelling):
        readings = _read_digits(scaled[1])
        exponent = _SCALES.get(scaled[2]) or int(scaled[2][1:])
        return (*readings, *((*reading[:-1], _scale(reading[-1], exponent)) for reading in readings))
    if fraction := _FRACTION.fullmatch(spelling):
        parts = tuple(_format_value(part) for part in fraction.groups() if part)
        quotient = int(fraction[2]) / int(fraction[3])
        return (parts, *_read_fraction(fraction[1], quotient)) if quotient < 1 else (parts,)
    if not spelling[-1].isdecimal():
        return _read_fraction(spelling[:-1].strip(), unicodedata.numeric(spelling[-1]))
    return _read_digits(spelling)


def _read_compound(spelling: str) -> tuple[_Reading, ...]:
    """Return the sum of the parts of "1万2千", and the parts by themselves, since they may be separate numbers."""
    parts = _COMPOUND_PART.findall(spelling)
    values = [int(digits) * 10 ** sum(_SCALE_SIGNS[sign] for sign in signs) for digits, signs in parts]
    return (str(sum(values)),), tuple(map(str, values)), tuple(_format_value(digits) for digits, _ in parts)


def _read_fraction(whole: str | None, fraction: float) -> tuple[_Reading, ...]:
    decimals = f"{fraction:.6f}".removeprefix("0.")
    if not whole:
        return ((_format_value("0", decimals),),)
    return (_format_value(whole, decimals),), (_format_value(whole), _format_value("0", decimals))


def _read_digits(spelling: str) -> tuple[_Reading, ...]:
    """Return the readings of ASCII digits with full stops, commas and spaces between them."""
    if spelling.isdecimal():
        return ((_format_value(spelling),),)
    readings: list[_Reading] = []
    if grouped := _GROUPED.fullmatch(spelling):
        readings.append((_format_value(grouped[1].replace(grouped[2], ""), grouped[3] or ""),))
    if decimal := _DECIMAL.fullmatch(spelling):
        if not grouped or decimal[2] != "000":
            readings.append((_format_value(decimal[1], decimal[2]),))
        return tuple(readings)
    # It may be several numbers: "iPhone 15 128 GB", the list "38,40,42" or the date "1.3.2024".
    separator = next(mark for mark in " ,." if mark in spelling)
    parts = spelling.split(separator)
    is_one_number = grouped and ((grouped[3] and separator != " ") or any(part.startswith("0") for part in parts))
    if not is_one_number:
        readings.append(tuple(value for part in parts for value in _read_digits(part)[0]))
    elif separator == " " and len(parts) > 2 and not parts[1].startswith("0"):
        # The first number ends a name, as in "Pixel 9 128 000 points".
        readings.append((_format_value(parts[0]), *_read_digits(" ".join(parts[1:]))[0]))
    return tuple(readings)


def _scale(value: str, exponent: int) -> str:
    whole, _, decimals = f"{Decimal(f'{value}e{exponent}'):f}".partition(".")
    return _format_value(whole, decimals)


def _format_value(whole: str, decimals: str = "") -> str:
    whole = whole.lstrip("0") or "0"
    decimals = decimals.rstrip("0")
    return f"{whole}.{decimals}" if decimals else whole
