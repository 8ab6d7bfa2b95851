"""`plan`: what a run would send and cost."""

from dataclasses import dataclass

from bulkgen.commands.session import planning
from bulkgen.events import Interrupts, Observer
from bulkgen.job.settings import Job
from bulkgen.plan.estimate import estimate, first_request
from bulkgen.plan.guard import objection
from bulkgen.plan.preflight import check_job
from bulkgen.plan.survey import surveying
from bulkgen.providers import profile_for
from bulkgen.text import Json
from bulkgen.wire.chat import wire_body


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
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    seconds: float | None
    basis: str
    # Why `run` would refuse, if it would.
    guard: str | None
    first_problem: str | None
    first_request: Json | None


def plan(job: Job, observer: Observer) -> Plan:
    profile = profile_for(job)
    with planning(job) as session, surveying(job, session.journal, Interrupts()) as survey:
        check_job(survey, profile, observer, {})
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
            **estimate(survey, session.journal)._asdict(),
            guard=objection(survey, session),
            first_problem=survey.spool.first_problem(),
            first_request=wire_body(first, [], profile, survey.kit.answer_format(profile)) if first else None,
        )
