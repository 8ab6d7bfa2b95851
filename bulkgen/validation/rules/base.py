"""What every rule of `[checks]` has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from bulkgen.text import shorten

# A message is stored with the row and paid for in a repair, so it must stay short whatever the text holds.
MAX_QUOTED_ITEMS = 20
MAX_QUOTED_LENGTH = 120


class SettingKind(Enum):
    """What a job writes for a rule, and what the rule's constructor receives for it."""

    BOOLEAN = auto()  # The constructor receives True. A rule that is false is not built.
    COUNT = auto()  # It receives a whole number that is not negative.
    TEMPLATE = auto()  # It receives the rendered text.
    LIST = auto()  # It receives the rendered entries, stripped and without the blank ones.
    SOURCE = auto()  # The job writes true or a template, and the constructor receives a list of source texts.


class Finding(NamedTuple):
    """One way in which a text breaks a rule."""

    message: str  # Whole sentences that tell a model or an editor what is wrong. They call the text "the text".
    excerpts: tuple[str, ...] = ()  # The offending parts, as the text spells them.
    advice: str = ""  # Sentences that follow the message in a repair. An editor is not shown them.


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
    # True for a list that accepts any entry and tests each by itself, so that it can be split between two rules.
    entries_are_independent: ClassVar[bool] = False
    # A new version of one of these distributions can change the rule's results, so stored texts are tested again.
    libraries: ClassVar[tuple[str, ...]] = ("regex",)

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


def quote_items(items: Iterable[str]) -> str:
    """Format the distinct items as a list for a message."""
    distinct = list(dict.fromkeys(items))
    quoted = ", ".join(f'"{shorten(item, MAX_QUOTED_LENGTH)}"' for item in distinct[:MAX_QUOTED_ITEMS])
    left_out = len(distinct) - MAX_QUOTED_ITEMS
    return f"{quoted} and {left_out:,} more" if left_out > 0 else quoted


def select_excerpts(parts: Iterable[str]) -> tuple[str, ...]:
    """Return the first distinct parts, each cut to a length that is worth storing."""
    return tuple(dict.fromkeys(part[:MAX_QUOTED_LENGTH] for part in parts))[:MAX_QUOTED_ITEMS]
