"""What is looked at before any request is sent."""

from collections.abc import Iterator
from difflib import get_close_matches

from bulkgen.config.settings import CHAT_FIELDS, JobConfig
from bulkgen.errors import JobError, suggest
from bulkgen.plan.planner import Plan
from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.endpoints import endpoint_configs
from bulkgen.providers.prices import Prices
from bulkgen.providers.profiles import Profile, require_batches
from bulkgen.records import InputSummary
from bulkgen.runtime import Observer


def check_job(prepared: PreparedJob, scanned: InputSummary, observer: Observer) -> None:
    config, overrides, endpoints = prepared.config, prepared.overrides or {}, endpoint_configs(prepared.config)
    models = sorted({overrides["model"]} if "model" in overrides else scanned.models)
    if config.batches.batch and not prepared.cancel:
        require_batches(endpoints[0].profile)
    if (
        not any(
            endpoint.serves(model, is_default_model=prepared.is_default_model(model))
            for endpoint in endpoints
            for model in models
        )
        and models
    ):
        raise JobError(f'Every endpoint names a model of its own, so none can be asked for "{models[0]}".')
    warnings: list[str] = []
    for endpoint in endpoints:
        asked = [
            endpoint.model or model
            for model in models
            if endpoint.serves(model, is_default_model=prepared.is_default_model(model))
        ]
        warnings += _check_site(config, endpoint.profile, asked, scanned.fields_used | set(overrides))
    for warning in dict.fromkeys(warnings):
        observer.warn(warning)
    if scanned.left_out_warning:
        observer.warn(scanned.left_out_warning)
    if scanned.asks_choices:
        observer.warn(
            "With n above 1 every choice is paid for, and all but the first are only in `bulkgen show --json`. "
            "Use samples for a row each."
        )
    if scanned.prints_no_column and scanned.rows > 1:
        observer.warn("The prompt prints no column, so every row asks the same. A column is written {{ name }}.")
    for name in scanned.absent_names:
        observer.warn(f"A template prints {name}, and no row has it.")
    for name in scanned.blank_names:
        observer.warn(f"A template prints {name}, which is blank in every row.")
    for name in sorted(({*config.prompts.params, *config.prompts.forced} | set(overrides)) - set(CHAT_FIELDS)):
        if near := get_close_matches(name.lower(), CHAT_FIELDS, n=1, cutoff=0.85):
            observer.warn(f'The param "{name}" is sent as it is, and may be ignored. Did you mean "{near[0]}"?')
    if scanned.overruled:
        observer.warn(f"Flags replace the {', '.join(sorted(scanned.overruled))} that rows set for themselves.")


def _check_site(config: JobConfig, profile: Profile, models: list[str], fields: set[str]) -> Iterator[str]:
    """Gives warnings."""
    if config.costs.budget is not None and not profile.reports_cost:
        prices = Prices(config, profile)
        if model := next((model for model in models if prices.of(model) is None), None):
            raise JobError(f'A budget needs prices. Add [prices."{model}"] with input and output, or use token_budget.')
    if config.connection.prompt_cache and profile.name == "anthropic" and profile.api == "chat":
        yield 'Anthropic caches nothing over chat completions. Remove api, or set it to "messages".'
    for model in (model for model in models if profile.known_models and model not in profile.known_models):
        hint = suggest(model, profile.known_models)
        yield f'"{model}" is not a model that {profile.name} is known to have, so it may serve another. {hint}'
    if dropped := [name for name in profile.drops if name in fields]:
        yield f"{profile.name} ignores {', '.join(dropped)}."


def require_bounded_batches(plan: Plan) -> None:
    config = plan.prepared.config
    has_budget = config.costs.budget is not None or config.costs.token_budget is not None
    if (
        config.batches.batch
        and has_budget
        and "max_tokens" not in (plan.prepared.overrides or {})
        and plan.table.queues_unbounded()
    ):
        raise JobError("A batch cannot be stopped halfway, so a budget needs max_tokens. Set it under [params].")
