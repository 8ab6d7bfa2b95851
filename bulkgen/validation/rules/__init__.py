"""The rules of `[checks]`. They test plain strings, and know nothing of templates, rows, schemas or the journal.

To add a rule, subclass `Rule` and list the class in `RULES`.
"""

from bulkgen.validation.rules.base import Finding, InvalidSettingError, Rule, SettingKind
from bulkgen.validation.rules.lengths import MaxLength

__all__ = ["RULES", "Finding", "InvalidSettingError", "Rule", "SettingKind"]

RULES: dict[str, type[Rule]] = {rule.key: rule for rule in (MaxLength,)}
