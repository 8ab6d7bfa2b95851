"""Hashes the text of a filled cell, either as it is spelled or so that it is recognised however a shop respells it.

These hashes are stored, so they must never change.
"""

import html
import re
import unicodedata
import zlib
from functools import lru_cache
from hashlib import blake2b
from itertools import pairwise
from typing import Any

from bulkgen.io.cells import format_value, unescape_formula

# This matches the HTML entities that a shop may respell freely, which are all but those that escape markup.
PLAIN_ENTITY = re.compile(r"&(?!amp;|lt;|gt;)#?\w{1,10};")
# `html.unescape` alone would also decode the start of a word, as in "&regular".
ENTITY = re.compile(r"&(?:amp;)*(#?\w{1,32};)?")
MARKUP = re.compile(r"<style[^<>]*>[^<]*</style>|</?[a-zA-Z][^<>]*>|<!--[^<>]*-->|<!\[CDATA\[|\]\]>")
# WooCommerce exports a line break as \n, and some shops put a backslash before a quote.
ESCAPED_SPACE = re.compile(r"\\+[nrt]|_x000D_")
TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb\u2033", '"')
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
    | {"\u00d7": "x"}
    | dict.fromkeys("\\\u00ad\u200b\ufe0f\ufeff")
)
# Shopify sorts a product's tags, and drops the repeated ones.
TAG_LIST = re.compile(r"[^,.!?]{1,40}(?:,[^,.!?]{1,40})+")
DASHES = re.compile("--+")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


def hash_spelling(value: Any) -> str:
    """Hash a cell's value as it is spelled, apart from line endings, outer white space and the CSV formula escape."""
    return _hash(_to_text(value).strip())


def hash_cell(value: Any) -> str:
    """Hash a cell's value, ignoring white space, the CSV formula escape and the spelling of HTML entities."""
    text = PLAIN_ENTITY.sub(lambda entity: html.unescape(entity[0]), _to_text(value))
    return _hash("".join(text.split()))


def hash_wording(value: Any) -> str:
    """Hash a cell's words, ignoring white space, markup, typography and the order of a list of tags."""
    return _hash_wording(_to_text(value))


def split_words(value: Any) -> list[str]:
    """Return a cell's words, without markup and in plain typography."""
    return _split_words(_to_text(value))


def hash_phrases(value: Any) -> set[int]:
    """Hash each pair of neighbouring words in a cell, ignoring letter case and punctuation."""
    words = WORD.findall(" ".join(split_words(value)).casefold())
    return {zlib.crc32(f"{first} {second}".encode()) for first, second in pairwise(words)}


@lru_cache(maxsize=8)  # A value is compared several times in a row.
def _hash_wording(text: str) -> str:
    wording = "".join(_split_words(text))
    if TAG_LIST.fullmatch(wording):
        wording = ",".join(sorted(set(wording.split(","))))
    return _hash(wording)


def _split_words(text: str) -> list[str]:
    text = ENTITY.sub(lambda entity: html.unescape("&" + (entity[1] or "")), text)
    text = ESCAPED_SPACE.sub(" ", text)
    text = unicodedata.normalize("NFKC", text.translate(TYPOGRAPHY))
    # A text that is all markup, such as an image, must differ from a blank cell.
    return DASHES.sub("-", MARKUP.sub(" ", text)).split() or text.split()


def _to_text(value: Any) -> str:
    return unescape_formula(format_value(value))


def _hash(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()
