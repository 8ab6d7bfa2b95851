"""What every rule of `[checks]` has in common."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple


class SettingKind(Enum):
    """What a job writes for a rule, and what the rule's constructor receives for it."""

    BOOLEAN = auto()  # The constructor receives True. A rule that is false is not built.
    COUNT = auto()  # It receives a whole number that is not negative.
    TEMPLATE = auto()  # It receives the rendered text.
    LIST = auto()  # It receives the rendered entries, stripped and without the blank ones.
    SOURCE = auto()  # The job writes true or a template, and the constructor receives a list of source texts.


class Finding(NamedTuple):
    """One way in which a text breaks a rule."""

    message: str  # Whole sentences that tell a model what to change. They call the text "the text".
    excerpts: tuple[str, ...] = ()  # The offending parts, as the text spells them.


class InvalidSettingError(ValueError):
    """A rule cannot be built from its setting. The message gives the cause, and the caller adds the setting's name."""


class Rule(ABC):
    """A test of a text. It is built from its rendered setting, and can then test any number of texts."""

    key: ClassVar[str]
    setting_kind: ClassVar[SettingKind]
    # True for a rule that can be wrong.
    editor_may_overrule: ClassVar[bool] = False
    # With a schema, a rule at the top tests either each string of the answer or all of them joined by spaces.
    applies_to_each_string: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, setting: Any) -> None:
        """Prepare the rule, or raise `InvalidSettingError`."""

    @abstractmethod
    def check(self, text: str) -> list[Finding]:
        """Return what is wrong with a text, which `correct` has already seen."""

    def check_number(self, number: int | float) -> list[Finding]:
        """Return what is wrong with a JSON number."""
        return []

    def correct(self, text: str) -> str:
        """Return the text with the corrections that need no model."""
        return text
