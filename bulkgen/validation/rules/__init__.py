"""The rules of `[checks]`. They test plain strings, and know nothing of templates, rows, schemas or the journal.

To add a rule, subclass `Rule` and list the class in `RULES`.
"""

from bulkgen.validation.rules.base import Finding, InvalidSettingError, Rule, SettingKind
from bulkgen.validation.rules.chatter import NoChatter
from bulkgen.validation.rules.language import Language
from bulkgen.validation.rules.lengths import MaxLength, MaxWords, MinLength, MinWords
from bulkgen.validation.rules.markup import Markup, SameMarkup
from bulkgen.validation.rules.numbers import Numbers
from bulkgen.validation.rules.phrases import Forbid, OneOf, Require

__all__ = ["RULES", "Finding", "InvalidSettingError", "Rule", "SettingKind"]

_RULE_CLASSES: list[type[Rule]] = [
    Numbers,
    Forbid,
    Require,
    OneOf,
    MinLength,
    MaxLength,
    MinWords,
    MaxWords,
    Language,
    Markup,
    SameMarkup,
    NoChatter,
]
RULES = {rule.key: rule for rule in _RULE_CLASSES}
