"""What is looked at before any request is sent."""

from collections.abc import Iterator
from difflib import get_close_matches

from bulkgen.errors import JobError, suggest
from bulkgen.events import Observer
from bulkgen.facts.scanned import Scanned
from bulkgen.job.chat_fields import CHAT_FIELDS
from bulkgen.job.settings import Job
from bulkgen.money.prices import Prices
from bulkgen.plan.brief import Brief
from bulkgen.plan.survey import Survey
from bulkgen.providers import Profile, require_batches
from bulkgen.sites import sites_of


def check_job(brief: Brief, scanned: Scanned, observer: Observer) -> None:
    job, overrides, sites = brief.job, brief.overrides or {}, sites_of(brief.job)
    models = sorted({overrides["model"]} if "model" in overrides else scanned.models)
    if job.batch and not brief.cancel:
        require_batches(sites[0].profile)
    if (
        not any(site.takes(model, is_the_job_s=brief.is_own_model(model)) for site in sites for model in models)
        and models
    ):
        raise JobError(f'Every endpoint names a model of its own, so none can be asked for "{models[0]}".')
    warnings: list[str] = []
    for site in sites:
        asked = [site.model or model for model in models if site.takes(model, is_the_job_s=brief.is_own_model(model))]
        warnings += _check_site(job, site.profile, asked, scanned.fields_used | set(overrides))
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
    for name in sorted(({*job.params, *job.forced} | set(overrides)) - set(CHAT_FIELDS)):
        if near := get_close_matches(name.lower(), CHAT_FIELDS, n=1, cutoff=0.85):
            observer.warn(f'The param "{name}" is sent as it is, and may be ignored. Did you mean "{near[0]}"?')
    if scanned.overruled:
        observer.warn(f"Flags replace the {', '.join(sorted(scanned.overruled))} that rows set for themselves.")


def _check_site(job: Job, profile: Profile, models: list[str], fields: set[str]) -> Iterator[str]:
    """Gives warnings."""
    if job.budget is not None and not profile.reports_cost:
        prices = Prices(job, profile)
        if model := next((model for model in models if prices.of(model) is None), None):
            raise JobError(f'A budget needs prices. Add [prices."{model}"] with input and output, or use token_budget.')
    if job.prompt_cache and profile.name == "anthropic" and profile.api == "chat":
        yield 'Anthropic caches nothing over chat completions. Remove api, or set it to "messages".'
    for model in (model for model in models if profile.known_models and model not in profile.known_models):
        hint = suggest(model, profile.known_models)
        yield f'"{model}" is not a model that {profile.name} is known to have, so it may serve another. {hint}'
    if dropped := [name for name in profile.drops if name in fields]:
        yield f"{profile.name} ignores {', '.join(dropped)}."


def require_bounded_batches(survey: Survey) -> None:
    job = survey.brief.job
    has_budget = job.budget is not None or job.token_budget is not None
    if (
        job.batch
        and has_budget
        and "max_tokens" not in (survey.brief.overrides or {})
        and survey.steps.queues_unbounded()
    ):
        raise JobError("A batch cannot be stopped halfway, so a budget needs max_tokens. Set it under [params].")
