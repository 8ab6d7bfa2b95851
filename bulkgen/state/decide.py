"""The one function that turns a row's facts and today's rules into its action and what it shows.

Plan, guard, run, status, publish and prune all call it, so they cannot disagree. It reads no file and no clock.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec import Struct

from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import (
    ANSWER,
    APPROVED,
    EDIT,
    GAVE_UP,
    PASSED,
    REJECTED,
    REQUIRED,
    SKIPPED,
    UNDONE,
    VETOED,
    AttemptSummary,
    Rules,
    Verdict,
)
from bulkgen.state.history import (
    RequestLink,
    RowHistory,
    is_approved,
    is_freshly_undone,
    is_reviewed,
    is_withdrawn,
    last_withdrawn,
    latest_veto,
    standing_edit,
    word_on,
)


class Content(Struct, gc=False):
    """The answer that a row shows."""

    link: RequestLink
    summary: AttemptSummary
    # In place of the attempt's own text, if not empty.
    text: str = ""


class Failure(Struct, gc=False):
    code: str
    message: str
    # The rules that gave it, as `Rules.behind` spells them. A failure with none is tried again by the next run.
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
    # A text that waits for an editor, in place of being the content.
    held: Content | None = None
    # An editor's text stands, so nothing is bought for the row.
    is_edited: bool = False
    # A rejection that no answer has followed yet.
    veto: Verdict | None = None
    # An undo took its answer, and no run has had consent to buy another.
    is_undone: bool = False

    @property
    def answer(self) -> Content | None:
        """Its present text, published or not."""
        return self.held or self.content

    @property
    def is_answered(self) -> bool:
        return self.status in ("ok", "waiting")

    @property
    def is_final(self) -> bool:
        """Nothing more can come of it until its input, its rules or an editor's word changes."""
        return self.status in ("ok", "skipped")

    @property
    def shows_the_model_s_answer(self) -> bool:
        return self.status == "ok" and not self.is_edited


def decide(row: RowHistory, rules: Rules) -> Decision:
    """The first that applies: set aside, edited, answered, kept, failed, pending. Then review may hold a text back."""
    if not row.links:
        return _by_requests(row, rules, None)
    answer = first_passing(row, candidates(row, rules))
    decision = _by_people(row, rules, answer) if is_reviewed(row) else _by_requests(row, rules, answer)
    if rules.review == REQUIRED and answer and not is_approved(answer.link, answer.summary):
        decision.held, decision.content = decision.held or answer, last_approved(row, rules)
        decision.stale = decision.content is not None
        if decision.status == "ok":
            decision.status = "waiting"
    return decision


def candidates(row: RowHistory, rules: Rules) -> Iterator[tuple[RequestLink, AttemptSummary]]:
    """The texts that the row could show, best first, whatever the schema and the check now say of them."""
    if not is_reviewed(row):
        return _offered(row, rules)
    edit = standing_edit(row)
    others = (each for each in _offered(row, rules) if each != edit and not is_withdrawn(row, *each))
    return chain([edit] if edit else [], others)


def last_approved(row: RowHistory, rules: Rules, besides: Content | None = None) -> Content | None:
    approved = (each for each in candidates(row, rules) if is_approved(*each))
    return first_passing(row, (each for each in approved if not (besides and each[1] is besides.summary)))


def text_to_review(decision: Decision) -> Content | None:
    """A draft for a request that has since changed is not worth an editor's time."""
    return decision.answer if decision.status == "waiting" or decision.is_edited else decision.content


def review_of(decision: Decision) -> tuple[str | None, str | None]:
    """The editor's decision on the row as it is now, and her note."""
    if decision.veto:
        return "rejected", decision.veto.message or None
    answer = decision.held if decision.status == "waiting" else decision.content
    word = word_on(answer.link, answer.summary.attempt) if answer else None
    if not (answer and word and word.says == APPROVED):
        return None, None
    return "edited" if answer.summary.offers == EDIT else "approved", word.message or None


def billed_link(row: RowHistory, decision: Decision) -> RequestLink | None:
    """The request whose attempts the row reports: its own, unless an earlier one's text is its answer."""
    return decision.answer.link if decision.answer and decision.is_answered else row.own


def _offered(row: RowHistory, rules: Rules) -> Iterator[tuple[RequestLink, AttemptSummary]]:
    """Its own request's come first, unless it is set aside: then it keeps what it had.

    Another request's reply can only stand in if it once was an answer.
    """
    own = None if row.scanned.set_aside else row.own
    links = row.links if own is None or own is row.links[0] else sorted(row.links, key=lambda link: link is not own)
    for link in links:
        for outcome in reversed(link.texts):
            counts = outcome.offers in (ANSWER, EDIT) and outcome.preview_run <= link.run and rules.allow(outcome)
            if counts and (link is own or link.ever_passed(outcome)):
                yield link, outcome


def first_passing(row: RowHistory, texts: Iterable[tuple[RequestLink, AttemptSummary]]) -> Content | None:
    for link, outcome in texts:
        if link.passes(outcome):
            return Content(link, outcome, row.tidied_text(outcome.attempt) if link.verdicts else "")
    return None


def _by_requests(row: RowHistory, rules: Rules, content: Content | None, *, is_owed_another: bool = False) -> Decision:
    scanned, own = row.scanned, row.own
    stale = content is not None and content.link is not own
    if scanned.set_aside == SKIPPED:
        return Decision("skipped", content, stale)
    if scanned.set_aside:
        return Decision("failed", content, content is not None, failure=Failure(scanned.set_aside, scanned.problem))
    if content and not is_owed_another and (not stale or content.link.hash in scanned.kept_hashes):
        return Decision("ok", content, stale)
    decision = Decision("pending", content, stale, send=True)
    if own and (own.attempts or own.verdicts):
        _go_on_from(own, decision, rules, scanned.max_tokens)
    return decision


def _by_people(row: RowHistory, rules: Rules, answer: Content | None) -> Decision:
    if edit := standing_edit(row):
        return _by_edit(row, rules, Content(*edit), answer)
    own = row.own
    own_veto = latest_veto(row, [own]) if own else None
    is_owed = bool(own_veto and not (answer and answer.link is own and answer.summary.attempt > own_veto.attempt))
    decision = _by_requests(row, rules, answer, is_owed_another=is_owed)
    if decision.status != "ok":
        veto = own_veto if is_owed else latest_veto(row, row.links)
        if veto and (is_owed or answer is None or answer.summary.attempt < veto.attempt):
            decision.veto = veto
        decision.is_undone = bool(decision.send and own and is_freshly_undone(own))
    return decision


def _by_edit(row: RowHistory, rules: Rules, edit: Content, answer: Content | None) -> Decision:
    if row.scanned.set_aside:
        decision = _by_requests(row, rules, answer)
    elif edit.link.passes(edit.summary):
        decision = Decision("ok", edit, stale=edit.link is not row.own)
    else:
        decision = Decision("waiting", answer, stale=answer is not None, held=edit)
        if not rules.review:  # nobody is expected to look, so it must not pass in silence
            problem = f"The check turns down the editor's text, which `bulkgen review` lists. {problem_with(edit)}"
            decision.status, decision.failure = "failed", Failure("invalid_output", problem)
    decision.is_edited = True
    return decision


def problem_with(text: Content) -> str:
    """What the check has against it, if anything."""
    verdict = text.link.verdict_on(text.summary.attempt)
    return verdict.message if verdict and verdict.says == REJECTED else ""


def _go_on_from(own: RequestLink, decision: Decision, rules: Rules, max_tokens: int) -> None:
    """For a request with no usable answer: whether it has failed, whether that stands, and where it had got to."""
    afresh_after = last_withdrawn(own)
    replies = [outcome for outcome in own.counted_attempts() if outcome.offers and outcome.attempt > afresh_after]
    latest = replies[-1] if replies else None
    gave_up = _last_giving_up(own, replies)
    went_on = bool(gave_up and latest and latest.attempt > gave_up.attempt)
    forbids_cut_off = rules.allow_truncated is False  # under format 1 it is None, and the verdicts of the time hold
    if latest and latest.cut_off and forbids_cut_off and (went_on or not gave_up):
        decision.failure = Failure(TRUNCATED.code, TRUNCATED.message, rules.behind(TRUNCATED.code, latest.max_tokens))
    elif gave_up:
        # A retry that was stopped halfway is still owed, so the failure that it set out from no longer stands.
        decision.failure = Failure(gave_up.code, gave_up.message, "" if went_on else gave_up.rules)
    if failure := decision.failure:
        decision.status = "failed"
        still_stands = failure.rules == rules.behind(failure.code, max_tokens)
        decision.send = not still_stands
    if turn := next((reply for reply in reversed(replies) if rules.allow(reply)), None):
        ran_out = bool(gave_up and gave_up.code == "invalid_output" and not went_on)
        decision.resume = turn.attempt
        decision.repairs_afresh = ran_out or (turn.offers == ANSWER and own.ever_passed(turn))


def _last_giving_up(own: RequestLink, replies: list[AttemptSummary]) -> Verdict | None:
    """None if the request has had a good answer since."""
    for verdict in reversed(own.counted_verdicts()):
        if verdict.says in (PASSED, VETOED, UNDONE):
            return None
        if verdict.says == GAVE_UP:
            later = (reply for reply in replies if reply.attempt > verdict.attempt and reply.offers == ANSWER)
            return verdict if all(reply.needs_verdict or reply.disallowed for reply in later) else None
    return None
