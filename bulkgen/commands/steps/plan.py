"""`plan` for a job with steps.

Each step is planned against the texts that the run would have published by then. A step is planned again in two cases:
against the outputs as they are, which is what the guard examines, and as if an editor had approved every draft.
"""

from dataclasses import replace
from pathlib import Path

from bulkgen.commands.plan import describe_plan
from bulkgen.commands.steps.support.budget import total_budget_use
from bulkgen.commands.steps.support.lookahead import (
    Lookahead,
    add_sentences,
    describe_placeholders,
    describe_unknown_rows,
    total_projections,
)
from bulkgen.commands.steps.support.renames import check_for_renames
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.stops import refusal_stops_job
from bulkgen.config.steps import name_step
from bulkgen.io.sources import fetch_input
from bulkgen.plan.estimate import estimate
from bulkgen.plan.fingerprint import digest_input
from bulkgen.plan.forecast import CurrentResults, ExpectedResults
from bulkgen.plan.guard import find_refusal
from bulkgen.plan.input_age import describe_old_input
from bulkgen.plan.placeholders import shorten_placeholders
from bulkgen.plan.planner import Plan
from bulkgen.records import AWAITS_STEP, UsageTotals
from bulkgen.results import PlanResult, Projection
from bulkgen.send.budget import Budget
from bulkgen.state.database import open_temporary
from bulkgen.state.journal import Journal
from bulkgen.text import format_count, format_usd

PERIOD_NAMES = {"run": "a run", "day": "today", "month": "this month"}


def plan_steps(sessions: StepSessions) -> PlanResult:
    """Return what a run would send and cost in each step that the command covers, and in all of them."""
    assert sessions.config
    files = sessions.config.files
    with (
        fetch_input(files.input, files.rows, sessions.context.interrupts.raise_if_interrupted) as input_path,
        open_temporary() as scratch,
    ):
        return _compare_with_budget(StepsPlanner(sessions, input_path, scratch).plan(), sessions)


class StepsPlanner:
    """Plans the steps in order, and adds up the results."""

    def __init__(self, sessions: StepSessions, input_path: Path, scratch: Journal) -> None:
        assert sessions.config
        self._sessions = sessions
        self._config = sessions.config
        self._input_path = input_path
        self._lookahead = Lookahead(sessions, input_path, scratch)
        self._after_run = ExpectedResults(self._lookahead.paths, with_drafts=False)
        self._after_review = ExpectedResults(self._lookahead.paths, with_drafts=True)
        # These steps will have other texts once an editor has approved their drafts, or those of an earlier step.
        self._held_steps: set[str] = set()

    def plan(self) -> PlanResult:
        results = {name: self._plan_step(name) for name in self._lookahead.names}
        steps = {name: results[name] for name in self._sessions.selected}
        refusals = [name_step(name, result.guard) for name, result in results.items() if result.guard]
        if too_old := describe_old_input(self._config.files, self._input_path, self._sessions.context):
            refusals.insert(0, too_old)
        if renamed := check_for_renames(self._sessions, self._config):
            refusals.insert(0, renamed)
        total = replace(_add_up(steps), guard=" ".join(refusals) or None)
        if self._config.selected_step:
            return total
        kinds = self._after_run.forecasts[self._lookahead.names[-1]].joined_kinds
        return replace(
            total,
            new=kinds["new"],
            changed=kinds["changed"],
            unchanged=kinds["unchanged"],
            failed=kinds["failed"],
            skipped=kinds["skipped"],
            invalid=kinds["invalid"],
        )

    def _plan_step(self, name: str) -> PlanResult:
        expected = self._after_run
        with self._lookahead.open(name, expected) as plan:
            needed = plan.needed_steps
            has_new_texts = any(expected.forecasts[other].has_changes for other in needed)
            # The guard can refuse only what has answers or drafts.
            needs_own_plan = has_new_texts and bool(plan.counts.answered_before or plan.counts.drafts)
            result = self._describe(name, plan, None if needs_own_plan else self._find_refusal(name, plan))
            forecast = self._lookahead.add_forecast(name, plan, expected)
        if needs_own_plan:
            with self._lookahead.open(name, CurrentResults(expected)) as plan:
                result = replace(result, guard=self._find_refusal(name, plan))

        if self._may_gain_rows(name, needed):
            self._held_steps.add(name)
            return replace(result, after_review=self._project_after_review(name, result))
        self._after_review.forecasts[name] = forecast
        if forecast.has_drafts:
            self._held_steps.add(name)
        return result

    def _may_gain_rows(self, name: str, needed: list[str]) -> bool:
        """Return whether a step needs a step that waits for an editor, or is multiplied by the lists of one."""
        return any(other in needed or self._config.steps[other].reading.each for other in self._held_steps)

    def _describe(self, name: str, plan: Plan, guard: str | None) -> PlanResult:
        result = describe_plan(plan, self._sessions.steps[name].journal, guard)
        notes = describe_unknown_rows(plan, self._after_run)
        if waiting := plan.staging.count_excluded(AWAITS_STEP) - plan.read_notes.estimates.unrendered_rows:
            needed = " or ".join(plan.needed_steps)
            notes.append(f"This run skips {format_count(waiting, 'row')} with no published text from {needed}.")
        estimated = describe_placeholders(plan, self._after_run) if result.to_send else []
        return replace(
            result,
            basis=" ".join([result.basis, *estimated]),
            first_request=shorten_placeholders(result.first_request),
            notes=notes,
        )

    def _find_refusal(self, name: str, plan: Plan) -> str | None:
        """Return why the guard would stop the run at this step."""
        session = self._sessions.steps[name]
        refusal = find_refusal(plan, session.journal, session.output_path)
        if refusal and refusal_stops_job(self._sessions, name, self._sessions.selected, digest_input(self._input_path)):
            return refusal
        return None

    def _project_after_review(self, name: str, this_run: PlanResult) -> Projection | None:
        """Return what a step would send beyond this run's rows, if every draft were approved."""
        approved = self._after_review
        with self._lookahead.open(name, approved) as plan:
            rows = max(0, plan.counts.to_send - this_run.to_send)
            expected = estimate(plan, self._sessions.steps[name].journal, rows)
            sentences = [*describe_placeholders(plan, approved), *describe_unknown_rows(plan, approved)]
            if name != self._lookahead.names[-1]:
                self._lookahead.add_forecast(name, plan, approved)
        return add_sentences(expected.to_projection(rows), sentences) if rows else None


def _add_up(steps: dict[str, PlanResult]) -> PlanResult:
    """Return the last step's counts of rows, with the totals of all steps."""
    results = list(steps.values())
    total = total_projections({name: _to_projection(step) for name, step in steps.items()})
    later = {name: step.after_review for name, step in steps.items() if step.after_review}
    problems = (name_step(name, step.first_problem) for name, step in steps.items() if step.first_problem)
    return replace(
        results[-1],
        **vars(total),
        to_judge=sum(step.to_judge for step in results),
        repeats=sum(step.repeats for step in results),
        dedupe=any(step.dedupe for step in results),
        batch_saving_usd=sum(step.batch_saving_usd or 0.0 for step in results) or None,
        # Each step has its own pack size.
        pack_saving=results[0].pack_saving if len(results) == 1 else None,
        in_batches=sum(step.in_batches for step in results),
        first_problem=next(problems, None),
        first_request=next((step.first_request for step in results if step.first_request), None),
        notes=[name_step(name, note) for name, step in steps.items() for note in step.notes],
        after_review=total_projections(later) if later else None,
        steps=steps,
    )


def _to_projection(plan: PlanResult) -> Projection:
    return Projection(
        to_send=plan.to_send,
        requests=plan.requests,
        prompt_tokens=plan.prompt_tokens,
        completion_tokens=plan.completion_tokens,
        cost_usd=plan.cost_usd,
        seconds=plan.seconds,
        basis=plan.basis,
    )


def _compare_with_budget(plan: PlanResult, sessions: StepSessions) -> PlanResult:
    """Add to the plan whether its total fits in what all the steps have left of the budget."""
    assert sessions.config
    costs = sessions.config.costs
    if not plan.to_send or (costs.budget is None and costs.token_budget is None):
        return plan
    used_usd, used_tokens = _find_used_budget(sessions)
    amounts = []
    outcomes: list[bool | None] = []
    if costs.budget is not None:
        left_usd = max(0.0, costs.budget - used_usd)
        amounts.append(f"{format_usd(left_usd)} of {format_usd(costs.budget)}" if used_usd else format_usd(left_usd))
        outcomes.append(None if plan.cost_usd is None else plan.cost_usd <= left_usd)
    if costs.token_budget is not None:
        left_tokens = max(0, costs.token_budget - used_tokens)
        amounts.append(f"{left_tokens:,}{f' of {costs.token_budget:,}' if used_tokens else ''} tokens")
        outcomes.append(plan.prompt_tokens + plan.completion_tokens <= left_tokens)

    fits = False if False in outcomes else (None if None in outcomes else True)
    verdict = {
        True: "The estimate fits in that budget.",
        False: "The estimate is above that budget, so the run may stop early. Earlier steps use the budget first.",
        None: "The cost is unknown, so it cannot be compared with the budget.",
    }[fits]
    available = f"All steps share {' and '.join(amounts)} for {PERIOD_NAMES[costs.budget_per]}."
    return replace(plan, budget=f"{available} {verdict}", fits_budget=fits)


def _find_used_budget(sessions: StepSessions) -> tuple[float, int]:
    """Return the dollars and tokens that the steps have spent in the budget's period, or hold for open batches."""
    assert sessions.config
    costs = sessions.config.costs
    now = sessions.context.clock.wall()
    used = total_budget_use(sessions)
    usd, tokens = Budget(costs, used.spent, UsageTotals(), now).spent(now)
    return usd + used.reserved_usd, tokens + used.reserved_tokens
