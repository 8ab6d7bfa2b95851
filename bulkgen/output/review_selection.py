"""Selects the texts that an editor is shown, and the order in which they come."""

import random
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import NamedTuple

from bulkgen.io.cells import format_value
from bulkgen.io.chunks import chunk_by_count
from bulkgen.output.review_cells import AnswerCells
from bulkgen.output.review_token import (
    NO_REQUEST,
    ReviewToken,
    hash_latest_edit,
    hash_latest_rejection,
    hash_output_identity,
    hash_row_key,
)
from bulkgen.output.rows import load_answer_text
from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import (
    APPROVED,
    EDIT,
    INVALID_OUTPUT,
    PYTHON_CHECK_RULE,
    REJECTED,
    REVIEW_FLAGGED,
    Json,
    Problem,
    digest,
)
from bulkgen.state.decide import (
    Content,
    Decision,
    Failure,
    candidate_texts,
    decide,
    find_failed_text,
    find_first_valid,
)
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import RowHistory, find_open_note, find_review_verdict, is_editors_text
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_current_rows, load_history

STILL_PUBLISHED = (
    "The earlier text that this replaces is still published, and stays if you reject this one. "
    "To take that out too, choose withdraw."
)


class ReviewText(NamedTuple):
    """The one text of a row on which an editor can decide."""

    answer: Content
    # These say why the text is not published. A text that passes validation has none.
    problems: tuple[Problem, ...] = ()
    # Whether the text is cut off, refused or lost, so that an approval is not enough.
    must_be_edited: bool = False

    def identify(self, journal: Journal) -> str:
        """Return a value that is equal for the rows that share one line of a sheet, in a job that has had `dedupe`.

        It goes by the text and not by its attempt, since an escalation or a restore gives equal rows their own copies.
        """
        link = self.answer.link
        summary = self.answer.summary
        # Rows whose own answers have failed in different ways may need different edits.
        failure = self.problems if summary.private else bool(self.problems)
        return digest((link.hash, self.load(journal), summary.kind, is_editors_text(link, summary), failure or None))

    def load(self, journal: Journal) -> str:
        """Return the text, which is empty if it was lost with a journal."""
        return load_answer_text(journal, self.answer) if self.answer.summary.attempt else ""


class ReviewItem(NamedTuple):
    """A text that is to be shown to an editor."""

    id: str
    inputs: Json
    text: str
    token: ReviewToken
    problems: tuple[Problem, ...]
    # This says why an edit needs another look, or that a failed text's row publishes another. It is usually empty.
    remark: str
    # This is the earlier answer, or the value in the shop, that the text replaces.
    previous_text: str
    # An editor left this note earlier, without a decision.
    note: str
    # Whether the row publishes an earlier text than this one.
    has_published_text: bool
    # This is "approved" or "edited" if an editor's decision stands, so that the text does not need another.
    decided: str = ""
    decided_note: str = ""


class ReviewSelector:
    """Selects the texts that an editor is shown. A shared answer is shown once, and texts with problems come first."""

    def __init__(self, journal: Journal, answer_cells: AnswerCells, output: str) -> None:
        self._journal = journal
        self._answer_cells = answer_cells
        self._last_run = journal.state().last_run
        self._output_hash = hash_output_identity(self._last_run, output)
        self._filled_cells = FilledCells(journal)
        # Each of these holds the numbers of some selected rows, in the order of the output.
        self._sections: list[Sequence[int]] = []

    def select(
        self, matches: Iterable[bool] | None, *, include_decided: bool, sample: int = 0, limit: int | None = None
    ) -> None:
        """Choose the texts that need review, or all of them, and `sample` more that no editor has decided on.

        `matches` says for every row of the output, in order, whether it may be chosen. If there are more than `limit`
        texts, the sample is cut first, and the texts with problems last.
        """
        with_problems = array("q")
        others = array("q")
        unreviewed = array("q")
        shown: set[str] = set()
        rows = load_current_rows(self._journal)
        for row, is_match in zip(rows, matches or repeat(True), strict=matches is not None):
            if not is_match:
                continue
            decision = decide(row, self._last_run.rules)
            text = find_text_to_review(row, decision)
            if text is None:
                continue
            if text.problems:
                section = with_problems
            elif include_decided or _explain_review(decision) or self._awaits_decision(row, text.answer):
                section = others
            elif sample and not is_editors_text(text.answer.link, text.answer.summary):
                section = unreviewed
            else:
                continue
            if self._last_run.shares_requests:
                identity = text.identify(self._journal)
                if identity in shown:
                    continue
                shown.add(identity)
            section.append(row.number)

        if limit is not None:
            del with_problems[limit:]
            del others[limit - len(with_problems) :]
            sample = min(sample, limit - len(with_problems) - len(others))
        indexes = random.sample(range(len(unreviewed)), min(sample, len(unreviewed)))
        self._sections = [with_problems, others, [unreviewed[index] for index in sorted(indexes)]]

    def items(self, read_inputs: Callable[[], Iterator[Json]]) -> Iterator[ReviewItem]:
        """Yield the selected texts. `read_inputs` yields the input cells of every row in the output, in order."""
        for numbers in filter(None, self._sections):
            inputs = read_inputs()
            position = 0
            for chunk in chunk_by_count(numbers):
                for row in load_history(self._journal, chunk):
                    input_cells = next(islice(inputs, row.scanned.position - position - 1, None))
                    position = row.scanned.position
                    yield self._build_item(row, input_cells)

    def _awaits_decision(self, row: RowHistory, answer: Content) -> bool:
        verdict = find_review_verdict(answer.link, answer.summary.attempt)
        if verdict and verdict.kind == APPROVED:
            return False
        return (verdict is None and self._last_run.rules.review != REVIEW_FLAGGED) or bool(find_open_note(row))

    def _build_item(self, row: RowHistory, inputs: Json) -> ReviewItem:
        decision = decide(row, self._last_run.rules)
        reviewed = find_text_to_review(row, decision)
        assert reviewed
        text = reviewed.load(self._journal)
        token = ReviewToken(
            self._output_hash,
            hash_row_key(row.scanned.key),
            self._answer_cells.hash_text(text),
            row.scanned.hash[:10] or NO_REQUEST,
            hash_latest_edit(self._journal, row),
            hash_latest_rejection(row),
        )
        has_published_text = bool(decision.content and decision.content.summary is not reviewed.answer.summary)
        return ReviewItem(
            row.scanned.id,
            self._filled_cells.original_inputs(row.scanned.id, inputs),
            text,
            token,
            reviewed.problems,
            STILL_PUBLISHED if has_published_text and reviewed.problems else _explain_review(decision),
            self._find_previous_text(row, decision, reviewed),
            find_open_note(row),
            has_published_text,
            *_describe_standing_decision(decision, reviewed),
        )

    def _find_previous_text(self, row: RowHistory, decision: Decision, reviewed: ReviewText) -> str:
        """Return the row's previous answer, or else the value that `fill` replaced, or else an empty string."""
        answer = reviewed.answer
        if decision.draft or reviewed.problems:
            previous = decision.content
        else:
            texts = candidate_texts(row, self._last_run.rules)
            previous = find_first_valid(
                row, ((link, summary) for link, summary in texts if summary is not answer.summary)
            )
        if previous and previous is not answer:
            return load_answer_text(self._journal, previous)
        filled = self._filled_cells.for_row(row.scanned.key) if self._filled_cells.has_any else None
        if not filled:
            return ""
        _, cells = filled
        return next((format_value(cell.original) for cell in cells if cell.original and not cell.is_copy), "")


def find_text_to_review(row: RowHistory, decision: Decision) -> ReviewText | None:
    """Return the text to show to an editor. A draft for a request that has since changed is not worth their time."""
    failure = decision.failure_or_flag
    if failure and (failed := find_failed_text(row, decision)):
        if failure.code != INVALID_OUTPUT:
            return ReviewText(failed, (_describe_unusable_reply(failure),), must_be_edited=True)
        problems = _list_problems(failed) or (Problem(PYTHON_CHECK_RULE, failure.message),)
        return ReviewText(failed, problems, must_be_edited=not failed.summary.kind)
    answer = decision.answer if decision.status == "waiting" or decision.is_edited else decision.content
    return ReviewText(answer, _list_problems(answer) if decision.is_edited else ()) if answer else None


def _list_problems(text: Content) -> tuple[Problem, ...]:
    verdict = text.link.validation_verdict(text.summary.attempt)
    if verdict is None or verdict.kind != REJECTED:
        return ()
    # A verdict from before 0.3.0 has only a message, which is shown without a rule's name.
    return verdict.problems or (Problem(PYTHON_CHECK_RULE, verdict.message),)


def _describe_unusable_reply(failure: Failure) -> Problem:
    """Say what an editor can do about a cut-off or refused reply. The row's error is meant for the job's author."""
    if failure.code == TRUNCATED.code:
        return Problem(failure.code, "The answer was cut off. Finish it, or write another.")
    return Problem(failure.code, f"The model refused, so write the text yourself. ({failure.message})")


def _describe_standing_decision(decision: Decision, text: ReviewText) -> tuple[str, str]:
    """Return an editor's decision on a text and its note. Both are empty if there is none, or it needs another."""
    verdict = find_review_verdict(text.answer.link, text.answer.summary.attempt)
    if verdict is None or verdict.kind != APPROVED or text.problems or _explain_review(decision):
        return "", ""
    return "edited" if text.answer.summary.kind == EDIT else "approved", verdict.message


def _explain_review(decision: Decision) -> str:
    """Return why an editor's text needs another look, or an empty string if it does not."""
    is_outdated_edit = decision.is_edited and decision.status == "ok" and decision.stale
    return "The row has changed since this was edited." if is_outdated_edit else ""
