"""The rules that count characters or words."""

from bulkgen.validation.rules.base import Finding, Rule, SettingKind


class MaxLength(Rule):
    key = "max_length"
    setting_kind = SettingKind.COUNT

    def __init__(self, setting: int) -> None:
        self.bound = setting

    def check(self, text: str) -> list[Finding]:
        if len(text) <= self.bound:
            return []
        return [Finding(f"The text has {len(text)} characters, and may have at most {self.bound}.")]
