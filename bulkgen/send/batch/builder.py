"""Writes queued rows into batch files, as far as the budget and the provider's limits allow."""

import asyncio
import uuid
from itertools import count
from pathlib import Path

from msgspec import structs

from bulkgen.io.chunks import is_chunk_full
from bulkgen.plan.prepare import PreparedJob
from bulkgen.prompts.request import read_prompt
from bulkgen.providers.batch_api import Framing, batch_file_name
from bulkgen.providers.profiles import require_batches
from bulkgen.providers.reply import CallFailure
from bulkgen.providers.routes import is_batched_route, route_endpoints
from bulkgen.records import ESCALATE, JUDGE, BatchLine, SentBatch
from bulkgen.runtime import Clock, Stop
from bulkgen.send import stops
from bulkgen.send.batch.capacity import QueueCapacity
from bulkgen.send.batch.client import BatchClient
from bulkgen.send.batch.collector import BatchCollector
from bulkgen.send.batch.size_limit import LINE_OVERHEAD_BYTES, SizeLimit
from bulkgen.send.batch.verdicts import MAX_VERDICT_TOKENS, BatchVerdicts
from bulkgen.send.budget import Reservation
from bulkgen.send.costs import CostTracker
from bulkgen.send.encoder import RequestEncoder, invalid_input
from bulkgen.send.judge_trial import JudgeTrial
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.packing import Packer, PackSize, split_line
from bulkgen.send.queue import SendQueue
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem
from bulkgen.state.batches import BatchStore, is_due

# The builder commits and lets other tasks run after this many consecutive rows that do not go into a batch.
FLUSH_INTERVAL_ROWS = 500


class BatchFile:
    """The file of a batch that has not been submitted yet."""

    def __init__(self, batch: SentBatch, folder: Path, framing: Framing) -> None:
        self.batch = batch
        self.path = folder / batch_file_name(batch.token)
        self.rows = 0
        self.size = len(framing.start) + len(framing.end)
        # This leaves out what the protocol puts around the requests.
        self.request_bytes = 0
        self._framing = framing
        self._buffer = [framing.start]
        self._unsaved_lines: list[BatchLine] = []

    def add(self, encoded_line: bytes, lines: list[BatchLine]) -> None:
        """Add one request, with the record of each of its rows."""
        if self.rows:
            self._buffer.append(self._framing.between)
        self._buffer.append(encoded_line)
        self._unsaved_lines += lines
        self.rows += 1
        self.size += len(encoded_line) + len(self._framing.between)
        for line in lines:
            self.batch.prompt_tokens += line.estimated_usage.prompt_tokens or 0
            self.batch.first_batched_at = min(self.batch.first_batched_at, line.first_batched_at)

    def flush(self, store: BatchStore, *, is_last: bool = False) -> None:
        """Append the buffered lines to the file, and record them in the journal."""
        if is_last:
            self._buffer.append(self._framing.end)
        with self.path.open("ab") as file:
            file.writelines(self._buffer)
        store.add_lines(self._unsaved_lines)
        self._buffer = []
        self._unsaved_lines = []


class BatchBuilder:
    """Takes rows from the queue and writes them into batch files, with a separate file for each model."""

    def __init__(
        self,
        job: PreparedJob,
        client: BatchClient,
        *,
        store: BatchStore,
        capacity: QueueCapacity,
        collector: BatchCollector,
        verdicts: BatchVerdicts | None,
        pack_size: PackSize,
        judge_trial: JudgeTrial,
        queue: SendQueue,
        cost_tracker: CostTracker,
        encoder: RequestEncoder,
        outcomes: OutcomeTracker,
        stop_controller: StopController,
        clock: Clock,
    ) -> None:
        self._job = job
        self._client = client
        self._store = store
        self._capacity = capacity
        self._collector = collector
        self._verdicts = verdicts
        # The rows that it holds are for batches, so live requests have another packer.
        self._packer = Packer(job, queue, pack_size)
        self._makes_packs = job.config.costs.pack > 1
        self._judge_trial = judge_trial
        self._queue = queue
        self._cost_tracker = cost_tracker
        self._outcomes = outcomes
        self._stop_controller = stop_controller
        self._clock = clock
        connection = client.connection(client.profile.api)
        self._protocol = connection.protocol
        self._endpoint = connection.endpoint
        self._encoder = encoder
        # A route's model takes the place of any that the job's endpoint names.
        self._configs_by_route = {"": self._endpoint.config} | {
            route: self._endpoint.config._replace(model=route_endpoints(job.config, route)[0].model)
            for route in job.config.connection.routes
            if is_batched_route(job.config, route)
        }
        self._escalates_live = bool(job.rules.escalation) and ESCALATE not in self._configs_by_route
        self.size_limit = SizeLimit(require_batches(client.profile).max_bytes)
        # A row that needs an answer and was taken from the queue, but for which there was no room.
        self._deferred_item: WorkItem | None = None
        # The `first_batched_at` that the current row had before it was taken.
        self._previous_first_batched_at: float | None = None
        self._is_out_of_budget = False
        self._has_tried_suspect = False
        # The tokens of the last pack that was split because the provider's queue had refused it.
        self._split_tokens = 0

    @property
    def has_rows(self) -> bool:
        return bool(self._deferred_item or self._packer) or self._queue.has_rows_for_batches

    def budget_stop(self) -> Stop | None:
        """Return a stop if the budget kept rows out of the last files that were written."""
        budget = self._cost_tracker.budget
        if budget and self._is_out_of_budget:
            return stops.for_budget(self._job.config.costs, budget, self._clock.wall())
        return None

    async def write_files(self, folder: Path, files: list[BatchFile]) -> None:
        """Write as many rows as may be submitted now.

        Each file is appended to `files` when it is started, so that the caller can clean up if this is interrupted.
        """
        self._is_out_of_budget = False
        if self._escalates_live and self._cost_tracker.budget and self._queue.rows_leaving_batches:
            return  # Another batch could reserve all of the budget that these rows need.
        verdicts = self._verdicts
        if verdicts:
            verdicts.begin_submission()
        files_by_model: dict[str, BatchFile] = {}
        buffered_rows = 0
        buffered_bytes = 0
        while item := await self._take_item(is_first=not files):
            reservation = self._cost_tracker.worst_case(item, self._endpoint)
            own_verdict = Reservation()
            other_verdicts = Reservation()
            if reservation and verdicts and item.purpose != JUDGE:
                own_verdict = verdicts.worst_case(item, self._endpoint)
                other_verdicts = verdicts.needed_by_other_rows(item, own_verdict)
            if reservation and not self._budget_covers(reservation + own_verdict + other_verdicts):
                if item.members and not self._store.open_batches():
                    # No reservation is left to be released, but the rest of the budget may cover a smaller pack.
                    self._packer.split(item)
                    continue
                if not item.members and self._cost_tracker.skip_if_unaffordable(item, reservation + own_verdict):
                    self._outcomes.add_rows(0 if item.route else self._queue.admit_over_limit())
                    continue
                self._defer(item)
                self._is_out_of_budget = True
                break

            model = item.payload.model
            file = files_by_model.get(model)
            if file is None or file.rows >= self._capacity.rows_per_batch or not self._fits(item, file.size):
                if self._capacity.is_full or (files and self._capacity.is_limited):
                    self._defer(item)
                    break
                file = self._start_file(model, folder)
                files.append(file)
                files_by_model[model] = file

            batch = file.batch
            line = self._cost_tracker.reserve_batch_line(item, self._endpoint, batch.token, file.rows + 1, reservation)
            if item.route == ESCALATE:
                line.escalation = self._job.rules.escalation
            lines = split_line(item, line) if item.members else [line]
            for row, row_line in zip(item.members or (item,), lines, strict=True):
                row_line.max_pack_size = row.max_pack_size
                if self._job.retry_template and row.purpose != JUDGE:
                    row_line.other_prompt = read_prompt(row.request)
            file.add(self._protocol.encode_entry(batch.custom_id(line.number), item.payload.body), lines)
            file.request_bytes += len(item.payload.body)
            if verdicts:
                verdicts.add_line(item, batch.token, own_verdict)
            if self._capacity.token_limit.is_suspected(self._estimate_tokens(item)):
                self._has_tried_suspect = True
                break  # It goes alone, so that a refusal is about this row and delays no other.

            buffered_rows += len(lines)
            buffered_bytes += len(item.payload.body)
            if is_chunk_full(buffered_rows, buffered_bytes):
                for file in files:
                    file.flush(self._store)
                if verdicts:
                    verdicts.forget_saved_lines()
                buffered_rows = 0
                buffered_bytes = 0
                await asyncio.sleep(0)
        for file in files:
            file.flush(self._store, is_last=True)

    async def _take_item(self, *, is_first: bool) -> WorkItem | None:
        """Return the next row or pack for a batch, encoded. Rows that need something else are dealt with on the way.

        A row that may be too large for the provider's queue is returned only when no other is left, and only as the
        first row of a submission.
        """
        token_limit = self._capacity.token_limit
        for taken in count(1):
            item = self._take_queued()
            # Tools and validators that are still running may put rows back in the queue.
            awaits_tasks = item is None and self._collector.has_tasks
            if taken % FLUSH_INTERVAL_ROWS == 0 or self._collector.is_saturated or awaits_tasks:
                await self._collector.flush()
                item = item or self._take_queued()
            item = item or self._packer.flush()
            was_set_aside = item is None and (not token_limit.known.suspected or (is_first and self._may_try_suspect()))
            if was_set_aside:
                item = self._queue.take_set_aside()
            if item is None or self._stop_controller.is_stopping:
                break
            if self._verdicts and item.purpose == JUDGE and self._needs_no_line(item, self._verdicts):
                continue

            now = self._clock.wall()
            if self._makes_packs and not (was_set_aside or item.unprocessed_reply or self._is_overdue(item, now)):
                item = self._packer.add(item)
                if item is None:
                    continue
            is_overdue = self._is_overdue(item, now)
            self._previous_first_batched_at = item.first_batched_at
            item.first_batched_at = item.first_batched_at or self._capacity.waiting_since or now

            if item.unprocessed_reply:
                self._collector.process_stored_reply(item)
            elif item.route not in self._configs_by_route:
                item.first_batched_at = self._previous_first_batched_at
                self._queue.put(item)
            elif item.is_escalated and self._outcomes.shares_escalation(item):
                continue
            elif item.purpose != JUDGE and self._must_wait_for_verdicts():
                self._defer(item)
                await self._collector.flush()
            elif is_overdue or not (item.route or self._serves(item.request.model)):
                self._queue.put_live(item)
            elif failure := self._encode(item):
                self._outcomes.fail(item, failure)
            elif not self.size_limit.allows_request(len(item.payload.body)):
                self._give_up_batching(item, self.size_limit.explanation)
            elif problem := token_limit.explain_too_large(item.payload.model, self._estimate_tokens(item)):
                self._give_up_batching(item, problem)
            elif item.members and self._estimate_tokens(item) == token_limit.known.suspected != self._split_tokens:
                # Such a pack was refused alone. One is halved, to tell a pack that is too large from a full queue.
                self._split_tokens = token_limit.known.suspected
                self._packer.split(item)
            elif was_set_aside or not token_limit.is_suspected(self._estimate_tokens(item)):
                return item
            else:
                item.first_batched_at = self._previous_first_batched_at
                self._queue.set_aside(item)
        return None

    def _take_queued(self) -> WorkItem | None:
        """Return the next queued row. Verdicts go first, because they finish rows that have been paid for."""
        if item := self._queue.take_verdict_for_batch():
            return item
        if not self._collector.has_tasks:
            self._judge_trial.stop_if_failed()
        item = self._deferred_item or self._queue.take_for_batch()
        self._deferred_item = None
        return item

    def _is_overdue(self, item: WorkItem, now: float) -> bool:
        waiting_since = item.first_batched_at or self._capacity.waiting_since
        return bool(waiting_since and is_due(waiting_since, self._job.config.batches.due, now))

    def _must_wait_for_verdicts(self) -> bool:
        """Return whether the answers that are being validated have to be dealt with before another is bought."""
        depends_on_verdicts = self._verdicts and (self._cost_tracker.budget or self._judge_trial.has_failed)
        return bool(depends_on_verdicts) and self._collector.has_tasks

    def _needs_no_line(self, item: WorkItem, verdicts: BatchVerdicts) -> bool:
        """Deal with a row whose verdict must not go into a batch now, and return whether this is such a row."""
        if verdicts.is_bought(item):
            item.unprocessed_reply = item.judged_reply
            self._collector.process_stored_reply(item)
            return True
        return verdicts.waits_for_other_row(item) or self._judge_trial.withholds(item)

    def _encode(self, item: WorkItem) -> CallFailure | None:
        request = item.judge_request
        if request and not request.max_tokens and self._cost_tracker.budget:
            item.judge_request = structs.replace(request, max_tokens=MAX_VERDICT_TOKENS)
        return self._encoder.encode(item, self._configs_by_route[item.route], self._endpoint.index)

    def _may_try_suspect(self) -> bool:
        """Return whether a row that was set aside may go now.

        A refusal beside open batches proves little, but a job that always has some must get one try in each run.
        """
        return not (self._has_tried_suspect and self._store.open_batches())

    def _estimate_tokens(self, item: WorkItem) -> int:
        return self._cost_tracker.estimate_usage(item).prompt_tokens or 0

    def _give_up_batching(self, item: WorkItem, problem: str) -> None:
        """Fail a row that no batch can take, unless the job allows live requests by setting `due`. Split a pack."""
        if item.members:
            self._packer.split(item)
        elif self._job.config.batches.due is None:
            self._outcomes.fail(item, invalid_input(problem))
        else:
            self._queue.put_live(item)

    def _defer(self, item: WorkItem) -> None:
        """Keep the row for the next submission. It was not submitted, so its `due` time has not started."""
        item.first_batched_at = self._previous_first_batched_at
        if item.purpose == JUDGE:
            self._queue.put(item)
        else:
            self._deferred_item = item

    def _serves(self, model: str) -> bool:
        return self._endpoint.config.serves(model, is_default_model=self._job.is_default_model(model))

    def _fits(self, item: WorkItem, file_bytes: int) -> bool:
        return self.size_limit.allows_file(file_bytes + len(item.payload.body) + LINE_OVERHEAD_BYTES)

    def _budget_covers(self, reservation: Reservation) -> bool:
        budget = self._cost_tracker.budget
        assert budget
        return budget.covers(reservation, self._clock.wall())

    def _start_file(self, model: str, folder: Path) -> BatchFile:
        """Record a new batch in the journal, and return its empty file."""
        now = self._clock.wall()
        batch = SentBatch(
            token=uuid.uuid4().hex[:16],
            model=model,
            api=self._client.profile.api,
            provider=self._client.profile.name,
            account=self._client.account_hash,
            request_template=self._job.request_template.name,
            has_rules=self._job.code.validators.has_validators,
            submitted_at=now,
            first_batched_at=now,
            endpoint=self._endpoint.config.name,
        )
        self._store.save(batch)
        return BatchFile(batch, folder, self._protocol.framing)
