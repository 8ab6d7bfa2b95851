"""`apply`: takes an editor's decisions from a sheet, and writes the output."""

from collections import Counter
from dataclasses import dataclass, replace

from bulkgen.answers.examiner import Examiner
from bulkgen.answers.jobcode import job_code
from bulkgen.commands.republish import last_schema, republish
from bulkgen.commands.session import Session, amending
from bulkgen.commands.status import summarise
from bulkgen.decide import decide, text_to_review
from bulkgen.errors import JobError
from bulkgen.events import Supervisor
from bulkgen.facts.row import ALL_ROWS, APPROVED, VETOED, Facts
from bulkgen.inputs.cells import typed_cell, typed_value
from bulkgen.job.settings import Job
from bulkgen.journal.amendments import Amendments
from bulkgen.journal.filled import FilledCells
from bulkgen.journal.rows import facts_of, listed_rows
from bulkgen.money.books import Books
from bulkgen.output.carried import CarriedByOutput
from bulkgen.output.stored import Manifest
from bulkgen.plan.scan import row_for_check
from bulkgen.plan.tally import tally
from bulkgen.review.cells import TextCells
from bulkgen.review.ruling import Judge, Ruling
from bulkgen.review.sheet import Typed, read_sheet
from bulkgen.storage.place import place_of, require_file
from bulkgen.summary import Summary


@dataclass
class Problem:
    id: str
    line: int
    # outdated or invalid.
    kind: str
    reason: str


@dataclass
class Applied:
    """Counts of the sheet's lines."""

    approved: int
    edited: int
    rejected: int
    outdated: int
    invalid: int
    problems: list[Problem]
    summary: Summary


def apply(job: Job, file: str, supervisor: Supervisor) -> Applied:
    if not file.lower().endswith((".xlsx", ".xlsm", ".csv", ".tsv", ".txt")):
        raise JobError(f"apply reads .xlsx or .csv, and not {file}. The page has a button that saves a CSV.")
    with amending(job, supervisor) as session, place_of(file).fetched() as path:
        require_file(path, "sheet")
        require_ids(session.require_output())
        journal = session.journal
        cells = TextCells(schema := last_schema(journal))
        judge, lines = Judge(journal, cells, session.files.output), list(read_sheet(path, cells))
        if lines and all(typed.seen and typed.seen.output != judge.output for typed in lines):
            raise JobError(
                f"{file} was made for another output than {session.files.output}. Name the job that it is from."
            )
        with job_code(replace(job, tools=())) as code, journal.transaction():
            code.examiner.schema = schema
            kinds, problems = _Applier(session, judge, code.examiner, supervisor).apply_all(lines)
        republish(session, supervisor)
        counts = {kind: kinds[kind] for kind in ("approved", "edited", "rejected", "outdated", "invalid")}
        return Applied(**counts, problems=problems, summary=summarise(session, Books(), tally(journal)))


def require_ids(manifest: Manifest) -> None:
    if not manifest.has_ids:
        raise JobError("The job's rows have no ids, so they cannot be known again. Set id or group, and run it.")


class _Applier:
    def __init__(self, session: Session, judge: Judge, examiner: Examiner, supervisor: Supervisor) -> None:
        self._session, self._journal, self._judge, self._examiner = session, session.journal, judge, examiner
        self._heed_signals, self._observer = supervisor.interrupts.raise_if_any, supervisor.observer
        self._amendments = Amendments(session.journal, supervisor.clock.wall())

    def apply_all(self, lines: list[Typed]) -> tuple[Counter[str], list[Problem]]:
        numbers = self._judge.row_numbers(lines)
        sharers = self._sharers(set(numbers.values()))
        inputs = self._inputs_for_check({each for number in numbers.values() for each in sharers.get(number, [number])})
        kinds: Counter[str] = Counter()
        problems = []
        for typed in lines:
            self._heed_signals()
            number = numbers.get(typed.seen.row) if typed.seen else None
            rows = list(facts_of(self._journal, [number])) if number else []
            ruling = self._judge.rule_on(typed, rows[0] if rows else None)
            if number and ruling.kind in ("approved", "edited", "rejected"):
                rows += facts_of(self._journal, [each for each in sharers.get(number, ()) if each != number])
                ruling = self._examined(ruling, rows, inputs)
                self._record(typed, ruling, rows)
            kinds[ruling.kind] += 1
            if ruling.is_only_a_note:
                self._observer.alert(f"Line {typed.line} has a note and no decision, so the note is not kept.")
            if ruling.reason:
                problems.append(Problem(rows[0].entry.id if rows else typed.id, typed.line, ruling.kind, ruling.reason))
        self._amendments.finish()
        return kinds, problems

    def _sharers(self, numbers: set[int]) -> dict[int, list[int]]:
        """For each of those rows, all that have its answer."""
        if not self._journal.memory().last_run.shares_requests:
            return {}

        def answer_of(row: Facts) -> int:
            answer = text_to_review(decide(row, self._judge.rules))
            return answer.outcome.attempt if answer else 0

        answers = {row.number: answer_of(row) for row in facts_of(self._journal, list(numbers))}
        by_answer: dict[int, list[int]] = {answer: [] for answer in answers.values() if answer}
        for row in listed_rows(self._journal):
            if (answer := answer_of(row)) in by_answer:
                by_answer[answer].append(row.number)
        return {number: by_answer[answer] for number, answer in answers.items() if answer}

    def _inputs_for_check(self, numbers: set[int]) -> dict[str, bytes]:
        """By id, and as a run would give them."""
        if not self._examiner.check:
            return {}
        manifest, filled = self._session.require_output(), FilledCells(self._journal)
        ids = {row.entry.id for row in facts_of(self._journal, list(numbers))}
        convert = typed_cell if self._journal.memory().last_run.has_text_cells else typed_value
        inputs: dict[str, bytes] = {}
        for row_id, cells in CarriedByOutput(self._session.published, manifest).rows(manifest.carried):
            if row_id in ids and row_id not in inputs:
                inputs[row_id] = row_for_check({"id": row_id} | filled.unmasked(row_id, cells), convert)
        return inputs

    def _examined(self, ruling: Ruling, rows: list[Facts], inputs: dict[str, bytes]) -> Ruling:
        if ruling.kind == "edited":
            for row in rows:
                examined = self._examiner.examine_now(inputs.get(row.entry.id), ruling.text or "", self._heed_signals)
                if examined.problem:
                    return Ruling("invalid", examined.problem)
        return ruling

    def _record(self, typed: Typed, ruling: Ruling, rows: list[Facts]) -> None:
        amendments, source = self._amendments, typed.seen.source if typed.seen else ""
        if ruling.text is not None:
            amendments.edit(rows, ruling.request_hash, ruling.text, typed.note, source)
        elif answer := ruling.answer:
            requests = [answer.link.request]
            if ruling.kind == "rejected":  # a row whose request has moved on is owed its new answer there
                for request_hash in {row.entry.hash for row in rows} - {"", answer.link.hash}:
                    requests += amendments.link([row for row in rows if row.entry.hash == request_hash], request_hash)
            says = VETOED if ruling.kind == "rejected" else APPROVED
            for request in requests:
                amendments.say(ALL_ROWS, request, answer.outcome.attempt, says, note=typed.note, code=source)
