"""Makes each attempt's record, before it is sent and after, and keeps the books and the budget by it."""

from msgspec import structs

from bulkgen.config.settings import JobConfig
from bulkgen.providers.endpoints import endpoint_configs
from bulkgen.providers.prices import (
    ASSUMED_COMPLETION_TOKENS,
    BYTES_PER_TOKEN,
    Prices,
    cost_of,
    likely_prompt_tokens,
    worst_prompt_tokens,
)
from bulkgen.providers.reply import Reply
from bulkgen.records import Attempt, BatchLine, Run, SentBatch, Usage, UsageTotals
from bulkgen.send.budget import Budget, Reservation
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.work_item import WorkItem
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import total_usage_of_runs
from bulkgen.state.writer import JournalWriter

SMOOTHING = 0.1
# So many rows may be passed over as dearer than the whole budget, before all are taken to be.
MAX_TOO_DEAR = 100


class CostTracker:
    def __init__(self, config: JobConfig, run: Run, writer: JournalWriter, journal: Journal) -> None:
        earlier = total_usage_of_runs(journal)
        self.totals = UsageTotals()
        self.budget: Budget | None = None
        if config.costs.budget is not None or config.costs.token_budget is not None:
            self.budget = Budget(config, earlier, self.totals, run.started_at)
            self.budget.reserve(Reservation(*BatchStore(journal).held()))
        self.too_dear: list[str] = []
        self._run, self._writer = run.number, writer
        self.latest_attempt = run.first_attempt - 1
        self._completion_tokens: float | None = None
        self._usd_per_token: float | None = None
        if earlier.cost_usd and all(endpoint.profile.reports_cost for endpoint in endpoint_configs(config)):
            self._usd_per_token = earlier.cost_usd / max(1, earlier.tokens)

    def likely_usage(self, item: WorkItem) -> Usage:
        prompt, most = likely_prompt_tokens(item.size, item.images), item.request.max_tokens
        completion = round(self._completion_tokens or ASSUMED_COMPLETION_TOKENS)
        completion = min(completion, most) if most else completion
        return Usage(prompt, completion, prompt + completion)

    def reservation(self, item: WorkItem, endpoint: Endpoint) -> Reservation | None:
        if self.budget is None:
            return None
        request = item.request
        prompt, choices = worst_prompt_tokens(item.size, item.images, item.model), request.params.get("n")
        most = request.max_tokens and request.max_tokens * (choices if isinstance(choices, int) else 1)
        price = endpoint.prices.worst(item.model, prompt, _tier_of(item))
        return self.budget.reservation(
            prompt, most, price, has_images=item.images > 0, is_priced_by_provider=endpoint.profile.reports_cost
        )

    def passes_over(self, item: WorkItem, *reservations: Reservation) -> bool:
        """A row that the whole budget could not cover is left pending, so that it does not block the rest."""
        assert self.budget
        is_passed_over = all(map(self.budget.is_exceeded_by, reservations)) and len(self.too_dear) < MAX_TOO_DEAR
        if is_passed_over:
            self.too_dear.append(item.id)
        return is_passed_over

    def open(
        self, item: WorkItem, endpoint: Endpoint, likely: Usage, reservation: Reservation | None, now: float
    ) -> Attempt:
        """Record the attempt as an interrupted one, which is what it is if we never hear of it again."""
        self.latest_attempt += 1
        attempt = Attempt(
            self.latest_attempt,
            self._run,
            item.id,
            now,
            item.model,
            likely,
            "interrupted",
            usage_estimated=True,
            due_from=item.due_from,
        )
        if name := endpoint.config.name:
            attempt.endpoint, attempt.provider = name, endpoint.profile.name
        if endpoint.prices.any or self._usd_per_token:
            self._price(attempt, endpoint.prices, _tier_of(item))
        if self.budget and reservation:
            self.budget.reserve(reservation)
            attempt.held_usd, attempt.held_tokens = reservation.usd, reservation.tokens
        self._writer.opened(item.planned.request, attempt)
        if item.is_private:
            self._writer.claimed(item.planned.row, attempt.number)
        return attempt

    def line_for(
        self, item: WorkItem, endpoint: Endpoint, token: str, number: int, reservation: Reservation | None
    ) -> BatchLine:
        """With no budget it holds its likely cost, for a later run that has one."""
        likely, step = self.likely_usage(item), item.planned
        if self.budget and reservation:
            self.budget.reserve(reservation)
        else:
            price = endpoint.prices.of(item.model) if endpoint.prices.any else None
            reservation = Reservation((cost_of(likely, price) if price else None) or 0.0, likely.total_tokens or 0)
        return BatchLine(
            token=token,
            number=number,
            request=step.request,
            row=step.row,
            row_id=item.id,
            is_private=item.is_private,
            max_tokens=item.max_tokens,
            due_from=item.due_from or 0.0,
            faults=item.faults,
            likely=likely,
            held_usd=reservation.usd,
            held_tokens=reservation.tokens,
            size=item.size,
            images=item.images,
            conversation=item.conversation,
        )

    def open_line(self, item: WorkItem, batch: SentBatch, line: BatchLine) -> Attempt:
        """The opening for a line whose result has come. It dates from its submission, and is this run's to count."""
        self.latest_attempt += 1
        attempt = Attempt(self.latest_attempt, self._run, item.id, batch.submitted_at, batch.model, line.likely)
        attempt.held_usd, attempt.held_tokens = line.held_usd, line.held_tokens
        attempt.batch_id, attempt.due_from = batch.id, line.due_from
        attempt.endpoint, attempt.provider = batch.endpoint, batch.provider
        item.size, item.images, item.model = line.size, line.images, batch.model
        self._writer.line_done(line)
        if item.is_private:
            self._writer.claimed(item.planned.row, attempt.number)
        return attempt

    def give_up_line(self, line: BatchLine) -> None:
        """For one that the provider never took."""
        self._writer.line_done(line)
        if self.budget:
            self.budget.release(Reservation(line.held_usd, line.held_tokens))

    def close(self, item: WorkItem, endpoint: Endpoint, opening: Attempt, reply: Reply, *, fell_back: bool) -> Attempt:
        fault, usage = reply.fault, reply.usage
        attempt = Attempt(
            opening.number,
            opening.run,
            opening.row_id,
            opening.started_at,
            opening.model_requested,
            usage or Usage(),
            latency_ms=None if opening.batch_id else round(reply.latency_s * 1000),
            http_status=reply.http_status,
            request_id=reply.request_id,
            completion_id=reply.completion_id,
            model=reply.model,
            billing_source=reply.billing_source,
            finish_reason=reply.finish_reason,
            text=reply.text,
            reasoning=reply.reasoning,
            message=reply.message,
            conversation=item.conversation,
            batch_id=opening.batch_id,
            due_from=opening.due_from,
            endpoint=opening.endpoint,
            provider=opening.provider,
            logprobs=reply.logprobs,
            other_choices=reply.other_choices,
        )
        if fault:
            attempt.error_code, attempt.error_message = fault.code, fault.message
        if usage:
            self._learn(usage)
        elif reply.maybe_billed:
            attempt.usage, attempt.usage_estimated = _guessed(opening.usage, reply), True
        if attempt.usage.cost_usd is not None:
            attempt.cost_source = "provider"
        elif endpoint.prices.any or self._usd_per_token:
            self._price(attempt, endpoint.prices, reply.service_tier or _tier_of(item), fell_back=fell_back)
        if self.budget:
            self._square_with(self.budget, endpoint.prices, item, opening, attempt, reply)
            if fell_back and attempt.usage.cost_usd is None:  # what it holds is at another model's price
                self.budget.billed_unknown_cost()
        self.totals.record(attempt)
        return attempt

    def _learn(self, usage: Usage) -> None:
        if completion := usage.completion_tokens:
            known = self._completion_tokens or completion
            self._completion_tokens = known + (completion - known) * SMOOTHING
        if usage.cost_usd and usage.total_tokens:
            self._usd_per_token = usage.cost_usd / usage.total_tokens

    def _price(self, attempt: Attempt, prices: Prices, tier: str | None, *, fell_back: bool = False) -> None:
        usage, served = attempt.usage, attempt.model
        price = prices.of_reply(
            attempt.model_requested or "", served, usage.prompt_tokens or 0, fell_back=fell_back, tier=tier
        )
        if price:
            usage.cost_usd = cost_of(usage, price)
        elif attempt.usage_estimated and self._usd_per_token:
            usage.cost_usd = self._usd_per_token * (usage.total_tokens or 0)
        attempt.cost_source = None if usage.cost_usd is None else "prices"

    def _square_with(
        self, budget: Budget, prices: Prices, item: WorkItem, opening: Attempt, attempt: Attempt, reply: Reply
    ) -> None:
        """Where the provider did not say what it billed, the budget keeps the reservation, or more if more was seen."""
        usage = attempt.usage
        reserved = Reservation(opening.held_usd, opening.held_tokens)
        budget.release(reserved)
        if reply.fault and not (reply.usage or reply.maybe_billed):
            return
        is_understated = bool(reply.text) and 0 in (usage.prompt_tokens, usage.completion_tokens)
        is_unsure = attempt.usage_estimated or is_understated
        if is_unsure or usage.cost_usd is None or usage.total_tokens is None:
            guess = structs.replace(attempt, usage=_guessed(opening.usage, reply), usage_estimated=True, model=None)
            self._price(guess, prices, _tier_of(item))
            if is_unsure or usage.total_tokens is None:
                attempt.held_tokens = max(opening.held_tokens, guess.usage.total_tokens or 0)
            if is_unsure or usage.cost_usd is None:
                attempt.held_usd = max(opening.held_usd, guess.usage.cost_usd or 0)
                if guess.usage.cost_usd is None and not attempt.held_usd:
                    budget.billed_unknown_cost()
        unforeseen = (usage.prompt_tokens or 0) - worst_prompt_tokens(item.size, item.images, item.model)
        budget.learn(reserved, attempt.held_usd or usage.cost_usd, unforeseen)


def _tier_of(item: WorkItem) -> str | None:
    tier = item.request.params.get("service_tier")
    return tier if isinstance(tier, str) else None


def _guessed(likely: Usage, reply: Reply) -> Usage:
    """A broken reply is billed for what was written, of which we may have seen only the start."""
    seen = len(reply.text or "") + len(reply.reasoning or "")
    completion = (
        seen // BYTES_PER_TOKEN + 1
        if reply.finish_reason
        else max(seen // BYTES_PER_TOKEN, likely.completion_tokens or 0)
    )
    total = (likely.prompt_tokens or 0) + completion
    return structs.replace(likely, completion_tokens=completion, total_tokens=total, cost_usd=None)
