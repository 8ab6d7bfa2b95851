"""How large a batch the provider's queue takes, which it tells only by refusing one."""

from bulkgen.journal.memory import BatchRoom


class Room:
    """ample   Nothing was refused. All rows are submitted at once.
    tight   One batch goes at a time, and each that is accepted lets the next be twice as large.
    full    One was refused. It waits for one of ours to end or, with none open, is halved.
    """

    def __init__(self, most_rows: int, remembered: BatchRoom | None) -> None:
        self._most = most_rows
        self.rows = min(most_rows, remembered.rows) if remembered else most_rows
        # Since when rows have waited for room. None while it is ample.
        self.waiting_since = remembered.waiting_since if remembered else None
        self.is_full = False
        self._last_accepted = 0

    @property
    def is_tight(self) -> bool:
        return self.waiting_since is not None

    def accepted(self, rows: int) -> None:
        self._last_accepted = rows
        if self.is_tight and rows >= self.rows:
            self.rows = min(self._most, 2 * rows)

    def refused(self, rows: int, now: float, *, has_open: bool) -> None:
        self.waiting_since = self.waiting_since or now
        self.is_full = has_open or rows == 1
        if has_open:
            self.rows = max(1, self._last_accepted or rows)
        else:
            self.rows = max(1, rows // 2)

    def may_have_grown(self) -> None:
        self.is_full = False

    @property
    def finding(self) -> BatchRoom | None:
        return None if self.waiting_since is None else BatchRoom(self.rows, self.waiting_since)
