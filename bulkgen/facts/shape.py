"""How a job made rows of its input."""

from msgspec import Struct


class Shape(Struct, omit_defaults=True):
    # The column that ids came from, if that is known.
    id: str | None = None
    group: str | None = None
    # The names of `each`, and a digest of what they run over.
    each: list[str] = []
    each_digest: str = ""

    @property
    def is_plain(self) -> bool:
        return not (self.group or self.each)
