"""The one function that turns a row's facts and today's rules into its action and what it shows.

Plan, guard, run, status, publish and prune all call it, so they cannot disagree. It reads no file and no clock.
"""

from collections.abc import Iterator

from msgspec import Struct

from bulkgen.facts.row import ANSWER, GAVE_UP, PASSED, SKIPPED, Facts, Link, Outcome, Verdict
from bulkgen.facts.rules import Rules
from bulkgen.wire.finishes import TRUNCATED


class Content(Struct, gc=False):
    """The answer that a row shows."""

    link: Link
    outcome: Outcome
    # In place of the attempt's own text, if not empty.
    text: str = ""


class Failure(Struct, gc=False):
    code: str
    message: str
    # What it stands by. A failure with none is tried again by the next run.
    rules: str = ""


class Decision(Struct, gc=False):
    status: str
    content: Content | None = None
    stale: bool = False
    # Whether `run` owes the row a request.
    send: bool = False
    failure: Failure | None = None
    # A reply that is paid for, from which the row's conversation can go on.
    resume: int = 0
    # That reply had no repairs left under earlier rules, or needed none.
    repairs_afresh: bool = False


def decide(row: Facts, rules: Rules) -> Decision:
    """The first that applies: set aside, answered, kept, failed, pending."""
    entry, own, content = row.entry, row.own, _content(row, rules)
    stale = content is not None and content.link is not own
    if entry.set_aside == SKIPPED:
        return Decision("skipped", content, stale)
    if entry.set_aside:
        return Decision("failed", content, content is not None, failure=Failure(entry.set_aside, entry.problem))
    if content and (not stale or content.link.hash in entry.kept_hashes):
        return Decision("ok", content, stale)
    decision = Decision("pending", content, stale, send=True)
    if own and (own.outcomes or own.verdicts):
        _go_on_from(own, decision, rules, entry.max_tokens)
    return decision


def candidates(row: Facts, rules: Rules) -> Iterator[tuple[Link, Outcome]]:
    """The replies that the row could show, best first, whatever verdicts now say of them.

    Its own request's come first, unless it is set aside: then it keeps what it had. Another request's reply can only
    stand in if it once was an answer.
    """
    own = None if row.entry.set_aside else row.own
    links = row.links if own is None or own is row.links[0] else sorted(row.links, key=lambda link: link is not own)
    for link in links:
        for outcome in reversed(link.outcomes):
            counts = outcome.offers == ANSWER and outcome.preview_run <= link.run and rules.allow(outcome)
            if counts and (link is own or link.ever_passed(outcome)):
                yield link, outcome


def billed_link(row: Facts, decision: Decision) -> Link | None:
    """The request whose attempts the row reports: its own, unless it keeps an earlier job's answer."""
    return decision.content.link if decision.content and decision.status == "ok" else row.own


def _content(row: Facts, rules: Rules) -> Content | None:
    for link, outcome in candidates(row, rules) if row.links else ():
        if link.passes(outcome):
            return Content(link, outcome, row.tidied_text(outcome.attempt) if link.verdicts else "")
    return None


def _go_on_from(own: Link, decision: Decision, rules: Rules, max_tokens: int) -> None:
    """For a request with no usable answer: whether it has failed, whether that stands, and where it had got to."""
    replies = [outcome for outcome in own.counted_outcomes() if outcome.offers]
    latest = replies[-1] if replies else None
    gave_up = _last_giving_up(own, replies)
    went_on = bool(gave_up and latest and latest.attempt > gave_up.attempt)
    if latest and latest.cut_off and rules.allow_truncated is False and (went_on or not gave_up):
        decision.failure = Failure(TRUNCATED.code, TRUNCATED.message, rules.behind(TRUNCATED.code, latest.max_tokens))
    elif gave_up:
        # A retry that was stopped halfway is still owed, so the failure that it set out from no longer stands.
        decision.failure = Failure(gave_up.code, gave_up.message, "" if went_on else gave_up.rules)
    if failure := decision.failure:
        decision.status = "failed"
        decision.send = failure.rules != rules.behind(failure.code, max_tokens)
    if turn := next((reply for reply in reversed(replies) if rules.allow(reply)), None):
        ran_out = bool(gave_up and gave_up.code == "invalid_output" and not went_on)
        decision.resume = turn.attempt
        decision.repairs_afresh = ran_out or (turn.offers == ANSWER and own.ever_passed(turn))


def _last_giving_up(own: Link, replies: list[Outcome]) -> Verdict | None:
    """None if the request has had a good answer since."""
    for verdict in reversed(own.counted_verdicts()):
        if verdict.says == PASSED:
            return None
        if verdict.says == GAVE_UP:
            later = (reply for reply in replies if reply.attempt > verdict.attempt and reply.offers == ANSWER)
            return verdict if all(reply.needs_verdict or reply.disallowed for reply in later) else None
    return None
