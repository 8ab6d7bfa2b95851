"""Makes each attempt's record, before it is sent and after, and keeps the books and the budget by it."""

from msgspec import structs

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.facts.attempt import Attempt
from bulkgen.facts.batch import BatchLine, SentBatch
from bulkgen.job.settings import Job
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.ledger import total_books
from bulkgen.journal.recorder import Recorder
from bulkgen.money.books import Books
from bulkgen.money.budget import Budget, Reservation
from bulkgen.money.prices import Prices, cost_of
from bulkgen.money.tokens import ASSUMED_COMPLETION_TOKENS, BYTES_PER_TOKEN, likely_prompt_tokens, worst_prompt_tokens
from bulkgen.send.ticket import Ticket
from bulkgen.sites import sites_of
from bulkgen.wire.reply import Reply, Usage

SMOOTHING = 0.1
# So many rows may be passed over as dearer than the whole budget, before all are taken to be.
MOST_TOO_DEAR = 100


class Accounts:
    def __init__(self, job: Job, run: Run, recorder: Recorder, journal: Journal) -> None:
        earlier = total_books(journal)
        self.books = Books()
        self.budget: Budget | None = None
        if job.budget is not None or job.token_budget is not None:
            self.budget = Budget(job, earlier, self.books, run.started_at)
            self.budget.reserve(Reservation(*BatchBook(journal).held()))
        self.too_dear: list[str] = []
        self._run, self._recorder = run.number, recorder
        self.latest_attempt = run.first_attempt - 1
        self._completion_tokens: float | None = None
        self._usd_per_token: float | None = None
        if earlier.cost_usd and all(site.profile.reports_cost for site in sites_of(job)):
            self._usd_per_token = earlier.cost_usd / max(1, earlier.tokens)

    def likely_usage(self, ticket: Ticket) -> Usage:
        prompt, most = likely_prompt_tokens(ticket.size, ticket.images), ticket.request.max_tokens
        completion = round(self._completion_tokens or ASSUMED_COMPLETION_TOKENS)
        completion = min(completion, most) if most else completion
        return Usage(prompt, completion, prompt + completion)

    def reservation(self, ticket: Ticket, endpoint: Endpoint) -> Reservation | None:
        if self.budget is None:
            return None
        request = ticket.request
        prompt, choices = worst_prompt_tokens(ticket.size, ticket.images, ticket.model), request.params.get("n")
        most = request.max_tokens and request.max_tokens * (choices if isinstance(choices, int) else 1)
        price = endpoint.prices.worst(ticket.model, prompt, _tier_of(ticket))
        return self.budget.reservation(
            prompt, most, price, has_images=ticket.images > 0, is_priced_by_provider=endpoint.profile.reports_cost
        )

    def passes_over(self, ticket: Ticket, *reservations: Reservation) -> bool:
        """A row that the whole budget could not cover is left pending, so that it does not block the rest."""
        assert self.budget
        is_passed_over = all(map(self.budget.is_exceeded_by, reservations)) and len(self.too_dear) < MOST_TOO_DEAR
        if is_passed_over:
            self.too_dear.append(ticket.id)
        return is_passed_over

    def open(
        self, ticket: Ticket, endpoint: Endpoint, likely: Usage, reservation: Reservation | None, now: float
    ) -> Attempt:
        """Record the attempt as an interrupted one, which is what it is if we never hear of it again."""
        self.latest_attempt += 1
        attempt = Attempt(
            self.latest_attempt,
            self._run,
            ticket.id,
            now,
            ticket.model,
            likely,
            "interrupted",
            usage_estimated=True,
            due_from=ticket.due_from,
        )
        if name := endpoint.site.name:
            attempt.endpoint, attempt.provider = name, endpoint.profile.name
        if endpoint.prices.any or self._usd_per_token:
            self._price(attempt, endpoint.prices, _tier_of(ticket))
        if self.budget and reservation:
            self.budget.reserve(reservation)
            attempt.held_usd, attempt.held_tokens = reservation.usd, reservation.tokens
        self._recorder.opened(ticket.step.request, attempt)
        if ticket.is_private:
            self._recorder.claimed(ticket.step.row, attempt.number)
        return attempt

    def line_for(
        self, ticket: Ticket, endpoint: Endpoint, token: str, number: int, reservation: Reservation | None
    ) -> BatchLine:
        """With no budget it holds its likely cost, for a later run that has one."""
        likely, step = self.likely_usage(ticket), ticket.step
        if self.budget and reservation:
            self.budget.reserve(reservation)
        else:
            price = endpoint.prices.of(ticket.model) if endpoint.prices.any else None
            reservation = Reservation((cost_of(likely, price) if price else None) or 0.0, likely.total_tokens or 0)
        return BatchLine(
            token=token,
            number=number,
            request=step.request,
            row=step.row,
            row_id=ticket.id,
            is_private=ticket.is_private,
            max_tokens=ticket.max_tokens,
            due_from=ticket.due_from or 0.0,
            faults=ticket.faults,
            likely=likely,
            held_usd=reservation.usd,
            held_tokens=reservation.tokens,
            size=ticket.size,
            images=ticket.images,
            talk=ticket.talk,
        )

    def open_line(self, ticket: Ticket, batch: SentBatch, line: BatchLine) -> Attempt:
        """The opening for a line whose result has come. It dates from its submission, and is this run's to count."""
        self.latest_attempt += 1
        attempt = Attempt(self.latest_attempt, self._run, ticket.id, batch.submitted_at, batch.model, line.likely)
        attempt.held_usd, attempt.held_tokens = line.held_usd, line.held_tokens
        attempt.batch_id, attempt.due_from = batch.id, line.due_from
        attempt.endpoint, attempt.provider = batch.endpoint, batch.provider
        ticket.size, ticket.images, ticket.model = line.size, line.images, batch.model
        self._recorder.line_done(line)
        if ticket.is_private:
            self._recorder.claimed(ticket.step.row, attempt.number)
        return attempt

    def give_up_line(self, line: BatchLine) -> None:
        """For one that the provider never took."""
        self._recorder.line_done(line)
        if self.budget:
            self.budget.release(Reservation(line.held_usd, line.held_tokens))

    def close(self, ticket: Ticket, endpoint: Endpoint, opening: Attempt, reply: Reply, *, fell_back: bool) -> Attempt:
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
            talk=ticket.talk,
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
            self._price(attempt, endpoint.prices, reply.service_tier or _tier_of(ticket), fell_back=fell_back)
        if self.budget:
            self._square_with(self.budget, endpoint.prices, ticket, opening, attempt, reply)
            if fell_back and attempt.usage.cost_usd is None:  # what it holds is at another model's price
                self.budget.billed_unknown_cost()
        self.books.record(attempt)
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
        self, budget: Budget, prices: Prices, ticket: Ticket, opening: Attempt, attempt: Attempt, reply: Reply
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
            self._price(guess, prices, _tier_of(ticket))
            if is_unsure or usage.total_tokens is None:
                attempt.held_tokens = max(opening.held_tokens, guess.usage.total_tokens or 0)
            if is_unsure or usage.cost_usd is None:
                attempt.held_usd = max(opening.held_usd, guess.usage.cost_usd or 0)
                if guess.usage.cost_usd is None and not attempt.held_usd:
                    budget.billed_unknown_cost()
        unforeseen = (usage.prompt_tokens or 0) - worst_prompt_tokens(ticket.size, ticket.images, ticket.model)
        budget.learn(reserved, attempt.held_usd or usage.cost_usd, unforeseen)


def _tier_of(ticket: Ticket) -> str | None:
    tier = ticket.request.params.get("service_tier")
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
