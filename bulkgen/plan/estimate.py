"""What sending the surveyed rows is likely to take, and what that rests on."""

from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from bulkgen.config.settings import INITIAL_CONCURRENCY
from bulkgen.plan.planner import Plan
from bulkgen.prompts.request import measure
from bulkgen.providers.endpoints import endpoint_configs, profile_for
from bulkgen.providers.prices import ASSUMED_COMPLETION_TOKENS, BYTES_PER_TOKEN, Prices, cost_of, likely_prompt_tokens
from bulkgen.records import Attempt, LearnedLimits, Request, Usage
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import recent_answers, total_usage
from bulkgen.text import count_of, encode_json

SAMPLE_ROWS = 500


class Estimate(NamedTuple):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = 0.0
    seconds: float | None = 0.0
    basis: str = "There is nothing to send."
    # For a live job whose provider has a batch price.
    batch_saving_usd: float | None = None


def first_request(plan: Plan) -> Request | None:
    """As the first endpoint would be asked."""
    position = plan.counts.first_to_send
    if position is None:
        return None
    request, own = plan.staging.request(position), endpoint_configs(plan.prepared.config)[0].model
    return structs.replace(request, model=own) if own and plan.prepared.is_default_model(request.model) else request


def estimate(plan: Plan, journal: Journal, rows: int | None = None) -> Estimate:
    """For the rows that the survey would send, or for `rows` like them."""
    first, counts, profile = first_request(plan), plan.counts, profile_for(plan.prepared.config)
    rows = counts.to_send if rows is None else rows
    if first is None or not rows:
        return Estimate()
    size = counts.bytes_to_send / counts.to_send
    sample = [(attempts, own) for attempts, own in recent_answers(journal, SAMPLE_ROWS) if _has_usage(attempts)]
    same_model = [(attempts, own) for attempts, own in sample if attempts[-1].model_requested == first.model]
    sample = same_model or sample
    usages = [total_usage(attempts) for attempts, _ in sample]
    if sample:
        # A longer or shorter prompt than before moves the figure; a provider's own additions stay in it.
        growth = (size - fmean(own or size for _, own in sample)) / BYTES_PER_TOKEN
        prompt = max(1.0, fmean(usage.prompt_tokens or 0 for usage in usages) + growth)
        completion = fmean(usage.completion_tokens or 0 for usage in usages)
        whose = "this job" if same_model else "this job, from another model"
        basis = f"Tokens rest on {count_of(len(sample), 'earlier answer')} of {whose}."
    else:
        whole, images = measure(plan.prepared.body_of(first, [], profile))
        prompt = likely_prompt_tokens(int(size + whole - len(encode_json(first))), images)
        completion = first.max_tokens or ASSUMED_COMPLETION_TOKENS
        length = "all of max_tokens" if first.max_tokens else f"a guess of {completion} tokens"
        basis = f"Tokens rest on the prompts' length, and {length} for each answer; `bulkgen preview` measures them."
    cached = fmean(usage.cached_tokens or 0 for usage in usages) if usages else 0
    total = Usage(round(prompt * rows), round(completion * rows), None, round(cached * rows))
    cost, cost_basis = _cost(plan, first, total, usages if same_model else [], int(prompt))
    latencies = [sum(each.latency_ms or 0 for each in attempts) / 1000 for attempts, _ in same_model]
    seconds, time_basis = _time(plan, journal, rows, (prompt + completion) * rows, latencies)
    factor, saving = Prices(plan.prepared.config, profile, in_batches=True).batch_factor(first.model), None
    if plan.prepared.config.batches.batch:
        seconds, time_basis = None, f"It is {factor:g} of the live price, and a batch may take up to 24 hours."
    elif cost and profile.batches and factor < 1:
        saving = cost * (1 - factor)
    basis = f"{basis} {cost_basis} {time_basis}"
    return Estimate(total.prompt_tokens or 0, total.completion_tokens or 0, cost, seconds, basis, saving)


def _has_usage(attempts: list[Attempt]) -> bool:
    return any(each.usage.completion_tokens is not None and not each.usage_estimated for each in attempts)


def _cost(plan: Plan, first: Request, total: Usage, usages: list[Usage], prompt: int) -> tuple[float | None, str]:
    profile = profile_for(plan.prepared.config)
    price = Prices(plan.prepared.config, profile, in_batches=plan.prepared.config.batches.batch).of(first.model, prompt)
    paid = [usage for usage in usages if usage.cost_usd is not None and usage.total_tokens]
    if paid and (profile.reports_cost or not price):
        per_token = sum(usage.cost_usd or 0 for usage in paid) / sum(usage.total_tokens or 0 for usage in paid)
        tokens = (total.prompt_tokens or 0) + (total.completion_tokens or 0)
        return per_token * tokens, "Cost rests on what those cost."
    if price:
        source = "the job's prices" if first.model in plan.prepared.config.costs.prices else "the offline price table"
        return cost_of(total, price), f"Cost rests on {source}."
    return None, f'The cost is unknown: add [prices."{first.model}"] to the job.'


def _time(plan: Plan, journal: Journal, rows: int, tokens: float, latencies: list[float]) -> tuple[float | None, str]:
    config, pace = plan.prepared.config, journal.state().last_run.pace
    found = pace.limits if pace else LearnedLimits()
    in_flight = config.rate_limits.concurrency or max(INITIAL_CONCURRENCY, found.cap or found.in_flight or 0)
    bounds = {
        "rpm": config.rate_limits.rpm and rows / config.rate_limits.rpm * 60,
        "tpm": config.rate_limits.tpm and tokens / config.rate_limits.tpm * 60,
        "the rate limit that the last run found": found.per_second and rows / found.per_second,
        f"earlier latency, with {in_flight} in flight": latencies and fmean(latencies) * max(1, rows / in_flight),
    }
    known = {name: seconds for name, seconds in bounds.items() if seconds}
    if not known:
        return None, "The time depends on the provider's limit."
    slowest = max(known, key=known.__getitem__)
    return known[slowest], f"Time rests on {slowest}."
