"""The state of one row while it is being sent.

A `WorkItem` is made for every row, so these are plain structs that the garbage collector does not track.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from bulkgen.prompts.request import replace_chat_fields
from bulkgen.providers.reply import CallFailure
from bulkgen.records import ALL_ROWS, ESCALATE, JUDGE, Attempt, AttemptSummary, BatchLine, Conversation, Json, Request
from bulkgen.send.health import FailureStreak
from bulkgen.state.plan_table import PlannedRow


class RefusedLimit(Struct, frozen=True, gc=False):
    """A limit on a reply's length that the budget added to a request, and that an endpoint refused."""

    endpoint_index: int
    tokens: int
    # Whether the refusal was about the context window, which the prompt shares.
    includes_prompt: bool


class RetryState(Struct, gc=False):
    """A row's failures so far. The queue loads what earlier runs recorded, and the retry policy adds to it."""

    # Whether, in an earlier run, the row met a failure that it may have caused itself.
    failed_in_earlier_run: bool = False
    # The error code of the row's last attempt in an earlier run.
    earlier_error_code: str | None = None
    # Whether `bulkgen retry` is sending other params to get round a permanent failure, which a transient one must not
    # replace.
    has_permanent_failure: bool = False
    throttles: int = 0
    lost_workers: int = 0
    # Whether the provider asked for no retry, or for a longer wait than the job's patience.
    is_retry_refused: bool = False
    last_failure: CallFailure | None = None
    # The endpoint's streak of failures that `last_failure` belongs to.
    streak: FailureStreak | None = None
    failures_before_streak: int = 0
    failures_in_streak: int = 0
    # The length at which the budget cut off the row's last reply, or 0.
    cut_off_at: int = 0
    refused_limit: RefusedLimit | None = None

    @property
    def attempts_used(self) -> int:
        """The number of failures that count against the `attempts` limit. Those caused by an outage do not."""
        if self.streak and self.streak.is_outage:
            return self.failures_before_streak
        return self.failures_before_streak + self.failures_in_streak

    def record_failure(self, failure: CallFailure, streak: FailureStreak) -> None:
        if streak is not self.streak:
            self.failures_before_streak = self.attempts_used  # This must come first: it depends on the old streak.
            self.failures_in_streak = 0
            self.streak = streak
        self.failures_in_streak += 1
        self.last_failure = failure

    def reset(self) -> None:
        """Give the row a full set of attempts, for the next turn of its conversation."""
        self.throttles = 0
        self.is_retry_refused = False
        self.last_failure = None
        self.streak = None
        self.failures_before_streak = 0
        self.failures_in_streak = 0


class Refusal(Struct, frozen=True, gc=False):
    """A failure that is the row's, unless another endpoint answers it."""

    failure: CallFailure
    http_status: int | None = None
    was_billed: bool = False


class RoutingState(Struct, gc=False):
    """What the endpoint pool takes into account when it chooses an endpoint for a row."""

    # The name of the endpoint that has served the row's conversation so far.
    pinned_endpoint: str | None = None
    # The index of the endpoint at which the row's last attempt failed.
    avoided_endpoint: int | None = None
    # The indexes of all the endpoints at which the row has failed in this run.
    failed_endpoints: tuple[int, ...] = ()
    # The indexes of the endpoints that the row's current turn must not go to again, and the latest reason why.
    refused_by: tuple[int, ...] = ()
    refusal: Refusal | None = None
    has_billed_refusal: bool = False


class Payload(Struct, frozen=True, gc=False):
    """A request as encoded for one endpoint."""

    body: bytes = b""
    endpoint_index: int = 0
    # The model that the body asks for. An endpoint may replace the request's model with its own.
    model: str = ""
    text_bytes: int = 0
    images: int = 0
    # These are the limit that the dialect adds to a request without max_tokens, and the one that the budget sets.
    default_max_tokens: int = 0
    reply_limit: int = 0
    # The names of the workarounds that the body was built with.
    workarounds: tuple[str, ...] = ()
    route: str = ""
    # For a batch's result, this mirrors `BatchLine.escalation`.
    escalation: str = ""
    # For a request whose result has come from a batch, this has the record of each of its rows.
    batch_lines: Sequence[BatchLine] = ()


NO_PAYLOAD = Payload()
# This stands in for a judge's request whose result has come from a batch, which keeps no requests.
UNKNOWN_REQUEST = Request("", [], {})


class WorkItem(Struct, gc=False):
    """A row that still needs an answer in this run, or a pack of such rows.

    A pack has a request of its own, and is encoded, priced, routed and retried as a row is.
    """

    # These come from the plan.
    planned: PlannedRow
    id: str
    request: Request
    # The job's max_tokens, under which failures are recorded. `bulkgen retry` may put another value in `request`.
    max_tokens: int
    # The pickled input row, for the validators.
    input_row: bytes | None = None
    # If the job has a second model, these chat fields turn `request` into the one that it is sent.
    escalation_fields: Json | None = None

    # The reply handler changes these.
    conversation: Conversation | None = None
    # A stored reply whose tools have not been run, or whose text has not been validated.
    unprocessed_reply: Attempt | None = None
    # This is set if the row has been given an equal row's text that an editor has written or approved.
    editors_text: AttemptSummary | None = None
    # The number of the row's latest attempt in this run.
    latest_attempt: int = 0
    # Whether the row's further attempts are not shared with the other rows that have the same request.
    is_private: bool = False
    # Whether the row's conversation is with the second model.
    is_escalated: bool = False
    # Why the next request is sent. It is empty for a request that is part of the row's conversation.
    purpose: str = ""
    # For a request to the judge, these are what is sent in place of `request`, and the key of the verdict it buys.
    judge_request: Request | None = None
    judge_key: str = ""
    # The reply whose text the judge is asked about.
    judged_reply: Attempt | None = None

    # Whether the row's next request goes into a batch.
    is_batched: bool = False
    # Whether the row has left its batches only for a route that takes none.
    returns_to_batches: bool = False
    # When the row was first submitted in a batch. The `due` limit is measured from then.
    first_batched_at: float | None = None

    # The names of the workarounds that refusals of this row have called for.
    workarounds: tuple[str, ...] = ()

    # These are the rows of a pack, in the order of its request. A row has none.
    members: "tuple[WorkItem, ...]" = ()
    # If a pack has brought this row no answer, this is the most rows that its next request may have.
    max_pack_size: int = 0

    retries: RetryState = field(default_factory=RetryState)
    routing: RoutingState = field(default_factory=RoutingState)
    payload: Payload = NO_PAYLOAD

    @property
    def is_planned(self) -> bool:
        """Whether the row is part of this run. Any other item only records a result that a batch has returned."""
        return bool(self.planned.position)

    @property
    def failure_scope(self) -> int:
        """The number of the row that a failure applies to, or `ALL_ROWS` for every row that shares the request."""
        return self.planned.row if self.is_private else ALL_ROWS

    @property
    def route(self) -> str:
        """The name of the route that the next request takes. It is empty for the job's own endpoints."""
        if self.purpose == JUDGE:
            return JUDGE
        return ESCALATE if self.is_escalated and self.escalation_fields else ""

    @property
    def outgoing_request(self) -> Request:
        """The request that is sent next, whose model and params decide its endpoint and its price."""
        if self.purpose == JUDGE:
            return self.judge_request or UNKNOWN_REQUEST
        if self.is_escalated and self.escalation_fields:
            return replace_chat_fields(self.request, self.escalation_fields)
        return self.request

    @property
    def outgoing_conversation(self) -> Conversation | None:
        """The messages that follow `outgoing_request`."""
        return None if self.purpose == JUDGE else self.conversation

    def ask_judge(self, request: Request, key: str, answer: Attempt) -> None:
        """Prepare to ask the judge about an answer. Asking for the same verdict again keeps the failures so far."""
        if key != self.judge_key:
            self._change_route()
        self.purpose = JUDGE
        self.judge_request = request
        self.judge_key = key
        self.judged_reply = answer
        self.unprocessed_reply = None

    def leave_judge(self) -> None:
        """Return to the row's own model, if the row was with the judge."""
        if self.judge_key:
            self._change_route()
            self.purpose = ""
            self.judge_request = None
            self.judge_key = ""
            self.judged_reply = None

    def start_again(self, conversation: Conversation | None, *, is_escalated: bool) -> None:
        """Prepare to start a new conversation, with the first model or the second."""
        self._change_route()
        self.is_escalated = is_escalated
        self.conversation = conversation
        self.unprocessed_reply = None

    def start_next_turn(self, conversation: Conversation, endpoint_name: str | None) -> None:
        """Prepare to send tool results or a repair prompt to the endpoint that gave the last reply."""
        self.conversation = conversation
        self.unprocessed_reply = None
        self.routing.pinned_endpoint = endpoint_name
        self.routing.avoided_endpoint = None
        self.routing.refused_by = ()
        self.routing.refusal = None
        self.retries.reset()

    def _change_route(self) -> None:
        """Forget what the row's requests on its last route have shown, which says nothing about another."""
        self.routing = RoutingState()
        self.workarounds = ()
        self.retries.reset()
        self.retries.cut_off_at = 0
        self.retries.refused_limit = None
