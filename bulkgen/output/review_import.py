"""Interprets the lines of a returned review sheet, given what has happened to each row since the sheet was made."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.output.reformatting import is_reformatted
from bulkgen.output.review_cells import AnswerCells, clean_cell, hash_cells, normalize_cell
from bulkgen.output.review_reader import ReturnedSheet, SheetLine
from bulkgen.output.review_selection import ReviewText, find_text_to_review
from bulkgen.output.review_token import (
    ReviewToken,
    hash_latest_edit,
    hash_latest_rejection,
    hash_output_identity,
    hash_row_key,
)
from bulkgen.output.rows import load_answer_text
from bulkgen.output.sheet_damage import ChangedLine, find_encoding_damage, find_moved_text
from bulkgen.records import APPROVED, EDIT, EDITOR_REJECTED, Problem
from bulkgen.state.decide import Content, decide, validation_problem
from bulkgen.state.history import RowHistory, find_review_verdict, list_editor_verdicts, list_edits
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history, row_keys
from bulkgen.text import shorten

# These reject a line's text, and also the earlier texts that its row would go on publishing.
WITHDRAWALS = ("withdraw", "withdrawn")
# This maps what an editor may type under `decision` to the verdict that is stored.
VERDICTS = {"approve": APPROVED, "approved": APPROVED}
VERDICTS |= dict.fromkeys(("reject", "rejected", *WITHDRAWALS), EDITOR_REJECTED)
TEXT_REPLACED = "The text has been replaced since the sheet was made."
MUST_BE_EDITED = "The text is cut off, refused or missing, so it cannot be approved. Write the text in its cell."


class ReviewDecision(NamedTuple):
    """What one line of a returned sheet asks for, or why it cannot be applied."""

    # This is approved, edited, rejected, noted, outdated or invalid. It is empty for a line that changes nothing.
    kind: str = ""
    # This explains why a line is outdated or invalid.
    reason: str = ""
    # This is the answer that is approved, rejected or noted.
    answer: Content | None = None
    # These are the editor's text, and the hash of the request that it answers.
    text: str | None = None
    request_hash: str = ""
    # These are set if `answer` has failed. It must then pass validation as an editor's text before it is approved.
    problems: tuple[Problem, ...] = ()
    # Whether a rejection must leave the row without content. `answer` is None if it has been rejected already.
    withdraws: bool = False


class ReviewImporter:
    """Compares the lines of a returned sheet with the journal. It changes nothing.

    A line that has already been applied gives an empty decision, so applying a sheet twice is harmless.
    """

    def __init__(self, journal: Journal, answer_cells: AnswerCells, output: str) -> None:
        job_state = journal.state()
        last_run = job_state.last_run
        self._has_unwritten_rows = job_state.has_unwritten_rows
        self._journal = journal
        self._answer_cells = answer_cells
        self.rules = last_run.rules
        self.output_hash = hash_output_identity(last_run, output)

    def find_row_numbers(self, lines: Iterable[SheetLine]) -> dict[str, int]:
        """Return the journal's numbers for the rows of these lines, by the row hashes in their tokens."""
        wanted = {line.token.row_hash for line in lines if line.token}
        numbers = {}
        for number, key in row_keys(self._journal):
            row_hash = hash_row_key(key)
            if row_hash in wanted:
                numbers[row_hash] = number
        return numbers

    def require_undamaged(self, sheet: ReturnedSheet, file: str) -> None:
        """Raise JobError if any line shows a wrong encoding or a wrong sort, which may have affected all the others."""
        row_numbers = self.find_row_numbers(sheet.lines)
        changed_lines = []
        wrong_ids = {}
        for line in sheet.lines:
            if line.problem or not (line.token and line.token.row_hash in row_numbers):
                continue
            row = next(load_history(self._journal, [row_numbers[line.token.row_hash]]))
            row_id = clean_cell(row.scanned.id)
            if line.id != row_id and not is_reformatted(row_id, line.id):
                wrong_ids[line.id] = line.number
            is_changed = hash_cells(line.cells) != line.token.text_hash
            if reviewed := is_changed and self._find_text(row, line.token.text_hash):
                shown = self._answer_cells.to_cells(load_answer_text(self._journal, reviewed))
                changed_lines.append(
                    ChangedLine(line.number, list(map(normalize_cell, shown)), list(map(normalize_cell, line.cells)))
                )

        bad_sort = f"{file} was sorted without some of its columns, so nothing is applied"
        advice = "Undo the sort, or have a new sheet made."
        # An id that names no other row was only retyped, and the token still says which row is meant.
        if row_id := next((key for _, key in row_keys(self._journal) if key in wrong_ids), "") if wrong_ids else "":
            raise JobError(f"{bad_sort}: line {wrong_ids[row_id]} has another row's id than its seen cell. {advice}")
        if moved := find_moved_text(changed_lines, sheet.untouched_cells):
            raise JobError(f"{bad_sort}: line {moved[0]} has the text that belongs on line {moved[1]}. {advice}")
        for changed in changed_lines:
            if damage := next(filter(None, map(find_encoding_damage, changed.shown, changed.returned)), None):
                raise JobError(
                    f"{file} was opened or saved in a wrong encoding, so nothing is applied: line {changed.number} "
                    f'{damage}. Use a sheet in .xlsx, or save it as "CSV UTF-8".'
                )

    def evaluate(self, line: SheetLine, row: RowHistory | None) -> ReviewDecision:
        """Work out what a line asks for. `row` is None if the journal does not have the line's row."""
        decision = self._evaluate_decision(line, row)
        if decision.kind or not line.note:
            return decision
        if row is None or not row.links:
            return ReviewDecision("outdated", "Its row is no longer in the output.")
        noted = self.evaluate_note(line, row)
        is_approval = VERDICTS.get(line.decision.lower()) == APPROVED
        current = self._find_current_answer(row, line.token) if noted.kind and is_approval and line.token else None
        if current and current.answer == noted.answer:
            return noted._replace(kind="approved")
        return noted

    def evaluate_note(self, line: SheetLine, row: RowHistory) -> ReviewDecision:
        """Return the decision to keep a line's note by itself, or an empty one if it has no new note."""
        if not line.note or any(verdict.message == line.note for verdict in list_editor_verdicts(row)):
            return ReviewDecision()
        current = find_text_to_review(row, decide(row, self.rules))
        answer = current.answer if current else next(_all_texts(row), None)
        return ReviewDecision("noted", answer=answer) if answer else ReviewDecision()

    def _evaluate_decision(self, line: SheetLine, row: RowHistory | None) -> ReviewDecision:
        token = line.token
        verdict = VERDICTS.get(line.decision.lower())
        if line.problem or token is None:
            return _invalid(line.problem or "Its seen cell is missing or changed, so its row is not known.")
        if token.output_hash != self.output_hash:
            return _invalid("The line is from a sheet of another output.")
        if line.decision and not verdict:
            return _invalid(f'"{shorten(line.decision, 40)}" is not a decision. Choose approve, reject or withdraw.')

        reviewed = self._find_text(row, token.text_hash) if row else None
        edited_text = None
        try:
            if hash_cells(line.cells) != token.text_hash:
                original = load_answer_text(self._journal, reviewed) if reviewed else None
                edited_text = self._answer_cells.apply_edits(original, line.cells, line.are_text)
        except ValueError as error:
            return _invalid(str(error))

        if edited_text is not None and verdict == EDITOR_REJECTED:
            return _invalid("It is both edited and rejected. Clear the decision, or put the text back.")
        if edited_text is None and not verdict:
            return ReviewDecision()
        if row is None:
            return ReviewDecision("outdated", "Its row is no longer in the output.", text=edited_text)
        if edited_text is not None:
            return self._evaluate_edit(row, token, edited_text)
        if verdict == APPROVED:
            return self._evaluate_approval(row, token, reviewed)
        if line.decision.lower() in WITHDRAWALS:
            return self._evaluate_withdrawal(row, token)
        return self._evaluate_rejection(row, token)

    def has_edit(self, row: RowHistory, text: str) -> bool:
        """Return whether this text has already been applied to the row as an edit."""
        return self._answer_cells.hash_text(text) in (self._hash_answer(Content(*edit)) for edit in list_edits(row))

    def _evaluate_edit(self, row: RowHistory, token: ReviewToken, text: str) -> ReviewDecision:
        if hash_latest_edit(self._journal, row) == token.edit_hash:
            prefix = token.request_prefix
            known_hashes = (row.scanned.hash, *(link.hash for link in row.links))
            request_hash = next((known for known in known_hashes if known.startswith(prefix)), prefix)
            return ReviewDecision("edited", text=text, request_hash=request_hash)
        if self.has_edit(row, text):
            return ReviewDecision()
        return ReviewDecision("outdated", "Another edit was applied since the sheet was made.", text=text)

    def _evaluate_approval(self, row: RowHistory, token: ReviewToken, reviewed: Content | None) -> ReviewDecision:
        current = self._find_current_answer(row, token)
        answer = current.answer if current else None
        if current and current.must_be_edited:
            return _invalid(MUST_BE_EDITED)
        if current and current.problems and current.answer.summary.kind != EDIT:
            return ReviewDecision("approved", answer=answer, problems=current.problems)
        if answer and answer.summary.kind == EDIT:
            if problem := validation_problem(answer):
                return _invalid(problem)
            if answer.link is not row.current_link and row.scanned.hash.startswith(token.request_prefix):
                # The editor saw the row's new inputs, so the edit now answers the new request too.
                text = load_answer_text(self._journal, answer)
                return ReviewDecision("approved", text=text, request_hash=row.scanned.hash)
        if target := answer or reviewed:
            verdict = find_review_verdict(target.link, target.summary.attempt)
            if verdict and verdict.kind == APPROVED:
                return ReviewDecision()
        return ReviewDecision("approved", answer=answer) if answer else ReviewDecision("outdated", TEXT_REPLACED)

    def _evaluate_rejection(self, row: RowHistory, token: ReviewToken) -> ReviewDecision:
        verdicts = (verdict for link in row.links for verdict in link.verdicts)
        if any(verdict.kind == EDITOR_REJECTED and verdict.code == token.line_hash for verdict in verdicts):
            return ReviewDecision()
        if current := self._find_current_answer(row, token):
            # An edit that fails may have been the content until the rules changed.
            problems = () if current.answer.summary.kind == EDIT else current.problems
            return ReviewDecision("rejected", answer=current.answer, problems=problems)
        answer = None
        if self._has_unwritten_rows and hash_latest_rejection(row) == token.rejection_hash:
            # A killed run may have replaced the text in the journal, while the output still publishes it.
            published = (text for text in _all_texts(row) if text.summary.attempt == row.content_attempt)
            answer = next((text for text in published if self._hash_answer(text) == token.text_hash), None)
        return ReviewDecision("rejected", answer=answer) if answer else ReviewDecision("outdated", TEXT_REPLACED)

    def _evaluate_withdrawal(self, row: RowHistory, token: ReviewToken) -> ReviewDecision:
        rejection = self._evaluate_rejection(row, token)
        if rejection.kind:
            return rejection._replace(withdraws=rejection.kind == "rejected")
        # The line has been applied, but perhaps as a mere rejection. An answer that came after it is left alone.
        decision = decide(row, self.rules)
        if decision.content and decision.rejection and decision.rejection.code == token.line_hash:
            return ReviewDecision("rejected", withdraws=True)
        return rejection

    def _find_current_answer(self, row: RowHistory, token: ReviewToken) -> ReviewText | None:
        """Return the answer that the editor saw, if it is still the row's content, draft or failed text."""
        # After a rejection the model may give the same text again, and that counts as a new answer.
        if hash_latest_rejection(row) != token.rejection_hash:
            return None
        decision = decide(row, self.rules)
        current = find_text_to_review(row, decision)
        if current and self._answer_cells.hash_text(current.load(self._journal)) == token.text_hash:
            return current
        has_failed = bool(current and current.problems) and not decision.is_edited
        if current and has_failed and token.text_hash == self._answer_cells.hash_text(""):
            # The sheet was made from an output of an earlier release, which has no failed texts.
            return current._replace(must_be_edited=True)
        # A row that has failed since the sheet was made still publishes its earlier text.
        for answer in (decision.content if has_failed else None, decision.draft):
            if answer and self._hash_answer(answer) == token.text_hash:
                return ReviewText(answer)
        return None

    def _find_text(self, row: RowHistory, text_hash: str) -> Content | None:
        """Return the most recent text in the row's history that has this hash."""
        return next((text for text in _all_texts(row) if self._hash_answer(text) == text_hash), None)

    def _hash_answer(self, answer: Content) -> str:
        return self._answer_cells.hash_text(load_answer_text(self._journal, answer))


def _all_texts(row: RowHistory) -> Iterator[Content]:
    """Yield the row's replies and edits as a sheet would show them, the most recent first."""
    for link in row.links:
        for summary in reversed(link.texts):
            verdict = link.validation_verdict(summary.attempt)
            if summary.kind:
                yield Content(link, summary, (verdict and verdict.text) or row.corrected_text(summary.attempt))
    # A refusal is not stored as an answer, but a sheet shows its text too.
    for link in row.links:
        if link.attempts and not link.attempts[-1].kind:
            yield Content(link, link.attempts[-1])


def _invalid(reason: str) -> ReviewDecision:
    return ReviewDecision("invalid", reason)
