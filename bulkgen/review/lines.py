"""Chooses the rows that an editor is shown."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bulkgen.decide import Content, Decision, candidates, decide, first_passing, problem_with, text_to_review
from bulkgen.facts.editorial import is_approved
from bulkgen.facts.row import Facts
from bulkgen.inputs.cells import printed
from bulkgen.journal.filled import FilledCells
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import listed_rows
from bulkgen.output.decisions import text_of_answer
from bulkgen.review.cells import TextCells
from bulkgen.review.seen import Seen, output_mark
from bulkgen.text import Json


class ReviewLine(NamedTuple):
    id: str
    inputs: Json
    text: str
    seen: Seen
    # Why it is listed, where that is not simply that it is new, and the text that it takes the place of.
    remark: str
    replaces: str


class Reviewable:
    def __init__(self, journal: Journal, cells: TextCells, output: str) -> None:
        self._journal, self._cells, self._last_run = journal, cells, journal.memory().last_run
        self._output, self._filled = output_mark(self._last_run, output), FilledCells(journal)

    def lines(self, inputs: Iterable[Json], *, with_decided: bool) -> Iterator[ReviewLine]:
        """`inputs` has the cells of each listed row. Rows that share an answer give one line."""
        listed: set[int] = set()
        for row, cells in zip(listed_rows(self._journal), inputs, strict=True):
            decision = decide(row, self._last_run.rules)
            if (answer := text_to_review(decision)) is None or answer.outcome.attempt in listed:
                continue
            remark = _remark_on(decision, answer)
            if with_decided or remark or not is_approved(answer.link, answer.outcome):
                if self._last_run.shares_requests:
                    listed.add(answer.outcome.attempt)
                yield self._line(row, decision, answer, cells, remark)

    def _line(self, row: Facts, decision: Decision, answer: Content, inputs: Json, remark: str) -> ReviewLine:
        text = text_of_answer(self._journal, answer)
        filled = known[1] if self._filled.has_any and (known := self._filled.of_row(row.entry.key)) else []
        earlier = decision.content if decision.held else self._earlier(row, answer)
        in_shop = next((printed(cell.original) for cell in filled if cell.original), "")
        return ReviewLine(
            row.entry.id,
            self._filled.unmasked(row.entry.id, inputs),
            text,
            Seen.of(self._journal, row, self._output, self._cells.mark_of(text)),
            remark,
            text_of_answer(self._journal, earlier) if earlier and earlier is not answer else in_shop,
        )

    def _earlier(self, row: Facts, answer: Content) -> Content | None:
        others = (each for each in candidates(row, self._last_run.rules) if each[1] is not answer.outcome)
        return first_passing(row, others)


def _remark_on(decision: Decision, answer: Content) -> str:
    if not decision.is_edited:
        return ""
    if problem := problem_with(answer):
        return f"The check now turns this edit down: {problem}"
    return "The row has changed since this was edited." if decision.status == "ok" and decision.stale else ""
