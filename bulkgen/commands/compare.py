"""`compare`: preview the same rows with several jobs or models, and write a page that shows them side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from bulkgen.commands.comparing.accuracy import find_differences, with_accuracy
from bulkgen.commands.comparing.gold import Gold
from bulkgen.commands.comparing.page import write_comparison_page
from bulkgen.commands.plan import open_plan
from bulkgen.commands.preview import Sample, SampledRow, preview_job
from bulkgen.commands.support.files import JobFiles, validate_page_name
from bulkgen.commands.support.sending import load_job_credentials, open_session_to_send
from bulkgen.commands.support.session import open_session_to_plan
from bulkgen.config.invocation import has_flag
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.storage import is_same_location
from bulkgen.plan.planner import Plan
from bulkgen.records import Attempt, UsageTotals
from bulkgen.results import Candidate, Comparison
from bulkgen.runtime import RunContext
from bulkgen.text import format_count

DEFAULT_PAGE = "compare.html"


def compare_jobs(
    configs: dict[str, JobConfig],
    count: int,
    page: str,
    context: RunContext,
    gold_option: str | None,
    *,
    has_pack_option: bool,
) -> Comparison:
    """Compare the jobs, which are given by name, on `count` rows, and score them if `gold_option` names a column.

    The jobs may share an output, so this opens a session for one at a time. All of them, and the name of the page, are
    checked before anything is sent.
    """
    validate_page_name(page, is_default=Path(page).name == DEFAULT_PAGE)
    configs = {name: _without_keep(config) for name, config in configs.items()}
    gold = None if gold_option is None else Gold(gold_option)
    if has_pack_option or len({_compared_config(config).costs.pack for config in configs.values()}) > 1:
        configs = {name: _with_own_answers(config) for name, config in configs.items()}
    sizes = {name: _compared_config(config).prompts.compared_pack for name, config in configs.items()}
    ids: list[str] = []
    for name, config in configs.items():
        ids = _choose_ids(name, config, ids, count, page, context, gold)
    for warning in gold.list_warnings() if gold else ():
        context.observer.warn(warning)

    samples: dict[str, Sample] = {}
    for name, config in configs.items():
        if samples and context.interrupts.count:
            break
        earlier = (samples[other].totals for other in samples if _share_budget(configs[other], config))
        context.already_spent = UsageTotals.total(earlier)
        samples[name] = _preview_candidate(config, context, ids)
    if largest := max(_find_unfilled_pack(configs[name], sample) for name, sample in samples.items()):
        context.observer.warn(
            f"A pack of {largest} cannot be filled from {format_count(len(ids), 'row')}, so the results and the "
            "projected cost are those of a smaller one."
        )

    marks = {name: gold.mark(name, [row.result for row in samples[name].rows]) if gold else {} for name in samples}
    candidates = [
        with_accuracy(_summarize_candidate(name, sample, sizes[name]), marks[name].values())
        for name, sample in samples.items()
    ]
    step = next(filter(None, (config.selected_step for config in configs.values())), None)
    differences = find_differences(candidates, marks) if gold else None
    comparison = Comparison(candidates=candidates, page=page, step=step, gold=gold_option, differences=differences)
    compared_configs = {name: _compared_config(config) for name, config in configs.items()}
    write_comparison_page(comparison, ids, samples, compared_configs, gold, marks)
    return comparison


def _compared_config(config: JobConfig) -> JobConfig:
    """Return the config of the step that is compared, or that of a job without steps."""
    return config.steps[config.selected_step] if config.selected_step else config


def _with_own_answers(config: JobConfig) -> JobConfig:
    """Return a candidate that sees only the answers that a comparison has bought at its pack size."""
    if name := config.selected_step:
        return replace(config, steps={**config.steps, name: _with_own_answers(config.steps[name])})
    return config.with_settings(compared_pack=config.costs.pack)


def _without_keep(config: JobConfig) -> JobConfig:
    """Turn off `on_change = "keep"`, under which every candidate would be shown with the published answers."""
    if config.reruns.on_change == "keep":
        config = config.with_settings(on_change="stop")
    return replace(config, steps={name: _without_keep(step) for name, step in config.steps.items()})


def _share_budget(first: JobConfig, second: JobConfig) -> bool:
    """Return whether two candidates count as one run. A budget belongs to an output, unless the command sets it."""
    is_set_by_command = any(has_flag(first.invocation, flag) for flag in ("budget", "token-budget"))
    return is_set_by_command or is_same_location(first.files.output, second.files.output)


def _choose_ids(
    name: str, config: JobConfig, chosen: list[str], count: int, page: str, context: RunContext, gold: Gold | None
) -> list[str]:
    """Return those of the chosen ids that this job can answer too. If none are chosen yet, choose `count` of them."""
    with _plan_candidate(config, page, context, is_first=not chosen) as plan:
        # Planning has found the files that the templates include.
        JobFiles.from_config(plan.prepared.config, plan.prepared.included_files).validate_destination(page)
        if chosen:
            positions = plan.table.find_positions(chosen)
        elif gold:
            positions = gold.choose_positions(plan, count)
        else:
            positions = plan.table.sample_positions(count, with_failed=True)
        if not positions:
            problem = (
                "none of the first job's rows. The jobs must use the same row ids" if chosen else "no row to answer"
            )
            raise JobError(f"{name} has {problem}.")
        if gold:
            positions = gold.add_candidate(name, plan, positions)
        return [plan.staging.row_at(position).scanned.id for position in positions]


@contextmanager
def _plan_candidate(config: JobConfig, page: str, context: RunContext, *, is_first: bool) -> Iterator[Plan]:
    """Check a candidate and yield its plan. The warnings are left to its preview, so that they appear only once."""
    if config.steps:
        from bulkgen.commands.steps.compare import plan_compared_step  # Only a job with steps loads this.

        with plan_compared_step(config, page, context, is_first=is_first) as plan:
            yield plan
        return
    load_job_credentials(config)
    with (
        open_session_to_plan(config, context) as session,
        open_plan(session, config, render_all=is_first, warn=False) as plan,
    ):
        yield plan


def _preview_candidate(config: JobConfig, context: RunContext, ids: list[str]) -> Sample:
    if config.steps:
        from bulkgen.commands.steps.compare import preview_compared_step  # Only a job with steps loads this.

        return preview_compared_step(config, context, ids)
    with open_session_to_send(config, context, "preview") as (session, credentials):
        return preview_job(session, config, credentials, ids)


def _find_unfilled_pack(config: JobConfig, sample: Sample) -> int:
    """Return a candidate's pack size if it has too few rows for that, and no run has answered them in packs. Else 0."""
    size = _compared_config(config).costs.pack
    largest_sent = max((attempt.pack_size for row in sample.rows for attempt in row.attempts), default=0)
    return size if 0 < largest_sent <= len(sample.rows) < size else 0


def _summarize_candidate(name: str, sample: Sample, compared_pack: int) -> Candidate:
    finished = [row for row in sample.rows if row.result.status != "pending"]
    attempted = [row for row in finished if row.attempts]
    ok = sum(row.result.status == "ok" for row in finished)
    representative = _find_representative_rows(attempted)
    latencies_s = [sum(attempt.latency_ms or 0 for attempt in row.attempts) / 1000 for row in representative]
    totals = UsageTotals()
    for attempt in _distinct_attempts(attempted):
        totals.record(attempt)

    return Candidate(
        name=name,
        pack=compared_pack or None,
        ok=ok,
        failed=len(finished) - ok,
        pending=len(sample.rows) - len(finished),
        escalated=sum(row.result.escalated for row in finished),
        prompt_tokens=totals.prompt_tokens,
        completion_tokens=totals.completion_tokens,
        latency_s=median(latencies_s) if latencies_s else None,
        cost_usd=totals.cost_usd,
        unpriced_requests=totals.unpriced,
        projected_cost_usd=_project_cost(representative, sample),
        projected_rows=sample.total_rows,
        requests=sample.result.requests,
        stopped=sample.result.stopped,
        stop_message=sample.result.stop_message,
    )


def _find_representative_rows(rows: list[SampledRow]) -> list[SampledRow]:
    """Return the rows that show what a row costs: those that ended with a reply which the provider billed.

    A row that was lost to an error has paid for only a part of its answer, or for none of it.
    """
    billed = [row for row in rows if any(attempt.was_billed for attempt in row.attempts)]
    complete = [
        row
        for row in billed
        if row.result.status == "ok" or (row.attempts[-1].was_billed and row.attempts[-1].finish_reason)
    ]
    return complete or billed


def _project_cost(rows: list[SampledRow], sample: Sample) -> float | None:
    """Return what the whole job would cost if its rows were like these, or None if none of them has a price."""
    priced = [row for row in rows if any(attempt.usage.cost_usd is not None for attempt in row.attempts)]
    if not priced:
        return None
    cost_usd = sum(
        (attempt.usage.cost_usd or 0) * (1 if attempt.batch_id else sample.price_factor)
        for attempt in _distinct_attempts(priced)
    )
    distinct_requests = len({row.attempts[0].number for row in priced})
    return cost_usd / distinct_requests * sample.total_requests


def _distinct_attempts(rows: list[SampledRow]) -> list[Attempt]:
    """Return the attempts of these rows. Rows can share a request, and then its attempts are listed only once."""
    return list({attempt.number: attempt for row in rows for attempt in row.attempts}.values())
