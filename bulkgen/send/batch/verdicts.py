"""Keeps the batches of a job with a judge from buying a verdict twice, or an answer whose verdict it cannot afford."""

from msgspec import structs

from bulkgen.plan.prepare import PreparedJob
from bulkgen.prompts.request import replace_chat_fields
from bulkgen.providers.prices import ASSUMED_COMPLETION_TOKENS, BYTES_PER_TOKEN
from bulkgen.providers.routes import is_batched_route
from bulkgen.records import JUDGE, Request
from bulkgen.send.budget import Reservation
from bulkgen.send.costs import CostTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.queue import SendQueue
from bulkgen.send.work_item import Payload, WorkItem
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.judgements import JudgementStore
from bulkgen.state.temp_tables import DiskQueue
from bulkgen.text import encode_json
from bulkgen.validation.judge import PROMPT_OVERHEAD_BYTES

# A batch cannot be stopped halfway, so under a budget a judge without max_tokens gets this limit.
MAX_VERDICT_TOKENS = 2048
# A live request can be limited to whatever is left of the budget, so less is kept for it.
LIVE_VERDICT_TOKENS = 256


class BatchVerdicts:
    """The part of `BatchBuilder` that concerns verdicts. `live_endpoint` prices those that go into no batch."""

    def __init__(
        self, job: PreparedJob, journal: Journal, queue: SendQueue, cost_tracker: CostTracker, live_endpoint: Endpoint
    ) -> None:
        assert job.judge
        self._params = dict(job.judge.params)
        self._live_endpoint = None if is_batched_route(job.config, JUDGE) else live_endpoint
        self._queue = queue
        self._cost_tracker = cost_tracker
        self._store = BatchStore(journal)
        self._judgements = JudgementStore(journal)
        # These rows need a verdict that a batch is buying for another row. They wait until one of these batches ends.
        self._waiting = DiskQueue[WorkItem](journal, "waiting_for_verdicts")
        self._awaited_tokens: set[str] = set()
        # This has the batch's token for each verdict whose line is not in the journal yet, by the verdict's key.
        self._unsaved_tokens: dict[str, str] = {}
        # The verdicts that the answers of this submission will need, and the answers in earlier ones.
        self._needed = Reservation()
        self._earlier_answers = 0

    def begin_submission(self) -> None:
        """Queue the waiting rows again if a batch that they waited for has ended."""
        self._unsaved_tokens.clear()
        self._needed = Reservation()
        if self._cost_tracker.budget:
            self._earlier_answers = self._store.count_answer_lines()
        if self._waiting and not self._awaited_tokens <= {batch.token for batch in self._store.open_batches()}:
            self._awaited_tokens.clear()
            while self._waiting:
                self._queue.put(self._waiting.take())

    def is_bought(self, item: WorkItem) -> bool:
        return self._judgements.find(item.judge_key, item.planned.row, item.planned.request) is not None

    def waits_for_other_row(self, item: WorkItem) -> bool:
        """Keep a row back if a batch already has a line for its verdict, and return whether one has."""
        token = self._unsaved_tokens.get(item.judge_key) or self._store.find_batch_with_verdict(item.judge_key)
        if token:
            self._awaited_tokens.add(token)
            self._waiting.add(item)
        return bool(token)

    def worst_case(self, item: WorkItem, batch_endpoint: Endpoint) -> Reservation:
        """Return what the verdicts on the answers to an encoded request will have to reserve."""
        if not item.members:
            return self._worst_case_for_row(item, item.payload.text_bytes, batch_endpoint)
        sizes = ((row, len(encode_json(row.request.messages))) for row in item.members)
        return sum((self._worst_case_for_row(row, size, batch_endpoint) for row, size in sizes), Reservation())

    def _worst_case_for_row(self, item: WorkItem, prompt_bytes: int, batch_endpoint: Endpoint) -> Reservation:
        rubric = self._judgements.rubric(item.planned.position)
        assert rubric  # A row that is sent has been rendered.
        endpoint = self._live_endpoint or batch_endpoint
        max_tokens = LIVE_VERDICT_TOKENS if self._live_endpoint else MAX_VERDICT_TOKENS
        request = replace_chat_fields(Request(rubric.model, [], {}, max_tokens), self._params)
        answer_tokens = item.outgoing_request.max_tokens or ASSUMED_COMPLETION_TOKENS
        added_bytes = PROMPT_OVERHEAD_BYTES + len(rubric.criteria.encode()) + answer_tokens * BYTES_PER_TOKEN
        payload = Payload(
            endpoint_index=endpoint.index,
            model=request.model,
            text_bytes=prompt_bytes + added_bytes,
            images=item.payload.images,
            route=JUDGE,
        )
        verdict_item = structs.replace(item, purpose=JUDGE, judge_request=request, payload=payload)
        return self._cost_tracker.worst_case(verdict_item, endpoint) or Reservation()

    def needed_by_other_rows(self, item: WorkItem, verdicts: Reservation) -> Reservation:
        """Return the budget to leave for other rows' verdicts. Those of earlier submissions count like the item's."""
        factor = (self._earlier_answers + self._queue.rows_leaving_batches) / (len(item.members) or 1)
        return self._needed + Reservation(verdicts.usd * factor, round(verdicts.tokens * factor))

    def add_line(self, item: WorkItem, token: str, verdict: Reservation) -> None:
        """Record that a row has gone into a batch, and will need this much for a later verdict."""
        self._needed += verdict
        if item.purpose == JUDGE:
            self._unsaved_tokens[item.judge_key] = token

    def forget_saved_lines(self) -> None:
        self._unsaved_tokens.clear()
