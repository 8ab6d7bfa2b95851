"""`plan`: say what a run would send and cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bulkgen.commands.support.session import Session
from bulkgen.config.settings import JobConfig
from bulkgen.plan.estimate import estimate, request_at, suggest_pack
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.guard import find_refusal
from bulkgen.plan.input_age import describe_old_input
from bulkgen.plan.planner import Plan, build_plan
from bulkgen.plan.preflight import check_job, require_bounded_batches
from bulkgen.plan.prepare import prepare_job
from bulkgen.providers.endpoints import primary_profile
from bulkgen.results import PlanResult
from bulkgen.runtime import Observer
from bulkgen.state.dedupe import count_queued_duplicates
from bulkgen.state.journal import Journal

if TYPE_CHECKING:
    from bulkgen.plan.earlier_steps import EarlierResults


def plan_job(session: Session, config: JobConfig) -> PlanResult:
    """Plan a run without committing the plan, and return its counts and estimates."""
    with open_plan(session, config, render_all=False) as plan:
        refusal = describe_old_input(config.files, plan.prepared.input_path, session.context)
        refusal = refusal or find_refusal(plan, session.journal, session.output_path)
        return describe_plan(plan, session.journal, refusal)


def describe_plan(plan: Plan, journal: Journal, guard: str | None) -> PlanResult:
    """Return a plan's counts and estimates. `guard` is the reason why a run would be refused, if it would."""
    config = plan.prepared.config
    profile = primary_profile(config)
    require_bounded_batches(plan)
    counts = plan.counts
    request = request_at(plan, plan.table.first_queued_for_answer())
    repeats = counts.deduplicated if config.costs.dedupe else count_queued_duplicates(journal)
    expected = estimate(plan, journal)
    first_pack = expected.packs.build_first_body(request) if request and expected.packs else None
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
        to_judge=counts.to_judge,
        repeats=repeats,
        dedupe=config.costs.dedupe,
        requests=expected.requests,
        prompt_tokens=expected.prompt_tokens,
        completion_tokens=expected.completion_tokens,
        cost_usd=expected.cost_usd,
        seconds=expected.seconds,
        basis=expected.basis,
        batch_saving_usd=expected.batch_saving_usd,
        pack_saving=suggest_pack(plan, journal, expected),
        in_batches=counts.in_batches,
        guard=guard,
        first_problem=plan.staging.first_problem(),
        first_request=first_pack or (plan.prepared.build_body(request, [], profile) if request else None),
    )


@contextmanager
def open_plan(
    session: Session,
    config: JobConfig,
    *,
    render_all: bool,
    warn: bool = True,
    input_path: Path | None = None,
    earlier: "EarlierResults | None" = None,
) -> Iterator[Plan]:
    """Build and check a plan, for a command that looks at the rows without running them all.

    `render_all` renders the clean rows too. `warn` reports likely mistakes in the job to the observer. A job with
    steps passes `input_path` and `earlier`, as for `prepare_job`.
    """
    journal = session.journal
    check_cancelled = session.context.interrupts.raise_if_interrupted
    with (
        journal.temporary_tables(),
        prepare_job(config, journal, check_cancelled, input_path=input_path, earlier=earlier) as prepared,
    ):
        fingerprint = Fingerprint(prepared, journal.state())
        with build_plan(prepared, fingerprint, journal, check_cancelled, render_all=render_all) as plan:
            check_job(prepared, plan.input_summary, session.context.observer if warn else Observer())
            if warn and plan.counts.when_error:
                session.context.observer.warn(plan.counts.when_error)
            yield plan
