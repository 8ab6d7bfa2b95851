"""Checks a job against its endpoints and its scanned input, before any request is sent."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from bulkgen.config.settings import CHAT_FIELDS, JobConfig
from bulkgen.errors import JobError, suggest, uses_flags
from bulkgen.plan.history import MAX_WHEN_ERRORS, describe_broken_when
from bulkgen.plan.planner import Plan
from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.endpoints import endpoint_configs
from bulkgen.providers.model_names import can_turn_off_reasoning, is_gpt_from
from bulkgen.providers.prices import Prices
from bulkgen.providers.profiles import LIVE_ONLY_PARAMS, Profile, require_batches
from bulkgen.providers.routes import route_endpoints
from bulkgen.records import ESCALATE, JUDGE, InputSummary
from bulkgen.runtime import Observer


def check_job(prepared: PreparedJob, input_summary: InputSummary, observer: Observer) -> None:
    """Raise JobError if the job cannot run, and warn about anything that looks like a mistake."""
    config = prepared.config
    param_names = {*config.prompts.params, *config.prompts.flag_params, *(prepared.overrides or {})}
    warnings = [
        *_check_endpoints(prepared, input_summary),
        *_check_routes(prepared, input_summary),
        *_request_warnings(input_summary),
        *_param_warnings(param_names, input_summary.overridden_fields),
    ]
    for warning in filter(None, [input_summary.reader_warning, *prepared.table_warnings]):
        observer.warn_of_input(warning)
    for warning in warnings:
        observer.warn(warning)


def require_bounded_batches(plan: Plan) -> None:
    """Raise JobError if a job with a budget would put a request without max_tokens into a batch."""
    config = plan.prepared.config
    has_budget = config.costs.budget is not None or config.costs.token_budget is not None
    overrides_max_tokens = "max_tokens" in (plan.prepared.overrides or {})
    if not (config.batches.batch and has_budget) or overrides_max_tokens:
        return
    # A row that waits for an earlier step has no request yet, and must be refused before that step spends anything.
    has_no_limit = not (plan.prepared.request_template.max_tokens or plan.rows_are_requests)
    if plan.table.has_queued_row_without_max_tokens() or (has_no_limit and plan.staging.has_row_that_awaits_step()):
        raise JobError("A batch cannot be stopped halfway, so a budget needs max_tokens. Set it under [params].")


def require_working_when(plan: Plan) -> None:
    """Raise JobError if `when` in `[escalate]` fails for many stored answers, and works for none."""
    errors = plan.counts.when_errors
    if errors.total() >= MAX_WHEN_ERRORS and not (plan.counts.has_working_when or plan.prepared.cancel):
        raise JobError(describe_broken_when(errors.total(), next(iter(errors))))


def _check_endpoints(prepared: PreparedJob, input_summary: InputSummary) -> list[str]:
    """Raise JobError if the endpoints cannot run the job. Otherwise return their warnings, without repeats."""
    config = prepared.config
    overrides = prepared.overrides or {}
    endpoints = endpoint_configs(config)
    if config.batches.batch and not prepared.cancel:
        require_batches(endpoints[0].profile)
    models = [overrides["model"]] if "model" in overrides else sorted(input_summary.models)
    models_by_endpoint = [
        [
            endpoint.model or model
            for model in models
            if endpoint.serves(model, is_default_model=prepared.is_default_model(model))
        ]
        for endpoint in endpoints
    ]
    if models and not any(models_by_endpoint):
        raise JobError(f'Every endpoint names a model of its own, so none can be asked for "{models[0]}".')
    fields = input_summary.fields_used | set(overrides)
    warnings: list[str] = []
    if config.batches.batch:
        live_only = [name for name in LIVE_ONLY_PARAMS[endpoints[0].profile.api] if name in fields]
        if live_only:
            warnings.append(f"A batch cannot have {' or '.join(live_only)}, which only live requests are sent with.")
    for endpoint, endpoint_models in zip(endpoints, models_by_endpoint, strict=True):
        _require_prices(config, endpoint.profile, endpoint_models)
        if config.connection.prompt_cache and endpoint.profile.name == "anthropic" and endpoint.profile.api == "chat":
            warnings.append('Anthropic caches nothing over chat completions. Remove api, or set it to "messages".')
        warnings += _provider_warnings(endpoint.profile, endpoint_models, fields)
        warnings += _tool_warnings(prepared, endpoint.profile, endpoint_models, fields, {})
    return list(dict.fromkeys(warnings))


def _check_routes(prepared: PreparedJob, input_summary: InputSummary) -> Iterator[str]:
    config = prepared.config
    if judge := config.validation.judge:
        models = [config.judge_model] if config.judge_model else sorted(input_summary.models)
        yield from _check_route(prepared, JUDGE, models, judge.params, set())
    if escalate := config.validation.escalate:
        yield from _check_route(prepared, ESCALATE, [escalate.model], escalate.params, input_summary.fields_used)


def _check_route(
    prepared: PreparedJob, route: str, models: list[str], params: Mapping[str, Any], job_fields: set[str]
) -> list[str]:
    """Raise JobError if a route's endpoints cannot serve it. Otherwise return their warnings, without repeats.

    `job_fields` are the fields of the job's own requests that the route is sent too.
    """
    config = prepared.config
    warnings = list(_param_warnings(set(params), set()))
    for endpoint in route_endpoints(config, route):
        endpoint_models = [endpoint.model] if endpoint.model else models
        _require_prices(config, endpoint.profile, endpoint_models)
        # What the route takes from the job, and sends to the job's address, has been reported already.
        has_own_address = endpoint.shared_index is None
        named_models = endpoint_models if has_own_address or "model" in config.connection.routes[route] else []
        fields = {*params, *job_fields} if has_own_address else set(params)
        warnings += _provider_warnings(endpoint.profile, named_models, fields)
        if route == ESCALATE:
            warnings += _tool_warnings(prepared, endpoint.profile, endpoint_models, {*params, *job_fields}, params)
    return [f"[{route}]: {warning}" for warning in dict.fromkeys(warnings)]


def _require_prices(config: JobConfig, profile: Profile, models: list[str]) -> None:
    """Raise JobError if the job has a budget in dollars and the cost of one of the models cannot be known."""
    if config.costs.budget is None or profile.reports_cost:
        return
    prices = Prices(config.costs, profile)
    for model in models:
        if prices.for_model(model) is None:
            raise JobError(f'A budget needs prices. Add [prices."{model}"] with input and output, or use token_budget.')


def _provider_warnings(profile: Profile, models: list[str], fields: set[str]) -> Iterator[str]:
    for model in models:
        if profile.known_models and model not in profile.known_models:
            hint = suggest(model, profile.known_models)
            yield (
                f'"{model}" is not a model that {profile.name} is known to have, so the provider may serve another '
                f"model. {hint}"
            )
    if ignored := _ignored_fields(profile, fields):
        yield f"{profile.name} ignores {', '.join(ignored)}."


def _ignored_fields(profile: Profile, fields: set[str]) -> list[str]:
    if profile.accepted_params is None:
        return [name for name in profile.ignored_params if name in fields]
    ignored = fields - set(profile.accepted_params)
    if profile.nests_reasoning_effort and "reasoning" not in fields:
        ignored.discard("reasoning_effort")
    return sorted(ignored)


def _tool_warnings(
    prepared: PreparedJob, profile: Profile, models: list[str], fields: set[str], route_params: Mapping[str, Any]
) -> Iterator[str]:
    """Warn where a model is known to refuse tools. A refusal is free and the rule may be lifted, so the job runs."""
    template = prepared.request_template
    params = template.params | template.flag_params | dict(route_params) | (prepared.overrides or {})
    if not (template.tools or "tools" in fields):
        return
    for model in models:
        if not is_gpt_from(model, profile.tools_forbid_reasoning_from):
            continue
        if not can_turn_off_reasoning(model):
            yield f"{model} takes tools only in the Responses API, which bulkgen does not use. Choose another model."
        elif "reasoning_effort" in fields and params.get("reasoning_effort") != "none":
            yield (
                f'{model} refuses tools unless reasoning_effort is "none", and bulkgen does not lower an effort that '
                "you have set. Remove reasoning_effort, or choose another model."
            )


def _request_warnings(summary: InputSummary) -> Iterator[str]:
    if summary.asks_choices:
        show = "bulkgen show --json" if uses_flags.get() else "job.show(id).attempts"
        yield (
            f"With n above 1 every choice is paid for, and only the first goes into the output. `{show}` prints the "
            "others. To get a row for each answer, use samples."
        )
    if summary.has_fixed_prompt and summary.rows > 1:
        yield (
            "The prompt prints no column, so every row sends the same request. To include a column, write {{ name }} "
            "in the prompt."
        )
    for name in summary.absent_names:
        yield f"A template prints {name}, and no row has it."
    for name in summary.blank_names:
        yield f"A template prints {name}, which is blank in every row."


def _param_warnings(param_names: set[str], overridden_by_flags: set[str]) -> Iterator[str]:
    for name in sorted(param_names - {*CHAT_FIELDS, *LIVE_ONLY_PARAMS["messages"]}):
        if matches := get_close_matches(name.lower(), CHAT_FIELDS, n=1, cutoff=0.85):
            yield f'The param "{name}" is sent as it is, and may be ignored. Did you mean "{matches[0]}"?'
    if overridden_by_flags:
        options = "Flags" if uses_flags.get() else "Keywords"
        yield f"{options} replace the {', '.join(sorted(overridden_by_flags))} that rows set for themselves."
