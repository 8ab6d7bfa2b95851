"""The rule that a text is in a given language. Its libraries come with the extra `bulkgen[language]`."""

import re
from functools import cache
from typing import Any

from bulkgen.text import shorten
from bulkgen.validation.rules.base import Finding, InvalidSettingError, Rule, SettingKind

MIN_TEXT_LENGTH = 60
# The detector's time grows with the text, and its accuracy stops growing long before this.
MAX_DETECTED_LENGTH = 2000
# The detector is sure when it gives another language at least the first probability, and the wanted one at most
# the second.
MIN_OTHER_PROBABILITY = 0.7
MAX_WANTED_PROBABILITY = 0.02

# The detector's labels that count as one language: its varieties, and standards too close to tell apart.
_SAME_LANGUAGE = [
    ("ar", "ary", "arz"),
    ("en", "pcm"),
    ("es", "an", "ext"),
    ("el", "grc"),
    ("he", "hbo"),
    ("hr", "bs", "sr"),
    ("id", "ms"),
    ("ku", "sdh"),
    ("lv", "ltg"),
    ("no", "nn"),
    ("uz", "uzs"),
    ("zh", "wuu", "yue"),
]
_MAIN_LABELS = {label: labels[0] for labels in _SAME_LANGUAGE for label in labels}
# Brand and species names look like Latin, and lists of codes like "no language", in a text of any language.
_INCONCLUSIVE_LABELS = ("la", "zxx")
# Common names and codes that differ from the detector's label and its name in ISO 639.
_ALIASES = {
    "bangla": "bn",
    "bokmal": "no",
    "bokmål": "no",
    "cantonese": "zh",
    "farsi": "fa",
    "ff": "fuv",
    "fil": "tl",
    "filipino": "tl",
    "flemish": "nl",
    "frisian": "fy",
    "gn": "gug",
    "greek": "el",
    "ki": "kik",
    "kyrgyz": "ky",
    "mandarin": "zh",
    "nb": "no",
    "odia": "or",
    "pashto": "ps",
    "punjabi": "pa",
    "slovene": "sl",
    "uyghur": "ug",
}
_LOCALE = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]+)*")
_NOT_PROSE = re.compile(r"</?[A-Za-z][^<>]*>|https?://\S+|\{[^{}]*\}|&#?\w+;")


class Language(Rule):
    key = "language"
    setting_kind = SettingKind.TEMPLATE
    editor_may_overrule = True
    libraries = ("iso639-lang", "py3langid")

    def __init__(self, setting: str) -> None:
        try:
            label = _find_label(setting)
        except ImportError as error:
            raise InvalidSettingError("detecting a language needs an extra: pip install 'bulkgen[language]'") from error
        if label is None:
            raise InvalidSettingError(
                f'"{shorten(setting, 60)}" is not a language that can be detected. '
                'Give an English name such as "French", or an ISO 639-1 code such as "fr"'
            )
        self.label = label

    def check(self, text: str) -> list[Finding]:
        prose = " ".join(_NOT_PROSE.sub(" ", text).split())
        if len(prose) < MIN_TEXT_LENGTH:
            return []
        ranking = _load_detector().rank(prose[:MAX_DETECTED_LENGTH])
        detected = ranking[0][0]
        if (
            detected in _INCONCLUSIVE_LABELS
            or _sum_probability(ranking, self.label) > MAX_WANTED_PROBABILITY
            or _sum_probability(ranking, detected) < MIN_OTHER_PROBABILITY
        ):
            return []
        return [Finding(f"The text must be in {_get_name(self.label)}, but it seems to be in {_get_name(detected)}.")]


def _sum_probability(ranking: list[tuple[str, float]], label: str) -> float:
    main_label = _MAIN_LABELS.get(label, label)
    return sum(probability for other, probability in ranking if _MAIN_LABELS.get(other, other) == main_label)


def _find_label(language: str) -> str | None:
    """Return the detector's label for a code such as "pt-BR", or a name such as "Brazilian Portuguese"."""
    labels = _index_labels()
    name = language.partition("(")[0].strip().lower()
    if name in labels:
        return labels[name]
    if locale := _LOCALE.fullmatch(name):
        return labels.get(locale[1])
    # Short words are left out, because "it" or "no" in a phrase is not a code.
    named = {labels[word] for word in re.findall(r"\w{4,}", name) if word in labels}
    named.discard("la")  # The word belongs to the region in "Latin American Spanish".
    return named.pop() if len(named) == 1 else None


@cache
def _index_labels() -> dict[str, str]:
    """Return the detector's labels by their codes and their names in lower case."""
    labels = [label for label in _load_detector().labels if label != "zxx"]
    return {label: label for label in labels} | {_get_name(label).lower(): label for label in labels} | _ALIASES


def _get_name(label: str) -> str:
    from iso639 import Lang

    return Lang(label).name.partition(" (")[0].removeprefix("Modern ")


@cache
def _load_detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
