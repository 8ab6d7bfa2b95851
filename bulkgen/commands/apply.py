"""`apply`: takes an editor's decisions from a sheet, and writes the output."""

from collections import Counter
from dataclasses import dataclass

from bulkgen.commands.republish import last_schema, republish
from bulkgen.commands.session import Session, amending
from bulkgen.commands.status import summarise
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.cells import typed_cell, typed_value
from bulkgen.io.storage import require_file, storage_for
from bulkgen.output.parquet import CarriedByOutput
from bulkgen.output.review_cells import TextCells
from bulkgen.output.review_import import ReviewDecision, ReviewImporter
from bulkgen.output.review_sheet import SheetLine, read_sheet
from bulkgen.plan.scan import row_for_check
from bulkgen.records import ALL_ROWS, APPROVED, VETOED, Manifest, UsageTotals
from bulkgen.results import Summary
from bulkgen.runtime import RunContext
from bulkgen.state.counts import count_rows
from bulkgen.state.decide import decide, text_to_review
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import RowHistory
from bulkgen.state.queries import listed_rows, load_history
from bulkgen.state.writer import Amendments
from bulkgen.validation.job_code import job_code
from bulkgen.validation.pipeline import ValidatorPipeline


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


def apply(config: JobConfig, file: str, context: RunContext) -> Applied:
    if not file.lower().endswith((".xlsx", ".xlsm", ".csv", ".tsv", ".txt")):
        raise JobError(f"apply reads .xlsx or .csv, and not {file}. The page has a button that saves a CSV.")
    with amending(config, context) as session, storage_for(file).fetched() as path:
        require_file(path, "sheet")
        require_ids(session.require_output())
        journal = session.journal
        cells = TextCells(schema := last_schema(journal))
        importer, lines = ReviewImporter(journal, cells, session.files.output), list(read_sheet(path, cells))
        if lines and all(typed.seen and typed.seen.output != importer.output for typed in lines):
            raise JobError(
                f"{file} was made for another output than {session.files.output}. Name the job that it is from."
            )
        with job_code(config.with_settings(tools=())) as code, journal.transaction():
            code.validators.schema = schema
            kinds, problems = _Applier(session, importer, code.validators, context).apply_all(lines)
        republish(session, context)
        counts = {kind: kinds[kind] for kind in ("approved", "edited", "rejected", "outdated", "invalid")}
        return Applied(**counts, problems=problems, summary=summarise(session, UsageTotals(), count_rows(journal)))


def require_ids(manifest: Manifest) -> None:
    if not manifest.has_ids:
        raise JobError("The job's rows have no ids, so they cannot be known again. Set id or group, and run it.")


class _Applier:
    def __init__(
        self, session: Session, importer: ReviewImporter, validators: ValidatorPipeline, context: RunContext
    ) -> None:
        self._session, self._journal, self._importer, self._validators = session, session.journal, importer, validators
        self._check_cancelled, self._observer = context.interrupts.raise_if_any, context.observer
        self._amendments = Amendments(session.journal, context.clock.wall())

    def apply_all(self, lines: list[SheetLine]) -> tuple[Counter[str], list[Problem]]:
        numbers = self._importer.row_numbers(lines)
        sharers = self._sharers(set(numbers.values()))
        inputs = self._inputs_for_check({each for number in numbers.values() for each in sharers.get(number, [number])})
        kinds: Counter[str] = Counter()
        problems = []
        for typed in lines:
            self._check_cancelled()
            number = numbers.get(typed.seen.row) if typed.seen else None
            rows = list(load_history(self._journal, [number])) if number else []
            decision = self._importer.rule_on(typed, rows[0] if rows else None)
            if number and decision.kind in ("approved", "edited", "rejected"):
                rows += load_history(self._journal, [each for each in sharers.get(number, ()) if each != number])
                decision = self._examined(decision, rows, inputs)
                self._record(typed, decision, rows)
            kinds[decision.kind] += 1
            if decision.is_only_a_note:
                self._observer.alert(f"Line {typed.line} has a note and no decision, so the note is not kept.")
            if decision.reason:
                problems.append(
                    Problem(rows[0].scanned.id if rows else typed.id, typed.line, decision.kind, decision.reason)
                )
        self._amendments.finish()
        return kinds, problems

    def _sharers(self, numbers: set[int]) -> dict[int, list[int]]:
        """For each of those rows, all that have its answer."""
        if not self._journal.state().last_run.shares_requests:
            return {}

        def answer_of(row: RowHistory) -> int:
            answer = text_to_review(decide(row, self._importer.rules))
            return answer.summary.attempt if answer else 0

        answers = {row.number: answer_of(row) for row in load_history(self._journal, list(numbers))}
        by_answer: dict[int, list[int]] = {answer: [] for answer in answers.values() if answer}
        for row in listed_rows(self._journal):
            if (answer := answer_of(row)) in by_answer:
                by_answer[answer].append(row.number)
        return {number: by_answer[answer] for number, answer in answers.items() if answer}

    def _inputs_for_check(self, numbers: set[int]) -> dict[str, bytes]:
        """By id, and as a run would give them."""
        if not self._validators.check:
            return {}
        manifest, filled = self._session.require_output(), FilledCells(self._journal)
        ids = {row.scanned.id for row in load_history(self._journal, list(numbers))}
        convert = typed_cell if self._journal.state().last_run.has_text_cells else typed_value
        inputs: dict[str, bytes] = {}
        for row_id, cells in CarriedByOutput(self._session.output_path, manifest).rows(manifest.carried):
            if row_id in ids and row_id not in inputs:
                inputs[row_id] = row_for_check({"id": row_id} | filled.unmasked(row_id, cells), convert)
        return inputs

    def _examined(self, decision: ReviewDecision, rows: list[RowHistory], inputs: dict[str, bytes]) -> ReviewDecision:
        if decision.kind == "edited":
            for row in rows:
                examined = self._validators.validate_blocking(
                    inputs.get(row.scanned.id), decision.text or "", self._check_cancelled
                )
                if examined.problem:
                    return ReviewDecision("invalid", examined.problem)
        return decision

    def _record(self, typed: SheetLine, decision: ReviewDecision, rows: list[RowHistory]) -> None:
        amendments, source = self._amendments, typed.seen.source if typed.seen else ""
        if decision.text is not None:
            amendments.edit(rows, decision.request_hash, decision.text, typed.note, source)
        elif answer := decision.answer:
            requests = [answer.link.request]
            if decision.kind == "rejected":  # a row whose request has moved on is owed its new answer there
                for request_hash in {row.scanned.hash for row in rows} - {"", answer.link.hash}:
                    requests += amendments.link([row for row in rows if row.scanned.hash == request_hash], request_hash)
            says = VETOED if decision.kind == "rejected" else APPROVED
            for request in requests:
                amendments.say(ALL_ROWS, request, answer.summary.attempt, says, note=typed.note, code=source)
