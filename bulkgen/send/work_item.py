"""A row on its way to an answer."""

from msgspec import Struct

from bulkgen.providers.reply import Fault
from bulkgen.records import ALL_ROWS, Attempt, Conversation, Request
from bulkgen.send.health import Streak
from bulkgen.state.plan_table import PlannedRow


class WorkItem(Struct, gc=False):
    planned: PlannedRow
    id: str
    request: Request
    # The job's own, which a retry may override in `request`. Failures are filed under this one.
    max_tokens: int
    # The pickled input row, for a check.
    row: bytes | None
    # In an earlier run it has met a fault that may be its own.
    has_failed: bool
    # What its last attempt in an earlier run came to.
    earlier_code: str | None = None
    # A retry with other fields is trying to get round a standing failure, which a passing fault does not lift.
    failure_stands: bool = False
    # From here on, what it buys is not for the other rows that share its request.
    is_private: bool = False
    # Its next request goes into a batch, and when its first one did.
    is_batched: bool = False
    due_from: float | None = None
    # Its last in this run.
    latest_attempt: int = 0
    conversation: Conversation | None = None
    # A reply that is paid for and not yet acted on.
    reply: Attempt | None = None
    # The name of the endpoint that its conversation is with, and the place of one that has just failed it.
    stays_at: str | None = None
    avoids: int | None = None
    # The places of those at which it has met a fault in this run.
    faulted_at: tuple[int, ...] = ()
    # As it goes to the endpoint with that place, which is asked for that model.
    body: bytes = b""
    encoded_for: int = 0
    model: str = ""
    # The body's bytes of text, and its images.
    size: int = 0
    images: int = 0
    throttles: int = 0
    losses: int = 0
    has_no_tries_left: bool = False
    fault: Fault | None = None
    streak: Streak | None = None
    settled_faults: int = 0
    _faults_in_streak: int = 0

    @property
    def concerns(self) -> int:
        """The row that a failure holds for."""
        return self.planned.row if self.is_private else ALL_ROWS

    @property
    def faults(self) -> int:
        """Attempts used up. Those lost to an outage do not count."""
        return self.settled_faults + (0 if self.streak and self.streak.is_outage else self._faults_in_streak)

    def faulted(self, fault: Fault, streak: Streak) -> None:
        if streak is not self.streak:
            self.settled_faults, self._faults_in_streak, self.streak = self.faults, 0, streak
        self._faults_in_streak += 1
        self.fault = fault

    def continue_with(self, conversation: Conversation, endpoint_name: str | None) -> None:
        self.stays_at, self.avoids = endpoint_name, None
        self.conversation, self.reply, self.fault, self.streak = conversation, None, None, None
        self.settled_faults = self._faults_in_streak = self.throttles = 0
        self.has_no_tries_left = False
