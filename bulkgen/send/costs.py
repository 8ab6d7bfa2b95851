"""Prices each attempt, and keeps the run's totals and the budget up to date."""

from msgspec import structs

from bulkgen.config.settings import CostConfig, Price
from bulkgen.providers.endpoints import EndpointConfig
from bulkgen.providers.prices import (
    ASSUMED_COMPLETION_TOKENS,
    BYTES_PER_TOKEN,
    HIGHEST_PRICE,
    PriceOptions,
    Prices,
    calculate_cost,
    calculate_search_fees,
    count_output_tokens,
    estimate_prompt_tokens,
    max_prompt_tokens,
)
from bulkgen.providers.profiles import build_url
from bulkgen.providers.provider_tools import ProviderToolUses, count_allowed_uses
from bulkgen.providers.reply import Reply
from bulkgen.records import Attempt, BatchLine, LastRun, Run, Usage, UsageTotals, digest
from bulkgen.runtime import OtherSteps
from bulkgen.send.budget import Budget, Reservation
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.reply_limits import ReplyLength
from bulkgen.send.spend_dates import total_with_corrected_days
from bulkgen.send.work_item import WorkItem
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import usage_by_run

# The weight of the latest reply in the moving average of completion tokens.
SMOOTHING_FACTOR = 0.1
# After this many rows have each cost more than the whole budget, the remaining rows are assumed to as well.
MAX_UNAFFORDABLE_ROWS = 100
# A token of output is assumed to cost at most this many times the mean of all the tokens of a request.
MAX_OUTPUT_PRICE_RATIO = 10
ONE_HOUR_CACHE_FIELD = b'"ttl":"1h"'


class CostTracker:
    """Accounts for every attempt: its estimated cost before it is sent, and its actual cost afterwards."""

    def __init__(
        self,
        config: CostConfig,
        run: Run,
        journal: Journal,
        *,
        endpoints: list[EndpointConfig],
        allow_fallback: bool,
        already_spent: UsageTotals | None = None,
        other_steps: OtherSteps | None = None,
    ) -> None:
        self._allow_fallback = allow_fallback
        self.totals = UsageTotals()
        self.unaffordable_row_ids: list[str] = []

        runs = usage_by_run(journal)
        earlier = UsageTotals.total(totals for _, totals in runs)
        self.budget: Budget | None = None
        if config.budget is not None or config.token_budget is not None:
            if config.budget_per == "run":
                counted = already_spent or UsageTotals()
            else:
                counted = total_with_corrected_days(runs, run.started_at)
            if other_steps:
                counted = counted.plus(other_steps.spent)
            self.budget = Budget(config, counted, self.totals, run.started_at)
            self.budget.reserve(Reservation(*BatchStore(journal).total_reserved()))
            if other_steps:
                self.budget.reserve(Reservation(other_steps.reserved_usd, other_steps.reserved_tokens))

        self._has_usd_budget = config.budget is not None
        # The key is an endpoint's index and a model. The price is None if its replies have a cost but no token counts.
        self._learned_prices: dict[tuple[int, str], Price | None] = {}
        self._endpoints = endpoints
        # Prices change, so each of these applies only until a reply of this run has shown the model's price.
        self._earlier_prices = journal.state().last_run.learned_prices
        # Both of these are kept for each route.
        self._mean_completion_tokens: dict[str, float] = {}
        # This prices an estimate where the provider reports costs and there is no price list.
        self._usd_per_token: dict[str, float] = {}
        if earlier.cost_usd and all(endpoint.profile.reports_cost for endpoint in endpoints):
            for endpoint in endpoints:
                self._usd_per_token[endpoint.route] = earlier.cost_usd / max(1, earlier.tokens)

    def estimate_usage(self, item: WorkItem) -> Usage:
        """Return the number of tokens that the encoded request is likely to use."""
        prompt_tokens = estimate_prompt_tokens(item.payload.text_bytes, item.payload.images)
        row_tokens = self._mean_completion_tokens.get(item.payload.route, ASSUMED_COMPLETION_TOKENS)
        completion_tokens = round(row_tokens * len(item.members) if item.members else row_tokens)
        if max_tokens := item.outgoing_request.max_tokens:
            completion_tokens = min(completion_tokens, max_tokens)
        return Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens)

    def worst_case(self, item: WorkItem, endpoint: Endpoint, length: ReplyLength | None = None) -> Reservation | None:
        """Return how much of the budget to reserve for the encoded request, or None if the job has no budget.

        `length` is for a request whose reply the budget has to limit.
        """
        if self.budget is None:
            return None
        prompt_tokens, price, tool_uses = self._find_worst_prompt(item, endpoint)
        max_tokens = length.tokens if length else item.outgoing_request.max_tokens
        reservation = self.budget.required_reservation(
            prompt_tokens,
            max_tokens and max_tokens * _count_choices(item),
            price,
            tool_uses,
            has_images=item.payload.images > 0,
            is_priced_by_provider=endpoint.profile.reports_cost,
        )
        if length and length.must_be_sent:
            reservation.reply_limit = length.tokens
            # A request that cannot afford as much as earlier ones have used would probably be cut off.
            self.budget.raise_to_costliest_reply(reservation)
        return reservation

    def affordable_reply_tokens(
        self, item: WorkItem, endpoint: Endpoint, now: float, *, is_alone: bool
    ) -> float | None:
        """Return the longest reply to the encoded request that the budget covers, or None if it needs no such limit.

        A request with its own max_tokens needs one only until a reply has shown the price of an unlisted model.
        """
        assert self.budget
        may_need_price = self._has_usd_budget and endpoint.profile.reports_cost
        may_need_price = may_need_price and (endpoint.index, item.payload.model) not in self._learned_prices
        if item.outgoing_request.max_tokens and not may_need_price:
            return None
        prompt_tokens, price, tool_uses = self._find_worst_prompt(item, endpoint)
        if may_need_price and price is None:
            price = HIGHEST_PRICE
        elif item.outgoing_request.max_tokens:
            return None
        tokens = self.budget.affordable_output_tokens(
            prompt_tokens, price, tool_uses, now, beside_reservations=is_alone
        )
        return None if tokens is None else tokens / _count_choices(item)

    def skip_if_unaffordable(self, item: WorkItem, *reservations: Reservation) -> bool:
        """Leave a row pending if even the whole budget could not cover it, so that it does not block the other rows.

        Return whether the row was skipped.
        """
        assert self.budget
        exceeds_budget = all(map(self.budget.is_exceeded_by, reservations))
        if not exceeds_budget or len(self.unaffordable_row_ids) >= MAX_UNAFFORDABLE_ROWS:
            return False
        self.unaffordable_row_ids.append(item.id)
        return True

    def reserve_attempt(
        self, item: WorkItem, endpoint: Endpoint, attempt: Attempt, reservation: Reservation | None
    ) -> None:
        """Set the estimated cost of an attempt that is about to be sent, and reserve budget for it."""
        if endpoint.prices.has_prices or self._usd_per_token:
            self._set_cost(attempt, item.route, endpoint.prices, _requested_options(item))
        if self.budget and reservation:
            self.budget.reserve(reservation)
            attempt.reserved_usd = reservation.usd
            attempt.reserved_tokens = reservation.tokens

    def charge_attempt(
        self, item: WorkItem, endpoint: Endpoint, started: Attempt, attempt: Attempt, reply: Reply, *, is_fallback: bool
    ) -> None:
        """Set the cost of a finished attempt, and replace the reservation of `started` with what was spent."""
        if reply.usage:
            self._update_estimates(item.route, reply.usage, len(item.members) or 1)
        elif reply.maybe_billed:
            attempt.usage = _estimate_billed_usage(started.usage, reply)
            attempt.usage_estimated = True

        if attempt.usage.cost_usd is not None:
            attempt.cost_source = "provider"
            if self.budget:
                self._learn_price(item, endpoint, attempt.usage)
        elif endpoint.prices.has_prices or self._usd_per_token:
            self._set_cost(
                attempt,
                item.route,
                endpoint.prices,
                _served_options(item, reply),
                is_fallback=is_fallback,
                web_searches=_count_web_searches(item, reply),
            )

        if self.budget:
            self._reconcile_budget(self.budget, endpoint.prices, item, started, attempt, reply)
            if is_fallback and attempt.usage.cost_usd is None:  # The reservation was made at another model's price.
                self.budget.record_unknown_cost()
        self.totals.record(attempt)

    def reserve_batch_line(
        self, item: WorkItem, endpoint: Endpoint, batch_token: str, line_number: int, reservation: Reservation | None
    ) -> BatchLine:
        """Reserve budget for a request in a batch, and return the record of its line.

        If the job has no budget, the line holds its likely cost, which counts if a later run does have one.
        """
        payload = item.payload
        estimate = self.estimate_usage(item)
        if self.budget and reservation:
            self.budget.reserve(reservation)
        else:
            price = endpoint.prices.for_model(payload.model) if endpoint.prices.has_prices else None
            estimated_usd = calculate_cost(estimate, price) if price else None
            reservation = Reservation(estimated_usd or 0.0, estimate.total_tokens or 0)
        return BatchLine(
            token=batch_token,
            number=line_number,
            request=item.planned.request,
            row=item.planned.row,
            row_id=item.id,
            is_private=item.is_private,
            max_tokens=item.max_tokens,
            first_batched_at=item.first_batched_at or 0.0,
            failures=item.retries.attempts_used,
            estimated_usage=estimate,
            reserved_usd=reservation.usd,
            reserved_tokens=reservation.tokens,
            size=payload.text_bytes,
            images=payload.images,
            conversation=item.outgoing_conversation,
            workarounds=payload.workarounds,
            purpose=item.purpose,
            judge_key=item.judge_key,
            judged_attempt=item.judged_reply.number if item.judged_reply else 0,
        )

    def release_batch_line(self, line: BatchLine) -> None:
        if self.budget:
            self.budget.release(Reservation(line.reserved_usd, line.reserved_tokens))

    def save_learned_prices(self, last_run: LastRun) -> None:
        """Store the prices that replies have shown, so that the next run's first reply is not cut off needlessly."""
        for (endpoint_index, model), price in self._learned_prices.items():
            if price and price.output:  # A model that is free now would get no limit once it has a price.
                last_run.learned_prices[self._price_storage_key(endpoint_index, model)] = (price.input, price.output)

    def _find_worst_prompt(self, item: WorkItem, endpoint: Endpoint) -> tuple[int, Price | None, ProviderToolUses]:
        """Return the most tokens that the encoded prompt can have, their highest price, and the provider's tools."""
        payload = item.payload
        prompt_tokens = max_prompt_tokens(payload.text_bytes, payload.images, payload.model)
        tool_uses = count_allowed_uses(item.outgoing_request.params)
        if tool_uses.total:
            # After each use the model reads the whole conversation again, and only its context limits that.
            result_tokens = tool_uses.total * endpoint.prices.context_tokens(payload.model)
            tool_uses = tool_uses._replace(result_tokens=result_tokens)
        price = endpoint.prices.worst_case(
            payload.model,
            prompt_tokens + tool_uses.result_tokens,
            _requested_options(item),
            allow_fallback=self._allow_fallback,
            caches_for_1h=ONE_HOUR_CACHE_FIELD in payload.body,
        )
        return prompt_tokens, price or self._find_learned_price(endpoint.index, payload.model), tool_uses

    def _find_learned_price(self, endpoint_index: int, model: str) -> Price | None:
        if (endpoint_index, model) in self._learned_prices or not self._earlier_prices:
            return self._learned_prices.get((endpoint_index, model))
        rates = self._earlier_prices.get(self._price_storage_key(endpoint_index, model))
        return Price(*rates, cached=rates[0]) if rates else None

    def _price_storage_key(self, endpoint_index: int, model: str) -> str:
        return digest((build_url(self._endpoints[endpoint_index].profile, ""), model))

    def _learn_price(self, item: WorkItem, endpoint: Endpoint, usage: Usage) -> None:
        """Work out from a reported cost what tokens cost at most, for a model that has no listed price."""
        key = (endpoint.index, item.payload.model)
        earlier = self._learned_prices.setdefault(key, None) or Price(0, 0, 0)
        output_tokens = count_output_tokens(usage)
        if usage.cost_usd is None or not (usage.total_tokens and output_tokens):
            return
        # Input costs no more than output, and so no more than the mean.
        mean_rate = usage.cost_usd * 1e6 / usage.total_tokens
        # The first is an upper bound, but far too high after a long prompt and a short reply.
        output_rate = min(usage.cost_usd * 1e6 / output_tokens, mean_rate * MAX_OUTPUT_PRICE_RATIO)
        input_rate = min(HIGHEST_PRICE.input, max(earlier.input, mean_rate))
        output_rate = min(HIGHEST_PRICE.output, max(earlier.output, output_rate))
        self._learned_prices[key] = Price(input_rate, output_rate, input_rate)

    def _update_estimates(self, route: str, usage: Usage, rows: int) -> None:
        if usage.completion_tokens:
            row_tokens = usage.completion_tokens / rows
            mean = self._mean_completion_tokens.get(route, row_tokens)
            self._mean_completion_tokens[route] = mean + (row_tokens - mean) * SMOOTHING_FACTOR
        if usage.cost_usd and usage.total_tokens:
            self._usd_per_token[route] = usage.cost_usd / usage.total_tokens

    def _set_cost(
        self,
        attempt: Attempt,
        route: str,
        prices: Prices,
        options: PriceOptions,
        *,
        is_fallback: bool = False,
        web_searches: int = 0,
    ) -> None:
        usage = attempt.usage
        price = prices.for_reply(
            attempt.model_requested or "",
            attempt.model,
            usage.prompt_tokens or 0,
            is_fallback=is_fallback,
            options=options,
        )
        if price:
            usage.cost_usd = calculate_cost(usage, price)
            if web_searches and usage.cost_usd is not None:
                usage.cost_usd += calculate_search_fees(web_searches, price)
        elif attempt.usage_estimated and route in self._usd_per_token:
            usage.cost_usd = self._usd_per_token[route] * (usage.total_tokens or 0)
        attempt.cost_source = None if usage.cost_usd is None else "prices"

    def _reconcile_budget(
        self, budget: Budget, prices: Prices, item: WorkItem, started: Attempt, attempt: Attempt, reply: Reply
    ) -> None:
        """Release the attempt's reservation.

        If the provider did not say what it billed, the attempt keeps holding the reserved amount against the budget,
        or more if the reply shows that more was used.
        """
        reservation = Reservation(started.reserved_usd, started.reserved_tokens)
        budget.release(reservation)
        if reply.failure and not (reply.usage or reply.maybe_billed):
            return

        usage = attempt.usage
        is_understated = bool(reply.text) and 0 in (usage.prompt_tokens, usage.completion_tokens)
        is_unreliable = attempt.usage_estimated or is_understated
        tokens_are_unknown = is_unreliable or usage.total_tokens is None
        cost_is_unknown = is_unreliable or usage.cost_usd is None
        if tokens_are_unknown or cost_is_unknown:
            estimate = _estimate_billed_usage(started.usage, reply)
            estimated_attempt = structs.replace(attempt, usage=estimate, usage_estimated=True, model=None)
            self._set_cost(estimated_attempt, item.route, prices, _requested_options(item))
            if tokens_are_unknown:
                attempt.reserved_tokens = max(started.reserved_tokens, estimate.total_tokens or 0)
            if cost_is_unknown:
                attempt.reserved_usd = max(started.reserved_usd, estimate.cost_usd or 0)
                if estimate.cost_usd is None and not attempt.reserved_usd:
                    budget.record_unknown_cost()

        payload = item.payload
        reserved_prompt_tokens = max_prompt_tokens(payload.text_bytes, payload.images, payload.model)
        excess_prompt_tokens = (usage.prompt_tokens or 0) - reserved_prompt_tokens
        budget.record_billed_reply(reservation, attempt.reserved_usd or usage.cost_usd, excess_prompt_tokens)


def _count_web_searches(item: WorkItem, reply: Reply) -> int:
    """Return the searches that a reply is billed for. A search model makes one for each request, and reports none."""
    if reply.web_searches is not None:
        return reply.web_searches
    return int("web_search_options" in item.outgoing_request.params)


def _count_choices(item: WorkItem) -> int:
    choices = item.outgoing_request.params.get("n")
    return max(1, choices) if isinstance(choices, int) else 1


def _requested_options(item: WorkItem) -> PriceOptions:
    return PriceOptions.from_params(item.outgoing_request.params)


def _served_options(item: WorkItem, reply: Reply) -> PriceOptions:
    requested = _requested_options(item)
    return PriceOptions(reply.service_tier or requested.service_tier, reply.speed or requested.speed)


def _estimate_billed_usage(estimate: Usage, reply: Reply) -> Usage:
    """Estimate the usage of a reply that did not report it.

    A broken reply is billed for everything that the model wrote, of which only the start may have arrived.
    """
    received_tokens = (len(reply.text or "") + len(reply.reasoning or "")) // BYTES_PER_TOKEN
    if reply.finish_reason:
        completion_tokens = received_tokens + 1
    else:
        completion_tokens = max(received_tokens, estimate.completion_tokens or 0)
    total_tokens = (estimate.prompt_tokens or 0) + completion_tokens
    return structs.replace(estimate, completion_tokens=completion_tokens, total_tokens=total_tokens, cost_usd=None)
