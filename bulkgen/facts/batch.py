"""A batch of ours, and what to do with it next. These are stored: add fields only at the end, with defaults.

A batch's lines are in the journal from the moment that each is written until its result is. While a request has a
line, nothing else sends it. This is what a kill leaves at each stage, and what the next run does about it:

    DRAFTED    Lines, and nothing at the provider.                   The lines are given back.
    INTENDED   An upload may exist, and so may the batch.            It is looked for. If it is not there, the lines
               A remote output holds the intent too.                 are given back and the upload is deleted.
    GUESSED    Batches of its size and age, any of which may be      Each is watched, and never touched. The ids in
               someone else's.                                       its results tell.
    OPEN       The batch, under a known id. It may be cancelling,    It is polled. Its results are read for the lines
               or have ended and be partly collected.                that are left: each goes with its attempt's commit.
    COLLECTED  No lines, and files of ours at the provider.          They are deleted once the output is published.
"""

import re
from enum import Enum, auto

from msgspec import Struct

from bulkgen.facts.attempt import Talk
from bulkgen.wire.reply import Usage


class Stage(Enum):
    DRAFTED = auto()
    INTENDED = auto()
    GUESSED = auto()
    OPEN = auto()
    COLLECTED = auto()


class Move(Enum):
    WAIT = auto()
    CANCEL = auto()
    COLLECT = auto()


class SentBatch(Struct, omit_defaults=True):
    # Our own name for it, with which each of its custom ids starts.
    token: str
    model: str
    api: str
    provider: str
    # A digest of the address and the key that it was sent with.
    account: str
    recipe: str
    # Its answers are to be examined.
    has_rules: bool
    submitted_at: float
    # The earliest of its lines'.
    due_from: float
    # 0 until all its lines are written.
    requests: int = 0
    id: str | None = None
    guesses: list[str] = []
    # The provider's last word for it.
    status: str = "submitting"
    # The routes that delete what the provider keeps of it.
    leftovers: list[str] = []
    # An upload was started whose reply has not been seen.
    may_have_strays: bool = False
    is_collected: bool = False
    endpoint: str | None = None

    @property
    def stage(self) -> Stage:
        if self.is_collected:
            return Stage.COLLECTED
        if self.id:
            return Stage.OPEN
        if self.guesses:
            return Stage.GUESSED
        return Stage.INTENDED if self.requests else Stage.DRAFTED

    def custom_id(self, line: int) -> str:
        return f"{self.token}-{line}"

    def line_in(self, custom_id: str) -> int | None:
        token, _, line = custom_id.partition("-")
        return int(line) if token == self.token and re.fullmatch(r"[0-9]{1,9}", line) else None


class BatchLine(Struct, array_like=True, omit_defaults=True, gc=False):
    """One request in a batch, with all that its attempt will need."""

    token: str
    # Its place in the batch, from 1.
    number: int
    request: int
    row: int
    row_id: str
    is_private: bool
    max_tokens: int
    due_from: float
    # The row's transient faults so far.
    faults: int
    likely: Usage
    held_usd: float
    held_tokens: int
    size: int
    images: int
    talk: Talk | None = None


def is_due(due_from: float, due_s: float | None, now: float) -> bool:
    return due_s is not None and now >= due_from + due_s


def next_move(*, has_ended: bool, is_cancelling: bool, is_unwanted: bool) -> Move:
    """For an open batch. A cancel is repeated until the provider shows it, since its reply proves nothing."""
    if has_ended:
        return Move.COLLECT
    return Move.CANCEL if is_unwanted and not is_cancelling else Move.WAIT
