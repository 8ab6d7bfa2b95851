"""Estimates the tokens, cost and time of sending a plan's rows, and explains what each figure is based on."""

from collections.abc import Iterable, Sequence
from math import ceil
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from bulkgen.config.settings import JobConfig
from bulkgen.errors import command_name
from bulkgen.plan.planner import Plan
from bulkgen.prompts.request import replace_chat_fields
from bulkgen.providers.endpoints import INITIAL_CONCURRENCY, EndpointConfig, endpoint_configs
from bulkgen.providers.prices import (
    ASSUMED_COMPLETION_TOKENS,
    BYTES_PER_TOKEN,
    PriceOptions,
    Prices,
    batch_cost_ratio,
    calculate_cost,
    calculate_search_fees,
    estimate_prompt_tokens,
    size_as_text,
)
from bulkgen.providers.provider_tools import count_allowed_uses
from bulkgen.providers.request_body import build_judge_body
from bulkgen.providers.routes import route_endpoints
from bulkgen.records import ESCALATE, JUDGE, Attempt, Json, LearnedLimits, Request, Usage, decode_request
from bulkgen.results import PackSaving, Projection
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import recent_answers, total_usage
from bulkgen.text import encode_json, format_count, format_usd

if TYPE_CHECKING:
    from bulkgen.plan.pack_estimate import PackForecast

SAMPLE_ROWS = 500
# A verdict is a sentence or two in a JSON object.
ASSUMED_VERDICT_TOKENS = 80
# For each later route, these are what an estimate calls its model and its requests.
ROUTE_MODELS = {JUDGE: "The judge", ESCALATE: "The second model"}
ROUTE_REQUESTS = {JUDGE: "Verdicts", ESCALATE: "Escalations"}
# `plan` suggests packs of at most this many rows, and with replies of at most this many tokens.
SUGGESTED_PACK = 25
SUGGESTED_PACK_TOKENS = 4000
# Packing saves about this much, after what its JSON adds, when the shared instructions are half of the bill.
MIN_PACK_SAVING = 0.45

# The attempts and the JSON of recently answered requests.
_History = list[tuple[list[Attempt], bytes]]


class Estimate(NamedTuple):
    """What sending some rows is likely to take. The cost and the time are None when they are unknown."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = 0.0
    seconds: float | None = 0.0
    # Sentences that explain to the user how the figures were reached.
    basis: str = "There is nothing to send."
    # What a live job would save by using batches, if its provider has a batch price.
    batch_saving_usd: float | None = None
    # This is set if rows are packed, or were in an earlier run.
    packs: "PackForecast | None" = None

    def to_projection(self, rows: int) -> Projection:
        return Projection(
            to_send=rows,
            requests=self.requests,
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            cost_usd=self.cost_usd,
            seconds=self.seconds,
            basis=self.basis,
        )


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


class _RouteLoad(NamedTuple):
    """The requests that one route is expected to get."""

    endpoints: list[EndpointConfig]
    # This is an example of them.
    request: Request
    rows: int
    per_row: _TokensPerRow
    # What the same model was sent for earlier rows.
    past: list[_PastAnswer]
    # A sentence that explains `per_row`.
    note: str
    # This is less than 1 if rows are packed.
    requests_per_row: float = 1.0

    @property
    def requests(self) -> int:
        return ceil(round(self.rows * self.requests_per_row, 6))

    @property
    def route(self) -> str:
        return self.endpoints[0].route

    @property
    def usage(self) -> Usage:
        prompt, completion, cached = (round(tokens * self.rows) for tokens in self.per_row)
        return Usage(prompt, completion, None, cached)

    @property
    def tokens(self) -> float:
        return (self.per_row.prompt + self.per_row.completion) * self.rows

    @property
    def can_be_batched(self) -> bool:
        return not self.route or self.endpoints[0].shared_index == 0


def estimate(plan: Plan, journal: Journal, rows: int | None = None, *, pack: int | None = None) -> Estimate:
    """Estimate the rows that the plan would send or, if `rows` is given, that many similar rows.

    `pack` replaces the job's pack size.
    """
    config = plan.prepared.config
    request = request_at(plan, plan.counts.first_to_send)
    if rows is None:
        rows = plan.counts.to_send
    if request is None or not rows:
        return Estimate()

    request_bytes = plan.counts.bytes_to_send / plan.counts.to_send
    history = list(recent_answers(journal, SAMPLE_ROWS))
    answered_rows = min(rows, round(rows * plan.counts.to_judge / plan.counts.to_send))
    escalated_rows = min(rows - answered_rows, round(rows * plan.counts.to_escalate / plan.counts.to_send))
    new_rows = rows - answered_rows - escalated_rows
    packs = _forecast_packs(plan, new_rows, pack or config.costs.pack, history)
    answers = _expect_answers(plan, request, request_bytes, new_rows, history, packs)
    loads = [answers]
    if config.validation.escalate:
        loads.append(_expect_escalations(plan, answers, request_bytes, escalated_rows, history))
    if config.validation.judge:
        loads.append(_expect_verdicts(plan, journal, answers, request_bytes, rows, history))
    notes = [load.note for load in loads if load.rows or (load.route and answers.rows)]
    loads = [load for load in loads if load.rows]

    costs, cost_notes = zip(*(_estimate_cost(config, load) for load in loads), strict=True)
    batch_factors = [_find_batch_factor(config, load) for load in loads]
    batch_saving_usd = None
    if config.batches.batch and loads[0].can_be_batched:
        seconds = None
        time_note = f"A batch costs {batch_factors[0]:.0%} of the live price, and may take up to 24 hours."
        for load in loads[1:]:
            sent_how = "take another batch" if load.can_be_batched else "are sent live"
            time_note += f" {ROUTE_REQUESTS[load.route]} {sent_how}."
    else:
        seconds, time_note = _estimate_time(config, journal, loads)
        saving_usd = sum((cost or 0.0) * (1 - factor) for cost, factor in zip(costs, batch_factors, strict=True))
        batch_saving_usd = saving_usd if saving_usd > 0 else None
    return Estimate(
        requests=sum(load.requests for load in loads),
        prompt_tokens=sum(load.usage.prompt_tokens or 0 for load in loads),
        completion_tokens=sum(load.usage.completion_tokens or 0 for load in loads),
        cost_usd=None if None in costs else sum(costs),
        seconds=seconds,
        basis=" ".join([*notes, *_choose_cost_notes(loads, costs, cost_notes), time_note]),
        batch_saving_usd=batch_saving_usd,
        packs=packs,
    )


def suggest_pack(plan: Plan, journal: Journal, alone: Estimate) -> PackSaving | None:
    """Return what `pack` would save a job that does not use it, if its shared instructions are most of the bill."""
    rows = plan.counts.to_send - plan.counts.to_judge - plan.counts.to_escalate
    request = request_at(plan, plan.table.first_queued_for_answer())
    if plan.prepared.config.costs.pack > 1 or request is None or rows < SUGGESTED_PACK:
        return None
    own_bytes = size_as_text(request.messages[-1:], len(encode_json(request.messages[-1])))
    size = min(SUGGESTED_PACK, SUGGESTED_PACK_TOKENS * rows // max(1, alone.completion_tokens))
    if size < 2 or len(request.messages) < 2 or own_bytes / BYTES_PER_TOKEN > alone.prompt_tokens / rows / 2:
        return None

    packed = estimate(plan, journal, pack=size)
    tokens = alone.prompt_tokens + alone.completion_tokens
    saved_tokens = tokens - packed.prompt_tokens - packed.completion_tokens
    if alone.cost_usd and packed.cost_usd is not None:
        saved_usd = alone.cost_usd - packed.cost_usd
        fraction = saved_usd / alone.cost_usd
    else:
        saved_usd = None
        fraction = saved_tokens / tokens
    if fraction < MIN_PACK_SAVING:
        return None
    return PackSaving(pack=size, requests=alone.requests - packed.requests, tokens=saved_tokens, cost_usd=saved_usd)


def request_at(plan: Plan, position: int | None) -> Request | None:
    """Return the request of the row at this position, if there is one, as the first endpoint would receive it."""
    if position is None:
        return None
    request = plan.staging.request(position)
    endpoint_model = endpoint_configs(plan.prepared.config)[0].model
    if endpoint_model and plan.prepared.is_default_model(request.model):
        return structs.replace(request, model=endpoint_model)
    return request


def _forecast_packs(plan: Plan, rows: int, size: int, history: _History) -> "PackForecast | None":
    if not rows or (size == 1 and all(attempt.pack_size == 1 for attempts, _ in history for attempt in attempts)):
        return None
    from bulkgen.plan.pack_estimate import PackForecast  # Only a job that packs rows loads this.

    return PackForecast(plan, rows, size)


def _expect_answers(
    plan: Plan, request: Request, request_bytes: float, rows: int, history: _History, packs: "PackForecast | None"
) -> _RouteLoad:
    """Return what the job's own model will be sent for this many rows, which includes tool turns and repairs."""
    endpoints = endpoint_configs(plan.prepared.config)
    history = [([attempt for attempt in attempts if not attempt.route], body) for attempts, body in history]
    answers = _summarise_past((packs.convert(attempts) if packs else attempts, body) for attempts, body in history)
    same_model = [answer for answer in answers if answer.attempts[-1].model_requested == request.model]
    if answers:
        sample = same_model or answers
        per_row = _tokens_from_answers(sample, request_bytes, packs.effect.prompt_factor if packs else 1.0)
        origin = "this job" if same_model else "this job, from another model"
        note = f"Tokens are based on {format_count(len(sample), 'earlier answer')} of {origin}."
    else:
        body = plan.prepared.build_body(request, [], endpoints[0].profile)
        per_row = _tokens_from_request(request, body, request_bytes)
        length = "all of max_tokens" if request.max_tokens else f"{per_row.completion} tokens, which is a guess"
        note = f"Each answer is assumed to use {length}. Use `{command_name('preview')}` to measure real answers."
        if packs:
            completion_tokens = per_row.completion + packs.effect.added_completion_tokens
            per_row = _TokensPerRow(per_row.prompt * packs.effect.prompt_factor, completion_tokens, 0)
    if packs and packs.size > 1:
        note = f"{packs.describe()} {note}"
    return _RouteLoad(endpoints, request, rows, per_row, same_model, note, packs.effect.requests if packs else 1.0)


def _expect_escalations(
    plan: Plan, answers: _RouteLoad, request_bytes: float, known_rows: int, history: _History
) -> _RouteLoad:
    """Return what the second model will be sent, for the rows that are known to need it and a share of `answers`."""
    config = plan.prepared.config
    escalate = config.validation.escalate
    assert escalate
    endpoints = route_endpoints(config, ESCALATE)
    request = replace_chat_fields(answers.request, {**escalate.params, "model": endpoints[0].model or escalate.model})
    escalations = [([attempt for attempt in attempts if attempt.is_escalated], body) for attempts, body in history]
    past = [each for each in _summarise_past(escalations) if each.attempts[-1].model_requested == request.model]
    if past:
        per_row = _tokens_from_answers(past, request_bytes)
    else:
        body = plan.prepared.build_body(request, [], endpoints[0].profile)
        per_row = _tokens_from_request(request, body, request_bytes)
        if answers.past and answers.requests_per_row == 1:  # A packed answer's tokens include the pack's JSON.
            per_row = per_row._replace(completion=answers.per_row.completion)

    share = fmean(bool(attempts) for attempts, _ in escalations) if escalations else 0.0
    load = _RouteLoad(endpoints, request, known_rows + round(share * answers.rows), per_row, past, "")
    notes = [f"The second model is included for {format_count(load.rows, 'row')}."] if load.rows else []
    if answers.rows and share:
        notes.append(f"It was needed for {share:.0%} of {format_count(len(history), 'earlier row')}.")
    elif answers.rows:
        added_usd, _ = _estimate_cost(config, load._replace(rows=answers.rows))
        at_most = f"; if all did, that would add {format_usd(added_usd)}" if added_usd else ""
        notes.append(f"No {'other ' if known_rows else ''}row is assumed to need the second model{at_most}.")
    return load._replace(note=" ".join(notes))


def _expect_verdicts(
    plan: Plan, journal: Journal, answers: _RouteLoad, request_bytes: float, rows: int, history: _History
) -> _RouteLoad:
    """Return what the judge will be sent for this many rows, whose answers are like `answers`."""
    # Most jobs have no judge, and so do not need to load these modules.
    from bulkgen.state.judgements import JudgementStore
    from bulkgen.validation.judge import Rubric

    config = plan.prepared.config
    position = plan.counts.first_to_send
    assert config.validation.judge and position is not None
    first = plan.staging.request(position)
    rubric = JudgementStore(journal).rubric(position) or Rubric(
        config.validation.judge.criteria, config.judge_model or first.model
    )
    request = rubric.build_request(first, "", config.validation.judge.params)
    endpoints = route_endpoints(config, JUDGE)
    request.model = endpoints[0].model or request.model

    past = _summarise_past((_find_last_verdicts(attempts, request.model), body) for attempts, body in history)
    if past:
        per_row = _tokens_from_answers(past, request_bytes)
        origin = f"those of {format_count(len(past), 'earlier row')}"
    else:
        body = build_judge_body(request, endpoints[0].profile)
        without_answer = _tokens_from_request(first, body, request_bytes)
        completion_tokens = min(ASSUMED_VERDICT_TOKENS, request.max_tokens or ASSUMED_VERDICT_TOKENS)
        per_row = _TokensPerRow(without_answer.prompt + answers.per_row.completion, completion_tokens, 0)
        origin = f"a guess of {completion_tokens} tokens each"
    note = f"The judge's verdicts on {format_count(rows, 'row')} are included, based on {origin}."
    return _RouteLoad(endpoints, request, rows, per_row, past, note)


def _find_last_verdicts(attempts: list[Attempt], model: str) -> list[Attempt]:
    """Return a judge's verdicts from the last run that asked it about a request. Earlier ones had other criteria."""
    verdicts = [attempt for attempt in attempts if attempt.purpose == JUDGE and attempt.model_requested == model]
    return [attempt for attempt in verdicts if attempt.run == verdicts[-1].run and not attempt.error_code]


def _summarise_past(history: Iterable[tuple[list[Attempt], bytes]]) -> list[_PastAnswer]:
    """Return the requests for whose attempts the provider reported usage."""
    return [
        _PastAnswer(
            attempts, total_usage(attempts), size_as_text(decode_request(body).messages, len(body)) if body else 0
        )
        for attempts, body in history
        if any(attempt.usage.completion_tokens is not None and not attempt.usage_estimated for attempt in attempts)
    ]


def _tokens_from_answers(answers: list[_PastAnswer], request_bytes: float, pack_factor: float = 1.0) -> _TokensPerRow:
    """Estimate a row's tokens from the mean usage of earlier answers. Packing leaves `pack_factor` of a prompt."""
    # Adjusting only for the change in the prompt's length keeps any tokens that the provider adds by itself.
    earlier_bytes = fmean(answer.request_bytes or request_bytes for answer in answers)
    added_tokens = (request_bytes - earlier_bytes) / BYTES_PER_TOKEN * pack_factor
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


def _estimate_cost(config: JobConfig, load: _RouteLoad) -> tuple[float | None, str]:
    """Return the cost of a route's requests, and a sentence about it."""
    request = load.request
    model = request.model
    profile = load.endpoints[0].profile
    rows = load.rows
    total = load.usage
    prices = Prices(config.costs, profile, in_batches=config.batches.batch and load.can_be_batched)
    prompt_tokens_per_request = int(load.per_row.prompt / load.requests_per_row)
    price = prices.for_model(model, prompt_tokens_per_request, PriceOptions.from_params(request.params))
    billed = [answer.usage for answer in load.past if answer.usage.cost_usd is not None and answer.usage.total_tokens]
    web_searches = count_allowed_uses(request.params).web_searches
    if billed and web_searches:
        return fmean(usage.cost_usd or 0 for usage in billed) * rows, "Cost is based on what the earlier answers cost."
    if billed and (profile.reports_cost or not price):
        usd_per_token = sum(usage.cost_usd or 0 for usage in billed) / sum(usage.total_tokens or 0 for usage in billed)
        tokens = (total.prompt_tokens or 0) + (total.completion_tokens or 0)
        return usd_per_token * tokens, "Cost is based on what the earlier answers cost."
    if price:
        source = "the job's prices" if model in config.costs.prices else "bulkgen's built-in price table"
        cost_usd = (calculate_cost(total, price) or 0.0) + calculate_search_fees(web_searches * rows, price)
        searches = f", with {web_searches} of the provider's searches for each row" if web_searches else ""
        return cost_usd, f"Cost is based on {source}{searches}."
    return None, f'The cost is unknown: add [prices."{model}"] to the job.'


def _choose_cost_notes(loads: list[_RouteLoad], costs: Sequence[float | None], notes: Sequence[str]) -> list[str]:
    """Return the sentences about the unknown costs if there are any, or else those about all, without repeats."""
    unknown = [note for cost, note in zip(costs, notes, strict=True) if cost is None]
    if unknown:
        return list(dict.fromkeys(unknown))
    others = [(load, note) for load, note in zip(loads, notes, strict=True) if note != notes[0]]
    return [notes[0], *(note.replace("Cost is", f"{ROUTE_MODELS[load.route]}'s cost is") for load, note in others)]


def _find_batch_factor(config: JobConfig, load: _RouteLoad) -> float:
    """Return the fraction of the live price that a route's requests cost in a job with `batch`."""
    profile = load.endpoints[0].profile
    if not (load.can_be_batched and (profile.batches or config.batches.batch)):
        return 1.0
    prompt, completion, cached = map(round, load.per_row)
    options = PriceOptions.from_params(load.request.params)
    return batch_cost_ratio(config.costs, profile, load.request.model, Usage(prompt, completion, None, cached), options)


def _estimate_time(config: JobConfig, journal: Journal, loads: list[_RouteLoad]) -> tuple[float | None, str]:
    """Return the seconds that sending takes under the tightest known limit, and a sentence that names that limit."""
    limits = config.rate_limits
    last_rates = journal.state().last_run.primary_limits
    learned = last_rates.limits if last_rates else LearnedLimits()
    seconds_by_limit: dict[str, float] = {}
    if limits.rpm:
        seconds_by_limit["the rpm limit"] = sum(load.requests for load in loads) / limits.rpm * 60
    if limits.tpm:
        seconds_by_limit["the tpm limit"] = sum(load.tokens for load in loads) / limits.tpm * 60
    at_job_address = [load for load in loads if not load.route or load.endpoints[0].shared_index is not None]
    requests = sum(load.requests for load in at_job_address)
    if published_rpm := _published_rpm(endpoint_configs(config)):
        seconds_by_limit[f"the provider's limit of {published_rpm} requests a minute"] = requests / published_rpm * 60
    if learned.per_second:
        seconds_by_limit["the rate limit that the last run found"] = requests / learned.per_second
    for load in loads:
        if load.route:
            seconds_by_limit |= _time_under_route_limits(load)
    if any(load.past for load in loads):
        in_flight = limits.concurrency or max(INITIAL_CONCURRENCY, learned.cap or learned.in_flight or 0)
        seconds_by_limit[f"earlier response times, with {format_count(in_flight, 'request')} at once"] = sum(
            _mean_latency_s(load.past) * max(1, load.requests / in_flight) for load in loads if load.past
        )
    if not any(seconds_by_limit.values()):
        return None, "The time depends on the provider's rate limit."
    tightest = max(seconds_by_limit, key=seconds_by_limit.__getitem__)
    return seconds_by_limit[tightest], f"Time is based on {tightest}."


def _time_under_route_limits(load: _RouteLoad) -> dict[str, float]:
    """Return the seconds that a later route's requests take under each limit that applies to them alone."""
    endpoints = [endpoint for endpoint in load.endpoints if not endpoint.standby] or load.endpoints
    first = endpoints[0]
    seconds_by_limit = {}
    if first.rpm:
        seconds_by_limit[f"the rpm of [{load.route}]"] = load.rows / (first.rpm * len(endpoints)) * 60
    if first.tpm:
        seconds_by_limit[f"the tpm of [{load.route}]"] = load.tokens / (first.tpm * len(endpoints)) * 60
    if first.shared_index is None and (published_rpm := _published_rpm(endpoints)):
        limit = f"the limit of {published_rpm} requests a minute at the provider of [{load.route}]"
        seconds_by_limit[limit] = load.rows / published_rpm * 60
    return seconds_by_limit


def _mean_latency_s(answers: list[_PastAnswer]) -> float:
    """Return the mean time that the answers took, of those for which it is known, or else 0."""
    latencies_ms = [sum(attempt.latency_ms or 0 for attempt in answer.attempts) for answer in answers]
    known_ms = [latency_ms for latency_ms in latencies_ms if latency_ms]
    return fmean(known_ms) / 1000 if known_ms else 0.0


def _published_rpm(endpoints: list[EndpointConfig]) -> int | None:
    """Return the requests per minute that these keys allow together, or None if a provider publishes no limit."""
    profiles = [endpoint.profile for endpoint in endpoints if not endpoint.standby]
    if not all(profile.published_rpm for profile in profiles):
        return None
    rpm_by_key = {(profile.name, profile.key_env): profile.published_rpm or 0 for profile in profiles}
    return sum(rpm_by_key.values())
