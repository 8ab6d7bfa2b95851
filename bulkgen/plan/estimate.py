"""Estimates the tokens, cost and time of sending a plan's rows, and explains what each figure is based on."""

from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from bulkgen.config.settings import JobConfig
from bulkgen.errors import command_name
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import INITIAL_CONCURRENCY, endpoint_configs, primary_profile
from bulkgen.providers.prices import (
    ASSUMED_COMPLETION_TOKENS,
    BYTES_PER_TOKEN,
    Prices,
    PriceVariant,
    batch_cost_ratio,
    calculate_cost,
    calculate_search_fees,
    estimate_prompt_tokens,
    size_as_text,
)
from bulkgen.providers.profiles import Profile
from bulkgen.providers.provider_tools import count_allowed_uses
from bulkgen.records import Attempt, Json, LearnedLimits, Request, Usage, decode_request
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import recent_answers, total_usage
from bulkgen.text import encode_json, format_count

SAMPLE_ROWS = 500


class Estimate(NamedTuple):
    """What sending some rows is likely to take. The cost and the time are None when they are unknown."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = 0.0
    seconds: float | None = 0.0
    # Sentences that explain to the user how the figures were reached.
    basis: str = "There is nothing to send."
    # What a live job would save by using batches, if its provider has a batch price.
    batch_saving_usd: float | None = None


class _PastAnswer(NamedTuple):
    """A request that an earlier run got an answer to."""

    attempts: list[Attempt]
    usage: Usage
    # This is 0 if the request's body is no longer stored.
    request_bytes: int


class _TokensPerRow(NamedTuple):
    prompt: float
    completion: float
    cached: float


def estimate(plan: Plan, journal: Journal, rows: int | None = None) -> Estimate:
    """Estimate the rows that the plan would send or, if `rows` is given, that many similar rows."""
    config = plan.prepared.config
    request = first_request(plan)
    profile = primary_profile(config)
    if rows is None:
        rows = plan.counts.to_send
    if request is None or not rows:
        return Estimate()

    request_bytes = plan.counts.bytes_to_send / plan.counts.to_send
    answers = _past_answers(journal)
    same_model = [answer for answer in answers if answer.attempts[-1].model_requested == request.model]
    if answers:
        sample = same_model or answers
        per_row = _tokens_from_answers(sample, request_bytes)
        origin = "this job" if same_model else "this job, from another model"
        token_note = f"Tokens are based on {format_count(len(sample), 'earlier answer')} of {origin}."
    else:
        per_row = _tokens_from_request(request, plan.prepared.build_body(request, [], profile), request_bytes)
        length = "all of max_tokens" if request.max_tokens else f"a guess of {per_row.completion} tokens"
        token_note = (
            f"Tokens are based on the prompts' length, and {length} for each answer; "
            f"`{command_name('preview')}` measures them."
        )
    total = Usage(round(per_row.prompt * rows), round(per_row.completion * rows), None, round(per_row.cached * rows))

    cost_usd, cost_note = _estimate_cost(config, profile, request, int(per_row.prompt), total, rows, same_model)
    row_usage = Usage(round(per_row.prompt), round(per_row.completion), None, round(per_row.cached))
    variant = PriceVariant.from_params(request.params)
    batch_factor = batch_cost_ratio(config.costs, profile, request.model, row_usage, variant)
    batch_saving_usd = None
    if config.batches.batch:
        seconds = None
        time_note = f"It is {batch_factor:.2g} of the live price, and a batch may take up to 24 hours."
    else:
        tokens = (per_row.prompt + per_row.completion) * rows
        seconds, time_note = _estimate_time(config, journal, rows, tokens, same_model)
        if cost_usd and profile.batches and batch_factor < 1:
            batch_saving_usd = cost_usd * (1 - batch_factor)
    return Estimate(
        prompt_tokens=total.prompt_tokens or 0,
        completion_tokens=total.completion_tokens or 0,
        cost_usd=cost_usd,
        seconds=seconds,
        basis=f"{token_note} {cost_note} {time_note}",
        batch_saving_usd=batch_saving_usd,
    )


def first_request(plan: Plan) -> Request | None:
    """Return the first request that the plan would send, as the first endpoint would receive it."""
    position = plan.counts.first_to_send
    if position is None:
        return None
    request = plan.staging.request(position)
    endpoint_model = endpoint_configs(plan.prepared.config)[0].model
    if endpoint_model and plan.prepared.is_default_model(request.model):
        return structs.replace(request, model=endpoint_model)
    return request


def _past_answers(journal: Journal) -> list[_PastAnswer]:
    """Return recent answers for which the provider reported usage."""
    return [
        _PastAnswer(
            attempts, total_usage(attempts), size_as_text(decode_request(body).messages, len(body)) if body else 0
        )
        for attempts, body in recent_answers(journal, SAMPLE_ROWS)
        if any(attempt.usage.completion_tokens is not None and not attempt.usage_estimated for attempt in attempts)
    ]


def _tokens_from_answers(answers: list[_PastAnswer], request_bytes: float) -> _TokensPerRow:
    """Estimate a row's tokens from the mean usage of earlier answers."""
    # Adjusting only for the change in the prompt's length keeps any tokens that the provider adds by itself.
    earlier_bytes = fmean(answer.request_bytes or request_bytes for answer in answers)
    added_tokens = (request_bytes - earlier_bytes) / BYTES_PER_TOKEN
    return _TokensPerRow(
        prompt=max(1.0, fmean(answer.usage.prompt_tokens or 0 for answer in answers) + added_tokens),
        completion=fmean(answer.usage.completion_tokens or 0 for answer in answers),
        cached=fmean(answer.usage.cached_tokens or 0 for answer in answers),
    )


def _tokens_from_request(request: Request, body: Json, request_bytes: float) -> _TokensPerRow:
    """Estimate a row's tokens from the mean size of the requests, plus what encoding adds to the first of them."""
    body_bytes = size_as_text(body["messages"], len(encode_json(body)))
    added_bytes = body_bytes - size_as_text(request.messages, len(encode_json(request)))
    return _TokensPerRow(
        prompt=estimate_prompt_tokens(int(request_bytes + added_bytes)),
        completion=request.max_tokens or ASSUMED_COMPLETION_TOKENS,
        cached=0,
    )


def _estimate_cost(
    config: JobConfig,
    profile: Profile,
    request: Request,
    prompt_tokens: int,
    total: Usage,
    rows: int,
    answers: list[_PastAnswer],
) -> tuple[float | None, str]:
    """Return the cost of the `total` usage of `rows`, and a sentence about it. `prompt_tokens` is for one row."""
    model = request.model
    prices = Prices(config.costs, profile, in_batches=config.batches.batch)
    price = prices.for_model(model, prompt_tokens, PriceVariant.from_params(request.params))
    billed = [answer.usage for answer in answers if answer.usage.cost_usd is not None and answer.usage.total_tokens]
    web_searches = count_allowed_uses(request.params).web_searches
    if billed and web_searches:
        return fmean(usage.cost_usd or 0 for usage in billed) * rows, "Cost is based on what those cost."
    if billed and (profile.reports_cost or not price):
        usd_per_token = sum(usage.cost_usd or 0 for usage in billed) / sum(usage.total_tokens or 0 for usage in billed)
        tokens = (total.prompt_tokens or 0) + (total.completion_tokens or 0)
        return usd_per_token * tokens, "Cost is based on what those cost."
    if price:
        source = "the job's prices" if model in config.costs.prices else "the offline price table"
        cost_usd = (calculate_cost(total, price) or 0.0) + calculate_search_fees(web_searches * rows, price)
        searches = f", with {web_searches} of the provider's searches for each row" if web_searches else ""
        return cost_usd, f"Cost is based on {source}{searches}."
    return None, f'The cost is unknown: add [prices."{model}"] to the job.'


def _estimate_time(
    config: JobConfig, journal: Journal, rows: int, tokens: float, answers: list[_PastAnswer]
) -> tuple[float | None, str]:
    """Return the seconds that sending takes under the tightest known limit, and a sentence that names that limit."""
    limits = config.rate_limits
    last_rates = journal.state().last_run.primary_limits
    learned = last_rates.limits if last_rates else LearnedLimits()
    seconds_by_limit: dict[str, float] = {}
    if limits.rpm:
        seconds_by_limit["rpm"] = rows / limits.rpm * 60
    if limits.tpm:
        seconds_by_limit["tpm"] = tokens / limits.tpm * 60
    if published_rpm := _published_rpm(config):
        seconds_by_limit[f"the provider's limit of {published_rpm} requests a minute"] = rows / published_rpm * 60
    if learned.per_second:
        seconds_by_limit["the rate limit that the last run found"] = rows / learned.per_second
    if answers:
        in_flight = limits.concurrency or max(INITIAL_CONCURRENCY, learned.cap or learned.in_flight or 0)
        latency_s = fmean(sum(attempt.latency_ms or 0 for attempt in answer.attempts) / 1000 for answer in answers)
        seconds_by_limit[f"earlier latency, with {in_flight} in flight"] = latency_s * max(1, rows / in_flight)
    if not any(seconds_by_limit.values()):
        return None, "The time depends on the provider's limit."
    tightest = max(seconds_by_limit, key=seconds_by_limit.__getitem__)
    return seconds_by_limit[tightest], f"Time is based on {tightest}."


def _published_rpm(config: JobConfig) -> int | None:
    """Return the requests per minute that the job's keys allow together, or None if a provider publishes no limit."""
    profiles = [endpoint.profile for endpoint in endpoint_configs(config) if not endpoint.standby]
    if not all(profile.published_rpm for profile in profiles):
        return None
    rpm_by_key = {(profile.name, profile.key_env): profile.published_rpm or 0 for profile in profiles}
    return sum(rpm_by_key.values())
