"""`plan`: what a run would send and cost."""

from dataclasses import dataclass

from bulkgen.commands.session import Session, planning
from bulkgen.commands.surveyed import checked_plan
from bulkgen.config.settings import JobConfig
from bulkgen.plan.estimate import estimate, first_request
from bulkgen.plan.guard import check_guard
from bulkgen.plan.planner import Plan
from bulkgen.plan.preflight import require_bounded_batches
from bulkgen.providers.endpoints import profile_for
from bulkgen.providers.profiles import Profile
from bulkgen.records import Json
from bulkgen.runtime import Observer, never_cancelled
from bulkgen.state.dedupe import repeats_among_queued


@dataclass
class PlanResult:
    rows: int
    new: int
    changed: int
    unchanged: int
    failed: int
    skipped: int
    invalid: int
    removed: int
    to_send: int
    # Of the rows that want an answer, those that `dedupe` saves, or would.
    repeats: int
    dedupe: bool
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    seconds: float | None
    basis: str
    batch_saving_usd: float | None
    in_batches: int
    # Why `run` would refuse, if it would.
    guard: str | None
    first_problem: str | None
    first_request: Json | None


def plan_job(config: JobConfig, observer: Observer) -> PlanResult:
    profile = profile_for(config)
    with (
        planning(config, observer) as session,
        checked_plan(config, session.journal, never_cancelled, observer, renders_all=False) as plan,
    ):
        require_bounded_batches(plan)
        return _plan_of(plan, session, profile)


def _plan_of(plan: Plan, session: Session, profile: Profile) -> PlanResult:
    counts, first = plan.counts, first_request(plan)
    return PlanResult(
        rows=plan.input_summary.rows,
        new=counts.kinds["new"],
        changed=counts.kinds["changed"],
        unchanged=counts.kinds["unchanged"],
        failed=counts.kinds["failed"],
        skipped=counts.kinds["skipped"],
        invalid=counts.kinds["invalid"],
        removed=counts.removed,
        to_send=counts.to_send,
        in_batches=counts.in_batches,
        repeats=counts.repeats if plan.prepared.config.costs.dedupe else repeats_among_queued(session.journal),
        dedupe=plan.prepared.config.costs.dedupe,
        **estimate(plan, session.journal)._asdict(),
        guard=check_guard(plan, session.journal, session.output_path),
        first_problem=plan.staging.first_problem(),
        first_request=plan.prepared.body_of(first, [], profile) if first else None,
    )
