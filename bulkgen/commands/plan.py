"""`plan`: what a run would send and cost."""

from dataclasses import dataclass

from bulkgen.commands.session import Session, planning
from bulkgen.commands.surveyed import surveyed
from bulkgen.events import Observer
from bulkgen.job.settings import Job
from bulkgen.journal.sharing import repeats_among_queued
from bulkgen.plan.estimate import estimate, first_request
from bulkgen.plan.guard import objection
from bulkgen.plan.preflight import require_bounded_batches
from bulkgen.plan.survey import Survey
from bulkgen.providers import Profile
from bulkgen.sites import profile_for
from bulkgen.storage.background import keep_waiting
from bulkgen.text import Json


@dataclass
class Plan:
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


def plan(job: Job, observer: Observer) -> Plan:
    profile = profile_for(job)
    with (
        planning(job, observer) as session,
        surveyed(job, session.journal, keep_waiting, observer, renders_all=False) as survey,
    ):
        require_bounded_batches(survey)
        return _plan_of(survey, session, profile)


def _plan_of(survey: Survey, session: Session, profile: Profile) -> Plan:
    counts, first = survey.counts, first_request(survey)
    return Plan(
        rows=survey.scanned.rows,
        new=counts.kinds["new"],
        changed=counts.kinds["changed"],
        unchanged=counts.kinds["unchanged"],
        failed=counts.kinds["failed"],
        skipped=counts.kinds["skipped"],
        invalid=counts.kinds["invalid"],
        removed=counts.removed,
        to_send=counts.to_send,
        in_batches=counts.in_batches,
        repeats=counts.repeats if survey.brief.job.dedupe else repeats_among_queued(session.journal),
        dedupe=survey.brief.job.dedupe,
        **estimate(survey, session.journal)._asdict(),
        guard=objection(survey, session.journal, session.published),
        first_problem=survey.spool.first_problem(),
        first_request=survey.brief.body_of(first, [], profile) if first else None,
    )
