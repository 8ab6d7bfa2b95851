"""What one line of a returned sheet comes to, given all that has happened to its row since the sheet was made."""

from collections.abc import Iterable
from typing import NamedTuple

from bulkgen.output.review_cells import TextCells, mark_of_cells
from bulkgen.output.review_sheet import ReviewToken, SheetLine, output_mark, row_mark
from bulkgen.output.rows import text_of_answer
from bulkgen.records import APPROVED, EDIT, VETOED
from bulkgen.state.decide import Content, decide, problem_with, text_to_review
from bulkgen.state.history import RowHistory, edits_of, word_on
from bulkgen.state.journal import Journal
from bulkgen.state.queries import row_keys
from bulkgen.text import shorten

WORDS = {"approve": APPROVED, "approved": APPROVED, "reject": VETOED, "rejected": VETOED}
REPLACED = "The text has been replaced since the sheet was made."


class ReviewDecision(NamedTuple):
    # approved, edited, rejected, outdated, invalid, or "" for a line that changes nothing.
    kind: str = ""
    reason: str = ""
    # What is approved or rejected.
    answer: Content | None = None
    # An editor's text, and the hash of the request that it is for.
    text: str | None = None
    request_hash: str = ""
    is_only_a_note: bool = False


class ReviewImporter:
    def __init__(self, journal: Journal, cells: TextCells, output: str) -> None:
        self._journal, self._cells = journal, cells
        last_run = journal.state().last_run
        self.rules, self.output = last_run.rules, output_mark(last_run, output)

    def row_numbers(self, lines: Iterable[SheetLine]) -> dict[str, int]:
        """By their marks."""
        wanted = {typed.seen.row for typed in lines if typed.seen}
        return {mark: number for number, key in row_keys(self._journal) if (mark := row_mark(key)) in wanted}

    def rule_on(self, typed: SheetLine, row: RowHistory | None) -> ReviewDecision:
        seen, word = typed.seen, WORDS.get(typed.decision.lower())
        if typed.problem or seen is None:
            return ReviewDecision(
                "invalid", typed.problem or "Its seen cell is missing or changed, so its row is not known."
            )
        if seen.output != self.output:
            return ReviewDecision("invalid", "The line is from a sheet of another output.")
        if typed.decision and not word:
            return ReviewDecision(
                "invalid", f'"{shorten(typed.decision, 40)}" is no decision. Choose approve or reject.'
            )
        shown = self._text_marked(row, seen.text) if row else None
        try:
            is_as_shown = mark_of_cells(typed.cells) == seen.text
            edit = None if is_as_shown else self._cells.edited(self._text(shown) if shown else None, typed.cells)
        except ValueError as error:
            return ReviewDecision("invalid", str(error))
        if edit is not None and word == VETOED:
            return ReviewDecision(
                "invalid", "It is both edited and rejected. Clear the decision, or put the text back."
            )
        if edit is None and not word:
            return ReviewDecision(is_only_a_note=bool(typed.note))
        if row is None:
            return ReviewDecision("outdated", "Its row is no longer in the output.", text=edit)
        if edit is not None:
            return self._on_edit(row, seen, edit)
        return self._on_approval(row, seen, shown) if word == APPROVED else self._on_rejection(row, seen)

    def _on_edit(self, row: RowHistory, seen: ReviewToken, text: str) -> ReviewDecision:
        if ReviewToken.of(self._journal, row, "", "").edit == seen.edit:
            hashes = (row.scanned.hash, *(link.hash for link in row.links))
            request_hash = next((each for each in hashes if each.startswith(seen.request)), seen.request)
            return ReviewDecision("edited", text=text, request_hash=request_hash)
        if self._cells.mark_of(text) in (self._mark(Content(*edit)) for edit in edits_of(row)):
            return ReviewDecision()
        return ReviewDecision("outdated", "Another edit was applied since the sheet was made.", text=text)

    def _on_approval(self, row: RowHistory, seen: ReviewToken, shown: Content | None) -> ReviewDecision:
        answer = self._still_shown(row, seen)
        if answer and answer.summary.offers == EDIT:
            if problem := problem_with(answer):
                return ReviewDecision("invalid", problem)
            if answer.link is not row.own and row.scanned.hash.startswith(seen.request):  # it holds for the new request
                return ReviewDecision("approved", text=self._text(answer), request_hash=row.scanned.hash)
        if (text := answer or shown) and (word := word_on(text.link, text.summary.attempt)) and word.says == APPROVED:
            return ReviewDecision()
        return ReviewDecision("approved", answer=answer) if answer else ReviewDecision("outdated", REPLACED)

    def _on_rejection(self, row: RowHistory, seen: ReviewToken) -> ReviewDecision:
        if any(each.says == VETOED and each.code == seen.source for link in row.links for each in link.verdicts):
            return ReviewDecision()
        answer = self._still_shown(row, seen)
        return ReviewDecision("rejected", answer=answer) if answer else ReviewDecision("outdated", REPLACED)

    def _still_shown(self, row: RowHistory, seen: ReviewToken) -> Content | None:
        """After a rejection the model may say the same again, and that is another text."""
        if ReviewToken.of(self._journal, row, "", "").veto != seen.veto:
            return None
        decision = decide(row, self.rules)
        present = (text for text in (text_to_review(decision), decision.held) if text)
        return next((text for text in present if self._mark(text) == seen.text), None)

    def _text_marked(self, row: RowHistory, mark: str) -> Content | None:
        texts = ((link, each) for link in row.links for each in reversed(link.texts) if each.offers)
        contents = (Content(link, outcome, row.tidied_text(outcome.attempt)) for link, outcome in texts)
        return next((text for text in contents if self._mark(text) == mark), None)

    def _text(self, answer: Content) -> str:
        return text_of_answer(self._journal, answer)

    def _mark(self, answer: Content) -> str:
        return self._cells.mark_of(self._text(answer))
