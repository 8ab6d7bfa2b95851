"""`compare`: preview the same rows with several jobs or models, and write a page that shows them side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from bulkgen.commands.files import JobFiles, validate_page_name
from bulkgen.commands.plan import open_plan
from bulkgen.commands.preview import Sample, SampledRow, preview_job
from bulkgen.commands.sending import load_job_credentials, open_session_to_send
from bulkgen.commands.session import open_session_to_plan
from bulkgen.config.invocation import has_flag
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.storage import is_same_location
from bulkgen.output.pages.cards import Card, Panel, build_panel, compress_cards, format_inputs, truncate
from bulkgen.output.pages.layout import write_page
from bulkgen.plan.planner import Plan
from bulkgen.records import Attempt, UsageTotals
from bulkgen.results import Candidate, Comparison, PreviewRow
from bulkgen.runtime import RunContext
from bulkgen.text import format_count, to_json_text

DEFAULT_PAGE = "compare.html"


def compare_jobs(configs: dict[str, JobConfig], count: int, page: str, context: RunContext) -> Comparison:
    """Compare the jobs, which are given by name, on `count` rows.

    The jobs may share an output, so this opens a session for one at a time. All of them, and the name of the page, are
    checked before anything is sent.
    """
    validate_page_name(page, is_default=Path(page).name == DEFAULT_PAGE)
    ids: list[str] = []
    for name, config in configs.items():
        ids = _choose_ids(name, config, ids, count, page, context)

    samples: dict[str, Sample] = {}
    for name, config in configs.items():
        if samples and context.interrupts.count:
            break
        earlier = (samples[other].totals for other in samples if _share_budget(configs[other], config))
        context.already_spent = UsageTotals.total(earlier)
        samples[name] = _preview_candidate(config, context, ids)

    candidates = [_summarize_candidate(name, sample) for name, sample in samples.items()]
    cards = compress_cards(_build_cards(ids, samples))
    step = next(filter(None, (config.selected_step for config in configs.values())), None)
    write_page(page, "compare.html", [cards], candidates=candidates, row_count=len(ids), step=step)
    return Comparison(candidates=candidates, page=page, step=step)


def _share_budget(first: JobConfig, second: JobConfig) -> bool:
    """Return whether two candidates count as one run. A budget belongs to an output, unless the command sets it."""
    is_set_by_command = any(has_flag(first.invocation, flag) for flag in ("budget", "token-budget"))
    return is_set_by_command or is_same_location(first.files.output, second.files.output)


def _choose_ids(
    name: str, config: JobConfig, chosen: list[str], count: int, page: str, context: RunContext
) -> list[str]:
    """Return those of the chosen ids that this job can answer too. If none are chosen yet, choose `count` of them."""
    with _plan_candidate(config, page, context, is_first=not chosen) as plan:
        # Planning has found the files that the templates include.
        JobFiles.from_config(plan.prepared.config, plan.prepared.included_files).validate_destination(page)
        positions = (
            plan.table.find_positions(chosen) if chosen else plan.table.sample_positions(count, with_failed=True)
        )
        if not positions:
            problem = "none of the first job's rows. They need the same ids" if chosen else "no row to answer"
            raise JobError(f"{name} has {problem}.")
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


def _summarize_candidate(name: str, sample: Sample) -> Candidate:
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
        ok=ok,
        failed=len(finished) - ok,
        pending=len(sample.rows) - len(finished),
        prompt_tokens=totals.prompt_tokens,
        completion_tokens=totals.completion_tokens,
        latency_s=median(latencies_s) if latencies_s else None,
        cost_usd=totals.cost_usd,
        unpriced_requests=totals.unpriced,
        projected_cost_usd=_project_cost(representative, sample),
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


def _build_cards(ids: list[str], samples: dict[str, Sample]) -> list[Card]:
    """Return a card for each row, with a panel for each candidate."""
    rows_by_candidate = {name: {row.result.id: row for row in sample.rows} for name, sample in samples.items()}
    cards = []
    for position, row_id in enumerate(ids):
        missing = SampledRow(PreviewRow(id=row_id, status="pending"), {}, [])
        rows = {name: rows_by_id.get(row_id, missing) for name, rows_by_id in rows_by_candidate.items()}
        inputs = {column: value for row in rows.values() for column, value in row.inputs.items()}
        panels = [_build_candidate_panel(name, row) for name, row in rows.items()]
        tags = ["failed"] if any(row.result.status == "failed" for row in rows.values()) else []
        cards.append(Card(position, row_id, format_inputs(inputs), panels, tags))
    return cards


def _build_candidate_panel(name: str, row: SampledRow) -> Panel:
    result = row.result
    if result.status != "ok":
        return Panel(name, error=truncate(result.error or "Not answered"))
    panel = build_panel(name, result.content or to_json_text(result.tool_calls), has_fields=result.fields is not None)
    tokens = sum(attempt.usage.completion_tokens or 0 for attempt in row.attempts)
    panel.note = f"{format_count(tokens, 'token')} out, {format_count(len(row.attempts), 'request')}"
    if result.judge_reason:
        panel.note += f". Judge: {result.judge_reason}"
    return panel
