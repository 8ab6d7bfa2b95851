"""All that is known of one row: how the input lists it, the requests that it has had, and what came of them.

These are made for every row of a run, so they are lean: 0 and "" stand for none, as they do in the journal.
"""

from operator import attrgetter
from typing import Final

from msgspec import Struct

# Why a row is not sent whatever its history. These words are stored.
INVALID: Final = "invalid_input"
DUPLICATE: Final = "duplicate_id"
SKIPPED: Final = "skipped"

# What an attempt's reply offers. These numbers are stored.
NOTHING: Final = 0
ANSWER: Final = 1
TOOL_CALLS: Final = 2
# An editor's text, which is filed like a reply that cost nothing.
EDIT: Final = 3

# What a verdict says. These words are stored.
PASSED: Final = "passed"
REJECTED: Final = "rejected"
GAVE_UP: Final = "gave_up"
# An editor's approval and rejection.
APPROVED: Final = "approved"
VETOED: Final = "vetoed"
# It was published when review was turned on.
STANDS: Final = "stands"
UNDONE: Final = "undone"
# In place of a row's number, for a verdict on all the rows that share a request.
ALL_ROWS: Final = 0


class Outcome(Struct, gc=False):
    """As much of an attempt as rules need. Flags are 0 or 1."""

    attempt: int
    offers: int = NOTHING
    cut_off: int = 0
    substituted: int = 0
    # The run that received it allowed neither.
    disallowed: int = 0
    # It was bought under a schema or a check, and is no answer until a verdict passes it.
    needs_verdict: int = 0
    preview_run: int = 0
    # The job's own at the time, whatever a retry sent in its place.
    max_tokens: int = 0
    # It was made for some of the rows that share its request, and the others do not see it.
    private: int = 0
    # The whole attempt, packed, where it was asked for.
    record: bytes | None = None


class Verdict(Struct, gc=False):
    """What a rule or a person said of an attempt for one row.

    For GAVE_UP, `attempt` is the latest that anyone had made. For an editor's, `message` is her note and `code` a mark
    of the sheet's line that it came from. A person's `run` is the latest that there had been.
    """

    attempt: int
    says: str
    run: int
    preview_run: int = 0
    code: str = ""
    message: str = ""
    # For GAVE_UP, what `Rules.behind` gave. Without it the failure is a passing one.
    rules: str = ""
    # For PASSED, the text to publish where that is not the attempt's own.
    text: str = ""


class Link(Struct, gc=False):
    """A row's tie to one request. Outcomes and verdicts are oldest first."""

    request: int
    hash: str
    # The last run that wanted this request answered for the row. What a later preview bought does not count yet.
    run: int
    recipe: str
    outcomes: list[Outcome]
    verdicts: list[Verdict]
    # The id of another row, which carries the cost of what the two share.
    shared_with: str = ""
    edits: tuple[Outcome, ...] = ()

    def add(self, outcome: Outcome) -> None:
        """Oldest first. Once a row has gone its own way, what is bought for the others is nothing to it."""
        if outcome.offers == EDIT:
            self.edits += (outcome,)
        elif outcome.private or not (self.outcomes and self.outcomes[-1].private):
            self.outcomes.append(outcome)

    @property
    def texts(self) -> list[Outcome]:
        """Replies and edits together, oldest first."""
        return sorted((*self.outcomes, *self.edits), key=attrgetter("attempt")) if self.edits else self.outcomes

    def counted_verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.preview_run <= self.run]

    def counted_outcomes(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.preview_run <= self.run]

    def verdict_on(self, attempt: int) -> Verdict | None:
        """The latest that the schema and the check gave on its text."""
        for verdict in reversed(self.verdicts):
            if verdict.attempt == attempt and verdict.says in (PASSED, REJECTED) and verdict.preview_run <= self.run:
                return verdict
        return None

    def passes(self, outcome: Outcome) -> bool:
        verdict = self.verdict_on(outcome.attempt) if self.verdicts else None
        return verdict.says == PASSED if verdict else not outcome.needs_verdict

    def ever_passed(self, outcome: Outcome) -> bool:
        if not outcome.needs_verdict:
            return True
        return any(each.attempt == outcome.attempt and each.says == PASSED for each in self.counted_verdicts())

    @property
    def has_unadopted_preview(self) -> bool:
        return any(outcome.preview_run > self.run for outcome in self.outcomes)


class Entry(Struct, gc=False):
    """A row as one reading of the input lists it."""

    position: int
    id: str
    # What its history is filed under: its id or, with no ids, "hash#occurrence". A row with none has no history.
    key: str
    # Of its request, if it could be rendered.
    hash: str = ""
    set_aside: str = ""
    problem: str = ""
    max_tokens: int = 0
    # The hashes that kept jobs give the row, with spaces between.
    kept_hashes: str = ""


class Facts(Struct, gc=False):
    # The journal's number for the row, which is the same in every run.
    number: int
    # Its position is 0 if the last run's input did not have the row.
    entry: Entry
    # The most recently wanted first.
    links: list[Link]
    # The attempt whose text the output holds, and since when, in microseconds.
    shown: int = 0
    changed_at: int = 0

    @property
    def own(self) -> Link | None:
        """The link to the request that the entry has."""
        for link in self.links:
            if link.hash == self.entry.hash:
                return link
        return None

    def sort_links(self) -> None:
        if len(self.links) > 1:
            self.links.sort(key=lambda link: (link.run, link.request), reverse=True)

    def tidied_text(self, attempt: int) -> str:
        """The text that was published in place of the attempt's own, if any."""
        verdicts = (verdict for link in self.links for verdict in reversed(link.verdicts))
        return next((each.text for each in verdicts if each.attempt == attempt and each.says == PASSED), "")


def turned_down(attempt: int) -> Verdict:
    """For a text of which format 1 tells only that a check rejected it."""
    return Verdict(attempt, REJECTED, run=0, code="invalid_output", message="The check turned it down.")
