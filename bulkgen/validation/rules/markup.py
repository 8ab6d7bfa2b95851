"""The rules about HTML, Markdown, URLs and placeholders."""

import html
import re
import secrets
from collections import Counter
from functools import lru_cache
from html.parser import HTMLParser
from typing import NamedTuple

import regex

from bulkgen.validation.rules.base import Finding, InvalidSettingError, Rule, SettingKind, quote_items, select_excerpts

_VOID_ELEMENTS = frozenset(
    ["area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"]
)
# A reader sees no gap at an inline element's tags, and sees one at the others. Any other name may be prose: "<NEW>".
_INLINE_ELEMENTS = frozenset("a abbr b cite code del em font i ins mark q s small span strong u wbr".split())  # noqa: SIM905
_SEPARATING_ELEMENT = re.compile(
    "article|aside|blockquote|br|caption|center|col|colgroup|d[dlt]|details|div|figcaption|figure|footer|h[1-6r]|"
    "header|iframe|img|li|[ou]l|p|picture|pre|section|source|su[bp]|summary|table|tbody|t[dhr]|tfoot|thead|video"
)
# These hold prose or name its language, so they are no URLs, and a translation may change them.
_TEXT_ATTRIBUTES = frozenset(
    ["alt", "title", "placeholder", "label", "value", "summary", "aria-label", "aria-description", "lang", "dir"]
)
_TAG_NAME = re.compile(r"[a-z][a-z0-9:_-]*")
_ENTITY = re.compile(r"&#?\w{1,32};")
# It is random, so that no text contains it.
_END_TAG_NAME = f"end-{secrets.token_hex(8)}"
# A browser ignores white space and control characters in a URL's scheme.
_IGNORED_IN_URL = re.compile(r"[\x00-\x20]+")
_SCRIPT_URL = re.compile(r"(?:^|[;,=('\"])(?:javascript:|vbscript:|data:(?!image/(?!svg))[\w.+-]*[/,;])", re.IGNORECASE)
_MARKDOWN = re.compile(
    r"""
      ^[ \t]{0,8}(?:```|~~~(?!.*~))\w*                       # a code fence
    | ```
    | ^[ ]{0,3}\#{1,6}[ \t]+\S.*                             # a heading
    | ^[ ]{0,3}={3,}[ \t\r]*$                                # the line under a heading
    | (?<!\*)\*{2,3}[^\s*](?:[^*\n]*[^\s*])?\*\*+            # strong emphasis
    | (?<![\w*\\])\*[^\s*.,;:)](?:[^*\n]*[^\s*])?\*(?![\w*]) # emphasis, but not 10*20*30 or a footnote's mark
    | (?<![\w/\\=])_{1,3}[^\s_](?:[^_\n]*[^\s_])?_{1,3}(?![\w/])
    """,
    re.MULTILINE | re.VERBOSE,
)
# In these scripts the next word or particle follows a URL without a space.
_URL = regex.compile(
    r"(?:https?://|ftp://|mailto:|\bwww\.)"
    r"""[^\s<>"“”„«»\u3000-\u303f\uff00-\uffef\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]+""",
    regex.IGNORECASE,
)
_PUNCTUATION_AFTER_URL = ".,;:!?'’)]*…،؟।"
_PLACEHOLDER = re.compile(
    r"""
      \{\{[^{}]*\}\} | \{%[^{}]*%\}
    | [$%]?\{[\w.\[\]-]*(?:[:!][^{}\s]*)?\}
    | %%
    | (?!(?<=\d)%[a-z]{2})                                   # "100%silk" only lacks a space
      %(?:\d{1,2}\$|\(\w+\))?[-+0\#]?\d{0,2}(?:\.\d{1,2})?l{0,2}[sdifux@]
    """,
    re.VERBOSE | re.ASCII,
)


class _Tag(NamedTuple):
    name: str
    spelling: str
    attributes: tuple[tuple[str, str], ...] = ()
    is_end: bool = False
    is_self_closing: bool = False


class _Document(HTMLParser):
    """The tags of a text, and the prose between them."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.tags: list[_Tag] = []
        self.prose: list[str] = []
        # This is the prose with what stands for each tag in a reader's eyes.
        self.visible: list[str] = []
        # It stays false if the text ends inside a tag or a comment.
        self.is_complete = False
        # A last tag flushes the parser. `close` would too, but older releases of Python take quadratic time in it.
        # They also raise an error at an unknown "<![", which a browser takes for a comment.
        self.feed(f"{text.replace('<![', '<! [')}<{_END_TAG_NAME}>")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        spelling = self.get_starttag_text() or ""
        self.is_complete = tag == _END_TAG_NAME
        self._show_tag(tag, spelling.removesuffix(f"<{_END_TAG_NAME}>"))
        if spelling.endswith(f"<{_END_TAG_NAME}>"):
            self.prose.append(spelling.removesuffix(f"<{_END_TAG_NAME}>"))
        elif not _TAG_NAME.fullmatch(tag) and not attrs and "<" not in tag:
            self.prose.append(spelling)  # It is an address in angle brackets.
        else:
            attributes = tuple((name, value or "") for name, value in attrs)
            self.tags.append(_Tag(tag, spelling, attributes, is_self_closing=spelling.endswith("/>")))

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        if not tag.endswith(_END_TAG_NAME):
            self.tags.append(_Tag(tag, f"</{tag}>", is_end=True))
            self._show_tag(tag, " ")

    def handle_data(self, data: str) -> None:
        self.prose.append(data)
        self.visible.append(data)

    def handle_comment(self, data: str) -> None:
        self._add_declaration("<!--")
        self.visible.append(f" {data} ")

    def handle_decl(self, decl: str) -> None:
        self._add_declaration(f"<!{decl}>")

    def handle_pi(self, data: str) -> None:
        self._add_declaration("<?")

    def _add_declaration(self, spelling: str) -> None:
        self.tags.append(_Tag(spelling, spelling))

    def _show_tag(self, name: str, spelling: str) -> None:
        if name not in _INLINE_ELEMENTS:
            self.visible.append(" " if _SEPARATING_ELEMENT.fullmatch(name) else spelling)


# The rules of a job read the same text one after another.
@lru_cache(maxsize=8)
def extract_visible_text(text: str) -> str:
    """Return a text as it is read in a page: without tags, entities and Markdown's bold, but with its alt texts."""
    if "<" in text:
        document = _Document(text)
        if document.is_complete:
            labels = [value for tag in document.tags for name, value in tag.attributes if name in _TEXT_ATTRIBUTES]
            text = " | ".join(["".join(document.visible), *labels])
    elif "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return text.replace("**", "")


class Markup(Rule):
    key = "markup"
    setting_kind = SettingKind.LIST
    applies_to_each_string = True

    def __init__(self, setting: list[str]) -> None:
        self.allowed = dict.fromkeys(entry.strip("</> ").lower() for entry in setting)
        for name in self.allowed:
            if not _TAG_NAME.fullmatch(name):
                raise InvalidSettingError(f'"{name}" is not the name of an HTML tag. List each tag, as in ["p", "li"]')

    def check(self, text: str) -> list[Finding]:
        if "<" not in text:
            return _check_markdown(text)
        document = _Document(text)
        findings = self._check_names(document.tags)
        allowed_tags = [tag for tag in document.tags if tag.name in self.allowed]
        findings += _check_nesting(allowed_tags) + _check_attributes(allowed_tags)
        # In plain text "S<M" is harmless, unless what follows could become an attribute in a page.
        if not document.is_complete and (self.allowed or "=" in text.partition("<")[2] or "</" in text):
            findings.append(Finding('The text has a tag without its closing ">". Finish it, or write "<" as "&lt;".'))
        return findings + _check_markdown("".join(document.prose) if document.is_complete else text)

    def _check_names(self, tags: list[_Tag]) -> list[Finding]:
        others = [tag for tag in tags if tag.name not in self.allowed]
        if not others:
            return []
        names = quote_items(tag.name if tag.name.startswith("<") else f"<{tag.name}>" for tag in others)
        allowed = ", ".join(f"<{name}>" for name in self.allowed)
        demand = f"may use only the HTML tags {allowed}" if allowed else "must be plain text without HTML"
        return [Finding(f"The text {demand}, but it has {names}.", select_excerpts(tag.spelling for tag in others))]


class SameMarkup(Rule):
    key = "same_markup"
    setting_kind = SettingKind.TEMPLATE

    def __init__(self, setting: str) -> None:
        source = _Document(setting)
        self.expected = _count_markup(source, setting)
        # A source may be a fragment, or leave out the end tags that HTML does not require.
        self.is_source_well_nested = not _check_nesting(source.tags)

    def check(self, text: str) -> list[Finding]:
        document = _Document(text)
        found = _count_markup(document, text)
        findings = []
        if missing := self.expected - found:
            listed = _list_counts(missing)
            findings.append(Finding(f"The text lacks these tags, URLs or placeholders of the source: {listed}."))
        if added := found - self.expected:
            message = f"The text has tags, URLs or placeholders beyond those of the source: {_list_counts(added)}."
            findings.append(Finding(message, select_excerpts(added)))
        return _check_nesting(document.tags) if self.is_source_well_nested and not findings else findings


def _check_nesting(tags: list[_Tag]) -> list[Finding]:
    """Report the first tag that is not properly closed, since later ones may only follow from it."""
    has_xml = any(tag.name in ("svg", "math") for tag in tags)
    open_tags: list[_Tag] = []
    for tag in tags:
        if tag.name.startswith("<"):
            continue  # It is a comment or a declaration.
        if not tag.is_end:
            # A browser ignores the slash of "<p/>", except in SVG and MathML.
            if tag.name not in _VOID_ELEMENTS and not (tag.is_self_closing and has_xml):
                open_tags.append(tag)
        elif open_tags and open_tags[-1].name == tag.name:
            open_tags.pop()
        elif any(other.name == tag.name for other in open_tags):
            inner = open_tags[-1]
            return [Finding(f"The text must close <{inner.name}> before {tag.spelling}.", (inner.spelling,))]
        else:
            return [Finding(f"The text has {tag.spelling}, which closes no tag.", (tag.spelling,))]
    if not open_tags:
        return []
    names = quote_items(f"<{tag.name}>" for tag in open_tags)
    return [Finding(f"The text does not close {names}.", select_excerpts(tag.spelling for tag in open_tags))]


def _check_attributes(tags: list[_Tag]) -> list[Finding]:
    unsafe = [(tag, name) for tag in tags for name, value in tag.attributes if _runs_script(name, value)]
    if not unsafe:
        return []
    names = quote_items(name for _, name in unsafe)
    message = f"The text must have no event attributes or script URLs. Remove {names}."
    return [Finding(message, select_excerpts(tag.spelling for tag, _ in unsafe))]


def _runs_script(attribute: str, value: str) -> bool:
    if attribute.startswith("on") or attribute == "srcdoc":
        return True
    return attribute not in _TEXT_ATTRIBUTES and bool(_SCRIPT_URL.search(_IGNORED_IN_URL.sub("", value)))


def _check_markdown(prose: str) -> list[Finding]:
    if not any(mark in prose for mark in ("*", "_", "#", "```", "~~~", "===")):
        return []
    found = [match.strip() for match in _MARKDOWN.findall(prose)]
    if not found:
        return []
    message = f"The text must have no Markdown emphasis, headings or code fences, but it has {quote_items(found)}."
    return [Finding(message, select_excerpts(found))]


def _count_markup(document: _Document, text: str) -> Counter[str]:
    """Count the tags, URLs and placeholders of a text, each in a standard spelling."""
    counts = Counter(map(_format_tag, document.tags))
    parts = [*document.prose] if document.is_complete else [text]
    parts += [value for tag in document.tags for name, value in tag.attributes if name in _TEXT_ATTRIBUTES]
    for part in parts:
        counts.update(url.rstrip(_PUNCTUATION_AFTER_URL) for url in _URL.findall(part))
        # URLs are left out, because their escapes, such as "%2f", look like placeholders.
        placeholders = _PLACEHOLDER.findall(_URL.sub(" ", part))
        counts.update(_format_placeholder(placeholder) for placeholder in placeholders if placeholder != "%%")
    return counts


def _format_tag(tag: _Tag) -> str:
    if tag.is_end or tag.name.startswith("<"):
        return tag.spelling
    attributes = (f' {name}="{value}"' for name, value in sorted(tag.attributes) if name not in _TEXT_ATTRIBUTES)
    return f"<{tag.name}{''.join(attributes)}>"


def _format_placeholder(placeholder: str) -> str:
    if not placeholder.startswith(("{{", "{%")):
        return placeholder
    return " ".join([placeholder[:2], *placeholder[2:-2].split(), placeholder[-2:]])


def _list_counts(counts: Counter[str]) -> str:
    return quote_items(item if count == 1 else f"{item} ({count} times)" for item, count in counts.items())
