"""The settings that judge replies. A change to them re-judges stored replies, and buys nothing by itself."""

from msgspec import Struct

from bulkgen.facts.row import Outcome

# The value of `review` under which nothing is published unseen.
REQUIRED = "required"


class Rules(Struct, frozen=True):
    """The defaults are for files of format 1, which do not say: there a reply counts as it did when it came."""

    allow_truncated: bool | None = None
    allow_fallback: bool | None = None
    # A digest of the check's source.
    check: str | None = None
    repairs: int = 0
    turns: int = 0
    review: str | None = None

    def allow(self, outcome: Outcome) -> bool:
        if not (outcome.cut_off or outcome.substituted):
            return True
        if self.allow_truncated is None:
            return not outcome.disallowed
        if outcome.cut_off and not self.allow_truncated:
            return False
        return not outcome.substituted or bool(self.allow_fallback)

    def behind(self, code: str, max_tokens: int | None) -> str:
        """The rules that gave a failure. It stands while this text is unchanged, so the text is a stored format."""
        particular = {
            "truncated": f"{self.allow_truncated}",
            "invalid_output": f"{self.check} {self.repairs}",
            "too_many_turns": f"{self.turns}",
        }
        return f"{max_tokens or None} {particular.get(code, '')}"
