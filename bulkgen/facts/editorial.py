"""Reads what people have said of a row's texts: an editor's approvals, edits and rejections, and `undo`."""

from collections.abc import Iterable

from bulkgen.facts.row import APPROVED, STANDS, UNDONE, VETOED, Facts, Link, Outcome, Verdict

# An editor's word outranks an undo, whichever came first.
RANKS = {STANDS: 0, UNDONE: 1, APPROVED: 2, VETOED: 2}

# The code of an undo that holds for one row, while others may go on showing the text.
ALONE = "alone"


def is_reviewed(row: Facts) -> bool:
    for link in row.links:
        if link.edits or (link.verdicts and any(verdict.says in RANKS for verdict in link.verdicts)):
            return True
    return False


def word_on(link: Link, attempt: int) -> Verdict | None:
    said = [verdict for verdict in link.counted_verdicts() if verdict.attempt == attempt and verdict.says in RANKS]
    return max(reversed(said), key=lambda verdict: RANKS[verdict.says], default=None)


def is_approved(link: Link, outcome: Outcome) -> bool:
    word = word_on(link, outcome.attempt)
    return word is not None and word.says in (APPROVED, STANDS)


def edits_of(row: Facts) -> list[tuple[Link, Outcome]]:
    """Oldest first."""
    return sorted(((link, edit) for link in row.links for edit in link.edits), key=lambda each: each[1].attempt)


def standing_edit(row: Facts) -> tuple[Link, Outcome] | None:
    """The latest, unless it was rejected. No run replaces it."""
    return next((latest for latest in edits_of(row)[-1:] if is_approved(*latest)), None)


def latest_veto(row: Facts, links: Iterable[Link]) -> Verdict | None:
    """Among those links. One on a text that only other rows were given is nothing to this row."""
    vetoes = [verdict for link in links for verdict in link.verdicts if verdict.says == VETOED]
    if not vetoes:
        return None
    seen = {outcome.attempt for link in row.links for outcome in link.texts}
    ours = (veto for veto in vetoes if veto.attempt in seen)
    return max(ours, key=lambda veto: (veto.run, veto.attempt), default=None)


def is_withdrawn(row: Facts, link: Link, outcome: Outcome) -> bool:
    """A rejection takes with it the texts that nobody had approved by then, or one of those would take its place."""
    if word := word_on(link, outcome.attempt):
        return word.says in (VETOED, UNDONE)
    if (veto := latest_veto(row, [link])) and outcome.attempt < veto.attempt:
        return True
    is_wanted = link is row.own and not row.entry.set_aside
    return not is_wanted and (veto := latest_veto(row, row.links)) is not None and link.run <= veto.run


def last_withdrawn(link: Link) -> int:
    """The attempt after which its request starts afresh, or 0."""
    return max((verdict.attempt for verdict in link.verdicts if verdict.says in (VETOED, UNDONE)), default=0)


def is_freshly_undone(link: Link) -> bool:
    """No run has set out to answer it since."""
    return any(verdict.says == UNDONE and verdict.run >= link.run for verdict in link.verdicts)


def is_decided_since(row: Facts, attempt: int) -> bool:
    """Whether an editor has approved or rejected that text, or written a later one."""
    if any(edit.attempt >= attempt for _, edit in edits_of(row)):
        return True
    words = (word_on(link, attempt) for link in row.links)
    return any(word and word.says in (APPROVED, VETOED) for word in words)


def was_undone_alone(link: Link) -> bool:
    return any(verdict.says == UNDONE and verdict.code == ALONE for verdict in link.verdicts)
