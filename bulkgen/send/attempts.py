"""Numbers the attempts of a run, and creates and completes the record of each."""

from msgspec import structs

from bulkgen.prompts.request import read_prompt
from bulkgen.providers.reply import Reply
from bulkgen.records import (
    ESCALATION,
    FIRST_ANSWER,
    JUDGE,
    Attempt,
    AttemptSummary,
    BatchLine,
    Run,
    SentBatch,
    Usage,
    conversation_purpose,
)
from bulkgen.send.budget import Reservation
from bulkgen.send.costs import CostTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.work_item import Payload, WorkItem
from bulkgen.state.writer import JournalWriter

# These fields of an attempt say what the reply is and how it came about, and not what it cost.
REPLY_FIELDS = (
    "error_code",
    "error_message",
    "http_status",
    "completion_id",
    "model",
    "finish_reason",
    "text",
    "reasoning",
    "message",
    "conversation",
    "endpoint",
    "provider",
    "logprobs",
    "other_choices",
    "purpose",
    "other_prompt",
    "is_escalated",
)


class AttemptTracker:
    """Follows each attempt from its start to its reply, and has the cost tracker account for it at both points."""

    def __init__(
        self,
        run: Run,
        first_number: int,
        writer: JournalWriter,
        cost_tracker: CostTracker,
        *,
        has_other_prompt: bool = False,
    ) -> None:
        self._has_other_prompt = has_other_prompt
        self._run_number = run.number
        self._writer = writer
        self._cost_tracker = cost_tracker
        self.latest_attempt = first_number - 1

    def start_attempt(
        self, item: WorkItem, endpoint: Endpoint, estimate: Usage, reservation: Reservation | None, now: float
    ) -> Attempt:
        """Reserve budget for a live request, and record its attempt as interrupted in case no reply ever arrives.

        For a pack, each row's share is recorded, and the attempt that is returned stands for the whole call.
        """
        self.latest_attempt += 1
        attempt = Attempt(
            self.latest_attempt,
            self._run_number,
            item.id,
            now,
            item.payload.model,
            estimate,
            "interrupted",
            usage_estimated=True,
            first_batched_at=item.first_batched_at,
        )
        if item.purpose or item.conversation or item.is_escalated:
            _record_purpose(attempt, item)
        if self._has_other_prompt and item.purpose != JUDGE:
            attempt.other_prompt = read_prompt(item.request)
        if endpoint.config.name or endpoint.config.route:
            attempt.endpoint = endpoint.config.name
            attempt.provider = endpoint.profile.name
        self._cost_tracker.reserve_attempt(item, endpoint, attempt, reservation)
        if item.members:
            self._start_shares(item, attempt)
            return attempt
        self._writer.start_attempt(item.planned.request, attempt)
        if item.is_private:
            self._writer.claim_attempt(item.planned.row, attempt.number)
        return attempt

    def copy_attempt(self, item: WorkItem, summary: AttemptSummary, source: Attempt) -> Attempt:
        """Give the row a private copy of another row's attempt. It has no usage, and is not in the ledger."""
        self.latest_attempt += 1
        item.latest_attempt = self.latest_attempt
        copy = Attempt(
            self.latest_attempt,
            self._run_number,
            item.id,
            source.started_at,
            source.model_requested,
            Usage(),
            restored_attempts=0,
            **{name: getattr(source, name) for name in REPLY_FIELDS},
        )
        self._writer.finish_attempt(item.planned.request, structs.replace(summary, attempt=copy.number), copy)
        self._writer.claim_attempt(item.planned.row, copy.number)
        return copy

    def _start_shares(self, pack: WorkItem, whole: Attempt) -> None:
        from bulkgen.send.packing import split_attempt  # Most jobs have no packs.

        for row, share in zip(pack.members, split_attempt(pack, whole), strict=True):
            self.latest_attempt = share.number
            self._writer.start_attempt(row.planned.request, share)
            if row.is_private:
                self._writer.claim_attempt(row.planned.row, share.number)

    def finish_attempt(
        self, item: WorkItem, endpoint: Endpoint, started: Attempt, reply: Reply, *, is_fallback: bool
    ) -> Attempt:
        """Return the attempt with its reply and its cost, and replace its reservation with what was spent."""
        attempt = Attempt(
            started.number,
            started.run,
            started.row_id,
            started.started_at,
            started.model_requested,
            reply.usage or Usage(),
            conversation=item.outgoing_conversation,
            batch_id=started.batch_id,
            first_batched_at=started.first_batched_at,
            endpoint=started.endpoint,
            provider=started.provider,
            purpose=started.purpose,
            is_escalated=started.is_escalated,
            other_prompt=started.other_prompt,
        )
        # These are not keywords, because Python builds a dict for a call that has so many.
        attempt.latency_ms = None if started.batch_id else round(reply.latency_s * 1000)
        attempt.http_status = reply.http_status
        attempt.request_id = reply.request_id
        attempt.completion_id = reply.completion_id
        attempt.model = reply.model
        attempt.billing_source = reply.billing_source
        attempt.finish_reason = reply.finish_reason
        attempt.text = reply.text
        attempt.reasoning = reply.reasoning
        attempt.message = reply.message
        attempt.logprobs = reply.logprobs
        attempt.other_choices = reply.other_choices
        if reply.failure:
            attempt.error_code = reply.failure.code
            attempt.error_message = reply.failure.message
        self._cost_tracker.charge_attempt(item, endpoint, started, attempt, reply, is_fallback=is_fallback)
        return attempt

    def start_batch_attempt(self, item: WorkItem, batch: SentBatch, lines: list[BatchLine]) -> Attempt:
        """Turn a batch line whose result has arrived into an attempt. `lines` has a record for each of its rows.

        The attempt is dated from the batch's submission, but it is counted in the run that collects it.
        """
        line = lines[0]
        prompt_tokens = sum(each.estimated_usage.prompt_tokens or 0 for each in lines)
        completion_tokens = sum(each.estimated_usage.completion_tokens or 0 for each in lines)
        estimate = Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens)
        attempt = Attempt(self.latest_attempt + 1, self._run_number, item.id, batch.submitted_at, batch.model, estimate)
        attempt.reserved_usd = sum(each.reserved_usd for each in lines)
        attempt.reserved_tokens = sum(each.reserved_tokens for each in lines)
        attempt.batch_id = batch.id
        attempt.first_batched_at = line.first_batched_at
        attempt.endpoint = batch.endpoint
        attempt.provider = batch.provider
        if item.purpose or item.conversation or item.is_escalated:
            _record_purpose(attempt, item)
        attempt.other_prompt = line.other_prompt
        item.payload = Payload(
            model=batch.model,
            text_bytes=line.size,
            images=line.images,
            workarounds=line.workarounds,
            route=item.route,
            escalation=line.escalation,
            batch_lines=lines,
        )
        for row, row_line in zip(item.members or (item,), lines, strict=True):
            self.latest_attempt += 1
            self._writer.finish_batch_line(row_line)
            if row.is_private:
                self._writer.claim_attempt(row.planned.row, self.latest_attempt)
        return attempt

    def release_batch_line(self, line: BatchLine) -> None:
        """Delete a line that the provider never accepted, and release its reservation."""
        self._writer.finish_batch_line(line)
        self._cost_tracker.release_batch_line(line)


def _record_purpose(attempt: Attempt, item: WorkItem) -> None:
    """Note why an attempt is sent. Its record has no conversation until its reply arrives, nor after `prune`."""
    purpose = item.purpose or conversation_purpose(item.conversation)
    attempt.is_escalated = item.is_escalated and item.purpose != JUDGE
    attempt.purpose = ESCALATION if attempt.is_escalated and purpose == FIRST_ANSWER else purpose
