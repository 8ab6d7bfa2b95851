"""What one line of a returned sheet comes to, given all that has happened to its row since the sheet was made."""

from collections.abc import Iterable
from typing import NamedTuple

from bulkgen.decide import Content, decide, problem_with, text_to_review
from bulkgen.facts.editorial import edits_of, word_on
from bulkgen.facts.row import APPROVED, EDIT, VETOED, Facts
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import row_keys
from bulkgen.output.decisions import text_of_answer
from bulkgen.review.cells import TextCells, mark_of_cells
from bulkgen.review.seen import Seen, output_mark, row_mark
from bulkgen.review.sheet import Typed
from bulkgen.text import shorten

WORDS = {"approve": APPROVED, "approved": APPROVED, "reject": VETOED, "rejected": VETOED}
REPLACED = "The text has been replaced since the sheet was made."


class Ruling(NamedTuple):
    # approved, edited, rejected, outdated, invalid, or "" for a line that changes nothing.
    kind: str = ""
    reason: str = ""
    # What is approved or rejected.
    answer: Content | None = None
    # An editor's text, and the hash of the request that it is for.
    text: str | None = None
    request_hash: str = ""
    is_only_a_note: bool = False


class Judge:
    def __init__(self, journal: Journal, cells: TextCells, output: str) -> None:
        self._journal, self._cells = journal, cells
        last_run = journal.memory().last_run
        self.rules, self.output = last_run.rules, output_mark(last_run, output)

    def row_numbers(self, lines: Iterable[Typed]) -> dict[str, int]:
        """By their marks."""
        wanted = {typed.seen.row for typed in lines if typed.seen}
        return {mark: number for number, key in row_keys(self._journal) if (mark := row_mark(key)) in wanted}

    def rule_on(self, typed: Typed, row: Facts | None) -> Ruling:
        seen, word = typed.seen, WORDS.get(typed.decision.lower())
        if typed.problem or seen is None:
            return Ruling("invalid", typed.problem or "Its seen cell is missing or changed, so its row is not known.")
        if seen.output != self.output:
            return Ruling("invalid", "The line is from a sheet of another output.")
        if typed.decision and not word:
            return Ruling("invalid", f'"{shorten(typed.decision, 40)}" is no decision. Choose approve or reject.')
        shown = self._text_marked(row, seen.text) if row else None
        try:
            is_as_shown = mark_of_cells(typed.cells) == seen.text
            edit = None if is_as_shown else self._cells.edited(self._text(shown) if shown else None, typed.cells)
        except ValueError as error:
            return Ruling("invalid", str(error))
        if edit is not None and word == VETOED:
            return Ruling("invalid", "It is both edited and rejected. Clear the decision, or put the text back.")
        if edit is None and not word:
            return Ruling(is_only_a_note=bool(typed.note))
        if row is None:
            return Ruling("outdated", "Its row is no longer in the output.", text=edit)
        if edit is not None:
            return self._on_edit(row, seen, edit)
        return self._on_approval(row, seen, shown) if word == APPROVED else self._on_rejection(row, seen)

    def _on_edit(self, row: Facts, seen: Seen, text: str) -> Ruling:
        if Seen.of(self._journal, row, "", "").edit == seen.edit:
            hashes = (row.entry.hash, *(link.hash for link in row.links))
            request_hash = next((each for each in hashes if each.startswith(seen.request)), seen.request)
            return Ruling("edited", text=text, request_hash=request_hash)
        if self._cells.mark_of(text) in (self._mark(Content(*edit)) for edit in edits_of(row)):
            return Ruling()
        return Ruling("outdated", "Another edit was applied since the sheet was made.", text=text)

    def _on_approval(self, row: Facts, seen: Seen, shown: Content | None) -> Ruling:
        answer = self._still_shown(row, seen)
        if answer and answer.outcome.offers == EDIT:
            if problem := problem_with(answer):
                return Ruling("invalid", problem)
            if answer.link is not row.own and row.entry.hash.startswith(seen.request):  # it holds for the new request
                return Ruling("approved", text=self._text(answer), request_hash=row.entry.hash)
        if (text := answer or shown) and (word := word_on(text.link, text.outcome.attempt)) and word.says == APPROVED:
            return Ruling()
        return Ruling("approved", answer=answer) if answer else Ruling("outdated", REPLACED)

    def _on_rejection(self, row: Facts, seen: Seen) -> Ruling:
        if any(each.says == VETOED and each.code == seen.source for link in row.links for each in link.verdicts):
            return Ruling()
        answer = self._still_shown(row, seen)
        return Ruling("rejected", answer=answer) if answer else Ruling("outdated", REPLACED)

    def _still_shown(self, row: Facts, seen: Seen) -> Content | None:
        """After a rejection the model may say the same again, and that is another text."""
        if Seen.of(self._journal, row, "", "").veto != seen.veto:
            return None
        decision = decide(row, self.rules)
        present = (text for text in (text_to_review(decision), decision.held) if text)
        return next((text for text in present if self._mark(text) == seen.text), None)

    def _text_marked(self, row: Facts, mark: str) -> Content | None:
        texts = ((link, each) for link in row.links for each in reversed(link.texts) if each.offers)
        contents = (Content(link, outcome, row.tidied_text(outcome.attempt)) for link, outcome in texts)
        return next((text for text in contents if self._mark(text) == mark), None)

    def _text(self, answer: Content) -> str:
        return text_of_answer(self._journal, answer)

    def _mark(self, answer: Content) -> str:
        return self._cells.mark_of(self._text(answer))
