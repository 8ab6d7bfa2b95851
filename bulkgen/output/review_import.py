"""Interprets the lines of a returned review sheet, given what has happened to each row since the sheet was made."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.output.reformatting import is_reformatted
from bulkgen.output.review_cells import AnswerCells, clean_cell, hash_cells, normalize_cell
from bulkgen.output.review_reader import TYPED_EDIT, ReturnedSheet, SheetLine
from bulkgen.output.review_selection import ReviewText, find_text_to_review
from bulkgen.output.review_token import (
    ReviewToken,
    find_edit_source,
    hash_edit_source,
    hash_latest_edit,
    hash_latest_rejection,
    hash_output_identity,
    hash_row_key,
)
from bulkgen.output.rows import load_answer_text
from bulkgen.output.sheet_damage import ChangedLine, find_encoding_damage, find_moved_text
from bulkgen.records import APPROVED, EDIT, EDITOR_REJECTED, NOTED, Problem
from bulkgen.state.decide import Content, decide, validation_problem
from bulkgen.state.history import (
    RowHistory,
    find_active_edit,
    find_review_verdict,
    list_editor_verdicts,
    list_edits,
    list_superseded_lines,
)
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history, row_keys
from bulkgen.text import shorten

# These reject a line's text, and also the earlier texts that its row would go on publishing.
WITHDRAWALS = ("withdraw", "withdrawn")
# This maps what an editor may type under `decision` to the verdict that is stored.
VERDICTS = dict.fromkeys(("approve", "approved", TYPED_EDIT), APPROVED)
VERDICTS |= dict.fromkeys(("reject", "rejected", *WITHDRAWALS), EDITOR_REJECTED)
TEXT_REPLACED = "The text has been replaced since the sheet was made."
SAVED_AGAIN = "The editor has changed this line in a later save, which has been applied."
TAKEN_BACK = "The editor has cleared a decision that was already applied. It stands until the text gets another one."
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
    # If `answer` is the editor's own edit, these are the texts that it has replaced, which are rejected with it.
    replaced: tuple[Content, ...] = ()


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
                returned = list(map(normalize_cell, line.cells))
                changed_lines.append(
                    ChangedLine(line.number, list(map(normalize_cell, shown)), returned, line.is_typed)
                )

        bad_sort = f"{file} was sorted without some of its columns, so nothing is applied"
        advice = "Undo the sort, or have a new sheet made."
        # An id that names no other row was only retyped, and the token still says which row is meant.
        if row_id := next((key for _, key in row_keys(self._journal) if key in wrong_ids), "") if wrong_ids else "":
            raise JobError(f"{bad_sort}: line {wrong_ids[row_id]} has another row's id than its seen cell. {advice}")
        if moved := find_moved_text(changed_lines, sheet.untouched_cells):
            raise JobError(f"{bad_sort}: line {moved[0]} has the text that belongs on line {moved[1]}. {advice}")
        for changed in changed_lines:
            find_damage = partial(find_encoding_damage, is_typed=changed.is_typed)
            if damage := next(filter(None, map(find_damage, changed.shown, changed.returned)), None):
                raise JobError(
                    f"{file} was opened or saved in a wrong encoding, so nothing is applied: line {changed.number} "
                    f'{damage}. Use a sheet in .xlsx, or save it as "CSV UTF-8".'
                )

    def evaluate(self, line: SheetLine, row: RowHistory | None) -> ReviewDecision:
        """Work out what a line asks for. `row` is None if the journal does not have the line's row."""
        if row and _is_superseded(line, row):
            return ReviewDecision("outdated", SAVED_AGAIN) if line.has_decision or line.note else ReviewDecision()
        decision = self._evaluate_decision(line, row)
        if decision.kind:
            return decision
        if row is None or not row.links:
            return ReviewDecision("outdated", "Its row is no longer in the output.") if line.note else decision
        noted = self.evaluate_note(line, row)
        is_approval = VERDICTS.get(line.decision.lower()) == APPROVED
        current = self._find_current_answer(row, line.token) if noted.kind and is_approval and line.token else None
        if current and current.answer == noted.answer:
            return noted._replace(kind="approved")
        return noted

    def evaluate_note(self, line: SheetLine, row: RowHistory) -> ReviewDecision:
        """Return the decision to keep a line's note by itself, or an empty one if it has no new note."""
        verdicts = list_editor_verdicts(row)
        if verdicts and verdicts[-1].code in line.earlier_saves and _is_new_version(line, row):
            # The editor may delete an open note, or go back to an earlier one.
            is_new = line.note != verdicts[-1].message and (bool(line.note) or verdicts[-1].kind == NOTED)
        else:
            is_new = bool(line.note) and all(verdict.message != line.note for verdict in verdicts)
        if not is_new or _is_superseded(line, row):
            return ReviewDecision()
        current = find_text_to_review(row, decide(row, self.rules))
        answer = current.answer if current else next(_all_texts(row), None)
        return ReviewDecision("noted", answer=answer) if answer else ReviewDecision()

    def _evaluate_decision(self, line: SheetLine, row: RowHistory | None) -> ReviewDecision:
        token = line.token
        verdict = VERDICTS.get(line.decision.lower())
        if line.problem or token is None:
            return _invalid(
                line.problem
                or 'Its cell in the column "seen" is missing or changed, so the line cannot be matched to a row.'
            )
        if token.output_hash != self.output_hash:
            return _invalid("The line is from a sheet of another output.")
        if line.decision and not verdict:
            return _invalid(f'"{shorten(line.decision, 40)}" is not a decision. Choose approve, reject or withdraw.')

        reviewed = self._find_text(row, token.text_hash) if row else None
        edited_text = None
        try:
            if hash_cells(line.cells) != token.text_hash:
                edited_text = self._read_text(line, row, reviewed)
        except ValueError as error:
            return _invalid(str(error))

        if edited_text is not None and verdict == EDITOR_REJECTED:
            return _invalid("It is both edited and rejected. Clear the decision, or put the text back.")
        if edited_text is None and not verdict:
            is_taken_back = row and _is_new_version(line, row) and self._has_own_decision(line, row, token)
            return ReviewDecision("outdated", TAKEN_BACK) if is_taken_back else ReviewDecision()
        if row is None:
            return ReviewDecision("outdated", "Its row is no longer in the output.", text=edited_text)
        if edited_text is not None:
            return self._evaluate_edit(line, row, token, edited_text)
        if correction := self._evaluate_correction(line, row, token, reviewed):
            return correction
        if verdict == APPROVED:
            if line.saves and find_edit_source(self._journal, row) == line.source:
                return ReviewDecision()  # The approval has been stored as an edit.
            return self._evaluate_approval(row, token, reviewed)
        if line.decision.lower() in WITHDRAWALS:
            return self._evaluate_withdrawal(line, row, token)
        return self._evaluate_rejection(line, row, token)

    def _read_text(self, line: SheetLine, row: RowHistory | None, reviewed: Content | None) -> str | None:
        """Return the text in a line's cells, or None if it is `reviewed`. Raise ValueError if they cannot be used."""
        # If the text that the editor saw was lost with a journal, their earlier edit has what the cells do not show.
        base = reviewed or (self._find_own_edit(line, row) if row else None)
        original = load_answer_text(self._journal, base) if base else None
        text = self._answer_cells.apply_edits(original, line.cells, line.are_text, is_exact=line.is_typed)
        return text if reviewed else text or original

    def _find_own_edit(self, line: SheetLine, row: RowHistory) -> Content | None:
        """Return the row's edit, if it stands, came from an earlier save of this line, and is not the text shown."""
        edit = find_active_edit(row) if line.earlier_saves else None
        if edit is None or (line.token and line.token.edit_hash == hash_latest_edit(self._journal, row)):
            return None
        return Content(*edit) if find_edit_source(self._journal, row) in line.earlier_saves else None

    def _list_replaced_texts(self, row: RowHistory, token: ReviewToken, own_edit: Content) -> Iterator[Content]:
        """Yield the text that the editor saw, and the edits between it and `own_edit`."""
        texts = sorted(_all_texts(row), key=lambda text: text.summary.attempt, reverse=True)
        for text in texts:
            if text.summary.attempt < own_edit.summary.attempt:
                is_edit = text.summary.kind == EDIT
                is_shown = self._hash_answer(text) == token.text_hash
                source = self._journal.attempt(text.summary.attempt).completion_id
                is_later_edit = is_edit and hash_edit_source(source) != token.edit_hash
                if is_shown or is_later_edit:
                    yield text
                if not is_later_edit and (is_shown or is_edit):
                    return

    def _has_own_rejection(self, line: SheetLine, row: RowHistory, token: ReviewToken) -> bool:
        """Return whether an earlier save of this line has rejected the text, and no answer has replaced it yet."""
        if not line.earlier_saves or hash_latest_rejection(row) == token.rejection_hash:
            return False
        decision = decide(row, self.rules)
        is_replaced = decision.draft or decision.failure_or_flag
        return bool(decision.rejection and decision.rejection.code in line.earlier_saves and not is_replaced)

    def _has_own_decision(self, line: SheetLine, row: RowHistory, token: ReviewToken) -> bool:
        """Return whether the decision that an earlier save of this line made on its text still stands."""
        if self._find_own_edit(line, row) or self._has_own_rejection(line, row, token):
            return True
        current = self._find_current_answer(row, token)
        verdict = find_review_verdict(current.answer.link, current.answer.summary.attempt) if current else None
        return bool(verdict and verdict.code in line.earlier_saves)

    def _evaluate_correction(
        self, line: SheetLine, row: RowHistory, token: ReviewToken, reviewed: Content | None
    ) -> ReviewDecision | None:
        """Return what an unedited line asks for after its editor's own edit or rejection, or None if there is none."""
        own_edit = self._find_own_edit(line, row)
        if not (own_edit or self._has_own_rejection(line, row, token)):
            return None
        if VERDICTS[line.decision.lower()] == EDITOR_REJECTED:
            withdraws = line.decision.lower() in WITHDRAWALS
            if own_edit:
                replaced = tuple(self._list_replaced_texts(row, token, own_edit))
                return ReviewDecision("rejected", answer=own_edit, withdraws=withdraws, replaced=replaced)
            # This gives the rejection the line's new note.
            rejection = decide(row, self.rules).rejection
            problems = rejection.problems if rejection else ()
            answer = next(
                (text for text in _all_texts(row) if rejection and text.summary.attempt == rejection.attempt), None
            )
            return ReviewDecision("rejected", answer=answer, problems=problems, withdraws=withdraws)
        if reviewed and (not reviewed.summary.kind or (reviewed.summary.truncated and reviewed.summary.disallowed)):
            return _invalid(MUST_BE_EDITED)
        # Neither an edit nor a rejection can be removed, so the text comes back as the editor's own.
        try:
            text = load_answer_text(self._journal, reviewed) if reviewed else self._read_text(line, row, None)
        except ValueError as error:
            return _invalid(str(error))
        return self._evaluate_edit(line, row, token, text or "")

    def has_edit(self, row: RowHistory, text: str) -> bool:
        """Return whether this text has already been applied to the row as an edit."""
        return self._answer_cells.hash_text(text) in (self._hash_answer(Content(*edit)) for edit in list_edits(row))

    def _evaluate_edit(self, line: SheetLine, row: RowHistory, token: ReviewToken, text: str) -> ReviewDecision:
        is_correction = find_edit_source(self._journal, row) in line.earlier_saves
        if is_correction or hash_latest_edit(self._journal, row) == token.edit_hash:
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

    def _evaluate_rejection(self, line: SheetLine, row: RowHistory, token: ReviewToken) -> ReviewDecision:
        verdicts = (verdict for link in row.links for verdict in link.verdicts)
        if any(verdict.kind == EDITOR_REJECTED and verdict.code == line.source for verdict in verdicts):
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

    def _evaluate_withdrawal(self, line: SheetLine, row: RowHistory, token: ReviewToken) -> ReviewDecision:
        rejection = self._evaluate_rejection(line, row, token)
        if rejection.kind:
            return rejection._replace(withdraws=rejection.kind == "rejected")
        # The line has been applied, but perhaps as a mere rejection. An answer that came after it is left alone.
        decision = decide(row, self.rules)
        if decision.content and decision.rejection and decision.rejection.code == line.source:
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

    def find_copy(self, row: RowHistory, answer: Content) -> Content | None:
        """Return the row's most recent text that is the same as another row's answer, and is for an equal request."""
        text = load_answer_text(self._journal, answer) if answer.summary.attempt else ""
        for other in _all_texts(row):
            is_alike = other.link.hash == answer.link.hash and other.summary.kind == answer.summary.kind
            if is_alike and load_answer_text(self._journal, other) == text:
                return other
        return None

    def _find_text(self, row: RowHistory, text_hash: str) -> Content | None:
        """Return the most recent text in the row's history that has this hash."""
        return next((text for text in _all_texts(row) if self._hash_answer(text) == text_hash), None)

    def _hash_answer(self, answer: Content) -> str:
        return self._answer_cells.hash_text(load_answer_text(self._journal, answer))


def _is_superseded(line: SheetLine, row: RowHistory) -> bool:
    return bool(line.saves) and line.source in list_superseded_lines(row)


def _is_new_version(line: SheetLine, row: RowHistory) -> bool:
    """Return whether a line replaces an earlier save, and is being applied for the first time."""
    return not list_superseded_lines(row).issuperset(line.earlier_saves)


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
